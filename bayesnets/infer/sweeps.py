"""Passes over all the rows, a batch at a time."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.runtime.loop import progress_bar


def batches(problem: Problem, rows: int, label: str) -> Iterator[Batch]:
    """Yield every row once; all in one piece, if the model needs that."""
    data = problem.data
    with progress_bar(label, len(data), problem.runner.shows_progress) as bar:
        for batch in (
            data.sweep(rows) if problem.model.shortcuts.minibatches else [data.everything()]
        ):
            yield batch
            bar.update(len(batch.y))


def log_joint_of_all(problem: Problem, density: Density, theta: Tensor) -> tuple[float, Tensor]:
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
