"""Microcanonical Langevin Monte Carlo (Robnik et al., 2023), ensembled as in Sommer et al. (2025).

A particle moves at unit speed, and the gradient only turns it. One step of size ε is

    O(ε/2) B(bε) A(ε/2) B((1 - 2b)ε) A(ε/2) B(bε) O(ε/2),

where A moves, B turns, and O adds noise that forgets the direction over a distance L. There is no
accept step. Instead ε is tuned so that the energy error's variance per dimension meets a target,
which bounds the bias. A rare step whose error is far too large is undone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.frames import Frame, position
from bayesnets.infer.chains import (
    adaptation_rate,
    begin_chains,
    check_for_a_funnel,
    from_chains,
    keeping_draws,
    least_power,
    place_chains,
)
from bayesnets.infer.method import Method
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.symmetry import is_network
from bayesnets.options import check_count, check_scales
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Step, Tick

_B = 0.1931833275037836  # McLachlan's minimal-norm splitting
_BLOW_UP = 1e4  # a squared energy error this many times the target is undone
_PERSISTENCE = 3.0  # L, in widths of the region seen lately, which understates a slow chain's range
# A network's curvature changes as its chain wanders, so tuning never quite stops.
_LEAST_RATE = 0.002
_ENERGY_VARIANCE, _FEW_LATENTS = 1e-3, 30
_FEW_STEPS, _LONG_WARMUP = 30, 1000  # such a warm-up does the rest of the training
_FEW_ROWS = 150  # with so few, a chain climbs out of any mode


class Particle(NamedTuple):
    """A position with its log density and gradient, and a unit velocity."""

    z: Tensor
    log_p: Tensor
    gradient: Tensor
    velocity: Tensor


class Tuning(NamedTuple):
    """The step size, and running moments: of the position, and the gradient's mean square."""

    step_size: Tensor
    mean: Tensor
    variance: Tensor
    power: Tensor


class ChainState(NamedTuple):
    """Where a chain is, what its warm-up has learned, and the coordinates that it moves in."""

    particle: Particle
    tuning: Tuning
    frame: Frame

    @property
    def theta(self) -> Tensor:
        """The position."""
        return position(self.frame, self.particle.z)


@dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Microcanonical Langevin chains, each begun at a trained network. It needs all rows at once.

    ``posterior.stats["undone"]`` is the share of steps that diverged, and more than 1% warns.

    Parameters
    ----------
    steps
        Steps of training before each chain begins, unless the model is whitened. None takes 1,000,
        but 30 for a regression with over 150 rows and more weights, if ``warmup`` is 1,000 or more.
    energy_variance
        The target for the energy error's variance per dimension. Lower is more exact, and mixes
        more slowly. Warm-up begins at ten times this. None takes 0.001, but for a model of over 30
        latent numbers that is no network, warm-up goes on to a lower one.
    precondition
        Whether each weight gets a step size of its own, from the size of its gradients.
    warmup, draws, thin, chains
        See ``Method``.

    Examples
    --------
    >>> MCLMC(chains=4, energy_variance=5e-4).draws
    100
    """

    name = "mclmc"
    samples = True
    steps: int | None = None
    warmup: int = 2000
    draws: int = 100
    thin: int = 20
    chains: int = 8
    energy_variance: float | None = None
    precondition: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.warmup, "warmup")
        check_scales(energy_variance=self.energy_variance)

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        problem.require_latents(self.name, least=2)  # in one dimension there is no way to turn
        problem.data.everything()  # which a loader refuses
        density, starts = begin_chains(problem, self.chains, self.draws, self.steps)
        return self._sample(problem, density, starts)

    def _sample(self, problem: Problem, density: Density, starts: list[Tensor]) -> FitResult:
        return from_chains(problem, density, *self._run(problem, density, starts))

    def _run(
        self, problem: Problem, density: Density, starts: list[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """Return the draws, their statistics, and the history."""
        rows = problem.data.everything()
        steps = self._training_steps(problem, density, starts[0])
        frames, starts = place_chains(problem, density, starts, self.warmup, steps)

        def begin(chain: int, frame: Frame, z: Tensor) -> ChainState:
            velocity = _unit((problem.seed / "velocity" / chain).normal(len(z), like=z))
            power = torch.full_like(z, 1.0 if frame else 10.0 * len(problem.data))
            tuning = Tuning(z.new_tensor(0.1), z, 1 / power, power)
            particle = Particle(z, *_slope(density, frame, z, rows), velocity)
            return ChainState(particle, tuning, frame)

        kept = range(self.warmup + self.thin, self.warmup + self.thin * self.draws + 1, self.thin)
        outcome = problem.runner.loop(
            density,
            self._step(problem, density),
            list(map(begin, range(self.chains), frames, starts)),
            steps=kept[-1],
            noise=density.size,
            label=self.name,
            callback=keeping_draws(kept),
        )
        by_draw = {
            n: r[:, self.warmup :].unflatten(1, (-1, self.thin)) for n, r in outcome.records.items()
        }
        if frames[0]:
            check_for_a_funnel(problem, density, outcome.records["loss"][:, self.warmup - 1 :])
        stats = {name: by_draw[name][..., -1] for name in ("step_size", "energy_error")}
        stats["undone"] = by_draw["undone"].mean(-1)
        thetas = torch.stack([torch.stack(chain) for chain in outcome.memories])
        history = {name: outcome.records[name] for name in ("loss", "step_size")}
        return thetas, stats, history

    def _training_steps(self, problem: Problem, density: Density, theta: Tensor) -> int | None:
        """Stop short, where a network could pass through every row.

        Its mode has no noise, and lies in a funnel whose depth grows with the rows.
        """
        if self.steps is not None or self.warmup < _LONG_WARMUP or not problem.model.has_rows:
            return self.steps
        is_new = problem.start.is_fresh and not problem.start.resumes_0_1
        may_be_caught = is_network(problem.model) and _FEW_ROWS < len(problem.data) <= density.size
        if not (is_new and may_be_caught):
            return None
        targets = density.replay(theta, problem.some_rows).observation.distribution
        return None if targets.support.is_discrete else _FEW_STEPS

    def _step(self, problem: Problem, density: Density) -> Step:
        target = self.energy_variance or _default_energy_variance(problem, density)
        looser = 10.0 if self.energy_variance else 10 * (_ENERGY_VARIANCE / target)

        def step(state: ChainState, tick: Tick) -> tuple[ChainState, dict[str, Tensor]]:
            before, (size, mean, variance, power), frame = state
            scale = (
                torch.maximum(power, least_power(density, frame)).rsqrt()
                if self.precondition
                else power.mean().rsqrt()
            )
            width = (variance / scale.square()).sum().sqrt()
            length = torch.maximum(_PERSISTENCE * width, 2 * size)

            # The half steps of O that end one step and begin the next merge into one.
            spread = ((2 * size / length).expm1() / density.size).sqrt()
            start = before._replace(velocity=_unit(before.velocity + spread * tick.noise))
            particle, error = _integrate(density, frame, tick, start, size, scale)

            warmth = (1 - 2 * tick.step / self.warmup).clamp(min=0)
            excess = error.square() / (density.size * target * looser**warmth)
            is_sound = (excess < _BLOW_UP) & particle.gradient.sum().isfinite()
            undone = before._replace(velocity=_unit(tick.noise))
            particle = Particle(
                *(torch.where(is_sound, *pair) for pair in zip(particle, undone, strict=True))
            )

            # The error's variance grows as ε⁶. This drives its mean to the target.
            rate = adaptation_rate(tick.step, self.warmup).clamp(min=_LEAST_RATE)
            excess = torch.where(is_sound, excess.clamp(max=50), 50)
            size = size * (-(6 * rate).clamp(max=0.2) * (excess - 1) / 6).exp()
            slow, shift = rate * 0.5, particle.z - mean
            tuning = Tuning(
                size,
                mean + slow * shift,
                variance + slow * (shift.square() - variance),
                power + slow * (particle.gradient.square() - power),
            )
            return ChainState(particle, tuning, frame), {
                "loss": -particle.log_p / tick.batch.weight.sum(),
                "step_size": size,
                "energy_error": torch.where(is_sound, error, 0.0),
                "undone": (~is_sound).to(size.dtype),
            }

        return step


def _default_energy_variance(problem: Problem, density: Density) -> float:
    """Return a target under which a scale that all latents share is off by a sixth of its sd.

    The step inflates every latent's variance alike, by about the cube root of the target, while
    n latents tell their common scale to 1 / √n. A network's predictions hardly feel that.
    """
    if is_network(density.model) or problem.start.resumes_0_1:
        return _ENERGY_VARIANCE
    return _ENERGY_VARIANCE * min(1, _FEW_LATENTS / density.size) ** 1.5


def _slope(density: Density, frame: Frame, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    return value_and_grad(lambda z: density.log_joint(position(frame, z), batch), z)


def _integrate(
    density: Density, frame: Frame, tick: Tick, particle: Particle, size: Tensor, scale: Tensor
) -> tuple[Particle, Tensor]:
    """Take B A B A B in coordinates divided by ``scale``, and return the energy error too."""
    z, log_p, gradient, velocity = particle
    velocity, kinetic = _turn(velocity, scale * gradient, _B * size)
    for share in (1 - 2 * _B, _B):
        z = z + 0.5 * size * scale * velocity
        log_p, gradient = _slope(density, frame, z, tick.batch)
        velocity, change = _turn(velocity, scale * gradient, share * size)
        kinetic = kinetic + change
    return Particle(z, log_p, gradient, velocity), kinetic - (log_p - particle.log_p)


def _turn(velocity: Tensor, gradient: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """B(h): return the new velocity and the change in kinetic energy."""
    freedom, strength = len(velocity) - 1, gradient.norm().clamp(min=1e-20)
    a, delta = (velocity * gradient).sum() / strength, h * strength / freedom
    zeta, rest = (-delta).exp(), -(-delta).expm1()
    turned = 2 * zeta * velocity + rest * (1 + zeta + a * rest) / strength * gradient
    # δ - ln 2 + ln(1 + a + (1 - a) ζ²), in a form that keeps its digits when δ is tiny.
    return _unit(turned), freedom * (delta + (0.5 * (1 - a) * (-2 * delta).expm1()).log1p())


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.norm()
