"""The compiled engine: trace the step once, lower it to XLA, and loop there."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bayesnets.compiler import xla
from bayesnets.compiler.lowering import lower, to_jax
from bayesnets.compiler.tracing import Tape, trace
from bayesnets.runtime.feed import Feed, Step
from bayesnets.runtime.loop import Segment


class CompiledStepper:
    """Advances chains through a block of steps in one call.

    Raises CompilationError if the step cannot be lowered, or fails the backstop.
    """

    @torch.no_grad()
    def __init__(self, step: Step, states: list[Any], feed: Feed) -> None:
        state, self._state_form = tree_flatten(states[0])
        block, tick_form = tree_flatten(feed.padded(0, 0))
        self._feed, self._device = feed, state[0].device
        xla.check_device(self._device)
        self._lanes = xla.Lanes(len(states), self._device, feed.is_streamed)
        size = len(state)

        def flat_step(*tensors: Tensor) -> list[Tensor]:
            tick = feed.completed(tree_unflatten(tensors[size:], tick_form))
            after, records = step(tree_unflatten(tensors[:size], self._state_form), tick)
            self._names = list(records)
            return [*tree_leaves(after), torch.stack(list(records.values()))]

        tape = trace(flat_step, [*state, *(stacked[0] for stacked in block)])
        key = ("loop", tape.signature, self._lanes.width)
        self._program = xla.cached(key, lambda: _loop_program(tape, self._lanes))
        with jax.enable_x64(True):
            self._constants = [to_jax(constant) for constant in tape.constants]
            self._check(flat_step, state, block)
        self._blocks: list[dict[int, list]] = [{} for _ in self._lanes.groups]
        self.states = states

    @property
    def states(self) -> list[Any]:
        """Each chain's state, as torch tensors."""
        return self._by_chain(self._states)

    @states.setter
    def states(self, states: list[Any]) -> None:
        self._states = self._lanes.to_lanes(states)

    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain: one call for each block, or for each part between looks."""
        length = self._feed.length
        ends = sorted({*range(start - start % length + length, stop, length), *looks, stop})

        def advance_lane(lane: int) -> tuple[Tensor, list]:
            state, pieces, seen = self._states[lane], [], []
            for begin, end in zip([start, *ends], ends, strict=False):
                number, first = divmod(begin, length)
                last = first + end - begin
                state, records = self._program(
                    self._constants, state, self._block(lane, number), first, last
                )
                if (number + 1) * length < self._feed.steps and not self._feed.is_streamed:
                    self._block(lane, number + 1)  # made while XLA works on another core
                # Reading the records waits for them. Otherwise queued blocks would fill the memory.
                pieces.append(np.asarray(records)[..., first:last, :])
                if end in looks:
                    seen.append(state)
            self._states[lane] = state
            return torch.as_tensor(np.concatenate(pieces, -2), device=self._device), seen

        records, seen = zip(*self._lanes.map(advance_lane), strict=True)
        columns = torch.stack(self._lanes.part(records)).unbind(-1)
        by_look = [self._by_chain(lanes) for lanes in zip(*seen, strict=True)]
        return Segment(dict(zip(self._names, columns, strict=True)), by_look)

    def _block(self, lane: int, number: int) -> list[jax.Array]:
        ready = self._blocks[lane]
        if number not in ready:
            ready.pop(number - 2, None)
            blocks = [self._feed.padded(chain, number) for chain in self._lanes.groups[lane]]
            ready[number] = self._lanes.to_lane(blocks, xla.lend)
        return ready[number]

    def _by_chain(self, lanes: Sequence[list[jax.Array]]) -> list[Any]:
        return [tree_unflatten(chain, self._state_form) for chain in self._lanes.to_chains(lanes)]

    def _check(self, flat_step: Callable, state: list[Tensor], block: list[Tensor]) -> None:
        """Compare one step on both engines, from another state and on another batch."""
        *after, _ = flat_step(*state, *(stacked[0] for stacked in block))
        after, last = list(map(xla.displaced, after)), self._feed.length - 1
        expected = flat_step(*after, *(stacked[last] for stacked in block))
        width = self._lanes.width
        found, records = self._program(
            self._constants,
            self._lanes.to_lane([after] * width),
            self._lanes.to_lane([block] * width, xla.lend),
            last,
            last + 1,
        )
        *found, records = self._lanes.to_chains([[*found, records]])[0]
        xla.check_agreement([*found, records[last]], expected)


def _loop_program(tape: Tape, lanes: xla.Lanes) -> Callable:
    """Build the loop. Its bounds are arguments, so any part of a block reuses one compilation."""
    step, (record_size,) = lower(tape), tape.outputs[-1].shape

    def run(constants: list, state: list, block: list, first: int, last: int) -> tuple:
        def body(i: jax.Array, carry: tuple) -> tuple:
            state, records = carry
            tick = [lax.dynamic_index_in_dim(stacked, i, keepdims=False) for stacked in block]
            *state, record = step(constants, [*state, *tick])
            return state, lax.dynamic_update_index_in_dim(records, record, i, 0)

        records = jnp.zeros((len(block[-1]), record_size), block[-1].dtype)
        return lax.fori_loop(first, last, body, (state, records))

    return jax.jit(lanes.vectorised(run, (None, 0, 0, None, None)))
