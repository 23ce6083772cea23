"""Look inside an option whose ``repr`` says little, such as a guide or a list of networks."""

import hashlib
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from pyro.distributions import Distribution
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, type(None))
_LIBRARIES = ("builtins", "torch", "pyro", "numpy", "bayesnets")
_DEPTH = 10


def contents_of(option: Any, model: Any) -> tuple[str | None, list[Tensor]]:
    """Return a hash of the code and the settings that an option holds, and its tensors.

    The model is left out, and so are lists and dicts in closures, which often gather logs.
    """
    if not callable(option) and not (
        isinstance(option, list | tuple) and any(map(callable, option))
    ):
        return None, []
    found = list(_walk(option, {id(model): model}, _DEPTH))
    words = repr([item for item in found if not isinstance(item, Tensor)])
    return hashlib.sha256(words.encode()).hexdigest(), [t for t in found if isinstance(t, Tensor)]


def _walk(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    if isinstance(value, (*_PLAIN, bytes, Tensor)):
        yield value
    elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biuf":
        yield torch.tensor(np.array(value))
    elif depth and id(value) not in seen:
        seen[id(value)] = value  # held, so that ids stay unique
        for part in _parts(value):
            yield from _walk(part, seen, depth - 1)


def _parts(value: Any) -> list:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, FunctionType | type):
        if (value.__module__ or "").partition(".")[0] in _LIBRARIES:
            return [value.__name__]
        if isinstance(value, type):
            return [*value.__bases__, *filter(callable, vars(value).values())]
        read = [cell.cell_contents for cell in value.__closure__ or ()]
        read += [value.__globals__.get(name) for name in value.__code__.co_names]
        kept = (*_PLAIN, tuple, Tensor, np.ndarray, np.number, Distribution)
        read = [item for item in read if isinstance(item, kept) or callable(item)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *read]
    if isinstance(value, nn.Module):
        plain = [v for k, v in vars(value).items() if k != "training" and not isinstance(v, dict)]
        return [
            type(value),
            *plain,
            *value.parameters(False),
            *value.buffers(False),
            *value.children(),
        ]
    if callable(value) or isinstance(value, Distribution):
        return [type(value), getattr(value, "__dict__", None)]
    return []
