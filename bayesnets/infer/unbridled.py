"""Count the weights that nothing keeps from overfitting, where no simple model can tell if they do.

That is so for a network beside group effects, or in a general model. Its latents are then fitted
to the residuals that the network has left.
"""

from torch.distributions import Distribution

from bayesnets.infer.problem import Problem
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import MOST_MEMORISED
from bayesnets.posterior.draws import FitResult

_MOST_WEIGHTS = 0.5  # for each observed number; least squares would find half the noise's variance


def check_unbridled(problem: Problem, result: FitResult) -> list[Finding]:
    """Compare the point estimates with the continuous values that they were trained on."""
    sites, rows = problem.model.sites, problem.some_rows
    is_bridled = problem.settled or problem.validation or problem.start.is_trained
    if is_bridled or result.draws.count < 2 or len(problem.data) > MOST_MEMORISED:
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


def _is_discrete(distribution: Distribution) -> bool:
    try:
        return bool(distribution.support and distribution.support.is_discrete)
    except NotImplementedError:  # a user's own need not state its support
        return False
