"""Carry tensors between torch and JAX. Both ways copy: torch may write, and JAX assumes not."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from bayesnets.errors import CompilationError


def to_jax(tensor: Tensor) -> jax.Array:
    """Copy a tensor to JAX, with its dtype and on its device."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    with jax.enable_x64(True):
        if copy.is_cpu:
            return jax.device_put(copy.numpy(), jax.devices("cpu")[0])
        return jax.dlpack.from_dlpack(copy)


def to_torch(array: jax.Array) -> Tensor:
    """Copy an array to torch, with its dtype and on its device.

    Examples
    --------
    >>> to_torch(to_jax(torch.tensor([True, False])))
    tensor([ True, False])
    """
    return torch.from_dlpack(array).clone()


@cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """Return JAX's name for a dtype of torch."""
    # Torch rounds half precision once for each operation, and a rule would at each of its steps.
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize < 4):
        raise CompilationError(f"the model computes in {dtype}, not in float32 or float64")
    return jnp.dtype(str(dtype).removeprefix("torch."))
