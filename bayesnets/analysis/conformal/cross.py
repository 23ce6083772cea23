"""Cross-conformal sets (Vovk 2015), and CV+ and jackknife+ intervals (Barber et al. 2021).

Row i is scored, as R[i], by the model that was fitted without its fold. With
k = ceil((n + 1) * level), a class is in a new row's set unless k of the R[i] lie below the score
that the same model gives it. An interval ends at the k-th smallest of ``upper[i] + R[i] *
scale[i]``, again from the model without row i, and begins at the mirror image.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from itertools import cycle
from numbers import Real
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import MultiprocessingBackend, get_active_backend

from bayesnets.analysis.conformal.base import Conformal, check_same_layout, scored_rows
from bayesnets.analysis.conformal.folds import count_rows, random_folds, splitter_folds
from bayesnets.analysis.conformal.predictors import check_models, gives_points, predictors_of
from bayesnets.analysis.conformal.ranks import order_statistic, rank, warn_too_few
from bayesnets.analysis.conformal.regions import Region, concatenate
from bayesnets.analysis.conformal.rows import group_codes, members
from bayesnets.analysis.conformal.scores import NestedIntervals, NestedSets, reach, squeezed
from bayesnets.errors import warn
from bayesnets.options import check_count
from bayesnets.predictive.arrays import select_rows, to_numpy

_PREDICTIONS_AT_ONCE = 2**20  # new rows times folds times outputs or classes


class CrossConformal(Conformal):
    """Intervals or sets that use every row both to fit and to calibrate.

    For exchangeable rows and ``alpha = 1 - level``, the guarantee is ``1 - 2 * alpha``, less
    ``sqrt(2 / n)`` at most unless each row is its own fold. Stable models cover near ``level``.
    For exchangeable groups of equal size in K equal folds, a row of a new group is covered with
    probability at least ``1 - 2 * alpha - 1 / (K + 1)``.

    Parameters
    ----------
    train : callable
        ``train(x, y)`` fits a new model and returns it. A model is a `Posterior`, a scikit-learn
        estimator, or a function from inputs to a `Predictive` or to point predictions.
    level : float
        The coverage aimed at.
    score : str, optional
        As in `SplitConformal`, like ``side``, ``joint``, ``randomized``, ``penalty`` and
        ``free_ranks``. ``seed`` also fixes the folds. A model's spread is found inside pipelines,
        searches and the like, or by ``predict(x, return_std=True)``. Without one, the score is
        the absolute error, with a warning if another was named.
    folds : int, "jackknife" or a scikit-learn splitter
        How many models to fit. ``"jackknife"`` leaves out one row, or one group, at a time. A
        splitter warns unless it tests each row once, with a model fitted on all the other rows.
    n_jobs : int, optional
        Folds to fit at once. ``joblib.parallel_config`` chooses where, a Dask cluster included.

    Attributes
    ----------
    models_ : list
        The model fitted without each fold.
    folds_ : ndarray of shape (row,)
        Each training row's fold, or -1 if a splitter never tested it.
    scores_ : ndarray of shape (row, column)
        Each training row's score under the model that did not see it, or NaN if it has no fold
        or the model masks it.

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
        folds: Any = 10,
        n_jobs: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(level, score, **options)
        if not callable(train):
            raise TypeError(
                "train must be a function that fits and returns a new model, such as "
                "lambda x, y: clone(estimator).fit(x, y)."
            )
        is_splitter = hasattr(folds, "split") and not isinstance(folds, str | type)
        if not (is_splitter or isinstance(folds, Real) or str(folds) == "jackknife"):
            raise ValueError(
                f"folds must be a number, 'jackknife' or a splitter like KFold(5), not {folds!r}."
            )
        self._folds = check_count(folds, "folds", 2) if isinstance(folds, Real) else folds
        self._train, self._n_jobs = train, n_jobs

    def fit(self, x: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit one model without each fold, and score that fold with it.

        ``x`` is an array, tensor, frame or dict of them. Its rows reach ``train`` in that form.
        ``groups``, of shape ``(row,)``, names rows that belong together, such as one subject's.
        They stay in one fold, so that scores show how the model does on a new group.
        """
        rows = count_rows(x, y)
        if pd.isna(to_numpy(y)).all():  # some may be, where the model masks them
            raise ValueError("y holds only NaN or missing values.")
        codes, names = (np.arange(rows), None) if groups is None else group_codes(groups, rows)
        if isinstance(self._folds, int | str):
            unit = "row" if names is None else "group"
            folds = random_folds(self._folds, codes, unit, self._options["seed"])
        else:
            groups = None if names is None else np.array(names)[codes]
            folds = splitter_folds(self._folds, x, y, groups)
        by_fold = _rows_by_fold(folds.of_row)
        models = _parallel(self._n_jobs)(
            delayed(_train_on)(self._train, x, y, folds.training_rows(fold))
            for fold in range(len(by_fold))
        )
        seeks_spread = self._finds_spread(models, (select_rows(x, inside) for inside in by_fold))
        parts = []
        for predict, inside in zip(predictors_of(models, seeks_spread), by_fold, strict=True):
            pred = predict(select_rows(x, inside))
            scores, _, layout = self._calibration(pred, select_rows(y, inside))
            parts.append((scores, layout))
            check_same_layout(parts[0][1], layout)
        self.scores_ = np.full((rows, scores.shape[1]), np.nan)
        self.scores_[np.concatenate(by_fold)] = np.concatenate([scores for scores, _ in parts])
        self.models_, self.folds_, self._layout = models, folds.of_row, layout
        self._seeks_spread = seeks_spread
        scored = len(np.unique(codes[scored_rows(self.scores_)]))
        if not self._warn_if_too_few() and names and rank(scored, self._level) > scored:
            warn(
                f"{scored} groups are too few to back level {self.level:g} for a new group, "
                "whose rows may be covered far less often. Add groups or lower the level."
            )
        return self

    def predict(self, x: Any) -> Region:
        """Give ``(lower, upper)``, or a boolean ``(obs, class)`` array, for new inputs."""
        layout = self._fitted_layout()
        self._warn_if_too_few()
        committees = [_Committee(scores, self.folds_, self._level) for scores in self.scores_.T]
        predictors = predictors_of(self.models_, self._seeks_spread)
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
        self._write(path, {"folds": ("row", self.folds_)}, seeks_spread=self._seeks_spread)

    @classmethod
    def load(cls, path: str | PathLike, models: Sequence[Any]) -> Self:
        """Read what `save` wrote. ``models`` are the saved ``models_``, in their order."""
        read, arrays, header = cls._read(path, train=_cannot_train)
        loaded: Self = read
        loaded._seeks_spread = header.get("seeks_spread", False)  # as its scores were made
        loaded.models_, loaded.folds_ = list(models), arrays["folds"].to_numpy()
        if len(loaded.models_) != (count := loaded.folds_.max() + 1):
            raise ValueError(f"The file has {count} folds, so it needs {count} models.")
        return loaded

    def _finds_spread(self, models: Sequence[Any], inputs: Iterable[Any]) -> bool:
        """Whether the score needs a spread, and every model has one: scores must be comparable."""
        check_models(models)
        score = self._options["score"]
        if score not in (None, "normalized", "quantile"):
            return False
        lacking = next((m for m, x in zip(models, inputs, strict=True) if gives_points(m, x)), None)
        if lacking is not None and score is not None:
            warn(
                f"score={score!r} needs a spread, but this {type(lacking).__name__} has none, so "
                "the absolute error stands in. Use score='absolute', or a model that gives a "
                "Predictive or takes predict(x, return_std=True)."
            )
        return lacking is None

    def _warn_if_too_few(self) -> bool:
        scored = int((~np.isnan(self.scores_)).sum(axis=0).min())
        if too_few := rank(scored, self._level) > scored:
            warn_too_few(str(scored), self._level)
        return too_few


class _Committee:
    """One column of training scores, each fold of which judges by its own model."""

    def __init__(self, scores: np.ndarray, folds: np.ndarray, level: Fraction) -> None:
        counts = ~np.isnan(scores)
        scored = scores[counts]
        self.k = rank(len(scored), level)
        self.pooled_threshold = order_statistic(scored, self.k)
        self.by_fold = [np.sort(scores[rows[counts[rows]]]) for rows in _rows_by_fold(folds)]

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
        low, high = (pooled - rounding).min(axis=0), (pooled + rounding).max(axis=0)
        for _ in range(64):
            middle = (low + high) / 2
            admitted = self.admits((middle - edge) / scale)
            low, high = np.where(admitted, middle, low), np.where(admitted, high, middle)
        return np.nextafter(high, -np.inf)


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


def _rows_by_fold(folds: np.ndarray) -> list[np.ndarray]:
    return members(folds + 1, folds.max() + 2)[1:]  # without the rows that have no fold


def _parallel(n_jobs: int | None) -> Parallel:
    """The multiprocessing backend cannot pickle a lambda, and forks, after which JAX hangs."""
    forks = isinstance(get_active_backend()[0], MultiprocessingBackend)
    return Parallel(effective_n_jobs(n_jobs), backend="loky") if forks else Parallel(n_jobs)


def _train_on(train: Callable, x: Any, y: Any, rows: np.ndarray) -> Any:
    return train(select_rows(x, rows), select_rows(y, rows))


def _cannot_train(x: Any, y: Any) -> Any:
    raise ValueError("A file holds no train function. Make a new CrossConformal to fit again.")
