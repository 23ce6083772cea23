"""A prior that favours flat functions, for a regression that is nearly a plane in many columns.

Under the default prior, the cheapest network for a plane drives a few units well into their bends,
and there are too few rows to straighten it in every direction. With small weights in the layers
that read the inputs, and larger ones after them, a slope costs the same and a bend far more.
"""

import torch
from torch import Tensor

from bayesnets.infer.copies import originals_of
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.layers import inputs_read
from bayesnets.infer.tuning.sample import sample_of
from bayesnets.model.observation import Observation

INPUT_SPREAD = "input_spread"  # where ``Posterior.info`` keeps the first layers' factor
_FEWEST_COLUMNS, _MOST_ROWS_PER_COLUMN = 4, 50
_MOST_ERROR = 0.1  # of least squares on new rows, as a share of the targets' variance
_NARROWING = 0.1


def flattening_spreads(problem: Problem) -> dict[str, float]:
    """Return a factor on the prior scale of each matrix, or none if the table is no such plane."""
    density, rows = problem.density, sample_of(problem)
    theta = problem.starts(1)[0]
    matrices = density.names(lambda site: site.is_weight and len(site.shape) > 1)
    read = {
        name: columns.cpu().double()
        for name, columns in inputs_read(density, theta, rows).items()
        if columns.shape[:-1] == rows.weight.shape
    }
    if not read or len(read) == len(matrices):
        return {}
    originals = originals_of(rows)
    counts = (rows.weight.cpu() > 0) / originals.bincount()[originals]
    columns = torch.cat(list(read.values()), 1)
    observation, share = density.replay(theta, rows).observation, len(rows.y) / len(problem.data)
    if not _is_nearly_a_plane(columns, observation, counts, share):
        return {}
    later = _NARROWING ** (-1 / (len(matrices) - len(read)))
    return {name: _NARROWING if name in read else later for name in matrices}


def _is_nearly_a_plane(
    columns: Tensor, observation: Observation, counts: Tensor, share: float
) -> bool:
    """Judge least squares by generalised cross-validation (Golub et al., 1979), on whole rows.

    They are a ``share`` of the table's.
    """
    y = observation.value
    is_known = (observation.weighted(torch.ones_like(y)) != 0).reshape(len(y), -1).all(1).cpu()
    counts = counts[is_known].double()
    x, y = (
        counts.sqrt()[:, None] * (part - counts @ part / counts.sum())
        for part in (columns[is_known], y.reshape(len(y), -1).cpu().double()[is_known])
    )
    rows = float(counts.sum())
    if rows < 2:
        return False
    fit = torch.linalg.lstsq(x, y, rcond=1e-6, driver="gelsd")
    rank = int(fit.rank)
    if not (_FEWEST_COLUMNS <= rank < rows - 1 and rows / share <= _MOST_ROWS_PER_COLUMN * rank):
        return False
    error = (y - x @ fit.solution).square().sum(0) / (1 - (rank + 1) / rows) ** 2
    return bool((error < _MOST_ERROR * y.square().sum(0)).all())
