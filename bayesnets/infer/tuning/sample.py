"""The rows that a prior is shaped on: all of a small table, and some of a larger one."""

import torch
from torch import Tensor

from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, row_size
from bayesnets.model.observation import Observation

_MOST_ROWS, _MOST_NUMBERS = 12_000, 2**25


def rows_at_once(density: Density, some: Batch) -> int:
    """Return how many rows, like ``some``, are run in one pass."""
    return min(_MOST_ROWS, _MOST_NUMBERS // max(density.model.activations(1), row_size(some.x)))


def sample_of(problem: Problem) -> Batch:
    """Return as many of the table's rows, with their own weights."""
    data, size = problem.data, rows_at_once(problem.density, problem.some_rows)
    return (
        data.everything() if len(data) <= size else next(data.shuffled(size, problem.seed / "rows"))
    )


@torch.no_grad()
def all_targets(problem: Problem) -> tuple[Observation, Tensor]:
    """Return every row's targets, beside the last rows' distribution, and how much each counts."""
    density, (theta,), values, counts = problem.density, problem.starts(1), [], []
    for rows in problem.data.sweep(rows_at_once(density, problem.some_rows)):
        seen = density.replay(theta, rows).observation
        own = seen.weighted(rows.weight.new_ones(seen.distribution.batch_shape))
        values.append(seen.value)
        counts.append(own * rows.weight.view(-1, *[1] * (own.ndim - 1)))
    return Observation(seen.distribution, torch.cat(values)), torch.cat(counts)
