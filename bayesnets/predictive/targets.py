"""Targets, checked against a predictive, and how much each of them counts.

Whatever scores targets begins with `targets_of`, and so sees the terms that the fit saw.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import special

from bayesnets.model.observation import Observation
from bayesnets.predictive.arrays import take_rows, to_finite, to_numpy
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.data import PredictiveData
from bayesnets.predictive.families import CountFamily, Family, Parameters
from bayesnets.predictive.families.base import as_tensors
from bayesnets.predictive.labels import encode
from bayesnets.predictive.terms import Terms, checked_terms, row_weight, weight_of


@dataclass(frozen=True)
class Targets:
    """Checked targets, with the terms that hold for them.

    Attributes
    ----------
    values
        Float64 numbers or integer class codes, `(obs, ...)`. Those that do not count are 0.
    terms
        The model's masks, scales and factors.
    """

    values: np.ndarray
    terms: Terms

    def __getitem__(self, rows: np.ndarray | slice) -> "Targets":
        values = self.values[rows]
        return Targets(values, {k: take_rows(v, rows, len(values)) for k, v in self.terms.items()})

    @property
    def weight(self) -> np.ndarray:
        """What each of the `values` weighs in an average."""
        return weight_of(self.terms, self.values.shape)

    @property
    def masked(self) -> np.ndarray:
        """The values as floats, with NaN for those that do not count."""
        return np.where(self.weight != 0, self.values, np.nan)

    @property
    def has_likelihood(self) -> np.ndarray:
        """Which rows have any term, `(obs,)`. A censored row has only its factor."""
        rows = row_weight(self.weight) != 0
        return rows | self.terms["factors"].any(0) if "factors" in self.terms else rows

    def by_row(self, family: Family, p: Parameters) -> np.ndarray:
        """Give the log-likelihoods under the parameters of the same rows, `(draw, obs)`."""
        tensors = as_tensors({"value": self.values, **self.terms})
        return Observation(_Elements(family, p), **tensors).by_row(axis=1).numpy()

    def log_prob(self, family: Family, p: Parameters) -> np.ndarray:
        """Give those of the mixture over draws, `(obs,)`."""
        by_draw = self.by_row(family, p)
        return special.logsumexp(by_draw, 0) - math.log(len(by_draw))


class _Elements(NamedTuple):
    """A family with its parameters, as an `Observation` wants it."""

    family: Family
    p: Parameters

    def log_prob(self, y: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.family.log_prob(self.p, y.numpy()))


def targets_of(pred: PredictiveData, y: Any) -> Targets:
    """Find which targets count, and check those. The others may be anything."""
    y, terms = shaped(y, pred.shape), pred.terms
    if pred.rescoring:
        inputs, function = pred.rescoring
        found = function(inputs, as_numbers(y, pred.labels))
        terms = checked_terms(found, pred.family.elements(pred.arrays))
    counts = weight_of(terms, pred.shape) != 0
    if pred.is_classification:
        labels = np.arange(pred.classes) if pred.labels is None else pred.labels
        return Targets(encode(y, labels, counts), terms)
    y = to_finite(np.where(counts, y, np.zeros((), y.dtype)), "y").astype(np.float64)
    if isinstance(pred.family, CountFamily) and (wrong := (y < 0) | (y % 1 != 0)).any():
        raise ValueError(f"y must hold counts 0, 1, 2, ..., but contains {y[wrong][0]}.")
    return Targets(y, terms)


def log_likelihood(pred: PredictiveData, targets: Targets) -> np.ndarray:
    """Give each draw's log-likelihood of each row, `(draw, obs)`."""
    return map_rows(pred, lambda p, some: some.by_row(pred.family, p), targets, axis=1)


def mixture_log_prob(pred: PredictiveData, targets: Targets) -> np.ndarray:
    """Give the logarithm of each row's likelihood, averaged over draws: `(obs,)`."""
    return map_rows(pred, lambda p, some: some.log_prob(pred.family, p), targets)


def as_numbers(y: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Give unchecked targets as a model sees them, with labels as their codes.

    Other numbers stay as they are. Anything else is -1 among labels, and NaN otherwise.
    """
    numbers = y
    if y.dtype.kind not in "biuf":
        numbers = pd.to_numeric(y.ravel().astype(object), errors="coerce").reshape(y.shape)
    if labels is None:
        return numbers
    known = pd.Series(y.ravel()).isin(labels).to_numpy().reshape(y.shape)
    others = numbers if y.dtype.kind in "if" else -1
    return np.where(known, encode(y, labels, known), others)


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
