"""Finish the search for the mode with Newton steps. One lands on a linear model's mode."""

from collections.abc import Callable

import torch
from torch import Tensor

from bayesnets.infer.methods.laplace.curvature import Curvature
from bayesnets.infer.problem import Problem
from bayesnets.infer.sweeps import log_joint_of_all
from bayesnets.model.density import Density

_MOST_STEPS = 8


def polish(
    problem: Problem,
    density: Density,
    theta: Tensor,
    curvature: Curvature,
    measure: Callable[[Tensor], Curvature],
) -> tuple[Tensor, Curvature]:
    """Take steps while they gain at least half of what they promise, measuring after each."""
    value, gradient = log_joint_of_all(problem, density, theta)
    for _ in range(_MOST_STEPS):
        step = torch.zeros_like(gradient)
        for spectrum in curvature.tunable + curvature.apart:
            step[spectrum.index] = spectrum.solve(gradient[spectrum.index])
        promised, moved = 0.5 * float(step @ gradient), theta + step.to(theta)
        # Gains below the log density's rounding cannot be checked, so they are the last.
        rounding = 4 * torch.finfo(theta.dtype).eps * abs(value)
        if promised < 1e-10:
            break
        reached, slope = log_joint_of_all(problem, density, moved)
        if not reached - value > 0.5 * promised - rounding:
            break
        theta, value, gradient, curvature = moved, reached, slope, measure(moved)
        if promised < rounding:
            break
    return theta, curvature
