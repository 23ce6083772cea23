"""Read a table of any kind as columns of numbers, times or categories."""

import datetime
import unicodedata
from collections import Counter
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype
from sklearn.utils import check_array

from bayesnets.predictive.arrays import to_numpy

# By pandas' name for what a column holds. All else is "categories".
_KINDS = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "empty"], "numbers"),
    **dict.fromkeys(["timedelta64", "timedelta"], "durations"),
    **dict.fromkeys(["datetime64", "datetime", "date", "period"], "times"),
    "boolean": "booleans",
    "time": "times of day",
}
TIMES = {
    "times": "times without a time zone",
    "zoned times": "times with a time zone",
    "times of day": "times of day",
}
_SCALARS = (str, bytes, Real, Decimal, np.bool_, datetime.date, datetime.time, pd.Interval)


class Table(NamedTuple):
    """Columns, each named as it is in messages. An array's columns have no names of their own."""

    columns: dict[str, pd.Series]
    is_named: bool

    @classmethod
    def of(cls, x: Any) -> "Table":
        """Read a pandas or polars frame, an array, a tensor or a list of rows."""
        if isinstance(x, pd.DataFrame):
            named = [(str(name), column.reset_index(drop=True)) for name, column in x.items()]
        elif hasattr(x, "get_columns"):
            named = [(column.name, _from_polars(column)) for column in x.get_columns()]
        else:
            matrix = check_array(_as_array(x), dtype=None, ensure_all_finite=False)
            return cls({f"x{n}": pd.Series(c, copy=False) for n, c in enumerate(matrix.T)}, False)
        if 0 in x.shape:
            raise ValueError(f"X is empty: its shape is {x.shape}.")
        if repeated := [name for name, n in Counter(name for name, _ in named).items() if n > 1]:
            raise ValueError(f"X has several columns named {repeated}. Rename or drop them.")
        return cls(dict(named), True)

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values())))

    def take(self, rows: np.ndarray | slice) -> "Table":
        """Select rows by position."""
        return self._replace(columns={n: column.iloc[rows] for n, column in self.columns.items()})


def _as_array(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return to_numpy(x)
    if isinstance(x, list | tuple) and np.asarray(x).dtype.kind in "US":
        return np.array(x, dtype=object)  # or else the numbers beside the text would become text
    if np.ma.is_masked(x):
        return np.where(x.mask, np.nan, x.data if x.dtype.kind in "biuf" else x.data.astype(object))
    return x


def _from_polars(column: Any) -> pd.Series:
    """Convert through NumPy, which needs no pyarrow, and keep what NumPy would forget."""
    if column.dtype.is_nested():
        raise TypeError(f"Column {column.name!r} holds {column.dtype}. Unnest it, or drop it.")
    series = pd.Series(column.to_numpy())
    if getattr(column.dtype, "time_zone", None):
        return series.dt.tz_localize("UTC")
    is_declared = str(column.dtype).startswith(("Categorical", "Enum"))
    return series.astype("category") if is_declared else series


def kind_of(column: pd.Series) -> str:
    """Say what a column holds: one of ``_KINDS``, "zoned times" or "categories"."""
    present = column.dropna()
    kind = _KINDS.get(infer_dtype(present), "categories")
    is_zoned = kind == "times" and any(getattr(time, "tzinfo", None) for time in present.iloc[:1])
    return "zoned times" if is_zoned else kind


def undeclared(column: pd.Series) -> pd.Series:
    """Return a categorical column as its plain values."""
    return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column


def as_numbers(name: str, column: pd.Series) -> np.ndarray:
    """Return floats, with NaN for a missing value. Durations are in seconds."""
    column = undeclared(column)
    if (kind := kind_of(column)) == "durations":
        column = pd.to_timedelta(column).dt.total_seconds()
    elif kind not in ("numbers", "booleans") and column.notna().any():
        present = column.dropna()
        odd = present.iloc[pd.to_numeric(present.astype(str), errors="coerce").isna().argmax()]
        raise ValueError(
            f"Column {name!r} must hold numbers, but holds {odd!r}. "
            "Convert it, and mark missing values as NaN."
        )
    if column.isna().all():
        return np.full(len(column), np.nan)
    values = column.to_numpy(np.float64, na_value=np.nan)
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"Column {name!r} holds infinity, first in row {column.index[infinite.argmax()]}. "
            "Replace it with a number, or with NaN if the value is unknown."
        )
    return values


def as_seconds(name: str, column: pd.Series, kind: str) -> np.ndarray:
    """Return seconds since 1970, or since midnight, with NaN for a missing time."""
    column = undeclared(column)
    if column.isna().all():
        return np.full(len(column), np.nan)
    if kind_of(column) != kind:
        raise changed_kind(name, TIMES[kind], column)
    if column.dtype.kind == "M":
        return _since_1970(pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy())
    codes, values = pd.factorize(column)  # one by one, as pandas may stop at the year 2262
    return np.array([*map(_seconds, values), np.nan])[codes]


def _seconds(time: Any) -> float:
    if isinstance(time, datetime.time):
        return 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
    if isinstance(time, pd.Period):
        return float(time.asfreq("s", "start").ordinal)
    return float(_since_1970(pd.Timestamp(time).to_datetime64()))


def _since_1970(times: Any) -> np.ndarray:
    return (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def changed_kind(name: str, held: str, column: pd.Series) -> ValueError:
    """Return the error for a column that is not of the kind that it was fitted as."""
    return ValueError(
        f"Column {name!r} held {held} at fitting, but now holds "
        f"{column.dropna().iloc[:3].tolist()}. Convert it as you did then."
    )


def as_categories(name: str, column: pd.Series) -> np.ndarray:
    """Return each value's text, with None for a missing or blank one."""
    if column.dtype == object:
        for kind in set(map(type, column.dropna())):
            if not issubclass(kind, _SCALARS):
                raise TypeError(
                    f"Column {name!r} holds a {kind.__name__}, but each value in the X argument "
                    "must be a string, a number or a time."
                )
    codes, values = pd.factorize(column)
    return np.array([*map(_text, values), None], dtype=object)[codes]


def _text(value: Any) -> str | None:
    """One missing value turns a column of integers into floats, so 1.0 must be the category 1."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return unicodedata.normalize("NFKC", str(int(value) if is_whole else value)).strip() or None


def target_columns(y: Any) -> dict[str, pd.Series]:
    """Read one target or several, and refuse missing ones."""
    y = pd.Series(y) if isinstance(y, pd.Categorical) else y
    if hasattr(y, "to_frame"):
        table = Table.of(y.to_frame())
    elif (array := np.asarray(_as_array(y))).ndim == 1:
        table = Table.of(array[:, None])
    else:
        table = Table.of(y)
    columns = dict(table.columns)
    if len(columns) == 1 or not table.is_named:
        names = ["y"] if len(columns) == 1 else [f"y{n}" for n in range(len(columns))]
        columns = dict(zip(names, columns.values(), strict=True))
    for name, column in columns.items():
        if (missing := column.isna().to_numpy()).any():
            raise ValueError(
                f"The target {name!r} is missing (NaN) in {missing.sum()} row(s), first in row "
                f"{missing.argmax()}. Drop those rows."
            )
    return columns
