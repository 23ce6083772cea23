"""Look for modes from many points, and for longer where each descent seems to find a new one."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesnets.infer.whitening.mode import Mode, Potential

RUGGED = 0.15  # the chance that one more descent finds a new mode
_MOST_DESCENTS = 120
_ROUNDS, _MOST_AXES = 3, 30  # of walks from the heaviest mode so far
_STRIDES = 3 * 1.3 ** np.arange(20)  # in sds
_SCAN, _FEW_AXES = 128, 3  # points on an axis, and axes that are scanned with no sign of need
_LEAST_FALL = 0.1  # nats that a slope would lose over its distance from the mode
_RIDGE = 1.5  # nats, as between two Gaussians 4 sds apart; nearer modes show in each other's draws

Search = Callable[..., Mode | None]  # as ``find_mode``


@dataclass
class Survey:
    """The descents so far. ``found`` has the mode of each, or None."""

    potential: Potential
    search: Search
    found: list[Mode | None] = field(default_factory=list)

    @property
    def modes(self) -> list[Mode]:
        """Each mode once."""
        return list(dict.fromkeys(filter(None, self.found)))

    def descend_from(self, points: Sequence[np.ndarray]) -> None:
        """Add a descent from each point."""
        for point in points:
            self.found.append(self.search(self.potential, point, self.modes))

    def scout(self, first: Sequence[np.ndarray], more: Callable[[], Sequence[np.ndarray]]) -> None:
        """Descend from further points, unless no mode has been found so far."""
        if not self.modes:
            return
        self.descend_from(first)
        while self.unseen() > RUGGED and len(self.found) < _MOST_DESCENTS:
            self.descend_from(more())
        searched = -math.inf
        for _ in range(_ROUNDS):
            best = max(self.modes, key=lambda mode: mode.log_mass)
            if best.log_mass < searched + 1 or len(best.centre) > _MOST_AXES:
                break
            searched = best.log_mass
            is_worth_a_scan = len(self.modes) > 1 or len(best.centre) <= _FEW_AXES
            self.descend_from(self._slopes_away(best)[: len(first)])
            if is_worth_a_scan:
                self.descend_from(self._wells_across(best, np.min(first, 0), np.max(first, 0)))

    def unseen(self) -> float:
        """Return the chance of a new mode: the share of those seen once (Good, 1953), less two.

        Modes of one depth count as one, since a symmetry makes many. So do those with no ridge
        between them, since a kink stops each descent at another point.
        """
        depths = dict[Mode, float]()
        for mode in self.modes:
            nearest = min(depths, key=lambda other: mode.distance(other.centre), default=None)
            if nearest and not self._are_apart(mode, nearest):
                depths[mode] = depths[nearest]
            else:
                depths[mode] = round(self.potential(mode.centre)[0], 1)
        times = Counter(depths[mode] for mode in self.found if mode)
        return max(0, [*times.values()].count(1) - 2) / max(1, len(self.found))

    def missed_by(self, taken: Sequence[Mode]) -> float:
        """Return the share of the mass that is at modes apart from all that were taken.

        A mode that is not central may be far from its own mass, and so does not count.
        """
        far = [
            mode.log_mass
            for mode in self.modes
            if mode.is_central and all(self._are_apart(mode, own) for own in taken)
        ]
        near = [mode.log_mass for mode in dict.fromkeys(taken)]
        return float(np.exp(np.logaddexp.reduce(far) - np.logaddexp.reduce(far + near)))

    def _slopes_away(self, mode: Mode) -> list[np.ndarray]:
        """Walk out along each axis, and return the lowest point of each slope that leads onward.

        Scouts keep near the start. This finds a far cluster for a component, in any units.
        """
        sds, lows = 1 / np.linalg.norm(np.linalg.inv(mode.scale), axis=0), []
        for step in np.r_[np.diag(sds), -np.diag(sds)]:
            points = mode.centre + _STRIDES[:, None] * step
            values, slopes = map(np.array, zip(*map(self.potential, points), strict=True))
            falls = slopes @ step * _STRIDES < -_LEAST_FALL
            lows += [
                (values[n], points[n]) for n in np.flatnonzero(falls & ~np.r_[falls[1:], False])
            ]
        return [point for _, point in sorted(lows, key=lambda low: low[0])]

    def _wells_across(self, mode: Mode, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
        """Scan each axis between two corners, and return its lowest point if that beats the mode.

        A descent's first step may leap over a narrow well, such as that of a frequency.
        """
        depth, wells = self.potential(mode.centre)[0], []
        for axis, values in enumerate(np.linspace(low, high, _SCAN).T):
            points = np.tile(mode.centre, (_SCAN, 1))
            points[:, axis] = values
            heights = [self.potential(point)[0] for point in points]
            if min(heights) < depth - _RIDGE:
                wells.append(points[np.argmin(heights)])
        return wells

    def _are_apart(self, one: Mode, other: Mode) -> bool:
        # Nothing bounds an angle that has a von Mises prior, so each turn is a copy.
        turns = np.round((other.centre - one.centre) / math.tau)
        if one.distance(other.centre - math.tau * turns) < 1:
            return False
        line = np.linspace(one.centre, other.centre, 6)
        first, *between, last = (self.potential(point)[0] for point in line)
        return max(between) > max(first, last) + _RIDGE
