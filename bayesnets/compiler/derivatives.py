"""Derivatives of any model, whatever its layers support."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_unflatten


@contextmanager
def plain_kernels(networks: nn.Module | None = None) -> Iterator[None]:
    """Compute attention and recurrent layers from parts that have every derivative.

    Given ``networks`` with no recurrent layer, convolutions keep their fast kernels.
    """
    recurrent = networks is None or any(isinstance(m, nn.RNNBase) for m in networks.modules())
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if recurrent else []
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


def forward_mode(function: Callable, at: dict, direction: dict) -> tuple[Any, Any]:
    """Return a function's value and its Jacobian-vector product. This runs under ``vmap``."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch's own use of it
        return torch.func.jvp(function, (at,), (direction,))[:2]


@torch.enable_grad()
def backward_twice(function: Callable, at: dict, direction: dict) -> tuple[Any, Any]:
    """Return the same by differentiating a gradient, for layers that have no forward mode."""
    layout: Any = None

    def flat(*values: torch.Tensor) -> tuple:
        nonlocal layout
        outputs, layout = tree_flatten(function(dict(zip(at, values, strict=True))))
        return tuple(outputs)

    value, change = torch.autograd.functional.jvp(
        flat, tuple(at.values()), tuple(direction[name] for name in at)
    )
    return tree_unflatten(value, layout), tree_unflatten(change, layout)


def value_and_grad(function: Callable[[Tensor], Tensor], at: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiate with plain autograd, which every model supports and the tracer can follow."""
    with torch.enable_grad():
        point = at.detach().requires_grad_()
        value = function(point)
        (gradient,) = torch.autograd.grad(value, point)
    return value.detach(), gradient
