"""The ends of a likelihood's support, where they are computed and so may move with a site.

Torch leaves those to its argument checks, which a fit skips. Beyond them, a formula such as
Pareto's or a shifted exponential's goes on rising, and a fit would follow it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import TransformedDistribution

from bayesnets.model.sites import acts_as, core_of


def margin_of(distribution: Any, value: Tensor, is_base: bool = False) -> Tensor | None:
    """Return how far inside each such end the entries lie, ends first; None if there is none."""
    is_plain = getattr(type(distribution), "support", None) is TransformedDistribution.support
    if is_plain and acts_as(distribution, TransformedDistribution):  # its support hides the base's
        base = core_of(distribution.base_dist)
        if not (isinstance(base, TransformedDistribution) or _ends(base)):
            return None
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        return margin_of(base, value, is_base=True)
    ends = _ends(distribution)
    margins = [side * (value - end) for side, end in ends if is_base or isinstance(end, Tensor)]
    return torch.stack(torch.broadcast_tensors(*margins)) if margins else None


def log_prob_within(distribution: Any, value: Tensor) -> Tensor:
    """Return the log density, which is minus infinity beyond such ends."""
    terms = distribution.log_prob(value)
    if (margin := margin_of(distribution, value)) is None:
        return terms
    is_beyond, axes = (margin < 0).any(0), len(distribution.event_shape)
    return torch.where(is_beyond.flatten(-axes).any(-1) if axes else is_beyond, -torch.inf, terms)


def _ends(distribution: Any) -> list[tuple[int, Any]]:
    """Return the bounds on a single number, each with the side of it that is inside."""
    try:
        support = None if distribution.event_shape else distribution.support
    except (NotImplementedError, AttributeError):  # a user's class need not declare a support
        return []
    sides = {"lower_bound": 1, "upper_bound": -1}
    return [(side, getattr(support, n)) for n, side in sides.items() if hasattr(support, n)]
