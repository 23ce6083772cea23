"""The posterior's mode: ordinary training, with the prior as the regulariser."""

from dataclasses import dataclass

from bayesnets.infer import collect
from bayesnets.infer.method import Method
from bayesnets.infer.optimiser import minimise
from bayesnets.infer.problem import Problem
from bayesnets.posterior.posterior import Posterior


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

    def _fit(self, problem: Problem) -> Posterior:
        density = problem.density
        (theta,), history = minimise(
            problem,
            density,
            problem.starts(1),
            label=self.name,
            steps=self.steps,
            batch_size=self.batch_size,
            lr=self.lr,
        )
        latent = collect.frozen_at(problem, density, theta).holding_points(theta)
        return collect.from_vectors(problem, latent, theta[None, : latent.size], history)
