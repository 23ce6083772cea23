"""Ways in which a fit goes wrong that its loss does not show, as seen on its training rows.

Its draws may all be one function. A network may pass through every row and learn that there is no
noise, or take the signal for noise. And defaults suit targets of about unit size: given prices, an
optimiser stops far short of them.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Batch, Inputs
from bayesnets.model.sites import Role, Site
from bayesnets.model.symmetry import is_network
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.yardstick import gain_from_tails, left_out_errors
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import (
    Categorical,
    ClassFamily,
    CountFamily,
    Family,
    LocationScale,
    Normal,
)

ROWS = 300  # of a table, that the simple model reads
_DRAWS, _MANY_DRAWS = 16, 100
_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_COLUMNS = 8, 30, 200
_SLIGHT, _EXACT = 0.03, 0.003  # spreads, as shares of the targets'
_RAW = 10.0  # standardised targets are never this large on average


def is_table(x: Inputs) -> bool:
    """Tell whether inputs are a few numbers in each row, on which a kernel is a fair rival."""
    return (
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.ndim <= 2
        and x[0].numel() <= _MOST_COLUMNS
    )


class TrainingRows:
    """What some draws of a fit predict for ``rows``, which are drawn from ``total``."""

    def __init__(
        self, model: BoundModel, result: FitResult, rows: Batch, total: float, draws: int = _DRAWS
    ) -> None:
        self._model, self._result, self._rows, self._total = model, result, rows, total
        self._predictor, count = Predictor(model, result), result.draws.count
        taken = min(draws, count)
        self._numbers = [n * count // taken for n in range(taken)] if result.stats else range(taken)

    def check_reach(self, is_shuffled: bool) -> list[Finding]:
        """See whether targets in raw units lie far from their own predictions."""
        raw = self._rows.y
        if len(raw) < _FEWEST_ROWS or not (raw.float().abs().nanmean(0) > _RAW).any():
            return []
        if not self._is_plain or not isinstance(self._family, LocationScale):
            return []
        is_known = np.count_nonzero(~np.isnan(self._y), axis=0) >= _FEWEST_ROWS
        y, loc, scale = (
            values[..., is_known] for values in (self._y, self._at["loc"], self._at["scale"])
        )
        errors = np.abs(y - loc.mean(0))
        spread = np.sqrt((scale**2).mean(0) + loc.var(0))
        misses = np.nanmedian(errors / spread, 0)  # a sound fit gives two thirds
        if is_shuffled:  # a loader's first rows may all be alike
            usual = np.nanstd(y, 0)
            misses = np.fmax(misses, np.nanmedian(errors, 0) / np.where(usual, 1.5 * usual, np.nan))
        if not misses.size:
            return []
        error, predicted = (np.nanmedian(a[:, misses.argmax()]) for a in (errors, spread))
        trouble = (
            "This fit does not explain its own training rows: they miss their predictions by "
            f"about {error:.3g}, with a predicted spread of {predicted:.3g}. Standardise y; for "
            "a BNN, rescale=True does that and answers in your units."
        )
        return [Finding.at_most("miss of the training rows", misses.max(), 2, trouble)]

    def check_members(self) -> list[Finding]:
        """See whether the draws differ. Each number that the rows determine adds about 1 here."""
        if self._result.draws.count < 2 or not self._is_plain:
            return []
        parameters = self._between if is_table(self._rows.x) else self._parameters
        with np.errstate(all="ignore"):
            if isinstance(self._family, ClassFamily):  # sure rows would hide a difference
                spread = self._family.log_probs(parameters).var(0).max(-1)
            else:
                means, variances = self._family.moments(parameters)
                spread = means.var(0) / variances.mean(0)
                spread += variances.var(0) / variances.mean(0) ** 2  # for a model of the noise
        if not np.isfinite(spread).all():
            return []
        trouble = (
            "The draws are all but one function, so they show none of the fit's uncertainty. "
            "Use method='laplace' or 'nuts', or give an ensemble bootstrap=True."
        )
        found = self._total * spread.mean()
        finding = Finding.at_least("disagreement between draws", found, 0.02, trouble)
        if finding.problem and len(self._numbers) < min(_MANY_DRAWS, self._result.draws.count):
            # At a low rate of dropout, most draws are the same and a few carry the spread.
            more = TrainingRows(self._model, self._result, self._rows, self._total, _MANY_DRAWS)
            return more.check_members()
        return [finding]

    def check_signal(self) -> list[Finding]:
        """See whether a network explains much less than a simple model does of rows left out."""
        if not self._has_rival:
            return []
        means = self._flat(self._family.moments(self._parameters)[0]).mean(0)
        constant = np.square(self._y - self._y.mean(0))
        units = 1 if self._family.class_axes else constant.mean(0).clip(1e-30)
        constant, own = (constant / units).sum(1), (np.square(self._y - means) / units).sum(1)
        explained = 1 - own.mean() / constant.mean() if constant.any() else math.nan
        if not np.isfinite(explained):
            return []
        least, rival = -math.inf, 0.0
        if explained < 0.5:  # or else no rival could explain twice as much
            gains = (constant - (np.square(self._errors) / units).sum(1)) / constant.mean()
            rival = gains.mean()
            # The rival was the best of several tries, so it gains a little on pure noise.
            if rival > 0.15 and rival > 2.5 * gains.std() / math.sqrt(len(gains)):
                least = rival / 2
        trouble = (
            f"The fit is little better than a constant: it explains {max(explained, 0):.0%} of "
            f"the training targets' variance, where a simple model explains {rival:.0%} on rows "
            "that it has not seen. Widen the prior, train for longer, pass rescale=True, or use "
            "method='mclmc'."
        )
        return [Finding.at_least("share of the variance explained", explained, least, trouble)]

    def check_noise(self) -> list[Finding]:
        """See whether a network that can pass through its rows claims far too small an error."""
        if not (self._may_memorise and (moments := self._learned_moments())):
            return []
        loc, variance = map(self._flat, moments)
        # A few narrow members make a comb, whose teeth new rows will miss.
        noise = variance.mean(0)
        spread = np.minimum(loc.var(0), noise * (self._result.draws.count / 4) ** 2)
        claimed = np.sqrt(np.median(noise + spread, 0))
        limit = 2 * math.sqrt(max(1, self._total / len(self._rows.y)))
        # The median keeps a few wild rows from counting as everyone's noise.
        errors = self._y - np.median(self._y, 0)
        if (1.48 * np.median(np.abs(errors), 0) > limit * claimed).any():
            errors = self._errors
        ratio = (1.48 * np.median(np.abs(errors), 0) / claimed).max()
        trouble = (
            f"The learned noise has collapsed: the fit claims errors {ratio:.1f} times smaller "
            "than a simple model makes on rows that it has not seen, so its intervals are likely "
            "far too narrow. Pass validation rows, state the noise, or use method='mclmc'."
        )
        return [Finding.at_most("a simple model's error over the claimed", ratio, limit, trouble)]

    def check_confidence(self) -> list[Finding]:
        """See whether a classifier is sure of rows on which a simple model often errs."""
        is_small = self._total <= 4 * len(self._rows.y)  # or the rival would see too few rows
        if not (is_small and isinstance(self._family, ClassFamily) and self._may_memorise):
            return []
        probs = self._flat(self._family.moments(self._parameters)[0]).mean(0)
        y, left_out = self._y, self._y - self._errors
        if self._family.class_axes:
            claimed, rival = 1 - probs.max(1), y.argmax(1) != left_out.argmax(1)
        else:
            claimed, rival = np.minimum(probs, 1 - probs), (y > 0.5) != (left_out > 0.5)
        claimed, rival = claimed.mean(), rival.mean()
        limit = max(2.5 * math.sqrt(rival * (1 - rival) / len(y)), 0.45 * rival)
        trouble = (
            f"The classifier seems to have learned its rows by heart: it expects to err on "
            f"{claimed:.0%} of them, where a simple model errs on {rival:.0%} of rows that it has "
            "not seen. Check it on held-out rows; pass validation rows, or state no prior and use "
            "method='ensemble', which tunes one."
        )
        return [Finding.at_most("error rate that is not admitted", rival - claimed, limit, trouble)]

    def check_width(self) -> list[Finding]:
        """See whether draws differ more on their own rows than a simple model errs on others."""
        if not (self._has_rival and self._learns_noise) or self._result.draws.count < 2:
            return []
        errors = self._rival_variance(_SLIGHT)
        ratio = np.sqrt(self._at["loc"].var(0).mean(0) / np.where(errors, errors, math.inf)).max()
        trouble = (
            f"The predictions are needlessly vague: the draws differ {ratio:.1f} times as much as "
            "a simple model errs on rows that it has not seen. Lower any rate of dropout, or use "
            "method='laplace' or 'mclmc'."
        )
        return [Finding.at_most("spread over a simple model's error", ratio, 1.5, trouble)]

    def check_score(self) -> list[Finding]:
        """See whether the fit foretells its own rows worse than a simple model does unseen ones."""
        if not (self._has_rival and self._learns_noise):
            return []
        if not (variance := self._rival_variance(_EXACT)).all():
            return []
        y = self._y.reshape(self._parameters["loc"].shape[1:])
        by_draw = self._flat(self._family.log_prob(self._parameters, y))
        own = np.logaddexp.reduce(by_draw, 0) - math.log(len(by_draw))
        rival = -(np.square(self._errors) / variance + np.log(2 * math.pi * variance)).sum(1) / 2
        gains = ((own.sum(1) - rival) / len(variance)).clip(-10)
        least = min(-0.2, -2.5 * gains.std() / math.sqrt(len(gains)))
        trouble = (
            f"The predictions are needlessly vague: they score {-gains.mean():.2f} nats a row "
            "less on the training rows than a simple model does on rows that it has not seen. "
            "Widen the network, lower any rate of dropout, or use method='mclmc'."
        )
        if (variance <= _EXACT**2 * self._y.var(0)).any():
            trouble += " First see that no column gives y away: it follows all but exactly from x."
        return [Finding.at_least("log score over a simple model's", gains.mean(), least, trouble)]

    def check_tails(self) -> list[Finding]:
        """See whether a normal noise has to stand for errors that a few rows all but make up."""
        if not (self._has_rival and self._learns_noise and isinstance(self._family, Normal)):
            return []
        is_noisy = self._errors.std(0) > _SLIGHT * self._y.std(0)
        # In the fit's own units, since a head for the noise may know which rows those are.
        claimed = np.sqrt(np.square(self._at["scale"]).mean(0) + self._at["loc"].var(0))
        errors = (self._errors / claimed)[:, is_noisy]
        if not (errors.size and np.isfinite(errors).all()):
            return []
        gain = gain_from_tails(torch.from_numpy(errors)).max()
        trouble = (
            "The noise is far from Gaussian: a few rows make up nearly all of the error, and heavy "
            f"tails would score {gain:.1f} nats a row more. So the intervals are too wide for most "
            "rows, and far too narrow for the rest. Look for wrong values, take the logarithm of "
            "skewed columns and targets, or use the likelihood StudentT."
        )
        return [Finding.at_most("gain from heavy tails", gain, 1, trouble)]

    def _learned_moments(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the location and the squared noise for new rows, unless the noise is given."""
        if isinstance(self._family, ClassFamily | CountFamily):
            return None
        if isinstance(self._family, LocationScale):
            return (
                (self._between["loc"], self._between["scale"] ** 2) if self._learns_noise else None
            )
        means, variances = self._family.moments(self._between)
        is_usable = np.isfinite(means + variances).all() and np.ptp(variances, (0, 1)).any()
        return (means, variances) if is_usable else None

    @property
    def _may_memorise(self) -> bool:
        can_interpolate = sum(site.start.numel() for site in self._sites) >= self._total
        return can_interpolate and self._has_rival

    @cached_property
    def _learns_noise(self) -> bool:
        if not isinstance(self._family, LocationScale):
            return False
        has_site = not all(site.is_weight for site in self._sites)
        return has_site or bool(np.ptp(self._at["scale"], (0, 1)).any())

    @property
    def _sites(self) -> list[Site]:
        return [site for site in self._model.sites.values() if site.role is not Role.INDEX]

    @cached_property
    def _outputs(self) -> tuple:
        return self._predictor(self._numbers, self._rows.x)

    @property
    def _family(self) -> Family:
        return self._outputs[0]

    @cached_property
    def _parameters(self) -> dict[str, np.ndarray]:
        return _in_float64(self._outputs[1])

    @cached_property
    def _at(self) -> dict[str, np.ndarray]:
        return {name: self._flat(value) for name, value in self._parameters.items()}

    @cached_property
    def _between(self) -> dict[str, np.ndarray]:
        """The predictions for new rows: each is a row, moved as far as its nearest neighbour is."""
        x = self._rows.x
        assert isinstance(x, Tensor)
        if not self._model.shortcuts.chunks or not self._model.is_direct:
            return self._parameters  # a hand-written model may take only such values as it saw
        flat = x.reshape(len(x), -1)
        standard = (flat / flat.std(0).nan_to_num().clamp(min=1e-12)).float()
        nearest = torch.cdist(standard, standard).fill_diagonal_(math.inf).argmin(1)
        return _in_float64(self._predictor(self._numbers, (x + x[nearest]) / 2)[1])

    @property
    def _is_plain(self) -> bool:
        """Whether each target counts once: no mask, scale or factor is in play."""
        return not (self._model.terms_read_y or self._outputs[1]["terms"])

    @cached_property
    def _y(self) -> np.ndarray:
        """The targets, ``(rows, entries)``, with classes as one-hot rows."""
        y = self._rows.y.cpu().double().numpy().reshape(len(self._rows.y), -1)
        if isinstance(self._family, Categorical) and y.shape[1] == 1:
            return (y == np.arange(self._family.classes(self._parameters))).astype(float)
        return y

    @cached_property
    def _has_rival(self) -> bool:
        x, y, weight, _ = self._rows
        if not (is_network(self._model) and is_table(x) and len(y) >= _ENOUGH_ROWS):
            return False
        target_format = self._model.target_format
        is_padded = target_format and bool((y == (target_format.ignore_index or -1)).any())
        is_padded = is_padded and bool(self._family.class_axes)
        if is_padded or not (self._is_plain and weight.min() == weight.max()):
            return False
        means = self._flat(self._family.moments(self._parameters)[0])
        return means.shape[1:] == self._y.shape and bool(np.isfinite(self._y).all())

    @cached_property
    def _errors(self) -> np.ndarray:
        x = self._rows.x
        assert isinstance(x, Tensor)
        units = 1 if self._family.class_axes else self._y.std(0).clip(1e-30)
        y = torch.from_numpy(self._y / units)
        return left_out_errors(x.reshape(len(x), -1).cpu().double(), y).numpy() * units

    def _rival_variance(self, floor: float) -> np.ndarray:
        """The simple model's squared error, with a floor: exact targets would shame any fit."""
        return np.maximum(np.square(self._errors).mean(0), floor**2 * self._y.var(0))

    @staticmethod
    def _flat(values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:2], -1)


def _in_float64(outputs: dict) -> dict[str, np.ndarray]:
    return {
        name: value.astype(float) if value.dtype.kind == "f" else value
        for name, value in outputs["parameters"].items()
    }
