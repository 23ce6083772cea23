"""Judge a Gaussian by a few gradients, where importance sampling would take too many draws.

If it is the posterior, a Newton step with its covariance leads from any draw straight back to its
mean. In a latent's own sds, a mean that is δ off misses by δ. An sd that is r times the true one
misses by |1 - r²| times a standard normal, and a correlation ρ that is left out by ρ times one.
None of this grows with the number of latents.
"""

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.approximation.importance import AT_ONCE, log_joints
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FactoredNormal

MISS = "miss of a Newton step, in sds"
_MOST_MISS = 0.45  # as from an sd that is a third too small, or a correlation of 0.56


def misses(problem: Problem, density: Density, gaussian: FactoredNormal, count: int) -> Tensor:
    """Return how far from the mean θ + Σ ∇log p(θ) lands, in sds: ``(count, size)``."""

    def log_weights(noise: Tensor) -> Tensor:
        thetas = gaussian.mean + gaussian.spread_(noise.clone())
        return log_joints(problem, density, thetas).sum() + noise.square().sum().cpu() / 2

    noise = (problem.seed / "newton").normal(count, gaussian.noise_size, like=gaussian.mean)
    pieces = noise.split(max(1, AT_ONCE // problem.activations))
    slopes = torch.cat([value_and_grad(log_weights, piece)[1] for piece in pieces])
    return gaussian.spread_(slopes) / gaussian.spread_(noise).square().mean(0).sqrt()


def finding(by_draw: Tensor, trouble: str) -> Finding:
    """Return the verdict on the latent whose steps miss most."""
    worst = by_draw.abs().mean(0).max()
    return Finding.at_most(MISS, worst, _MOST_MISS, trouble)
