"""A result joined to its model, which is inspected at the first use and kept for later ones."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bayesnets.errors import warn
from bayesnets.model.bound import BoundModel
from bayesnets.model.frozen import checksums
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel, bind
from bayesnets.model.inputs import Inputs, count_rows
from bayesnets.model.modules import users_name
from bayesnets.options import check_choice
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.general import predict_site
from bayesnets.posterior.prediction import Predictor
from bayesnets.posterior.wild_values import warn_of_wild_values
from bayesnets.process import own_default_device

if TYPE_CHECKING:  # it brings xarray, which a fit need not wait for
    from bayesnets.predictive.predictive import Predictive

Place = BoundModel | torch.device | str | None  # the model as it was fitted, or just its device

_ENOUGH_ROWS = 32  # for adopted draws, whose first rows may be too few to compare shortcuts on


@singledispatch
def extend(model: Callable, kind: str, **options: Any) -> Callable:
    """Return the model with what a method adds to it. ``bayesnets.nn`` registers ``BNN``."""
    raise ValueError(
        f"A {kind} is added to a network's output, so the model must be a bn.BNN. "
        "A hand-written model does not say which of its values is that output."
    )


@singledispatch
def centred(model: Callable, centres: Mapping[str, torch.Tensor]) -> Callable:
    """Return the model with priors around these weights. ``bayesnets.nn`` registers ``BNN``."""
    return model


@singledispatch
def prior_from(model: Callable, fitted: "Binding") -> Any:
    """Return a fit as the prior of a later one. ``bayesnets.nn`` registers ``BNN``."""
    raise ValueError("as_prior gives a prior over a network's weights, so it needs a bn.BNN's fit.")


def extended(model: Callable, extension: Mapping[str, Any] | None) -> Callable:
    """Return the function that a method fits: the user's model, or an extension of it."""
    return model if extension is None else extend(model, **extension)


class Binding:
    """All that a posterior learns by being used. None of it changes an answer.

    Attributes
    ----------
    schema, device
        How the model reads its input, and where it runs; None until that is known.
    """

    def __init__(self, function: Callable, result: FitResult, place: Place) -> None:
        self.function, self.result, self.schema = function, result, result.schema
        self._model = place if isinstance(place, BoundModel) and place.has_rows else None
        self.device = place.device if isinstance(place, BoundModel) else place
        self._programs: dict = {}
        self._checksums = checksums(result.constants)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_programs": {}}

    def fitted_function(self) -> Callable:
        """Return the model with all that the fit added to it."""
        return extended(centred(self.function, self.result.prior_centres), self.result.extension)

    def check_frozen(self) -> None:
        """Refuse to go on if the frozen weights, which the user's module shares, have changed."""
        now = checksums(self.result.constants)
        if changed := [name for name, sums in self._checksums.items() if now[name] != sums]:
            raise ValueError(
                "The network's frozen weights have changed since the fit, "
                f"{users_name(changed[0])!r} among them, and a posterior keeps no copy. Put them "
                "back, or fit again. To go on training a network or to merge an adapter, use a "
                "copy.deepcopy of it."
            )

    def model_for(self, x: Any) -> BoundModel:
        """Return the inspected model, after checking that the draws are its own."""
        self.check_frozen()
        model, result = self._model, self.result
        if model and result.method == "adopted" and model.rows_checked < _ENOUGH_ROWS:
            model = model if count_rows(model.convert(x)) <= model.rows_checked else None
        if model is None:
            model = BoundModel(self.fitted_function(), x, device=self.device, schema=self.schema)
            if not result.info.get("row_wise", True):  # which a few new rows might not reveal
                dropped: dict[str, Any] = {
                    "chunks": False,
                    "minibatches": False,
                    "mixes_rows": True,
                }
                model.shortcuts = replace(model.shortcuts, **dropped)
            result.check_sites(model.sites, model.constants)
            self._model, self.schema = model, model.schema
        return model

    def model_of(self, call: Call, observed: str | None = None, by_rows: bool = True) -> BoundModel:
        """Return the model bound to a call: by rows if it was fitted so, and else in general."""
        outline, function = self.result.outline, self.fitted_function()
        if outline.columns and hasattr(call.x, "columns"):
            if sorted(map(str, call.x.columns)) != sorted(outline.columns):
                raise ValueError(
                    f"x has columns {list(call.x.columns)}, but the model was fitted on "
                    f"{list(outline.columns)}. Pass exactly those."
                )
            by_name = {str(column): column for column in call.x.columns}
            call = call._replace(x=call.x[[by_name[name] for name in outline.columns]])

        def in_general(call: Call = call) -> GeneralModel:
            self.check_frozen()
            if self.schema and call.x is not None:
                rows = self.model_for(call.x)
                call = call._replace(x=rows.convert(call.x))
            options: dict[str, Any] = {"device": self.device, "also_at": None}
            known = [*outline.observed, *([observed] if observed else [])]
            model = GeneralModel(function, call, observed=known, **options)
            last = [name for name in [*model.first.latents][-1:] if name not in self.result.draws]
            if last and self.result.method == "adopted" and not model.first.observations:
                return GeneralModel(function, call, observed=last, **options)
            return model

        if not (by_rows and outline.has_rows):
            return in_general()
        if self.schema and (rows := call.rows(function)):
            return self.model_for(rows[0])
        return bind(function, call, lambda x, y: self.model_for(x), in_general)

    def predict_site(
        self,
        model: GeneralModel,
        observed: str | None,
        redraw: Collection[str] | None,
        draws: int | None,
        sites: Sequence[str],
        lacks_y: bool,
    ) -> "Predictive":
        """Return the predictive of one observed site of a general model."""
        from bayesnets.predictive.terms import Rescoring

        names = list(model.first.observations)
        name = observed or self.result.outline.target or (names[0] if len(names) == 1 else None)
        if name not in names:
            raise ValueError(
                f"Say which site to predict: observed must be one of {names}, not {observed!r}."
                if names
                else "The model has no observed site, so there is nothing to predict."
            )
        numbers, chains = self.chosen(draws)
        pred = predict_site(model, self.result, numbers, str(name), redraw, sites, chains)
        if lacks_y and name in self.result.outline.censored:
            terms = partial(self._site_terms, numbers, str(name), redraw)
            rescoring = Rescoring(_as_arrays(model.arguments[0][0]), terms)
            return pred._replace(terms={}, rescoring=rescoring)
        return pred

    def predict_new(
        self,
        model: BoundModel,
        x: Inputs,
        draws: int | None = None,
        sites: Sequence[str] = (),
        engine: str = "eager",
        is_screened: bool = False,
    ) -> "Predictive":
        """Predict a user's rows, and warn of what would mislead. An estimator screens its own."""
        if model.shortcuts.mixes_rows:
            warn(
                "This model's output for a row depends on the other rows, as with x.mean(0) or "
                "len(x). Rows are predicted in one piece, and the result depends on which are "
                "passed together."
            )
        pred, result = self.predict(model, x, draws, sites, engine), self.result
        is_watched = pred.is_classification and not is_screened
        if is_watched and result.extent and result.method != "adopted":  # with example rows alone
            warn_of_wild_values(x, result.extent, model.schema)
        return pred

    @own_default_device()
    def predict(
        self,
        model: BoundModel,
        x: Inputs,
        draws: int | None = None,
        sites: Sequence[str] = (),
        engine: str = "eager",
    ) -> "Predictive":
        """Return the predictive of converted rows; ``Posterior.predict`` explains the options."""
        from bayesnets.predictive.predictive import Predictive
        from bayesnets.predictive.store import Source, Store
        from bayesnets.predictive.terms import Rescoring

        check_choice(engine, "engine", ("eager", "compiled"))
        numbers, chains = self.chosen(draws)
        predictor, outputs = self._predictor(model, engine, sites), dict[str, Any]()
        if deferred := predictor.outline(numbers, x):
            family, outline = deferred
            source = Source(_as_arrays(x), partial(self._parameters, numbers, engine))
            outputs["parameters"] = Store(outline, source)
        else:
            family, outputs = predictor(numbers, x)
        if model.terms_read_y:
            outputs["rescoring"] = Rescoring(_as_arrays(x), partial(self._terms, numbers))
        return Predictive(family, chains=chains, target_format=model.target_format, **outputs)

    def _predictor(self, model: BoundModel, engine: str, sites: Sequence[str] = ()) -> Predictor:
        programs = self._programs if engine == "compiled" else None
        return Predictor(model, self.result, sites, programs)

    def _parameters(
        self, numbers: Sequence[int], engine: str, inputs: dict[str, Any], step: int
    ) -> Iterator[dict]:
        """Yield the likelihood's parameters for these rows, a few draws at a time."""
        with own_default_device():
            model = self.model_for(x := inputs.get("", inputs))
            predictor, x = self._predictor(model, engine), model.convert(x)
        for first in range(0, len(numbers), step):
            with own_default_device():
                _, outputs = predictor(numbers[first : first + step], x)
            yield outputs["parameters"]

    def chosen(self, draws: int | None) -> tuple[Sequence[int], int]:
        """Return the numbers of that many draws, and how many chains they pool."""
        result, total = self.result, self.result.draws.count
        if draws is None or draws == total:
            return range(total), result.chains
        if not isinstance(draws, int | np.integer) or not 1 <= draws <= total:
            raise ValueError(f"draws must be from 1 to the posterior's {total}, not {draws!r}.")
        # Draws from a mixture take turns already, so a stride could skip components.
        is_chain = bool(result.stats) or result.method == "adopted"
        numbers = [n * total // draws for n in range(draws)] if is_chain else range(draws)
        return numbers, 1 if draws % result.chains else result.chains

    @own_default_device()
    def _terms(self, numbers: Sequence[int], inputs: dict[str, Any], y: np.ndarray) -> dict:
        """Return the masks, scales and factors of these rows, given their targets."""
        model = self.model_for(x := inputs.get("", inputs))
        like, targets = model.target, torch.tensor(y, device=model.device)
        if {targets.shape[1:], like.shape[1:]} == {(), (1,)}:
            targets = targets.reshape(len(targets), *like.shape[1:])
        is_whole = not like.is_floating_point() and bool((targets % 1 == 0).all())
        targets = targets.to(like.dtype if is_whole else model.dtype)
        return Predictor(model, self.result)(numbers, model.convert(x), targets)[1]["terms"]

    @own_default_device()
    def _site_terms(
        self, numbers: Sequence[int], name: str, redraw: Any, inputs: dict[str, Any], y: np.ndarray
    ) -> dict:
        """Return the like for a site of a general model."""
        if self.result.outline.target != name:
            raise ValueError(
                f"Which rows of {name!r} are censored or masked is part of y, which predict(x) "
                "did not see. To score them, use predict(args=(x, y))."
            )
        model = self.model_of(Call(inputs.get("", inputs), y), name)
        assert isinstance(model, GeneralModel)
        return predict_site(model, self.result, numbers, name, redraw, ()).terms


def _as_arrays(x: Any) -> dict[str, np.ndarray]:
    """Return a copy of the inputs for a predictive to keep, since the user may overwrite theirs."""
    inputs = x if isinstance(x, dict) else {"": x}
    return {name: torch.as_tensor(part).numpy(force=True).copy() for name, part in inputs.items()}
