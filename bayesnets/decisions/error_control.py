"""A threshold for abstaining that holds an error rate, with a guarantee."""

import os
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy import stats

from bayesnets.analysis.inputs import held_out
from bayesnets.analysis.ood import checked_score, measure_of, measured
from bayesnets.decisions.abstention import expected_loss_score, judged_rows, tally
from bayesnets.errors import warn
from bayesnets.io import files
from bayesnets.options import check_level, check_positive

_MOST_CANDIDATES = 500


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
        measure = measure_of(pred, options["score"] or expected_loss_score(pred))
        scores, wrong, _ = judged_rows(pred, y, measured(pred, measure), options["tolerance"])
        threshold = _learn_then_test(scores, wrong, rate, 1 - options["confidence"])
        if threshold == -np.inf:
            warn(
                f"These {len(scores)} rows cannot show an error rate of {rate:g} at any threshold, "
                "so every row is flagged. Add rows, improve the model, or raise error_rate."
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

    answered, errors = (tally(scores, rows, candidates) for rows in (~proposes, wrong & ~proposes))
    threshold, level = -np.inf, 0.0
    for candidate, p_value in zip(candidates, stats.binom.cdf(errors, answered, rate), strict=True):
        level += risk / len(candidates)
        if p_value <= level:
            threshold = candidate
        else:
            level = 0.0
    return threshold
