"""Abstention: answer the rows that the model is sure of, and flag the rest for review."""

import math
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from bayesnets.analysis.inputs import as_predictive
from bayesnets.analysis.ood import as_scores, ood_score, unmasked_rows
from bayesnets.options import check_positive
from bayesnets.predictive.arrays import to_numpy
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.requirements import require_regression
from bayesnets.predictive.targets import targets_of
from bayesnets.predictive.terms import counted, row_weight


def flag_for_review(
    pred: Any, *, threshold: float | None = None, budget: float | None = None, score: Any = None
) -> np.ndarray:
    """Tell for each row whether it goes to review. Give a threshold, a budget, or both.

    Rows that the model masks are never flagged.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        The rows to judge.
    threshold
        Flag rows whose score is above this.
    budget
        Flag the highest scores, up to this number of rows (an int) or this share of them (a float,
        rounded down). Of equal scores, earlier rows go first.
    score
        A name as in `ood_score`, or your own number for each row. The default is the loss that the
        model expects: its probability of being wrong, or for regression its variance.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> pred = Predictive.from_probs([0.99, 0.6, 0.2])
    >>> flag_for_review(pred, threshold=0.1), flag_for_review(pred, budget=1)
    (array([False,  True,  True]), array([False,  True, False]))
    """
    pred = as_predictive(pred)
    scores, rows = _doubt(pred, score), unmasked_rows(pred)
    if threshold is None and budget is None:
        raise ValueError("Give a threshold on the score, a budget of rows, or both.")
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise ValueError(f"threshold must be a number, not {threshold!r}.")
    flagged = rows & (True if threshold is None else scores > threshold)
    if budget is not None:
        flagged[np.argsort(-scores, kind="stable")[_rows_in(budget, int(rows.sum())) :]] = False
    return flagged


def risk_coverage(
    pred: Any, y: Any, *, score: Any = None, tolerance: float | None = None
) -> xr.Dataset:
    """Give the mean loss of the answered rows, for every threshold at which to abstain.

    The loss is 1 for a wrong class. For regression it is the mean's squared error, or with a
    `tolerance`, 1 for an error beyond that. With several outputs, one wrong one makes the row
    wrong, and squared errors add up. `score` is as in `flag_for_review`.

    Returns
    -------
    xarray.Dataset
        `coverage`, the share of rows that score at most `threshold`, and their `risk`. Equal scores
        enter together. `area` is the mean risk over coverages (AURC); lower is better.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> curve = risk_coverage(Predictive.from_probs([0.99, 0.9, 0.8, 0.6]), [1, 1, 1, 0])
    >>> curve.coverage.values, curve.risk.values, curve.area.item()
    (array([0.25, 0.5 , 0.75, 1.  ]), array([0.  , 0.  , 0.  , 0.25]), 0.0625)
    """
    pred = as_predictive(pred)
    scores, losses, weight = judged_rows(pred, y, _doubt(pred, score), tolerance)
    thresholds = np.unique(scores)
    answered, loss = (tally(scores, amounts, thresholds) for amounts in (weight, weight * losses))
    coverage, risk = answered / answered[-1], loss / answered
    return xr.Dataset(
        {
            "coverage": ("threshold", coverage),
            "risk": ("threshold", risk),
            "area": risk @ np.diff(answered, prepend=0) / answered[-1],
        },
        {"threshold": thresholds},
        {"loss": "error rate" if losses.dtype == bool else "mean squared error"},
    )


def tally(scores: np.ndarray, amounts: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Add up the amounts of the rows that score at most each threshold."""
    order = np.argsort(scores)
    answered = np.searchsorted(scores[order], thresholds, side="right")
    return np.append(0, amounts[order].cumsum())[answered]


def expected_loss_score(pred: Predictive) -> str:
    """Name the score that is the loss which the model expects."""
    return "max_probability" if pred.is_classification else "variance"


def _doubt(pred: Predictive, score: Any) -> np.ndarray:
    if score is None or isinstance(score, str):
        return ood_score(pred, score or expected_loss_score(pred))
    given, rows = to_numpy(score), unmasked_rows(pred)
    if given.ndim and len(given) != len(pred):
        raise ValueError(f"score has {len(given)} rows, but the predictive has {len(pred)}.")
    scores = np.full(len(pred), np.nan)
    scores[rows] = as_scores(given if rows.all() else given[rows], "score")
    return scores


def judged_rows(
    pred: Predictive, y: Any, scores: np.ndarray, tolerance: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each row that counts its score, its squared error or whether it is wrong, and weight.

    The scores were found without the targets, as they must be for new rows.
    """
    targets, outputs = targets_of(pred, y), tuple(range(1, len(pred.shape)))
    y, counts, weight = targets.values, targets.weight != 0, row_weight(targets.weight)
    if tolerance is not None:
        check_positive(tolerance, "tolerance", or_zero=True)
        require_regression(pred, "A tolerance")
        right = np.abs(pred.mean - y) <= tolerance  # no mean is a wrong one
        losses = (~right & counts).any(outputs)
    elif pred.is_classification:
        losses = ((pred.probs.argmax(-1) != y) & counts).any(outputs)
    else:
        squares = targets.weight * np.where(counts, pred.mean - y, 0) ** 2
        losses = squares.sum(outputs) / np.where(weight, weight, 1)
    rows = counted(weight)
    # A row that only its target unmasks has no score, and so would never be flagged.
    scores = np.where(np.isnan(scores), -np.inf, scores)
    return scores[rows], losses[rows], weight[rows]


def _rows_in(budget: Any, rows: int) -> int:
    if isinstance(budget, Integral) and not isinstance(budget, bool) and int(budget) >= 0:
        return int(budget)
    if isinstance(budget, float | np.floating) and 0 <= budget <= 1:
        return math.floor(rows * Fraction(str(budget)))
    raise ValueError(
        f"budget must be a whole number of rows, or a share from 0.0 to 1.0, not {budget!r}."
    )
