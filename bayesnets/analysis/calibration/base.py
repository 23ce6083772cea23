"""What all calibrators share: checks, saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from bayesnets.analysis.inputs import for_classes, for_numbers, held_out
from bayesnets.io import files
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.targets import targets_of

State = dict[str, np.ndarray]


class Calibrator(ABC):
    """A map between predictives. A subclass learns named arrays, and applies them."""

    _kind: ClassVar[str]  # names the calibrator in its files, so it never changes
    _for_classes: ClassVar[bool]

    def __init__(self) -> None:
        self._learned: State | None = None
        self._layout: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, {'not ' * (self._learned is None)}fitted>"

    def fit(self, pred: Any, y: Any) -> Self:
        """Learn from predictions for held-out rows and their targets, and return self."""
        pred = self._accept(held_out(pred))
        self._learned, self._layout = self._fit(pred, targets_of(pred, y)), _layout_of(pred)
        return self

    def transform(self, pred: Any) -> Predictive:
        """Give the calibrated form of other predictions by the same model."""
        state, pred = self._state, self._accept(pred)
        for what, value in _layout_of(pred).items():
            if value != self._layout[what]:
                raise ValueError(
                    f"This {type(self).__name__} was fitted with {what} {self._layout[what]}, but "
                    f"the predictive has {value}."
                )
        return self._transform(pred, state)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted calibrator to one netCDF file, atomically."""
        variables = {
            name: ([f"{name}_dim_{axis}" for axis in range(value.ndim)], value)
            for name, value in self._state.items()
        }
        files.write(path, self._kind, {"state": xr.Dataset(variables)}, {"layout": self._layout})

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read what `save` wrote. Nothing is unpickled."""
        groups, header = files.read(path, cls._kind)
        calibrator = cls()
        calibrator._learned = {str(name): v.to_numpy() for name, v in groups["state"].items()}
        calibrator._layout = header["layout"]
        return calibrator

    @property
    def _state(self) -> State:
        if self._learned is None:
            raise ValueError(f"This {type(self).__name__} is not fitted. Call fit(pred, y) first.")
        return self._learned

    def _accept(self, pred: Any) -> Predictive:
        return (for_classes if self._for_classes else for_numbers)(pred, type(self).__name__)

    @abstractmethod
    def _fit(self, pred: Predictive, y: np.ndarray) -> State:
        """Learn from checked predictions and targets."""

    @abstractmethod
    def _transform(self, pred: Predictive, state: State) -> Predictive:
        """Apply what `_fit` learned."""


def best_factor(loss: Callable[[float], float]) -> float:
    """Minimise over factors from 10⁻⁴ to 10⁴.

    A mixture's likelihood can have several dips, so a coarse grid comes first. Of equally good
    factors, the one nearest to 1 wins.
    """
    from scipy.optimize import minimize_scalar

    start = min(sorted(np.arange(-4, 4.5, 0.5), key=abs), key=lambda power: loss(10**power))
    found = minimize_scalar(
        lambda power: loss(10**power), bounds=(start - 0.5, start + 0.5), options={"xatol": 1e-7}
    )
    return float(10 ** (found.x if found.fun < loss(10**start) else start))


def _layout_of(pred: Predictive) -> dict[str, Any]:
    layout: dict[str, Any] = {"outputs of shape": list(pred.shape[1:])}
    if pred.is_classification:
        labels = range(pred.classes) if pred.labels is None else pred.labels.tolist()
        layout["classes"] = [v if isinstance(v, int | float) else str(v) for v in labels]
    return layout
