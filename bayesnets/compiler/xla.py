"""Run a pure torch function in XLA, mapped or looped. Torch tensors go in and come out.

Programs are cached by their tapes, and compared with torch before they are trusted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from bayesnets.compiler.backstop import check_agreement, check_in_range, displaced
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.devices import lend, running_on, to_jax, to_torch
from bayesnets.compiler.flat_step import FlatStep
from bayesnets.compiler.lanes import Lanes
from bayesnets.compiler.lowering import lower
from bayesnets.compiler.programs import LONG_TAPE, cached, compiled, jitted
from bayesnets.compiler.tracing import Tape, trace


class CompiledMap:
    """``vmap(function, (0, None))`` in XLA, for trees of tensors shaped like the examples.

    Raises CompilationError if the function cannot be lowered, or fails the backstop.
    """

    def __init__(self, function: Callable[[Any, Any], Any], mapped: Any, shared: Any) -> None:
        inputs, self._form = tree_flatten((tree_map(lambda stacked: stacked[0], mapped), shared))
        self._device, count = inputs[0].device, len(tree_leaves(mapped))

        def flat(*tensors: Tensor) -> list[Tensor]:
            outputs, self._output_form = tree_flatten(
                function(*tree_unflatten(tensors, self._form))
            )
            return outputs

        with running_on(self._device):
            axes = (None, [0] * count + [None] * (len(inputs) - count))
            self._program, self._constants = compiled(
                flat,
                inputs,
                ("map", count),
                lambda tape: jitted(jax.vmap(lower(tape), axes), tape.length > LONG_TAPE),
            )

        def last_compiled(point: tuple) -> tuple[list[Tensor], bool]:
            outputs, in_range = self._run(point)
            return [stacked[-1] for stacked in outputs], in_range

        def last_eager(point: tuple) -> list[Tensor]:
            return flat(*tree_leaves((tree_map(lambda stacked: stacked[-1], point[0]), point[1])))

        check_agreement(last_compiled, last_eager, [displaced((mapped, shared)), (mapped, shared)])

    def __call__(self, mapped: Any, shared: Any) -> Any:
        """Return the function's outputs, stacked on a first axis of any length.

        Raises ValueError for other shapes or dtypes than the examples', or an index out of range.
        """
        outputs, in_range = self._run((mapped, shared))
        check_in_range(in_range)
        return tree_unflatten(outputs, self._output_form)

    def _run(self, arguments: tuple) -> tuple[list[Tensor], bool]:
        tensors = self._form.flatten_up_to(arguments)  # by key, whatever the order of a dict
        with running_on(self._device):
            arrays, in_range = self._program(self._constants, list(map(lend, tensors)))
            return list(map(to_torch, arrays)), bool(np.all(np.asarray(in_range)))


class CompiledGradient:
    """A potential's value and torch's gradient of it, in XLA.

    ``quickly`` is as in ``jitted``. Raises CompilationError if the potential cannot be lowered, or
    fails the backstop.

    Attributes
    ----------
    tape, lowered, constants, quickly
        For programs that are built on the same potential.
    """

    def __init__(self, potential: Callable[[Tensor], Tensor], start: Tensor, quickly: bool) -> None:
        evaluate = partial(value_and_grad, potential)
        with running_on(start.device):
            self.tape = trace(evaluate, [start])
            self.quickly = quickly or self.tape.length > LONG_TAPE
            self.lowered = cached(self.tape, "lowered", lower)
            self._program = cached(
                self.tape, ("gradient", quickly), lambda _: jitted(self.lowered, self.quickly)
            )
            self.constants = list(map(to_jax, self.tape.constants))

        def usable(point: Tensor) -> tuple[list[Tensor], bool]:
            value, gradient, in_range = self.flagged(point)
            return [value, gradient], in_range and (point is start or bool(value.isfinite()))

        check_agreement(usable, evaluate, [displaced(start) + 0.01, start])

    def __call__(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value, which is infinite if an index is out of range, and the gradient."""
        value, gradient, in_range = self.flagged(theta)
        return value if in_range else value.fill_(torch.inf), gradient

    def flagged(self, theta: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Return the value, the gradient, and whether every index was in range."""
        with running_on(theta.device):
            (value, gradient), in_range = self._program(self.constants, [lend(theta)])
            return to_torch(value), to_torch(gradient), bool(in_range)


class CompiledLoop:
    """Applies a step to each chain's state, a block of steps in one call.

    Raises CompilationError if the step cannot be lowered, or fails the backstop.

    Parameters
    ----------
    step
        What each chain does.
    states
        Each chain's first state.
    block
        ``block(chain, number)`` gives the inputs of some steps, stacked on a first axis.
    steps
        Length of the run.
    in_turn
        Whether blocks must be made in one thread and only when due, as a DataLoader's must.
    """

    @torch.no_grad()
    def __init__(
        self,
        step: FlatStep,
        states: list[Any],
        block: Callable[[int, int], Any],
        steps: int,
        in_turn: bool,
    ) -> None:
        state, self._state_form = tree_flatten(states[0])
        inputs = tree_leaves(block(0, 0))
        lanes = self._lanes = Lanes(len(states), state[0].device, in_turn)
        self._make_block, self._length = block, len(inputs[0])
        self._prepare_until = 0 if in_turn else steps

        with running_on(lanes.device):
            use = "loop", lanes.width
            self._program = cached(step.tape, use, lambda tape: _loop_program(tape, lanes))
            self._constants = list(map(to_jax, step.tape.constants))
            self._check(step, state, inputs)
        self._names = step.names
        self._blocks: list[dict[int, list]] = [{} for _ in lanes.groups]
        self.states = states

    @property
    def states(self) -> list[Any]:
        """Each chain's state."""
        return self._by_chain(self._states)

    @states.setter
    def states(self, states: list[Any]) -> None:
        self._states = self._lanes.to_lanes(states)

    def advance(
        self, start: int, stop: int, looks: Sequence[int]
    ) -> tuple[dict[str, Tensor], Sequence[list[Any]]]:
        """Return records of shape ``(chains, steps)``, and each chain's state at each look.

        Raises ValueError if any step meets an index out of range.
        """
        length = self._length
        ends = sorted({*range(start - start % length + length, stop, length), *looks, stop})

        def advance_lane(lane: int) -> tuple[Tensor, list]:
            state, pieces, seen = self._states[lane], [], []
            for begin, end in zip([start, *ends], ends, strict=False):
                number, first = divmod(begin, length)
                last = first + end - begin
                state, records, in_range = self._program(
                    self._constants, state, self._block(lane, number), first, last
                )
                if (number + 1) * length < self._prepare_until:
                    self._block(lane, number + 1)  # made while XLA works on another core
                # Reading the records waits for them. Otherwise queued blocks would fill the memory.
                pieces.append(np.asarray(records)[..., first:last, :])
                check_in_range(in_range)
                if end in looks:
                    seen.append(state)
            self._states[lane] = state
            return torch.as_tensor(np.concatenate(pieces, -2), device=self._lanes.device), seen

        records, seen = zip(*self._lanes.map(advance_lane), strict=True)
        columns = torch.stack(self._lanes.part(records)).unbind(-1)
        by_look = [self._by_chain(lanes) for lanes in zip(*seen, strict=True)]
        return dict(zip(self._names, columns, strict=True)), by_look

    def _block(self, lane: int, number: int) -> list[Array]:
        ready = self._blocks[lane]
        if number not in ready:
            ready.pop(number - 2, None)
            blocks = [self._make_block(chain, number) for chain in self._lanes.groups[lane]]
            ready[number] = self._lanes.to_lane(blocks, lend)
        return ready[number]

    def _by_chain(self, lanes: Sequence[list[Array]]) -> list[Any]:
        return [tree_unflatten(chain, self._state_form) for chain in self._lanes.to_chains(lanes)]

    def _check(self, flat_step: Callable, state: list[Tensor], inputs: list[Tensor]) -> None:
        """Compare one step on both engines, from another state and on another batch."""
        *after, _ = flat_step(*state, *(stacked[0] for stacked in inputs))
        lanes, last = self._lanes, self._length - 1
        block = lanes.to_lane([inputs] * lanes.width, lend)
        tick = [stacked[last] for stacked in inputs]

        def one_step(point: list[Tensor]) -> tuple[list[Tensor], Array]:
            lane = lanes.to_lane([point] * lanes.width)
            found, records, in_range = self._program(self._constants, lane, block, last, last + 1)
            *found, records = lanes.to_chains([[*found, records]])[0]
            return [*found, records[last]], in_range

        check_agreement(one_step, lambda point: flat_step(*point, *tick), [displaced(after), state])


def _loop_program(tape: Tape, lanes: Lanes) -> Callable:
    """Build the loop. Its bounds are arguments, so any part of a block reuses one compilation."""
    step, (record_size,) = lower(tape), tape.outputs[-1].shape

    def run(constants: list, state: list, block: list, first: int, last: int) -> tuple:
        def body(i: Array, carry: tuple) -> tuple:
            state, records, so_far = carry
            tick = [lax.dynamic_index_in_dim(stacked, i, keepdims=False) for stacked in block]
            (*state, record), in_range = step(constants, [*state, *tick])
            return state, lax.dynamic_update_index_in_dim(records, record, i, 0), so_far & in_range

        records = jnp.zeros((len(block[-1]), record_size), block[-1].dtype)
        return lax.fori_loop(first, last, body, (state, records, np.True_))

    return jitted(lanes.vectorised(run, (None, 0, 0, None, None)), tape.length > LONG_TAPE)
