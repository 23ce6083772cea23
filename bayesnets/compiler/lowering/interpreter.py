"""Walk along a tape, and apply to each call its rule or, failing that, torch's decomposition."""

from collections.abc import Callable, Container, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, lax

from bayesnets.compiler.lowering import rules  # noqa: F401  (importing them fills the table)
from bayesnets.compiler.lowering.registry import DOMAINS, RULES, Out, cast, jax_dtype
from bayesnets.compiler.tracing import Tape, trace
from bayesnets.compiler.tracing.tape import Loop, Node, Slot, leaves, replace
from bayesnets.errors import CompilationError

Lowered = Callable[[Sequence[Array], Sequence[Array]], tuple[list[Array], Array]]


def lower(tape: Tape) -> Lowered:
    """Return the tape as a pure JAX function ``f(constants, inputs) -> outputs, in_range``.

    ``in_range`` is false where torch would have raised, for an index out of range or an integer
    divided by zero. The outputs then mean nothing. Other shapes or dtypes than the tape's raise
    a ValueError.

    Call it inside ``jax.enable_x64(True)``. It holds none of the tape's tensors, so it serves
    every tape with the same signature.

    Raises
    ------
    CompilationError
        If an operation, or one of its arguments, has no rule.

    Examples
    --------
    >>> function = lower(trace(lambda k: [torch.ones(3)[k]], [torch.tensor([0])]))
    >>> with jax.enable_x64(True):
    ...     [bool(function([np.ones(3, "float32")], [np.array([k])])[1]) for k in (2, 3)]
    [True, False]
    """
    nodes, sources, outputs = tape.nodes, tape.constant_slots + tape.inputs, tape.outputs
    constants = set(tape.constant_slots)

    @jax.jit  # which runs this body again for each new shape or dtype
    def program(*arrays: Array) -> tuple[list[Array], Array]:
        values = dict(zip(sources, arrays, strict=True))
        for slot, array in values.items():
            if (array.shape, array.dtype) != (slot.shape, jax_dtype(slot.dtype)):
                raise ValueError(
                    f"The model was compiled for {jax_dtype(slot.dtype)} of shape {slot.shape}, "
                    f"and got {array.dtype} of shape {array.shape}. Give every batch the same "
                    "shapes and dtypes, or use engine='eager'."
                )
        with jax.default_matmul_precision("highest"):  # a GPU would otherwise round to TF32
            results, verdicts = _run(nodes, values, outputs, (), constants)
        return results, reduce(lax.bitwise_and, verdicts, jax.numpy.array(True))

    # Every rule runs now, so that a refusal comes from here. JAX keeps the result for later calls.
    with jax.enable_x64(True):
        program.trace(*(jax.ShapeDtypeStruct(s.shape, jax_dtype(s.dtype)) for s in sources))
    return lambda constants, inputs: program(*constants, *inputs)


def _run(
    nodes: Sequence[Node],
    values: dict[Slot, Any],
    outputs: Sequence[Slot],
    within: tuple[str, ...],
    constants: Container[Slot] = (),
) -> tuple[list[Array], list[Array]]:
    """Evaluate the calls, and their domains. ``within`` names the operations that they define."""
    verdicts = []
    for node in nodes:
        if isinstance(node.op, Loop):
            results, in_range = _scan(node.op, *replace(node.args, Slot, values.__getitem__))
            values.update(zip(filter(None, node.results), results, strict=True))
            verdicts.append(in_range)
            continue
        name = str(node.op)
        if name in RULES:
            results, checks = _apply_rule(node, values)
        else:
            results, checks = _decompose(node, values, (*within, name))
        # Torch accepted the constants when it was traced, so XLA is left to drop their checks.
        if checks and any(
            not (slot.dtype.is_floating_point or slot in constants) for slot in _operands(node)
        ):
            verdicts += checks
        for slot, result in zip(node.results, results, strict=True):
            if slot is not None:
                values[slot] = _conform(result, slot, name)
    return [values[slot] for slot in outputs], verdicts


def _scan(
    loop: Loop, constants: list, shared: list, carry: list, xs: list
) -> tuple[Sequence[Any], Array]:
    """Return the last carry and the stacked outputs, and whether every step was in range."""
    body, size = loop.body, len(carry)

    def step(state: tuple, x: list) -> tuple:
        carry, in_range = state
        arrays = [*constants, *shared, *carry, *x]
        values = dict(zip(body.constant_slots + body.inputs, arrays, strict=True))
        results, verdicts = _run(body.nodes, values, body.outputs, (), set(body.constant_slots))
        return (results[:size], reduce(lax.bitwise_and, verdicts, in_range)), results[size:]

    ys: list
    first = carry, jax.numpy.array(True)
    (carry, in_range), ys = lax.scan(step, first, xs, loop.steps, loop.reverse)
    return [*carry, *ys], in_range


def _operands(node: Node) -> list[Slot]:
    return list(dict.fromkeys(leaves([node.args, *node.kwargs.values()], Slot)))


def _apply_rule(node: Node, values: dict[Slot, Any]) -> tuple[Sequence[Any], list[Array]]:
    name, first = str(node.op), next(slot for slot in node.results if slot is not None)
    out = Out(first.shape, jax_dtype(first.dtype))
    args, kwargs = replace([node.args, node.kwargs], Slot, values.__getitem__)
    try:
        result = RULES[name](out, *args, **kwargs)
        verdicts = DOMAINS[name](out, *args, **kwargs) if name in DOMAINS else []
    except CompilationError:
        raise
    except Exception as error:  # none of the user's code runs here
        raise CompilationError(f"no rule for {name} with these arguments: {error}") from error
    return result if isinstance(result, list | tuple) else [result], verdicts


def _conform(result: Any, slot: Slot, name: str) -> Array:
    """Give a result torch's dtype and torch's axes of length one, which spares every rule both."""
    if result is None:  # scratch space, which only a backward kernel of torch's would read
        return lax.full(slot.shape, 0, jax_dtype(slot.dtype))
    if result.shape != slot.shape:
        if [n for n in result.shape if n != 1] != [n for n in slot.shape if n != 1]:
            raise CompilationError(f"{name} gave shape {result.shape}, and torch {slot.shape}")
        result = lax.reshape(result, slot.shape)
    return cast(result, jax_dtype(slot.dtype))


def _decompose(
    node: Node, values: dict[Slot, Any], within: tuple[str, ...]
) -> tuple[list[Any], list[Array]]:
    """Trace torch's own definition of an operation in simpler ones, and evaluate that."""
    refusal = CompilationError(f"no rule for {within[0]}")
    assert not isinstance(node.op, Loop)
    definition = torch._decomp.decomposition_table.get(node.op)
    if definition is None or within[-1] in within[:-1]:
        raise refusal
    operands = _operands(node)
    examples = [torch.zeros(slot.shape, dtype=slot.dtype) for slot in operands]
    try:
        tape = trace(partial(_call, definition, node, operands), examples)
    except Exception as error:
        raise refusal from error
    # These constants come from shapes and Python numbers alone, so they belong to the program.
    known = dict(zip(tape.constant_slots, map(np.asarray, tape.constants), strict=True))
    known |= {inner: values[outer] for inner, outer in zip(tape.inputs, operands, strict=True)}
    arrays = {slot: jax.numpy.asarray(value) for slot, value in known.items()}
    results, verdicts = _run(tape.nodes, arrays, tape.outputs, within)
    return [None if slot is None else results.pop(0) for slot in node.results], verdicts


def _call(
    definition: Callable[..., Any], node: Node, operands: list[Slot], *tensors: torch.Tensor
) -> list[torch.Tensor]:
    given = dict(zip(operands, tensors, strict=True))
    args, kwargs = replace([node.args, node.kwargs], Slot, given.__getitem__)
    result = definition(*args, **kwargs)
    results = result if isinstance(result, list | tuple) else [result]
    return [r for r, slot in zip(results, node.results, strict=True) if slot is not None]
