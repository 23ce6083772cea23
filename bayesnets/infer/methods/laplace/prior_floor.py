"""Keep a tuned prior from washing out the predictions.

The evidence sets the prior's precision to (parameters the rows determine) / |weights|². Rows that
a classifier is sure of have almost no curvature, so for a good fit, or for weights that were
learned from far more rows than these, that is tiny. The logits of unlikely classes then swing
freely, and one of them wins in each draw. The true posterior has no such draws: the training rows
forbid them.

A deep, wide or normalised regression network can be as vague. Its linearised form is then free to
pass through every row, and says little of any other, though the mode itself predicts them well.
"""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from bayesnets.infer.methods.laplace.evidence import Evidence
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.width import Build
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import ClassFamily

_DRAWS, _ROUNDS = 16, 4
_SLACK = 1.1  # by which the claimed squared error may exceed the folds'
_RISES = [step / 10 for step in range(150)]  # in the log of the precision


def within_held_out_error(evidence: Evidence, factors: Tensor, noise_share: float) -> Tensor:
    """Raise the prior's precision until a new row's variance is the squared error of the folds.

    For a row that was left out, that variance is the noise's over one minus the row's leverage.
    """
    for rise in _RISES:
        found = factors + factors.new_tensor([rise, 0])
        if noise_share <= _SLACK * (1 - evidence.leverage(found)):
            break
    return found


def floored(
    problem: Problem, evidence: Evidence, factors: Tensor, build: Build, kept: float
) -> Tensor:
    """Raise the prior's precision until predictions on training rows resemble the network's.

    They keep the share ``kept`` of the probability that it gives to its own first class.
    """
    found, is_washed_out = factors.clone(), False
    for _ in range(_ROUNDS if kept else 0):
        shrinkage = _shrinkage(problem, build([evidence.gaussian(found)], _DRAWS))
        is_washed_out |= shrinkage(0.5) ** -2 > 10
        if (share := shrinkage(kept)) == 1:
            break
        found[0] -= 2 * math.log(share)
    if is_washed_out:
        raised = float((found - factors)[0].exp())
        trouble = (
            "The prior that maximises the evidence would wash out this classifier's predictions, "
            f"so its precision was raised {raised:,.0f}-fold. If it was trained on more rows, "
            "pass them all."
        )
        problem.note(Finding("rise in the prior's precision", raised, "slight", trouble))
    return found


def _shrinkage(problem: Problem, result: FitResult) -> Callable[[float], float]:
    """Return a function from the first class's share to keep, to the logits' spread to allow."""
    family, outputs = Predictor(problem.model, result)(range(_DRAWS), problem.some_rows.x)
    assert isinstance(family, ClassFamily)
    logits = np.maximum(outputs["parameters"]["logits"], -1e30, dtype=float)
    centre = logits.mean(0, keepdims=True)  # the network's own, as draws are mirrored
    own = family.probs({"logits": centre})
    first = own.argmax(-1, keepdims=True)

    def share_that_keeps(kept: float) -> float:
        share = 1.0
        while True:
            probs = family.probs({"logits": centre + share * (logits - centre)})
            if not np.take_along_axis(probs, first, -1).mean() < kept * own.max(-1).mean():
                return share
            share *= 0.8

    return share_that_keeps
