"""Whether regions covered as they should, overall and where it matters."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bayesnets.analysis.conformal.ranks import exact_level, rank
from bayesnets.analysis.conformal.regions import Region, as_region, covers, sizes, targets_for
from bayesnets.analysis.conformal.rows import group_codes, members
from bayesnets.options import check_count, check_level


def coverage_report(
    region: Any,
    y: Any,
    level: float,
    *,
    calibration_rows: int | None = None,
    groups: Any = None,
    labels: Sequence[Any] | None = None,
    joint: bool = False,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Coverage overall, by group, by true class, and by set size or quartile of width.

    Parameters
    ----------
    region : (lower, upper) or boolean array of shape (obs, class)
        What a conformal predictor, or `Predictive.interval`, gave for the test rows.
    y : array of shape (obs,) or (obs, output)
        Their targets.
    level : float
        The coverage that was aimed at.
    calibration_rows : int, optional
        How many rows calibrated a split predictor. Their luck widens the band, which without them
        allows for the luck of the test rows alone.
    groups : array of shape (obs,), optional
        Further slices to report.
    labels : sequence, optional
        The class of each column of the sets, such as ``pred.labels``. By default 0, 1, 2...
    joint : bool
        Count a row as covered when all of its outputs are. Several outputs need this.
    confidence : float
        The probability that the band holds.

    Returns
    -------
    DataFrame
        Indexed by ``(by, value)``, beginning with ``("overall", "all")``. The columns are ``rows``,
        ``coverage``, the band ``expected_low`` to ``expected_high`` in which coverage of that many
        rows should fall, and the mean ``size`` (classes, or width). A slice outside its band is
        served worse or better than the rest, which an overall guarantee allows.

    Examples
    --------
    >>> y = np.arange(100)
    >>> report = coverage_report((np.zeros(100), np.full(100, 79)), y, level=0.9)
    >>> report.loc["overall"]  # doctest: +NORMALIZE_WHITESPACE
           rows  coverage  expected_low  expected_high  size
    value
    all     100       0.8          0.84           0.95  79.0
    """
    region = as_region(region)
    targets, size = targets_for(region, y, labels), sizes(region)
    covered = covered_rows(region, targets, joint)
    records = {}
    for by, value, rows in _slices(region, targets, size, groups, labels):
        if len(rows):
            low, high = coverage_band(len(rows), level, calibration_rows, confidence)
            records[by, value] = (len(rows), covered[rows].mean(), low, high, size[rows].mean())
    return pd.DataFrame(
        list(records.values()),
        pd.MultiIndex.from_tuples(records, names=["by", "value"]),
        ["rows", "coverage", "expected_low", "expected_high", "size"],
    )


def covered_rows(region: Region, targets: np.ndarray, joint: bool) -> np.ndarray:
    """Whether each row is covered, ``(obs,)``."""
    covered = covers(region, targets)
    if covered.shape[1] > 1 and not joint:
        raise ValueError(
            f"These bounds have {covered.shape[1]} outputs. Pass one output's columns at a time, "
            "or joint=True to count a row as covered when all of them are."
        )
    return np.asarray(covered.all(axis=1))


def coverage_band(
    rows: int, level: float | Fraction, calibration_rows: int | None, confidence: float
) -> tuple[float, float]:
    """The central range of the share covered among ``rows`` independent new rows.

    Given its n calibration rows, a split predictor of rank k covers with a probability that is
    Beta(k, n + 1 - k) (Vovk 2012), so the number covered is beta-binomial. Ties only raise it.
    """
    level = exact_level(level)
    check_level(confidence, "confidence")
    tails = [(1 - confidence) / 2, (1 + confidence) / 2]
    if calibration_rows is None:
        low, high = stats.binom.ppf(tails, rows, float(level))
    else:
        n = check_count(calibration_rows, "calibration_rows")
        if (k := rank(n, level)) > n:
            return 1.0, 1.0
        cdf = np.cumsum(stats.betabinom.pmf(np.arange(rows), rows, k, n + 1 - k))
        low, high = np.searchsorted(cdf, tails)
    return low / rows, high / rows


def _slices(
    region: Region, targets: np.ndarray, size: np.ndarray, groups: Any, labels: Any
) -> Iterator[tuple[str, Any, np.ndarray]]:
    partitions: dict[str, tuple[np.ndarray, Sequence[Any]]] = {
        "overall": (np.zeros(len(size), int), ["all"])
    }
    if groups is not None:
        partitions["group"] = group_codes(groups, len(size))
    if isinstance(region, tuple):
        partitions["width"] = _width_quartiles(size)
    else:
        classes = range(region.shape[1])
        partitions["class"] = (targets, classes if labels is None else np.asarray(labels).tolist())
        partitions["size"] = (size, range(region.shape[1] + 1))
    for by, (codes, names) in partitions.items():
        for name, rows in zip(names, members(codes, len(names)), strict=True):
            yield by, name, rows


def _width_quartiles(width: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's quartile, named by its widest. Widths equal but for rounding stay together."""
    edges = np.quantile(width, [0.25, 0.5, 0.75, 1], method="lower") * (1 + 1e-9)
    named = {f"up to {edge:.4g}": edge for edge in edges}
    return np.searchsorted(list(named.values()), width), list(named)
