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

from bayesnets.compiler.frames import position
from bayesnets.infer import collect
from bayesnets.infer.approximation import check_approximation
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.methods.svi.guides import GUIDES, GaussianGuide, MeanField, WhitenedFullRank
from bayesnets.infer.methods.svi.pyro_guide import fit_pyro_guide
from bayesnets.infer.optimiser import Loss, Objective, Training, minimise_whitened
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import Tuning
from bayesnets.infer.whitening import FEWEST_STEPS, Whitening, whiten_if_cheap
from bayesnets.model.density import Density
from bayesnets.model.replay import CORRELATIONS
from bayesnets.model.sites import acts_as, core_of
from bayesnets.options import check_choice, check_count, check_scales
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Tick

INIT_SCALE = 0.003
_START = 0.7  # of the spread that the curvature at a mode gives
_WHITENED, _CENTRE = "whitened mean", "whitening centre"


@dataclass(frozen=True, kw_only=True)
class SVI(Method):
    """Variational inference. Fast, but a mean-field guide understates correlated uncertainty.

    Parameters
    ----------
    guide
        ``"mean-field"``, ``"low-rank"`` or ``"full-rank"``; or a Pyro guide ``guide(x, y=None)``,
        such as ``AutoNormal(model)``, which is left unchanged. ``"auto"`` is full-rank for a small
        model that can be whitened, and mean-field for any other, such as a network.
    rank
        Of the low-rank guide.
    particles
        Draws of the weights in each step. They come in antithetic pairs, which cancels most of the
        noise in the scales' gradient. None takes 1 for the mean-field guide, and 2 for the others.
    init_scale
        The guide's standard deviations at the start. None takes 0.003, or for a whitened model
        what the curvature at its mode suggests.
    steps, batch_size, lr, draws
        See ``Method``. The default is 5,000 steps.

    Examples
    --------
    >>> SVI(guide="low-rank", rank=5, batch_size=64).rank
    5
    """

    name = "svi"
    guide: str | Callable = "auto"
    rank: int = 10
    particles: int | None = None
    init_scale: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(init_scale=self.init_scale)
        if self.particles is not None:
            check_count(self.particles, "particles")
        if not callable(self.guide):
            check_choice(self.guide, "guide", ("auto", *GUIDES))

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        training = Training.of(self, usual_steps=5000)
        if callable(self.guide):
            with (problem.seed / "method").as_default(problem.model.device):  # for its draws
                return fit_pyro_guide(
                    problem, self.guide, self.particles or 1, self.draws, training
                )

        problem.require_latents(self.name)
        (theta,) = problem.starts(1)
        steps = training.usual_steps if self.steps is None else self.steps
        previous = problem.start.previous
        is_worthwhile = steps >= FEWEST_STEPS or (previous and _WHITENED in previous.state)
        near = problem.start.recall(_CENTRE, theta)  # where the same rows find the same whitening
        if is_worthwhile and (found := whiten_if_cheap(problem, problem.density, [near], steps)):
            return self._fit_whitened(problem, found.frames[0], training)

        density = problem.density
        kind, guide = self._plain_guide(density.latent_size)
        shape = guide.start(self.init_scale or INIT_SCALE, problem.seed / "guide", theta)
        start = torch.cat([theta, problem.start.recall(kind, shape)])
        objective = self._objective(density, guide)
        tuning = Tuning.of(problem, objective, training, lambda t: torch.cat([t, shape]), lag=0.5)
        (vector,), history = tuning.minimise([start])
        theta, shape = vector.split([density.size, len(shape)])
        return self._result(problem, guide, theta, shape, history, {kind: shape})

    def _fit_whitened(self, problem: Problem, frame: Whitening, training: Training) -> FitResult:
        """Move the mean in whitened coordinates. A stated guide keeps its family of Gaussians."""
        density, size = problem.density, problem.density.latent_size
        sds = frame.conditional_sds[:size]
        scale = _START * sds if self.init_scale is None else torch.full_like(sds, self.init_scale)
        guide: GaussianGuide
        if frame.scale.ndim == 2 and self.guide in ("auto", "full-rank"):
            inverse = frame.scale.cpu().double().inverse()[:, :size]  # given the point estimates
            upper = torch.linalg.qr(inverse).R
            root = upper.inverse() * upper.diagonal().sign()  # so that a warm start finds the same
            kind, guide = "whitened full-rank", WhitenedFullRank(root.to(frame.scale))
            scale = scale / sds
        else:
            kind, guide = self._plain_guide(size)
        shape = problem.start.recall(kind, guide.start(scale, problem.seed / "guide", frame.centre))
        # A warm start keeps its offset from the mode, which new rows may have moved far.
        z = problem.start.recall(_WHITENED, torch.zeros_like(frame.centre))
        objective, start = self._objective(density, guide), torch.cat([z, shape])
        (vector,), history = minimise_whitened(problem, objective, [frame], [start], training)
        z, shape = vector.split([density.size, len(shape)])
        state = {kind: shape, _WHITENED: z, _CENTRE: frame.centre}
        return self._result(problem, guide, position(frame, z), shape, history, state)

    def _plain_guide(self, size: int) -> tuple[str, GaussianGuide]:
        kind = "mean-field" if self.guide == "auto" else str(self.guide)
        return kind, GUIDES[kind](size, self.rank)

    def _objective(self, density: Density, guide: GaussianGuide) -> Objective:
        particles = self.particles or (1 if isinstance(guide, MeanField) else 2)
        noise = guide.noise_size * math.ceil(particles / 2)
        return Objective(density, negative_elbo(density, guide, particles), noise, is_noisy=True)

    def _result(
        self,
        problem: Problem,
        guide: GaussianGuide,
        theta: Tensor,
        shape: Tensor,
        history: dict[str, Tensor],
        state: dict[str, Tensor],
    ) -> FitResult:
        gaussian = guide.gaussian(theta[: guide.size], shape)
        latent = problem.density.holding_points(theta)
        check_approximation(problem, latent, gaussian, history)
        return collect.from_gaussians(problem, latent, [gaussian], self.draws, history, state=state)


@tunes.register
def _(method: SVI) -> bool:
    return not callable(method.guide)


def negative_elbo(density: Density, guide: GaussianGuide, particles: int) -> Loss:
    """Return the loss over the vector (latent means, point estimates, the guide's shape)."""
    exact = {} if isinstance(guide, WhitenedFullRank) else _priors_with_closed_form(density)
    points = density.size - density.latent_size

    def widened(latent: Tensor) -> Tensor:
        return torch.nn.functional.pad(latent, (0, points)) if points else latent

    def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
        mean, shape = vector.split([density.size, len(vector) - density.size])
        spread = guide.spread(shape, tick.noise.reshape(-1, guide.noise_size))
        variance = widened(spread.variance)
        expected = density.gaussian_log_prior(mean, variance)
        elbo = spread.entropy + expected
        for name, prior in exact.items():
            place, form = density.slices[name], prior.batch_shape
            q = Normal(
                mean[place].view(form), variance[place].view(form).sqrt(), validate_args=False
            )
            elbo = elbo - (kl_divergence(q, prior) + q.entropy()).sum()
        for particle in range(particles):
            offset = widened(spread.offsets[particle // 2])
            theta = mean - offset if particle % 2 else mean + offset
            replay = density.replay(theta, tick.batch)
            sampled = density.log_likelihood(replay, tick.batch)
            if CORRELATIONS in replay.factors and not isinstance(guide, MeanField):
                # A joint prior's two parts nearly cancel, and so must their noise.
                sampled = sampled + density.gaussian_log_prior(theta) - expected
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
