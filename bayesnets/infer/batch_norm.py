"""Measure batch norm's statistics for trained weights. A draw must not depend on its batch."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density

_ROWS, _BATCH = 2048, 256


def frozen_at(problem: Problem, density: Density, theta: Tensor) -> Density:
    """Return the density with batch norm's statistics fixed at what these weights give."""
    if not density.batch_statistics:
        return density
    return density.with_stored_statistics(_measured(problem, density, theta, {}))


def statistics_by_draw(
    problem: Problem, density: Density, draws: Iterable[tuple[Tensor, Mapping[str, Tensor]]]
) -> dict[str, Tensor]:
    """Return each draw's statistics, given its vector and any index, if training used batches'."""
    if not density.batch_statistics:
        return {}
    found = [_measured(problem, density, *draw) for draw in draws]
    return {name: torch.stack([draw[name] for draw in found]) for name in found[0]}


@torch.no_grad()
def _measured(
    problem: Problem, density: Density, theta: Tensor, index: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    model, seen = problem.model, 0
    statistics = {
        name: model.constants[name].clone() for pair in model.running_statistics for name in pair
    }
    for batch in problem.data.shuffled(_BATCH, problem.seed / "statistics"):
        if len(batch.y) > 1:
            seen += len(batch.y)
            density.replay(theta, batch, {**index, **statistics}, momentum=len(batch.y) / seen)
        if seen >= _ROWS:
            break
    return statistics
