"""Which slot each tensor holds now, in spite of views and in-place writes.

A tensor is known by its storage and its layout in that storage, never by its Python object.
Autograd, ``detach`` and ``.data`` all make new objects for old values, and none of them can be
taken for a constant here.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from bayesnets.compiler.tracing.tape import Node, Slot
from bayesnets.errors import CompilationError

aten = torch.ops.aten


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        """Return the layout of a tensor."""
        offset = int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    @property
    def end(self) -> int:
        """One past the last position."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1

    def overlaps(self, other: "Layout") -> bool:
        """Say whether two layouts share an element."""
        cells = np.empty(max(self.end, other.end, 0), np.uint8)
        first, second = (
            np.lib.stride_tricks.as_strided(cells[view.offset :], view.shape, view.strides)
            for view in (self, other)
        )
        return self.dtype != other.dtype or np.shares_memory(first, second)


@dataclass(slots=True)
class Block:
    """What is known of one storage."""

    local: bool = False  # made by the function, which may therefore write to it
    whole: Layout | None = None  # the view that spans it, once it depends on the inputs
    views: dict[Layout, Slot] = field(default_factory=dict)


class Memory:
    """The calls recorded so far, and the slots that they left in each storage.

    ``foreign`` are the storages that vary on another tape: a loop's body, or the one around it.
    """

    def __init__(self, foreign: Iterable[torch.UntypedStorage] = ()) -> None:
        self.foreign = set(foreign)
        self.nodes: list[Node] = []
        self.constants: dict[Slot, Tensor] = {}
        # The keys keep every storage alive, so that no address is used twice.
        self._blocks: dict[torch.UntypedStorage, Block] = {}

    def block(self, tensor: Tensor, *, local: bool = False) -> Block:
        """Return the tensor's block. ``local`` says whose it is, if this is its first sight."""
        if not _is_dense(tensor):
            raise CompilationError("the model uses a sparse or nested tensor")
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            if storage in self.foreign:
                raise CompilationError(
                    "a tensor enters or leaves the step of a bn.scan unseen, as through a list "
                    "that the step appends to; pass it in the carry, or return it"
                )
            self._blocks[storage] = Block(local)
        return self._blocks[storage]

    def knows(self, tensor: Tensor) -> bool:
        """Say whether any call has met the tensor's storage."""
        return _is_dense(tensor) and tensor.untyped_storage() in self._blocks

    def varying(self) -> set[torch.UntypedStorage]:
        """Return the storages that depend on the inputs of this tape, or of another."""
        return self.foreign | {s for s, block in self._blocks.items() if block.whole is not None}

    def varies(self, tensor: Tensor) -> bool:
        """Say whether the tensor depends on the function's inputs."""
        block = self._blocks.get(tensor.untyped_storage()) if _is_dense(tensor) else None
        return block is not None and block.whole is not None

    def define(self, tensor: Tensor, *, local: bool = True) -> Slot:
        """Give a slot to an input, or to the result of a recorded call."""
        is_new = tensor.untyped_storage() not in self._blocks
        block, layout, slot = self.block(tensor, local=local), Layout.of(tensor), Slot.like(tensor)
        if is_new:
            block.whole = layout
        if block.whole is not None:
            block.views.setdefault(layout, slot)  # a mere alias keeps its older slot
        return slot

    def read(self, tensor: Tensor) -> Slot:
        """Return the slot that holds the tensor's present value."""
        block, layout = self.block(tensor), Layout.of(tensor)
        if layout not in block.views:
            if block.whole is None:
                block.views[layout] = self._constant(tensor, copy=block.local)
            else:
                args = [self._flat(block, layout), *layout[:3]]
                block.views[layout] = self._emit(aten.as_strided.default, args, Slot.like(tensor))
        return block.views[layout]

    def write(self, tensor: Tensor, value: Slot) -> None:
        """Note that ``value`` was written into the tensor, and so into all that overlaps it."""
        block, layout = self.block(tensor), Layout.of(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.numel() == layout.end == size:
            block.whole, block.views = layout, {layout: value}
            return
        if block.whole is None:
            before = self._constant(tensor.as_strided((size,), (1,), 0), copy=True)
        else:
            before = self._flat(block, layout)
        after = Slot(before.shape, before.dtype)
        self._emit(aten.as_strided_scatter.default, [before, value, *layout[:3]], after)
        block.whole = Layout(after.shape, (1,), 0, after.dtype)
        block.views = {view: s for view, s in block.views.items() if not view.overlaps(layout)}
        block.views |= {block.whole: after, layout: value}

    def _constant(self, tensor: Tensor, *, copy: bool) -> Slot:
        # A broadcast constant, such as a prior's scale, travels at its true size.
        core = tensor.detach()
        for dim, step in enumerate(tensor.stride()):
            if step == 0 and tensor.shape[dim] > 1:
                core = core.narrow(dim, 0, 1)
        slot = Slot.like(core)
        self.constants[slot] = core.clone() if copy else core
        if core.shape == tensor.shape:
            return slot
        return self._emit(aten.expand.default, [slot, list(tensor.shape)], Slot.like(tensor))

    def _flat(self, block: Block, wanted: Layout) -> Slot:
        """Return the block's elements as a vector, in the order in which they are stored."""
        whole = block.whole
        assert whole is not None
        size = math.prod(whole.shape)
        if size and (whole.end != size or wanted.end > size or wanted.dtype != whole.dtype):
            raise CompilationError("the model reinterprets the memory of a tensor")
        order = sorted(range(len(whole.shape)), key=lambda dim: -whole.strides[dim])
        stored = Slot(tuple(whole.shape[dim] for dim in order), whole.dtype)
        self._emit(aten.permute.default, [block.views[whole], order], stored)
        return self._emit(aten.view.default, [stored, [size]], Slot((size,), whole.dtype))

    def _emit(self, op: OpOverload, args: list[Any], result: Slot) -> Slot:
        self.nodes.append(Node(op, args, {}, [result]))
        return result


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
