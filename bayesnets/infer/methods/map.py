"""The posterior's mode: ordinary training, with the prior as the regulariser."""

from dataclasses import dataclass

from bayesnets.infer import batch_norm, collect
from bayesnets.infer.method import Method
from bayesnets.infer.optimiser import Objective, Training, minimise
from bayesnets.infer.problem import Problem
from bayesnets.posterior.draws import FitResult


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Maximum a posteriori: one draw, and so no epistemic uncertainty.

    Parameters
    ----------
    steps, batch_size, lr
        See ``Method``. The default is 2,000 steps.

    Examples
    --------
    >>> MAP(steps=500, lr=0.003)
    MAP(steps=500, batch_size=None, lr=0.003)
    """

    name = "map"
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        density = problem.density
        (theta,), history = minimise(
            problem, Objective.mode(density), problem.starts(1), Training.of(self)
        )
        latent = batch_norm.frozen_at(problem, density, theta).holding_points(theta)
        return collect.from_vectors(problem, latent, theta[None, : latent.size], history)
