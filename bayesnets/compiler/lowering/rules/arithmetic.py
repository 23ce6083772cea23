"""Elementwise arithmetic, comparisons, logic and special functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.scipy import special

from bayesnets.compiler.lowering.registry import (
    Out,
    broadcast,
    cast,
    domain,
    elementwise,
    jax_dtype,
    operand,
    rule,
)

_DIRECT: dict[str, Callable[..., Any]] = {
    "acos": lax.acos,
    "acosh": lax.acosh,
    "asin": lax.asin,
    "asinh": lax.asinh,
    "atan": lax.atan,
    "atan2": lax.atan2,
    "atanh": lax.atanh,
    "cos": lax.cos,
    "cosh": lax.cosh,
    "sin": lax.sin,
    "sinh": lax.sinh,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "exp": lax.exp,
    "exp2": lax.exp2,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "logaddexp": jnp.logaddexp,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "reciprocal": lax.reciprocal,
    "neg": lax.neg,
    "abs": jnp.abs,
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "round": jnp.round,
    "trunc": jnp.trunc,
    "maximum clamp_min clamp_min.Tensor": lax.max,
    "minimum clamp_max clamp_max.Tensor": lax.min,
    "fmod.Scalar fmod.Tensor": lax.rem,
    "remainder.Scalar remainder.Tensor remainder.Scalar_Tensor": jnp.remainder,
    "floor_divide": jnp.floor_divide,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "special_ndtri": special.ndtri,
    "special_i0e": lax.bessel_i0e,
    "special_i1e": lax.bessel_i1e,
    "bitwise_not": lax.bitwise_not,
    "bitwise_and.Tensor bitwise_and.Scalar": lax.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": lax.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": lax.bitwise_xor,
}
for _overloads, _function in _DIRECT.items():
    elementwise(_overloads)(_function)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else lax.mul(x, np.asarray(factor, x.dtype))


@elementwise("add.Tensor add.Scalar")
def _add(x: Array, y: Array, alpha: float = 1) -> Array:
    return lax.bitwise_or(x, y & bool(alpha)) if x.dtype == bool else lax.add(x, _scaled(y, alpha))


@elementwise("sub.Tensor sub.Scalar")
def _sub(x: Array, y: Array, alpha: float = 1) -> Array:
    return lax.sub(x, _scaled(y, alpha))


@elementwise("rsub.Tensor rsub.Scalar")
def _rsub(x: Array, y: Array, alpha: float = 1) -> Array:
    return _sub(y, x, alpha)


@elementwise("mul.Tensor mul.Scalar")
def _mul(x: Array, y: Array) -> Array:
    return lax.bitwise_and(x, y) if x.dtype == bool else lax.mul(x, y)


@elementwise("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(x: Array, y: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(lax.div(x, y)) if rounding_mode == "trunc" else lax.div(x, y)


@domain("div.Tensor_mode floor_divide fmod.Tensor remainder.Tensor remainder.Scalar_Tensor")
def _divisor_is_not_zero(out: Out, x: Any, y: Any, **_: Any) -> list[Array]:
    return [jnp.all(operand(y, out) != 0)] if jnp.issubdtype(out.dtype, jnp.integer) else []


@elementwise("addcmul")
def _addcmul(x: Array, y: Array, z: Array, *, value: float = 1) -> Array:
    return lax.add(x, lax.mul(_scaled(y, value), z))


@elementwise("addcdiv")
def _addcdiv(x: Array, y: Array, z: Array, *, value: float = 1) -> Array:
    return lax.add(x, lax.div(_scaled(y, value), z))


@elementwise("lerp.Scalar lerp.Tensor")
def _lerp(start: Array, end: Array, weight: Array) -> Array:
    gap = end - start
    return jnp.where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@elementwise("pow.Tensor_Scalar")
def _power_of_number(x: Array, exponent: np.ndarray) -> Array:
    if exponent == 1:
        return x
    if abs(exponent) == 0.5:
        return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    if abs(exponent) <= 4 and exponent == int(exponent):
        return lax.integer_pow(x, int(exponent))
    return _power(x, exponent)


@elementwise("pow.Tensor_Tensor pow.Scalar")
def _power(x: Array, exponent: Any) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.power(x, exponent)
    # JAX reads only the low six bits of an integer exponent, and leaves negative ones undefined.
    power, square = jnp.ones_like(x), x
    for bit in range(8 * x.dtype.itemsize):
        power, square = jnp.where((abs(exponent) >> bit) & 1, power * square, power), square**2
    return jnp.where((exponent < 0) & (abs(x) != 1), 0, power)


@elementwise("sign sgn")
def _sign(x: Array) -> Array:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)  # unlike lax.sign, zero at NaN


@elementwise("clamp clamp.Tensor")
def _clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else lax.max(x, low)
    return x if high is None else lax.min(x, high)


@elementwise("nan_to_num")
def _nan_to_num(x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    largest = jnp.finfo(x.dtype).max
    y = jnp.where(x != x, 0 if nan is None else nan, x)
    y = jnp.where(x == np.inf, largest if posinf is None else posinf, y)
    return jnp.where(x == -np.inf, -largest if neginf is None else neginf, y)


@elementwise("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def _xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & (y == y), 0, x * lax.log(y))


@elementwise("special_xlog1py")
def _xlog1py(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & (y == y), 0, x * lax.log1p(y))


@elementwise("special_log_ndtr")
def _log_ndtr(x: Array) -> Array:
    return jnp.where(x > 0, lax.log1p(-special.ndtr(-x)), special.log_ndtr(x))


@elementwise("digamma")
def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, lax.digamma(x))


@elementwise("_standard_gamma_grad")
def _standard_gamma_grad(shape: Array, value: Array) -> Array:
    return lax.random_gamma_grad(shape, value)


@elementwise("polygamma")
def _polygamma(order: Any, x: Array) -> Array:
    if order == 0:
        return _digamma(x)
    # XLA's series holds above zero. Below, the terms up to zero mirror a difference of two others.
    at, sign, below = partial(lax.polygamma, order), 1 if order % 2 else -1, jnp.minimum(x, 0)
    mirrored = at(below - lax.floor(below)) + sign * (at(lax.ceil(below) - below) - at(1 - below))
    y = jnp.where(x > 0, at(abs(x)), jnp.where(x == lax.floor(x), sign * np.inf, mirrored))
    if order == 1:  # the only one whose limits torch takes
        return jnp.where(x == np.inf, 0, jnp.where(x == -np.inf, np.nan, y))
    return jnp.where(x != x, np.nan, y)


def _incomplete_gamma(a: Array, x: Array, *, upper: bool) -> Array:
    """As ``a`` grows, XLA's series loses digits and then never ends: use Temme's expansion."""
    a, x = jnp.broadcast_arrays(cast(a, np.float64), cast(x, np.float64))
    series = (lax.igammac if upper else lax.igamma)(a.clip(1e-300, 1e5), x.clip(0, 1e15))
    excess = (x / a - 1).clip(max=1e15)
    is_near = abs(excess) < 1e-4  # where the closed forms cancel
    eta = jnp.sign(excess) * lax.sqrt(2 * (excess - lax.log1p(excess)))
    eta = jnp.where(is_near, excess * (1 - excess / 3 + 7 * excess**2 / 36), eta)
    rest = jnp.where(is_near, eta / 12 - 1 / 3, 1 / excess - 1 / eta)
    rest *= lax.exp(-a * eta**2 / 2) / lax.sqrt(2 * np.pi * a)
    side = 1 if upper else -1
    expansion = lax.erfc(side * eta * lax.sqrt(a / 2)) / 2 + side * rest
    is_undefined = ~((a >= 0) & (x >= 0)) | (a + x == 0)
    return jnp.where(is_undefined, np.nan, jnp.where(a > 1e5, expansion, series))


elementwise("igamma")(partial(_incomplete_gamma, upper=False))
elementwise("igammac")(partial(_incomplete_gamma, upper=True))


@rule("where.self")
def _where(out: Out, condition: Array, x: Any, y: Any) -> Array:
    branches = (broadcast(operand(branch, out), out.shape) for branch in (x, y))
    return lax.select(broadcast(cast(condition, bool), out.shape), *branches)


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: Out, x: Array, mask: Array, value: Any) -> Array:
    return _where(out, mask, value, x)


def _common_dtype(x: Array, y: Any) -> np.dtype:
    """Return the dtype in which torch compares: a scalar widens an array only to a higher kind."""
    if isinstance(y, int | float):
        if isinstance(y, float):
            return x.dtype if _kind(x) == 2 else jax_dtype(torch.get_default_dtype())
        return np.dtype("int64") if x.dtype == bool else x.dtype
    if _kind(x) != _kind(y):
        return max(x, y, key=_kind).dtype
    if (x.ndim == 0) != (y.ndim == 0):
        return x.dtype if x.ndim else y.dtype
    return jnp.promote_types(x.dtype, y.dtype)


def _kind(x: Array) -> int:
    return 2 if jnp.issubdtype(x.dtype, jnp.floating) else int(x.dtype != bool)


def _comparison(compare: Callable[..., Array]) -> Callable[..., Array]:
    def promoted(out: Out, x: Array, y: Any) -> Array:
        common = Out(out.shape, _common_dtype(x, y))
        return compare(operand(x, common), operand(y, common))

    return promoted


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(_comparison(getattr(lax, _name)))

rule("isnan")(lambda out, x: lax.ne(x, x))
rule("isinf")(lambda out, x: jnp.isinf(x))
rule("isposinf")(lambda out, x: jnp.isposinf(x))
rule("isneginf")(lambda out, x: jnp.isneginf(x))
rule("logical_not")(lambda out, x: jnp.logical_not(x))
rule("logical_and")(lambda out, x, y: jnp.logical_and(x, y))
rule("logical_or")(lambda out, x, y: jnp.logical_or(x, y))
rule("logical_xor")(lambda out, x, y: jnp.logical_xor(x, y))
