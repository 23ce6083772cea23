"""Refuse an index out of range before a GPU sees it.

A CPU raises IndexError. A CUDA kernel aborts instead, and the process can never use the card again,
so a posterior there could not even be saved.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bayesnets.process import DispatchMode

_BY_AXES = {"index", "index_put", "index_put_impl"}
_IN_ROWS = {"embedding", "embedding_bag", "embedding_bag_forward_only"}
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_AN_AXIS |= {"index_select", "index_add", "index_copy", "index_reduce"}
_OF_CLASSES = {"nll_loss_forward", "nll_loss2d_forward"}


def checked_indices(device: torch.device) -> AbstractContextManager:
    """Have a model raise IndexError on this device too. Each check waits for the card."""
    return nullcontext() if device.type == "cpu" else CheckedIndices()


class CheckedIndices(DispatchMode):
    """While active, each operation's indices are compared with their range before it runs."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            for index, least, size in _ranges(op.overloadpacket.__name__.strip("_"), args):
                wide = index.long()  # or a size might overflow in the comparison
                if len(strays := wide[(wide < least) | (wide >= size)]):
                    raise IndexError(f"index {strays[0].item()} is out of bounds for size {size}")
        return op(*args, **kwargs or {})


def _ranges(op: str, args: tuple) -> Iterator[tuple[Tensor, int, int]]:
    """Yield each tensor of indices, the least that is allowed, and the size that it indexes."""
    if op in _IN_ROWS:
        yield args[1], 0, len(args[0])
    elif op in _ALONG_AN_AXIS or op == "index_fill":
        size = args[0].shape[args[1]] if args[0].ndim else 1
        yield args[2], -size if op == "index_fill" or args[0].is_sparse else 0, size
    elif op in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif op in _OF_CLASSES:
        scores, labels, *_, ignored = args
        yield labels[labels != ignored], 0, scores.shape[min(1, scores.ndim - 1)]
    elif op in _BY_AXES:
        spans = (index.ndim if _is_mask(index) else 1 for index in args[1])
        for index, axis in zip(args[1], accumulate(spans, initial=0), strict=False):
            if index is not None and not _is_mask(index) and axis < args[0].ndim:
                yield index, -args[0].shape[axis], args[0].shape[axis]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
