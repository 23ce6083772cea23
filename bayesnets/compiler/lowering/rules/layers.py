"""Convolution, pooling and normalisation, and their backward operations."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesnets.compiler.lowering.registry import Out, require, rule, transposed

Sizes = Sequence[int]


def _per_axis(sizes: Sizes, count: int = 2) -> list[int]:
    return list(sizes) * count if len(sizes) == 1 else list(sizes)


def _per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _sum_per_channel(x: Array) -> Array:
    return x.sum((0, *range(2, x.ndim)))


@rule("convolution")
def _convolution(
    out: Out,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    def correlate(image: Array) -> Array:
        count = x.ndim - 2
        return lax.conv_general_dilated(
            image,
            weight,
            window_strides=_per_axis(stride, count),
            padding=[(width, width) for width in _per_axis(padding, count)],
            rhs_dilation=_per_axis(dilation, count),
            feature_group_count=groups,
        )

    y = transposed(correlate, out, x) if is_transposed else correlate(x)
    return y if bias is None else y + _per_channel(bias, y)


@rule("convolution_backward")
def _convolution_backward(
    out: Out, grad: Array, x: Array, weight: Array, bias_sizes: Any, *options: Any
) -> tuple[Array, Array, Array]:
    result, geometry = Out(grad.shape, grad.dtype), options[:-1]  # the last says which are wanted
    return (
        transposed(lambda x: _convolution(result, x, weight, None, *geometry), x, grad),
        transposed(lambda weight: _convolution(result, x, weight, None, *geometry), weight, grad),
        _sum_per_channel(grad),
    )


def _windows(
    x: Array, fill: float, shape: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes
) -> Array:
    """Stack, on a new first axis, what each cell of a kernel sees of the last two axes."""
    widths, cuts = [(0, 0, 0)] * (x.ndim - 2), []
    geometry = map(_per_axis, (kernel, stride or kernel, padding, gaps))
    for length, count, size, step, pad, gap in zip(
        x.shape[-2:], shape[-2:], *geometry, strict=True
    ):
        span = (count - 1) * step + 1
        widths.append((pad, span + (size - 1) * gap - length - pad, 0))
        cuts.append([slice(i * gap, i * gap + span, step) for i in range(size)])
    x = lax.pad(x, np.asarray(fill, x.dtype), widths)
    return jnp.stack([x[..., rows, columns] for rows, columns in itertools.product(*cuts)])


@rule("max_pool2d_with_indices")
def _max_pool(
    out: Out,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    geometry = out.shape, kernel, stride, padding, dilation
    cells = x.shape[-2] * x.shape[-1]
    values = _windows(x, -np.inf, *geometry)
    places = _windows(jnp.arange(cells).reshape(x.shape[-2:]), cells, *geometry)
    places = lax.expand_dims(places, range(1, x.ndim - 1))
    top = values.max(0)
    return top, jnp.where(values < top, cells, places).min(0)  # the first of equals wins


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(out: Out, grad: Array, x: Array, *options: Any) -> Array:
    return _unpool(out, grad, x, places=options[-1])  # they settle all the other options


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(out: Out, x: Array, size: Sizes) -> tuple[Array, Array]:
    kernel, rest = np.divmod(x.shape[-2:], size)
    require(not rest.any(), "adaptive max pooling over windows of unequal size")
    return _max_pool(out, x, kernel.tolist())


@rule("adaptive_max_pool2d_backward")
def _unpool(out: Out, grad: Array, x: Array, places: Array) -> Array:
    grad, places = (a.reshape(-1, a.shape[-2] * a.shape[-1]) for a in (grad, places))
    planes = jnp.zeros((len(grad), x.shape[-2] * x.shape[-1]), out.dtype)
    return planes.at[jnp.arange(len(grad))[:, None], places].add(grad).reshape(out.shape)


@rule("avg_pool2d")
def _average_pool(
    out: Out,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    def total(image: Array, padding: Sizes) -> Array:
        return _windows(image, 0, out.shape, kernel, stride, padding, [1]).sum(0)

    if divisor is not None:
        return total(x, padding) / divisor
    if count_include_pad:
        padded = np.add(x.shape[-2:], 2 * np.array(padding))
        return total(x, padding) / total(jnp.ones(padded, x.dtype), [0])
    return total(x, padding) / total(jnp.ones(x.shape[-2:], x.dtype), padding)


@rule("avg_pool2d_backward")
def _average_pool_backward(out: Out, grad: Array, x: Array, *options: Any) -> Array:
    return transposed(lambda x: _average_pool(Out(grad.shape, grad.dtype), x, *options), x, grad)


@rule("_adaptive_avg_pool2d")
def _adaptive_average_pool(out: Out, x: Array, size: Sizes) -> Array:
    for axis, count in zip((x.ndim - 2, x.ndim - 1), size, strict=True):
        length = x.shape[axis]
        edges = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        x = jnp.stack([lax.slice_in_dim(x, a, b, axis=axis).mean(axis) for a, b in edges], axis)
    return x


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_average_pool_backward(out: Out, grad: Array, x: Array) -> Array:
    return transposed(lambda x: _adaptive_average_pool(out, x, grad.shape[-2:]), x, grad)


def _standardise(x: Array, over: Sizes, eps: float) -> tuple[Array, Array, Array]:
    """Return ``(x - mean) / std``, the mean and ``1 / std``."""
    mean = x.mean(over, keepdims=True)
    precision = lax.rsqrt(lax.square(x - mean).mean(over, keepdims=True) + eps)
    return (x - mean) * precision, mean, precision


def _standardise_backward(grad: Array, z: Array, precision: Array, over: Sizes) -> Array:
    along_z = (grad * z).mean(over, keepdims=True)
    return precision * (grad - grad.mean(over, keepdims=True) - z * along_z)


def _affine(z: Array, weight: Array | None, bias: Array | None = None) -> Array:
    z = z if weight is None else z * _per_channel(weight, z)
    return z if bias is None else z + _per_channel(bias, z)


@rule("native_layer_norm")
def _layer_norm(
    out: Out, x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    z, mean, precision = _standardise(x, tuple(range(-len(shape), 0)), eps)
    z = z if weight is None else z * weight
    return z if bias is None else z + bias, mean, precision


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    shape: Sizes,
    mean: Array,
    precision: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> tuple[Array, Array, Array]:
    rows, over = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    z = (x - mean) * precision
    grad_x = _standardise_backward(grad if weight is None else grad * weight, z, precision, over)
    return grad_x, (grad * z).sum(rows), grad.sum(rows)


@rule("native_group_norm")
def _group_norm(
    out: Out,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    rows: int,
    channels: int,
    cells: int,
    groups: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    z, mean, precision = _standardise(x.reshape(rows, groups, -1), (2,), eps)
    return _affine(z.reshape(x.shape), weight, bias), mean, precision


@rule("native_group_norm_backward")
def _group_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    mean: Array,
    precision: Array,
    weight: Array | None,
    *sizes: Any,
) -> tuple[Array, Array, Array]:
    grouped, precision = (*mean.shape, -1), precision[..., None]
    z = (x.reshape(grouped) - mean[..., None]) * precision
    grad_x = _standardise_backward(_affine(grad, weight).reshape(grouped), z, precision, (2,))
    grad_weight = _sum_per_channel(grad * z.reshape(x.shape))
    return grad_x.reshape(x.shape), grad_weight, _sum_per_channel(grad)


# Tracing refuses batch normalisation in training mode, so these use the running statistics.


@rule("native_batch_norm")
def _batch_norm(
    out: Out,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, None, None]:
    z = (x - _per_channel(mean, x)) * _per_channel(lax.rsqrt(variance + eps), x)
    return _affine(z, weight, bias), None, None


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    out: Out,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    batch_mean: Array | None,
    batch_precision: Array | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Array, Array, Array]:
    require(not training, "batch normalisation in training mode")
    scaled = grad * _per_channel(lax.rsqrt(variance + eps), x)
    grad_weight = _sum_per_channel(scaled * (x - _per_channel(mean, x)))
    return _affine(scaled, weight), grad_weight, _sum_per_channel(grad)
