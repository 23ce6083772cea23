"""Users' data and models, whatever their kind, as cross-conformal prediction needs them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from bayesnets.analysis.inputs import as_predictive
from bayesnets.predictive.predictive import Predictive


def count_rows(*data: Any) -> int:
    """The number of rows that arrays, frames and dicts of them all share."""
    parts = [part for one in data for part in (one.values() if isinstance(one, Mapping) else [one])]
    lengths = [part.shape[0] if hasattr(part, "shape") else len(part) for part in parts]
    if len(set(lengths)) != 1:
        raise ValueError(f"Inputs and targets must have the same number of rows, not {lengths}.")
    return lengths[0]


def predictors_of(models: Sequence[Any]) -> list[Callable[[Any], Predictive]]:
    """For each fold's model, a function from inputs to a `Predictive`."""
    if not (hasattr(models[0], "predict") or callable(models[0])):
        raise TypeError(
            f"train returned {type(models[0]).__name__}. It must return the fitted model: "
            "an object with a predict method, or a function of the inputs."
        )
    if len(set(map(id, models))) < len(models):
        raise ValueError(
            "Two folds have the same object as their model, so one fit replaced the other. "
            "Fit a new model each time, as in clone(estimator).fit(x, y)."
        )
    if not hasattr(models[0], "classes_"):
        return [partial(_predictive, model) for model in models]
    labels = np.unique(np.concatenate([model.classes_ for model in models]))
    return [partial(_class_predictive, model, labels) for model in models]


def _predictive(model: Any, x: Any) -> Predictive:
    output = getattr(model, "predict_dist", getattr(model, "predict", model))(x)
    if isinstance(output, np.ndarray | torch.Tensor):
        # With one spread for all rows, every score gives the intervals of the absolute error.
        output = Predictive.from_gaussian(output[None], 1.0)
    pred = as_predictive(output)
    if len(pred) != count_rows(x):
        raise ValueError(f"A model gave {len(pred)} predictions for {count_rows(x)} rows.")
    return pred


def _class_predictive(model: Any, labels: np.ndarray, x: Any) -> Predictive:
    """A scikit-learn classifier's probabilities, with 0 for a class that its folds lacked."""
    if not hasattr(model, "predict_proba"):
        raise TypeError(f"Sets need probabilities, but {type(model).__name__} gives none.")
    probs = np.zeros((count_rows(x), len(labels)))
    probs[:, np.searchsorted(labels, model.classes_)] = model.predict_proba(x)
    return Predictive.from_probs(probs, labels=labels)
