"""Compile a pure torch function, mapped over the first axis of its first argument."""

from collections.abc import Callable
from typing import Any

import jax
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from bayesnets.compiler import xla
from bayesnets.compiler.lowering import lower, to_jax, to_torch
from bayesnets.compiler.tracing import trace


class CompiledMap:
    """``vmap(function, (0, None))`` in XLA, for trees of tensors shaped like the examples.

    Raises CompilationError if the function cannot be lowered, or fails the backstop.
    """

    def __init__(self, function: Callable[[Any, Any], Any], mapped: Any, shared: Any) -> None:
        inputs, form = tree_flatten((tree_map(lambda stacked: stacked[0], mapped), shared))
        xla.check_device(inputs[0].device)

        def flat(*tensors: Tensor) -> list[Tensor]:
            outputs, self._output_form = tree_flatten(function(*tree_unflatten(tensors, form)))
            return outputs

        tape, count = trace(flat, inputs), len(tree_leaves(mapped))
        axes = (None, [0] * count + [None] * (len(inputs) - count))
        key = ("map", tape.signature, count)
        self._program = xla.cached(key, lambda: jax.jit(jax.vmap(lower(tape), axes)))
        self._constants = list(map(to_jax, tape.constants))

        mapped, shared = tree_map(xla.displaced, (mapped, shared))
        expected = function(tree_map(lambda stacked: stacked[-1], mapped), shared)
        found = [stacked[-1] for stacked in tree_leaves(self(mapped, shared))]
        xla.check_agreement(found, tree_leaves(expected))

    def __call__(self, mapped: Any, shared: Any) -> Any:
        """Return the function's outputs, stacked on a first axis."""
        with jax.enable_x64(True):
            arrays = self._program(
                self._constants, list(map(xla.lend, tree_leaves((mapped, shared))))
            )
            return tree_unflatten(list(map(to_torch, arrays)), self._output_form)
