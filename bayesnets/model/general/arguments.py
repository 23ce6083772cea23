"""The arguments of one call of a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesnets.model.inputs import as_tensor


class Call(NamedTuple):
    """What a user passed: rows ``x`` and ``y``, or else ``args`` and ``kwargs``."""

    x: Any = None
    y: Any = None
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, x: Any, y: Any, args: Any, kwargs: Any) -> "Call":
        """Check the four, and take a target that ``y`` names out of a frame or a dict."""
        if (args is not None or kwargs is not None) and (x is not None or y is not None):
            raise ValueError("Pass the data either as x and y, or as args and kwargs, not both.")
        if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
            raise ValueError("args must be a tuple, such as (data,), and kwargs a dict.")
        if isinstance(y, str) and (names := list(getattr(x, "columns", _keys(x)))):
            if y not in names:
                raise ValueError(f"y names {y!r}, which is not among those of x: {names}.")
            rest = [name for name in names if name != y]
            x, y = {n: x[n] for n in rest} if isinstance(x, Mapping) else x[rest], x[y]
        return cls(x, y, args, kwargs)

    @property
    def is_empty(self) -> bool:
        """Whether nothing at all was passed."""
        return all(part is None for part in self)

    def rows(self, function: Callable) -> tuple[Any, Any] | None:
        """Return ``(x, y)``, if the call may be one of ``model(x, y)`` on rows."""
        if self.x is not None:
            return None if isinstance(self.y, Mapping) else (self.x, self.y)
        try:
            signature = _signature(function)
            given = signature.bind_partial(*self.args or (), **self.kwargs or {}).arguments
        except (TypeError, ValueError):
            return None
        names = list(signature.parameters)[:2]
        if len(names) < 2 or not given.keys() <= {*names}:
            return None
        x, y = map(given.get, names)
        is_data = [hasattr(part, "shape") for part in (x, y)]
        return (x, y) if (is_data[0] or _keys(x)) and (is_data[1] or y is None) else None

    def arguments(
        self, function: Callable, device: torch.device, dtype: torch.dtype, cast: Any
    ) -> tuple:
        """Return ``(args, kwargs)``, with the types in ``cast`` as tensors, and of this dtype."""
        args, kwargs = tuple(self.args or ()), dict(self.kwargs or {})
        if self.x is not None:
            args = _arrays(self.x, "x"), _arrays(self.y, "y")
            try:
                _signature(function).bind(*args)
            except TypeError:  # a model of x alone
                args = args if self.y is not None else args[:1]

        def leaf(value: Any) -> Any:
            if cast and hasattr(value, "to_numpy") and len(value.shape) == 1:  # a frame's column
                value = column if (column := value.to_numpy()).dtype.kind in "biuf" else value
            is_cast = isinstance(value, cast)
            is_array = is_cast and isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            value = as_tensor(value[None], "An argument")[0] if is_array else value
            if not isinstance(value, Tensor):
                return value
            return value.to(device, dtype if is_cast and value.is_floating_point() else None)

        return tree_map(leaf, (args, kwargs))


class Closure:
    """A function with its arguments, which it may change or differentiate by: they are copies."""

    def __init__(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        self._function, self._arguments = function, (args, kwargs)
        self.__self__ = getattr(function, "__self__", function)  # where its modules are found

    @torch.enable_grad()
    def __call__(self, *rows: Any) -> Any:
        """Call the function. The rows that the runtime passes along are placeholders."""
        args, kwargs = tree_map(_copy, self._arguments)
        return self._function(*args, **kwargs)


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_() if value.requires_grad else value.clone()


def _arrays(data: Any, name: str) -> Any:
    if isinstance(data, Mapping):
        return {key: _arrays(part, f"{name}[{key!r}]") for key, part in data.items()}
    if data is None or isinstance(data, Tensor | int | float):
        return data
    return as_tensor(data, name).numpy()


def _keys(data: Any) -> list:
    return list(data) if isinstance(data, Mapping) else []


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(
        function.forward if isinstance(function, torch.nn.Module) else function
    )
