"""Whether a fit under an earlier posterior still predicts what that one did.

Under Bayes' rule, a mean moves by no more than its earlier doubt allows. A Gaussian over the
weights of a network holds only near its centre, and cannot enforce that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Inputs, take_rows
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.binding import Binding
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import flat, is_table
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.runtime.extent import rows_across

_DRAWS = 32
_SURE_SHARE = 0.25  # of invented rows; the rest may lie where there were no real ones
_DOUBTS = 4  # epistemic variances by which a mean may move


class Memory(NamedTuple):
    """Invented rows that a fit was sure of, its means there, and the squared move it allows."""

    x: Inputs
    mean: np.ndarray
    allowed: np.ndarray


def memories_of(fitted: Binding) -> list[Memory]:
    """Return one for a network with hidden layers on a table, and otherwise none."""
    result = fitted.result
    if not (result.extent and result.outline.has_rows):
        return []
    if not is_table(x := rows_across(result.extent)[0]):
        return []
    try:
        model = fitted.model_for(x)
        if not (is_deep(model) and model.shortcuts.chunks):
            return []
        mean, doubt, noise = _moments(model, result, x)
    except FAILURES:  # a network may accept only real rows
        return []
    sure = np.argsort(doubt.sum(1))[: round(_SURE_SHARE * len(mean))].tolist()
    allowed = (noise + _DOUBTS * doubt)[sure].mean(0)
    is_sound = np.isfinite(allowed).all() and allowed.all()
    return [Memory(take_rows(x, sure), mean[sure], allowed)] if is_sound else []


def check_memories(
    model: BoundModel, result: FitResult, earlier: Sequence[Memory]
) -> list[Finding]:
    """See how far the means have moved, at the rows of any earlier fit."""
    if not earlier:
        return []
    moves = [
        np.square(_moments(model, result, x)[0] - mean).mean(0) / allowed
        for x, mean, allowed in earlier
    ]
    move = np.sqrt(np.max(moves))
    trouble = (
        f"The network seems to have forgotten its earlier rows: its predictions there have moved "
        f"{move:.1f} times as far as the earlier noise and doubt allow. Fit all the rows together, "
        "with init= for speed and without as_prior; or learn in stages with bayesian='last'."
    )
    return [Finding.at_most("move from the earlier predictions", move, 1, trouble)]


def _moments(model: BoundModel, result: FitResult, x: Inputs) -> tuple[np.ndarray, ...]:
    """Return the mean, its variance over draws, and the noise's: each ``(rows, entries)``."""
    count, taken = result.draws.count, min(_DRAWS, result.draws.count)
    numbers = [n * count // taken for n in range(taken)]
    family, outputs = Predictor(model, result)(numbers, model.convert(x))
    with np.errstate(all="ignore"):
        means, variances = map(flat, family.moments(outputs["parameters"]))
        return means.mean(0), means.var(0), variances.mean(0)
