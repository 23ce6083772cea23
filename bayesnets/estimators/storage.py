"""An estimator in one file: the posterior's groups, and a header that describes the rest.

The header names the library's own likelihoods, priors and methods with their options. Loading
builds only those, so a file can never run code.
"""

import os
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesnets import infer, nn
from bayesnets.estimators.features import Features
from bayesnets.estimators.models import BentNegativeBinomial, FlooredStudentT, TiedValues
from bayesnets.infer.methods.folded import FoldedEnsemble
from bayesnets.io import files
from bayesnets.posterior import groups as posterior_groups
from bayesnets.posterior.posterior import Posterior

_PUBLIC = [getattr(module, name) for module in (nn, infer) for name in module.__all__]
_SETTINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_PUBLIC, BentNegativeBinomial, FlooredStudentT, TiedValues, FoldedEnsemble)
    if isinstance(kind, type) and is_dataclass(kind)
}
_MODEL_PARTS = ("network", "likelihood", "prior")


class _OwnCodeError(Exception):
    """A value is the user's own code, which no file holds."""


class Description(NamedTuple):
    """All that an estimator is, beside its posterior."""

    parameters: dict[str, Any]
    method: infer.Method | None  # None in a file whose method was the user's own code
    likelihood: Callable
    architecture: dict[str, Any] | None
    outputs: int
    features: Features
    targets: dict[str, Any]
    calibration: dict[str, np.ndarray] | None


def write(path: str | os.PathLike, kind: str, saved: Description, posterior: Posterior) -> None:
    """Write an estimator, without the options that only make sense on this machine."""
    groups = posterior_groups.file_groups(posterior.binding)
    if saved.calibration is not None:
        groups["calibration"] = xr.Dataset(
            {
                name: (("row", *(f"{name}_{axis}" for axis in range(1, value.ndim))), value)
                for name, value in saved.calibration.items()
            }
        )
    parameters = saved.parameters | {"device": None, "checkpoint": None}
    header = {
        "parameters": {name: _described(value) for name, value in parameters.items()},
        "method": _described(saved.method),
        "likelihood": _described(saved.likelihood),
        "architecture": saved.architecture,
        "outputs": saved.outputs,
        "features": saved.features.to_json(),
        "targets": saved.targets,
    }
    files.write(path, kind, groups, header)


def read(
    path: str | os.PathLike, kind: str, owner: str, own: dict[str, Any]
) -> tuple[Description, Callable[[Callable], Posterior]]:
    """Return the description, and a function that gives the posterior of the model it describes."""
    groups, header = files.read(path, kind)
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
            f"Pass the same again: {owner}.load(path, {arguments})."
        )
    if unwanted := [name for name in own if name not in needed]:
        raise ValueError(f"The file needs no {unwanted}. Leave that out.")

    calibration = None
    if "calibration" in groups:
        calibration = {str(name): array.to_numpy() for name, array in groups["calibration"].items()}
    saved = Description(
        parameters | own,
        None if "method" in needed else _rebuilt(header["method"]),
        own.get("likelihood") or _rebuilt(header["likelihood"]),
        header["architecture"],
        header["outputs"],
        Features.from_json(header["features"]),
        header["targets"],
        calibration,
    )
    return saved, lambda model: Posterior(model, posterior_groups.from_groups(groups, model))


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
