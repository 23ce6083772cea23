"""Decide how each loop of a fit runs: on which engine, and on which workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from bayesnets.errors import CompilationError, EagerFallbackWarning, warn
from bayesnets.model.density import Density
from bayesnets.runtime.data import Data, Stream
from bayesnets.runtime.feed import EagerStepper, Feed, Step
from bayesnets.runtime.hamiltonian import Kernel, NumPyroStepper, PyroStepper
from bayesnets.runtime.loop import Callback, Journal, Progress, Round, Stepper, drive, run_round
from bayesnets.runtime.seeds import Seed
from bayesnets.runtime.workers import count_workers, spread_round

ENGINES = ("auto", "compiled", "eager")

# Compiling takes about as long as this many eager steps, as both grow with the model's length.
_STEPS_WORTH_COMPILING = 500
# Beyond this many weights times rows, a step's time goes to matrix products, which torch does well.
_MOST_WORK_ON_CPU = 8e7
# Seconds in a round: short enough for Ctrl-C, or long enough to repay shipping it to a worker.
_ROUND_HERE, _ROUND_ELSEWHERE = 0.25, 30.0

MakeStepper = Callable[[Sequence[int]], Stepper]  # given the numbers of its chains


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
        self._data, self._seed, self._engine = data, seed, engine
        self.shows_progress, self._journal, self._refitting = progress, journal, refitting
        self._loops = 0
        self.engine_used = "eager"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_journal": None}  # a step may refer to its problem, and be shipped

    def batch_rows(self, density: Density, batch_size: int | None) -> int:
        """Return how many rows a step will see, padding included. None asks for all of them."""
        if isinstance(self._data, Stream):
            return self._data.batch_size
        n = len(self._data)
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
        data, streamed = self._data, isinstance(self._data, Stream)
        full_batch = not streamed and (batch_size is None or batch_size >= len(data))
        rows, seed = self.batch_rows(density, batch_size), self._next_seed()
        feed = partial(Feed, data, rows, full_batch, noise, steps, seed, density.prior_mean)

        def eager(chains: Sequence[int]) -> Stepper:
            return EagerStepper(step, [states[c] for c in chains], feed(chains))

        def compiled(chains: Sequence[int]) -> Stepper:
            from bayesnets.compiler.xla import CompiledLoop

            ticks, starts = feed(chains), [states[c] for c in chains]

            def completed(state: Any, tick: Any) -> Any:
                return step(state, ticks.completed(tick))

            return CompiledLoop(completed, starts, ticks.padded, steps, in_turn=streamed)

        pays = not streamed and self._pays(density, rows, steps * len(states))
        return self._run(eager, compiled, pays, len(states), steps, label, callback or Callback())

    def hamiltonian(
        self, density: Density, starts: list[Tensor], kernel: Kernel, steps: int, label: str
    ) -> dict[str, Tensor]:
        """Run NUTS or HMC, and return every step's records, ``"theta"`` among them."""
        rows, seed = self.batch_rows(density, None), self._next_seed()
        batch = self._data.everything().padded(rows)

        def potential(theta: Tensor) -> Tensor:
            return -density.log_joint(theta, batch)

        def eager(chains: Sequence[int]) -> Stepper:
            return PyroStepper(
                potential, [starts[c] for c in chains], kernel, [seed / c for c in chains]
            )

        def compiled(chains: Sequence[int]) -> Stepper:
            return NumPyroStepper(
                potential, [starts[c] for c in chains], kernel, [seed / c for c in chains]
            )

        pays = self._pays(density, rows, 4 * steps * len(starts))
        return self._run(eager, compiled, pays, len(starts), steps, label, Callback()).records

    def _next_seed(self) -> Seed:
        self._loops += 1
        return self._seed / "loop" / self._loops

    def _pays(self, density: Density, rows: int, gradients: int) -> bool:
        """Judge from sizes, never from a clock, so that a seed always picks the same engine."""
        if density.batch_statistics or (gradients < _STEPS_WORTH_COMPILING and not self._refitting):
            return False
        is_small = density.size * min(rows, 1024) <= _MOST_WORK_ON_CPU
        return density.device.type != "cpu" or (is_small and not density.model.structure.convolves)

    def _run(
        self,
        eager: MakeStepper,
        compiled: MakeStepper,
        pays: bool,
        chains: int,
        steps: int,
        label: str,
        callback: Callback,
    ) -> Progress:
        stepper = self._compile(compiled, chains) if pays or self._engine == "compiled" else None
        self.engine_used = "eager" if stepper is None else "compiled"
        make_stepper, stepper = (compiled, stepper) if stepper else (eager, eager(range(chains)))

        advance: Round = partial(run_round, stepper, callback)
        seconds = _ROUND_HERE
        if chains > 1 and not isinstance(self._data, Stream) and count_workers() > 1:
            advance, seconds = partial(spread_round, make_stepper, callback), _ROUND_ELSEWHERE
        start = self._journal.recall(self._loops, Progress(0, stepper.states, [None] * chains, []))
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

    def _compile(self, compiled: MakeStepper, chains: int) -> Stepper | None:
        """Return the compiled stepper, or None if the loop is to run eagerly."""
        if self._engine == "eager":
            return None
        try:
            return compiled(range(chains))
        except CompilationError as reason:
            if self._engine == "compiled":
                raise CompilationError(f"Cannot compile: {reason}. Use engine='eager'.") from reason
            message = f"Running on the slower eager engine: {reason}."
            warn(message, EagerFallbackWarning)
            self._engine = "eager"
            return None
