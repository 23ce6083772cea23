"""Adam (Kingma and Ba, 2015) as a pure step, and the training run that most methods begin with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.frames import position
from bayesnets.errors import DivergenceError
from bayesnets.infer.problem import Problem
from bayesnets.infer.whitening import FEWEST_STEPS, Whitening, whiten_if_cheap
from bayesnets.model.density import Density
from bayesnets.model.sites import is_unconstrained
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.checks.report import Finding
from bayesnets.runtime.feed import Step, Tick
from bayesnets.runtime.loop import Callback

# From the vector, the tick and a member's tensors to a negative log density, or the like.
Loss = Callable[[Tensor, Tick, Any], Tensor]

_BETA1, _BETA2 = 0.9, 0.99
WHITENED_LR = 0.04  # in standard deviations; a skewed posterior's mean may be many from its mode
REACH = "share of the optimiser's reach used"
LONG_RUN = 500  # steps; a shorter one has no time for a warm-up of the prior, or for an average


@dataclass(frozen=True)
class Objective:
    """What to minimise, over a vector that begins with the density's.

    Attributes
    ----------
    noise
        Length of the standard normal vector that the loss reads from each tick.
    members
        Tensors that each member passes to the loss.
    held_out
        Stands in, on validation rows, for a loss that suits only the training rows.
    is_noisy
        Whether the loss is noisy even at its minimum, so that late iterates should be averaged.
    rule
        Stands in for ``adam``, whose arguments and state it takes.
    prior_warmup
        The ``heaviest`` of ``with_prior_warmup``, in a long run from afar. None is 30 if the
        network may stay flat, and otherwise 1, which is no warm-up.
    seeks_mode
        Whether the minimum is at or near the density's mode, so that whitening can lead there.
    """

    density: Density
    loss: Loss
    noise: int = 0
    members: Sequence[Any] | None = None
    held_out: Loss | None = None
    is_noisy: bool = False
    rule: Callable[..., Step] | None = None
    prior_warmup: float | None = None
    seeks_mode: bool = False

    @classmethod
    def mode(cls, density: Density, jacobian: bool = False) -> "Objective":
        """Return the one whose minimum is the posterior's mode."""

        def loss(theta: Tensor, tick: Tick, _: Any) -> Tensor:
            return -density.log_joint(theta, tick.batch, jacobian=jacobian)

        return cls(density, loss, seeks_mode=True)

    def with_shares(self, shares: Tensor) -> "Objective":
        """Return the one in which each member counts each row so much: ``(members, rows)``."""

        def loss(theta: Tensor, tick: Tick, own: Tensor) -> Tensor:
            batch = tick.batch._replace(weight=tick.batch.weight * own[tick.batch.row])
            return self.loss(theta, tick._replace(batch=batch), ())

        members = [padded(own).to(self.density.prior_mean) for own in shares]
        return replace(self, loss=loss, members=members, held_out=self.held_out or self.loss)


@dataclass(frozen=True)
class Training:
    """How to minimise: a method's options, where None asks for the default.

    ``arrival`` is the share of the run in which its loss is still changing. A network may be
    overfitted on the way, so validation rows are scored only afterwards.
    """

    label: str
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    usual_steps: int = 2000
    arrival: float = 0.0

    @classmethod
    def of(cls, method: Any, **changes: Any) -> "Training":
        """Return a method's own options, with some changed."""
        options = {name: getattr(method, name) for name in ("steps", "batch_size", "lr")}
        return cls(**{"label": method.name} | options | changes)


class Pace(NamedTuple):
    """A ``Training`` with its defaults filled in. ``boost`` multiplies each value's step size."""

    label: str
    steps: int
    batch_size: int | None
    peak: float
    boost: Tensor | None
    arrival: float

    @classmethod
    def of(cls, problem: Problem, density: Density, like: Tensor, training: Training) -> "Pace":
        """Return the pace for vectors ``like`` this one."""
        steps, batch_size = training.steps, problem.batch_size(training.batch_size)
        rows, usual = problem.runner.batch_rows(density, batch_size), training.usual_steps
        if steps is None:  # large data get 20 epochs, within reason
            steps = min(max(usual, 20 * len(problem.data) // rows), 20 * usual)
        peak, boost, scales = training.lr or default_lr(problem), None, _scales(density)
        if (
            scales and training.lr is None and peak < 0.01
        ):  # a noise has as far to go in a large net
            boost = torch.ones_like(like)
            for name in scales:
                boost[density.slices[name]] = 0.01 / peak
        return cls(training.label, steps, batch_size, peak, boost, training.arrival)


class AdamState(NamedTuple):
    """The vector, the two moments of its gradient, and tensors that belong to this member."""

    theta: Tensor
    momentum: Tensor
    power: Tensor
    member: Any

    @classmethod
    def at(cls, theta: Tensor, member: Any = ()) -> "AdamState":
        """Return the state before the first step."""
        return cls(theta, torch.zeros_like(theta), torch.zeros_like(theta), member)


class Trained(NamedTuple):
    """Vectors of shape ``(members, size)``, and records of shape ``(members, steps)``."""

    thetas: Tensor
    history: dict[str, Tensor]


def adam(
    loss: Loss, rows: Tensor, schedule: Callable[[Tick], Tensor], boost: Tensor | None = None
) -> Step:
    """Return the step that lowers a loss per row. ``boost`` multiplies each step size."""

    def step(state: AdamState, tick: Tick) -> tuple[AdamState, dict[str, Tensor]]:
        value, gradient = value_and_grad(lambda t: loss(t, tick, state.member) / rows, state.theta)
        momentum = state.momentum.lerp(gradient, 1 - _BETA1)
        power = (state.power * _BETA2).addcmul(gradient, gradient, value=1 - _BETA2)
        lr, count = schedule(tick), tick.step + 1
        unbiased = lr * (1 - _BETA2**count).sqrt() / (1 - _BETA1**count)
        direction = momentum / (power.sqrt() + 1e-9)
        theta = state.theta.addcmul(direction if boost is None else boost * direction, -unbiased)
        return AdamState(theta, momentum, power, state.member), {"loss": value, "lr": lr}

    return step


def default_lr(problem: Problem, size: int | None = None) -> float:
    """0.01 for small networks, falling to 0.001 for large ones, and less if they are trained."""
    lr = min(max(math.sqrt(0.5 / (size or problem.density.size)), 1e-3), 1e-2)
    return 0.3 * lr if problem.start.is_trained else lr


def minimise(
    problem: Problem, objective: Objective, starts: Sequence[Tensor], training: Training
) -> Trained:
    """Train from each start with Adam, under a cosine decay of ``lr`` to zero."""
    density, loss = objective.density, objective.loss
    pace = Pace.of(problem, density, starts[0], training)
    if pace.steps == 0 or len(starts[0]) == 0:
        return Trained(torch.stack(list(starts)), {})
    if objective.seeks_mode and (frames := modes_near(problem, density, starts, training)):
        origins = list(map(torch.zeros_like, starts))
        if not objective.members:  # they are all but there, and minibatches would only shake them
            share = min(1, problem.runner.batch_rows(density, pace.batch_size) / len(problem.data))
            training = replace(training, lr=WHITENED_LR * math.sqrt(share))
        zs, history = minimise_whitened(problem, objective, frames, origins, training)
        return Trained(torch.stack(list(map(position, frames, zs))), history)
    heaviest = objective.prior_warmup or (30 if _may_stay_flat(problem, density) else 1)
    if heaviest > 1 and problem.start.is_fresh and pace.steps >= LONG_RUN:
        loss = with_prior_warmup(loss, heaviest)
    rule = objective.rule or adam
    step = rule(loss, problem.rows, lambda tick: pace.peak * ramp(tick) * cosine(tick), pace.boost)
    states = list(map(AdamState.at, starts, objective.members or [()] * len(starts)))
    return descend(problem, objective, step, states, pace)


def modes_near(
    problem: Problem, density: Density, starts: Sequence[Tensor], training: Training
) -> list[Whitening]:
    """Return a whitening at a mode for each start, or none at all.

    A stated ``lr`` is in the model's own units, and early stopping needs a path from the start.
    """
    steps = training.usual_steps if training.steps is None else training.steps
    if training.lr or problem.validation or steps < FEWEST_STEPS:
        return []
    found = whiten_if_cheap(problem, density, starts, steps * len(starts), at_modes=True)
    return found.frames if found else []


def minimise_whitened(
    problem: Problem,
    objective: Objective,
    frames: Sequence[Whitening],
    starts: Sequence[Tensor],
    training: Training,
) -> Trained:
    """Do the like with vectors whose density's part is in each member's whitened coordinates."""
    size = objective.density.size

    def loss(vector: Tensor, tick: Tick, member: tuple[Whitening, Any]) -> Tensor:
        (frame, own), (z, rest) = member, vector.split([size, len(vector) - size])
        return objective.loss(torch.cat([position(frame, z), rest]), tick, own)

    members = list(zip(frames, objective.members or [()] * len(frames), strict=True))
    whitened = replace(objective, loss=loss, members=members, prior_warmup=1, seeks_mode=False)
    return minimise(problem, whitened, starts, replace(training, lr=training.lr or WHITENED_LR))


def descend(
    problem: Problem, objective: Objective, step: Step, states: list[AdamState], pace: Pace
) -> Trained:
    """Take the steps, and return each member's last, averaged or best-validated vector."""
    density, validation, steps = objective.density, problem.validation, pace.steps
    starts = torch.stack([state.theta for state in states])
    callback = _late_average(steps) if objective.is_noisy and steps >= LONG_RUN else None
    if validation and pace.arrival:  # so late, iterates differ by their jitter alone
        validation = replace(validation, after=pace.arrival, smoothing=0.9 * objective.is_noisy)
    if validation:
        noise = (problem.seed / "validation").normal(objective.noise, like=starts)
        held_out = objective.held_out or objective.loss
        rows = problem.runner.batch_rows(density, pace.batch_size)
        callback = validation.callback(density, held_out, steps, rows, noise)
    outcome = problem.runner.loop(
        density,
        step,
        states,
        steps=steps,
        batch_size=pace.batch_size,
        noise=objective.noise,
        label=pace.label,
        callback=callback,
    )
    history = outcome.records
    if validation:
        best = torch.stack([memory["theta"] for memory in outcome.memories])
        losses = validation.history(outcome.memories, steps, outcome.step)
        return Trained(best, history | {"validation_loss": losses.to(best)})
    thetas = torch.stack(outcome.memories if callback else [s.theta for s in outcome.states])
    travel = (thetas - starts) / (1 if pace.boost is None else pace.boost)
    _check_progress(problem, history, travel[:, : density.size], pace.label)
    return Trained(thetas, history)


def fit_likelihood(
    problem: Problem, density: Density, theta: Tensor, jacobian: bool = False
) -> Trained:
    """Fit what a trained network does not bring along, such as the noise; keep its weights."""
    rest = density.holding(density.names(lambda site: site.is_weight), theta)
    start, training = rest.flatten(density.split(theta)), Training("noise", steps=300, lr=0.1)
    (found,), history = minimise(problem, Objective.mode(rest, jacobian), [start], training)
    return Trained(density.flatten(rest.held | rest.split(found))[None], history)


def with_prior_warmup(loss: Loss, heaviest: float = 30) -> Loss:
    """Temper the start of a run: the data count ``heaviest`` times at first, and once after 30%.

    Otherwise a learned noise may explain the data, or the prior switch every unit off, before the
    weights have found a signal. The rest of the run has the true loss, so this chooses among its
    minima and moves none.
    """

    def tempered(theta: Tensor, tick: Tick, member: Any) -> Tensor:
        factor = heaviest ** (1 - tick.fraction / 0.3).clamp(min=0)
        heavy = tick.batch._replace(weight=factor * tick.batch.weight)
        return loss(theta, tick._replace(batch=heavy), member) / factor

    return tempered


def padded(by_row: Tensor) -> Tensor:
    """Add rows of zeros up to a power of two, so that growing data rarely change a shape."""
    more = (1 << (len(by_row) - 1).bit_length()) - len(by_row)
    return torch.cat([by_row, by_row.new_zeros(more, *by_row.shape[1:])])


def ramp(tick: Tick) -> Tensor:
    """Return a factor that eases into the first steps, which Adam would take at full size."""
    return ((tick.step + 1) / 20).clamp(max=1)


def cosine(tick: Tick) -> Tensor:
    """Return a factor that falls from one to zero over the run."""
    return 0.5 + 0.5 * (math.pi * tick.fraction).cos()


def _scales(density: Density) -> list[str]:
    return density.names(lambda site: not is_unconstrained(site.support))


def _may_stay_flat(problem: Problem, density: Density) -> bool:
    """Weights that no module has initialised begin small, where layers pass on little signal."""
    is_by_hand = density.names(lambda s: s.is_latent and not (s.is_weight or s.is_builtin))
    begins_small = is_by_hand and is_deep(density.model) and not problem.start.resumes_0_1
    return bool(_scales(density) or begins_small)


def _late_average(steps: int) -> Callback:
    """Average 50 iterates from the last third or so of the run."""
    late = range(steps - 49 * (steps // 140), steps + 1, steps // 140)
    return Callback(late, lambda mean, state: state.theta / 50 + (0 if mean is None else mean))


def _check_progress(
    problem: Problem, history: dict[str, Tensor], travel: Tensor, label: str
) -> None:
    loss, lr = history["loss"], history["lr"][0]
    first, last = loss[:, 0], loss[:, -max(1, len(lr) // 10) :].median(1).values
    if (last > first + 100 * (1 + first.abs())).any():
        raise DivergenceError(
            f"The {label} fit diverged: its loss rose from {first.max():.3g} to {last.max():.3g}. "
            "Lower lr, and standardise x and y."
        )
    # Adam moves about lr per step, so a value that went most of that way never arrived.
    if len(lr) >= 1000:
        trouble = (
            f"The {label} fit ended while some values were still moving at full speed. "
            "Standardise x and y, or raise steps or lr."
        )
        share = float(travel.abs().max() / lr.sum())
        problem.note(Finding.at_most(REACH, share, 0.75, trouble))
