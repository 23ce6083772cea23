"""Weigh several targets against each other, since one weight of the data must serve them all.

A precise target wants a far greater weight than a noisy one. Over tables of one target, the folds'
choice is roughly inverse to the noise's standard deviation, which a simple model can foretell.
"""

from dataclasses import replace

import torch

from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.scores import MeanAndNoise
from bayesnets.posterior.checks.training_rows import ROWS, columns_of, is_table
from bayesnets.posterior.checks.yardstick import left_out_errors

_MOST_TARGETS, _FEWEST_ROWS = 8, 30
_LEAST_ERROR = 0.03  # as a share of a target's spread


def balanced(score: MeanAndNoise, problem: Problem) -> MeanAndNoise:
    """Return the score with an emphasis on each target, whose geometric mean is 1."""
    rows = next(problem.data.shuffled(ROWS, problem.seed / "rows"))
    if not (1 < score.variance.numel() <= _MOST_TARGETS and is_table(rows.x)):
        return score
    x, y = columns_of(rows.x), rows.y.reshape(len(rows.y), -1).cpu().double()
    is_known = (score.counts[rows.row] != 0).reshape(y.shape).cpu()
    if is_known.sum(0).min() < _FEWEST_ROWS:
        return score
    squares = [
        left_out_errors(x[kept], target[kept, None]).square().mean()
        for target, kept in zip(y.T, is_known.T, strict=True)
    ]
    errors = torch.stack(squares).to(score.variance).view_as(score.variance) / score.variance
    logs = errors.sqrt().clamp(_LEAST_ERROR, 1).log()
    return replace(score, emphasis=(logs.mean() - logs).exp())
