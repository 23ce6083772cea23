"""SWAG (Maddox et al., 2019) and MultiSWAG (Wilson and Izmailov, 2020).

After training, the optimiser goes on at a constant step size, and wanders with the minibatches'
noise. Its iterates give a Gaussian, as ``iterates.py`` explains.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.special import log_ndtr

from bayesnets.infer import collect
from bayesnets.infer.approximation import check_approximation
from bayesnets.infer.iterates import Moments, with_iterate
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.optimiser import (
    AdamState,
    Objective,
    Trained,
    Training,
    adam,
    default_lr,
    fit_likelihood,
    ramp,
)
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import Tuning
from bayesnets.infer.tuning.plane import INPUT_SPREAD
from bayesnets.infer.tuning.width import Gaussians, as_wide_as
from bayesnets.limits import check_fits
from bayesnets.model.density import Density
from bayesnets.options import check_count
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Tick
from bayesnets.runtime.loop import Callback


@dataclass(frozen=True, kw_only=True)
class SWAG(Method):
    """A Gaussian fitted to the optimiser's path.

    Its width follows ``lr`` and ``batch_size``. In a tuned fit with no ``lr``, the folds set it.

    Parameters
    ----------
    iterates
        How many iterates to average, one every ``thin`` steps.
    rank
        How many of the latest make the low-rank part.
    members
        Independent runs, which share the draws equally (MultiSWAG).
    steps
        Steps of training before the iterates are collected; none if the weights are trained.
    lr
        Adam's step size: it decays during training, and stays at this during collection.
    batch_size, thin, draws
        See ``Method``.

    Examples
    --------
    >>> SWAG(members=3, rank=10).iterates
    40
    """

    name = "swag"
    needs_rows = True
    iterates: int = 40
    thin: int = 25
    rank: int = 20
    members: int = 1
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.iterates, "iterates", 2)
        check_count(self.rank, "rank", 2)

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        problem.require_latents(self.name)
        # Unlike other methods, SWAG moves a trained network far enough to outdate its batch norm.
        density = Density(problem.model, batch_statistics=True)
        size = self.members * (2 * self.rank + 6) * density.size * density.dtype.itemsize
        check_fits(size, "SWAG's iterates", "Lower rank, or freeze part of the network.")
        starts = problem.starts(self.members)
        if problem.start.is_trained:
            starts = [fit_likelihood(problem, problem.density, start).thetas[0] for start in starts]
        mode, run = Objective.mode(density), Training.of(self, label="training")
        tuning = Tuning.of(problem, mode, run, is_matched=self.lr is None)
        trains = problem.start.is_fresh or self.steps is not None
        thetas, training = tuning.minimise(starts) if trains else Trained(torch.stack(starts), {})

        lr = self.lr or _lr_factor(tuning) * default_lr(problem)
        batch_size = problem.batch_size(self.batch_size)

        def loss(theta: Tensor, tick: Tick, member: Any) -> Tensor:
            # Shuffled epochs of a small table cancel their own noise, and a full batch has none.
            # Exponential weights on the rows restore that of sampling with replacement.
            weight = tick.batch.weight * -log_ndtr(tick.noise[: len(tick.batch.y)])
            return -density.log_joint(theta, tick.batch._replace(weight=weight), jacobian=False)

        rescored = tuning.rescored(loss, tuning.final_weight)
        step = adam(rescored, problem.rows, lambda tick: lr * ramp(tick))
        total = (self.iterates + 1) * self.thin  # the first thin steps leave the mode
        outcome = problem.runner.loop(
            density,
            step,
            list(map(AdamState.at, thetas)),
            steps=total,
            batch_size=batch_size,
            noise=problem.runner.batch_rows(density, batch_size),
            label=self.name,
            callback=Callback(range(2 * self.thin, total + 1, self.thin), self._add_iterate),
        )
        gap = torch.full_like(outcome.records["loss"], torch.nan)
        history = outcome.records | {
            name: torch.cat([record, outcome.records.get(name, gap)], 1)
            for name, record in training.items()
        }
        runs, latent = [Moments(*memory) for memory in outcome.memories], density.latent_size
        if self.members == 1:  # point estimates take the average, and are stored once
            density = density.holding_points(runs[0].mean)
        gaussians: Gaussians = [moments.gaussian(latent, density.size) for moments in runs]
        if density.size == latent:
            check_approximation(problem, density, gaussians[0], history)
        build = partial(collect.from_gaussians, problem, density, history=history)
        if tuning.doubt is not None and self.lr is None:
            gaussians = as_wide_as(tuning.doubt, gaussians, build, problem, density)
        return build(gaussians, self.members * math.ceil(self.draws / self.members))

    def _add_iterate(self, moments: Moments | None, state: AdamState) -> Moments:
        return with_iterate(moments, state.theta, self.rank)


def _lr_factor(tuning: Tuning) -> float:
    """The prior that suits a small table holds the iterates too close at the usual step size.

    But Adam wanders as far whatever the noise and the rows. Where it goes much further than the
    posterior does, the iterates' mean is a poor network, which no later narrowing would mend.
    """
    if not (score := tuning.score):
        return 1
    plenty = 1 if tuning.doubt is None else max(1, len(score.counts) / 300)
    spread = tuning.problem.settled.get(INPUT_SPREAD, 1)  # small weights take small steps
    return min(2, 12 * score.noise / plenty) * math.sqrt(spread)


@tunes.register
def _(method: SWAG) -> bool:
    return True
