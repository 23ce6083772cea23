"""Before any work: bind a model to its data, and refuse what a method cannot serve."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from bayesnets.errors import warn
from bayesnets.infer.feasible import may_move, search
from bayesnets.infer.last_layer import LastLayer
from bayesnets.infer.method import METHODS, Method
from bayesnets.infer.start import initial
from bayesnets.limits import check_float64
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel, bind
from bayesnets.model.inputs import Schema
from bayesnets.model.reading import NOTHING_OBSERVED
from bayesnets.model.shortcuts import FAILURES, Point, agree
from bayesnets.model.sites import Role, Site
from bayesnets.model.targets import KnownTargets
from bayesnets.nn.bnn import BNN
from bayesnets.posterior.draws import Outline
from bayesnets.runtime.data import Data, Stream, Table
from bayesnets.runtime.seeds import Seed

_NOT_A_SUM = (
    "This model cannot be minibatched: its density is not a prior plus a sum over rows, as when a "
    "prior, a factor or a row's output uses len(x) or x.mean(0)."
)
_MAKE_IT_A_SUM = "Compute such numbers beforehand, and keep factors inside the data plate."
_NOT_FINITE = (
    "The model's log density is not finite at its starting point. Standardise x and y, and check "
    "the initial weights and any factors."
)
_STATE_A_START = (
    "If only some values of a site make the data possible, begin at one, with "
    'pyro.sample(..., infer={"start": value}).'
)


def bind_checked(
    function: Callable,
    call: Call,
    device: torch.device | str | None,
    schema: Schema | None,
    constants: dict[str, torch.Tensor] | None,
    must_have_rows: bool,
    also_at: Sequence[Point] = (),
) -> BoundModel:
    """Bind a model by its rows if it has any, and else in general."""

    def by_rows(x: Any, y: Any) -> BoundModel:
        if y is None:
            raise ValueError("y is missing. It may be left out only when x is a DataLoader.")
        return BoundModel(function, x, y, device, schema, constants, also_at)

    def in_general() -> GeneralModel:
        if isinstance(function, BNN):
            raise ValueError("A BNN takes rows: pass x and y, with one array as y.")
        model = GeneralModel(function, call, device, constants, also_at)
        if call.x is not None and not model.first.observations and not model.first.factors:
            raise ValueError(f"{NOTHING_OBSERVED} Or pass the y that it observes.")
        run_every_row(model, Table.of(model, None, None))
        return model

    if must_have_rows or (isinstance(function, BNN) and call.x is not None and call.rows(function)):
        return by_rows(call.x, call.y)
    return bind(function, call, by_rows, in_general)


def outline_of(model: BoundModel, call: Call) -> Outline:
    """Return what prediction must know of the fitted call, such as which site observed ``y``."""
    if not isinstance(model, GeneralModel):
        return Outline([model.observed], model.observed, model.plates)
    seen, target = model.first.observations, None
    if (
        call.x is not None
        and isinstance(y := model.arguments[0][-1], torch.Tensor)
        and call.y is not None
    ):
        same = [
            n
            for n, o in seen.items()
            if o.value.numel() == y.numel() and agree(o.value.flatten(), y.flatten().to(o.value))
        ]
        target = same[0] if same else ""
        if target and model.reads_own_target(target):
            warn(
                f"The distribution at {target!r} is computed from the very targets that it "
                "observes, so the fit will look better than it can predict. Compute it from x, or "
                "from earlier targets only."
            )
    columns = list(map(str, call.x.columns)) if hasattr(call.x, "columns") else None
    terms, masked = {*seen, *model.first.factors}, [n for n in seen if seen[n].weight is not None]
    censored = [n for n in masked if call.y is not None and terms.intersection(model.beside(n))]
    is_closed, digests = not any(model.arguments), model.digests()
    return Outline(list(seen), target, model.plates, False, is_closed, columns, censored, digests)


def check_general(method: Method | None, sample_weight: Any, validation: Any) -> None:
    """Refuse what tells rows apart, for a model that has none."""
    able = sorted(name for name, kind in METHODS.items() if not kind.needs_rows)
    options = {
        name: getattr(method, name, None) for name in ("batch_size", "bootstrap", "adversarial")
    }
    options |= {"sample_weight": sample_weight is not None, "validation": validation is not None}
    options |= {"loss='brier'": getattr(method, "loss", None) == "brier"}
    asked = [f"method={method.name!r}"] if method and method.needs_rows else []
    asked += [name for name, is_on in options.items() if is_on]
    if asked:
        raise ValueError(
            f"{asked[0]} needs a model(x, y) of independent rows, with one observed site and only "
            f"shared, continuous latents, and this is not one. Use one of {able} on all the data."
        )


def check_model(model: BoundModel, method: Method, data: Data) -> None:
    """Refuse a model that does not suit the method, and warn of the shortcuts that it forgoes."""
    if not model.sites:
        raise ValueError(
            "The model has nothing to fit: no latent site and no trainable weight. To fit frozen "
            "weights, name them, as in BNN(..., bayesian=['*.lora_*'])."
        )
    if method.needs_float64:
        check_float64(model.device, f"method={method.name!r}")
    if not method.takes_index and any(site.role is Role.INDEX for site in model.sites.values()):
        raise ValueError(
            f"The model has an epistemic index, which {method.name!r} would mistake for an "
            "unknown to infer. Use method='enn'."
        )
    if model.shortcuts.mixes_rows:
        warn(
            "This model's output for a row depends on other rows, as with x.mean(0) or len(x). It "
            "cannot be chunked, and its predictions depend on which rows are passed together."
        )
    if not model.shortcuts.minibatches and isinstance(data, Stream):
        raise ValueError(f"{_NOT_A_SUM} {_MAKE_IT_A_SUM} Or pass arrays instead of a DataLoader.")
    batch_size = getattr(method, "batch_size", None) or len(data)
    if not model.shortcuts.minibatches and batch_size < len(data):
        message = f"{_NOT_A_SUM} So batch_size is ignored, and each step reads all rows."
        warn(f"{message} {_MAKE_IT_A_SUM}")


@torch.no_grad()
def run_every_row(
    model: BoundModel, data: Data, last: LastLayer | None = None, may_search: bool = True
) -> None:
    """Run the model with all of torch's checks on, which later runs skip.

    If the rows are impossible at the sites' start, it ``may_search`` for another to take its place.
    """
    density, priors = Density(model), []
    # A slope's random start, times a column in raw units, may overflow. ``last`` watches one pass.
    if last or not model.has_walls:  # within walls, it is the centre that other starts fall back on
        with nullcontext() if last else suppress(ValueError):
            priors = _priors_by_batch(density, initial(density, Seed(0)), data, last)
    try:
        priors = priors or _priors_by_batch(density, density.start, data, last)
    except ValueError as error:
        is_of_the_start = model.has_walls or str(error) == _NOT_FINITE
        if last or not (may_search and is_of_the_start and density.names(_is_by_hand)):
            raise
        priors = _priors_at_another_start(density, data, error)
    if not all(agree(priors[0], prior) for prior in priors):  # as later rows may reveal
        raise ValueError(f"{_NOT_A_SUM} {_MAKE_IT_A_SUM}")


def _is_by_hand(site: Site) -> bool:
    return site.is_latent and not (site.is_weight or site.is_builtin)


def _priors_at_another_start(density: Density, data: Data, error: ValueError) -> list[torch.Tensor]:
    def is_possible(theta: torch.Tensor) -> bool:
        with suppress(*FAILURES):
            return bool(_priors_by_batch(density, theta, data, None))
        return False

    may_search = isinstance(data, Table) and density.names(may_move)  # a loader is slow to reread
    if not may_search or (theta := search(density, is_possible)) is None:
        raise ValueError(f"{error} {_STATE_A_START}") from None
    density.model.begin_at(density.split(theta))
    return _priors_by_batch(density, theta, data, None)


def _priors_by_batch(
    density: Density, theta: torch.Tensor, data: Data, last: LastLayer | None
) -> list[torch.Tensor]:
    model, priors, known = density.model, [], KnownTargets()
    with model.comparable():
        for batch in data.sweep(
            model.rows_per_pass() if model.shortcuts.minibatches else len(data)
        ):
            with last.watching(data, batch) if last else nullcontext():
                replay = density.replay(theta, batch, validate=True)
            for observation in replay.observations.values():
                # With validate_args=False, Pyro's users give a Bernoulli grey pixels.
                if model.has_rows or observation.distribution._validate_args:
                    observation.check_support()
            if model.has_rows and model.target_format:
                known.add(batch.y, replay.observation.weight)
            priors.append(density.log_prior(theta, replay))
            if not (density.log_likelihood(replay, batch) + priors[-1]).isfinite():
                raise ValueError(_NOT_FINITE)
    known.check()
    return priors
