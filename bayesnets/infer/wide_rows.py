"""See whether a network that was left untuned has learned a wide table by heart.

In many columns, rows have no near neighbours, and a kernel on a few of them is a weak rival. To
beat it by far is then only suspicious, and a trial on half of the rows settles the matter.
"""

from contextlib import suppress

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
from bayesnets.runtime.data import Table

_FEWEST_COLUMNS, _MOST_COLUMNS, _FEWEST_ROWS = 30, 2000, 500
_LEAST_WEIGHTS_PER_ROW = 0.1
_HARD = 0.5  # the kernel's squared error over a constant's; easier tables are seldom worth a trial
# The variance that a fit claims, over that error. The trial trains a mode, so it says less of a fit
# that is no mode, or whose noise is set by the evidence.
_SUSPECT_IN_A_MODE, _SUSPECT = 0.7, 0.2
_MOST_RISE = 0.3  # half of the rows are overfitted two or three times as much as all


def check_wide_rows(problem: Problem, method: Method, seen: TrainingRows) -> list[Finding]:
    """Run that trial, if no held-out row has had a say, and the fit looks too good."""
    is_unwatched = problem.start.is_fresh and not (problem.settled or problem.validation)
    if not is_unwatched or seen.result.stats or "validation_loss" in seen.result.history:
        return []
    if not (hasattr(method, "lr") and _is_wide(problem)):
        return []
    if not _is_suspect(seen.enlarged(problem.seed / "rows")):
        return []
    rise = 0.0
    with suppress(DivergenceError):  # the fit itself is finished, and must not be lost
        rise = rise_in_a_trial(problem, Training.of(method, label="trial"))
    trouble = (
        "The network seems to have learned its rows by heart, and is likely far too sure of new "
        "ones: in a trial on half of them, the loss on the others rose as it trained. Pass "
        "validation rows, or state no prior or steps and use method='ensemble', which tunes one."
    )
    return [Finding.at_most("overfitting in a trial", rise, _MOST_RISE, trouble)]


def _is_wide(problem: Problem) -> bool:
    x, model = problem.some_rows.x, problem.model
    return (
        isinstance(problem.data, Table)
        and len(problem.data) >= _FEWEST_ROWS
        and model.shortcuts.minibatches
        and is_table(x, _MOST_COLUMNS)
        and row_size(x) >= _FEWEST_COLUMNS
        and is_deep(model)
    )


def _is_suspect(seen: TrainingRows) -> bool:
    if not seen.suits_a_kernel or seen.weights_per_row < _LEAST_WEIGHTS_PER_ROW:
        return False
    result, rival = seen.result, np.square(seen.usual_forecast()[0]).mean()
    means, variances = map(flat, seen.family.moments(seen.parameters))
    claimed = (variances.mean(0) + means.var(0)).mean()
    is_mode = result.method in SEEK_MODES and not (result.linearised_at and seen.learns_noise)
    suspect = _SUSPECT_IN_A_MODE if is_mode else _SUSPECT
    return bool(rival > _HARD * seen.y.var(0).mean() and claimed < suspect * rival)
