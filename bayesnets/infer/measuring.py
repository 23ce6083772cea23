"""Measure the units of a ``BNN``'s inputs and targets, for ``fit(rescale=True)``."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from bayesnets.errors import warn
from bayesnets.infer.offsets import Offsets
from bayesnets.model.inputs import Batch, parts
from bayesnets.nn.bnn import BNN
from bayesnets.nn.likelihoods import Bernoulli, Categorical, NegativeBinomial, Poisson, StudentT
from bayesnets.nn.mixtures import GammaMixture
from bayesnets.nn.units import LOCATION_AND_SCALE, MIXTURES, Unit, Units

_MOST_NUMBERS = 2**23  # that are kept of a loader's batches
_FARTHEST = 10.0  # an input's range, in its unit: a rare flag has a tiny standard deviation
_LARGEST_OFFSET = 1e3  # in units; float32 rounds such a value by 1e-4 of one
_READS_INDICES = {"long", "int", "embedding", "embedding_bag", "one_hot"}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def units_of(model: BNN, batches: Iterable[Batch], calls: set[str], offsets: Offsets) -> Units:
    """Return the units of some float64 rows. ``calls`` are the torch functions of the network."""
    kept = _spread_over(batches)
    named = [batch.x if isinstance(batch.x, dict) else {"": batch.x} for batch in kept]
    weights, inputs = [batch.weight for batch in kept], {}
    floats = [key for key, part in named[0].items() if part.is_floating_point()]
    # A network that looks things up, and is given no integers, finds them among its floats.
    may_index = len(floats) == len(named[0]) and not _READS_INDICES.isdisjoint(calls)
    for key in floats:
        pieces = [x[key] for x in named]
        axis = _feature_axis(model.net, pieces[0])
        inputs[key] = _unit(pieces, weights, axis, partial(_of_input, may_index))
    target = _target_unit(model.likelihood, [batch.y for batch in kept], weights)
    inputs = offsets.kept_in(inputs, target)
    needs_float64 = any(map(_outgrows_float32, [*inputs.values(), *([target] if target else [])]))
    if needs_float64 and "float" in calls:
        warn(
            "Some columns lie so far from zero that float32 rounds them, and the network calls "
            ".float(), so it cannot predict in float64. Remove that call, or centre those columns."
        )
    return Units(inputs, target, needs_float64 and "float" not in calls)


def _spread_over(batches: Iterable[Batch]) -> list[Batch]:
    """Return all batches, or as many as fit in memory at even steps."""
    kept, stride = list[Batch](), 1
    for number, batch in enumerate(batches):
        if number % stride == 0:
            kept.append(batch)
            if (
                len(kept) > 16
                and len(kept) * sum(map(Tensor.numel, parts(batch.x))) > _MOST_NUMBERS
            ):
                kept, stride = kept[::2], 2 * stride
    return kept


def _feature_axis(net: nn.Module, part: Tensor) -> int | None:
    """Return the axis of columns or channels. Along time and space, all entries share a unit."""
    first = next((layer for layer in net.modules() if isinstance(layer, _CONVOLUTIONS)), None)
    if part.ndim > 2 and first and first.in_channels == part.shape[1]:
        return 1
    return part.ndim - 1 if part.ndim in (2, 3) else None


def _target_unit(likelihood: Callable, pieces: list[Tensor], weights: list[Tensor]) -> Unit | None:
    if isinstance(likelihood, Bernoulli | Categorical | Poisson | NegativeBinomial):
        return None
    first = pieces[0]
    axis = first.ndim - 1 if first.ndim in (2, 3) and first.shape[-1] > 1 else None
    measure = _without_outliers if isinstance(likelihood, StudentT) else _moments
    measure = _of_amounts if isinstance(likelihood, GammaMixture) else measure
    unit = _unit(pieces, weights, axis, measure)
    if type(likelihood) not in (*LOCATION_AND_SCALE, *MIXTURES):
        is_raw = (unit.shift.abs() > 10).any() or (unit.scale.log10().abs() > 1).any()
        if is_raw:
            warn(
                "rescale=True leaves y as it is, since it cannot tell how your own likelihood "
                "depends on the units. Unless that has a log link, scale the output inside it."
            )
        return None
    if getattr(likelihood, "scale", None):  # one noise for all targets needs one unit
        return unit._replace(scale=unit.scale.max())
    return unit


def _unit(pieces: list[Tensor], weights: list[Tensor], axis: int | None, measure: Callable) -> Unit:
    """Measure each feature along ``axis``, or all entries together."""

    def as_table(values: Tensor) -> Tensor:
        return values.reshape(-1, 1) if axis is None else values.movedim(axis, -1).flatten(0, -2)

    table = torch.cat([as_table(piece.double()) for piece in pieces])
    weight = torch.cat(
        [
            as_table(each.reshape(-1, *[1] * (piece.ndim - 1)).expand_as(piece))
            for each, piece in zip(weights, pieces, strict=True)
        ]
    )
    unit = measure(table.where(table.isfinite() & (weight > 0), torch.nan), weight)
    shape = () if axis is None else (-1, *[1] * (pieces[0].ndim - 1 - axis))
    return Unit(*(part.reshape(shape) for part in unit))


def _moments(table: Tensor, weight: Tensor) -> Unit:
    """Return the weighted mean and standard deviation of each column, without its NaNs."""
    total = (weight * table.isfinite()).sum(0)
    mean = ((weight * table).nansum(0) / total).nan_to_num()
    spread = ((weight * (table - mean).square()).nansum(0) / total).sqrt()
    # A column that is constant, but for rounding, has no spread to be its unit.
    size = mean.abs().where(mean != 0, 1.0)
    return Unit(mean, spread.where(spread > 1e-13 * mean.abs(), size))


def _of_input(may_index: bool, table: Tensor, weight: Tensor) -> Unit:
    mean, spread = _moments(table, weight)
    spread = spread.maximum((table - mean).abs().nan_to_num().amax(0) / _FARTHEST)
    is_index = (table.nan_to_num() % 1 == 0).all(0) & may_index
    return Unit(mean.where(~is_index, 0.0), spread.where(~is_index, 1.0))


def _without_outliers(table: Tensor, weight: Tensor) -> Unit:
    """Heavy tails absorb a few wild targets, which must then not set the unit of all others."""
    offsets = (table - table.nanmedian(0).values).abs()
    usual = offsets[:: 1 + offsets.numel() // _MOST_NUMBERS].nanquantile(0.9, 0)
    return _moments(table.where((offsets <= 10 * usual) | (usual == 0), torch.nan), weight)


def _of_amounts(table: Tensor, weight: Tensor) -> Unit:
    """Zero must stay zero."""
    mean = _moments(table.where(table > 0, torch.nan), weight).shift
    return Unit(torch.zeros_like(mean), mean.where(mean > 0, 1.0))


def _outgrows_float32(unit: Unit) -> bool:
    is_far = unit.shift.abs() > _LARGEST_OFFSET * unit.scale
    return bool(is_far.any() or (unit.scale.log10().abs() > 12).any())
