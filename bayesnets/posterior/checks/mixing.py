"""Whether Markov chains have explored the posterior: R-hat, effective draws, and their own alarms.

R-hat is split and ranked, and is the worse of that for the centre and for the spread (Vehtari et
al., 2021). What a symmetry leaves unidentified is judged by the predictions that it makes.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from bayesnets.model.bound import BoundModel
from bayesnets.model.correlated import FACTOR_SITE
from bayesnets.model.inputs import Inputs
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.symmetry import is_mixture, is_network
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import ClassFamily, LocationScale, MultivariateNormal

_R_HAT, _EFFECTIVE = 1.1, 100  # with 100 effective draws, a mean is seldom 0.3 sds off
_LOCAL_R_HAT = 2  # for chains that need only explore their own mode
_MOST_RISE = 1.1  # of their noise, from one half of a chain to the next
_FEWEST_DRAWS, _MOST_ENTRIES = 8, 256  # in a chain; of one site
_FEWEST_FOR_TAILS = 200
_MOST_UNDONE = 0.01  # an undone step is a rejection, which does no harm while it is rare
_MOST_SATURATED = 0.25
_BLUR = 0.01  # a difference in probability that is of no account
_AT_ONCE = 2**21  # numbers in one activation
_UNADJUSTED = ("mclmc", "sgld", "sghmc")
_CURE = "Raise draws and warmup, or reparametrise the model."


@torch.no_grad()
def check_chains(
    result: FitResult, model: BoundModel | None, x: Inputs | None, max_tree_depth: int | None
) -> list[Finding]:
    """Return what a sampler's statistics show, and with a model, what its draws do."""
    mixing = []
    if model and result.draws.count >= _FEWEST_DRAWS * result.chains:
        x = model.batch(None, None).x if x is None else x
        mixing = (_of_a_network if is_network(model) else _of_sites)(result, model, x)
    is_mixed = not any(finding.problem for finding in mixing)
    return mixing + _alarms(result.stats, max_tree_depth, is_mixed)


def _of_a_network(result: FitResult, model: BoundModel, x: Inputs) -> list[Finding]:
    # Such chains begin in separate modes on purpose, and need only explore their own.
    is_local = result.method in _UNADJUSTED
    seeks_drift = is_local or result.chains == 1
    predictions = _predictions(result, model, x, blurs=not seeks_drift)
    r_hat, size = _diagnosed(predictions, result.chains)
    if not len(r_hat):
        return []
    trouble, findings = _unmixed("predictions", r_hat, size), []
    if seeks_drift:
        limit = 1.2 if result.chains == 1 else _LOCAL_R_HAT  # no other mode excuses a lone chain
        findings += [Finding.at_most("median R-hat of predictions", r_hat.median(), limit, trouble)]
    if is_local:
        findings += _of_the_noise(result, model, x)
    else:
        findings += [
            Finding.at_most("R-hat of predictions", r_hat.max(), _R_HAT, trouble),
            Finding.at_least("effective draws of predictions", size.median(), 50, trouble),
        ]
    return findings


def _of_the_noise(result: FitResult, model: BoundModel, x: Inputs) -> list[Finding]:
    """Chains that began where the rows are known by heart regain their noise only slowly."""
    if not model.has_rows:
        return []
    family, outputs = Predictor(model, result)(range(result.draws.count), x)
    if not isinstance(family, LocationScale):
        return []
    levels = torch.tensor(outputs["parameters"]["scale"]).log().flatten(1).mean(1)
    if not (_diagnosed([levels], result.chains)[0] > _LOCAL_R_HAT).any():
        return []
    early, late = levels.reshape(result.chains, -1).tensor_split(2, dim=1)
    rise = (late.mean() - early.mean()).exp()
    trouble = (
        "The chains have not mixed: their noise is still rising, so the intervals may be far too "
        "narrow. Raise warmup, or begin at weights that were trained for fewer steps."
    )
    return [Finding.at_most("rise of the chains' noise", rise, _MOST_RISE, trouble)]


def _of_sites(result: FitResult, model: BoundModel, x: Inputs) -> list[Finding]:
    values = model.placed(result.values(0))
    values |= {name: values[name].reshape(site.shape) for name, site in model.sites.items()}
    has_labels = is_mixture(model, model.run(values, x))
    found = {
        repr(name): _diagnosed([draws], result.chains, each_alone=has_labels, tails=True)
        for name, draws in result.draws.stored.items()
        if name in model.sites and not (name == FACTOR_SITE and model.has_rows)
    }
    if has_labels or model.has_rows:
        predictions = _predictions(result, model, x, has_labels)
        found["predictions"] = _diagnosed(predictions, result.chains)
    worst = {name: (r.max(), size.min()) for name, (r, size) in found.items() if len(r)}
    enough = min(_EFFECTIVE, result.draws.count / 5)  # few draws were asked for on purpose
    failed = [name for name, (r, size) in worst.items() if not (r <= _R_HAT and size >= enough)]
    trouble = ""
    if failed:
        r_hat, size = torch.tensor([worst[name] for name in failed]).T
        trouble = _unmixed(", ".join(failed[:4]) + " and others" * (len(failed) > 4), r_hat, size)
    return [
        finding
        for name, (r_hat, size) in worst.items()
        for finding in (
            Finding.at_most(f"R-hat of {name}", r_hat, _R_HAT, trouble),
            Finding.at_least(f"effective draws of {name}", size, enough, trouble),
        )
    ]


def _unmixed(what: str, r_hat: Tensor, size: Tensor) -> str:
    return (
        f"The chains have not mixed: R-hat is up to {r_hat.max():.2f}, and effective draws are "
        f"down to {size.min():.0f}, for {what}. {_CURE}"
    )


def _diagnosed(
    arrays: Iterable[Tensor], chains: int, each_alone: bool = False, tails: bool = False
) -> list[Tensor]:
    """Return R-hat and effective draws of each entry that varies. Arrays have draws first.

    With ``each_alone``, draws are ranked within their chains, which may then differ in labels.
    With ``tails``, effective draws are at most twice those of the outer 5% on either side. Those
    are few if a chain was held up in a tail, which spoils a standard deviation.
    """
    flat = [array.reshape(len(array), -1) for array in arrays]
    values = torch.cat([a[:, :: 1 + a.shape[1] // _MOST_ENTRIES].cpu().double() for a in flat], 1)
    values = values[:, (values != values[0]).any(0) & values.isfinite().all(0)]
    if not values.numel():
        return [values[0], values[0]]
    pools = values.unflatten(0, (chains if each_alone else 1, -1))
    centre, spread = (
        _ranks(each).double().reshape(chains, -1, values.shape[1])
        for each in (pools, (pools - pools.median(1, keepdim=True).values).abs())
    )

    def effective(series: Tensor) -> Tensor:
        # The estimate is negative for a chain that alternates, which is better than independent.
        size = effective_sample_size(series.double())
        return torch.where(size > 0, size, len(values))

    size, count = effective(centre), pools.shape[1]
    if tails and count >= _FEWEST_FOR_TAILS:
        for is_outer in (centre < 0.05 * count, centre >= 0.95 * count):
            size = size.minimum(2 * effective(is_outer))
    return [torch.maximum(split_gelman_rubin(centre), split_gelman_rubin(spread)), size]


def _ranks(pools: Tensor) -> Tensor:
    """Rank ``(pools, draws, entries)`` along the draws.

    Ties, as of a link that saturates, are broken by lot. But where a whole draw repeats, the chain
    is stuck. Those are ordered in time, which then shows as a drift.
    """
    runs = (pools != pools.roll(1, 1)).any(2, keepdim=True).cumsum(1)
    lots = torch.from_numpy(np.random.default_rng(0).random(1 + pools.shape[1]))[runs]
    shuffle = lots.argsort(dim=1, stable=True).expand_as(pools)
    return shuffle.gather(1, pools.gather(1, shuffle).argsort(dim=1, stable=True)).argsort(1)


def _predictions(
    result: FitResult, model: BoundModel, x: Inputs, has_labels: bool = False, blurs: bool = False
) -> list[Tensor]:
    """Return what each draw predicts for some rows, or how likely it finds the observed values.

    Ranks tell a logit of -40 from one of -80, which predict the same. ``blurs`` hides that.
    """
    numbers = range(result.draws.count)
    if model.has_rows:
        family, outputs = Predictor(model, result)(numbers, x)
        parameters = outputs["parameters"]
        if blurs and isinstance(family, ClassFamily):
            return [torch.tensor(np.random.default_rng(0).normal(family.probs(parameters), _BLUR))]
        if isinstance(family, MultivariateNormal):  # entries of F Fᵀ, which no rotation changes
            factor = parameters["factor"][:, :1]
            products = [(factor * np.roll(factor, lag, -2)).sum(-1) for lag in (0, 1)]
            parameters = parameters | {"factor": np.stack(products, -1)}
        arrays = family.moments(parameters) if has_labels else parameters.values()
        return [torch.tensor(array) for array in arrays]

    fixed, one = model.placed(result.constants | result.points), torch.ones(1, device=model.device)

    def likelihoods(draw: dict[str, Tensor]) -> Tensor:
        replay = model.run(fixed | draw, x)
        terms = [observation.by_row().flatten() for observation in replay.observations.values()]
        terms += [factor.log_prob().sum()[None] for factor in replay.factors.values()]
        return torch.cat([replay.log_likelihood(one)[None], *(t[:_MOST_ENTRIES] for t in terms)])

    draws = model.placed(result.draws.take(numbers))
    sites = model.sites.keys() & draws.keys()
    draws = {name: draws[name].reshape(len(numbers), *model.sites[name].shape) for name in sites}
    try:
        at_once = max(1, _AT_ONCE // model.structure.width)
        return [torch.vmap(likelihoods, chunk_size=at_once)(draws)]
    except FAILURES:  # a branch on a value
        return [torch.stack([likelihoods({k: v[n] for k, v in draws.items()}) for n in numbers])]


def _alarms(
    stats: Mapping[str, np.ndarray], max_tree_depth: int | None, is_mixed: bool
) -> list[Finding]:
    findings = []
    if "diverging" in stats:
        count = int(stats["diverging"].sum())
        trouble = (
            f"{count} of {stats['diverging'].size} draws followed a divergent transition, so the "
            "posterior may be biased. Raise target_accept, or use a non-centred model."
        )
        findings.append(Finding.at_most("divergent transitions", count, 0, trouble))
    if "undone" in stats:
        share = stats["undone"].mean(1).max()
        trouble = (
            f"Up to {share:.0%} of a chain's steps diverged and were undone, so the posterior "
            "may be biased. Lower energy_variance, lengthen warmup, or reparametrise."
        )
        findings.append(Finding.at_most("share of steps undone", share, _MOST_UNDONE, trouble))
    if max_tree_depth and "n_steps" in stats:
        share = np.mean(stats["n_steps"] >= 2**max_tree_depth - 1)
        trouble = f"{share:.0%} of the trajectories were cut short. Raise max_tree_depth."
        # That biases nothing, so it matters only as a cause of slow mixing.
        limit = 1 if is_mixed else _MOST_SATURATED
        findings.append(Finding.at_most("share of saturated trees", share, limit, trouble))
    return findings
