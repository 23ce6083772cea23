"""The conformal quantile: which of the held-out scores becomes the threshold."""

import math
from fractions import Fraction

import numpy as np

from bayesnets.errors import TooFewRowsWarning, warn
from bayesnets.options import check_level


def exact_level(level: float | Fraction) -> Fraction:
    """The level as written. In binary, 100 * 0.55 exceeds 55 and would round up to rank 56."""
    check_level(level)
    return Fraction(str(level))


def rank(rows: int, level: Fraction) -> int:
    """The rank, from 1, that a new score stays within with probability at least ``level``."""
    return math.ceil((rows + 1) * level)


def order_statistic(scores: np.ndarray, k: int) -> np.ndarray:
    """The k-th smallest score along the last axis: +inf past the last, -inf before the first."""
    if not 1 <= k <= scores.shape[-1]:
        return np.full(scores.shape[:-1], np.inf if k > 0 else -np.inf)
    return np.partition(scores, k - 1, axis=-1)[..., k - 1].copy()  # lets the other scores go


class Ranking:
    """Calibration scores in order, ready to give thresholds.

    With weights this is the quantile of Tibshirani, Barber, Candès and Ramdas (2019): the new row
    puts its own weight at +inf, and the threshold is the first score at which the running weight
    reaches ``level`` of the total.
    """

    def __init__(self, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        order = np.argsort(scores)[: np.count_nonzero(~np.isnan(scores))]  # NaN is masked, and last
        self.scores = np.append(scores[order], np.inf)
        if weights is not None:
            # Equal weights become exactly 1, and so give the unweighted rank.
            self.unit = weights[order].max(initial=0) or 1.0
            self.running = np.cumsum(np.append(0, weights[order] / self.unit))

    def __len__(self) -> int:
        return len(self.scores) - 1

    def threshold(self, level: Fraction) -> float:
        """The threshold for a new row that is exchangeable with the calibration rows."""
        return self.scores[rank(len(self), level) - 1]

    def weighted_thresholds(self, level: Fraction, weights: np.ndarray) -> np.ndarray:
        """One threshold for each new row's weight."""
        total = self.running[-1] + weights / self.unit
        needed = total * float(level.numerator) / float(level.denominator)  # exact for whole totals
        position = np.searchsorted(self.running, needed) - 1
        return self.scores[position]  # with no weight at all this is -1, the +inf at the end


def warn_unbounded(cause: str, cure: str) -> None:
    """Tell the user, at their own line of code, that an answer rules nothing out."""
    warn(f"{cause}, so intervals are infinite and sets hold every class. {cure}", TooFewRowsWarning)


def warn_too_few(rows: str, level: Fraction) -> None:
    """Warn that ``rows``, such as "8" or "3 in group 1", cannot back the level."""
    needed = math.ceil(level / (1 - level))
    warn_unbounded(
        f"Level {float(level):g} needs at least {needed} calibration rows and has {rows}",
        "Add rows or lower the level.",
    )
