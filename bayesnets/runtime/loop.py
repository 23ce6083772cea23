"""The one loop: advance chains in rounds, show progress, keep a journal, stop at the first NaN.

A round is a pure function from one ``Progress`` to the next. That is why a run can be interrupted,
resumed, or handed to other machines, and still give the same draws.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from bayesnets.errors import DivergenceError

_ROUND_PER_OVERHEAD = 10
_BAR_DELAY = 2  # seconds; a shorter run shows no bar


# Records of shape ``(chains, steps, ...)``, and each chain's state at each look.
Segment = tuple[dict[str, Tensor], Sequence[list[Any]]]


class Stepper(Protocol):
    """An engine at work on some chains."""

    states: list[Any]

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take the steps from ``start`` to ``stop``, keeping the states at ``looks``."""


@dataclass(frozen=True)
class Callback:
    """Looks at each chain's state after the steps in ``after``, and folds it into a memory.

    ``update(memory, state)`` returns a new memory, made of tensors, numbers, lists and dicts; the
    first is None. The run ends early once ``is_done`` holds for every chain's memory.
    """

    after: Sequence[int] = ()
    update: Callable[[Any, Any], Any] = lambda memory, state: memory
    is_done: Callable[[Any], bool] | None = None


class Progress(NamedTuple):
    """Each chain's state and memory after ``step`` steps, and the records so far, in pieces."""

    step: int
    states: list[Any]
    memories: list[Any]
    pieces: list[dict[str, Tensor]]

    @property
    def records(self) -> dict[str, Tensor]:
        """What each step recorded: tensors of shape ``(chains, steps, ...)``."""
        return joined(self.pieces)


class Journal(Protocol):
    """Keeps the progress of a fit's loops, by their numbers."""

    def recall(self, loop: int, fresh: Progress) -> Progress:
        """Return where an earlier run of this loop got to, or else ``fresh``."""

    def note(self, loop: int, progress: Progress) -> None:
        """Take note that a loop has got this far."""


Round = Callable[[Progress, int], Progress]


def run_round(stepper: Stepper, callback: Callback, progress: Progress, end: int) -> Progress:
    """Advance a stepper's chains to the step ``end``."""
    start, stepper.states, memories, _ = progress
    looks = callback.after[bisect_right(callback.after, start) : bisect_right(callback.after, end)]
    records, seen = stepper.advance(start, end, looks)
    for states in seen:
        memories = list(map(callback.update, memories, states))
    return Progress(end, stepper.states, memories, [*progress.pieces, records])


def drive(
    advance: Round,
    progress: Progress,
    steps: int,
    callback: Callback,
    note: Callable[[Progress], None],
    *,
    label: str,
    show: bool,
    seconds: float,
) -> Progress:
    """Run rounds that each take about ``seconds``, until the loop is finished."""
    length, quickest = 1, math.inf
    with progress_bar(label, steps, show, progress.step) as bar:
        while progress.step < steps and not (
            callback.is_done and all(map(callback.is_done, progress.memories))
        ):
            start, began = progress.step, time.monotonic()
            end = min(
                steps, start + length, (callback.is_done and _next_look(callback, start)) or steps
            )
            progress = advance(progress, end)
            loss = progress.pieces[-1].get("loss")
            if loss is not None and not loss.isfinite().all():
                raise DivergenceError(
                    f"The {label} fit diverged: its loss was no longer finite by step {end}. "
                    "Lower lr, standardise x and y, and check that scales stay positive."
                )
            note(progress)
            bar.update(end - start)
            # A round has a fixed cost, which the quickest one bounds. Keep that a small share.
            took = max(time.monotonic() - began, 1e-6)
            quickest = min(quickest, took)
            growth = max(seconds, _ROUND_PER_OVERHEAD * quickest) / took
            length = max(1, round((end - start) * min(growth, 32)))
    return progress


def progress_bar(label: str, total: int, show: bool, done: int = 0) -> tqdm:
    """Return a bar that appears only in a long run, and leaves nothing behind."""
    return tqdm(
        desc=label, total=total, initial=done, disable=not show, delay=_BAR_DELAY, leave=False
    )


def stacked(steps: Sequence[Sequence[dict[str, Any]]]) -> dict[str, Tensor]:
    """Turn each chain's list of each step's records into tensors ``(chains, steps, ...)``."""
    return {
        name: torch.stack([torch.stack([r[name] for r in chain]) for chain in steps])
        for name in steps[0][0]
    }


def joined(pieces: Sequence[dict[str, Tensor]], axis: int = 1) -> dict[str, Tensor]:
    """Concatenate records over steps, or chains. One that an older checkpoint lacks is NaN."""

    def record(piece: dict[str, Tensor], name: str) -> Tensor:
        return piece[name] if name in piece else torch.full_like(piece["lp"], math.nan)

    return {name: torch.cat([record(piece, name) for piece in pieces], axis) for name in pieces[-1]}


def _next_look(callback: Callback, step: int) -> int | None:
    place = bisect_right(callback.after, step)
    return callback.after[place] if place < len(callback.after) else None
