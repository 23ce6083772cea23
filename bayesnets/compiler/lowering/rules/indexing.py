"""Reads and writes at positions that are themselves tensors."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from bayesnets.compiler.lowering.registry import Out, cast, domain, operand, require, rule

Indices = Sequence[Array | None]


def _key(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _along(x: Array, dim: int, index: Array) -> Any:
    """Address whole slices of one axis."""
    x = jnp.atleast_1d(x)
    return x.at[_key([None] * (dim % x.ndim) + [jnp.atleast_1d(index)])]


def _pointwise(x: Array, dim: int, index: Array) -> Any:
    """Address one element for each entry of ``index``, as ``scatter`` does."""
    x, index = jnp.atleast_1d(x, index)
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return x.at[tuple(grid)]


def _corner(source: Array, index: Array) -> Array:
    """Cut a source that torch allows to be larger than its index."""
    source, index = jnp.atleast_1d(source, index)
    return lax.slice(source, (0,) * index.ndim, index.shape)


def _within(index: Array, size: int, *, wraps: bool = False) -> Array:
    return jnp.all((index >= (-size if wraps else 0)) & (index < size))


@domain("index.Tensor index_put")
def _indices_in_range(out: Out, x: Array, indices: Indices, *_: Any) -> list[Array]:
    given = [(i, n) for i, n in zip(indices, x.shape, strict=False) if i is not None]
    return [_within(i, n, wraps=True) for i, n in given if i.dtype not in (bool, jnp.uint8)]


@domain("index_select index_add index_copy gather scatter.src scatter.value scatter_add")
def _index_in_range(out: Out, x: Array, dim: int, index: Array, *_: Any, **__: Any) -> list[Array]:
    return [_within(index, (x.shape or [1])[dim])]


@domain("index_fill.int_Scalar index_fill.int_Tensor")
def _fill_in_range(out: Out, x: Array, dim: int, index: Array, value: Any) -> list[Array]:
    return [_within(index, (x.shape or [1])[dim], wraps=True)]


domain("embedding")(lambda out, table, index, *_: [_within(index, len(table))])
domain("embedding_dense_backward")(lambda out, grad, index, rows, *_: [_within(index, rows)])


@rule("index.Tensor")
def _index(out: Out, x: Array, indices: Indices) -> Array:
    return x.at[_key(indices)].get(mode="clip")


@rule("index_put")
def _index_put(
    out: Out, x: Array, indices: Indices, values: Array, accumulate: bool = False
) -> Array:
    values = cast(values, out.dtype)
    given = [index for index in indices if index is not None]
    if all(index.dtype not in (bool, jnp.uint8) for index in given):
        target = x.at[_key(indices)]
        values = values.reshape(()) if values.size == 1 else values
        return target.add(values) if accumulate else target.set(values)
    require(
        len(given) == 1 and values.size == 1, "writing many values under a mask; use torch.where"
    )
    mask, before = given[0], [index is None for index in indices].index(False)
    mask = lax.broadcast_in_dim(mask, x.shape, range(before, before + mask.ndim))
    return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)


@rule("index_select")
def _index_select(out: Out, x: Array, dim: int, index: Array) -> Array:
    return _along(x, dim, index).get(mode="clip", wrap_negative_indices=False)


@rule("index_add")
def _index_add(
    out: Out, x: Array, dim: int, index: Array, source: Array, *, alpha: float = 1
) -> Array:
    return _along(x, dim, index).add(source * operand(alpha, out))


@rule("index_copy index_fill.int_Scalar index_fill.int_Tensor")
def _index_copy(out: Out, x: Array, dim: int, index: Array, source: Any) -> Array:
    return _along(x, dim, index).set(operand(source, out))


@rule("gather")
def _gather(out: Out, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x, index = jnp.atleast_1d(x, index)
    limits = list(index.shape)
    limits[dim] = x.shape[dim]
    x = lax.slice(x, (0,) * x.ndim, limits)
    return jnp.take_along_axis(x, index, dim, mode="clip", wrap_negative_indices=False)


@rule("scatter.src")
def _scatter(out: Out, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _pointwise(x, dim, index).set(_corner(source, index))


@rule("scatter.value")
def _scatter_value(out: Out, x: Array, dim: int, index: Array, value: float) -> Array:
    return _pointwise(x, dim, index).set(operand(value, out))


@rule("scatter_add")
def _scatter_add(out: Out, x: Array, dim: int, index: Array, source: Array) -> Array:
    source = _corner(source, index)
    if x.ndim == index.ndim > 0 and index.shape[dim] == 1 and index.size * x.shape[dim] == x.size:
        # One position in each row, as in the gradient of a class's log probability. XLA fuses a
        # comparison with its neighbours, and runs a scatter as a loop of its own.
        hit = lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index
        return jnp.where(hit, x + source, x)
    return _pointwise(x, dim, index).add(source)


@rule("embedding")
def _embedding(
    out: Out,
    table: Array,
    index: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    return _index_select(out, table, 0, index)


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Out, grad: Array, index: Array, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    table = jnp.zeros(*out).at[index].add(grad)
    if scale_grad_by_freq:
        table /= jnp.zeros((rows, 1), out.dtype).at[index].add(1).clip(1)
    return table.at[padding_idx].set(0) if padding_idx >= 0 else table


@rule("searchsorted.Tensor")
def _searchsorted(
    out: Out,
    edges: Array,
    x: Array,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
) -> Array:
    edges, x = edges[..., None, :], x[..., None]
    return jnp.sum(~(edges > x) if right or side == "right" else ~(edges >= x), -1)


@rule("bucketize.Tensor")
def _bucketize(out: Out, x: Array, edges: Array, **options: Any) -> Array:
    return _searchsorted(out, edges, x, **options)
