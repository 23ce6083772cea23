"""Frozen weights, which a fit reads where they lie, and in their own precision."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bayesnets.process import DispatchMode

HALVES = torch.float16, torch.bfloat16  # too coarse for a density, so they are widened

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_MOST_COPIED = 2**20  # bytes: a copy this small is free, and lets the module change afterwards
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shared_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters that are not to be copied, by name."""
    frozen: dict[str, Tensor] = {
        name: weight
        for name, weight in module.named_parameters()
        if not weight.requires_grad and not weight.is_sparse
    }
    return frozen if sum(weight.nbytes for weight in frozen.values()) > _MOST_COPIED else {}


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Return numbers that change if large tensors do. They cost less than a run on one row."""
    if sum(t.numel() * t.element_size() for t in tensors.values()) <= _MOST_COPIED:
        return {}
    found = {}
    for name, tensor in tensors.items():
        if not tensor.is_sparse and (kind := _WORDS.get(tensor.element_size())):
            words = tensor.detach().view(kind).flatten()
            found[name] = [int(words.sum(dtype=kind)), *words[:: len(words) // 16 + 1].tolist()]
    return found


class Restoring(DispatchMode):
    """On leaving, undoes what was written into some tensors. It copies only those."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        with torch._C.DisableTorchFunction():
            self._aliases = [(tensor, tensor.detach()) for tensor in tensors]
        self._before: dict[int, Tensor] = {}
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable:
            given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
            targets = given if "out" in (kwargs or {}) else tree_leaves(args[:1])
            with torch._C.DisableTorchFunction():
                for tensor, alias in self._aliases:
                    if id(tensor) not in self._before and any(
                        isinstance(t, Tensor) and _is_alias_of(t, alias) for t in targets
                    ):
                        self._before[id(tensor)] = alias.clone()
        return op(*args, **kwargs or {})

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        with torch._C.DisableTorchFunction():
            for tensor, alias in self._aliases:
                if id(tensor) in self._before:
                    alias.data.copy_(self._before[id(tensor)])
                if id(tensor) in self._before or not _is_alias_of(tensor, alias):
                    tensor.data = alias  # assigning to .data is a write that no operation shows
                    self.written.add(id(tensor))


class Widening(TorchFunctionMode):
    """While active, half-precision tensors act as float32 ones, and are widened as they are read.

    Rounding to half precision depends on the batch's shape, so a draw would not be one function.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(map(_is_half, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "size", "dim", "numel", "__len__", "is_floating_point"):
            result = func(*args, **kwargs)
            return torch.float32 if isinstance(result, torch.dtype) else result
        if name == "__set__":
            return func(*args, **kwargs)
        if func is F.embedding:
            return widened(func(*args, **kwargs))
        if func is F.linear and len(args) > 1 and _is_half(args[1]) and not args[1].requires_grad:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            product = _HalfProduct.apply(widened(args[0]), args[1])
            return product if bias is None else product + widened(bias)
        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
        return func(*args, **kwargs)


def widening(weights: Iterable[Tensor]) -> Callable[[], AbstractContextManager]:
    """Return what opens the mode that a run with these shared weights needs, if any."""
    return Widening if any(map(_is_half, weights)) else nullcontext


def widened(tensor: Tensor) -> Tensor:
    """Return a tensor in at least single precision."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALVES


class _HalfProduct(torch.autograd.Function):
    """``input @ weight.T``. Autograd alone would keep each widened weight until its backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, weight: Tensor) -> Tensor:
        return F.linear(input, weight.to(input.dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.saved_tensors[0].to(gradients[0].dtype), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return F.linear(tangents[0], ctx.saved_tensors[0].to(tangents[0].dtype))
