"""Train an epistemic neural network f(x, z) (Osband et al., 2023).

Each step draws a few indices ``z`` and lowers the mean, over them, of the negative log joint
density. Nothing is inferred about ``z``: the posterior's draws are fresh standard normal indices.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, OneHotCategorical

from bayesnets.infer import batch_norm, collect
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.methods.epistemic.perturbation import Perturbation
from bayesnets.infer.optimiser import Objective, Trained, Training
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import Tuning
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density, RescoredBatch
from bayesnets.model.inputs import Batch
from bayesnets.model.replay import Replay
from bayesnets.model.sites import Layout, Role, core_of
from bayesnets.nn.epistemic import FROZEN
from bayesnets.options import check_count
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.runtime.data import Stream
from bayesnets.runtime.feed import Tick

# From the trained vector, a batch and one index to the model's replay and its log prior.
AtIndex = Callable[[Tensor, Batch, Tensor], tuple[Replay, Tensor]]


@dataclass(frozen=True, kw_only=True)
class IndexedMethod(Method):
    """What the methods with an epistemic index share; ``ENN`` explains the options."""

    needs_float64 = needs_rows = takes_index = True
    _rehearses_centre = False  # may be True if index 0 has the capacity of all the others
    indices: int = 8
    bootstrap: bool | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.indices, "indices")
        if not isinstance(self.bootstrap, bool | None):
            raise ValueError(f"bootstrap must be True, False or None, not {self.bootstrap!r}.")

    def _fit_as_it_stands(
        self,
        problem: Problem,
        drawn: Mapping[str, Tensor],
        held: Collection[str] = (),
        shares_statistics: bool = False,
        classes_too: bool = False,
    ) -> FitResult:
        """Train a model that declares its index, but for the ``held`` sites.

        The ``drawn`` sites begin there, unless a warm start brings them along.
        ``shares_statistics`` says that no batch norm's input depends on the index.
        """
        whole, previous = problem.density, problem.start.previous
        new = {n: value for n, value in drawn.items() if not (previous and n in previous.points)}
        theta = whole.flatten(whole.split(problem.starts(1)[0]) | new)
        index, density = _index_layout(problem.model), whole.holding(held, theta)

        def at_index(theta: Tensor, batch: Batch, z: Tensor) -> tuple[Replay, Tensor]:
            replay = density.replay(theta, batch, index.split(z))
            return replay, density.log_prior(theta, replay, jacobian=False)

        def begin(fresh: Tensor) -> Tensor:
            return density.flatten(density.split(fresh) | dict(drawn))

        start = density.flatten(whole.split(theta))
        trained, state = self._train(
            problem, density, start, at_index, index.size, classes_too, begin
        )
        (theta,), history = trained
        draws = index.split((problem.seed / "draws").normal(self.draws, index.size, like=theta))
        if shares_statistics:
            density = batch_norm.frozen_at(problem, density, theta)
        each = ((theta, {n: v[row] for n, v in draws.items()}) for row in range(self.draws))
        draws |= batch_norm.statistics_by_draw(problem, density, each)
        points = density.holding(density.sites, theta)
        return collect.assemble(problem, points, Draws(self.draws, draws), history, state=state)

    def _train(
        self,
        problem: Problem,
        density: Density,
        start: Tensor,
        at_index: AtIndex,
        size: int,
        classes_too: bool = False,
        begin: Callable[[Tensor], Tensor] = torch.clone,
    ) -> tuple[Trained, dict[str, Tensor]]:
        """Fit a vector for all indices of this size. Also return what a warm start must keep.

        ``Tuning.of`` explains ``begin``.
        """
        perturbation = self._perturbation(problem)
        seen = at_index(start, problem.some_rows, start.new_zeros(size))[0].observation
        is_class = isinstance(seen.distribution, Bernoulli | Categorical | OneHotCategorical)
        perturbs = (classes_too or not is_class) if self.bootstrap is None else self.bootstrap

        def log_joint(vector: Tensor, batch: Batch, z: Tensor) -> Tensor:
            replay, log_prior = at_index(vector, batch, z)
            if isinstance(batch, RescoredBatch):  # whose noise is not known until the end
                terms = batch.by_row(replay.observation)
                if self.bootstrap is not False:
                    terms = perturbation.reweighted(terms, batch, z)
            else:
                terms = replay.observation.by_row()
                if perturbs:
                    terms = perturbation.log_likelihood(terms, replay.observation, batch, z)
            return (batch.weight * terms).sum() + log_prior

        over = _mapper(partial(log_joint, start, problem.some_rows), start.new_zeros(2, size))

        def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
            indices = tick.noise.reshape(self.indices, size)
            if isinstance(tick.batch, RescoredBatch):  # what it notes could not leave a vmap
                tick.batch.by_row(at_index(vector, tick.batch, indices[0])[0].observation)
            return -over(partial(log_joint, vector, tick.batch))(indices).mean()

        def held_out_loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
            """Score the mixture over indices: the training loss would punish honest doubt."""
            by_row = over(lambda z: at_index(vector, tick.batch, z)[0].observation.by_row())
            terms = by_row(tick.noise.reshape(self.indices, size))
            return -(tick.batch.weight * (terms.logsumexp(0) - math.log(self.indices))).sum()

        def central_loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
            """Score index 0 alone: the jitter of the others would pass for the data's noise."""
            replay, log_prior = at_index(vector, tick.batch, vector.new_zeros(size))
            return -density.log_likelihood(replay, tick.batch) - log_prior

        # The default lr is to suit what is learned.
        learning = replace(problem, start=replace(problem.start, is_trained=False))
        learning.density = density
        objective = Objective(density, loss, self.indices * size, held_out=held_out_loss)
        tuning = Tuning(learning, objective, Training.of(self))
        if tunes(self) and not problem.start.is_trained:
            rehearsed = Objective(density, central_loss) if self._rehearses_centre else objective
            tuning = Tuning.of(learning, rehearsed, tuning.training, begin)
            tuning = replace(tuning, objective=objective)
        return tuning.minimise([start]), {"salt": perturbation.salt}

    def _perturbation(self, problem: Problem) -> Perturbation:
        like, n = problem.density.prior_mean, len(problem.data)
        salt = torch.rand((), generator=(problem.seed / "salt").generator())
        salt = problem.start.recall("salt", salt.to(like.device, torch.float64))
        if isinstance(problem.data, Stream):
            weight = problem.data.minibatches(problem.data.batch_size, problem.seed)(0, 1).weight
            return Perturbation(salt, True, weight.max())
        rows = min(problem.batch_size(self.batch_size) or n, n)
        return Perturbation(salt, False, like.new_tensor(n / rows))


@dataclass(frozen=True, kw_only=True)
class ENN(IndexedMethod):
    """Train your own ``f(x, z)``: any model that calls ``bn.nn.epistemic_index``.

    Its other unknowns get point estimates, regularised by their priors if they have any. Work that
    does not depend on ``z`` is done once for all indices.

    Parameters
    ----------
    indices
        How many indices a step trains on.
    bootstrap
        Whether each index sees its own version of the data: targets with added noise, or, where
        the likelihood has no location to move, reweighted rows. None does so except for classes.
    steps, batch_size, lr, draws
        See ``Method``. The default is 2,000 steps.

    Examples
    --------
    >>> ENN(indices=16).draws
    100
    """

    name = "enn"

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        return self._fit_as_it_stands(problem, {})


def start_of_extension(
    problem: Problem, spreads: Mapping[str, float]
) -> tuple[dict[str, Tensor], list[str]]:
    """Draw an extended BNN's prior function and the sites in ``spreads``, and name the former."""
    density = problem.density
    frozen, like = density.names(lambda site: site.name.startswith(FROZEN)), density.prior_mean
    drawn = {
        name: spread * (problem.seed / name).normal(*density.sites[name].shape, like=like)
        for name, spread in {**dict.fromkeys(frozen, 1.0), **spreads}.items()
    }
    return drawn, frozen


def _index_layout(model: BoundModel) -> Layout:
    sites = [site for site in model.sites.values() if site.role is Role.INDEX]
    if not sites:
        raise ValueError(
            "The model has no epistemic index, so all draws would be the same. Call "
            "bn.nn.epistemic_index in it, or let method='epinet' or 'hypermodel' add one."
        )
    for site in sites:
        prior = core_of(model.shortcuts.fixed_priors.get(site.name))
        if not isinstance(prior, Normal) or prior.loc.any() or (prior.scale != 1).any():
            raise ValueError(f"The index {site.name!r} must be standard normal, and unscaled.")
    return Layout(sites, model.dtype, model.device)


def _mapper(function: Callable[[Tensor], Tensor], indices: Tensor) -> Callable:
    """Return ``vmap``, which shares what does not depend on the index, or else a plain loop."""
    try:
        torch.vmap(function)(indices)
    except RuntimeError:  # a recurrent layer that depends on z, or Python that branches on it
        return lambda one: lambda many: torch.stack([one(z) for z in many])
    return torch.vmap
