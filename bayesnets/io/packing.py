"""Nested dicts and lists of arrays as one netCDF group: numbered variables, named by JSON."""

import json
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

# netCDF has neither. Float32 holds each of their values exactly.
_HALVES = (torch.float16, torch.bfloat16)


def pack(tree: dict[str, Any]) -> xr.Dataset:
    """Return the group for a tree of JSON's types, tensors and arrays. Tuples become lists."""
    arrays: dict[str, xr.Variable] = {}

    def number(array: Tensor | np.ndarray) -> dict[str, str]:
        key, value = f"array_{len(arrays)}", copied(array)
        arrays[key] = xr.Variable([f"{key}_dim_{axis}" for axis in range(value.ndim)], value)
        if isinstance(array, Tensor) and array.dtype in _HALVES:
            return {"$array": key, "dtype": str(array.dtype)}
        return {"$array": key}

    contents = json.dumps(tree, default=number)
    return xr.Dataset(arrays, attrs={"contents": contents})


def unpack(group: xr.Dataset, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Return the tree that a group holds, with every array as a tensor."""

    def restore(node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        dtype = {str(half): half for half in _HALVES}.get(node.get("dtype", ""))
        return torch.tensor(group[node["$array"]].to_numpy(), dtype=dtype, device=device)

    return json.loads(group.attrs["contents"], object_hook=restore)


def copied(array: Tensor | np.ndarray) -> np.ndarray:
    """Return an array that shares no memory with a tensor, in float32 if that has less."""
    if not isinstance(array, Tensor):
        return np.asarray(array)
    return (array.float() if array.dtype in _HALVES else array).numpy(force=True).copy()
