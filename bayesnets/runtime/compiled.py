"""The compiled engine: trace the step once, lower it to XLA, and loop there."""

from collections.abc import Sequence
from typing import Any

from bayesnets.compiler.xla import CompiledLoop
from bayesnets.runtime.feed import Feed, Step
from bayesnets.runtime.loop import Segment


class CompiledStepper(CompiledLoop):
    """A compiled loop over a feed's ticks."""

    def __init__(self, step: Step, states: list[Any], feed: Feed) -> None:
        def completed(state: Any, tick: Any) -> Any:
            return step(state, feed.completed(tick))

        super().__init__(completed, states, feed.padded, feed.steps, in_turn=feed.is_streamed)

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain."""
        return Segment(*super().advance(start, stop, looks))
