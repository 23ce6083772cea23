"""Check targets against a predictive, and turn class labels into codes."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesnets.predictive.arrays import to_finite, to_numpy
from bayesnets.predictive.families import CountFamily

if TYPE_CHECKING:
    from bayesnets.predictive.predictive import Predictive


def targets_of(pred: "Predictive", y: Any) -> np.ndarray:
    """Check targets, and give them as float64 numbers or as integer class codes."""
    y = shaped(y, pred.shape)
    if pred.is_classification:
        return encode(y, np.arange(pred.classes) if pred.labels is None else pred.labels)
    y = to_finite(y, "y").astype(np.float64)
    if isinstance(pred.family, CountFamily) and (wrong := (y < 0) | (y % 1 != 0)).any():
        raise ValueError(f"y must hold counts 0, 1, 2, ..., but contains {y[wrong][0]}.")
    return y


def shaped(y: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Give `y` the predictive's shape. Only a single output's axis may be added or dropped."""
    if y is None:
        raise ValueError("The targets y are needed, but are None.")
    array = to_numpy(y)
    if not array.size:
        raise ValueError("y is empty; at least one row is needed.")
    if array.shape == (*shape, 1) or (*array.shape, 1) == shape:
        return array.reshape(shape)
    if shape[0] == 1 and array.shape == shape[1:]:
        return array[None]
    if array.shape != shape:
        raise ValueError(
            f"y has shape {array.shape}, but the predictive's targets have shape {shape}. "
            "Pass one target per row; for classes, the label and not a one-hot row."
        )
    return array


def checked_labels(labels: Any, classes: int) -> np.ndarray:
    """Give one distinct label per class as an array."""
    array = to_numpy(labels).copy()
    if array.shape != (classes,) or len(set(array.tolist())) != classes or pd.isna(array).any():
        raise ValueError(f"labels must be {classes} distinct values; got {array.tolist()}.")
    return array


def encode(y: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give each label's position in `labels`."""
    codes, seen = pd.factorize(y.ravel())
    if (codes < 0).any():
        raise ValueError(f"y contains NaN or missing labels (first at index {codes.argmin()}).")
    position = {label: code for code, label in enumerate(labels.tolist())}
    unknown = [label for label in seen.tolist() if label not in position]
    if unknown:
        raise ValueError(
            f"y contains the unknown label{'s' * (len(unknown) > 1)} {_listed(unknown)}; "
            f"the predictive's classes are {_listed(labels.tolist())}."
        )
    return np.array([position[label] for label in seen.tolist()])[codes].reshape(y.shape)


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
