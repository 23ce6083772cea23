"""Stochastic-gradient Langevin and Hamiltonian dynamics.

With g a minibatch's gradient of log p, S a diagonal preconditioner, and ξ standard normal, SGHMC
(Chen et al., 2014) steps by

    p ← (1 - friction) p + h S g + sqrt(2 friction temperature) ξ,        θ ← θ + h S p,

and with friction 1 that is SGLD (Welling and Teh, 2011). There is no accept step, so h decides the
bias. Warm-up sets S² to one over each gradient's mean square, as RMSprop does (Li et al., 2016),
and finds the largest eigenvalue λ of the second moment of S g. That matrix holds both sources of
bias, curvature and minibatch noise. So h² ∝ lr / λ inflates the variance by about lr / 2 in the
worst direction, whatever the model, its units and the batch size. Both are then frozen.
"""

import math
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
from bayesnets.options import check_count, check_level, check_positive
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Step, Tick


class LangevinState(NamedTuple):
    """``power`` is the gradient's mean square. ``stiffest`` is the top eigenvector, times λ."""

    z: Tensor
    momentum: Tensor
    power: Tensor
    stiffest: Tensor
    frame: Frame

    @property
    def theta(self) -> Tensor:
        """The position."""
        return position(self.frame, self.z)


@dataclass(frozen=True, kw_only=True)
class _Langevin(Method):
    samples = True
    lr: float = 0.1
    batch_size: int | None = None
    steps: int | None = None
    warmup: int = 2000
    draws: int = 100
    thin: int | None = None
    chains: int = 4
    cycles: int = 0
    temperature: float = 1.0
    precondition: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.temperature, "temperature")
        check_count(self.warmup, "warmup")
        if self.cycles and self.draws % self.cycles:
            raise ValueError(f"draws ({self.draws}) must be a multiple of cycles ({self.cycles}).")

    def _friction(self) -> float:
        return 1.0

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        problem.require_latents(self.name)
        batch_size = problem.batch_size(self.batch_size, usual=256)
        density, starts = begin_chains(
            problem, self.chains, self.draws, self.steps, self.batch_size
        )
        frames, starts = place_chains(
            problem, density, starts, self.warmup, self.steps, self.batch_size, is_slow=True
        )
        seen = min(1.0, problem.runner.batch_rows(density, batch_size) / len(problem.data))
        thin = self.thin or min(max(round(25 / seen), 50), 400)  # small batches force small steps
        kept, cycle = self._kept_steps(thin)

        def begin(frame: Frame, z: Tensor) -> LangevinState:
            # Gradients vanish at a trained start, so the first guess must err towards small steps.
            power = torch.full_like(z, 100.0 / seen if frame else 100.0 * len(problem.data))
            return LangevinState(z, torch.zeros_like(z), power, torch.ones_like(z), frame)

        outcome = problem.runner.loop(
            density,
            self._step(density, starts[0].new_tensor(1 - seen), starts[0].new_tensor(cycle)),
            list(map(begin, frames, starts)),
            steps=kept[-1],
            batch_size=batch_size,
            noise=density.size,
            label=self.name,
            callback=keeping_draws(kept),
        )
        if frames[0] and seen == 1:
            losses = outcome.records["loss"][:, self.warmup - 1 :]
            check_for_a_funnel(problem, density, losses / self.temperature)
        thetas = torch.stack([torch.stack(chain) for chain in outcome.memories])
        stats = {"step_size": outcome.records["step_size"][:, [step - 1 for step in kept]]}
        return from_chains(problem, density, thetas, stats, outcome.records)

    def _kept_steps(self, thin: int) -> tuple[list[int], int]:
        """Return the steps after which draws are kept, and the length of a cycle."""
        if not self.cycles:
            return [self.warmup + thin * (n + 1) for n in range(self.draws)], 1
        each = self.draws // self.cycles  # taken in a cycle's second half, where steps are small
        slots = [(n // each * 2 + 1) * each + n % each + 1 for n in range(self.draws)]
        return [self.warmup + thin * slot for slot in slots], 2 * each * thin

    def _step(self, density: Density, noise_share: Tensor, cycle: Tensor) -> Step:
        friction = self._friction()
        # Momentum sums minibatch noise over 1 / friction steps; curvature is not summed.
        budget = self.lr / (noise_share / friction + 1 - noise_share)

        def step(state: LangevinState, tick: Tick) -> tuple[LangevinState, dict[str, Tensor]]:
            log_p, gradient = value_and_grad(
                lambda z: density.log_joint(position(state.frame, z), tick.batch), state.z
            )
            rate = adaptation_rate(tick.step, self.warmup)
            square = gradient.square() if self.precondition else gradient.square().mean()
            power = state.power + rate * (square - state.power)
            least = least_power(density, state.frame)
            scale = torch.maximum(power, least if self.precondition else least.min()).rsqrt()
            # Clipping is idle in equilibrium. It tames a unit that wakes after warm-up.
            force = (scale * gradient).clamp(-30, 30)
            along = (force * state.stiffest).sum() / state.stiffest.norm()
            stiffest = state.stiffest + rate * (along * force - state.stiffest)  # Oja's rule

            size = budget / stiffest.norm().clamp(min=1)
            if self.cycles:  # Zhang et al. (2020), with the noise left on throughout
                phase = (tick.step - self.warmup).clamp(min=0) % cycle / cycle
                size = size * torch.where(tick.step < self.warmup, 1, 1 + (math.pi * phase).cos())
            kick = math.sqrt(2 * friction * self.temperature) * tick.noise
            momentum = size.sqrt() * force + kick
            if friction < 1:
                momentum = momentum + (1 - friction) * state.momentum
            z = state.z + size.sqrt() * scale * momentum
            records = {"loss": -log_p / tick.batch.weight.sum().clamp(min=1e-6), "step_size": size}
            return LangevinState(z, momentum, power, stiffest, state.frame), records

        return step


@dataclass(frozen=True, kw_only=True)
class SGLD(_Langevin):
    """Stochastic-gradient Langevin dynamics: minibatch gradient ascent plus noise.

    Parameters
    ----------
    lr
        The step size, in units that warm-up measures. It inflates the posterior's variance by about
        ``lr / 2`` in the stiffest direction, and by less in the others; chains mix in proportion.
    steps
        Steps of training before each chain begins, unless the model is whitened. On a small table
        that training is tuned, since the chains are too slow to leave an overfitted start.
    cycles
        If not 0, the step size falls from twice ``lr`` to zero this many times, and draws come from
        the second half of each cycle.
    temperature
        The target is the posterior to the power ``1 / temperature``.
    precondition
        Whether each weight gets a step size of its own.
    batch_size, warmup, draws, thin, chains
        See ``Method``. The default ``thin`` grows as batches get smaller, from 50 to 400.

    Examples
    --------
    >>> SGLD(cycles=4, temperature=0.5).chains
    4
    """

    name = "sgld"


@dataclass(frozen=True, kw_only=True)
class SGHMC(_Langevin):
    """Stochastic-gradient Hamiltonian Monte Carlo: SGLD with momentum, and all of its options.

    Parameters
    ----------
    friction
        The share of the momentum that is lost in each step.

    Examples
    --------
    >>> SGHMC(friction=0.1, batch_size=64).lr
    0.1
    """

    name = "sghmc"
    friction: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        check_level(self.friction, "friction")

    def _friction(self) -> float:
        return self.friction
