"""Roughly where the training rows lie: enough to invent rows like them, not to recover one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.inputs import Inputs

_MOST_COLUMNS = 1024  # a wider row, like an image, has one range for all its entries
_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**16, 4, 256
_LARGEST_ARGUMENT = 2**18
CENTRAL_ROWS = 3

# For "x" and "y", and for each of their parts, a ``_Range`` as a dict of JSON's types.
Extent = dict[str, dict[str, dict[str, Any]]]


class _Range(NamedTuple):
    """The shape of a row, and for each column its ends and whether it holds whole numbers only."""

    shape: tuple[int, ...]
    is_float: bool
    low: np.ndarray
    high: np.ndarray
    is_whole: np.ndarray

    @classmethod
    def of(cls, part: Tensor) -> "_Range":
        is_table = part.ndim == 2 and part.shape[1] <= _MOST_COLUMNS
        table = (part if is_table else part.reshape(-1, 1)).nan_to_num(0, 0, 0)
        low, high = (end.cpu().double().numpy() for end in (table.amin(0), table.amax(0)))
        is_whole = (table == table.long()).all(0).cpu().numpy()
        return cls(tuple(part.shape[1:]), part.is_floating_point(), low, high, is_whole)

    def joined(self, other: "_Range") -> "_Range":
        if len(self.low) != len(other.low):  # sequences of several lengths
            return self.pooled().joined(other.pooled())
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return self._replace(low=low, high=high, is_whole=self.is_whole & other.is_whole)

    def pooled(self) -> "_Range":
        low, high = self.low.min(keepdims=True), self.high.max(keepdims=True)
        return self._replace(low=low, high=high, is_whole=self.is_whole.min(keepdims=True))

    def rounded(self) -> dict[str, Any]:
        """Round outwards; but whole numbers inwards, since they may be indices."""
        span = np.where(self.high > self.low, self.high - self.low, np.abs(self.high) + 1e-30)
        step = 2 ** np.floor(np.log2(span / 4))
        low, high = np.floor(self.low / step) * step, np.ceil(self.high / step) * step
        step = 2 ** np.floor(np.log2(np.maximum((self.high - self.low) / 64, 1)))
        low = np.where(self.is_whole, np.ceil(self.low / step) * step, low)
        high = np.where(self.is_whole, np.floor(self.high / step) * step, high)
        columns = {"low": low.tolist(), "high": high.tolist(), "is_whole": self.is_whole.tolist()}
        return self._asdict() | columns


def extent_of(batches: Iterable[tuple[Inputs, Inputs | None]]) -> Extent:
    """Return the rounded ranges of some batches of inputs and targets."""
    ranges: dict[str, dict[str, _Range]] = {"x": {}, "y": {}}
    for batch in batches:
        for known, side in zip(ranges.values(), batch, strict=True):
            for key, part in (side if isinstance(side, dict) else {"": side}).items():
                if isinstance(part, Tensor) and part.numel():
                    found = _Range.of(part)
                    known[key] = known[key].joined(found) if key in known else found
    return {name: {k: r.rounded() for k, r in side.items()} for name, side in ranges.items()}


def is_near_unit_scale(extent: Extent) -> bool:
    """Tell whether no column of floats is large or far from zero, nor all of a part tiny."""
    for part in (part for side in extent.values() for part in side.values() if part["is_float"]):
        low, high = np.array(part["low"]), np.array(part["high"])
        size, span = np.maximum(-low, high), high - low
        if not 0.1 <= size.max() <= 6 or ((span > 0) & (span < size / 2)).any():
            return False
    return True


def rows_across(extent: Extent) -> tuple[Any, Any]:
    """Invent inputs and targets that cover each range evenly, after a few near its middle."""
    numbers = sum(int(np.prod(r["shape"])) for side in extent.values() for r in side.values())
    rows = int(np.clip(_NUMBERS // max(1, numbers), _FEWEST_ROWS, _MOST_ROWS))
    generator = np.random.RandomState(0)  # whose stream NumPy promises never to change

    def invented(shape: list[int], **columns: Any) -> Tensor:
        strata = generator.rand(rows, *shape).argsort(0, kind="stable")
        central = 0.4 + 0.2 * generator.rand(CENTRAL_ROWS, *shape)
        shares = np.concatenate([central, (strata + generator.rand(rows, *shape)) / rows])
        return _at(shares, **columns)

    x, y = ({key: invented(**r) for key, r in extent[side].items()} for side in "xy")
    return x.get("", x), y.get("", y or None)


def extent_of_call(args: tuple, kwargs: dict[str, Any]) -> Extent | None:
    """Return the rounded ranges of a call's arguments, if they are tensors and plain settings."""

    def sketch(value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor) and 0 < value.numel() <= _LARGEST_ARGUMENT:
            columns = _Range.of(torch.atleast_1d(value.detach()) + 0).rounded()
            return columns | {"shape": list(value.shape), "dtype": str(value.dtype)[6:]}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"parts": {key: sketch(part) for key, part in value.items()}}
        if isinstance(value, int | float | str | None):  # a lone float may be a datum
            return {"value": float(f"{value:.1g}") if isinstance(value, float) else value}
        raise LookupError

    try:
        return {"args": sketch({str(n): a for n, a in enumerate(args)}), "kwargs": sketch(kwargs)}
    except LookupError:
        return None


def call_across(extent: Extent) -> tuple[tuple, dict[str, Any]]:
    """Invent arguments of the shapes, and within the ranges, of ``extent_of_call``."""
    generator = np.random.RandomState(0)

    def invented(node: dict[str, Any]) -> Any:
        if "parts" in node:
            return {key: invented(part) for key, part in node["parts"].items()}
        if "value" in node:
            return node["value"]
        columns = {key: node[key] for key in ("is_float", "low", "high", "is_whole")}
        values = _at(generator.random_sample(node["shape"] or 1), **columns)
        return values.reshape(node["shape"]).to(getattr(torch, node["dtype"]))

    return tuple(invented(extent["args"]).values()), invented(extent["kwargs"])


def _at(shares: np.ndarray, is_float: bool, low: Any, high: Any, is_whole: Any) -> Tensor:
    values = low + shares * (np.subtract(high, low) + is_whole)
    values = np.where(is_whole, np.floor(values), values)
    return torch.from_numpy(values if is_float else values.astype(np.int64))
