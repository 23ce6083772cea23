"""Move tensors between torch and JAX, and keep JAX on torch's device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from bayesnets import compiler
from bayesnets.errors import CompilationError


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Give this thread's JAX 64-bit types and torch's device, whichever JAX would prefer."""
    if compiler.jax_is_stranded:
        raise CompilationError(
            "JAX would hang in this process, which was forked from one that had used it; "
            "start workers with joblib's default backend, or with 'spawn'"
        )
    try:
        place = jax.local_devices(backend=device.type)[device.index or 0]
    except RuntimeError:
        cure = "; pip install 'jax[cuda13]' adds it" if device.type == "cuda" else ""
        raise CompilationError(f"JAX has no support for the device {device.type!r}{cure}") from None
    with jax.enable_x64(True), jax.default_device(place):
        yield


def to_jax(tensor: Tensor) -> Array:
    """Copy a tensor to JAX, with its dtype and device. Torch may write, and JAX assumes not."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    with jax.enable_x64(True):
        if copy.is_cpu:
            return jax.device_put(copy.numpy(), jax.local_devices(backend="cpu")[0])
        # XLA replays CUDA graphs, which cannot switch between torch's memory and its own.
        return jax.device_put(jax.dlpack.from_dlpack(copy), may_alias=False)


def lend(tensor: Tensor) -> Any:
    """Hand over a tensor that nothing changes while it is in use. On a CPU, that needs no copy."""
    return tensor.detach().numpy() if tensor.is_cpu else to_jax(tensor)


def to_torch(array: Array) -> Tensor:
    """Copy an array to torch, with its dtype and on its device."""
    copy = torch.from_dlpack(array).clone()
    if copy.is_cuda:  # or XLA, on its own stream, might reuse the array's memory too soon
        torch.cuda.current_stream(copy.device).synchronize()
    return copy
