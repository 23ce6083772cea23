"""Give each chain a whitening, and a start in its coordinates."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnets.compiler.frames import position
from bayesnets.infer.whitening.bulk import Blur, conditional_sds, find_bulk
from bayesnets.infer.whitening.mode import Mode, Potential, find_mode
from bayesnets.infer.whitening.survey import Search, Survey
from bayesnets.runtime.runner import Gradient
from bayesnets.runtime.seeds import Seed

# A curvature takes two gradients for each latent, and a step a product with a matrix. A larger
# model only has each latent rescaled.
MOST_DENSE = 300
_MOST_FOR_A_MODE = 50  # with more latents, the bulk is quicker to find, and often far from the mode
_SCOUTS, _REACH = 12, 3.0  # further descents, from this far around in unconstrained space
_WEIGHTY, _NEGLIGIBLE = 3.0, 7.0  # nats by which a mode's mass falls short of the heaviest's
_DISPERSION = 2.0  # of the starts, in standard deviations


class Whitening(NamedTuple):
    """A ``Frame``: ``centre`` is ``(size,)``, and ``scale`` is ``(size, size)`` or its diagonal."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, centre: Tensor, scale: Tensor) -> "Whitening":
        """Return one whose ``scale`` has the form that its size calls for."""
        return cls(centre, scale.diag() if scale.ndim == 1 and len(scale) <= MOST_DENSE else scale)

    @property
    def conditional_sds(self) -> Tensor:
        """Each number's sd given all the others, which is what a mean field finds."""
        if self.scale.ndim == 1:
            return self.scale
        return self.scale.cpu().double().inverse().norm(dim=0).reciprocal().to(self.scale)


class Placement(NamedTuple):
    """For each chain a whitening, and an overdispersed start in its coordinates.

    ``missed`` is the share of the mass that lies at modes which were found, and have no chain.
    ``unseen`` is the chance that one more descent would have found yet another.
    """

    frames: list[Whitening]
    starts: list[Tensor]
    missed: float
    unseen: float


def whiten(
    gradient: Gradient, starts: Sequence[Tensor], centre: Tensor, seed: Seed, at_modes: bool = False
) -> Placement | None:
    """Place a chain for each start.

    ``gradient`` gives the negative log density and its gradient, as ``Runner.gradient`` does. Each
    chain descends from its own start, so chains that find different modes stay apart, and R-hat
    shows it. A slope's random start, times a column in raw units, can overflow or saturate a link,
    so one more descent begins at the ``centre`` that the starts were drawn around. Return None if
    no descent finds anything. ``at_modes`` takes no bulk in place of a mode.
    """
    like, generator = starts[0], np.random.default_rng(int(seed))
    *points, tamest = (start.cpu().numpy().astype(float) for start in (*starts, centre))
    search = partial(find_mode, generator=generator, precision=torch.finfo(like.dtype).eps)
    potential = potential_of(gradient, like)
    size, chains = len(like), len(points)

    def scouts() -> list[np.ndarray]:
        count = _SCOUTS * (size <= MOST_DENSE)
        return list(points[0] + generator.uniform(-_REACH, _REACH, (count, size)))

    survey, first = Survey(potential, search), scouts()
    with np.errstate(all="ignore"):
        if at_modes:
            scale = np.diag(conditional_sds(potential, tamest))  # or a first step may leap too far
            survey = Survey(potential, partial(search, scale=scale))
            survey.descend_from([tamest, points[0]])
            survey.descend_from(points[1:] if survey.modes else [])
            if size <= _MOST_FOR_A_MODE:
                survey.scout(first, scouts)
            bulks = survey.found[1:] + survey.found[:1]
        elif size <= _MOST_FOR_A_MODE:
            survey.descend_from(points)
            survey.scout(first, scouts)
            own = _assigned(survey.found, chains, _NEGLIGIBLE)
            bulks = _bulks(potential, own, [*points, tamest])
        else:
            bulks = _bulks(potential, [], [*points, tamest, *first])
        # These masses are rough, by up to a nat for each latent.
        modes = _assigned(bulks, chains, _NEGLIGIBLE + size)
        modes = _correlated(potential, search, modes) if size <= MOST_DENSE else modes

    if not modes:
        return None
    return Placement(
        [Whitening.of(like.new_tensor(mode.centre), like.new_tensor(mode.scale)) for mode in modes],
        [like.new_tensor(_dispersed(potential, mode, generator)) for mode in modes],
        survey.missed_by(modes),
        survey.unseen(),
    )


def potential_of(gradient: Gradient, like: Tensor) -> Potential:
    """Return the function on NumPy's doubles. It is infinite wherever anything is not finite."""

    def potential(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(like.new_tensor(point))
        found = float(value), slope.cpu().numpy().astype(float)
        is_finite = math.isfinite(found[0]) and np.isfinite(found[1]).all()
        return found if is_finite else (math.inf, np.zeros_like(point))

    return potential


def _bulks(potential: Potential, modes: list[Mode], points: list[np.ndarray]) -> list[Mode | None]:
    """Return the bulk that each point leads to, by way of its mode if it has one."""
    found = list[Mode | None]()
    for mode, point in zip_longest(modes, points):
        if not (mode and mode.is_central):
            known = [other for other in found if other and other.is_central]
            mode = find_bulk(potential, mode.centre if mode else point, known) or mode
        found.append(mode)
    return found


def _assigned(found: list[Mode | None], chains: int, negligible: float) -> list[Mode]:
    """Give each chain its own mode, unless that is negligible, or a weighty one has no chain."""
    if not (ranked := sorted(filter(None, found), key=lambda mode: -mode.log_mass)):
        return []
    most = ranked[0].log_mass
    own = [m if m and m.log_mass > most - negligible else ranked[0] for m in found[:chains]]
    for mode in ranked:
        spare = [n for n in range(chains) if own[n] in own[:n] or own[n].log_mass < most - _WEIGHTY]
        if spare and mode not in own and mode.log_mass > most - _WEIGHTY:
            own[spare[-1]] = mode
    return own


def _correlated(potential: Potential, search: Search, modes: list[Mode]) -> list[Mode]:
    """Give each bulk the curvature of its blurred density, until that fails: it would again."""
    full = dict[Mode, Mode]()
    for bulk in dict.fromkeys(mode for mode in modes if mode.scale.ndim == 1):
        blur, known = Blur(potential, bulk.scale), list(full.values())
        if not (mode := search(blur, bulk.centre, known, np.diag(bulk.scale))):
            break
        is_there = mode not in known and mode.holds(bulk.centre, blur)
        full[bulk] = replace(mode, centre=bulk.centre) if is_there else mode  # for a warm start
    return [full.get(mode, mode) for mode in modes]


def _dispersed(potential: Potential, mode: Mode, generator: np.random.Generator) -> np.ndarray:
    """Draw a z that is wider than the posterior, unless a wall stands there."""
    z, lowest = _DISPERSION * generator.normal(size=len(mode.centre)), potential(mode.centre)[0]
    while potential(position((mode.centre, mode.scale), z))[0] > lowest + 10 * (z @ z + len(z)):
        z *= 0.7
    return z
