"""Nonconformity scores, each as a family of regions that grow with a threshold.

An answer's score is the least threshold at which its row's region holds it (Gupta, Kuchibhotla
and Ramdas 2022). Scores and thresholds have shape ``(obs, column)``, with a column per output.
A target that does not count is NaN, and so is its score.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bayesnets.predictive.predictive import Predictive

REGRESSION_SCORES = ("normalized", "absolute", "quantile")  # the default comes first
CLASSIFICATION_SCORES = ("lac", "aps", "raps")


@dataclass(frozen=True)
class NestedIntervals:
    """The intervals ``[lower - t * scale, upper + t * scale]``, each part ``(obs, output)``.

    A one-sided bound has an infinite ``lower`` or ``upper``.
    """

    lower: np.ndarray
    upper: np.ndarray
    scale: np.ndarray
    joint: bool

    def scores(self, y: np.ndarray) -> np.ndarray:
        """How many scales each target lies outside. Outputs covered jointly share the worst."""
        y = y.reshape(self.scale.shape)
        scores = np.maximum(self.lower - y, y - self.upper) / self.scale
        return np.fmax.reduce(scores, axis=1, keepdims=True) if self.joint else scores

    def region(self, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bounds at a threshold. They shrink to the middle, and never cross."""
        middle = (self.lower + self.upper) / 2
        lower = np.minimum(-reach(-self.lower, self.scale, threshold), middle)
        upper = np.maximum(reach(self.upper, self.scale, threshold), middle)
        return squeezed(lower), squeezed(upper)

    def __getitem__(self, rows: slice) -> "NestedIntervals":
        return NestedIntervals(self.lower[rows], self.upper[rows], self.scale[rows], self.joint)


@dataclass(frozen=True)
class NestedSets:
    """The sets of classes whose ``table`` entry, ``(obs, class)``, is at most t."""

    table: np.ndarray

    def scores(self, y: np.ndarray) -> np.ndarray:
        """The score of each row's class."""
        y = y.reshape(-1, 1)
        scores = np.take_along_axis(self.table, np.nan_to_num(y).astype(np.intp), axis=1)
        return np.where(np.isnan(y), np.nan, scores)

    def region(self, threshold: np.ndarray) -> np.ndarray:
        """Which classes are in, at a threshold that may differ by row and by class."""
        return self.table <= threshold

    def __getitem__(self, rows: slice) -> "NestedSets":
        return NestedSets(self.table[rows])


def reach(edge: np.ndarray, scale: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    """``edge + threshold * scale``, never short of a target whose score equals the threshold.

    Counts and rounded measurements tie with the threshold all the time, and a bound that rounding
    left one bit short would miss every one of them.
    """
    with np.errstate(invalid="ignore"):  # inf - inf, in bounds that are replaced below
        bound = edge + threshold * scale
        short = (np.nextafter(bound, np.inf) - edge) / scale <= threshold
        slack = 4 * np.finfo(float).eps * (np.abs(edge) + np.abs(threshold * scale))
        bound = np.where(short & np.isfinite(bound), bound + slack, bound)
    return np.where(np.isinf(edge), edge, bound)


def squeezed(bound: np.ndarray) -> np.ndarray:
    """A bound as users get it: ``(obs,)`` for one output."""
    return bound[:, 0] if bound.shape[1] == 1 else bound


def nested_intervals(
    pred: Predictive, score: str, level: Fraction, side: str, joint: bool
) -> NestedIntervals:
    """Intervals around the mean (Lei et al. 2018) or two quantiles (CQR; Romano et al. 2019)."""

    def columns(summary: np.ndarray, name: str) -> np.ndarray:
        if not np.isfinite(summary).all():
            raise ValueError(
                f"score={score!r} needs a finite predictive {name} in every row. "
                "For tails too heavy to have one, use score='quantile'."
            )
        return np.asarray(summary, float).reshape(len(pred), int(np.prod(summary.shape[1:])))

    if score == "quantile":
        tail = float(1 - level) / (2 if side == "both" else 1)
        lower, upper = (columns(pred.quantile(q), "quantile") for q in (tail, 1 - tail))
    else:
        lower = upper = columns(pred.mean, "mean")
    scale = columns(pred.std, "spread") if score == "normalized" else np.ones_like(lower)
    if not scale.all():
        raise ValueError(
            f"score='normalized' divides by the predictive spread, which is zero in row "
            f"{np.argmin(scale.all(axis=1))}. For point predictions use score='absolute'."
        )
    return NestedIntervals(
        np.full_like(lower, -np.inf) if side == "upper" else lower,
        np.full_like(upper, np.inf) if side == "lower" else upper,
        scale,
        joint,
    )


def nested_sets(
    probs: np.ndarray, score: str, seed: int | None, penalty: float, free_ranks: int
) -> NestedSets:
    """Sets that take classes in order of probability. With no seed nothing is randomized.

    - LAC (Sadinle et al. 2019) scores a class by ``1 - p``.
    - APS (Romano et al. 2020) by the probability ranked above it, plus a uniform share of its own.
    - RAPS (Angelopoulos et al. 2021) adds ``penalty * max(0, rank - free_ranks)``.
    """
    probs = np.asarray(probs, float)
    if score == "lac":
        return NestedSets(1 - probs)
    order = np.argsort(-probs, axis=1, kind="stable")
    ranked = np.take_along_axis(probs, order, axis=1)
    scores = np.zeros_like(ranked)
    np.cumsum(ranked[:, :-1], axis=1, out=scores[:, 1:])
    if seed is not None:
        scores += _uniform_per_row(probs, seed) * ranked
    if score == "raps":
        scores += penalty * np.maximum(0, np.arange(1, probs.shape[1] + 1) - free_ranks)
    table = np.empty_like(scores)
    np.put_along_axis(table, order, scores, axis=1)
    return NestedSets(table)


def _uniform_per_row(probs: np.ndarray, seed: int) -> np.ndarray:
    """A uniform number for each row, ``(obs, 1)``, hashed from its probabilities and the seed.

    A generator would tie a row's set to its place in the batch, and asking again would give
    another answer. A hash keeps the score a fixed function of the row, as the guarantee needs.
    """
    keys = np.random.PCG64(seed).random_raw(probs.shape[1]) | np.uint64(1)
    bits = probs.astype(np.float32).view(np.uint32).astype(np.uint64) @ keys
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(11))[:, None] / 2.0**53
