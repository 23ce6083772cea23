"""Compare a compiled program with torch before it is trusted."""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import TypeVar

import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesnets.compiler.derivatives import plain_kernels
from bayesnets.errors import CompilationError

Point = TypeVar("Point")


def check_in_range(in_range: Array | bool) -> None:
    """Raise where torch would have, given the flags of a lowered function."""
    if not np.all(np.asarray(in_range)):
        raise ValueError(
            "The model met an index that is out of range, such as an unknown label or category, "
            "or divided an integer by zero. With engine='eager', torch says where."
        )


def displaced(point: Point, by: float = 0.1) -> Point:
    """Return another tree of tensors, with the same signs, at which to compare the engines."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        wave = torch.arange(1, 1 + tensor.numel(), device=tensor.device).to(tensor.dtype).sin()
        return tensor * (1 + by * wave.reshape(tensor.shape))

    return tree_map(move, point)


def check_agreement(
    compiled: Callable[[Point], tuple[Sequence[Tensor], Array | bool]],
    eager: Callable[[Point], Sequence[Tensor]],
    points: Sequence[Point],
) -> None:
    """The backstop: a trace that baked in a value, or a wrong rule, shows up here.

    The engines are compared at the first of the points that ``compiled`` flags as in range, since
    some floats may be labels, which cannot be displaced.
    """

    def expected(point: Point) -> Sequence[Tensor]:
        with plain_kernels():  # cuDNN's round to TF32 by default, and oneDNN's on request
            return eager(point)

    for point in points:
        found, in_range = compiled(point)
        if np.all(np.asarray(in_range)):
            break
    check_in_range(in_range)
    if all(starmap(_is_close, zip(found, expected(point), strict=True))):
        return
    # Rounding may have put the engines on two sides of a ReLU's kink. A fault is also next door.
    found, in_range = compiled(point := displaced(point, by=1e-3))
    if np.all(np.asarray(in_range)):
        # Or the function magnifies rounding, as where large gradients cancel.
        nearby = expected(tree_map(_rounded, point))
        if all(starmap(_is_close, zip(found, expected(point), nearby, strict=True))):
            return
    raise CompilationError("compiled and eager results differ at a second point")


def _rounded(tensor: Tensor) -> Tensor:
    is_float = tensor.is_floating_point()
    return displaced(tensor, by=4 * torch.finfo(tensor.dtype).eps) if is_float else tensor


def _is_close(ours: Tensor, theirs: Tensor, nearby: Tensor | None = None) -> bool:
    """Compare two results. How far ``theirs`` is from its like ``nearby`` counts as rounding."""
    allowed, finite = tolerance(theirs.dtype, theirs.device), theirs.isfinite()
    ours, theirs = ours[finite].double(), theirs[finite].double()
    noise = 0 if nearby is None else (nearby[finite].double() - theirs).nan_to_num(0, 0, 0).norm()
    return bool((ours - theirs).norm() <= allowed * (theirs.norm() + 0.01) + 8 * noise)


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Return the relative error that rounding explains. A user may ask torch for TF32 products."""
    if dtype == torch.float64:
        return 1e-7
    is_coarse = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 3e-2 if is_coarse else 2e-3
