"""What a model predicts for some rows: one likelihood per posterior draw."""

import math
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from bayesnets.io.arviz_bridge import assemble
from bayesnets.options import check_count, check_level
from bayesnets.predictive import arrays, conversion, flattening, groups, summaries, targets
from bayesnets.predictive.chunks import chunks, map_rows
from bayesnets.predictive.credible import credible_interval
from bayesnets.predictive.data import PredictiveData, jointly
from bayesnets.predictive.requirements import require_draws, require_likelihoods, require_regression
from bayesnets.predictive.targets import targets_of


class Predictive(PredictiveData):
    """The predictive distribution of some rows: an equal mixture over posterior draws.

    Get one from `Posterior.predict`, or from the `from_*` constructors for any other model.
    Summaries are float64 NumPy arrays of shape `(obs,)`, or `(obs, output)` for several outputs.

    Attributes
    ----------
    draws : int
        How many draws the mixture has.
    chains : int
        How many Markov chains those pool, one after another; 1 for other methods.
    family
        The kind of likelihood. `family.name` is its name, such as `"gaussian"`.
    labels : ndarray or None
        What each class is called in `y`. None stands for 0, 1, 2, ...
    training : bool
        Whether these are known to be the rows that the model was fitted on, which makes them unfit
        for calibration.

    Examples
    --------
    >>> pred = Predictive.from_gaussian([[0.0, 10.0], [2.0, 10.0]], scale=1.0)  # 2 draws, 2 rows
    >>> pred.mean, pred.std.round(2)
    (array([ 1., 10.]), array([1.41, 1.  ]))
    >>> [bound.round(2) for bound in pred.interval(0.9)]
    [array([-1.28,  8.36]), array([ 3.28, 11.64])]
    >>> pred.arrays["loc"].shape
    (2, 2)
    >>> tags = Predictive.from_logits(np.zeros((1, 2, 3, 5)))  # 2 rows of 3 tokens
    >>> tags.flatten([[0, 4, 1], [2, 2, 3]])
    (Predictive(categorical, 1 draws, 6 rows), array([0, 4, 1, 2, 2, 3]))
    """

    @classmethod
    def from_gaussian(cls, loc: Any, scale: Any) -> "Predictive":
        """Adopt means `(obs,)`, `(draw, obs)` or `(draw, obs, output)`, and standard deviations.

        `scale` broadcasts to the shape of `loc`.
        """
        return cls(*conversion.gaussian(loc, scale))

    @classmethod
    def from_logits(cls, logits: Any, *, labels: Any = None) -> "Predictive":
        """Adopt logits `(obs, class)` or `(draw, obs, class)`.

        Shape `(obs,)`, or a class axis of length one, gives the positive class of two. It warns of
        values that look like probabilities, and of classes that seem to lie along another axis.
        """
        return cls(*conversion.logits(logits, labels), labels=labels)

    @classmethod
    def from_probs(cls, probs: Any, *, labels: Any = None) -> "Predictive":
        """Adopt class probabilities, shaped as for `from_logits`."""
        return cls(*conversion.probabilities(probs), labels=labels)

    @classmethod
    def from_samples(cls, samples: Any) -> "Predictive":
        """Adopt simulated targets `(draw, obs, ...)`. These have no density or decomposition."""
        return cls(*conversion.samples(samples))

    @classmethod
    def from_arviz(cls, idata: Any) -> "Predictive":
        """Restore what `to_arviz` stored: new rows if there are any, or else the training rows.

        An object from another library gives its predictive samples, as `from_samples` does.
        """
        return cls(**groups.predictive_arguments(idata))

    def __repr__(self) -> str:
        rows = f"{len(self)} {'training ' * self.training}rows"
        return f"Predictive({self.family.name}, {self.draws} draws, {rows})"

    @property
    def parameters(self) -> xr.Dataset:
        """The likelihood's parameters, labelled `(draw, obs, ...)`."""
        labelled = xr.Dataset(
            {
                name: (("draw", "obs", *self.family.dims(name, self.arrays)), value)
                for name, value in self.arrays.items()
            }
        )
        named = self.labels is not None and "class" in labelled.dims
        return labelled.assign_coords({"class": self.labels}) if named else labelled

    @property
    def sites(self) -> dict[str, np.ndarray]:
        """The deterministic sites that were asked for, draws first."""
        return self.row_sites | self.global_sites

    @property
    def mean(self) -> np.ndarray:
        """The mean; NaN where none exists. For a categorical target, that of its one-hot form."""
        return summaries.variances(self).mean.copy()

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of a new observation, noise included; not finite if none is."""
        _, aleatoric, epistemic = summaries.variances(self)
        return np.sqrt(aleatoric + epistemic)

    @property
    def probs(self) -> np.ndarray:
        """The class probabilities, `(obs, class)`, averaged over draws."""
        self._class_family("class probabilities")
        return summaries.entropies(self).mean.copy()

    @property
    def draw_means(self) -> np.ndarray:
        """Each draw's mean, `(draw, obs, ...)`."""
        require_likelihoods(self, "means per draw")
        return map_rows(self, lambda p: self.family.moments(p)[0], axis=1)

    @property
    def draw_probs(self) -> np.ndarray:
        """Each draw's class probabilities, `(draw, obs, class)`."""
        return map_rows(self, self._class_family("class probabilities").probs, axis=1)

    def quantile(self, q: Any) -> np.ndarray:
        """Give quantiles of the mixture; several levels `q` come first in the result."""
        require_regression(self, "A quantile")
        levels = arrays.to_floats(q, "q").astype(np.float64)
        flat = np.array([check_level(level, "q") for level in levels.ravel().tolist()])
        found = map_rows(self, lambda p: self.family.quantile(p, flat), axis=1)
        return found.reshape(levels.shape + self.shape)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Give the central interval for a new observation, as `(lower, upper)`."""
        level = check_level(level)
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    def mean_interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Give the central credible interval for the mean, which leaves the noise out.

        With few draws, as from an ensemble, it reaches beyond them, as Student's interval does.
        """
        level, family = check_level(level), self.family
        require_draws(self, "An interval for the mean")
        lower, upper = map_rows(
            self,
            lambda p: credible_interval(family.moments(p)[0], level, family.mean_range(p)),
            axis=1,
        )
        return lower, upper

    def cdf(self, y: Any) -> np.ndarray:
        """Give P(Y ≤ y), for one threshold or one per row and output."""
        require_regression(self, "A cdf")
        y = arrays.to_floats(y, "y").astype(np.float64)
        y = targets.shaped(y, self.shape) if y.ndim else np.full(self.shape, y)
        finite = np.isfinite(y)
        return np.where(finite, map_rows(self, self.family.cdf, np.where(finite, y, 0)), y > 0)

    def log_prob(self, y: Any) -> np.ndarray:
        """Give the mixture's log density of each row's target, `(obs,)`."""
        return targets.mixture_log_prob(self, targets_of(self, y, allow_soft=True))

    def log_likelihood(self, y: Any) -> np.ndarray:
        """Give each draw's log density of each row's target, `(draw, obs)`.

        As in the fit, the model's masks, scales and factors apply, so a masked row has 0.
        """
        return targets.log_likelihood(self, targets_of(self, y, allow_soft=True))

    def joint_log_prob(self, y: Any) -> float:
        """Give the log density of all targets together: one draw must explain every row."""
        pred = jointly(self)
        observed = targets_of(pred, y)
        totals = sum(observed[rows].by_row(pred.family, p).sum(1) for rows, p in chunks(pred))
        return float(special.logsumexp(totals) - math.log(pred.draws))

    def sample(self, n: int = 1, seed: int | np.random.Generator | None = None) -> np.ndarray:
        """Simulate targets, `(n, obs, ...)`. Each of the n uses one draw for all rows."""
        pred, n, rng = jointly(self), check_count(n, "n"), np.random.default_rng(seed)
        rounds, rest = divmod(n, pred.draws)  # every draw is used equally often, or nearly
        chosen = np.r_[np.tile(np.arange(pred.draws), rounds), rng.permutation(pred.draws)[:rest]]
        found = map_rows(
            pred, lambda p: pred.family.sample(p, rng), axis=1, draws=rng.permutation(chosen)
        )
        return found if self.labels is None else self.labels[found]

    def rescaled(self, shift: Any, scale: Any) -> "Predictive":
        """Give the predictive of `shift + scale * y`; each is a number, or one per output."""
        require_regression(self, "A change of units")
        shift = arrays.to_finite(shift, "shift").astype(np.float64)
        scale = arrays.to_finite(scale, "scale").astype(np.float64)
        if scale.min() <= 0 or any(
            a.size > 1 and a.shape != self.shape[1:] for a in (shift, scale)
        ):
            raise ValueError(
                f"shift and scale must be numbers or have shape {self.shape[1:]}, and scale must "
                f"be positive; got {shift} and {scale}."
            )
        small = {name: arrays.compact(value) for name, value in self.arrays.items()}
        moved = self.family.rescale(small, shift, scale)
        return self._replace(
            parameters={k: np.broadcast_to(moved[k], v.shape) for k, v in self.arrays.items()},
            rescoring=self.rescoring and self.rescoring.rescaled(shift, scale),
            scenarios=None if self.scenarios is None else self.scenarios.rescaled(shift, scale),
        )

    def flatten(self, y: Any) -> tuple["Predictive", np.ndarray]:
        """Give `(pred, y)` with a row for each token, pixel or output that counts, in C order.

        Padding, missing entries and whatever the model masks are left out. The new rows that came
        from one old row are not independent, so a guarantee that needs exchangeable rows no longer
        holds exactly: `ConformalRiskControl` gives one for whole sequences or images.
        """
        return flattening.flatten(self, y)

    def diagnostics(self) -> xr.Dataset:
        """Give `ess_bulk`, `ess_tail` and `r_hat` of each row's mean or class probabilities.

        Unlike weights, predictions have no symmetries to confuse these. `r_hat` is present only
        when the draws come from several Markov chains.
        """
        require_draws(self, "A convergence diagnostic")
        return groups.diagnostics(
            self, self.draw_probs if self.is_classification else self.draw_means
        )

    def to_arviz(self, y: Any = None) -> Any:
        """Give an ArviZ object, from which `from_arviz` and all analysis can recover this one.

        With `y`, it also holds `observed_data` and the pointwise `log_likelihood`.
        """
        return assemble(groups.predictive_groups(self, y))
