"""Choose the regressor's likelihood, by how well each explains what a quick forest leaves over.

A forest predicts each row from the trees that did not see it. Each candidate's outputs are then
fitted as a simple function of that prediction, which takes a moment, where fitting a network under
each would multiply the cost.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro import poutine
from scipy import optimize
from sklearn.ensemble import ExtraTreesRegressor
from torch.distributions import biject_to

from bayesnets import nn
from bayesnets.estimators.checks import count_outputs
from bayesnets.estimators.features import centre_and_spread, wild_rows
from bayesnets.estimators.models import (
    BentNegativeBinomial,
    FlooredStudentT,
    TiedValues,
    least_noise,
)
from bayesnets.predictive.families import describe
from bayesnets.runtime.seeds import Seed

_FEWEST_ROWS, _MOST_ROWS = 50, 4000
_FEWEST_AMOUNTS = 20  # distinct ones; fewer are ratings or the like
_SMALL_COUNT = 20  # if nearly all are larger, their being whole hardly matters
_LARGEST_COUNT = 100_000  # whose probability single precision can hold
_FINEST = 3.5e-3  # deviations: the narrowest cell that is scored, which holds the least noise
_MOST_TIES, _HEAVY_TIE, _LIGHT_TIE = 10, 0.05, 0.01  # values, and shares of the rows
_LEAD = 2.0  # standard errors, by which another continuous likelihood must beat the Student-t
# In nats a row. A sampler often errs far less than the forest, whose residuals then mislead.
_CLEAR_LEAD = 0.05


def units_of(likelihood: Callable, y: np.ndarray, weight: np.ndarray | None) -> tuple[float, float]:
    """Return the shift and scale that a candidate needs taken out of one target."""
    if isinstance(likelihood, nn.NegativeBinomial):
        return 0.0, 1.0
    if not isinstance(likelihood, nn.GammaMixture):
        centre, spread = centre_and_spread(y, weight)
        return centre, spread or 1.0
    return 0.0, centre_and_spread(y[y > 0], None if weight is None else weight[y > 0])[0] or 1.0


def choose(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray | None, is_sampled: bool, seed: Seed
) -> Callable | None:
    """Return the best likelihood for a target of shape ``(rows,)``; None for the Student-t."""
    candidates = _candidates(y, weight)
    if not candidates:
        return None
    rng = np.random.default_rng(int(seed))
    rows = rng.permutation(len(y))[:_MOST_ROWS]
    step = max(np.diff(np.unique(y)).min(), _FINEST * centre_and_spread(y, None)[1])
    units = [units_of(likelihood, y, weight) for likelihood in candidates]
    x, y, weight = x[rows], y[rows], np.ones(len(rows)) if weight is None else weight[rows]
    if np.count_nonzero(y != np.median(y)) < _FEWEST_ROWS // 5:
        return None
    weight, basis = weight / weight.mean(), _basis(x, y, int(rng.integers(2**31)))
    scores = [
        weight * _log_scores(likelihood, basis, (y - shift) / scale, weight, step / scale)
        for likelihood, (shift, scale) in zip(candidates, units, strict=True)
    ]

    def is_ahead(number: int, rival: int = 0) -> bool:
        gains, likelihood = scores[number] - scores[rival], candidates[number]
        margin = _LEAD * gains.std() / np.sqrt(len(gains))
        if isinstance(likelihood, TiedValues):
            gains -= len(likelihood.values) * basis.shape[1] / len(y)  # for their slopes (Akaike)
            other = candidates[rival]
            is_exact = isinstance(other, nn.NegativeBinomial) or getattr(other, "zeros", False)
            return gains.mean() > (max(margin, _CLEAR_LEAD) if is_exact else -margin)
        if isinstance(likelihood, nn.NegativeBinomial):  # counts, unless they say otherwise
            return gains.mean() > -margin
        return gains.mean() > max(margin, _CLEAR_LEAD * is_sampled)

    last = len(candidates) - 1
    has_ties = isinstance(candidates[last], TiedValues)
    leaders = filter(is_ahead, range(1, len(candidates) - has_ties))
    best = max(leaders, key=lambda number: scores[number].sum(), default=0)
    if has_ties and is_ahead(last, best):
        best = last
    return candidates[best] if best else None


def _candidates(y: np.ndarray, weight: np.ndarray | None) -> list[Callable]:
    """Return the Student-t, and the others that could have given these targets."""
    centre, spread = centre_and_spread(y, None)
    if len(y) < _FEWEST_ROWS or not spread or wild_rows(y).any():
        return []
    floor = least_noise(torch.tensor((y - centre) / spread).float())
    found: list[Callable] = [FlooredStudentT((floor,))]
    is_varied = len(np.unique(y)) >= _FEWEST_AMOUNTS
    if is_varied:
        found.append(nn.GaussianMixture(floor))
    if is_varied and y.min() >= 0:
        found.append(nn.GammaMixture(zeros=bool(y.min() == 0)))
    are_counts = y.min() >= 0 and y.max() <= _LARGEST_COUNT and not (y % 1).any()
    if are_counts and np.quantile(y, 0.1) < _SMALL_COUNT:
        found.append(BentNegativeBinomial(linear_from=float(y.max())))
    found += _ties(y, weight, floor)
    return found if len(found) > 1 else []


def _ties(y: np.ndarray, weight: np.ndarray | None, floor: float) -> list[TiedValues]:
    """Return the likelihood of the commonest values, if one is common enough to matter."""
    values, counts = np.unique(y, return_counts=True)
    shares = counts / (len(y) + 1)  # so that a value that was never seen stays possible
    tied = np.sort(np.argsort(-counts, kind="stable")[:_MOST_TIES])
    tied = tied[(shares[tied] >= _LIGHT_TIE) & (counts[tied] > 2)]
    if not len(tied) or counts.max() < max(_HEAVY_TIE * len(y), _FEWEST_ROWS // 5):
        return []
    centre, spread = centre_and_spread(y, weight)
    standardised = (values[tied] - centre) / (spread or 1.0)
    return [TiedValues(floor, tuple(standardised.tolist()), tuple(shares[tied].tolist()))]


def _basis(x: np.ndarray, y: np.ndarray, seed: int) -> torch.Tensor:
    """Return a constant, the forest's out-of-bag mean and its logarithm, ``(rows, 2 or 3)``."""
    # It takes no weights: a heavy row would be in every tree's bag.
    forest = ExtraTreesRegressor(
        40, min_samples_leaf=2, max_features=0.5, bootstrap=True, oob_score=True, random_state=seed
    )
    mean = forest.fit(x, y / np.abs(y).max()).oob_prediction_
    views = [mean, np.log(mean + 0.02 * mean.mean())] if y.min() >= 0 else [mean]
    orthogonal = np.linalg.qr(np.column_stack([np.ones(len(y)), *views]))[0]
    return torch.tensor(orthogonal * np.sqrt(len(y)))


def _log_scores(
    likelihood: Callable, basis: torch.Tensor, y: np.ndarray, weight: np.ndarray, step: float
) -> np.ndarray:
    """Fit a candidate, and return the log probability that it gives each target, as rounded.

    Probabilities, unlike densities, compare across counts, amounts and a mass at zero.
    """
    with torch.enable_grad():
        distribution = _fitted(likelihood, basis, torch.tensor(y)[:, None], torch.tensor(weight))
    family, tensors = describe(distribution, len(y))
    p = {name: value.detach().numpy()[None] for name, value in tensors.items()}
    return np.log((family.cdf(p, y + step / 2) - family.cdf(p, y - step / 2)).clip(1e-14))


def _fitted(
    likelihood: Callable, basis: torch.Tensor, y: torch.Tensor, weight: torch.Tensor
) -> Any:
    """Return the distribution at the posterior's mode, with outputs linear in the basis."""
    slopes = basis.new_zeros(basis.shape[1], count_outputs(likelihood, 1))
    trace = poutine.trace(likelihood).get_trace(basis @ slopes)
    priors: dict[str, Any] = {name: trace.nodes[name]["fn"] for name in trace.stochastic_nodes}
    starts = [biject_to(prior.support).inv(prior.mean) for prior in priors.values()]
    shapes = [part.shape for part in (slopes, *starts)]

    def at(theta: torch.Tensor) -> tuple[Any, torch.Tensor]:
        pieces = theta.split([shape.numel() for shape in shapes])
        slopes, *free = map(torch.reshape, pieces, shapes)
        sites = {n: biject_to(priors[n].support)(v) for n, v in zip(priors, free, strict=True)}
        log_prior = sum(priors[name].log_prob(value) for name, value in sites.items())
        distribution = poutine.condition(likelihood, sites)(basis @ slopes)
        return distribution, log_prior - slopes.square().sum() / 50

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        distribution, log_prior = at(theta := torch.tensor(point, requires_grad=True))
        value = -(weight @ distribution.log_prob(y)[:, 0] + log_prior) / len(y)
        return value.item(), torch.autograd.grad(value, theta)[0].numpy()

    start = torch.cat([part.flatten() for part in (slopes, *starts)]).numpy()
    options = {"maxiter": 80, "ftol": 1e-6}
    found = optimize.minimize(
        loss, start, jac=True, bounds=[(-15, 15)] * len(start), options=options
    )
    return at(torch.tensor(found.x))[0]
