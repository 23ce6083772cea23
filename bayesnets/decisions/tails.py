"""How bad it gets: tail quantiles, and the mean beyond them.

For any distribution, atoms included, the mean of the highest share t is q + E(Y - q)⁺ / t, where q
is the quantile at which that share begins (Rockafellar and Uryasev, 2002). The lower tail mirrors
this. In the code, `side` is 1 for the upper tail and -1 for the lower.
"""

import math
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np
from scipy import special, stats

from bayesnets.analysis.inputs import for_numbers
from bayesnets.options import check_choice, check_level
from bayesnets.predictive.chunks import first_chunk, map_rows
from bayesnets.predictive.families import Family, Parameters, Samples
from bayesnets.predictive.families.continuous import Normal, StudentT
from bayesnets.predictive.families.counts import CountFamily, Poisson
from bayesnets.predictive.families.general import SIMULATIONS
from bayesnets.predictive.predictive import Predictive

Tail = Literal["upper", "lower"]

_LEAST_SIMULATED = 15  # simulated targets that a tail must hold
_FARTHEST = 1e-13  # the tail probability at which integration stops


def value_at_risk(pred: Any, level: float = 0.95, *, tail: Tail = "upper") -> np.ndarray:
    """Give the value that a new observation passes with probability 1 - `level`.

    It is in the target's units and keeps its sign. Use `tail="upper"` for losses, and
    `tail="lower"` for gains. The shape is `(obs,)` or `(obs, output)`.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> value_at_risk(Predictive.from_gaussian([0.0], 1.0), 0.95, tail="lower").round(3)
    array([-1.645])
    """
    pred, share, side = _checked(pred, level, tail, "value_at_risk")
    return pred.quantile(level if side > 0 else share)


def expected_shortfall(pred: Any, level: float = 0.95, *, tail: Tail = "upper") -> np.ndarray:
    """Give the mean of the worst 1 - `level` of new observations, also called CVaR.

    Arguments, units and shape are as in `value_at_risk`. The result is exact for Gaussian,
    Student-t and count likelihoods and for samples. Other families are integrated if they have a
    cdf, and simulated if not. It is infinite where the tail has no mean, and NaN where the tail is
    too heavy to tell.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> expected_shortfall(Predictive.from_gaussian([0.0], 1.0), 0.95).round(3)
    array([2.063])
    """
    pred, share, side = _checked(pred, level, tail, "expected_shortfall")
    return map_rows(pred, lambda p: _shortfall(pred.family, p, share, side))


def _checked(pred: Any, level: float, tail: str, tool: str) -> tuple[Predictive, float, int]:
    pred = for_numbers(pred, tool)
    if check_level(level) < 0.5:
        raise ValueError(
            f"level is the share outside the tail, such as 0.95; got {level}. For the low end, "
            "use tail='lower'."
        )
    check_choice(tail, "tail", get_args(Tail))
    share = 1 - Fraction(str(level))
    if isinstance(pred.family, Samples):
        if share * pred.draws < 1:
            raise ValueError(
                f"Level {level} needs at least {math.ceil(1 / share)} samples to see its tail, and "
                f"there are {pred.draws}. Draw more, or lower the level."
            )
    elif share * SIMULATIONS < _LEAST_SIMULATED and not pred.family.has_exact_cdf(
        first_chunk(pred)
    ):
        raise ValueError(
            f"A {pred.family.name} has no cdf, and its simulation is too short for level {level}. "
            "Lower the level to 0.999, or pass Predictive.from_samples(pred.sample(n))."
        )
    return pred, float(share), 1 if tail == "upper" else -1


def _shortfall(family: Family, p: Parameters, share: float, side: int) -> np.ndarray:
    def quantiles(shares: Any) -> np.ndarray:
        return family.quantile(p, np.atleast_1d(1 - shares if side > 0 else shares))

    if isinstance(family, Samples):
        worst_first = -np.sort(-side * p["value"], 0)
        weights = (share * len(worst_first) - np.arange(len(worst_first))).clip(0, 1)
        return side * np.average(worst_first, 0, weights)
    if not family.has_exact_cdf(p):
        simulated = quantiles(share * (np.arange(2048) + 0.5) / 2048).mean(0)
        return np.where(np.less_equal(family.tail_index(p), 2), np.nan, simulated)
    (q,) = quantiles(share)
    if isinstance(family, Normal | StudentT):
        excess = (p["scale"] * _noise_excess(p, side * (q - p["loc"]) / p["scale"])).mean(0)
    elif isinstance(family, CountFamily):
        excess = _count_excess(family, p, q, side).mean(0)
    else:
        panels = max(2, math.ceil(math.log(share / _FARTHEST, 4)))
        excess = _integrated_excess(family, p, quantiles(share / 4.0 ** np.arange(panels)), side)
    return q + side * excess / share


def _noise_excess(p: Parameters, t: np.ndarray) -> np.ndarray:
    """Give E(noise - t)⁺ for each draw."""
    if "df" not in p:
        return stats.norm.pdf(t) - t * special.ndtr(-t)
    df = np.where(p["df"] > 1, p["df"], np.nan)
    excess = (df + t**2) / (df - 1) * stats.t.pdf(t, df) - t * special.stdtr(df, -t)
    return np.where(p["df"] > 1, excess, np.inf)


def _count_excess(family: CountFamily, p: Parameters, q: np.ndarray, side: int) -> np.ndarray:
    """Use k P(k) = mean P*(k - 1), where P* is the same Poisson, or has one more in its count."""
    mean = family.moments(p)[0]
    biased = p if isinstance(family, Poisson) else {**p, "total_count": p["total_count"] + 1}
    partial_mean = np.where(q > 0, mean * family.count_cdf(biased, (q - 1).clip(0)), 0)
    below = q * family.count_cdf(p, q) - partial_mean
    return below + mean - q if side > 0 else below


def _integrated_excess(family: Family, p: Parameters, edges: np.ndarray, side: int) -> np.ndarray:
    """Integrate the tail probability outwards, in panels over which it falls fourfold."""
    nodes, weights = special.roots_sh_legendre(32)
    widths, panels = np.diff(edges, axis=0), []
    for start, width in zip(edges, widths, strict=False):
        below = np.stack([family.cdf(p, start + node * width) for node in nodes])
        panels.append(np.abs(width) * np.tensordot(weights, 1 - below if side > 0 else below, 1))
    total = np.sum(panels, 0)
    beyond = np.where(np.less_equal(family.tail_index(p), 1 + 1e-6), np.inf, np.nan)
    return np.where(panels[-1] > 1e-3 * total, beyond, total)
