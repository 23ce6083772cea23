"""Ways in which a fit goes wrong that its loss does not show, as seen on its training rows.

Its draws may all be one function. A network may pass through every row and learn that there is no
noise, or take the signal for noise. And defaults suit targets of about unit size: given prices, an
optimiser stops far short of them.
"""

import math

import numpy as np
import torch

from bayesnets.model.inputs import parts
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows, flat, is_table
from bayesnets.posterior.checks.yardstick import gain_from_tails
from bayesnets.predictive.families import (
    ClassFamily,
    CountFamily,
    LocationScale,
    NegativeBinomial,
    Normal,
)

CLAIMED_ERROR = "a simple model's error over the claimed"
_MANY_DRAWS, _FEWEST_ROWS = 100, 8
_SLIGHT, _EXACT = 0.03, 0.003  # spreads, as shares of the targets'
_LEAST_ADMITTED = 0.4
_MISSED = 0.15  # of the targets' variance
_RAW = 10.0  # standardised targets are never this large on average


def check_reach(seen: TrainingRows, is_shuffled: bool) -> list[Finding]:
    """See whether targets in raw units lie far from their own predictions."""
    raw = seen.rows.y
    if len(raw) < _FEWEST_ROWS or not (raw.float().abs().nanmean(0) > _RAW).any():
        return []
    if not seen.is_plain or not isinstance(seen.family, LocationScale):
        return []
    is_known = np.count_nonzero(~np.isnan(seen.y), axis=0) >= _FEWEST_ROWS
    y, loc, scale = (values[..., is_known] for values in (seen.y, seen.at["loc"], seen.at["scale"]))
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


def check_members(seen: TrainingRows) -> list[Finding]:
    """See whether the draws differ. Each number that the rows determine adds about 1 here."""
    if seen.result.draws.count < 2 or not seen.is_plain:
        return []
    parameters = seen.between if is_table(seen.rows.x) else seen.parameters
    with np.errstate(all="ignore"):
        if isinstance(seen.family, ClassFamily):  # sure rows would hide a difference
            spread = seen.family.log_probs(parameters).var(0).max(-1)
        else:
            means, variances = seen.family.moments(parameters)
            spread = means.var(0) / variances.mean(0)
            spread += variances.var(0) / variances.mean(0) ** 2  # for a model of the noise
    if not np.isfinite(spread).all():
        return []
    trouble = (
        "The draws are all but one function, so they show none of the fit's uncertainty. "
        "Use method='laplace' or 'nuts', or give an ensemble bootstrap=True."
    )
    found = seen.data.total_weight * spread.mean()
    finding = Finding.at_least("disagreement between draws", found, 0.02, trouble)
    if finding.problem and len(seen.numbers) < min(_MANY_DRAWS, seen.result.draws.count):
        # At a low rate of dropout, most draws are the same and a few carry the spread.
        more = TrainingRows(seen.model, seen.result, seen.rows, seen.data, seen.share, _MANY_DRAWS)
        return check_members(more)
    return [finding]


def check_signal(seen: TrainingRows) -> list[Finding]:
    """See whether a network explains much less than a simple model does of rows left out."""
    if not seen.has_equal_rival:
        return []
    constant = np.square(seen.y - seen.y.mean(0))
    variances = np.where(np.ptp(seen.y, 0), constant.mean(0), math.inf)  # nothing to explain
    units = 1 if seen.family.class_axes else variances
    constant, own = (constant / units).sum(1), (np.square(seen.y - seen.mean) / units).sum(1)
    explained = 1 - own.mean() / constant.mean() if constant.any() else math.nan
    if not np.isfinite(explained):
        return []
    least, rival = -math.inf, 0.0
    if explained < 1 - _MISSED:
        gains = (constant - (np.square(seen.rival_errors) / units).sum(1)) / constant.mean()
        rival = gains.mean()
        # The rival was the best of several tries, so it gains a little on pure noise.
        if rival > _MISSED and rival > 2.5 * gains.std() / math.sqrt(len(gains)):
            least = max(rival / 2, rival - _MISSED)
    fault = "is little better than a constant" if explained < rival / 2 else "misses a clear signal"
    trouble = (
        f"The fit {fault}: it explains {max(explained, 0):.0%} of "
        f"the training targets' variance, where a simple model explains {rival:.0%} on rows "
        "that it has not seen. Widen the prior, train for longer, pass rescale=True, or state "
        "neither a prior nor a method."
    )
    return [Finding.at_least("share of the variance explained", explained, least, trouble)]


def check_noise(seen: TrainingRows, is_held_out: bool, is_repeated: bool) -> list[Finding]:
    """See whether a network that can pass through its rows claims far too small an error.

    A claim that ``is_held_out`` was set on rows that the network had not seen, and is doubted less.
    """
    if not (seen.may_memorise and (moments := _locations_and_noise(seen))):
        return []
    if is_held_out and any(part.ndim > 2 for part in parts(seen.rows.x)):
        return []  # a network that pools a set or a window may well be far better than a kernel
    loc, variance = moments
    # A few narrow members make a comb, whose teeth new rows will miss.
    noise = variance.mean(0)
    spread = np.minimum(loc.var(0), noise * (seen.result.draws.count / 4) ** 2)
    claimed = np.sqrt(np.median(noise + spread, 0))
    limit = 2 if is_held_out else 1.5
    # The median keeps a few wild rows from counting as everyone's noise.
    errors = seen.y - np.median(seen.y, 0)
    if (1.48 * np.median(np.abs(errors), 0) > limit * claimed).any():
        errors = seen.rival_errors
    ratio = (1.48 * np.median(np.abs(errors), 0) / claimed).max()
    lenient = limit / math.sqrt(seen.share)  # the rival has seen fewer rows
    limit = _limit(seen, ratio, lenient if is_held_out else limit, lenient)
    cause, cure = "The learned noise has collapsed", "Pass validation rows, state the noise"
    if is_stated := isinstance(seen.family, LocationScale) and not seen.learns_noise:
        cause, cure = "The stated noise seems too small", "Raise it, leave it to be learned"
    cure += f", or {_sampling(seen)}"
    if is_repeated:
        cure = (
            "Copies of a row, and weights above 1, count as exact repeats of a measurement. Drop "
            "the copies, and multiply any weights w by w.sum() / (w @ w)"
        )
    if is_repeated and not (is_stated or is_held_out) and ratio <= limit:
        # Heavy tails or a head for the noise hide the collapse from the ratio.
        trouble = f"The network can pass through rows that repeat, and lose its noise. {cure}."
        return [Finding("rows that repeat", 1, "0", trouble)]
    trouble = (
        f"{cause}: the fit claims errors {ratio:.1f} times smaller than a simple model makes on "
        f"rows that it has not seen, so its intervals are likely far too narrow. {cure}."
    )
    return [Finding.at_most(CLAIMED_ERROR, ratio, limit, trouble)]


def check_residuals(seen: TrainingRows, is_held_out: bool) -> list[Finding]:
    """See whether a network has fitted a noise that it does not learn, and shows no doubt for it.

    Where a row has the leverage h, its squared residual is (1 - h)² of the noise's variance, and
    the posterior's variance is h of it. So the one plus twice the other is at least 1.
    """
    if not (isinstance(seen.family, Normal | CountFamily) and seen.may_memorise):
        return []
    if seen.learns_noise or (is_held_out and isinstance(seen.family, NegativeBinomial)):
        return []
    noise = flat(seen.family.moments(seen.parameters)[1]).mean((0, 1))
    spread = flat(seen.family.moments(seen.between)[0]).var(0).mean(0)
    admitted = np.square(seen.y - seen.mean).mean(0) + 2 * spread
    if (admitted < _LEAST_ADMITTED * noise).any():  # a noise may be stated too large
        noise = np.minimum(noise, np.square(seen.rival_errors).mean(0))
    share = (admitted / noise.clip(1e-30)).min()
    trouble = (
        "The network seems to have learned its rows' noise: their residuals and the draws' spread "
        f"make up only {share:.0%} of its variance, so new rows will miss their intervals. Narrow "
        f"the prior or leave it to be tuned, pass validation rows, or {_sampling(seen)}."
    )
    return [
        Finding.at_least("share of the noise that is admitted", share, _LEAST_ADMITTED, trouble)
    ]


def check_dispersion(seen: TrainingRows) -> list[Finding]:
    """See whether counts vary more than a network's likelihood allows, by Pearson's statistic."""
    if not (isinstance(seen.family, CountFamily) and seen.has_equal_rival):
        return []
    means, variances = map(flat, seen.family.moments(seen.parameters))
    variance = (variances.mean(0) + means.var(0)).clip(1e-30)
    own, rival = (
        (np.square(errors) / variance).clip(max=25).mean(1)
        for errors in (seen.y - seen.mean, seen.rival_errors)
    )
    # A network may pass the excess off as signal, and then its own residuals do not show it.
    terms = rival if own.mean() <= 2 < rival.mean() and seen.follows_noise else own
    limit = max(2, 1 + 2.5 * terms.std() / math.sqrt(len(terms)))
    trouble = (
        f"The counts vary {terms.mean():.1f} times as much as the fit allows, so its intervals "
        "are likely too narrow. Use the likelihood NegativeBinomial(), which learns the excess."
    )
    return [Finding.at_most("dispersion of the counts", terms.mean(), limit, trouble)]


def check_confidence(
    seen: TrainingRows, is_held_out: bool, is_repeated: bool, error_in_folds: float
) -> list[Finding]:
    """See whether a classifier is sure of rows on which a simple model often errs.

    Its own folds may show that it errs less. On few rows they are not believed, as the prior was
    shaped on those same rows.
    """
    if not (isinstance(seen.family, ClassFamily) and seen.may_memorise):
        return []
    probs, y, left_out = map(seen.by_class, (seen.mean, seen.y, seen.y - seen.rival_errors))
    weight = (y * seen.tilt).sum(-1)
    claimed = np.average(1 - probs.max(-1), weights=weight)
    rival = np.average(y.argmax(-1) != (left_out * seen.tilt).argmax(-1), weights=weight)
    # The many light rows would hide from the residuals that the few heavy ones were followed.
    is_hidden = is_repeated or seen.is_tilted
    if seen.share < 1 and not is_hidden:
        rival = min(rival, error_in_folds)
    effective_rows = len(y) * weight.mean() ** 2 / np.square(weight).mean()
    # A handful of rows in a class is no excuse for being sure of it.
    chance = min(2.5 * math.sqrt(rival * (1 - rival) / effective_rows), 0.2)
    lenient = max(chance, 0.45 * rival) if seen.share >= 0.25 else math.inf
    strict = lenient if is_held_out else chance
    if not (is_hidden or is_held_out):
        strict /= 2  # the residuals must then say so too, and they come from all the rows
    limit = strict if is_hidden else _limit(seen, rival - claimed, strict, lenient)
    trouble = (
        f"The classifier seems to have learned its rows by heart: it expects to err on "
        f"{claimed:.0%} of them, where a simple model errs on {rival:.0%} of rows that it has "
        "not seen. Check it on held-out rows; pass validation rows, or state no prior and use "
        "method='ensemble', which tunes one."
    )
    return [Finding.at_most("error rate that is not admitted", rival - claimed, limit, trouble)]


def check_width(seen: TrainingRows) -> list[Finding]:
    """See whether draws differ more, on or near their rows, than a simple model errs on others."""
    if not (seen.has_rival and isinstance(seen.family, LocationScale)) or len(seen.numbers) < 2:
        return []
    errors = np.maximum(np.square(seen.usual_forecast()[0]).mean(0), _SLIGHT**2 * seen.y.var(0))
    errors = np.where(errors, errors, math.inf)
    # A linearised network may pass through its rows, and say next to nothing between them.
    loc, scale = (flat(seen.between[name]) for name in ("loc", "scale"))
    near = np.median(loc.var(0) / np.maximum(errors, np.median(scale, 0) ** 2), 0)
    on = seen.at["loc"].var(0).mean(0) / errors if seen.learns_noise else 0
    ratio = np.sqrt(np.maximum(on, near)).max()
    trouble = (
        f"The predictions are needlessly vague: the draws differ {ratio:.1f} times as much as "
        "a simple model errs on rows that it has not seen. Lower any rate of dropout, narrow the "
        "prior or leave it to be tuned, or use method='mclmc'."
    )
    return [Finding.at_most("spread over a simple model's error", ratio, 1.5, trouble)]


def check_score(seen: TrainingRows) -> list[Finding]:
    """See whether the fit foretells its own rows worse than a simple model does unseen ones."""
    if not (seen.has_equal_rival and seen.learns_noise):
        return []
    errors, variances = seen.usual_forecast()
    variances = np.maximum(variances, _EXACT**2 * seen.y.var(0))  # or they would shame any fit
    if not variances.all():
        return []
    y = seen.y.reshape(seen.parameters["loc"].shape[1:])
    by_draw = flat(seen.family.log_prob(seen.parameters, y))
    own = np.logaddexp.reduce(by_draw, 0) - math.log(len(by_draw))
    rival = -(np.square(errors) / variances + np.log(2 * math.pi * variances)) / 2
    gains = ((own.sum(1) - rival.sum(1)) / rival.shape[1]).clip(-10)  # a joint score is one entry
    least = min(-0.2, -2.5 * gains.std() / math.sqrt(len(gains)))
    trouble = (
        f"The predictions are needlessly vague: they score {-gains.mean():.2f} nats a row "
        "less on the training rows than a simple model does on rows that it has not seen. "
        "Widen the network, lower any rate of dropout, or state neither a prior nor a method."
    )
    if (np.median(variances, 0) <= _EXACT**2 * seen.y.var(0)).any():
        trouble += " First see that no column gives y away: it follows all but exactly from x."
    return [Finding.at_least("log score over a simple model's", gains.mean(), least, trouble)]


def check_tails(seen: TrainingRows) -> list[Finding]:
    """See whether a normal noise has to stand for errors that a few rows all but make up."""
    if not (seen.has_equal_rival and seen.learns_noise and isinstance(seen.family, Normal)):
        return []
    is_noisy = seen.rival_errors.std(0) > _SLIGHT * seen.y.std(0)
    # In the fit's own units, since a head for the noise may know which rows those are.
    claimed = np.sqrt(np.square(seen.at["scale"]).mean(0) + seen.at["loc"].var(0))
    errors = (seen.rival_errors / claimed)[:, is_noisy]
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


def _sampling(seen: TrainingRows) -> str:
    """Return that cure for overfitting, which it is not while point estimates can overfit."""
    has_points = not all(site.is_latent for site in seen.model.sites.values())
    return "give every unknown a prior and " * has_points + "use method='mclmc'"


def _limit(seen: TrainingRows, value: float, strict: float, lenient: float) -> float:
    """A network may truly beat the simple model, but not by following its rows' noise."""
    return strict if strict < value <= lenient and seen.follows_noise else lenient


def _locations_and_noise(seen: TrainingRows) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each draw's location and squared noise for new rows, unless the one sets the other."""
    if isinstance(seen.family, ClassFamily | CountFamily):
        return None
    if isinstance(seen.family, LocationScale):
        return flat(seen.between["loc"]), flat(seen.between["scale"]) ** 2
    means, variances = seen.family.moments(seen.between)
    return (flat(means), flat(variances)) if np.isfinite(means + variances).all() else None
