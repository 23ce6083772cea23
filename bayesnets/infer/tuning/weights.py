"""Give the folds rows that count about once each, whatever the user's weights stand for."""

from dataclasses import replace

from bayesnets.infer.copies import REPEATED
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.problem import Problem
from bayesnets.infer.tallies import Reading, reading_of_rows, spelled_out, warn_of_doubt
from bayesnets.infer.tuning.scope import has_classes, is_open, is_tunable, stated_noise
from bayesnets.model.inputs import Batch
from bayesnets.posterior.checks.training_rows import ROWS, columns_of, is_table
from bayesnets.posterior.checks.yardstick import left_out_errors
from bayesnets.runtime.data import Table


def with_unit_weights(problem: Problem, method: Method) -> Problem:
    """Return the problem with a mean weight of about 1, if the method is going to tune it.

    A tuned fit settles the weight of the data itself, within a range about 1. A survey's weights,
    in the thousands, would put every weight that it tries too high.
    """
    situation = problem.function, problem.density, problem.data, problem.start
    if not (problem.overfits or (problem.may_tune and is_open(*situation))):
        return problem
    rows = problem.data.everything()
    if (reading := reading_of_rows(rows)) is Reading.TALLIES:
        if tunes(method):
            return _with_rows(problem, spelled_out(rows))
        # A sampler would pay for every observation in each step.
        return replace(problem, may_tune=False) if method.samples else problem
    mean = rows.weight.sum() / rows.weight.count_nonzero()
    options = getattr(method, "steps", None), getattr(method, "batch_size", None)
    is_tuned = tunes(method) and is_tunable(problem, *options)
    if mean <= REPEATED or not is_tuned or _may_be_means(problem):
        return problem
    if reading is Reading.DOUBTFUL:
        warn_of_doubt()
    problem.settled["sample_weight_divisor"] = float(mean)
    return _with_rows(problem, rows._replace(weight=rows.weight / mean))


def _may_be_means(problem: Problem) -> bool:
    """Tell whether each target may be the mean of as many trials as its weight."""
    if has_classes(problem.function):
        return bool((problem.data.everything().y % 1 > 0).any())
    if not ((noise := stated_noise(problem.function)) and is_table(problem.some_rows.x)):
        return False
    x, y, *_ = next(problem.data.shuffled(ROWS, problem.seed / "rows"))
    # No model foretells single measurements better than their noise allows.
    errors = left_out_errors(columns_of(x), y.reshape(len(y), -1).cpu().double())
    return bool(errors.square().mean().sqrt() < noise / 2)


def _with_rows(problem: Problem, rows: Batch) -> Problem:
    problem.runner.data = Table(rows)
    return replace(problem, data=problem.runner.data)
