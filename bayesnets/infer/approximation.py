"""How far a Gaussian is from the posterior of a model that is no network.

A small model is judged by importance sampling (Yao et al., 2018). Weights p(θ, y) / q(θ) would turn
draws of q into the posterior's. If their tail is heavy, with a Pareto shape k above 0.7, then q
misses some of the posterior. Otherwise the weighted moments show the errors of q's own.

With many latents or rows, that takes too many draws. A few gradients then stand in: if q is the
posterior, a Newton step with q's covariance leads from any draw straight back to q's mean.
"""

import math
from collections.abc import Callable, Mapping

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.problem import Problem
from bayesnets.infer.whitening import suits_whitening
from bayesnets.model.density import Density
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.symmetry import is_network
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FactoredNormal
from bayesnets.runtime.data import Table

History = Mapping[str, Tensor]

PARETO_K = "Pareto k"
_MOST_DRAWS, _FEWEST_DRAWS = 2000, 400
_MOST_GRADIENTS, _ONE_BY_ONE, _FEWEST_GRADIENTS = 64, 32, 16
_WORK = 2**24  # numbers in the largest activation, over all draws
_AT_ONCE = 2**20
_TOLERANCE = 0.25  # in a mean, as a share of its sd, and in that sd
# In sds. An sd that is a third too small gives this, as does a correlation of 0.6 that is left out.
_MOST_MISS = 0.45
_CURE = "Use method='nuts'."
_NOT_GAUSSIAN = (
    "These draws misstate the posterior, which is far from Gaussian, or has correlations that "
    f"they leave out. {_CURE}"
)


@torch.no_grad()
def check_approximation(
    problem: Problem,
    density: Density,
    gaussian: FactoredNormal,
    history: History,
    trouble: str = _NOT_GAUSSIAN,
) -> None:
    """Note the Gaussian's errors, if the run in its ``history`` took much longer."""
    if count := _affordable_draws(problem, density, history):
        noise = (problem.seed / "importance").normal(count, density.size, like=gaussian.mean)
        thetas = gaussian.mean + noise @ _root(gaussian).T
        _weigh(problem, density, thetas, -noise.square().sum(1) / 2, trouble)
    elif count := _affordable_gradients(problem, density, history):
        _note_misses(problem, _newton_misses(problem, density, gaussian, count), trouble)


def check_members(problem: Problem, thetas: Tensor, history: History) -> None:
    """Do the like for the Gaussian with the moments of an ensemble, ``(members, size)``."""
    density = problem.density.holding_points(thetas[0])
    if len(thetas) < 2 or not _may_check(problem, density, history):
        return
    thetas = thetas[:, : density.size]
    mean, sds = thetas.mean(0), thetas.std(0)
    gaussian = FactoredNormal(mean, sds)
    if len(thetas) > 2 * density.size:  # enough to show the correlations
        gaussian = FactoredNormal(mean, 0 * sds, (thetas - mean).T / math.sqrt(len(thetas) - 1))
    trouble = f"The members' spread misstates this model's posterior. {_CURE}"
    check_approximation(problem, density, gaussian, history, trouble)


@torch.no_grad()
def check_guide(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    log_q: Tensor,
    history: History,
    slopes: Callable[[int], Tensor] | None,
) -> None:
    """Do the like for draws of a Pyro guide, whose ``log_q`` is over the model's own values.

    ``slopes(count)`` gives that many gradients of a log weight, with respect to the normal noise
    behind a draw. For a diagonal Gaussian, those are the misses of Newton steps.
    """
    trouble = f"These draws misstate the posterior, which the guide cannot follow. {_CURE}"
    count = _affordable_draws(problem, density, history)
    if count and len(thetas) >= _FEWEST_DRAWS / 2:
        _weigh(problem, density, thetas[:count], log_q[:count], trouble, jacobian=False)
    elif slopes and (count := _affordable_gradients(problem, density, history)):
        _note_misses(problem, slopes(min(count, _ONE_BY_ONE)), trouble)


def _may_check(problem: Problem, density: Density, history: History) -> bool:
    is_function = isinstance(problem.data, Table) and problem.model.structure.is_repeatable
    is_long = bool(history) and history["loss"].shape[1] >= _FEWEST_DRAWS
    return is_function and is_long and density.size > 0 and not is_network(density.model)


def _affordable_draws(problem: Problem, density: Density, history: History) -> int:
    if not (_may_check(problem, density, history) and suits_whitening(density)):
        return 0
    count = min(_MOST_DRAWS, history["loss"].shape[1], _WORK // _width(problem))
    return count if count >= _FEWEST_DRAWS else 0


def _affordable_gradients(problem: Problem, density: Density, history: History) -> int:
    count = min(_MOST_GRADIENTS, _WORK // 4 // max(_width(problem), density.size))
    return count if count >= _FEWEST_GRADIENTS and _may_check(problem, density, history) else 0


def _width(problem: Problem) -> int:
    model = problem.model
    return model.structure.width * (len(problem.data) if model.has_rows else 1)


def _root(gaussian: FactoredNormal) -> Tensor:
    """Return a square root of the covariance, ``(size, size)``."""
    rows = gaussian.spread_(torch.eye(gaussian.noise_size).to(gaussian.mean))
    return torch.linalg.qr(rows.cpu().double()).R.T.to(rows)


def _newton_misses(
    problem: Problem, density: Density, gaussian: FactoredNormal, count: int
) -> Tensor:
    """Return how far from the mean θ + Σ ∇log p(θ) lands, in sds: ``(count, size)``."""

    def log_weights(noise: Tensor) -> Tensor:
        thetas = gaussian.mean + gaussian.spread_(noise.clone())
        return _log_joints(problem, density, thetas, True).sum() + noise.square().sum().cpu() / 2

    noise = (problem.seed / "newton").normal(count, gaussian.noise_size, like=gaussian.mean)
    slopes = torch.cat([value_and_grad(log_weights, some)[1] for some in noise.chunk(2)])
    sds = gaussian.spread_(noise).square().mean(0).sqrt()
    return gaussian.spread_(slopes) / sds


def _note_misses(problem: Problem, misses: Tensor, trouble: str) -> None:
    worst = misses.abs().mean(0).max()
    problem.note(Finding.at_most("miss of a Newton step, in sds", worst, _MOST_MISS, trouble))


def _log_joints(problem: Problem, density: Density, thetas: Tensor, jacobian: bool) -> Tensor:
    """Score the vectors, or the first few of them if the model takes only one at a time."""
    rows = problem.data.everything()

    def log_joint(theta: Tensor) -> Tensor:
        return density.log_joint(theta, rows, jacobian=jacobian)

    def guarded(theta: Tensor) -> Tensor:
        try:
            return log_joint(theta)
        except FAILURES:
            return theta.new_tensor(-math.inf)

    try:
        found = torch.vmap(log_joint, chunk_size=max(1, _AT_ONCE // _width(problem)))(thetas)
    except FAILURES:  # a branch on a value, or a matrix that one draw makes singular
        found = torch.stack([guarded(theta) for theta in thetas[:_FEWEST_DRAWS]])
    return found.cpu().double().nan_to_num(-math.inf, -math.inf, -math.inf)


def _weigh(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    log_q: Tensor,
    trouble: str,
    jacobian: bool = True,
) -> None:
    log_p = _log_joints(problem, density, thetas, jacobian)
    thetas, log_q = (tensor[: len(log_p)].cpu().double() for tensor in (thetas, log_q))
    weights = (log_p - log_q).softmax(0)
    share = float(1 / weights.square().sum() / len(weights))
    standard = (thetas - thetas.mean(0)) / thetas.std(0)
    shift = weights @ standard
    sds = (weights @ (standard - shift).square()).sqrt()
    tail = weights.topk(1 + int(3 * math.sqrt(len(weights)))).values
    k = float(fit_generalized_pareto((tail[:-1] - tail[-1]).clamp(min=1e-300) * len(weights))[0])
    is_even = share > 0.5  # such weights have a tail of some shape too, and it does no harm
    problem.note(
        Finding(PARETO_K, k, "") if is_even else Finding.at_most(PARETO_K, k, 0.7, trouble),
        Finding.at_least("effective share of importance draws", share, 0.1, trouble),
        Finding.at_most("error of a mean, in sds", shift.abs().max(), _TOLERANCE, trouble),
        Finding.at_most("error of an sd", (1 / sds - 1).abs().max(), _TOLERANCE, trouble),
    )
