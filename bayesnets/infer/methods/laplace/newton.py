"""Finish the search for the mode with Newton steps. One lands on a linear model's mode."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.methods.laplace.curvature import Curvature, batches
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch

_MOST_STEPS = 8


def polish(
    problem: Problem,
    density: Density,
    theta: Tensor,
    curvature: Curvature,
    measure: Callable[[Tensor], Curvature],
) -> tuple[Tensor, Curvature]:
    """Take steps while they gain at least half of what they promise, measuring after each."""
    value, gradient = _log_joint(problem, density, theta)
    for _ in range(_MOST_STEPS):
        step = torch.zeros_like(gradient)
        for spectrum in curvature.tunable + curvature.apart:
            step[spectrum.index] = spectrum.solve(gradient[spectrum.index])
        promised, moved = 0.5 * float(step @ gradient), theta + step.to(theta)
        # Gains below the log density's rounding cannot be checked, so they are the last.
        rounding = 4 * torch.finfo(theta.dtype).eps * abs(value)
        if promised < 1e-10:
            break
        reached, slope = _log_joint(problem, density, moved)
        if not reached - value > 0.5 * promised - rounding:
            break
        theta, value, gradient, curvature = moved, reached, slope, measure(moved)
        if promised < rounding:
            break
    return theta, curvature


def _log_joint(problem: Problem, density: Density, theta: Tensor) -> tuple[float, Tensor]:
    """Return the log density of all the data, and its gradient."""

    def prior(at: Tensor) -> Tensor:
        return density.log_prior(at, density.replay(at, problem.some_rows))

    def likelihood(batch: Batch, at: Tensor) -> Tensor:
        return density.log_likelihood(density.replay(at, batch), batch) + 0 * at.sum()

    value, gradient = (part.double() for part in value_and_grad(prior, theta))
    for batch in batches(problem, density.model.rows_per_pass(), "mode"):
        more, slope = value_and_grad(partial(likelihood, batch), theta)
        value, gradient = value + more, gradient + slope
    return float(value), gradient
