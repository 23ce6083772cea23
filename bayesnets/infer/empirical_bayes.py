"""Empirical Bayes: settle a model's ``pyro.param`` sites before its latents.

Chains, Laplace and IVON begin at the joint mode, which is no place for such points. There the scale
of some group effects is zero, or without limit if it multiplies them, and the noise lacks what the
effects have fitted. The ELBO bounds the marginal likelihood, which has none of these faults
(variational EM; Neal and Hinton, 1998). The bound is tight only if its Gaussian fits.
"""

from collections.abc import Iterable
from dataclasses import replace

from bayesnets.infer.approximation import MISS
from bayesnets.infer.method import Method
from bayesnets.infer.methods.ivon import IVON
from bayesnets.infer.methods.laplace import Laplace
from bayesnets.infer.methods.svi.method import SVI
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import flattened
from bayesnets.infer.whitening import FEWEST_STEPS
from bayesnets.model.sites import Site, is_unconstrained
from bayesnets.model.symmetry import is_network
from bayesnets.nn.bnn import BNN
from bayesnets.posterior.checks.report import Finding

_MOST_MISS = 0.25  # less than a guide is allowed: points move so as to hide what it leaves out


def with_points_held(problem: Problem, method: Method) -> Problem:
    """Return the problem with those sites held. A network needs that only if some are scales."""
    density, is_large = problem.density, is_network(problem.model)
    points = density.names(lambda site: not site.is_latent)
    scales = [name for name in points if _may_be_scale(density.sites[name])]
    is_needed = (scales if is_large else points) and density.latent_size
    if not (is_needed and _seeks_joint_mode(problem, method)):
        return problem
    trial = replace(problem, findings={})
    found = SVI(batch_size=getattr(method, "batch_size", None), draws=2)(trial)
    if scales:
        problem.note(_check_guide(trial.findings.values(), scales))
    theta = flattened(density, found.centre | found.points, problem.some_rows, density.start)
    # An optimiser trains a network's layers as it was told to, and batch norm follows its run.
    if density.batch_statistics or (is_large and not method.samples):
        return replace(problem, held=density.holding(scales, theta).held)
    start = replace(problem.start, anchor=density.split(theta))
    return replace(problem, held=density.holding(points, theta).held, start=start)


def _check_guide(findings: Iterable[Finding], scales: list[str]) -> Finding:
    """A Gaussian finds locations even where it misstates the spread, but not scales."""
    flaws = sum(bool(f.problem) or (f.check == MISS and f.value > _MOST_MISS) for f in findings)
    trouble = (
        f"The point estimates {scales} may be far off, since they come from a Gaussian that does "
        "not fit this posterior. Give them priors, with pyro.sample in place of pyro.param, and "
        "use method='nuts'."
    )
    return Finding.at_most("flaws of the Gaussian that set the points", flaws, 0, trouble)


def _may_be_scale(site: Site) -> bool:
    is_of_a_layer = site.is_weight and site.name.endswith(("weight", "bias"))
    return not is_of_a_layer and (site.start.numel() == 1 or not is_unconstrained(site.support))


def _seeks_joint_mode(problem: Problem, method: Method) -> bool:
    start = problem.start
    if start.is_trained or start.resumes_0_1 or not problem.model.structure.is_repeatable:
        return False
    if isinstance(problem.function, BNN):  # it has no group effects, and its points are tuned
        return False
    if isinstance(method, Laplace | IVON):  # a short run never gets there
        return method.steps is None or method.steps >= FEWEST_STEPS
    return method.samples
