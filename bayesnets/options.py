"""Checks of options, so that one mistake gets one message wherever it is made."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

Choice = TypeVar("Choice")


def check_count(value: Any, name: str, least: int = 1) -> int:
    """Return a whole number as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def check_level(value: Any, name: str = "level") -> float:
    """Return a probability that is strictly between 0 and 1 as a float, or refuse it."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, such as 0.9, not {value!r}.")
    return float(value)


def check_positive(value: Any, name: str, or_zero: bool = False) -> float:
    """Return a positive, finite number as a float, or refuse it."""
    is_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
    if not is_number or not (0 < float(value) < math.inf or (or_zero and value == 0)):
        wanted = "at least 0" if or_zero else "positive"
        raise ValueError(f"{name} must be {wanted} and finite, not {value!r}.")
    return float(value)


def check_scales(**options: Any) -> None:
    """Refuse any option that is neither None nor a positive, finite number."""
    for name, value in options.items():
        if value is not None:
            check_positive(value, name)


def check_choice(value: Choice, name: str, choices: Collection[str | None]) -> Choice:
    """Return one of some names, and refuse anything else."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    return value
