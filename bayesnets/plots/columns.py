"""Read one column of an array, a frame or a dict, and set it to one value in every row."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesnets.predictive.arrays import to_numpy


class Column(NamedTuple):
    """A column's name and values. ``set_to(value)`` gives a copy of the whole input."""

    name: str
    values: pd.Series
    set_to: Callable[[Any], Any]


def as_rows(x: Any) -> Any:
    """Leave frames as they are, and make all else arrays."""
    if isinstance(x, Mapping):
        return {key: as_rows(part) for key, part in x.items()}
    if not hasattr(x, "columns") and not isinstance(x, pd.Series):
        array = to_numpy(x)  # as text, the numbers beside text would be lost
        x = np.array(x, dtype=object) if array.dtype.kind in "US" else array
    if not x.shape or not len(x):
        raise ValueError("x must be an array, a frame or a dict of them, with at least one row.")
    return x


def column_of(x: Any, column: Any) -> Column:
    """Find a column of what ``as_rows`` gave, by its name or else by its number."""
    if isinstance(x, Mapping):
        return _of_dict(x, column)
    if isinstance(x, pd.Series):
        found = _of_pandas(x.to_frame("x" if x.name is None else x.name), column)
        return found._replace(set_to=lambda value: found.set_to(value).iloc[:, 0])
    if isinstance(x, pd.DataFrame):
        return _of_pandas(x, column)
    return _of_polars(x, column) if hasattr(x, "columns") else _of_array(x, column)


def _position(names: list[Any], column: Any) -> int:
    if column in names:
        return names.index(column)
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    shown = str(names) if len(names) <= 20 else f"{names[0]!r} to {names[-1]!r}"
    raise ValueError(f"x has no column {column!r}. Give a name or a number, among {shown}.")


def _of_dict(x: Mapping[str, Any], column: Any) -> Column:
    key, inner = column if isinstance(column, tuple) else (column, None)
    key = list(x)[_position(list(x), key)]
    if inner is None and x[key].shape[1:] not in ((), (1,)):
        raise ValueError(f"x[{key!r}] has several columns. Choose one, as in column=({key!r}, 0).")
    found = column_of(x[key], 0 if inner is None else inner)
    name = found.name if hasattr(x[key], "columns") else f"{key}[{inner}]"
    return Column(str(key) if inner is None else name, found.values, _within(x, key, found))


def _within(x: Mapping[str, Any], key: str, found: Column) -> Callable[[Any], Any]:
    return lambda value: {**x, key: found.set_to(value)}


def _of_pandas(x: pd.DataFrame, column: Any) -> Column:
    position = _position(list(x.columns), column)

    def set_to(value: Any) -> pd.DataFrame:
        changed: Any = x.copy()
        changed.isetitem(position, [value] * len(x))
        return changed

    return Column(str(x.columns[position]), x.iloc[:, position], set_to)


def _of_polars(x: Any, column: Any) -> Column:
    old = x.to_series(_position(x.columns, column))
    dtype = None if old.dtype.is_numeric() else old.dtype  # whole numbers may be set to a fraction

    def set_to(value: Any) -> Any:
        return x.with_columns(type(old)(old.name, [value] * len(x), dtype=dtype))

    present = old.drop_nulls()  # NumPy would lose a time zone, but pandas knows dates only its way
    values = present.to_numpy() if str(old.dtype) == "Date" else present.to_list()
    return Column(old.name, pd.Series(values), set_to)


def _of_array(x: np.ndarray, column: Any) -> Column:
    if x.ndim > 2:
        raise ValueError(f"x must be a table of rows and columns, but has shape {x.shape}.")
    table = x.reshape(len(x), -1)
    position = _position(list(range(table.shape[1])), column)

    def set_to(value: Any) -> np.ndarray:
        changed = table.astype(
            float if isinstance(value, float) and x.dtype.kind in "biu" else x.dtype
        )
        changed[:, position] = value
        return changed.reshape(x.shape)

    return Column(f"x[{position}]", pd.Series(table[:, position]), set_to)
