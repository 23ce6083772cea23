"""Stochastic variational inference: Bayes by Backprop (Blundell et al., 2015).

A Gaussian q over the unconstrained latent vector maximises

    ELBO = E_q[log p(y | x, θ)] + E_q[log p(θ)] + H[q],

with θ = mean + spread(noise), so that gradients pass through the draw. The entropy is exact, and
so is E_q[log p(θ)] for fixed Normal, LogNormal and Laplace priors: together, the closed-form KL.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Laplace, LogNormal, Normal, kl_divergence

from bayesnets.infer import collect
from bayesnets.infer.method import Method
from bayesnets.infer.methods.svi.guides import GUIDES, GaussianGuide
from bayesnets.infer.methods.svi.pyro_guide import fit_pyro_guide
from bayesnets.infer.optimiser import Loss, Objective, Training, minimise
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.sites import acts_as, core_of
from bayesnets.options import check_choice, check_count, check_positive
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Tick


@dataclass(frozen=True, kw_only=True)
class SVI(Method):
    """Variational inference. Fast, but a mean-field guide understates correlated uncertainty.

    Parameters
    ----------
    guide
        ``"mean-field"``, ``"low-rank"`` or ``"full-rank"``; or a Pyro guide ``guide(x, y=None)``,
        such as ``AutoNormal(model)``, which is left unchanged.
    rank
        Of the low-rank guide.
    particles
        Draws of the weights in each step. They come in antithetic pairs, which cancels most of the
        noise in the scales' gradient. None takes 1 for the mean-field guide, and 2 for the others.
    init_scale
        The guide's standard deviations at the start.
    steps, batch_size, lr, draws
        See ``Method``. The default is 5,000 steps.

    Examples
    --------
    >>> SVI(guide="low-rank", rank=5, batch_size=64).rank
    5
    """

    name = "svi"
    guide: str | Callable = "mean-field"
    rank: int = 10
    particles: int | None = None
    init_scale: float = 0.003
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.init_scale, "init_scale")
        if self.particles is not None:
            check_count(self.particles, "particles")
        if not callable(self.guide):
            check_choice(self.guide, "guide", GUIDES)

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        training = Training.of(self, usual_steps=5000)
        if callable(self.guide):
            with (problem.seed / "method").as_default(problem.model.device):  # for its draws
                return fit_pyro_guide(
                    problem, self.guide, self.particles or 1, self.draws, training
                )

        problem.require_latents(self.name)
        density, (theta,) = problem.density, problem.starts(1)
        guide = GUIDES[self.guide](density.latent_size, self.rank)
        shape = guide.start(self.init_scale, problem.seed / "guide", theta)
        shape = problem.start.recall(self.guide, shape)
        particles = self.particles or (1 if self.guide == "mean-field" else 2)
        loss = negative_elbo(density, guide, particles)
        noise = guide.noise_size * math.ceil(particles / 2)
        objective = Objective(density, loss, noise, is_noisy=True)
        (found,), history = minimise(problem, objective, [torch.cat([theta, shape])], training)
        theta, shape = found.split([density.size, len(shape)])
        gaussian = guide.gaussian(theta[: density.latent_size], shape)
        latent = density.holding_points(theta)
        return collect.from_gaussians(
            problem, latent, [gaussian], self.draws, history, state={self.guide: shape}
        )


def negative_elbo(density: Density, guide: GaussianGuide, particles: int) -> Loss:
    """Return the loss over the vector (latent means, point estimates, the guide's shape)."""
    exact = _priors_with_closed_form(density)
    points = density.size - density.latent_size

    def widened(latent: Tensor) -> Tensor:
        return torch.nn.functional.pad(latent, (0, points)) if points else latent

    def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
        mean, shape = vector.split([density.size, len(vector) - density.size])
        spread = guide.spread(shape, tick.noise.reshape(-1, guide.noise_size))
        variance = widened(spread.variance)
        elbo = spread.entropy + density.gaussian_log_prior(mean, variance)
        for name, prior in exact.items():
            place, form = density.slices[name], prior.batch_shape
            q = Normal(
                mean[place].view(form), variance[place].view(form).sqrt(), validate_args=False
            )
            elbo = elbo - (kl_divergence(q, prior) + q.entropy()).sum()
        for particle in range(particles):
            offset = widened(spread.offsets[particle // 2])
            replay = density.replay(mean - offset if particle % 2 else mean + offset, tick.batch)
            sampled = density.log_likelihood(replay, tick.batch)
            elbo = elbo + (sampled + density.other_log_prior(replay, skip=exact)) / particles
        return -elbo

    return loss


def _priors_with_closed_form(density: Density) -> dict[str, Distribution]:
    """Find the other fixed priors whose unconstrained form has a known KL from a Normal."""
    priors = {name: core_of(prior) for name, prior in density.model.shortcuts.fixed_priors.items()}
    return {
        name: prior.base_dist if isinstance(prior, LogNormal) else prior
        for name, prior in priors.items()
        if acts_as(prior, Laplace, LogNormal)
    }
