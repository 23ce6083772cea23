"""Notice where single precision has rounded away what a fit needs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Binomial
from torch.utils._pytree import tree_flatten, tree_leaves

from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.scope import has_counts
from bayesnets.model.bound import BoundModel
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.inputs import as_tensor, count_rows, take_rows
from bayesnets.model.observation import Observation
from bayesnets.model.replay import Replay
from bayesnets.model.symmetry import is_network
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult
from bayesnets.process import seeded
from bayesnets.runtime.data import Table

_LARGE = 1e4  # a count of this size has terms that round by a hundredth of a nat
_SMALL = 1e-7  # a gradient holds the fourth power of a noise, which soon underflows
_MOST_EVENTS = 0.05  # that a row may be expected to gain
_ROWS, _MOST_NUMBERS = 256, 2**20  # that are looked at
_SUSPECT = 2e-6  # rounding, in a column's sd; a mean some hundred sds from zero has that much
_MOST_CHANGE = 0.5  # nats in a row; rounding then makes up a fiftieth of the noise's variance
_DOUBLE = "call torch.set_default_dtype(torch.float64) before you build the model"
_CPU = torch.device("cpu")


def advice_on_precision(problem: Problem) -> str:
    """Return sentences to add to a complaint, or none."""
    model = problem.model
    if model.dtype == torch.float64 or (is_network(model) and not has_counts(problem.function)):
        return ""
    observed = [problem.some_rows.y]
    if isinstance(model, GeneralModel):
        observed = [each.value for each in model.first.observations.values()]
    sizes = [float(y.float().nan_to_num(0, 0, 0).abs().max()) for y in observed if y.numel()]
    if _SMALL < (largest := max(sizes, default=0)) < _LARGE or not largest:
        return ""
    return (
        f" The data reach {largest:.2g}, so rounding in single precision may be the cause: "
        f"{_DOUBLE}."
    )


@torch.no_grad()
def check_rare_events(problem: Problem, result: FitResult) -> list[Finding]:
    """See whether torch has raised a binomial's probability to the precision of its floats."""
    model = problem.model
    if model.dtype == torch.float64 or is_network(model):
        return []
    rows = problem.data.rows if isinstance(problem.data, Table) else problem.some_rows
    if model.shortcuts.minibatches:
        rows = rows.take(slice(None, None, math.ceil(len(rows.y) / _ROWS**2)))
    elif isinstance(model, GeneralModel) and not _binomials(model.first.observations):
        return []
    with seeded(0, model.device):
        replay = model.run(model.placed(result.values(0) | result.centre), rows.x, rows.y)
    added = [_events_added(each) for each in _binomials(replay.observations)]
    trouble = (
        "A Binomial was given probs within 1e-7 of 0 or 1, which torch rounds to that. With so "
        f"many trials, it biases the fit and its predictions. Pass logits instead, or {_DOUBLE}."
    )
    check = "events that rounding adds to a row"
    return [Finding.at_most(check, max(*added, 0), _MOST_EVENTS, trouble)] if added else []


@torch.no_grad()
def check_rounding(model: BoundModel, call: Call, result: FitResult) -> list[Finding]:
    """See whether the model gets its data rounded, and its fit would feel one step of that."""
    exact, seen = _both_forms(model, call)
    leaves, form = tree_flatten(seen)
    suspects = {
        n: columns
        for n, (whole, leaf) in enumerate(zip(tree_leaves(exact), leaves, strict=False))
        if isinstance(leaf, Tensor) and (columns := _rounded_columns(whole)).any()
    }
    if not suspects:
        return []
    values = model.placed(result.values(0) | result.centre)

    def terms(change: Callable[[Tensor], Tensor]) -> Tensor:
        changed = list(leaves)
        for n, columns in suspects.items():
            leaf = leaves[n]
            changed[n] = change(leaf).to(leaf).where(columns.to(leaf.device), leaf)
        with seeded(0, model.device):
            observations = _run(model, values, form.unflatten(changed)).observations.values()
        return torch.cat([each.by_row().flatten() for each in observations])

    try:
        own, rounded, nudged = terms(torch.clone), terms(_half_rounded), terms(_nudged)
    except Exception:  # the model's own, as when they are keys, or must keep their order
        return []
    if not own.equal(rounded):  # the model reads all their digits
        return []
    trouble = (
        "Some of the data lie so far from zero, as dates do, that single precision rounds away "
        f"digits that matter to this fit. Subtract their origin first, or {_DOUBLE}. A BNN takes "
        "them with rescale=True."
    )
    change = (nudged - own).nan_to_num().square().mean().sqrt()
    return [Finding.at_most("effect of the data's rounding", change, _MOST_CHANGE, trouble)]


def _binomials(observations: Mapping[str, Observation]) -> list[Observation]:
    found = (each for each in observations.values() if each.value.numel())
    return [each for each in found if isinstance(each.distribution, Binomial)]


def _events_added(observation: Observation) -> float:
    """Count them where the logits lie at torch's limit, as those that a model gave would not."""
    labels = observation.distribution
    least = torch.finfo(labels.probs.dtype).eps
    is_clamped = (labels.logits.abs() + math.log(least)).abs() < 1e-4
    raised = is_clamped * (least - torch.minimum(labels.probs, 1 - labels.probs))
    return float(observation.weighted(labels.total_count * raised).max())


def _both_forms(model: BoundModel, call: Call) -> tuple[Any, Any]:
    """Return the data with all their digits, and as the model gets them."""
    if isinstance(model, GeneralModel):
        exact = call.arguments(model.function, _CPU, torch.float64, (np.ndarray, Tensor))
        return exact, model.arguments
    x, y = call.rows(model.function) or (None, None)
    x, y = model.schema.convert(x, None, None), as_tensor(y, "y")
    some = slice(None, None, math.ceil(count_rows(x) / _ROWS) if model.shortcuts.chunks else 1)
    exact = take_rows(x, some), y[some]
    return exact, model.batch(*exact)[:2]


def _run(model: BoundModel, values: dict[str, Tensor], data: Any) -> Replay:
    if isinstance(model, GeneralModel):
        call, data = Call(args=data[0], kwargs=data[1]), ()
        model = GeneralModel(model.function, call, model.device, model.constants, also_at=None)
    return model.run(values, *data)


def _rounded_columns(values: Any) -> Tensor:
    """Tell which columns lose digits that may matter."""
    if not isinstance(values, Tensor) or values.is_sparse or values.is_complex() or not values.ndim:
        return torch.tensor(False)
    values = values[:: 1 + values.numel() // _MOST_NUMBERS].cpu().double()
    values = values.where(values.isfinite(), torch.nan)
    error = (values - values.float()).square().nanmean(0)
    variance = (values - values.nanmean(0)).square().nanmean(0)
    return (error > _SUSPECT**2 * variance) & (variance > 0)


def _half_rounded(values: Tensor) -> Tensor:
    """Round every other row. Keys that were all rounded alike would still match."""
    changed = values.clone()
    changed[::2] = values[::2].float()
    return changed


def _nudged(values: Tensor) -> Tensor:
    """Move each row to a neighbouring single, up and down in turn."""
    signs = 1 - 2 * (torch.arange(len(values), device=values.device) % 2)
    return values.float().nextafter(math.inf * signs.float().view(-1, *[1] * (values.ndim - 1)))
