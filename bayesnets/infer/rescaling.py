"""``fit(rescale=True)``: an ordinary fit on standardised rows, and its result in their own units.

No method knows of it. The posterior's model, in ``nn/units.py``, takes and gives the user's units,
so whatever reads that model does too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Normal

from bayesnets.infer.measuring import units_of
from bayesnets.infer.method import Method
from bayesnets.infer.offsets import OUTPUT, Offsets
from bayesnets.infer.start import Start
from bayesnets.model.bound import BoundModel
from bayesnets.model.far_points import at_far_points
from bayesnets.model.general.arguments import Call
from bayesnets.model.inputs import Batch, Schema, as_tensor, count_rows
from bayesnets.model.reading import Reading
from bayesnets.model.replay import deterministic
from bayesnets.nn.bnn import BNN
from bayesnets.nn.likelihoods import NOISE
from bayesnets.nn.units import LOCATION_AND_SCALE, RESCALED, Units, with_likelihood
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.process import seeded
from bayesnets.runtime.data import Data, checked_weight
from bayesnets.runtime.extent import Extent, extent_of
from bayesnets.runtime.loaders import Loader
from bayesnets.runtime.seeds import Seed

_CPU = torch.device("cpu")
_FLOOR = -1.01  # no usual activation goes below this
_LEVEL = 0.2  # nor do its lowest values differ by this


@dataclass(frozen=True)
class Rescaling:
    """The change of units around one fit. This base changes nothing.

    Attributes
    ----------
    model, start, schema
        What to fit, from where, and how it reads ``x`` if that is known.
    """

    model: Callable
    start: Start
    schema: Schema | None

    def rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Return a user's rows as the fit is to see them."""
        return x, y

    def call(self, call: Call) -> Call:
        """Return the like for the arguments of the model."""
        return call

    def batch(self, model: BoundModel, x: Any, y: Any) -> Batch:
        """Return the like as the model's checked tensors."""
        return model.batch(*self.rows(x, y))

    def check(self, model: BoundModel, data: Data, size: int) -> None:
        """Refuse a model that these units would not suit, as ``size`` of the rows show."""

    def undone(self, result: FitResult, data: Data) -> FitResult:
        """Return the result of that fit in the user's units."""
        return result


@dataclass(frozen=True)
class _Standardising(Rescaling):
    schema: Schema
    units: Units
    extent: Extent

    def rows(self, x: Any, y: Any) -> tuple[Any, Any]:
        batch = _in_float64(self.schema, x, y)
        if target := self.units.target:
            if target.shift.ndim and batch.y.shape[1:][-1:] != target.shift.shape:
                raise ValueError(
                    f"y has shape {tuple(batch.y.shape)}, but {len(target.shift)} columns were "
                    "rescaled. Pass the same targets as in the training rows."
                )
            y = target.standardised(batch.y.double())
        return self.units.standardised(batch.x), y

    def call(self, call: Call) -> Call:
        return Call(*self.rows(*call.rows(self.model) or ()))

    @torch.no_grad()
    def check(self, model: BoundModel, data: Data, size: int) -> None:
        if type(cast(BNN, self.model).likelihood) not in LOCATION_AND_SCALE:
            return
        with seeded(0, model.device):
            rows, locs = next(data.shuffled(size, Seed(0))), []
            for distribution in at_far_points(model, model.observed, rows.x, rows.y):
                if not (distribution.loc >= _FLOOR).all():
                    return
                locs.append(distribution.loc)
        if not locs:
            return
        # A bounded correction to a baseline that the inputs give has another floor in each row.
        lowest = torch.stack(locs).amin(0)
        if (lowest.median(0).values - lowest.amin(0)).max() < _LEVEL:
            raise ValueError(
                "rescale=True centres the targets on zero, but the network's output has a floor, "
                "so it could not reach the lower ones. Remove its last activation, such as a ReLU, "
                "softplus, sigmoid or tanh. For amounts that must stay positive, then use the "
                "likelihood GammaMixture, or fit their logarithm."
            )

    def undone(self, result: FitResult, data: Data) -> FitResult:
        units, target = self.units.to_dict(), self.units.target
        info: dict[str, Any] = result.info | {"units": units}
        if target:
            result = _with_noise_times(result, target.scale)
        if target and "log_evidence" in info:  # a density of the targets
            has_zeros = getattr(cast(BNN, self.model).likelihood, "zeros", False)
            for batch in data.sweep(2**16):
                has_density = batch.y > 0 if has_zeros else batch.y.isfinite()
                terms = (has_density.cpu() * target.scale.log()).reshape(len(batch.y), -1)
                info["log_evidence"] -= float(batch.weight.cpu().double() @ terms.sum(1))
        extension = {"kind": RESCALED, "units": units, "of": result.extension}
        return replace(result, info=info, extension=extension, extent=self.extent)


def rescaling_of(
    asked: bool,
    plain: Rescaling,
    method: Method | None,
    call: Call,
    loader: Loader | None,
    sample_weight: Any,
) -> Rescaling:
    """Return the change of units that was ``asked`` for, or that a warm start brings along."""
    model, start, schema, previous = plain.model, plain.start, plain.schema, plain.start.previous
    if not isinstance(asked, bool):
        raise ValueError(f"rescale must be True or False, not {asked!r}.")
    inherited = previous.extension if previous and previous.extension else {}
    if not (asked or inherited.get("kind") == RESCALED):
        return plain
    if not isinstance(model, BNN):
        raise ValueError(
            "rescale=True needs a bn.BNN: a hand-written model's priors and constants are in the "
            "units that you chose. Leave it out, or standardise the data yourself."
        )
    is_trained = not start.is_fresh or getattr(method, "networks", None) is not None
    if model.earlier or (is_trained and inherited.get("kind") != RESCALED):
        raise ValueError(
            "rescale=True would feed other units to weights that are trained already. Leave it "
            "out, and pass the rows in the form that those weights were trained on."
        )
    x, y = call.rows(model) or (None, None)
    if x is None or y is None:
        raise ValueError("A BNN takes rows: pass x and y, with one array as y.")

    def batches(schema: Schema) -> Iterator[Batch]:
        for pair in loader.pairs() if loader else [(x, y)]:
            batch = _in_float64(schema, *pair)
            yield batch._replace(weight=checked_weight(sample_weight, batch.weight))

    if previous and schema:
        units = Units.from_dict(inherited["units"])
        previous = replace(previous, extension=inherited["of"])
        previous = _with_noise_times(previous, 1 / units.target.scale) if units.target else previous
    else:
        schema, calls, offsets = _reading_of(model, x)
        units = units_of(model, batches(schema), calls, offsets)
    if units.target and (noise := getattr(likelihood := model.likelihood, "scale", None)):
        scale = noise / float(units.target.scale.max())
        model = with_likelihood(model, replace(likelihood, scale=scale))  # type: ignore[type-var]
    extent = extent_of((batch.x, batch.y) for batch in batches(schema))
    return _Standardising(model, replace(start, previous=previous), schema, units, extent)


def _reading_of(model: BNN, x: Any) -> tuple[Schema, set[str], Offsets]:
    """Find which integers are measurements, and what the network calls. Its output may overflow."""

    def blind(output: Tensor) -> Normal:
        return Normal(deterministic(OUTPUT, output).new_zeros(len(output)), 1.0)

    reading = Reading(with_likelihood(model, blind), x, None, None, None)
    inputs = reading.schema.convert(x, reading.dtype, reading.device)
    run, rows = reading.discover(inputs, None, reading.largest_batch(inputs, None))
    return reading.schema, run.provenance.calls, Offsets(run, rows.x, reading.dtype)


def _in_float64(schema: Schema, x: Any, y: Any) -> Batch:
    """Return rows with all their digits. The fit checks the targets, once they are standardised."""
    inputs, targets = schema.convert(x, torch.float64, _CPU), as_tensor(y, "y").cpu()
    if len(targets) != count_rows(inputs):
        raise ValueError(f"x has {count_rows(inputs)} rows, but y has {len(targets)}.")
    return Batch.of(inputs, targets, torch.float64)


def _with_noise_times(result: FitResult, factor: Tensor) -> FitResult:
    def moved(sites: dict[str, Tensor]) -> dict[str, Tensor]:
        return {n: v * factor.to(v) if n == NOISE else v for n, v in sites.items()}

    tables: dict[str, Any] = {
        name: moved(getattr(result, name)) for name in ("points", "centre", "linearised_at")
    }
    draws = result.draws
    return replace(result, draws=Draws(draws.count, moved(draws.stored), draws.mixture), **tables)
