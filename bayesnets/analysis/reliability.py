"""Measure whether class probabilities come true as often as they say."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr
from scipy import sparse

from bayesnets.analysis.inputs import for_classes
from bayesnets.options import check_choice, check_count, check_level
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.targets import targets_of
from bayesnets.predictive.terms import counted

Kind = Literal["top", "classwise", "positive"]
Binning = Literal["width", "mass"]


def ece(
    pred: Any, y: Any, bins: int = 15, *, kind: Kind = "top", binning: Binning = "width"
) -> float:
    """Give the expected calibration error: the mean gap between confidence and frequency.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        For classification. Several outputs are pooled.
    y
        The true labels.
    bins
        How many. Each includes its upper edge, and the first includes zero.
    kind
        Whose probability is judged: the most probable class's ("top"), each class's in turn and
        then averaged ("classwise"), or the second of two classes' ("positive").
    binning
        Bins of equal "width" or of equal "mass". Equal probabilities always share a bin.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> round(ece(Predictive.from_probs([0.92, 1.0]), [1, 0], bins=10), 2)
    0.46
    """
    gaps = [
        np.abs(event.total(event.happened - event.confidence)).sum() / event.weight.sum()
        for event in _binned(for_classes(pred, "ece"), y, bins, kind, binning)
    ]
    return float(np.mean(gaps))


def mce(
    pred: Any, y: Any, bins: int = 15, *, kind: Kind = "top", binning: Binning = "width"
) -> float:
    """Give the maximum calibration error: the gap in the worst bin. Arguments are as in `ece`.

    A bin of few rows can decide it, so consider `binning="mass"`.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> round(mce(Predictive.from_probs([0.6, 0.9]), [1, 1]), 2)
    0.4
    """
    table = reliability_table(for_classes(pred, "mce"), y, bins, kind=kind, binning=binning)
    return float(np.nanmax(np.abs(table["frequency"] - table["confidence"])))


def ece_interval(
    pred: Any,
    y: Any,
    bins: int = 15,
    *,
    kind: Kind = "top",
    binning: Binning = "width",
    level: float = 0.9,
    resamples: int = 500,
    seed: int | None = 0,
) -> tuple[float, float]:
    """Give a bootstrap confidence interval for the ECE that endless data would show in these bins.

    Noise in the bins only ever adds to an ECE, so percentiles of resampled ECEs would exclude zero
    even for a perfect model. Instead the bins' signed gaps are resampled. The lower end takes off
    the summed size of their noise; the upper end adds the noise along their signs.

    Parameters
    ----------
    pred, y, bins, kind, binning
        As in `ece`.
    level
        The interval's confidence level; it errs on the wide side.
    resamples, seed
        How often to resample the rows, and from what seed.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> lower, upper = ece_interval(Predictive.from_probs([0.75] * 400), [1, 1, 1, 0] * 100)
    >>> lower, upper < 0.05
    (0.0, True)
    """
    pred = for_classes(pred, "ece_interval")
    tail, resamples = (1 + check_level(level)) / 2, check_count(resamples, "resamples")
    blocks = []
    for event in _binned(pred, y, bins, kind, binning):
        share, row = event.weight / event.weight.sum(), np.unique(event.row, return_inverse=True)[1]
        parts, rows = share * (event.happened - event.confidence), row.max() + 1
        blocks.append(sparse.coo_array((parts, (event.bin, row)), (bins, rows)))
    shares = sparse.vstack(blocks).tocsc() / len(blocks)  # of each row in each gap
    gaps, masses, rng = shares.sum(1), np.bincount(row, share), np.random.default_rng(seed)
    sizes, along = np.empty(resamples), np.empty(resamples)
    for index in range(resamples):
        copies = np.bincount(rng.integers(rows, size=rows), minlength=rows)
        noise = shares @ copies / (masses @ copies) - gaps
        sizes[index], along[index] = np.abs(noise).sum(), -np.where(gaps < 0, -noise, noise).sum()
    estimate = np.abs(gaps).sum()
    lower, upper = estimate - np.quantile(sizes, tail), estimate + np.quantile(along, tail)
    return float(max(lower, 0)), float(np.clip(upper, estimate, 1))


def reliability_table(
    pred: Any, y: Any, bins: int = 15, *, kind: Kind = "top", binning: Binning = "width"
) -> xr.Dataset:
    """Give the bins behind `ece`, which takes the same arguments.

    Returns
    -------
    xarray.Dataset
        Per `bin` (and `class`, if class-wise): its edges `lower` and `upper`, its `count`, the mean
        `confidence` and the observed `frequency`. The last two are NaN in an empty bin. If the
        model weighs targets unequally, `effective_count` says how many equal ones a bin is worth.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.1, 0.7, 0.9])
    >>> reliability_table(pred, [0, 0, 1], bins=2, kind="positive")["frequency"].values
    array([0. , 0.5])
    """
    pred = for_classes(pred, "reliability_table")
    tables = [event.table() for event in _binned(pred, y, bins, kind, binning)]
    if kind != "classwise":
        return tables[0]
    labels = np.arange(pred.classes) if pred.labels is None else pred.labels
    return xr.concat(tables, "class").assign_coords({"class": labels})


@dataclass
class _Event:
    """Something that each target that counts gave a probability, sorted into bins."""

    confidence: np.ndarray
    happened: np.ndarray
    weight: np.ndarray
    row: np.ndarray
    edges: np.ndarray
    bin: np.ndarray

    def total(self, values: np.ndarray | float) -> np.ndarray:
        return np.bincount(self.bin, self.weight * values, len(self.edges) - 1)

    def table(self) -> xr.Dataset:
        count = np.bincount(self.bin, minlength=len(self.edges) - 1)
        divisor = np.where(count, self.total(1.0), np.nan)
        columns = {
            "lower": self.edges[:-1],
            "upper": self.edges[1:],
            "count": count,
            "confidence": self.total(self.confidence) / divisor,
            "frequency": self.total(self.happened) / divisor,
        }
        if np.ptp(self.weight):
            columns["effective_count"] = np.nan_to_num(divisor**2 / self.total(self.weight))
        return xr.Dataset({name: ("bin", values) for name, values in columns.items()})


def _binned(pred: Predictive, y: Any, bins: int, kind: Kind, binning: Binning) -> Iterator[_Event]:
    levels = np.arange(check_count(bins, "bins") + 1) / bins
    check_choice(binning, "binning", get_args(Binning))
    check_choice(kind, "kind", get_args(Kind))
    if kind == "positive" and pred.classes != 2:
        raise ValueError(f"kind='positive' needs two classes, not {pred.classes}. Try 'classwise'.")
    targets = targets_of(pred, y)
    counts = counted(targets.weight)
    weight, row = targets.weight[counts], counts.nonzero()[0]
    for confidence, happened in _events(pred.probs[counts], targets.values[counts], kind):
        # A probability of 0.7 that came back from its logit as 0.7000000000000001 keeps its bin.
        rounded = confidence.round(14)
        edges = levels.round(14) if binning == "width" else np.quantile(rounded, levels)
        yield _Event(
            confidence, happened, weight, row, edges, np.searchsorted(edges[1:-1], rounded)
        )


def _events(
    probs: np.ndarray, y: np.ndarray, kind: Kind
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if kind == "top":
        yield probs.max(1), probs.argmax(1) == y
    else:
        for code in [1] if kind == "positive" else range(probs.shape[1]):
            yield probs[:, code], y == code
