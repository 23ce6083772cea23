"""Run a general model at every draw, for all that ArviZ shows of its observed sites."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bayesnets.limits import check_fits
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.general.enumeration import SummingReplay
from bayesnets.model.general.replay import GeneralReplay
from bayesnets.model.general.sampling import NoiseForEachDraw
from bayesnets.model.indices import checked_indices
from bayesnets.model.observation import Observation
from bayesnets.model.sites import Role
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.function import DrawFunction
from bayesnets.posterior.general import terms_beside
from bayesnets.posterior.redrawn import recover_discrete
from bayesnets.runtime.seeds import Seed

Tables = dict[str, dict[str, Tensor]]  # by ArviZ group and site, with draws first

_NUMBERS_AT_ONCE = 2**22


def posterior_tables(model: GeneralModel, result: FitResult, sites: Sequence[str]) -> Tables:
    """Return each observed site's log-likelihood and replicate, and these further ``sites``."""
    known = {*model.first.deterministics, *model.summed_out}
    if unknown := [name for name in sites if name not in known]:
        raise ValueError(f"{unknown} are not among the model's sites, {[*result.draws, *known]}.")
    result.check_sites(model.sites, {})
    function, given = DrawFunction(model, result), model.first.given

    def one(draw: dict[str, Tensor]) -> Tables:
        replay = model.replay(GeneralReplay, function.fixed | draw, replicates={})
        scores = {n: _log_likelihood(model, replay, n) for n in replay.observations if n in given}
        if model.summed_out:  # the marginal, where there is one, gives far steadier LOO
            values = {n: v for n, v in replay.values.items() if n not in model.summed_out}
            summed = model.run(values)
            assert isinstance(summed, SummingReplay)
            marginals = {name: summed.by_plate(name) for name in scores}
            scores |= {n: m.reshape(scores[n].shape) for n, m in marginals.items() if m is not None}
        return {
            "posterior": {name: (draw | replay.deterministics)[name] for name in sites},
            "log_likelihood": scores,
            "posterior_predictive": replay.replicates,
        }

    def take(numbers: range) -> dict[str, Tensor]:
        draws = function.prepared(result.draws.take(numbers))
        return draws | (recover_discrete(model, result, numbers) if model.summed_out else {})

    return _over_draws(model, one, take, result.draws.count)


def prior_tables(model: GeneralModel, result: FitResult, count: int) -> Tables:
    """Return draws of the latents from their priors, and of the observed sites given those."""
    latents = {name for name, site in model.sites.items() if site.role is not Role.POINT}
    if flat := [n for n in latents if _is_flat(model.first.priors[n])]:
        raise ValueError(f"prior=True draws from every site, but {flat} have a flat prior.")
    values = model.placed(result.values(0))
    fixed = {n: v for n, v in values.items() if n not in latents and n not in model.summed_out}

    def one(_: dict[str, Tensor]) -> Tables:
        try:
            replay = model.replay(GeneralReplay, fixed, from_prior=True, simulates=True)
        except NotImplementedError as error:
            raise ValueError(
                "prior=True draws from every site, and one cannot be drawn from, such as a flat "
                "prior. Give it a proper one."
            ) from error
        return {
            "prior": {name: statement.value for name, statement in replay.latents.items()},
            "prior_predictive": {name: seen.value for name, seen in replay.observations.items()},
        }

    return _over_draws(model, one, lambda numbers: {"": torch.zeros(len(numbers))}, count)


def _is_flat(prior: Any) -> bool:
    """Pyro would draw from the distribution under ``mask(False)``, which only gives the support."""
    weight = Observation.of(prior, torch.zeros(()), None).weight
    return weight is not None and not weight.any()


def _log_likelihood(model: GeneralModel, replay: GeneralReplay, name: str) -> Tensor:
    """Sum over the axes of ``to_event``, but keep a first one: LOO needs targets to leave out."""
    seen = replay.observations[name]
    events = len(model.first.priors[name].event_shape) - len(seen.distribution.event_shape)
    axes = max(1, len(seen.distribution.batch_shape) - events)
    return sum(terms_beside(model, replay, name), seen.by_row(axes - 1))


@torch.inference_mode(False)  # for a model that takes derivatives
def _over_draws(model: GeneralModel, one: Callable, take: Callable, count: int) -> Tables:
    numbers = sum(seen.value.numel() for seen in model.first.observations.values())
    check_fits(16 * count * numbers, "ArviZ's groups", "Leave out the data, or keep fewer draws.")
    at_once, pieces, can_vectorise = max(1, _NUMBERS_AT_ONCE // model.structure.width), [], True
    with Seed(0).as_default(model.device), checked_indices(model.device), torch.no_grad():
        for first in range(0, count, at_once):
            draws = take(some := range(count)[first : first + at_once])
            if can_vectorise:
                try:
                    with NoiseForEachDraw():
                        pieces.append(torch.vmap(one, randomness="different")(draws))
                    continue
                except (RuntimeError, ValueError):  # a branch on a value, or a gradient
                    can_vectorise = False
            each = [one({n: v[row] for n, v in draws.items()}) for row in range(len(some))]
            pieces.append(tree_map(lambda *tensors: torch.stack(tensors), *each))
    return tree_map(lambda *tensors: torch.cat(tensors).detach(), *pieces)
