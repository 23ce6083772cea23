"""Count the weights that nothing keeps from overfitting, where no simple model can tell if they do.

That is so for images, tokens or many columns, beside group effects, and in a general model. The
noise and any other latents are then fitted to the residuals that the network has left.
"""

import numpy as np
from torch.distributions import Distribution

from bayesnets.infer.problem import Problem
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows
from bayesnets.posterior.draws import FitResult

_MOST_WEIGHTS = 0.5  # for each observed number; least squares would find half the noise's variance
_LEAST_NOISE = 0.25  # of the targets' variance; a network that leaves as much has memorised little
SEEK_MODES = ("map", "laplace", "ensemble", "swag", "dropout")


def check_unbridled(problem: Problem, result: FitResult) -> list[Finding]:
    """Compare the point estimates with the continuous values that they were trained on."""
    sites, rows = problem.model.sites, problem.some_rows
    if _is_bridled(problem, result) or result.draws.count < 2:
        return []
    weights = sum(sites[name].start.numel() for name in result.points if not sites[name].is_latent)
    if not (weights and is_deep(problem.model)):
        return []
    observed = problem.density.replay(problem.density.start, rows).observations.values()
    seen = sum(site.value.numel() for site in observed if not _is_discrete(site.distribution))
    if not (numbers := seen * len(problem.data) / len(rows.y)):
        return []
    trouble = (
        f"{weights:,} weights have no prior, for {numbers:,.0f} observed numbers. They can learn "
        "those by heart, and then the noise and all intervals are far too small. Check the fit on "
        "held-out rows; give the weights priors, or use a smaller network."
    )
    check = "weights without a prior, for each number"
    return [Finding.at_most(check, weights / numbers, _MOST_WEIGHTS, trouble)]


def check_unmeasured_noise(problem: Problem, seen: TrainingRows) -> list[Finding]:
    """See whether a small noise rests only on rows that a mode can pass through, prior or not."""
    is_mode = seen.result.method in SEEK_MODES and is_deep(seen.model)
    if not is_mode or _is_bridled(problem, seen.result):
        return []
    if seen.has_rival or not seen.learns_noise or seen.weights_per_row < seen.y.shape[1]:
        return []
    noise, variance = np.square(seen.at["scale"]).mean(), np.ma.masked_invalid(seen.y).var(0).mean()
    if not variance:
        return []
    trouble = (
        "The network has enough weights to pass through its rows, and its small noise was learned "
        "on those alone. Its intervals are likely far too narrow. Pass validation rows, leave the "
        "prior to be tuned, or use method='svi'."
    )
    check = "noise that no held-out row measured"
    return [Finding.at_least(check, noise / variance, _LEAST_NOISE, trouble)]


def _is_bridled(problem: Problem, result: FitResult) -> bool:
    is_held_out = problem.settled or problem.validation or "validation_loss" in result.history
    return bool(is_held_out or problem.start.is_trained)


def _is_discrete(distribution: Distribution) -> bool:
    try:
        return bool(distribution.support and distribution.support.is_discrete)
    except NotImplementedError:  # a user's own need not state its support
        return False
