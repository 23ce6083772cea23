"""Arrays as users keep them, and broadcast arrays that should stay small."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def to_numpy(values: Any) -> np.ndarray:
    """Convert a list, tensor, frame or series, copying only where needed.

    Half precision becomes single: NumPy lacks one kind, and pandas and netCDF the other.
    """
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        return (values.float() if is_narrow else values).numpy()
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        return np.stack([to_numpy(item) for item in values])
    if np.ma.is_masked(values):
        raise ValueError("The array has masked (missing) entries. Drop or fill them first.")
    array = np.asarray(values)
    if array.dtype == np.float16:
        return np.broadcast_to(compact(array).astype(np.float32), array.shape)
    return array


def to_floats(values: Any, name: str) -> np.ndarray:
    """Convert to a non-empty array of floats without NaN, naming the argument if that fails."""
    array = to_numpy(values)
    if array.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    if array.dtype.kind != "f":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError):
            raise ValueError(f"{name} must hold numbers, but has text or missing values.") from None
    if not array.size:
        raise ValueError(f"{name} is empty.")
    if np.isnan(compact(array).min()):
        raise ValueError(f"{name} contains NaN{_first(np.isnan(array))}.")
    return array


def to_finite(values: Any, name: str) -> np.ndarray:
    """Convert as `to_floats` does, and refuse infinities too."""
    array = to_floats(values, name)
    if np.isinf(compact(array)).any():
        raise ValueError(f"{name} contains infinite values{_first(np.isinf(array))}.")
    return array


def select_rows(data: Any, rows: np.ndarray) -> Any:
    """Give rows by position, in the container that they came in: a frame keeps its names."""
    from sklearn.utils import _safe_indexing  # documented despite its name; slow to import

    if isinstance(data, Mapping):
        return {name: select_rows(part, rows) for name, part in data.items()}
    return _safe_indexing(data, rows)


def compact(array: np.ndarray) -> np.ndarray:
    """Undo broadcasting: cut each axis that only repeats one entry to length one."""
    if not array.ndim:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def take_rows(array: np.ndarray, rows: np.ndarray | slice, count: int) -> np.ndarray:
    """Select `count` rows of `(draw, obs, ...)`, leaving broadcast axes broadcast."""
    small = compact(array)
    if small.shape[1] == array.shape[1]:
        small = small[:, rows]
    return np.broadcast_to(small, (len(array), count, *array.shape[2:]))


def join_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `(draw, obs, ...)` over rows, leaving broadcast axes broadcast."""
    smalls = [compact(array) for array in arrays]
    shape = (len(arrays[0]), sum(array.shape[1] for array in arrays), *arrays[0].shape[2:])
    if all(small.shape[1] == 1 and np.array_equal(small, smalls[0]) for small in smalls):
        return np.broadcast_to(smalls[0], shape)
    draws, _, *rest = np.broadcast_shapes(*((len(s), 1, *s.shape[2:]) for s in smalls))
    parts = [
        np.broadcast_to(small, (draws, array.shape[1], *rest))
        for small, array in zip(smalls, arrays, strict=True)
    ]
    return np.broadcast_to(np.concatenate(parts, 1), shape)


def _first(faulty: np.ndarray) -> str:
    index = ", ".join(map(str, np.unravel_index(faulty.argmax(), faulty.shape)))
    return f" (first at index {index})" if index else ""
