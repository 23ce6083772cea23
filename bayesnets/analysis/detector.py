"""Flag unusual rows at a chosen rate of false alarms."""

import math
import os
from fractions import Fraction
from typing import Any, Self

import numpy as np
import xarray as xr

from bayesnets.analysis.conformal.ranks import order_statistic, rank
from bayesnets.analysis.inputs import held_out
from bayesnets.analysis.ood import checked_score, measure_of, measured, unmasked_rows, usual_score
from bayesnets.errors import TooFewRowsWarning, warn
from bayesnets.io import files
from bayesnets.options import check_level


class OODDetector:
    """Flag unusual rows by conformal p-values (Laxhammar and Falkman, 2015; Bates et al., 2023).

    A row's p-value is (1 + the calibration rows that score at least as high) / (n + 1). If the row
    is exchangeable with the calibration rows, it is flagged with probability at most
    `false_alarm_rate`, whatever the model. That is an average over calibration sets: with a given
    one, the rate strays by about sqrt(rate / n).

    Parameters
    ----------
    false_alarm_rate
        The share of familiar rows that may be flagged.
    score
        As in `ood_score`.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> familiar = Predictive.from_probs(np.linspace(0.9, 0.99, 19))
    >>> detector, new = OODDetector(0.05).fit(familiar), Predictive.from_probs([0.999, 0.5])
    >>> detector.p_values(new), detector.predict(new)
    (array([1.  , 0.05]), array([False,  True]))
    """

    _kind = "out-of-distribution detector"

    def __init__(self, false_alarm_rate: float = 0.05, score: str | None = None) -> None:
        check_level(false_alarm_rate, "false_alarm_rate")
        self._rate, self._score = Fraction(str(false_alarm_rate)), checked_score(score)
        self._calibration: np.ndarray | None = None
        self._measure: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"OODDetector(false_alarm_rate={float(self._rate)}, score={self._score!r})"

    @property
    def threshold_(self) -> float:
        """Rows that score above this are flagged; infinite if too few rows back the rate."""
        return float(order_statistic(self._scores, rank(len(self._scores), 1 - self._rate)))

    def fit(self, pred: Any) -> Self:
        """Calibrate on familiar rows that the model was not fitted on, and return self."""
        pred = held_out(pred)
        measure = measure_of(pred, self._score or usual_score(pred))
        self._calibration, self._measure = (
            np.sort(measured(pred, measure)[unmasked_rows(pred)]),
            measure,
        )
        if len(self._scores) < (needed := math.ceil(1 / self._rate) - 1):
            warn(
                f"A false-alarm rate of {float(self._rate):g} needs at least {needed} calibration "
                f"rows and has {len(self._scores)}, so no row is flagged. Add rows or raise the "
                "rate.",
                TooFewRowsWarning,
            )
        return self

    def p_values(self, pred: Any) -> np.ndarray:
        """Give each row's p-value for being familiar, `(obs,)`; NaN if the model masks it."""
        n, scores = len(self._scores), measured(pred, self._measure)
        p_values = (1 + n - np.searchsorted(self._scores, scores)) / (n + 1)
        return np.where(np.isnan(scores), np.nan, p_values)

    def predict(self, pred: Any) -> np.ndarray:
        """Tell for each row whether its p-value is at most the false-alarm rate."""
        return self.threshold_ < measured(pred, self._measure)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted detector to one netCDF file, atomically."""
        header = {"rate": str(self._rate), "score": self._score, "measure": self._measure}
        groups = {"calibration": xr.Dataset({"scores": ("row", self._scores)})}
        files.write(path, self._kind, groups, header)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read what `save` wrote. Nothing is unpickled."""
        groups, header = files.read(path, cls._kind)
        detector = cls(score=header["score"])
        detector._rate, detector._measure = Fraction(header["rate"]), header["measure"]
        detector._calibration = groups["calibration"]["scores"].to_numpy()
        return detector

    @property
    def _scores(self) -> np.ndarray:
        if self._calibration is None:
            raise ValueError("This OODDetector is not fitted. Call fit(pred) first.")
        return self._calibration
