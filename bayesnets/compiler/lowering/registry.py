"""The table of rules, keyed by ATen overload, and the means of writing one.

A rule takes the arguments of its operation, with arrays in place of tensors. Its parameters
are the arguments that it knows: a call with any other is refused. XLA cannot raise, so where torch
raises for some integers, such as an index out of range, the operation has a ``domain`` too.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax import Array, lax

from bayesnets.errors import CompilationError

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
DOMAINS: dict[str, Callable[..., Any]] = {}


class Out(NamedTuple):
    """The shape and dtype of the first result that torch gave."""

    shape: tuple[int, ...]
    dtype: np.dtype


def rule(overloads: str, table: dict[str, Callable[..., Any]] = RULES) -> Callable[[Rule], Rule]:
    """Register ``function(out, *args, **kwargs)`` for overloads such as ``"mm max.dim"``."""

    def register(function: Rule) -> Rule:
        for name in overloads.split():
            table[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register


def domain(overloads: str) -> Callable[[Rule], Rule]:
    """Register ``function(out, *args, **kwargs)``, which lists what torch asks of integers."""
    return rule(overloads, DOMAINS)


def elementwise(overloads: str) -> Callable[[Rule], Rule]:
    """Register ``function(*args, **kwargs)``, whose operands get the result's dtype and rank.

    That is torch's type promotion, and it lets the function call ``lax`` directly.
    """

    def register(function: Rule) -> Rule:
        @wraps(function)
        def promoted(out: Out, *args: Any, **kwargs: Any) -> Any:
            return function(*(operand(arg, out) for arg in args), **kwargs)

        rule(overloads)(promoted)
        return function

    return register


def transposed(linear: Callable[[Array], Array], like: Array | Out, grad: Array) -> Array:
    """Return the gradient of a linear function of arrays shaped as ``like``.

    A linear map has no kinks or overflows, so JAX's transpose is exactly torch's backward pass.
    """
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(like.shape, like.dtype))(grad)[0]


def operand(value: Any, out: Out) -> Any:
    """Give an array or a number the dtype of ``out``, and a rank that ``lax`` can broadcast."""
    if isinstance(value, int | float):
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(out.dtype)
    if not isinstance(value, jax.Array | np.ndarray):
        return value
    value = cast(value, out.dtype)
    missing = len(out.shape) - value.ndim
    return lax.expand_dims(value, range(missing)) if value.ndim and missing > 0 else value


@cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """Return JAX's name for a dtype of torch."""
    # Torch rounds half precision once for each operation, and a rule would at each of its steps.
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize < 4):
        raise CompilationError(f"the model computes in {dtype}, not in float32 or float64")
    return np.dtype(str(dtype).removeprefix("torch."))


def cast(x: Any, dtype: Any) -> Array:
    """Convert an array, unless it has the dtype already."""
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def broadcast(x: Any, shape: Sequence[int]) -> Array:
    """Broadcast an array, aligning the last axes."""
    if x.shape == tuple(shape):
        return x
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def axes(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Return the axes to reduce. For torch no dims means all, and a scalar has a dim 0."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def require(condition: bool, otherwise: str) -> None:
    """Refuse a form of an operation that its rule does not cover."""
    if not condition:
        raise CompilationError(f"no rule for {otherwise}")
