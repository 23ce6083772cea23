"""The curvature of everything but the likelihood: priors and factors."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from bayesnets.model.density import Density
from bayesnets.model.sites import core_of, is_unconstrained


def diagonal_precisions(density: Density) -> dict[str, Tensor]:
    """Return the precision of each site whose entries have fixed, independent priors on the line.

    A prior that is not Normal counts as the Normal of its variance, or else of its scale. Its own
    curvature will not do: Laplace's is zero, and Student's is negative in the tails.
    """
    precisions = {}
    for name, prior in density.model.shortcuts.fixed_priors.items():
        core = core_of(prior)
        if name not in density.sites or core.event_shape or not is_unconstrained(core.support):
            continue
        variance = torch.as_tensor(getattr(core, "scale", torch.nan)).to(density.device) ** 2
        with suppress(NotImplementedError):
            variance = torch.where(core.variance.isfinite(), core.variance, variance)
        if variance.isfinite().all():
            precisions[name] = 1 / variance.detach()
    return precisions


@torch.enable_grad()
def curvature_of(term: Callable[[Tensor], Tensor | float], theta: Tensor, index: Tensor) -> Tensor:
    """Return the negative Hessian of a log density in some entries of ``theta``."""
    hessian = torch.autograd.functional.hessian(
        lambda entries: torch.as_tensor(term(theta.index_put((index,), entries))), theta[index]
    )
    return -hessian.double()


def positive_part(matrix: Tensor) -> Tensor:
    """Drop the directions in which a symmetric matrix curves the wrong way."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=0) @ vectors.T
