"""Walk along a tape, and apply to each call its rule or, failing that, torch's decomposition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, lax

from bayesnets.compiler.lowering import rules  # noqa: F401  (importing them fills the table)
from bayesnets.compiler.lowering.arrays import jax_dtype
from bayesnets.compiler.lowering.registry import RULES, Out, cast
from bayesnets.compiler.tracing import Tape, trace
from bayesnets.compiler.tracing.tape import Node, Slot, leaves, replace
from bayesnets.errors import CompilationError

Lowered = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def lower(tape: Tape) -> Lowered:
    """Return the tape as a pure JAX function ``f(constants, inputs) -> outputs``.

    Call it inside ``jax.enable_x64(True)``. It holds none of the tape's tensors, so it serves
    every tape with the same signature.

    Raises
    ------
    CompilationError
        If an operation, or one of its arguments, has no rule.

    Examples
    --------
    >>> from bayesnets.compiler.lowering import to_jax, to_torch
    >>> function = lower(trace(lambda x: [x.square().sum()], [torch.zeros(2)]))
    >>> with jax.enable_x64(True):
    ...     to_torch(function([], [to_jax(torch.tensor([3.0, 4.0]))])[0])
    tensor(25.)
    """
    nodes, sources, outputs = tape.nodes, tape.constant_slots + tape.inputs, tape.outputs

    @jax.jit
    def program(*arrays: Array) -> list[Array]:
        with jax.default_matmul_precision("highest"):  # a GPU would otherwise round to TF32
            return _run(nodes, dict(zip(sources, arrays, strict=True)), outputs, ())

    # Every rule runs now, so that a refusal comes from here. JAX keeps the result for later calls.
    with jax.enable_x64(True):
        program.trace(*(jax.ShapeDtypeStruct(s.shape, jax_dtype(s.dtype)) for s in sources))
    return lambda constants, inputs: program(*constants, *inputs)


def _run(
    nodes: Sequence[Node], values: dict[Slot, Any], outputs: Sequence[Slot], within: tuple[str, ...]
) -> list[Array]:
    """Evaluate the calls. ``within`` names the operations of which they are a decomposition."""
    for node in nodes:
        name = str(node.op)
        if name in RULES:
            results = _apply_rule(node, values)
        else:
            results = _decompose(node, values, (*within, name))
        for slot, result in zip(node.results, results, strict=True):
            if slot is not None:
                values[slot] = _conform(result, slot, name)
    return [values[slot] for slot in outputs]


def _apply_rule(node: Node, values: dict[Slot, Any]) -> Sequence[Any]:
    first = next(slot for slot in node.results if slot is not None)
    args, kwargs = replace([node.args, node.kwargs], Slot, values.__getitem__)
    try:
        result = RULES[str(node.op)](Out(first.shape, jax_dtype(first.dtype)), *args, **kwargs)
    except CompilationError:
        raise
    except Exception as error:  # none of the user's code runs here
        raise CompilationError(f"no rule for {node.op} with these arguments: {error}") from error
    return result if isinstance(result, list | tuple) else [result]


def _conform(result: Any, slot: Slot, name: str) -> Array:
    """Give a result torch's dtype and torch's axes of length one, which spares every rule both."""
    if result is None:  # scratch space, which only a backward kernel of torch's would read
        return lax.full(slot.shape, 0, jax_dtype(slot.dtype))
    if result.shape != slot.shape:
        if [n for n in result.shape if n != 1] != [n for n in slot.shape if n != 1]:
            raise CompilationError(f"{name} gave shape {result.shape}, and torch {slot.shape}")
        result = lax.reshape(result, slot.shape)
    return cast(result, jax_dtype(slot.dtype))


def _decompose(node: Node, values: dict[Slot, Any], within: tuple[str, ...]) -> list[Any]:
    """Trace torch's own definition of an operation in simpler ones, and evaluate that."""
    refusal = CompilationError(f"no rule for {within[0]}")
    definition = torch._decomp.decomposition_table.get(node.op)
    if definition is None or within[-1] in within[:-1]:
        raise refusal
    operands = list(dict.fromkeys(leaves([node.args, *node.kwargs.values()], Slot)))
    examples = [torch.zeros(slot.shape, dtype=slot.dtype) for slot in operands]
    try:
        tape = trace(partial(_call, definition, node, operands), examples)
    except Exception as error:
        raise refusal from error
    # These constants come from shapes and Python numbers alone, so they belong to the program.
    known = dict(zip(tape.constant_slots, map(np.asarray, tape.constants), strict=True))
    known |= {inner: values[outer] for inner, outer in zip(tape.inputs, operands, strict=True)}
    arrays = {slot: jax.numpy.asarray(value) for slot, value in known.items()}
    results = iter(_run(tape.nodes, arrays, tape.outputs, within))
    return [None if slot is None else next(results) for slot in node.results]


def _call(
    definition: Callable[..., Any], node: Node, operands: list[Slot], *tensors: torch.Tensor
) -> list[torch.Tensor]:
    given = dict(zip(operands, tensors, strict=True))
    args, kwargs = replace([node.args, node.kwargs], Slot, given.__getitem__)
    result = definition(*args, **kwargs)
    results = result if isinstance(result, list | tuple) else [result]
    return [r for r, slot in zip(results, node.results, strict=True) if slot is not None]
