"""A prior that favours a few columns, for a regression that wiggles in those and ignores the rest.

A prior that is wide enough for the wiggle would let every idle column fit the noise.
"""

import torch
from torch import Tensor

from bayesnets.infer.copies import firsts_of, places_of
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.layers import inputs_read
from bayesnets.posterior.checks.training_rows import ROWS
from bayesnets.posterior.checks.yardstick import shares_of_wiggles

_FEWEST_ROWS = 30
_FLOOR = 0.2  # of an idle column's factor; the folds can still pay for a slope in it


def column_spreads(problem: Problem) -> dict[str, Tensor]:
    """Return factors on the prior scale of each column, for the matrices that read a wiggle."""
    rows = problem.data.everything()
    y = rows.y.reshape(len(rows.y), -1).cpu().double()
    # One row at each place, or a row that is left out would be predicted by its twin.
    is_first = torch.isin(torch.arange(len(y)), firsts_of(places_of(rows)))
    is_usable = is_first & (rows.weight.cpu() > 0) & y.isfinite().all(1)
    order = torch.randperm(len(y), generator=(problem.seed / "wiggles").generator())
    if len(kept := order[is_usable[order]][:ROWS]) < _FEWEST_ROWS:
        return {}
    y = y[kept][:, (y[kept] != y[kept[0]]).any(0)]
    y, spreads = y / y.std(0), {}
    for name, x in inputs_read(problem.density, problem.starts(1)[0], rows).items():
        if x.shape[:-1] == rows.weight.shape:
            shares = shares_of_wiggles(x.cpu().double()[kept], y)
            if shares.any():
                spreads[name] = (_FLOOR**2 + shares / shares.mean()).sqrt().to(x)
    return spreads
