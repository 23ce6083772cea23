"""Run a model far from its start, to see whether its outputs are bounded whatever the weights."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch

from bayesnets.model.bound import BoundModel
from bayesnets.model.indices import checked_indices
from bayesnets.model.shortcuts import FAILURES

_REACHES = (1, 3, 10, 10, 30, 30)  # of the mirrored pairs of points, in unconstrained space


def at_far_points(model: BoundModel, name: str, x: Any, y: Any) -> Iterator[Any]:
    """Yield an observed site's distributions. The points come from torch's default generator."""
    for reach, sign in product(_REACHES, (1, -1)):
        if sign > 0:
            offsets = {n: reach * torch.randn_like(s.start) for n, s in model.sites.items()}
        free = {n: site.start + sign * offsets[n] for n, site in model.sites.items()}
        with suppress(*FAILURES):  # the model is not defined here
            with checked_indices(model.device):
                distribution = model.run({}, x, y, free=free).observations[name].distribution
            yield distribution
