"""The continuous ranked probability score, CRPS = ∫ (F(x) - [x ≥ y])² dx."""

from typing import Any

import numpy as np
import torch

from bayesnets.analysis.inputs import for_numbers
from bayesnets.analysis.scores import averaged
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.families import Family, Normal, Parameters, Samples
from bayesnets.predictive.targets import targets_of

PAIRWISE_DRAWS = 128  # beyond this, integrating is cheaper than visiting all pairs of draws
TAIL = 1e-7  # the probability left out at each end of the integral
_FARTHER = 1e-9  # a tail at which far less must be left out
TOLERANCE = 1e-6  # for each panel's error estimate, relative to the row's score


def crps(pred: Any, y: Any, *, pointwise: bool = False) -> Any:
    """Give the continuous ranked probability score, in the target's units. Lower is better.

    It generalises the absolute error to distributions, and is the score of the mixture over draws.
    It is exact for samples and for up to 128 Gaussian draws, and otherwise integrated to about one
    part in 10⁵. A family with no cdf in closed form is scored through simulated quantiles.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> round(crps(Predictive.from_gaussian([0.0], 1.0), [0.0]), 4)
    0.2337
    """
    pred = for_numbers(pred, "crps")
    targets = targets_of(pred, y)
    scores = map_rows(pred, lambda p, y: _crps(pred.family, p, y), targets.values)
    return averaged(scores, targets.weight, pointwise)


def _crps(family: Family, p: Parameters, y: np.ndarray) -> np.ndarray:
    if isinstance(family, Samples):
        return _of_samples(np.sort(p["value"], 0), y)
    if isinstance(family, Normal) and len(p["loc"]) <= PAIRWISE_DRAWS:
        return _of_gaussians(p["loc"], p["scale"] ** 2, y)
    # What follows needs many numbers for each row, so it takes few rows at a time.
    step = max(2**15 // max(16 * y[0].size, *(value[:, 0].size for value in p.values())), 1)
    score = _by_integration if family.has_exact_cdf(p) else _by_quantiles
    blocks = [slice(start, start + step) for start in range(0, len(y), step)]
    return np.concatenate([score(family, _rows(p, block), y[block]) for block in blocks])


def _of_samples(ordered: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Give E|X - y| - E|X - X'| / 2; on sorted samples the second term is a weighted sum."""
    n, errors = len(ordered), ordered - y
    return np.abs(errors).mean(0) - np.tensordot(np.arange(1 - n, n, 2) / n**2, errors, 1)


def _of_gaussians(loc: np.ndarray, variance: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Give E|X - y| - E|X - X'| / 2; each difference of two Gaussians is Gaussian."""
    half_spread = np.sqrt(variance / np.pi).sum(0)  # a draw paired with itself
    for draw in range(1, len(loc)):
        half_spread += _mean_absolute(loc[:draw] - loc[draw], variance[:draw] + variance[draw]).sum(
            0
        )
    return _mean_absolute(loc - y, variance).mean(0) - half_spread / len(loc) ** 2


def _mean_absolute(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    width = torch.from_numpy(2 * variance).sqrt_()
    t = torch.from_numpy(mean) / width
    return (width * (t * t.erf() + (-t * t).exp_() / np.sqrt(np.pi))).numpy()


def _by_quantiles(family: Family, p: Parameters, y: np.ndarray) -> np.ndarray:
    return _of_samples(family.quantile(p, (np.arange(512) + 0.5) / 512), y)


def _by_integration(family: Family, p: Parameters, y: np.ndarray) -> np.ndarray:
    """Integrate F² up to y and (1 - F)² from y on, halving panels until Simpson's rule settles."""
    counts = family.is_discrete(p)
    lowest, highest = family.quantile(p, np.array([TAIL, 1 - TAIL]))
    reach = np.concatenate([y - lowest, highest - y]).clip(0)
    if counts:  # in a panel of 4, 8, 16, ... all five nodes are whole numbers
        reach[:] = reach.max(tuple(range(1, y.ndim)), keepdims=True)  # outputs are halved together
        reach = 2 ** np.ceil(np.log2(reach + 1)).clip(2)
    # One entry per open panel: its row, its side of y, its start and its width.
    row, above = np.tile(np.arange(len(y)), 2), np.repeat([0.0, 1.0], len(y))
    start, width = np.concatenate([y - reach[: len(y)], y]), reach

    def integrand(share: float) -> np.ndarray:
        x, parameters = start + share * width, _rows(p, row)
        step = above.reshape(-1, *[1] * (y.ndim - 1))
        return (family.cdf(parameters, x) - step) ** 2

    total = 0.5 - family.cdf(p, y) if counts else np.zeros_like(y)  # the sum's two end terms
    left, middle, right = integrand(0), integrand(0.5), integrand(1)
    while len(row):
        early, late = integrand(0.25), integrand(0.75)
        coarse = width * (left + 4 * middle + right) / 6
        fine = width * (left + 4 * early + 2 * middle + 4 * late + right) / 12
        if counts:  # a panel that has met every count is their sum, and is halved no further
            summed = (left + right) / 2 + early + middle + late
            coarse, fine = (np.where(width <= 4, summed, rule) for rule in (coarse, fine))
        at_least = np.abs(total)
        np.add.at(at_least, row, width * np.minimum(left, right))
        # Rounding in the cdf, or in x itself, sets a floor that no halving can get under.
        allowed = TOLERANCE * at_least[row] + 1e-14 * (width + np.abs(start))
        rough = (np.abs(fine - coarse) > allowed).reshape(len(row), -1).any(1)
        np.add.at(total, row[~rough], (fine + (fine - coarse) / 15)[~rough])
        halves = [
            (row, row),
            (above, above),
            (start, start + width / 2),
            (width / 2, width / 2),
            (left, middle),
            (early, late),
            (middle, right),
        ]
        row, above, start, width, left, middle, right = (
            np.concatenate([first[rough], second[rough]]) for first, second in halves
        )
    # With tails as heavy as 1/√x the integral diverges, and what was left out is not small.
    left_out = TAIL**2 * (highest - lowest)
    if (is_large := left_out > 1e-4 * total + 1e-12).any():  # or the score is all but zero
        lowest, highest = family.quantile(p, np.array([_FARTHER, 1 - _FARTHER]))
        is_large &= _FARTHER**2 * (highest - lowest) > 0.1 * left_out
    return np.where(is_large, np.nan, total)


def _rows(p: Parameters, rows: Any) -> Parameters:
    return {name: value[:, rows] for name, value in p.items()}
