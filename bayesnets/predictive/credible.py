"""A central interval for one more draw, given only so many.

Quantiles of `n` draws hold it with probability `level * (n - 1) / (n + 1)`: for an ensemble of
five, 60% where 90% was asked. Weibull's quantiles, which put the `k`th draw at `k / (n + 1)`, hold
it as often as they claim, but end at the outermost draws. Beyond those, Student's prediction
interval is exact for Normal draws.
"""

import math

import numpy as np
from scipy import special

from bayesnets.predictive.families.base import Range

_ENOUGH_IN_A_TAIL = 5  # the usual quantiles then miss at most a fifth too often
_NEARLY_ONE = 0.999


@np.errstate(invalid="ignore")  # draws may be infinite
def credible_interval(draws: np.ndarray, level: float, possible: Range) -> np.ndarray:
    """Give both ends, `(2, ...)`, from draws `(n, ...)` of something within a `possible` range."""
    n, tail = len(draws), (1 - level) / 2
    is_few = round(n * tail) < _ENOUGH_IN_A_TAIL
    lower, upper = np.quantile(draws, [tail, 1 - tail], 0, method="weibull" if is_few else "linear")
    if (n + 1) * tail < _NEARLY_ONE:
        centre, spread = draws.mean(0), draws.std(0, ddof=1)
        reach = special.stdtrit(n - 1, 1 - tail) * math.sqrt(1 + 1 / n) * spread
        lower = np.fmin(lower, (centre - reach).clip(*possible))
        upper = np.fmax(upper, (centre + reach).clip(*possible))
    return np.stack([lower, upper])
