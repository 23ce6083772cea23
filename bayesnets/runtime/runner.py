"""Decide how each loop of a fit runs: on which engine, and on which workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.flat_step import FlatStep
from bayesnets.compiler.frames import Frame, position
from bayesnets.compiler.tracing import Tape, trace
from bayesnets.errors import CompilationError, EagerFallbackWarning, warn
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.shortcuts import FAILURES
from bayesnets.process import numpy_generator_kept
from bayesnets.runtime.data import Data, Stream
from bayesnets.runtime.feed import EagerStepper, Feed, Step
from bayesnets.runtime.hamiltonian import Kernel, NumPyroStepper, Potential, PyroStepper
from bayesnets.runtime.loop import Callback, Journal, Progress, Round, Stepper, drive, run_round
from bayesnets.runtime.seeds import Seed
from bayesnets.runtime.workers import count_workers, spread_round

ENGINES = ("auto", "compiled", "eager")

# Compiling takes about as long as this many eager steps, as both grow with the model's length.
_STEPS_WORTH_COMPILING = 500
_STEPS_WORTH_TRACING = 100  # to see whether a step is long, or holds a loop
# Counted in torch's calls, of about 5 µs each. XLA takes gigabytes to compile the longest tape.
_LONG_LOOP, _LONGEST_TAPE, _LONG_WAIT = 2000, 30_000, 2e6
# Beyond this many weights times rows, a step's time goes to matrix products, which torch does well.
_MOST_WORK_ON_CPU = 8e7
# Torch runs a recurrent layer without Python, and an LSTM in one kernel. XLA gets each operation.
_STEPS_WORTH_UNROLLING = {"lstm": 6000, "gru": 3000, "rnn_tanh": 3000, "rnn_relu": 3000}
# Seconds in a round: short enough for Ctrl-C, or long enough to repay shipping it to a worker.
_ROUND_HERE, _ROUND_ELSEWHERE = 0.25, 30.0

MakeStepper = Callable[[Sequence[int]], Stepper]  # given the numbers of its chains
Gradient = Callable[[Tensor], tuple[Tensor, Tensor]]
Program = TypeVar("Program")


class Runner:
    """Runs the loops of one fit.

    Parameters
    ----------
    data
        The training rows.
    seed
        The root of the batches' order and the noise.
    engine
        ``"auto"``, ``"compiled"`` or ``"eager"``.
    progress
        Whether long runs show a bar.
    journal
        Keeps the loops' progress.
    refitting
        Whether this fit is one of a series on growing data. Shapes are then rounded up to powers
        of two, and compiling is always worth it, because later fits reuse the program.

    Attributes
    ----------
    engine_used
        The engine of the latest loop.
    """

    def __init__(
        self, data: Data, seed: Seed, engine: str, progress: bool, journal: Journal, refitting: bool
    ) -> None:
        self.data, self._seed, self._engine = data, seed, engine
        self.shows_progress, self._journal, self._refitting = progress, journal, refitting
        self._loops, self._has_named_scan = 0, False
        self.engine_used = "eager"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_journal": None}  # a step may refer to its problem, and be shipped

    @contextmanager
    def aside(self, data: Data) -> Iterator[None]:
        """Run loops on other rows, which are no part of the fit."""
        own, self.data = (self.data, self.engine_used), data
        try:
            yield
        finally:
            self.data, self.engine_used = own

    def batch_rows(self, density: Density, batch_size: int | None) -> int:
        """Return how many rows a step will see, padding included. None asks for all of them."""
        if isinstance(self.data, Stream):
            return self.data.batch_size
        n = len(self.data)
        if batch_size is not None and batch_size < n:
            return batch_size
        can_pad = density.model.shortcuts.minibatches and not density.batch_statistics
        if self._refitting and self._engine != "eager" and can_pad:
            return max(32, 1 << (n - 1).bit_length())
        return n

    def loop(
        self,
        density: Density,
        step: Step,
        states: list[Any],
        *,
        steps: int,
        label: str,
        batch_size: int | None = None,
        noise: int = 0,
        callback: Callback | None = None,
    ) -> Progress:
        """Apply a pure step to each chain's state, ``steps`` times.

        ``noise`` is the length of the standard normal vector that each step receives. A record
        named ``"loss"`` must stay finite.
        """
        data, streamed = self.data, isinstance(self.data, Stream)
        full_batch = not streamed and (batch_size is None or batch_size >= len(data))
        rows, seed = self.batch_rows(density, batch_size), self._next_seed()
        feed = partial(Feed, data, rows, full_batch, noise, steps, seed, density.prior_mean)

        def eager(chains: Sequence[int]) -> Stepper:
            return EagerStepper(step, [states[c] for c in chains], feed(chains))

        def flat(ticks: Feed) -> FlatStep:
            def completed(state: Any, tick: Any) -> Any:
                return step(state, ticks.completed(tick))

            return FlatStep(completed, states[0], partial(ticks.padded, 0, 0))

        def compiled(chains: Sequence[int], traced: FlatStep | None = None) -> Stepper:
            with numpy_generator_kept():
                from bayesnets.compiler.xla import CompiledLoop

            ticks, starts = feed(chains), [states[c] for c in chains]
            return CompiledLoop(traced or flat(ticks), starts, ticks.padded, steps, streamed)

        first, chains = None if streamed else flat(feed([0])), len(states)
        pays = first is not None and self._pays(density, rows, steps * chains, lambda: first.tape)
        stepper = self._compile(partial(compiled, range(chains), first), pays)
        return self._run(stepper, eager, compiled, chains, steps, label, callback or Callback())

    def gradient(
        self, density: Density, start: Tensor, gradients: int, rows: Batch | None = None
    ) -> Gradient:
        """Return the function from a vector to its negative log density and that one's gradient.

        The value is infinite where the model fails. ``gradients`` is how many the fit will need.
        Weighted ``rows`` stand in for the data.
        """
        potential, pays = self._potential(density, start, gradients, rows)

        def eager(theta: Tensor) -> tuple[Tensor, Tensor]:
            try:
                return value_and_grad(potential, theta)
            except FAILURES:
                return theta.new_tensor(math.inf), torch.zeros_like(theta)

        def compiled() -> Gradient:
            with numpy_generator_kept():
                from bayesnets.compiler.xla import CompiledGradient

            return CompiledGradient(potential, start, quickly=True)

        return self._compile(compiled, pays) or eager

    def hamiltonian(
        self,
        density: Density,
        starts: list[Tensor],
        kernel: Kernel,
        steps: int,
        label: str,
        gradients: int,
        frames: Sequence[Frame] = (),
    ) -> dict[str, Tensor]:
        """Run NUTS or HMC, and return every step's records, ``"theta"`` among them.

        ``gradients`` is how many the whole fit will need.
        """
        example = position(frames[0] if frames else (), starts[0])
        potential, pays = self._potential(density, example, gradients)
        seed = self._next_seed()

        def make(stepper: Callable, chains: Sequence[int]) -> Stepper:
            seeds, own = [seed / c for c in chains], [frames[c] for c in chains if frames]
            return stepper(potential, [starts[c] for c in chains], kernel, seeds, own)

        eager, compiled = partial(make, PyroStepper), partial(make, NumPyroStepper)
        stepper = self._compile(partial(compiled, range(len(starts))), pays)
        return self._run(stepper, eager, compiled, len(starts), steps, label, Callback()).records

    def _potential(
        self, density: Density, start: Tensor, gradients: int, rows: Batch | None = None
    ) -> tuple[Potential, bool]:
        """Return the negative log density, and whether compiling it pays."""
        batch = rows or self.data.everything().padded(self.batch_rows(density, None))

        def potential(theta: Tensor) -> Tensor:
            return -density.log_joint(theta, batch)

        @torch.no_grad()
        def one_step() -> Tape:
            return trace(partial(value_and_grad, potential), [start])

        return potential, self._pays(density, len(batch.weight), gradients, one_step, programs=2)

    def _next_seed(self) -> Seed:
        self._loops += 1
        return self._seed / "loop" / self._loops

    def _pays(
        self,
        density: Density,
        rows: int,
        gradients: int,
        one_step: Callable[[], Tape],
        programs: int = 1,
    ) -> bool:
        """Judge from sizes, never from a clock, so that a seed always picks the same engine."""
        if self._engine != "auto" or density.batch_statistics:
            return False
        if _is_left_to_torch(density, rows, gradients):
            return False
        if self._refitting or gradients < _STEPS_WORTH_TRACING:
            return self._refitting
        try:
            tape = one_step()
        except FAILURES:  # a long run tries all the same, and says why it cannot
            return gradients >= _STEPS_WORTH_COMPILING
        eager, compiling = gradients * tape.unrolled_length, _cost_of_compiling(tape, programs)
        is_own_loop = tape.length > _LONG_LOOP and not density.model.modules.is_recurrent
        if is_own_loop and min(eager, compiling) > _LONG_WAIT and not self._has_named_scan:
            self._has_named_scan = True
            warn(
                f"One gradient of this model takes {tape.length:,} operations, so the fit will be "
                "slow. If they come from a Python loop, write it with bn.scan, which compiles as "
                "one step. Its step must make no Pyro statement, and not branch on its input.",
                UserWarning if compiling <= eager else EagerFallbackWarning,
            )
        return compiling <= eager

    def _run(
        self,
        stepper: Stepper | None,
        eager: MakeStepper,
        compiled: MakeStepper,
        chains: int,
        steps: int,
        label: str,
        callback: Callback,
    ) -> Progress:
        """Drive the compiled ``stepper``, or else an eager one. Workers make their own."""
        self.engine_used = "eager" if stepper is None else "compiled"
        make_stepper, stepper = (compiled, stepper) if stepper else (eager, eager(range(chains)))

        advance: Round = partial(run_round, stepper, callback)
        seconds = _ROUND_HERE
        if chains > 1 and not isinstance(self.data, Stream) and count_workers() > 1:
            advance, seconds = partial(spread_round, make_stepper, callback), _ROUND_ELSEWHERE
        fresh = Progress(0, stepper.states, [None] * chains, [])
        try:
            start = self._journal.recall(self._loops, fresh)
        except ValueError as error:
            raise ValueError("The checkpoint is from another fit. Delete it.") from error
        note = partial(self._journal.note, self._loops)
        return drive(
            advance,
            start,
            steps,
            callback,
            note,
            label=label,
            show=self.shows_progress,
            seconds=seconds,
        )

    def _compile(self, compiled: Callable[[], Program], pays: bool) -> Program | None:
        """Return what is compiled, or None if the work is to be done eagerly."""
        if not (pays or self._engine == "compiled"):
            return None
        try:
            return compiled()
        except CompilationError as reason:
            if self._engine == "compiled":
                raise CompilationError(f"Cannot compile: {reason}. Use engine='eager'.") from reason
            message = f"Running on the slower eager engine: {reason}."
            warn(message, EagerFallbackWarning)
            self._engine = "eager"
            return None


def _is_left_to_torch(density: Density, rows: int, gradients: int) -> bool:
    """Tell whether a step is spent in torch's kernels, and not in Python."""
    if density.device.type != "cpu":  # where torch fuses a recurrent cell, which no rule lowers
        return density.model.modules.is_recurrent
    structure, work = density.model.structure, density.size * min(rows, 1024)
    is_short = any(gradients < _STEPS_WORTH_UNROLLING.get(call, 0) for call in structure.calls)
    return structure.convolves or work > _MOST_WORK_ON_CPU or is_short


def _cost_of_compiling(tape: Tape, programs: int) -> float:
    """Return how many calls torch makes meanwhile. On long tapes, XLA's time is quadratic."""
    n = tape.length
    if n > _LONGEST_TAPE:
        return math.inf
    if n <= 1000:
        return _STEPS_WORTH_COMPILING * n
    return 325_000 + programs * n * (150 + n / 40)
