"""Convert the training data, and check it against the model before anything is compiled."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from bayesnets.model.bound import Model
from bayesnets.model.density import Density
from bayesnets.model.inputs import as_targets, as_tensor, check_finite, count_rows
from bayesnets.runtime.data import Batch, Stream, Table, split_pair
from bayesnets.runtime.seeds import Seed


def first_batch(loader: DataLoader) -> tuple[Any, Any]:
    """Return the inputs and targets that a loader yields first."""
    for item in loader:
        return split_pair(item)
    raise ValueError("The DataLoader is empty.")


def checked_stream(model: Model, loader: DataLoader) -> Stream:
    """Return a loader's rows, after one pass over them."""
    stream = Stream(loader, lambda x, y: _convert(model, x, y))
    _run_every_row(model, stream)
    return stream


def checked_table(model: Model, x: Any, y: Any, sample_weight: Any = None) -> Table:
    """Return rows in memory, after one pass over them."""
    rows = _convert(model, x, y)
    if sample_weight is not None:
        weight = as_tensor(sample_weight, "sample_weight").to(rows.weight)
        check_finite(weight, "sample_weight")
        if weight.shape != rows.weight.shape or weight.min() < 0 or weight.max() == 0:
            raise ValueError(
                f"sample_weight needs shape {tuple(rows.weight.shape)}, no negative values, and "
                f"not all zeros. It has shape {tuple(weight.shape)}, and runs from "
                f"{weight.min()} to {weight.max()}."
            )
        rows = rows._replace(weight=weight)
    table = Table(rows)
    _run_every_row(model, table)
    return table


def _convert(model: Model, x: Any, y: Any) -> Batch:
    inputs = model.convert(x)
    n = count_rows(inputs)
    weight = torch.ones(n, dtype=model.dtype, device=model.device)
    targets = as_targets(y, n, model.dtype, model.device)
    return Batch(inputs, targets, weight, torch.arange(n, device=model.device))


@torch.no_grad()
def _run_every_row(model: Model, data: Table | Stream) -> None:
    """Run the model with all checks on: later runs skip them, and XLA never raises."""
    density = Density(model)
    theta = density.start(Seed(0))
    for batch in data.sweep(model.rows_per_pass() if model.structure.is_additive else len(data)):
        replay = density.replay(theta, batch, validate=True)
        replay.observation.check_support()
        log_density = density.log_likelihood(replay, batch) + density.log_prior(theta, replay)
        if not log_density.isfinite():
            raise ValueError(
                "The model's log density is not finite at its starting point. Standardise x and y, "
                "and check the initial weights and any factors."
            )
