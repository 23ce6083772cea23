"""The regressor: standardise the targets, and answer in their own units."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import special, stats
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from bayesnets import nn
from bayesnets.analysis.conformal import SplitConformal
from bayesnets.errors import warn
from bayesnets.estimators import noise
from bayesnets.estimators.base import BayesianEstimator, Targets
from bayesnets.estimators.checks import count_outputs
from bayesnets.estimators.columns import as_numbers, kind_of, target_columns
from bayesnets.estimators.features import centre_and_spread, wild_rows
from bayesnets.estimators.levels import MOST_SUMMARIES
from bayesnets.estimators.models import FlooredStudentT, TiedValues, least_noise
from bayesnets.nn.units import LOCATION_AND_SCALE, MIXTURES
from bayesnets.posterior.serving import RescaledModule
from bayesnets.predictive.predictive import Predictive
from bayesnets.runtime.seeds import Seed


class BayesianRegressor(RegressorMixin, BayesianEstimator):
    """A Bayesian neural network for a table with one or several numeric targets.

    Parameters
    ----------
    method
        ``"auto"`` samples with MCLMC on small tables, and trains an ensemble on large ones. Any
        method of ``bayesnets.infer``, or its name, can take its place.
    network
        Hidden widths, a function ``(inputs, outputs) -> module``, or a module, which is copied. It
        sees the encoded features. None suits the network to the method and the table's size.
    likelihood
        As for ``BNN``. None is Student-t noise with learned tails and an input-dependent scale,
        unless ``"auto"`` finds that one target is better served as skewed or tied, as an amount or
        as a count. Targets are rescaled for the library's continuous likelihoods, and a fixed
        ``scale`` is in the targets' units. Counts, and likelihoods of your own, see them as they
        are.
    prior
        As for ``BNN``.
    conformal
        True holds out a fifth of the rows, at most 10,000, to calibrate ``predict_interval``. A
        number is the share to hold out.
    effort
        Multiplies the number of steps of ``method="auto"``.
    random_state
        Repeats the fit.
    engine, device, progress
        As for ``fit``.
    checkpoint, checkpoint_interval
        A file that is saved every so many seconds and on Ctrl-C. If it exists, fitting the same
        table with the same options resumes from it.

    Attributes
    ----------
    posterior_
        The ``Posterior``, which takes ``encode(X)`` and predicts the targets as the likelihood
        sees them.
    method_, likelihood_
        The method that ran, and the likelihood that it fitted.
    encoded_names_
        The names of the network's inputs.
    n_features_in_, feature_names_in_
        The table's columns.

    Examples
    --------
    >>> x = np.linspace(0, 10, 40)[:, None]
    >>> y = 100 + 5 * x[:, 0] + np.random.default_rng(0).normal(size=40)
    >>> model = BayesianRegressor(effort=0.2, random_state=0).fit(x, y)
    >>> lower, upper = model.predict_interval([[4.0]], level=0.9)
    >>> bool(115 < lower[0] < 120 < upper[0] < 125)
    True
    """

    _kind = "regressor"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean, shaped like ``y``, and if asked the deviation of a new observation."""
        if not return_std:
            return self._summarise(X, lambda pred: pred.mean)
        return tuple(np.moveaxis(self._summarise(X, self._conformal_summary), -1, 0))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return ``(lower, upper)`` for a new observation: conformal if fitted so, else central."""
        if getattr(self, "_calibration", None) is None:
            bounds = self._summarise(X, lambda pred: np.stack(pred.interval(level), -1))
            return bounds[..., 0], bounds[..., 1]
        assert self._calibration is not None
        conformal = SplitConformal(level, "normalized")
        conformal.fit(_as_gaussian(self._calibration["summary"]), self._calibration["y"])
        lower, upper = conformal.predict(_as_gaussian(self._summarise(X, self._conformal_summary)))
        return lower, upper

    def to_module(self, draws: int | Sequence[int] | None = None) -> torch.nn.Module:
        """Return a module from ``encode(X)`` to the mean and both variances, in the units of y.

        See ``Posterior.to_module``. It is in double precision until you call ``float``.
        """
        module = super().to_module(draws)
        return module if self._units is None else RescaledModule(module, **self._units).eval()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Any) -> np.ndarray:
        columns = target_columns(y)
        if "durations" in map(kind_of, columns.values()):
            raise ValueError("y holds durations. Convert them to the unit that you want back.")
        values = np.column_stack([as_numbers(name, column) for name, column in columns.items()])
        return values[:, 0] if len(columns) == 1 else values

    def _summarised(self, y: np.ndarray) -> np.ndarray:
        ranks = stats.rankdata(y.reshape(len(y), -1)[:, :MOST_SUMMARIES], axis=0)
        scores = special.ndtri(ranks / (len(y) + 1))  # so that no wild value sets a level's mean
        return scores - scores.mean(0)

    def _encode_targets(
        self, x: np.ndarray, y: np.ndarray, weight: np.ndarray | None, seed: Seed
    ) -> Targets:
        y, likelihood = y.reshape(len(y), -1), self.likelihood
        self._units = None
        is_open = likelihood is None and self.method == "auto" and not callable(self.network)
        is_sampled = self.method_.name == "mclmc"
        if is_open and y.shape[1] == 1:
            likelihood = noise.choose(x, y[:, 0], weight, is_sampled, seed)
        if isinstance(likelihood, (*MIXTURES, TiedValues)):
            shift, scale = np.transpose([noise.units_of(likelihood, one, weight) for one in y.T])
            self._units, y = {"shift": shift.tolist(), "scale": scale.tolist()}, (y - shift) / scale
        elif likelihood is None or type(likelihood) in LOCATION_AND_SCALE:
            has_tails = likelihood is None or isinstance(likelihood, nn.StudentT)
            names = ["y"] if y.shape[1] == 1 else [f"y[:, {n}]" for n in range(y.shape[1])]
            units = [_units(*target, weight, has_tails) for target in zip(names, y.T, strict=True)]
            centre, spread = np.transpose(units)
            # A constant target has no unit of its own, and a tiny one predicts that constant.
            spread = np.where(spread > 0, spread, 1e-6 * np.where(centre == 0, 1, np.abs(centre)))
            if isinstance(likelihood, nn.Gaussian | nn.StudentT) and likelihood.scale:
                spread[:] = spread.max()  # one noise for all targets needs one unit
                likelihood = replace(likelihood, scale=float(likelihood.scale / spread[0]))
            self._units = {"shift": centre.tolist(), "scale": spread.tolist()}
            y = ((y - centre) / spread).clip(-_FARTHEST, _FARTHEST)
        if likelihood is None:
            likelihood = FlooredStudentT(tuple(map(least_noise, torch.tensor(y.T).float())))
        elif isinstance(likelihood, nn.Bernoulli | nn.Categorical):
            raise ValueError(f"{likelihood} is a likelihood for classes. Use BayesianClassifier.")
        return Targets(y, likelihood, count_outputs(likelihood, y.shape[1]))

    def _decode(self, pred: Predictive) -> Predictive:
        if self._units is None:
            return pred
        return pred.rescaled(**{name: np.squeeze(value) for name, value in self._units.items()})

    def _conformal_summary(self, pred: Predictive) -> np.ndarray:
        return np.stack([pred.mean, pred.std], -1)

    def _describe_targets(self) -> dict[str, Any]:
        return {"units": self._units}

    def _restore_targets(self, description: dict[str, Any]) -> None:
        self._units = description["units"]


_FARTHEST = 1e4  # deviations: a wild target says no more beyond this, and its square may overflow


def _units(
    name: str, y: np.ndarray, weight: np.ndarray | None, has_tails: bool
) -> tuple[float, float]:
    """Return a target's centre and spread, without a few wild values that the noise can absorb.

    They would otherwise set the unit, and with it the priors and the least noise, for every row.
    """
    wild = wild_rows(y)
    if not wild.any():
        return centre_and_spread(y, weight)
    is_absorbed = has_tails and wild.sum() <= max(1, len(y) // 50)
    outcome = "count as outliers" if is_absorbed else "may spoil the predictions for all rows"
    warn(
        f"{name} is {y[wild][0]:g} or the like in {wild.sum()} row(s), while all others lie "
        f"between {y[~wild].min():.3g} and {y[~wild].max():.3g}. Those rows {outcome}. Drop them "
        "if the value stands for unknown; if it is real, consider fitting a logarithm of y."
    )
    kept = ~wild if is_absorbed else slice(None)
    return centre_and_spread(y[kept], None if weight is None else weight[kept])


def _as_gaussian(summary: np.ndarray) -> Predictive:
    """The normalized score reads only a mean and a deviation, which a Gaussian carries."""
    return Predictive.from_gaussian(summary[None, ..., 0], summary[None, ..., 1])
