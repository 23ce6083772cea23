"""A head for the noise: how hard it may pull on the network, and where it starts."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.model.inputs import row_size
from bayesnets.nn.bnn import BNN
from bayesnets.nn.selection import embeddings_of

_SHARE, _LEAST = 1.5, 0.03  # of the location's weight, in one column; and of a full weight


class Restraint(NamedTuple):
    """The noise's term has a ``share`` of the location's weight, from ``least`` to 1.

    Where the location needs a strong prior, a head at full weight would learn the size of every
    residual by heart. Chance correlations grow as the root of the columns.
    """

    share: Tensor
    least: Tensor

    @classmethod
    def none(cls, like: Tensor) -> "Restraint":
        """Return the one that always gives 1."""
        return cls(like.new_ones(()), like.new_ones(()))

    @classmethod
    @torch.no_grad()
    def of(cls, problem: Problem, least: float) -> "Restraint":
        """Return the one for this network, which needs none if all rows share their noise."""
        density, rows, (start,) = problem.density, problem.some_rows, problem.starts(1)
        marks = jittered(density, start, problem.seed / "marks")  # or a head might be all zeros
        scale = getattr(density.replay(marks, rows).observation.distribution, "scale", None)
        if scale is None or (scale == scale[:1]).all():
            return cls.none(start)
        tables = embeddings_of(cast(BNN, problem.function).net) & density.sites.keys()
        levels = sum(density.sites[name].shape[0] for name in tables)  # each acts as a column
        share = _SHARE / math.sqrt(row_size(rows.x) + levels)
        return cls(start.new_tensor(share), start.new_tensor(max(least, _LEAST)))

    def __call__(self, weight: Tensor) -> Tensor:
        """Return the noise's weight, given the location's."""
        return torch.maximum(self.share * weight, self.least).clamp(max=1)


def shift_to(level: Tensor, problem: Problem, theta: Tensor) -> Tensor:
    """Return a change to the biases that only the noise reads, which brings it to this ``level``.

    A fresh head claims a noise as large as the targets' spread, and Adam may never get far enough
    from there. One Gauss-Newton step does, if the biases are the output's. If not, the change is 0.
    """
    density, rows = problem.density, problem.some_rows

    def misfit(at: Tensor) -> Tensor:
        scale = density.replay(at, rows).observation.distribution.scale
        return (scale / level).log().mean(0).square().sum()

    def location(at: Tensor) -> Tensor:
        return density.replay(at, rows).observation.distribution.loc.square().sum()

    is_bias = torch.zeros_like(theta, dtype=torch.bool)
    for name in density.names(lambda site: site.is_weight and len(site.shape) == 1):
        is_bias[density.slices[name]] = True
    before, slope = value_and_grad(misfit, theta)
    slope = slope * (is_bias & (value_and_grad(location, theta)[1] == 0))
    shift = -2 * before * slope / slope.square().sum().clamp(min=1e-12)
    return shift if misfit(theta + shift) < before / 10 else torch.zeros_like(theta)
