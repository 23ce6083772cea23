"""A loop's step as a function of flat tensors, so that one trace serves to judge and to compile."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from bayesnets.compiler.tracing import Tape, trace


class FlatStep:
    """From the leaves of a state and of a step's inputs, to the next state's and the records.

    Parameters
    ----------
    step
        A pure function from a state and one step's inputs, both trees of tensors, to the next
        state and a dict of scalars to record.
    state, block
        A first state, and a function that gives the inputs of some steps, stacked on a first axis.

    Attributes
    ----------
    names
        Of the records, once the step has run.
    """

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Any, dict[str, Tensor]]],
        state: Any,
        block: Callable[[], Any],
    ) -> None:
        self._step, self._state, self._block = step, state, block

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Take the step."""
        after, records = self._step(*tree_unflatten(tensors, self._example[1]))
        self.names = list(records)
        return [*tree_leaves(after), torch.stack(list(records.values()))]

    @cached_property
    def tape(self) -> Tape:
        """The trace of the first step."""
        with torch.no_grad():
            return trace(self, self._example[0])

    @cached_property
    def _example(self) -> tuple[list[Tensor], Any]:
        return tree_flatten((self._state, tree_map(lambda stacked: stacked[0], self._block())))
