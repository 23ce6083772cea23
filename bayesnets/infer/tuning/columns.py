"""A prior that favours the columns along which a regression varies, as a Gaussian process finds.

One that is wide enough for a wiggle in some columns would let every idle column fit the noise.
"""

import math

import torch
from torch import Tensor

from bayesnets.infer.copies import firsts_of, places_of
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.layers import inputs_read
from bayesnets.infer.tuning.sample import sample_of
from bayesnets.posterior.checks.training_rows import ROWS
from bayesnets.posterior.checks.yardstick import Process

PRIOR_SCALES = "prior_scales"  # where ``Posterior.info`` keeps the factors
_FEWEST_ROWS = 30
_FLOOR = 0.1  # of an idle column's factor; the folds can still pay for a slope in it


def column_spreads(problem: Problem) -> dict[str, Tensor]:
    """Return factors on the prior scale of each column, by matrix, if they clearly differ."""
    rows = sample_of(problem)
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
            process = Process.fitted(x.cpu().double()[kept], y).by_column()
            if len(squares := (2 * process.log_rates).exp()) > 1:
                spreads[name] = (_FLOOR**2 + squares / squares.mean()).sqrt().to(x)
    return spreads


def optimism(problem: Problem) -> float:
    """Return a factor on the folds' errors, whose held-out rows helped to choose the columns.

    It is that of Akaike's (1970) final prediction error, with a parameter for each favoured column.
    """
    factors = [each for layer in problem.settled.get(PRIOR_SCALES, {}).values() for each in layer]
    if not (chosen := sum(factor > 2 * _FLOOR for factor in factors)):
        return 1.0
    share = min(chosen / len(firsts_of(places_of(problem.data.everything()))), 0.25)
    return math.sqrt((1 + share) / (1 - share))
