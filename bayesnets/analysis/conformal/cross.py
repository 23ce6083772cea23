"""Cross-conformal sets (Vovk 2015), and CV+ and jackknife+ intervals (Barber et al. 2021).

Row i is scored, as R[i], by the model that was fitted without its fold. With
k = ceil((n + 1) * level), a class is in a new row's set unless k of the R[i] lie below the score
that the same model gives it. An interval ends at the k-th smallest of ``upper[i] + R[i] *
scale[i]``, again from the model without row i, and begins at the mirror image.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import cycle
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from bayesnets.analysis.conformal.base import Conformal, check_same_layout
from bayesnets.analysis.conformal.folds import count_rows, predictors_of
from bayesnets.analysis.conformal.ranks import order_statistic, rank, warn_too_few
from bayesnets.analysis.conformal.regions import Region, concatenate
from bayesnets.analysis.conformal.rows import members
from bayesnets.analysis.conformal.scores import NestedIntervals, NestedSets, reach, squeezed
from bayesnets.options import check_count
from bayesnets.predictive.arrays import select_rows, to_numpy

_PREDICTIONS_AT_ONCE = 2**20  # new rows times folds times outputs or classes


class CrossConformal(Conformal):
    """Intervals or sets that use every row both to fit and to calibrate.

    For exchangeable rows and ``alpha = 1 - level``, the guarantee is ``1 - 2 * alpha``, less
    ``sqrt(2 / n)`` at most unless each row is its own fold. Stable models cover near ``level``.

    Parameters
    ----------
    train : callable
        ``train(x, y)`` fits a new model and returns it. A model is a `Posterior`, a scikit-learn
        estimator, or a function from inputs to a `Predictive` or to point predictions.
    level : float
        The coverage aimed at.
    score : str, optional
        As in `SplitConformal`, like ``side``, ``joint``, ``randomized``, ``penalty`` and
        ``free_ranks``. ``seed`` also fixes the folds.
    folds : int or "jackknife"
        How many models to fit. ``"jackknife"`` leaves out one row at a time.
    n_jobs : int, optional
        Folds to fit at once. ``joblib.parallel_config`` chooses where, a Dask cluster included.

    Attributes
    ----------
    models_ : list
        The model fitted without each fold.
    folds_ : ndarray of shape (row,)
        Each training row's fold.
    scores_ : ndarray of shape (row, column)
        Each training row's score under the model that did not see it.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> x = np.arange(100.0)[:, None]
    >>> y = 2 * x[:, 0] + np.resize([-1, 1], 100)
    >>> conformal = CrossConformal(lambda x, y: LinearRegression().fit(x, y))
    >>> np.round(conformal.fit(x, y).predict([[50.0]]))
    array([[ 99.],
           [101.]])
    """

    _kind = "cross-conformal"

    def __init__(
        self,
        train: Callable[[Any, Any], Any],
        level: float | Fraction = 0.9,
        score: str | None = None,
        *,
        folds: int | str = 10,
        n_jobs: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(level, score, **options)
        if not callable(train):
            raise TypeError(
                "train must be a function that fits and returns a new model, such as "
                "lambda x, y: clone(estimator).fit(x, y)."
            )
        self._train, self._n_jobs = train, n_jobs
        self._options["folds"] = folds if folds == "jackknife" else check_count(folds, "folds", 2)

    def fit(self, x: Any, y: Any) -> Self:
        """Fit one model without each fold, and score that fold with it.

        ``x`` is an array, tensor, frame or dict of them. Its rows reach ``train`` in that form.
        """
        rows = count_rows(x, y)
        if pd.isna(to_numpy(y)).any():
            raise ValueError("y contains NaN or missing values. Leave those rows out.")
        count = rows if self._options["folds"] == "jackknife" else self._options["folds"]
        if rows < max(count, 2):
            raise ValueError(f"{rows} row(s) cannot fill {max(count, 2)} folds. Use fewer folds.")
        folds = np.random.default_rng(self._options["seed"]).permutation(rows) % count
        models = Parallel(self._n_jobs)(
            delayed(_train_without)(self._train, x, y, folds, fold) for fold in range(count)
        )
        by_fold, parts = members(folds, count), []
        for predict, inside in zip(predictors_of(models), by_fold, strict=True):
            pred = predict(select_rows(x, inside))
            scores, _, layout = self._calibration(pred, select_rows(y, inside))
            parts.append((scores, layout))
            check_same_layout(parts[0][1], layout)
        stacked = np.concatenate([scores for scores, _ in parts])
        self.scores_ = stacked[np.argsort(np.concatenate(by_fold))]
        self.models_, self.folds_, self._layout = models, folds, layout
        self._warn_if_too_few()
        return self

    def predict(self, x: Any) -> Region:
        """Give ``(lower, upper)``, or a boolean ``(obs, class)`` array, for new inputs."""
        layout = self._fitted_layout()
        self._warn_if_too_few()
        committees = [_Committee(scores, self.folds_, self._level) for scores in self.scores_.T]
        predictors = predictors_of(self.models_)
        per_row = len(predictors) * (layout.get("outputs") or len(layout["labels"]))
        rows, step = count_rows(x), max(1, _PREDICTIONS_AT_ONCE // per_row)
        regions: list[Region] = []
        for start in range(0, max(rows, 1), step):
            block = select_rows(x, np.arange(start, min(start + step, rows)))
            nested: list[Any] = [self._nested_as_fitted(predict(block)) for predict in predictors]
            if isinstance(nested[0], NestedSets):
                regions.append(committees[0].admits(np.stack([fold.table for fold in nested])))
            else:
                regions.append(_intervals(nested, committees))
        return concatenate(regions)

    def save(self, path: str | PathLike) -> None:
        """Write the options, folds and scores. Save each of ``models_`` by its own means."""
        self._fitted_layout()
        self._write(path, {"folds": ("row", self.folds_)})

    @classmethod
    def load(cls, path: str | PathLike, models: Sequence[Any]) -> Self:
        """Read what `save` wrote. ``models`` are the saved ``models_``, in their order."""
        loaded, arrays, _ = cls._read(path, train=_cannot_train)
        loaded.models_, loaded.folds_ = list(models), arrays["folds"].to_numpy()
        if len(loaded.models_) != (count := loaded.folds_.max() + 1):
            raise ValueError(f"The file has {count} folds, so it needs {count} models.")
        return loaded

    def _warn_if_too_few(self) -> None:
        if rank(len(self.scores_), self._level) > len(self.scores_):
            warn_too_few(str(len(self.scores_)), self._level)


class _Committee:
    """One column of training scores, each fold of which judges by its own model."""

    def __init__(self, scores: np.ndarray, folds: np.ndarray, level: Fraction) -> None:
        self.k = rank(len(scores), level)
        self.pooled_threshold = order_statistic(scores, self.k)
        self.by_fold = [np.sort(scores[inside]) for inside in members(folds, folds.max() + 1)]

    def admits(self, scores: np.ndarray) -> np.ndarray:
        """Whether fewer than k training scores lie below an answer's, given ``(fold, ...)``."""
        return np.less(sum(map(np.ndarray.searchsorted, self.by_fold, scores)), self.k)

    def upper_end(self, edge: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The k-th smallest of ``edge + R * scale``, from parts of shape ``(fold, obs)``."""
        if all(len(scores) == 1 for scores in self.by_fold):
            return order_statistic(reach(edge, scale, np.array(self.by_fold)).T, self.k)
        # With larger folds, listing n numbers for every new row would take most of the time.
        # The k-th is also the largest y whose score is admitted, which bisection finds.
        pooled = edge + self.pooled_threshold * scale  # the answer lies among the folds' values
        if np.isinf(pooled).any():
            return np.full(edge.shape[1], np.inf)
        rounding = 8 * np.spacing(np.abs(edge) + np.abs(pooled) + scale)
        inside, outside = (pooled - rounding).min(axis=0), (pooled + rounding).max(axis=0)
        for _ in range(64):
            middle = (inside + outside) / 2
            admitted = self.admits((middle - edge) / scale)
            inside = np.where(admitted, middle, inside)
            outside = np.where(admitted, outside, middle)
        return np.nextafter(outside, -np.inf)


def _intervals(nested: list[NestedIntervals], committees: list[_Committee]) -> Region:
    lower, upper, scale = (
        np.stack([getattr(fold, part).T for fold in nested], axis=1)  # (output, fold, obs)
        for part in ("lower", "upper", "scale")
    )
    judges = list(zip(cycle(committees), lower, upper, scale))  # joint outputs share one
    lower = np.column_stack([-judge.upper_end(-low, unit) for judge, low, _, unit in judges])
    upper = np.column_stack([judge.upper_end(high, unit) for judge, _, high, unit in judges])
    crossed = lower > upper
    lower[crossed] = upper[crossed] = (lower[crossed] + upper[crossed]) / 2
    return squeezed(lower), squeezed(upper)


def _train_without(train: Callable, x: Any, y: Any, folds: np.ndarray, fold: int) -> Any:
    rest = np.flatnonzero(folds != fold)
    return train(select_rows(x, rest), select_rows(y, rest))


def _cannot_train(x: Any, y: Any) -> Any:
    raise ValueError("A file holds no train function. Make a new CrossConformal to fit again.")
