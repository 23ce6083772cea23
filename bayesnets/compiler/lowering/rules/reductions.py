"""Sums, extremes, norms, running totals and sorting."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesnets.compiler.lowering.registry import Out, axes, cast, require, rule

Dims = int | Sequence[int] | None


def _reduction(overloads: str, reduce: Callable[[Array, tuple[int, ...]], Array]) -> None:
    """Register ``reduce(x, axes)``, which runs in the dtype of the result."""

    @rule(overloads)
    def reduction(
        out: Out, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Array:
        return reduce(cast(x, out.dtype), axes(x, dims))


def _logsumexp(x: Array, over: tuple[int, ...]) -> Array:
    if x.size == 0:
        return lax.log(lax.reduce_sum(x, over))
    top = lax.reduce_max(x, over)
    top = lax.select(lax.is_finite(top), top, lax.full_like(top, 0))
    total = lax.reduce_sum(lax.exp(lax.sub(x, lax.expand_dims(top, over))), over)
    return lax.add(lax.log(total), top)


_reduction("sum sum.dim_IntList", lax.reduce_sum)
_reduction("prod prod.dim_int", lax.reduce_prod)
_reduction("mean mean.dim", jnp.mean)
_reduction("nansum", jnp.nansum)
_reduction("max amax", lax.reduce_max)
_reduction("min amin", lax.reduce_min)
_reduction("logsumexp", _logsumexp)


def _truth(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(out: Out, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
        return reduce(x, () if dims == [] else axes(x, dims))  # here alone, no dims means none

    return reduction


rule("all all.dim all.dims")(_truth(jnp.all))
rule("any any.dim any.dims")(_truth(jnp.any))


@rule("var.correction")
def _var(
    out: Out, x: Array, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Array:
    over = axes(x, dims)
    freedom = np.prod([x.shape[axis] for axis in over]) - (1 if correction is None else correction)
    return lax.square(x - x.mean(over, keepdims=True)).sum(over) / float(max(freedom, 0))


@rule("std.correction")
def _std(out: Out, x: Array, dims: Dims = None, **options: Any) -> Array:
    return lax.sqrt(_var(out, x, dims, **options))


@rule("var_mean.correction")
def _var_mean(out: Out, x: Array, dims: Dims = None, **options: Any) -> tuple[Array, Array]:
    return _var(out, x, dims, **options), x.mean(axes(x, dims))


@rule("linalg_vector_norm")
def _vector_norm(
    out: Out,
    x: Array,
    order: Any = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Array:
    return jnp.linalg.vector_norm(
        jnp.atleast_1d(cast(x, out.dtype)), axis=axes(x, dims) or 0, ord=order
    )


def _extreme(name: str, value: Callable[..., Array], position: Callable[..., Array]) -> None:
    """Register the operations that say where an extreme lies. The first of equals wins."""

    @rule(f"arg{name}")
    def where(out: Out, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return position(jnp.atleast_1d(x), dim)

    @rule(f"{name}.dim")
    def both(out: Out, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        return value(x, axes(x, dim)), where(out, x, dim)


_extreme("max", jnp.max, jnp.argmax)
_extreme("min", jnp.min, jnp.argmin)


def _running(accumulate: Callable[[Array, int], Array]) -> Callable[..., Array]:
    def scan(out: Out, x: Array, dim: int, *, dtype: Any = None) -> Array:
        return accumulate(cast(x, out.dtype), dim % x.ndim) if x.ndim else x

    return scan


rule("cumsum")(_running(lax.cumsum))
rule("cumprod")(_running(lax.cumprod))
rule("logcumsumexp")(_running(lax.cumlogsumexp))


@rule("sort sort.stable")
def _sort(
    out: Out, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    order = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def _topk(
    out: Out, x: Array, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Array]:
    require(ordered, "topk(sorted=False), whose order torch leaves open")
    return [lax.slice_in_dim(a, 0, k, axis=dim % a.ndim) for a in _sort(out, x, dim, largest)]
