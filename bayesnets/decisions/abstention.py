"""Abstention: answer the rows that the model is sure of, and flag the rest for review."""

import math
import os
import warnings
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import stats

from bayesnets.analysis.inputs import as_predictive, held_out
from bayesnets.analysis.ood import as_scores, checked_score, measure_of, measured, ood_score
from bayesnets.options import check_level, check_positive
from bayesnets.results import files
from bayesnets.results.predictive import Predictive

_MOST_CANDIDATES = 500


def flag_for_review(
    pred: Any, *, threshold: float | None = None, budget: float | None = None, score: Any = None
) -> np.ndarray:
    """Tell for each row whether it goes to review. Give a threshold, a budget, or both.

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
    scores = _doubt(as_predictive(pred), score)
    if threshold is None and budget is None:
        raise ValueError("Give a threshold on the score, a budget of rows, or both.")
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise ValueError(f"threshold must be a number, not {threshold!r}.")
    flagged = np.ones(len(scores), bool) if threshold is None else scores > threshold
    if budget is not None:
        flagged[np.argsort(-scores, kind="stable")[_rows_in(budget, len(scores)) :]] = False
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
    losses, scores = _losses(pred, y, tolerance), _doubt(pred, score)
    thresholds, counts = np.unique(scores, return_counts=True)
    answered, loss = _tally(scores, losses, thresholds)
    risk = loss / answered
    return xr.Dataset(
        {
            "coverage": ("threshold", answered / len(pred)),
            "risk": ("threshold", risk),
            "area": risk @ counts / len(pred),
        },
        {"threshold": thresholds},
        {"loss": "error rate" if losses.dtype == bool else "mean squared error"},
    )


class ErrorControl:
    """Abstain so that the answered rows hold a target error rate, with a guarantee.

    If calibration rows and new rows are independent draws from one population, then with
    probability at least `confidence` over the calibration rows, the population's error rate among
    rows that are not flagged is at most `error_rate`. Nothing is assumed about the model.

    This is Learn then Test (Angelopoulos et al., 2021). Every tenth row proposes its score as a
    threshold, and the others test each proposal exactly, by the binomial law. The tests go from
    strict to lenient and share 1 - `confidence` equally; one that passes hands its share on to the
    next (the fallback procedure; Wiens, 2003). The most lenient to pass is kept.

    Parameters
    ----------
    error_rate
        The share of answered rows that may be wrong.
    confidence
        The probability that the rate holds.
    score
        A name as in `ood_score`. The default is as in `flag_for_review`.
    tolerance
        For regression: the mean is wrong if it misses by more than this.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> rng = np.random.default_rng(0)
    >>> p = rng.random(5000)
    >>> control = ErrorControl(0.1).fit(Predictive.from_probs(p), rng.random(5000) < p)
    >>> control.predict(Predictive.from_probs([0.99, 0.6]))
    array([False,  True])
    """

    _kind = "error control"

    def __init__(
        self,
        error_rate: float = 0.05,
        *,
        confidence: float = 0.95,
        score: str | None = None,
        tolerance: float | None = None,
    ) -> None:
        if tolerance is not None:
            tolerance = check_positive(tolerance, "tolerance", or_zero=True)
        self._options: dict[str, Any] = {
            "error_rate": check_level(error_rate, "error_rate"),
            "confidence": check_level(confidence, "confidence"),
            "score": checked_score(score),
            "tolerance": tolerance,
        }
        self._learned: xr.Dataset | None = None
        self._measure: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"ErrorControl({', '.join(f'{k}={v!r}' for k, v in self._options.items())})"

    @property
    def threshold_(self) -> float:
        """Rows that score above this are flagged; -inf if the rate could not be shown to hold."""
        return self._state["threshold"].item()

    @property
    def coverage_(self) -> float:
        """The share of the calibration rows that would be answered."""
        return self._state["coverage"].item()

    def fit(self, pred: Any, y: Any) -> Self:
        """Calibrate on rows that the model was not fitted on, and return self."""
        pred, rate, options = held_out(pred), self._options["error_rate"], self._options
        if not pred.is_classification and options["tolerance"] is None:
            raise ValueError("For regression, say which errors count as wrong: give tolerance.")
        measure = measure_of(pred, options["score"] or _expected_loss(pred))
        wrong, scores = _losses(pred, y, options["tolerance"]), measured(pred, measure)
        threshold = _learn_then_test(scores, wrong, rate, 1 - options["confidence"])
        if threshold == -np.inf:
            warnings.warn(
                f"These {len(pred)} rows cannot show an error rate of {rate:g} at any threshold, "
                "so every row is flagged. Add rows, improve the model, or raise error_rate.",
                stacklevel=2,
            )
        self._learned = xr.Dataset(
            {"threshold": threshold, "coverage": np.mean(scores <= threshold)}
        )
        self._measure = measure
        return self

    def predict(self, pred: Any) -> np.ndarray:
        """Tell for each row whether it is flagged for review."""
        return self.threshold_ < measured(pred, self._measure)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted threshold to one netCDF file, atomically."""
        header = {"options": self._options, "measure": self._measure}
        files.write(path, self._kind, {"state": self._state}, header)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read what `save` wrote. Nothing is unpickled."""
        groups, header = files.read(path, cls._kind)
        control = cls(**header["options"])
        control._learned, control._measure = groups["state"], header["measure"]
        return control

    @property
    def _state(self) -> xr.Dataset:
        if self._learned is None:
            raise ValueError("This ErrorControl is not fitted. Call fit(pred, y) first.")
        return self._learned


def _learn_then_test(scores: np.ndarray, wrong: np.ndarray, rate: float, risk: float) -> float:
    """Give the highest threshold shown to hold the rate; `risk` bounds the chance of a mistake."""
    # The proof needs the candidates fixed before the tests, so no row does both jobs.
    stride = max(10, len(scores) // _MOST_CANDIDATES)
    proposes = np.arange(len(scores)) % stride == stride - 1
    candidates = np.append(np.sort(scores[proposes]), np.inf)
    # No share is spent on a candidate that will answer too few rows to pass without any error.
    expected_rows = np.arange(1, len(candidates) + 1) / len(candidates) * (~proposes).sum()
    candidates = candidates[(1 - rate) ** expected_rows <= risk]

    answered, errors = _tally(scores[~proposes], wrong[~proposes], candidates)
    threshold, level = -np.inf, 0.0
    for candidate, p_value in zip(candidates, stats.binom.cdf(errors, answered, rate), strict=True):
        level += risk / len(candidates)
        if p_value <= level:
            threshold = candidate
        else:
            level = 0.0
    return threshold


def _tally(scores: np.ndarray, losses: np.ndarray, thresholds: np.ndarray) -> tuple[Any, Any]:
    """Count the rows that score at most each threshold, and add up their losses."""
    order = np.argsort(scores)
    answered = np.searchsorted(scores[order], thresholds, side="right")
    return answered, np.append(0, losses[order].cumsum())[answered]


def _expected_loss(pred: Predictive) -> str:
    return "max_probability" if pred.is_classification else "variance"


def _doubt(pred: Predictive, score: Any) -> np.ndarray:
    if score is None or isinstance(score, str):
        return ood_score(pred, score or _expected_loss(pred))
    scores = as_scores(score, "score")
    if len(scores) != len(pred):
        raise ValueError(f"score has {len(scores)} rows, but the predictive has {len(pred)}.")
    return scores


def _losses(pred: Predictive, y: Any, tolerance: float | None) -> np.ndarray:
    """Give each row's squared error, or else whether it is wrong."""
    y, outputs = pred.targets(y), tuple(range(1, len(pred.shape)))
    if tolerance is not None:
        check_positive(tolerance, "tolerance", or_zero=True)
        pred.need_regression("A tolerance")
        return ~(np.abs(pred.mean - y) <= tolerance).all(outputs)  # no mean is a wrong one
    if pred.is_classification:
        return (pred.probs.argmax(-1) != y).any(outputs)
    return ((pred.mean - y) ** 2).sum(outputs)


def _rows_in(budget: Any, rows: int) -> int:
    if isinstance(budget, Integral) and not isinstance(budget, bool) and int(budget) >= 0:
        return int(budget)
    if isinstance(budget, float | np.floating) and 0 <= budget <= 1:
        return math.floor(rows * Fraction(str(budget)))
    raise ValueError(
        f"budget must be a whole number of rows, or a share from 0.0 to 1.0, not {budget!r}."
    )
