"""Judge an approximation q by importance sampling (Yao et al., 2018).

Weights p(θ, y) / q(θ) would turn draws of q into the posterior's. If their tail is heavy, with a
Pareto shape k above 0.7, then q misses some of the posterior. The weighted moments show the errors
of q's own, but only where there are draws. So a Gaussian is mixed with a wider one.
"""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import biject_to

from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.shortcuts import FAILURES
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FactoredNormal

PARETO_K = "Pareto k"
AT_ONCE = 2**20  # numbers in the largest activation
_ONE_BY_ONE = 600  # draws
_TOLERANCE = 0.25  # in a mean, as a share of its sd, and in that sd


class Draws(NamedTuple):
    """Vectors, their log densities under q and under what they came from, and which are q's own."""

    thetas: Tensor
    log_q: Tensor
    log_source: Tensor
    is_own: Tensor


def around(problem: Problem, gaussian: FactoredNormal, count: int) -> Draws:
    """Return that many draws of a Gaussian, and among them half as many of a wider one."""
    like, size = gaussian.mean, len(gaussian.mean)
    rows = gaussian.spread_(torch.eye(gaussian.noise_size).to(like))
    root = torch.linalg.qr(rows.cpu().double()).R.to(like)
    widths = like.new_tensor([1, 1, 1 + 2 / math.sqrt(size)])  # so that the two still overlap
    width = widths.repeat(count // 2)
    noise = width[:, None] * (problem.seed / "importance").normal(len(width), size, like=like)
    by_width = -noise.square().sum(1, keepdim=True) / (2 * widths**2) - size * widths.log()
    return Draws(like + noise @ root, by_width[:, 0], by_width.logsumexp(1), width == 1)


def findings(
    problem: Problem, density: Density, draws: Draws, trouble: str, jacobian: bool = True
) -> list[Finding]:
    """Return what the weights show. Errors are those of the values that the model sees."""
    log_p = log_joints(problem, density, draws.thetas, jacobian)
    values, log_q, log_source, is_own = (
        each[: len(log_p)].cpu().double() for each in (_values(density, draws.thetas), *draws[1:])
    )
    weights = (log_p - log_q)[is_own > 0].softmax(0)
    share = float(1 / weights.square().sum() / len(weights))
    tail = weights.topk(1 + int(3 * math.sqrt(len(weights)))).values
    k = float(fit_generalized_pareto((tail[:-1] - tail[-1]).clamp(min=1e-300) * len(weights))[0])
    is_even = share > 0.5  # such weights have a tail of some shape too, and it does no harm
    (mean, sd), (own_mean, own_sd) = (_moments(values, log - log_source) for log in (log_p, log_q))
    shift = ((mean - own_mean) / own_sd).abs().max()
    return [
        Finding(PARETO_K, k, "") if is_even else Finding.at_most(PARETO_K, k, 0.7, trouble),
        Finding.at_least("effective share of importance draws", share, 0.1, trouble),
        Finding.at_most("error of a mean, in sds", shift, _TOLERANCE, trouble),
        Finding.at_most("error of an sd", (own_sd / sd - 1).abs().max(), _TOLERANCE, trouble),
    ]


def log_joints(problem: Problem, density: Density, thetas: Tensor, jacobian: bool = True) -> Tensor:
    """Score the vectors, or the first few of them if the model takes only one at a time."""
    rows = problem.gathered.everything()

    def log_joint(theta: Tensor) -> Tensor:
        return density.log_joint(theta, rows, jacobian=jacobian)

    def guarded(theta: Tensor) -> Tensor:
        try:
            return log_joint(theta)
        except FAILURES:
            return theta.new_tensor(-math.inf)

    try:
        found = torch.vmap(log_joint, chunk_size=max(1, AT_ONCE // problem.activations))(thetas)
    except FAILURES:  # a branch on a value, or a matrix that one draw makes singular
        found = torch.stack([guarded(theta) for theta in thetas[:_ONE_BY_ONE]])
    return found.cpu().double().nan_to_num(-math.inf, -math.inf, -math.inf)


def _values(density: Density, thetas: Tensor) -> Tensor:
    """Return the entries that vary, ``(draws, entries)``. A range that moves is not applied."""
    by_site = [
        free if density.model.has_moving_support(n) else biject_to(density.sites[n].support)(free)
        for n, free in density.split(thetas).items()
    ]
    values = torch.cat([each.reshape(len(thetas), -1) for each in by_site], 1)
    varies = (values != values[0]).any(0)
    return values[:, varies] if varies.any() else values


def _moments(values: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    weights = log_weights.softmax(0)
    mean = weights @ values
    return mean, (weights @ (values - mean).square()).sqrt()
