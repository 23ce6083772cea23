"""Put an approximation to the test that costs a small share of its fit."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bayesnets.infer.approximation import importance, newton
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.symmetry import is_network
from bayesnets.posterior.draws import FactoredNormal
from bayesnets.runtime.data import Table

History = Mapping[str, Tensor]

_MOST_DRAWS, _FEWEST_DRAWS = 2000, 400
_MOST_WEIGHED = 300  # latents; with more, one importance weight outweighs all others
_MOST_GRADIENTS, _ONE_BY_ONE, _FEWEST_GRADIENTS = 64, 32, 4
# Numbers in the largest activation, over all draws; gradients get more after a very long run.
_WORK, _GRADIENT_WORK, _WORK_PER_STEP = 2**24, 2**22, 256
_CURE = "Use method='nuts'."
_NOT_GAUSSIAN = (
    "These draws misstate the posterior, which is far from Gaussian, or has correlations that "
    f"they leave out. {_CURE}"
)


@torch.no_grad()
def check_approximation(
    problem: Problem,
    density: Density,
    gaussian: FactoredNormal,
    history: History,
    trouble: str = _NOT_GAUSSIAN,
) -> None:
    """Note the Gaussian's errors, if the run in its ``history`` took much longer."""
    if count := _affordable_draws(problem, density, history):
        draws = importance.around(problem, gaussian, count)
        problem.note(*importance.findings(problem, density, draws, trouble))
    elif count := _affordable_gradients(problem, density, history):
        problem.note(newton.finding(newton.misses(problem, density, gaussian, count), trouble))


def check_members(problem: Problem, thetas: Tensor, history: History) -> None:
    """Do the like for the Gaussian with the moments of an ensemble, ``(members, size)``."""
    density = problem.density.holding_points(thetas[0])
    if len(thetas) < 2 or not _steps(problem, density, history):
        return
    thetas = thetas[:, : density.size]
    mean, sds = thetas.mean(0), thetas.std(0)
    gaussian = FactoredNormal(mean, sds)
    if len(thetas) > 2 * density.size:  # enough to show the correlations
        gaussian = FactoredNormal(mean, 0 * sds, (thetas - mean).T / math.sqrt(len(thetas) - 1))
    trouble = f"The members' spread misstates this model's posterior. {_CURE}"
    check_approximation(problem, density, gaussian, history, trouble)


@torch.no_grad()
def check_guide(
    problem: Problem,
    density: Density,
    thetas: Tensor,
    log_q: Tensor,
    history: History,
    slopes: Callable[[int], Tensor] | None,
) -> None:
    """Do the like for draws of a Pyro guide, whose ``log_q`` is over the model's own values.

    ``slopes(count)`` gives that many gradients of a log weight, with respect to the normal noise
    behind a draw. For a diagonal Gaussian, those are the misses of Newton steps.
    """
    trouble = f"These draws misstate the posterior, which the guide cannot follow. {_CURE}"
    count = _affordable_draws(problem, density, history)
    if count and len(thetas) >= _FEWEST_DRAWS / 2:
        thetas, log_q = thetas[:count], log_q[:count]
        draws = importance.Draws(thetas, log_q, log_q, torch.ones_like(log_q, dtype=torch.bool))
        problem.note(*importance.findings(problem, density, draws, trouble, jacobian=False))
    elif slopes and (count := _affordable_gradients(problem, density, history)):
        problem.note(newton.finding(slopes(min(count, _ONE_BY_ONE)), trouble))


def _steps(problem: Problem, density: Density, history: History) -> int:
    """Return the length of the run, or 0 if it is not to be checked."""
    is_function = problem.model.structure.is_repeatable
    if not (is_function and history and density.size) or is_network(density.model):
        return 0
    steps = history["loss"].shape[1]
    return steps if steps >= _FEWEST_DRAWS and isinstance(problem.gathered, Table) else 0


def _affordable_draws(problem: Problem, density: Density, history: History) -> int:
    count = min(_MOST_DRAWS, _steps(problem, density, history), _WORK // problem.activations)
    return count if count >= _FEWEST_DRAWS and density.size <= _MOST_WEIGHED else 0


def _affordable_gradients(problem: Problem, density: Density, history: History) -> int:
    steps = _steps(problem, density, history)
    work = steps and max(_GRADIENT_WORK, _WORK_PER_STEP * steps)
    count = min(_MOST_GRADIENTS, work // max(problem.activations, density.size))
    return count and max(count, _FEWEST_GRADIENTS)
