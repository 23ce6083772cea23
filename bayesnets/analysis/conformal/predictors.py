"""Get a `Predictive` from each fold's model, whatever its kind and whatever wraps it.

Wrappers are known by their fitted attributes, which subclasses and frozen estimators share.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesnets.analysis.conformal.folds import count_rows
from bayesnets.analysis.inputs import as_predictive
from bayesnets.io.arviz_bridge import is_arviz
from bayesnets.predictive.arrays import to_numpy
from bayesnets.predictive.predictive import Predictive


def check_models(models: Sequence[Any]) -> None:
    """Refuse what ``train`` returned, unless it is a new model each time."""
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


def predictors_of(models: Sequence[Any], seek_spread: bool) -> list[Callable[[Any], Predictive]]:
    """For each fold's model, a function from inputs to a `Predictive`."""
    check_models(models)
    if not hasattr(models[0], "classes_"):
        return [partial(_predictive, model, seek_spread) for model in models]
    labels = np.unique(np.concatenate([model.classes_ for model in models]))
    return [partial(_class_predictive, model, labels) for model in models]


def gives_points(model: Any, x: Any) -> bool:
    """Whether a model predicts numbers, and has no spread to go with them."""
    return not hasattr(model, "classes_") and _with_spread(model, x) is None


def _predictive(model: Any, seek_spread: bool, x: Any) -> Predictive:
    output = _with_spread(model, x) if seek_spread else _output(model, x)
    if _is_points(output):
        # With one spread for all rows, every score gives the intervals of the absolute error.
        output = Predictive.from_gaussian(to_numpy(output)[None], 1.0)
    pred = as_predictive(output)
    if len(pred) != count_rows(x):
        raise ValueError(f"A model gave {len(pred)} predictions for {count_rows(x)} rows.")
    return pred


def _output(model: Any, x: Any) -> Any:
    return getattr(model, "predict_dist", getattr(model, "predict", model))(x)


def _is_points(output: Any) -> bool:
    return hasattr(output, "__array__") and not (isinstance(output, Predictive) or is_arviz(output))


def _with_spread(model: Any, x: Any) -> Predictive | None:
    """The predictive of the model inside any wrappers, or None if it has only points."""
    if hasattr(model, "predict_dist"):
        return as_predictive(model.predict_dist(x))
    if hasattr(model, "best_estimator_"):  # a search
        return _with_spread(model.best_estimator_, x)
    if hasattr(model, "named_steps"):  # a pipeline
        for _, step in model.steps[:-1]:
            x = x if step in (None, "passthrough") else step.transform(x)
        return _with_spread(model.steps[-1][1], x)
    if hasattr(model, "estimator_") and hasattr(model, "get_support"):  # feature elimination
        return _with_spread(model.estimator_, model.transform(x))
    if hasattr(model, "inlier_mask_"):  # RANSAC
        return _with_spread(model.estimator_, x)
    if hasattr(model, "regressor_") and hasattr(model, "transformer_"):
        return _untransformed(model, x)
    if any(kind.__name__ == "MultiOutputRegressor" for kind in type(model).__mro__):
        parts = [pred for one in model.estimators_ if (pred := _with_spread(one, x)) is not None]
        if len(parts) < len(model.estimators_):
            return None
        return _gaussian(*np.stack([(part.mean, part.std) for part in parts], -1))
    if (moments := _mean_and_std(model, x)) is not None:
        return _gaussian(*moments)
    return None if _is_points(output := _output(model, x)) else as_predictive(output)


def _untransformed(model: Any, x: Any) -> Predictive | None:
    """Carry one deviation either side of the mean back through a transform of the targets."""
    if (inner := _with_spread(model.regressor_, x)) is None:
        return None
    mean = to_numpy(model.predict(x))
    with np.errstate(invalid="ignore"):  # one side may leave the transform's range
        ends = [
            model.transformer_.inverse_transform(end.reshape(len(end), -1))
            for end in (inner.mean - inner.std, inner.mean + inner.std)
        ]
    below, above = (np.abs(to_numpy(end).reshape(mean.shape) - mean) for end in ends)
    return _gaussian(
        mean, np.where(np.isnan(below + above), np.fmax(below, above), (below + above) / 2)
    )


def _mean_and_std(model: Any, x: Any) -> tuple[Any, Any] | None:
    """Ask by scikit-learn's convention, ``predict(x, return_std=True)``."""
    if not inspect.isroutine(getattr(model, "predict", None)):
        return None
    parameters = inspect.signature(model.predict).parameters
    if "return_std" in parameters:
        return model.predict(x, return_std=True)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    try:
        output = model.predict(x, return_std=True)
    except (TypeError, ValueError):  # handed on to a model that has no such option
        return None
    return output if isinstance(output, tuple) else None


def _gaussian(mean: Any, std: Any) -> Predictive:
    mean, std = to_numpy(mean), to_numpy(std)
    # A Gaussian process rounds its variance to zero at its training rows, and scores divide by it.
    least = np.spacing(np.abs(mean, dtype=float)) + 1e-100
    return Predictive.from_gaussian(mean[None], np.maximum(std.reshape(mean.shape), least)[None])


def _class_predictive(model: Any, labels: np.ndarray, x: Any) -> Predictive:
    """A scikit-learn classifier's probabilities, with 0 for a class that its folds lacked."""
    if not hasattr(model, "predict_proba"):
        raise TypeError(f"Sets need probabilities, but {type(model).__name__} gives none.")
    probs = np.zeros((count_rows(x), len(labels)))
    probs[:, np.searchsorted(labels, model.classes_)] = model.predict_proba(x)
    return Predictive.from_probs(probs, labels=labels)
