"""Class labels, and their codes 0, 1, 2, ..."""

from typing import Any

import numpy as np
import pandas as pd

from bayesnets.predictive.arrays import to_numpy


def checked_labels(labels: Any, classes: int) -> np.ndarray:
    """Give one distinct label per class as an array."""
    array = to_numpy(labels).copy()
    if array.shape != (classes,) or len(set(array.tolist())) != classes or pd.isna(array).any():
        raise ValueError(f"labels must be {classes} distinct values; got {array.tolist()}.")
    return array


def encode(y: np.ndarray, labels: np.ndarray, counts: np.ndarray | bool = True) -> np.ndarray:
    """Give each label's position in `labels`, and 0 for whatever stands where nothing `counts`."""
    places = np.flatnonzero(np.broadcast_to(counts, y.shape))
    codes, seen = pd.factorize(y.ravel()[places])
    if (codes < 0).any():
        raise ValueError(
            f"y contains NaN or missing labels (first at index {places[codes.argmin()]})."
        )
    position = {label: code for code, label in enumerate(labels.tolist())}
    unknown = [label for label in seen.tolist() if label not in position]
    if unknown:
        raise ValueError(
            f"y contains the unknown label{'s' * (len(unknown) > 1)} {_listed(unknown)}; "
            f"the predictive's classes are {_listed(labels.tolist())}."
        )
    encoded = np.zeros(y.shape, int)
    encoded.flat[places] = np.array([position[label] for label in seen.tolist()], int)[codes]
    return encoded


def labels_to_json(labels: np.ndarray | None) -> dict[str, Any] | None:
    """Describe labels in JSON's types."""
    if labels is None:
        return None
    values = labels.astype(str) if labels.dtype.kind in "mMS" else labels
    plain = [v.item() if isinstance(v, np.generic) else v for v in values.tolist()]
    if not all(isinstance(value, str | int | float) for value in plain):
        raise ValueError(f"Only text, numbers and booleans can be stored as labels: {plain[:5]}.")
    return {"values": plain, "dtype": labels.dtype.str}


def labels_from_json(description: dict[str, Any] | None) -> np.ndarray | None:
    """Invert `labels_to_json`."""
    return None if description is None else np.array(description["values"], description["dtype"])


def _listed(values: list) -> str:
    return ", ".join(map(repr, values[:10])) + ", ..." * (len(values) > 10)
