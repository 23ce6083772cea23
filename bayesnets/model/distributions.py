"""What the engine asks of a distribution: its shape, its core, and its support."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints


def shape_of(distribution: Distribution) -> torch.Size:
    """Return the shape of one sample."""
    return distribution.batch_shape + distribution.event_shape


def is_unconstrained(support: Any) -> bool:
    """Tell whether a support is all real numbers."""
    return elementwise(_unmixed(support)) is constraints.real


def support_of(prior: Distribution) -> constraints.Constraint:
    """Return a prior's support in a form that torch can transform to, as a mixture's is not."""
    return _unmixed(prior.support)


def elementwise(support: Any) -> Any:
    """Return the constraint on each entry of a value."""
    is_wrapped = isinstance(support, constraints.independent)
    return elementwise(support.base_constraint) if is_wrapped else support


def core_of(prior: Distribution) -> Distribution:
    """Return a distribution without its ``to_event`` wrappers."""
    return core_of(prior.base_dist) if isinstance(prior, Independent) else prior


def has_bounds(support: constraints.Constraint) -> bool:
    """Tell whether a support holds tensors, which other sites may have computed."""
    if isinstance(support, constraints.independent):
        return has_bounds(support.base_constraint)
    return any(isinstance(value, Tensor) for value in vars(support).values())


def _unmixed(support: Any) -> Any:
    if isinstance(support, constraints.independent):
        return constraints.independent(
            _unmixed(support.base_constraint), support.reinterpreted_batch_ndims
        )
    is_mixture = isinstance(support, constraints.MixtureSameFamilyConstraint)
    return _unmixed(support.base_constraint) if is_mixture else support
