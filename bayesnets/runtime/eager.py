"""The eager engine: call the step as it is, one chain after another."""

from collections.abc import Sequence
from typing import Any

import torch

from bayesnets.runtime.feed import Feed, Step
from bayesnets.runtime.loop import Segment, stacked


class EagerStepper:
    """Advances chains with plain torch, which runs anything that Pyro does."""

    def __init__(self, step: Step, states: list[Any], feed: Feed) -> None:
        self._step, self._feed, self.states = step, feed, states

    @torch.no_grad()
    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain."""
        states, seen = list(self.states), []
        records: list[list] = [[] for _ in states]
        for index in range(start, stop):
            for chain, state in enumerate(states):
                tick = self._feed.completed(self._feed.tick(chain, index))
                # For a model or a guide that draws random numbers of its own.
                with (self._feed.seeds[chain] / "own" / index).as_default(tick.noise.device):
                    states[chain], record = self._step(state, tick)
                records[chain].append(record)
            if index + 1 in looks:
                seen.append(list(states))
        self.states = states
        return Segment(stacked(records), seen)
