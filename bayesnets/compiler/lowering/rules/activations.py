"""Activations and their backward operations, with torch's choice of slope at each kink."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesnets.compiler.lowering.registry import Out, axes, cast, elementwise, rule

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715

elementwise("sigmoid")(lax.logistic)


def _one_minus(x: Array) -> Array:
    return lax.sub(np.ones((), x.dtype), x)


@elementwise("sigmoid_backward")
def _sigmoid_backward(grad: Array, y: Array) -> Array:
    return lax.mul(lax.mul(grad, _one_minus(y)), y)


@elementwise("tanh_backward")
def _tanh_backward(grad: Array, y: Array) -> Array:
    return lax.mul(grad, _one_minus(lax.mul(y, y)))


@elementwise("relu")
def _relu(x: Array) -> Array:
    return lax.max(x, np.zeros((), x.dtype))


@elementwise("threshold_backward")
def _threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return lax.select(lax.le(x, threshold), lax.full_like(grad, 0), grad)


@elementwise("leaky_relu _prelu_kernel")
def _leaky_relu(x: Array, slope: Array | float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * slope)


@elementwise("leaky_relu_backward")
def _leaky_relu_backward(grad: Array, x: Array, slope: Array, is_result: bool) -> Array:
    return jnp.where(x > 0, grad, grad * slope)


@elementwise("hardtanh")
def _hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return jnp.clip(x, low, high)


@elementwise("hardtanh_backward")
def _hardtanh_backward(grad: Array, x: Array, low: Array, high: Array) -> Array:
    return jnp.where((x <= low) | (x >= high), 0, grad)


@elementwise("softshrink_backward hardshrink_backward")
def _shrink_backward(grad: Array, x: Array, width: Array) -> Array:
    return jnp.where(abs(x) <= width, 0, grad)


@elementwise("elu")
def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * lax.expm1(x * input_scale))


@elementwise("elu_backward")
def _elu_backward(
    grad: Array, alpha: Array, scale: Array, input_scale: Array, is_result: bool, x: Array
) -> Array:
    below = x + alpha * scale if is_result else alpha * scale * lax.exp(x * input_scale)
    return grad * jnp.where(x <= 0, input_scale * below, scale)


@elementwise("silu")
def _silu(x: Array) -> Array:
    return lax.mul(x, lax.logistic(x))


@elementwise("silu_backward")
def _silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return lax.mul(grad, lax.mul(gate, lax.mul(x, _one_minus(gate)) + 1))


@elementwise("gelu")
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    return x * _gelu_gate(x, approximate)


@elementwise("gelu_backward")
def _gelu_backward(grad: Array, x: Array, *, approximate: str = "none") -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 2 * gate * (1 - gate) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        slope = lax.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return grad * (gate + x * slope)


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * (1 + lax.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)))
    return 0.5 * (1 + lax.erf(x * math.sqrt(0.5)))


@elementwise("softplus")
def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    z = x * beta
    return lax.select(z > threshold, x, lax.log1p(lax.exp(z)) / beta)


@elementwise("softplus_backward")
def _softplus_backward(grad: Array, x: Array, beta: Array, threshold: Array) -> Array:
    z = x * beta
    return lax.select(z > threshold, grad, grad * lax.logistic(z))


def _log_sigmoid(x: Array) -> Array:
    return lax.sub(lax.min(x, np.zeros((), x.dtype)), lax.log1p(lax.exp(lax.neg(lax.abs(x)))))


@rule("log_sigmoid_forward")
def _log_sigmoid_forward(out: Out, x: Array) -> tuple[Array, None]:
    return _log_sigmoid(x), None  # the second result is scratch space for the backward pass


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(out: Out, grad: Array, x: Array, scratch: Array) -> Array:
    return grad * lax.logistic(-x)


@rule("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    out: Out,
    logits: Array,
    target: Array,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: int = 1,
) -> Array:
    log_p = _log_sigmoid(logits)
    if pos_weight is not None:
        log_p = log_p * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * logits - log_p
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _centred(x: Array, dim: int) -> Array:
    return x - jnp.max(x, axes(x, dim), keepdims=True)


@rule("_softmax")
def _softmax(out: Out, x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = lax.exp(_centred(cast(x, out.dtype), dim))
    return weights / weights.sum(axes(x, dim), keepdims=True)


@rule("_safe_softmax")
def _safe_softmax(out: Out, x: Array, dim: int, dtype: object = None) -> Array:
    all_masked = jnp.all(x == -np.inf, axes(x, dim), keepdims=True)
    return jnp.where(all_masked, 0, _softmax(out, x, dim))


@rule("_softmax_backward_data")
def _softmax_backward(out: Out, grad: Array, y: Array, dim: int, input_dtype: object) -> Array:
    return y * (grad - (grad * y).sum(axes(y, dim), keepdims=True))


@rule("_log_softmax")
def _log_softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    x = _centred(cast(x, out.dtype), dim)
    return x - lax.log(lax.exp(x).sum(axes(x, dim), keepdims=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Out, grad: Array, y: Array, dim: int, input_dtype: object) -> Array:
    return grad - lax.exp(y) * grad.sum(axes(y, dim), keepdims=True)
