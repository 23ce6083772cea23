"""Distributions that hold modules, as normalising flows do.

A module has the fit's weights only while its function runs, so these are scored there and then.
"""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from bayesnets.model.layers import Unchecked


def modules_in(value: Any, depth: int = 8) -> list[nn.Module]:
    """Return the modules in a distribution. A transform and its inverse refer to each other."""
    if isinstance(value, nn.Module):
        return [value]
    if isinstance(value, Distribution | Transform):
        value = [*vars(value).values()]
    parts = value if depth and isinstance(value, list) else ()
    return [module for part in parts for module in modules_in(part, depth - 1)]


def scored_now(distribution: Any, value: Tensor) -> Any:
    """Return a stand-in for a distribution, which remembers the log density of this value."""
    with Unchecked():
        terms = distribution.log_prob(value)
    stand_in = copy.copy(distribution)
    stand_in.log_prob = lambda _: terms
    return stand_in
