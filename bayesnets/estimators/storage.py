"""An estimator in one file: the posterior's groups, and a header that describes the rest.

The header names the library's own likelihoods, priors and methods with their options. Loading
builds only those, so a file can never run code.
"""

import os
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xarray as xr

from bayesnets import infer, nn
from bayesnets.estimators.features import Features
from bayesnets.estimators.models import FlooredStudentT
from bayesnets.io import files
from bayesnets.posterior import groups as posterior_groups
from bayesnets.posterior.posterior import Posterior

if TYPE_CHECKING:
    from bayesnets.estimators.base import BayesianEstimator

Estimator = TypeVar("Estimator", bound="BayesianEstimator")

_PUBLIC = [getattr(module, name) for module in (nn, infer) for name in module.__all__]
_SETTINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_PUBLIC, FlooredStudentT)
    if isinstance(kind, type) and is_dataclass(kind)
}
_MODEL_PARTS = ("network", "likelihood", "prior")


class _OwnCodeError(Exception):
    """A value is the user's own code, which no file holds."""


def save(estimator: "BayesianEstimator", path: str | os.PathLike) -> None:
    """Do the work of ``BayesianEstimator.save``."""
    groups = posterior_groups.file_groups(estimator.posterior_)
    if estimator._calibration is not None:
        groups["calibration"] = xr.Dataset(
            {
                name: (("row", *(f"{name}_{axis}" for axis in range(1, value.ndim))), value)
                for name, value in estimator._calibration.items()
            }
        )
    parameters = estimator.get_params(deep=False) | {"device": None}
    header = {
        "parameters": {name: _described(value) for name, value in parameters.items()},
        "method": _described(estimator.method_),
        "likelihood": _described(estimator._likelihood),
        "architecture": estimator._architecture,
        "outputs": estimator._outputs,
        "features": estimator._features.to_json(),
        "targets": estimator._describe_targets(),
    }
    files.write(path, estimator._kind, groups, header)


def load(cls: type[Estimator], path: str | os.PathLike, own: dict[str, Any]) -> Estimator:
    """Do the work of ``BayesianEstimator.load``."""
    groups, header = files.read(path, cls._kind)
    parameters, needed = {}, []
    for name, description in header["parameters"].items():
        try:
            parameters[name] = _rebuilt(description)
        except _OwnCodeError:
            needed.append(name)
    if lacking := [name for name in needed if name in _MODEL_PARTS and name not in own]:
        arguments = ", ".join(f"{name}=..." for name in lacking)
        raise ValueError(
            f"{path} was fitted with your own {' and '.join(lacking)}, and a file holds no code. "
            f"Pass the same again: {cls.__name__}.load(path, {arguments})."
        )
    if unwanted := [name for name in own if name not in needed]:
        raise ValueError(f"The file needs no {unwanted}. Leave that out.")

    estimator = cls(**parameters | own)
    estimator._features = Features.from_json(header["features"])
    estimator._architecture, estimator._outputs = header["architecture"], header["outputs"]
    estimator._likelihood = own.get("likelihood") or _rebuilt(header["likelihood"])
    estimator._restore_targets(header["targets"])
    estimator._name_columns()
    estimator._calibration = None
    if "calibration" in groups:
        estimator._calibration = {str(n): v.to_numpy() for n, v in groups["calibration"].items()}
    estimator.posterior_ = posterior_groups.from_groups(
        Posterior, groups, estimator._model().double()
    )
    if "method" in needed:  # prediction does not need its own guide or networks
        estimator.method = own.get("method", estimator.posterior_.method)
        estimator.method_ = infer.method.as_method(estimator.method)
    else:
        estimator.method_ = _rebuilt(header["method"])
    return estimator


def _described(value: Any) -> Any:
    """Give a setting in JSON's types; each dict says what it stands for."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, dict):
        return {"type": "dict", "options": {key: _described(item) for key, item in value.items()}}
    if _SETTINGS.get(type(value).__name__) is type(value):
        options = {field.name: _described(getattr(value, field.name)) for field in fields(value)}
        return {"type": type(value).__name__, "options": options}
    return {"type": "own"}


def _rebuilt(description: Any) -> Any:
    if isinstance(description, list):
        return tuple(map(_rebuilt, description))
    if not isinstance(description, dict):
        return description
    if description["type"] == "own":
        raise _OwnCodeError
    options = {name: _rebuilt(item) for name, item in description["options"].items()}
    return options if description["type"] == "dict" else _SETTINGS[description["type"]](**options)
