"""Start a head for the noise at the level that the folds found.

A fresh head claims a noise as large as the targets' spread. Where the truth is a twentieth of that,
its bias has about as far to go as Adam can take it, and further in a large network.
"""

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.problem import Problem


def shift_to(level: Tensor, problem: Problem, theta: Tensor) -> Tensor:
    """Return a change to the biases that only the noise reads, which brings it to this ``level``.

    One Gauss-Newton step does that if they are the output's. If it does not, the change is zero.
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
