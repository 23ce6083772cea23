"""Adam (Kingma and Ba, 2015) as a pure step, and the training run that most methods begin with."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.errors import ConvergenceWarning, DivergenceError
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.distributions import is_unconstrained
from bayesnets.runtime.feed import Step, Tick
from bayesnets.runtime.loop import Callback

# From the vector, the tick and the member's own data to a negative log density, or the like.
Loss = Callable[[Tensor, Tick, Any], Tensor]

_BETA1, _BETA2 = 0.9, 0.99


class AdamState(NamedTuple):
    """The vector, the two moments of its gradient, and tensors that belong to this member."""

    theta: Tensor
    momentum: Tensor
    power: Tensor
    own: Any

    @classmethod
    def at(cls, theta: Tensor, own: Any = ()) -> "AdamState":
        """Return the state before the first step."""
        return cls(theta, torch.zeros_like(theta), torch.zeros_like(theta), own)


class Trained(NamedTuple):
    """Vectors of shape ``(members, size)``, and records of shape ``(members, steps)``."""

    thetas: Tensor
    history: dict[str, Tensor]


def adam(
    loss: Loss, rows: Tensor, schedule: Callable[[Tick], Tensor], boost: Tensor | None = None
) -> Step:
    """Return the step that lowers a loss per row. ``boost`` multiplies each step size."""

    def step(state: AdamState, tick: Tick) -> tuple[AdamState, dict[str, Tensor]]:
        value, gradient = value_and_grad(lambda t: loss(t, tick, state.own) / rows, state.theta)
        momentum = state.momentum.lerp(gradient, 1 - _BETA1)
        power = (state.power * _BETA2).addcmul(gradient, gradient, value=1 - _BETA2)
        lr, count = schedule(tick), tick.step + 1
        unbiased = lr * (1 - _BETA2**count).sqrt() / (1 - _BETA1**count)
        direction = momentum / (power.sqrt() + 1e-9)
        theta = state.theta.addcmul(direction if boost is None else boost * direction, -unbiased)
        return AdamState(theta, momentum, power, state.own), {"loss": value, "lr": lr}

    return step


def negative_log_joint(density: Density, jacobian: bool = False) -> Loss:
    """Return the loss whose minimum is the posterior's mode."""
    return lambda theta, tick, own: -density.log_joint(theta, tick.batch, jacobian=jacobian)


def default_lr(problem: Problem) -> float:
    """0.01 for small networks, falling to 0.001 for large ones, and less if they are trained."""
    lr = min(max(math.sqrt(0.5 / problem.density.size), 1e-3), 1e-2)
    return 0.3 * lr if problem.trained else lr


def minimise(
    problem: Problem,
    density: Density,
    starts: Sequence[Tensor],
    loss: Loss | None = None,
    *,
    label: str,
    steps: int | None,
    batch_size: int | None,
    lr: float | None,
    usual_steps: int = 2000,
    noise: int = 0,
    own: Sequence[Any] | None = None,
    held_out_loss: Loss | None = None,
    averaged: bool = False,
) -> Trained:
    """Train from each start with Adam, under a cosine decay of ``lr`` to zero.

    ``steps``, ``batch_size`` and ``lr`` are a method's options, where None asks for the default.
    The default loss is the negative log joint density. ``own`` holds each member's own tensors. On
    validation rows, ``held_out_loss`` stands in for a loss that suits only the training rows.
    ``averaged`` takes the mean of late iterates, for a loss that is noisy even at its minimum.
    """
    batch_size = problem.batch_size(batch_size)
    rows = problem.runner.batch_rows(density, batch_size)
    if steps is None:  # large data get 20 epochs, within reason
        steps = min(max(usual_steps, 20 * len(problem.data) // rows), 20 * usual_steps)
    if steps == 0 or len(starts[0]) == 0:
        return Trained(torch.stack(list(starts)), {})

    loss, peak = loss or negative_log_joint(density), lr or default_lr(problem)
    scales, boost = density.names(lambda site: not is_unconstrained(site.support)), None
    if scales and lr is None and peak < 0.01:  # a noise scale has as far to go in a large network
        boost = torch.ones_like(starts[0])
        for name in scales:
            boost[density.slices[name]] = 0.01 / peak
    is_cold = problem.previous is None and not problem.trained
    training = _with_the_prior_phased_in(loss) if scales and is_cold and steps >= 500 else loss
    step = adam(training, problem.rows, lambda tick: peak * ramp(tick) * _cosine(tick), boost)

    watch = _late_average(steps) if averaged and steps >= 500 else None
    if problem.validation:
        fixed_noise = (problem.seed / "validation").normal(noise, like=starts[0])
        watch = problem.validation.watch(density, held_out_loss or loss, steps, rows, fixed_noise)
    outcome = problem.runner.loop(
        density,
        step,
        list(map(AdamState.at, starts, own or [()] * len(starts))),
        steps=steps,
        batch_size=batch_size,
        noise=noise,
        label=label,
        watch=watch,
    )
    trained = Trained(torch.stack([state.theta for state in outcome.states]), outcome.records)
    if problem.validation:
        losses = problem.validation.history(outcome.memories, steps, outcome.step)
        best = torch.stack([memory["theta"] for memory in outcome.memories])
        return Trained(best, trained.history | {"validation_loss": losses.to(best)})
    if watch:
        trained = trained._replace(thetas=torch.stack(outcome.memories))
    travel = (trained.thetas - torch.stack(list(starts))) / (1 if boost is None else boost)
    _check_progress(trained.history, travel[:, : density.size], label)
    return trained


def settle(problem: Problem, density: Density, theta: Tensor, jacobian: bool = False) -> Trained:
    """Fit what a trained network does not bring along, such as the noise; keep its weights."""
    rest = density.holding(density.names(lambda site: site.is_weight), theta)
    found = minimise(
        problem,
        rest,
        [rest.flatten(density.split(theta))],
        negative_log_joint(rest, jacobian),
        label="noise",
        steps=300,
        batch_size=None,
        lr=0.1,
    )
    return Trained(density.flatten(rest.held | rest.split(found.thetas[0]))[None], found.history)


def ramp(tick: Tick) -> Tensor:
    """Return a factor that eases into the first steps, which Adam would take at full size."""
    return ((tick.step + 1) / 20).clamp(max=1)


def _cosine(tick: Tick) -> Tensor:
    return 0.5 + 0.5 * (math.pi * tick.fraction).cos()


def _late_average(steps: int) -> Callback:
    """Average 50 iterates from the last third or so of the run."""
    late = range(steps - 49 * (steps // 140), steps + 1, steps // 140)
    return Callback(late, lambda mean, state: state.theta / 50 + (0 if mean is None else mean))


def _with_the_prior_phased_in(loss: Loss) -> Loss:
    """Overweight the data at first, or a learned noise may explain them before the weights do."""

    def phased(theta: Tensor, tick: Tick, own: Any) -> Tensor:
        factor = 30 ** (1 - tick.fraction / 0.3).clamp(min=0)
        heavy = tick.batch._replace(weight=factor * tick.batch.weight)
        return loss(theta, tick._replace(batch=heavy), own) / factor

    return phased


def _check_progress(history: dict[str, Tensor], travel: Tensor, label: str) -> None:
    loss, lr = history["loss"], history["lr"][0]
    first, last = loss[:, 0], loss[:, -max(1, len(lr) // 10) :].median(1).values
    if (last > first + 100 * (1 + first.abs())).any():
        raise DivergenceError(
            f"The {label} fit diverged: its loss rose from {first.max():.3g} to {last.max():.3g}. "
            "Lower lr, and standardise x and y."
        )
    # Adam moves about lr per step, so a value that went most of that way never arrived.
    if len(lr) >= 1000 and (travel.abs() > 0.75 * lr.sum()).any():
        warnings.warn(
            f"The {label} fit ended while some values were still moving at full speed. "
            "Standardise x and y, or raise steps or lr.",
            ConvergenceWarning,
            stacklevel=2,
        )
