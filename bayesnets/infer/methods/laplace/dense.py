"""Laplace for a model without rows: the exact Hessian of its whole log density."""

import math
from functools import partial

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer import collect
from bayesnets.infer.approximation import check_approximation
from bayesnets.infer.methods.laplace.prior import curvature_of
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FactoredNormal, FitResult

MOST_LATENTS = 2048
_NEWTON_STEPS, _TRIAL_DRAWS = 30, 32
_USE_NUTS = "Use method='nuts'."


def dense_laplace(
    problem: Problem, density: Density, theta: Tensor, draws: int, history: dict[str, Tensor]
) -> FitResult:
    """Finish the search for the mode with damped Newton steps, and fit a Gaussian there."""
    log_joint = partial(density.log_joint, batch=problem.some_rows)
    everything = torch.arange(density.size, device=theta.device)
    for _ in range(_NEWTON_STEPS):
        value, gradient = value_and_grad(log_joint, theta)
        hessian = curvature_of(log_joint, theta, everything)
        units = hessian.diagonal().abs().clamp(min=1e-30).rsqrt()  # eigh loses small eigenvalues
        curvatures, axes = torch.linalg.eigh((units[:, None] * hessian * units).nan_to_num())
        root = units[:, None] * axes * curvatures.abs().clamp(min=1e-12).rsqrt()
        step = (root @ (root.T @ gradient.double())).to(theta)
        trials = (theta + step * 0.5**halvings for halvings in range(20))
        better = next((trial for trial in trials if log_joint(trial) > value), None)
        if better is None or step @ gradient < 1e-6:
            break
        theta = better
    if not hessian.isfinite().all() and gradient.isfinite().all():
        raise ValueError(
            "The model's second derivative is not finite at the best point found. That of "
            "torch.logaddexp overflows, for one: use torch.logsumexp, or method='svi'."
        )
    if not curvatures.min() > 1e-10:
        raise ValueError(
            "The posterior has no peak for a Gaussian to fit: at the best point found it is flat "
            f"or curves upward, as a hierarchical model does where its scale is zero. {_USE_NUTS}"
        )
    gaussian = FactoredNormal(theta, torch.zeros_like(theta), root.to(theta), mirrored=True)
    check_gaussian(problem, density, gaussian)
    check_approximation(problem, density, gaussian, history)
    log_evidence = float(value + torch.linalg.slogdet(root * math.sqrt(2 * math.pi))[1])
    info = {"log_evidence": log_evidence, "structure": "full", "prior_precision_factor": 1.0}
    return collect.from_gaussians(problem, density, [gaussian], draws, history, info=info)


@torch.no_grad()
def check_gaussian(problem: Problem, density: Density, gaussian: FactoredNormal) -> None:
    """Note whether the log density falls from the mode as a Gaussian's does.

    It is then lower at a draw by χ²/2, which averages size / 2, and equally so at its mirror image.
    """
    draws = gaussian.draw(int(problem.seed / "trial"), range(_TRIAL_DRAWS))
    values = torch.zeros(_TRIAL_DRAWS + 1, dtype=torch.float64)
    for place, theta in enumerate([gaussian.mean, *draws]):
        for batch in problem.data.sweep(density.model.rows_per_pass()):
            replay = density.replay(theta, batch)
            values[place] += float(density.log_likelihood(replay, batch))
        values[place] += float(density.log_prior(theta, replay))
    falls, noise = values[0] - values[1:], math.sqrt(density.size / 2)
    skew = (falls[::2] - falls[1::2]).square().mean().sqrt() / 2
    excess = float((falls.mean() - density.size / 2).abs())
    trouble = (
        "The posterior is far from Gaussian around its mode, so these draws misstate it. In a "
        f"hierarchical model the joint mode is seldom typical. {_USE_NUTS}"
    )
    problem.note(
        Finding.at_most("excess fall of the log density", excess, 1 + noise, trouble),
        Finding.at_most("skew of the log density", float(skew), max(1, noise / 2), trouble),
    )
