"""See whether a network that was left untuned has learned its rows by heart.

A kernel on a few hundred rows is a weak rival where there are thousands, or many columns, or codes
for an embedding. To beat it by far is then only suspicious, and a trial on half of the rows settles
the matter.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesnets.errors import DivergenceError
from bayesnets.infer.method import Method
from bayesnets.infer.optimiser import Training
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.trial import rise_in_a_trial
from bayesnets.infer.unbridled import SEEK_MODES
from bayesnets.model.inputs import row_size
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows, flat, is_table
from bayesnets.predictive.families import CountFamily
from bayesnets.runtime.data import Table

_MOST_COLUMNS, _FEWEST_ROWS = 2000, 500
_LEAST_WEIGHTS_PER_ROW = 0.1
# An easier table is seldom worth a trial, unless its neighbours' residuals hint at overfitting.
_HARD = 0.5  # the rival's squared error over a constant's
_HINT = -0.07
# The variance that a fit claims, over that error. The trial trains a mode, so it says less of a fit
# that is no mode, or whose noise is set by the evidence.
_SUSPECT_IN_A_MODE, _SUSPECT = 0.8, 0.2
# Half of the rows are overfitted about twice as much as all. Fits with strong dropout, which the
# trial lacks, and fits of counts were seen to cover well up to the second.
_MOST_RISE, _LENIENT = 0.2, 0.6
_STRONG_DROPOUT = 0.099  # a tenth, however it was rounded


def check_overfitting(problem: Problem, method: Method, seen: TrainingRows) -> list[Finding]:
    """Run that trial, if no held-out row has had a say, and the fit looks too good."""
    is_unwatched = problem.start.is_fresh and not (problem.settled or problem.validation)
    if not is_unwatched or seen.result.stats or "validation_loss" in seen.result.history:
        return []
    if not (hasattr(method, "lr") and _suits_a_trial(problem, seen)):
        return []
    if not _is_suspect(seen.enlarged(problem.seed / "rows")):
        return []
    rise, training = 0.0, Training.of(method, label="trial")
    if not isinstance(problem.data, Table):  # a loader, whose rows were gathered
        training = replace(training, batch_size=problem.runner.batch_rows(problem.density, None))
        problem = replace(problem, data=seen.data)
    with suppress(DivergenceError):  # the fit itself is finished, and must not be lost
        rise = rise_in_a_trial(problem, training)
    trouble = (
        "The network seems to have learned its rows by heart, and is likely far too sure of new "
        "ones: in a trial on half of them, the loss on the others rose as it trained. Pass "
        "validation rows, or state no prior or steps and use method='ensemble', which tunes one."
    )
    rate = max(seen.result.info.get("rates", {}).values(), default=0)
    is_lenient = rate >= _STRONG_DROPOUT or isinstance(seen.family, CountFamily)
    limit = _LENIENT if is_lenient else _MOST_RISE
    return [Finding.at_most("overfitting in a trial", rise, limit, trouble)]


def _suits_a_trial(problem: Problem, seen: TrainingRows) -> bool:
    model = problem.model
    return (
        isinstance(seen.data, Table)
        and len(problem.data) >= _FEWEST_ROWS
        and model.shortcuts.minibatches
        and row_size(problem.some_rows.x) <= _MOST_COLUMNS
        and is_deep(model)
    )


def _is_suspect(seen: TrainingRows) -> bool:
    if not seen.suits_a_kernel or seen.weights_per_row < _LEAST_WEIGHTS_PER_ROW:
        return False
    result, constant = seen.result, seen.y.var(0).mean()
    is_mode = result.method in SEEK_MODES and not (result.linearised_at and seen.learns_noise)
    if not is_table(seen.rows.x, _MOST_COLUMNS):  # integers, on which a constant is the only rival
        return is_mode and _claimed(seen, seen.parameters) < _SUSPECT_IN_A_MODE * constant
    rival = np.square(seen.usual_forecast()[0]).mean()
    claimed = _claimed(seen, seen.parameters if is_mode else seen.between)
    if claimed >= (_SUSPECT_IN_A_MODE if is_mode else _SUSPECT) * rival:
        return False
    return bool(rival > _HARD * constant) or seen.neighbour_correlation < _HINT


def _claimed(seen: TrainingRows, parameters: dict[str, np.ndarray]) -> float:
    means, variances = map(flat, seen.family.moments(parameters))
    return float((variances.mean(0) + means.var(0)).mean())
