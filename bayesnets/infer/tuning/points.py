"""The point estimates that chains hold still, such as the layers below a Bayesian last one.

They have seen the rows, which the chains cannot know. So the chains take the residuals that are
left for the whole noise, and only the folds can tell by how much that flatters them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bayesnets.infer.optimiser import Objective, Training
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.final import Tuning
from bayesnets.infer.tuning.scores import MeanAndNoise
from bayesnets.posterior.checks.report import Finding

_MOST_FLATTERY = 1.35  # at this, 90% intervals cover under 80%


def mode_to_hold(problem: Problem, start: Tensor, training: Training) -> Tensor:
    """Return a mode of all sites, which on a small table is a tuned one."""
    tuning = Tuning.of(replace(problem, settled={}), Objective.mode(problem.density), training)
    (mode,) = tuning.minimise([start]).thetas
    if tuning.score:
        problem.settled["data_weight_of_points"] = tuning.final_weight
    if isinstance(tuning.score, MeanAndNoise):
        problem.note(_check_flattery(problem, tuning.score, mode))
    return mode


@torch.no_grad()
def _check_flattery(problem: Problem, score: MeanAndNoise, mode: Tensor) -> Finding:
    observation = problem.density.replay(mode, problem.data.everything()).observation
    residuals = torch.where(score.counts != 0, score.statistic(observation), 0.0)
    ratio = (score.level / residuals.square().mean(0).sqrt().clamp(min=1e-30)).max()
    trouble = (
        f"The weights without a prior have learned their rows: they err {ratio:.1f} times as much "
        "on rows that were held out. Chains cannot allow for that, so the intervals are likely too "
        "narrow. Give all weights a prior, or use method='ensemble'."
    )
    return Finding.at_most("held-out error over the points' own", ratio, _MOST_FLATTERY, trouble)
