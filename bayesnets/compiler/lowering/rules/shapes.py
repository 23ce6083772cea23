"""Operations that move elements without reading them: views, copies, joins and cuts."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesnets.compiler.lowering.registry import (
    Out,
    broadcast,
    cast,
    operand,
    require,
    rule,
    transposed,
)


@rule("clone _to_copy")
def _same(
    out: Out,
    x: Array,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: Any = None,
    memory_format: Any = None,
) -> Array:
    return x


@rule("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def _reshape(out: Out, x: Array, shape_or_dims: Any = None) -> Array:
    return lax.reshape(x, out.shape)


@rule("expand")
def _expand(out: Out, x: Array, size: Sequence[int], *, implicit: bool = False) -> Array:
    return broadcast(x, out.shape)


@rule("copy fill.Scalar fill.Tensor zero")
def _overwrite(out: Out, x: Array, source: Any = 0, non_blocking: bool = False) -> Array:
    return broadcast(operand(source, out), out.shape)


@rule("permute")
def _permute(out: Out, x: Array, dims: Sequence[int]) -> Array:
    return lax.transpose(x, [dim % x.ndim for dim in dims])


@rule("t transpose.int")
def _transpose(out: Out, x: Array, first: int = 0, second: int = -1) -> Array:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return lax.transpose(x, order)


@rule("flip")
def _flip(out: Out, x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, [dim % x.ndim for dim in dims]) if x.ndim else x


@rule("roll")
def _roll(out: Out, x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    return jnp.roll(x, tuple(shifts), tuple(dims) or None)


rule("repeat")(lambda out, x, repeats: jnp.tile(x, repeats))
rule("tril")(lambda out, x, diagonal=0: jnp.tril(x, diagonal))
rule("triu")(lambda out, x, diagonal=0: jnp.triu(x, diagonal))


@rule("cat")
def _cat(out: Out, parts: Sequence[Array], dim: int = 0) -> Array:
    # Torch lets an empty vector stand beside tensors of any rank.
    parts = [cast(part, out.dtype) for part in parts if part.size]
    return lax.concatenate(parts, dim % len(out.shape)) if parts else jnp.zeros(*out)


@rule("stack")
def _stack(out: Out, parts: Sequence[Array], dim: int = 0) -> Array:
    return _cat(out, [lax.expand_dims(part, [dim]) for part in parts], dim)


@rule("slice.Tensor")
def _slice(
    out: Out, x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@rule("select.int")
def _select(out: Out, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim)


@rule("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(out: Out, x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, end, axis=dim % x.ndim) for start, end in edges]


@rule("split.Tensor unsafe_split.Tensor")
def _split(out: Out, x: Array, size: int, dim: int = 0) -> list[Array]:
    length = x.shape[dim]
    sizes = [min(size, length - start) for start in range(0, length, size)] if length else [0]
    return _split_with_sizes(out, x, sizes, dim)


@rule("unbind.int")
def _unbind(out: Out, x: Array, dim: int = 0) -> list[Array]:
    return _split(out, x, 1, dim)


def _pad_axis(x: Array, axis: int, length: int, start: int = 0, step: int = 1) -> Array:
    """Lay the entries of one axis among zeros, ``step`` apart. Any past ``length`` are cut."""
    used = max((x.shape[axis] - 1) * step + 1, 0)
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (start, length - start - used, step - 1)
    return lax.pad(x, np.zeros((), x.dtype), padding)


@rule("slice_backward")
def _slice_backward(
    out: Out, grad: Array, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Array:
    start = slice(start, end, step).indices(sizes[dim])[0]
    return _pad_axis(grad, dim, sizes[dim], start, step)


@rule("select_backward")
def _select_backward(out: Out, grad: Array, sizes: Sequence[int], dim: int, index: int) -> Array:
    return _pad_axis(lax.expand_dims(grad, [dim]), dim, sizes[dim], index % sizes[dim])


@rule("constant_pad_nd")
def _constant_pad(out: Out, x: Array, pad: Sequence[int], value: float = 0) -> Array:
    return lax.pad(x, operand(value, out), [(low, high, 0) for low, high in _widths(x, pad)])


def _widths(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Return the padding of each axis. Torch lists only the last axes, and the last one first."""
    given = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(given)) + given[::-1]


def _edge_padding(overloads: str, mode: str) -> None:
    """Register a padding that repeats the tensor's own entries, and its backward operation."""

    @rule(overloads)
    def forward(out: Out, x: Array, pad: Sequence[int]) -> Array:
        return jnp.pad(x, _widths(x, pad), mode)

    @rule(" ".join(f"{name}_backward" for name in overloads.split()))
    def backward(out: Out, grad: Array, x: Array, pad: Sequence[int]) -> Array:
        return transposed(lambda x: forward(out, x, pad), x, grad)


_edge_padding("reflection_pad1d reflection_pad2d", "reflect")
_edge_padding("replication_pad1d replication_pad2d", "edge")


@rule("unfold")
def _unfold(out: Out, x: Array, dim: int, size: int, step: int) -> Array:
    dim %= x.ndim
    span = x.shape[dim] - size + 1
    return jnp.stack([lax.slice_in_dim(x, i, i + span, step, dim) for i in range(size)], -1)


@rule("unfold_backward")
def _unfold_backward(
    out: Out, grad: Array, sizes: Sequence[int], dim: int, size: int, step: int
) -> Array:
    return transposed(lambda x: _unfold(out, x, dim, size, step), out, grad)


@rule("diagonal")
def _diagonal(out: Out, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return jnp.diagonal(x, offset, dim1, dim2)


@rule("diag_embed")
def _diag_embed(out: Out, x: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    return _diagonal_backward(out, x, out.shape, offset, dim1, dim2)


@rule("diagonal_backward")
def _diagonal_backward(
    out: Out, grad: Array, sizes: Sequence[int], offset: int, dim1: int, dim2: int
) -> Array:
    square = jnp.where(jnp.eye(grad.shape[-1], dtype=bool), grad[..., None], 0)
    rows = _pad_axis(square, -2, sizes[dim1], max(-offset, 0))
    matrix = _pad_axis(rows, -1, sizes[dim2], max(offset, 0))
    return jnp.moveaxis(matrix, (-2, -1), (dim1, dim2))


# The tracer expresses a write to a view, and a read after one, as a strided window on the flat
# storage. Windows are cut and laid with slices and pads, which XLA fuses, unlike gathers.


def _nesting(size: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return the axes that move through the storage, outermost first."""
    moving = [dim for dim in range(len(size)) if size[dim] > 1 and stride[dim]]
    moving.sort(key=lambda dim: -stride[dim])
    reach = 0
    for dim in reversed(moving):
        require(reach < stride[dim], "an in-place write under overlapping windows")
        reach += (size[dim] - 1) * stride[dim]
    return moving


@rule("as_strided")
def _read_window(
    out: Out, flat: Array, size: Sequence[int], stride: Sequence[int], offset: int
) -> Array:
    if 0 in size:
        return jnp.zeros(*out)
    moving, x = _nesting(size, stride), flat[offset:]
    for dim in moving:
        x = _pad_axis(x, -1, size[dim] * stride[dim])
        x = x.reshape(*x.shape[:-1], size[dim], stride[dim])
    x = lax.transpose(x[..., 0], np.argsort(moving).tolist())
    return lax.broadcast_in_dim(x, size, sorted(moving))


@rule("as_strided_scatter")
def _write_window(
    out: Out, flat: Array, value: Array, size: Sequence[int], stride: Sequence[int], offset: int
) -> Array:
    if 0 in size:
        return flat
    moving = _nesting(size, stride)

    def spread(x: Array) -> Array:
        x = x[tuple(slice(None) if dim in moving else 0 for dim in range(x.ndim))]
        x = lax.transpose(x, [sorted(moving).index(dim) for dim in moving])[..., None]
        for dim in reversed(moving):
            x = lax.collapse(_pad_axis(x, -1, stride[dim]), x.ndim - 2)
        return _pad_axis(x, 0, flat.size, offset)

    return lax.select(spread(jnp.ones(size, bool)), spread(value), flat)
