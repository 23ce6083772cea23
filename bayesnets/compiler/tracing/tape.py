"""The tape: a straight-line program of ATen operations, free of mutation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload


@dataclass(eq=False, slots=True)
class Slot:
    """A value on the tape. It knows its type, and holds no numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> "Slot":
        """Return a new slot of the tensor's shape and dtype."""
        return cls(tuple(tensor.shape), tensor.dtype)


class Node(NamedTuple):
    """One call, with slots in place of tensors. A result that torch left undefined is None."""

    op: "OpOverload | Loop"
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Slot | None]


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    """Yield each instance of ``kind`` in nested lists and tuples."""
    for item in tree:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, list | tuple):
            yield from leaves(item, kind)


def replace(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply ``change`` to each instance of ``kind`` in nested lists, tuples and dicts.

    Every traced argument passes through here, where torch's pytrees are several times slower.
    """
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list | tuple):
        return [replace(item, kind, change) for item in tree]
    if isinstance(tree, dict):
        return {name: replace(item, kind, change) for name, item in tree.items()}
    return tree


class Tape:
    """A function of (constants, inputs), cut down to the calls that its outputs need.

    Attributes
    ----------
    constants : list of Tensor
        Each tensor that the function captured, or computed without its inputs.
    constant_slots, inputs, outputs : list of Slot
        Where the constants and the inputs enter, and where the outputs leave.
    nodes : list of Node
        The calls, in order.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        constants: Mapping[Slot, Tensor],
        inputs: list[Slot],
        outputs: list[Slot],
    ) -> None:
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.results):
                needed.update(leaves([node.args, *node.kwargs.values()], Slot))
                kept.append(node)
        self.nodes = kept[::-1]
        self.constant_slots = [slot for slot in constants if slot in needed]
        self.constants = [constants[slot] for slot in self.constant_slots]
        self.inputs = inputs
        self.outputs = outputs

    @cached_property
    def signature(self) -> str:
        """The program as text: equal for tapes that differ only in their tensors' numbers.

        Text, unlike a tuple, tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
        """
        names: dict[Slot, str] = {}

        def declare(slots: Sequence[Slot | None]) -> str:
            defined = [slot for slot in slots if slot is not None]
            for slot in defined:
                names[slot] = f"%{len(names)}"
            return ", ".join(f"{names[s]}: {s.dtype}{s.shape}" if s else "_" for s in slots)

        lines = [f"constants {declare(self.constant_slots)}", f"inputs {declare(self.inputs)}"]
        for op, args, kwargs, results in self.nodes:
            lines.append(f"{declare(results)} = {op}{replace([args, kwargs], Slot, names.get)}")
        lines.append(f"return {[names[slot] for slot in self.outputs]}")
        return "\n".join(lines)

    @property
    def length(self) -> int:
        """How many calls there are to compile. A loop's body counts once."""
        return sum(op.body.length if isinstance(op, Loop) else 1 for op, *_ in self.nodes)

    @property
    def unrolled_length(self) -> int:
        """How many calls torch would make."""
        return sum(
            op.steps * op.body.unrolled_length if isinstance(op, Loop) else 1
            for op, *_ in self.nodes
        )


@dataclass(frozen=True, repr=False)
class Loop:
    """An operation that applies a tape ``steps`` times, as ``lax.scan`` does.

    Its arguments are four lists: the body's constants, what all steps share, the first carry, and
    what is sliced by step. The last three are the body's inputs. The body gives the next carry,
    and then whatever is to be stacked.
    """

    body: Tape
    steps: int
    reverse: bool = False

    def __repr__(self) -> str:
        return f"loop({self.steps}, reverse={self.reverse}) {{\n{self.body.signature}\n}}"
