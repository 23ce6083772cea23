"""Adaptive conformal inference for streams (Gibbs and Candès 2021).

After each outcome the working level moves towards whatever would have been right,

    level[t + 1] = level[t] + rate[t] * (missed[t] - (1 - level)),

and the next threshold is the conformal quantile of recent scores at the working level. Above 1
nothing is missed and below 0 everything is, so the working level stays bounded, and with it the
sum of ``missed - (1 - level)``. The argument holds for any rates that never rise (Angelopoulos,
Barber and Bates 2024), and assumes nothing about the data.
"""

import math
from fractions import Fraction
from numbers import Real
from os import PathLike
from typing import Any, Self

import numpy as np
import xarray as xr

from bayesnets.analysis.conformal.base import Conformal, scored_rows
from bayesnets.analysis.conformal.ranks import order_statistic, rank, warn_too_few, warn_unbounded
from bayesnets.analysis.conformal.regions import Region, as_region, concatenate, covers
from bayesnets.analysis.conformal.scores import NestedIntervals, NestedSets
from bayesnets.analysis.inputs import as_predictive, held_out
from bayesnets.options import check_count
from bayesnets.predictive.targets import targets_of

_SHORTEST_WINDOW = 100
_HEAD_START = 100  # the automatic rate begins as if it had seen this many outcomes


class AdaptiveConformal(Conformal):
    """Intervals or sets for a stream, which keep their long-run coverage through any shift.

    Over T outcomes, with at most D others arriving between a prediction and its own outcome,
    coverage is within ``(1 + (D + 1) * first rate) / (T * last rate)`` of ``level``.

    Parameters
    ----------
    level : float
        The long-run coverage.
    score : str, optional
        As in `SplitConformal`, like ``side``, ``joint``, ``randomized``, ``seed``, ``penalty``
        and ``free_ranks``.
    rate : float or "auto"
        How far one outcome moves the working level, at most 1. ``"auto"`` needs no tuning: it
        falls with the square root of the number of outcomes.
    window : int, optional
        How many of the latest scores to rank. By default, as many as there are calibration rows,
        and at least 100.

    Attributes
    ----------
    scores_ : ndarray of shape (row, column)
        The window, oldest first, with a column for each output that is covered on its own.
        NaN stands for an output that the model masks.

    Examples
    --------
    A miss raises the working level, and with it the next interval:

    >>> from bayesnets import Predictive
    >>> standard = Predictive.from_gaussian(np.zeros(99), 1)
    >>> stream = AdaptiveConformal(level=0.9, rate=0.05).fit(standard, np.arange(1, 100))
    >>> stream.predict(standard[0])
    (array([-90.]), array([90.]))
    >>> stream.update(standard[0], [200]).working_level
    array([0.945])
    >>> stream.predict(standard[0])
    (array([-96.]), array([96.]))
    """

    _kind = "adaptive conformal"

    def __init__(
        self,
        level: float | Fraction = 0.9,
        score: str | None = None,
        *,
        rate: float | str = "auto",
        window: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(level, score, **options)
        if rate != "auto" and not (isinstance(rate, Real) and 0 < float(rate) <= 1):
            raise ValueError(f"rate must be 'auto', or above 0 and at most 1, not {rate!r}.")
        self._options["rate"] = rate if rate == "auto" else float(rate)
        self._options["window"] = window if window is None else check_count(window, "window")

    @property
    def working_level(self) -> np.ndarray:
        """The level now applied to the window, one for each column of ``scores_``."""
        self._fitted_layout()
        return self.level + self._shift

    def fit(self, pred: Any, y: Any) -> Self:
        """Start afresh from held-out rows, oldest first."""
        scores, _, layout = self._calibration(held_out(pred), y)
        scores, self._layout = scores[scored_rows(scores)], layout
        self._window = self._options["window"] or max(len(scores), _SHORTEST_WINDOW)
        self.scores_ = scores[-self._window :]
        self._shift, self._outcomes = np.zeros(scores.shape[1]), 0
        fewest = min(map(len, self._columns()))
        if rank(fewest, self._level) > fewest:
            warn_too_few(str(fewest), self._level)
        return self

    def predict(self, pred: Any) -> Region:
        """Give ``(lower, upper)``, or a boolean ``(obs, class)`` array, changing nothing."""
        nested, thresholds = self._nested_as_fitted(as_predictive(pred)), self._thresholds()
        self._warn_if_unbounded(thresholds)
        return nested.region(thresholds)

    def update(self, pred: Any, y: Any, *, issued: Region | None = None) -> Self:
        """Learn from outcomes.

        Parameters
        ----------
        pred : Predictive or ArviZ object
            The predictions that were made before the outcomes were known.
        y : array of shape (obs,) or (obs, output)
            The outcomes.
        issued : (lower, upper) or array of shape (obs, class), optional
            What `predict` gave for these rows. Pass it when feedback is late, that is, when other
            updates came in between. Without it rows are judged by what `predict` would give now.
        """
        pred = held_out(pred)
        nested, targets = self._nested_as_fitted(pred), targets_of(pred, y).masked
        region = as_region(nested.region(self._thresholds()))
        if issued is not None:
            expected, region = np.shape(region), as_region(issued)
            if np.shape(region) != expected:
                raise ValueError("issued must be what predict gave for exactly these rows.")
        self._learn(nested, targets, region)
        return self

    def replay(self, pred: Any, y: Any, *, delay: int = 0) -> Region:
        """Run a recorded stream row by row, and give the regions that would have been issued.

        Each outcome arrives after ``delay`` further predictions. All have been learned at the end.
        """
        pred, delay = held_out(pred), check_count(delay, "delay", 0)
        nested, targets = self._nested_as_fitted(pred), targets_of(pred, y).masked
        issued: list[Region] = []
        highest = -np.inf

        def learn(t: int) -> None:
            self._learn(nested[t : t + 1], targets[t : t + 1], as_region(issued[t]))

        for t in range(len(pred)):
            thresholds = self._thresholds()
            highest = max(highest, thresholds.max())
            issued.append(nested[t : t + 1].region(thresholds))
            if t >= delay:
                learn(t - delay)
        for t in range(max(0, len(pred) - delay), len(pred)):
            learn(t)
        self._warn_if_unbounded(highest)
        return concatenate(issued)

    def save(self, path: str | PathLike) -> None:
        """Write the stream's present state to a file, without pickle."""
        self._fitted_layout()
        arrays = {"shift": ("column", self._shift)}
        self._write(path, arrays, window=self._window, outcomes=self._outcomes)

    @classmethod
    def load(cls, path: str | PathLike) -> Self:
        """Read what `save` wrote, to go on from there."""
        return cls._read(path)[0]

    def _restore(self, arrays: xr.Dataset, header: dict[str, Any]) -> None:
        self._shift = arrays["shift"].to_numpy()
        self._window, self._outcomes = header["window"], header["outcomes"]

    def _columns(self) -> list[np.ndarray]:
        return [column[~np.isnan(column)] for column in self.scores_.T]

    def _thresholds(self) -> np.ndarray:
        return np.array(
            [
                order_statistic(scores, rank(len(scores), self._level + Fraction(shift)))
                for scores, shift in zip(self._columns(), self._shift, strict=True)
            ]
        )

    def _rate(self) -> float:
        if self._options["rate"] != "auto":
            return self._options["rate"]
        # Gradient descent's step D / (G sqrt(t)): the working level has about `tail` to travel,
        # and its gradients have standard deviation sqrt(tail * (1 - tail)).
        tail = min(self.level, 1 - self.level)
        return math.sqrt(tail / (1 - tail) / (_HEAD_START + self._outcomes))

    def _learn(
        self, nested: NestedIntervals | NestedSets, targets: np.ndarray, issued: Region
    ) -> None:
        covered, scores = covers(issued, targets), nested.scores(targets)
        counts = ~np.isnan(scores)
        if isinstance(issued, tuple):
            # An empty interval is issued as a point. A target that hits it is still a miss here,
            # or exact predictions would drive the working level down without limit.
            covered &= (issued[0] < issued[1]) | (self.working_level > 0)
        if self._options["joint"]:
            covered |= np.isnan(targets).reshape(covered.shape)
            covered = np.asarray(covered.all(axis=1, keepdims=True))
        # Rows of one batch all report the same error in the level. Correct it at most once.
        rate = np.minimum(self._rate(), 1 / counts.sum(axis=0).clip(1))
        self._shift = self._shift + rate * (self.level - covered).sum(axis=0, where=counts)
        scores = scores[counts.any(axis=1)]
        self._outcomes += len(scores)
        self.scores_ = np.concatenate([self.scores_, scores])[-self._window :]

    @staticmethod
    def _warn_if_unbounded(thresholds: np.ndarray | float) -> None:
        if np.isposinf(thresholds).any():
            warn_unbounded(
                "The working level has risen past what the window can back",
                "It falls again as outcomes are covered. A smaller rate makes this rarer.",
            )
