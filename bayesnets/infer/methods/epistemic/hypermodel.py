"""The linear hypermodel (Dwaracherla et al., 2020): an ensemble's worth of weights, b + A z."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayesnets.infer import collect
from bayesnets.infer.method import extension_of, tunes
from bayesnets.infer.methods.epistemic.enn import IndexedMethod, start_of_extension
from bayesnets.infer.methods.epistemic.perturbation import has_location, shift_of
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import is_tunable
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.modules import root_name
from bayesnets.model.observation import Observation
from bayesnets.model.replay import Replay
from bayesnets.model.sites import Layout, Role, core_of, is_unconstrained
from bayesnets.nn.bnn import BNN
from bayesnets.nn.hypermodel import SLOPES
from bayesnets.options import check_count, check_positive, check_scales
from bayesnets.posterior.draws import FactoredNormal, FitResult

_PRIOR_SCALE, _SLOPE_SCALE = 1.0, 0.3
_TUNED_PRIOR_SCALE = 0.1  # under a tuned prior, the network could not cancel more at its rows


@dataclass(frozen=True, kw_only=True)
class Hypermodel(IndexedMethod):
    """Make the weights a linear function of the index, and fit every index to its own data.

    A ``BNN`` also gets a prior function: a second network whose weights move with the index, and
    are never trained. Its draws are indices.

    A hand-written model has no output to add that to. Each index shifts the centres of its priors
    instead, which needs Normal, Student-t, Laplace or Cauchy priors. Constrained sites, such as
    scales, get point estimates. Its draws are those of its own sites.

    Parameters
    ----------
    index_size
        The length of the index, and so the rank of the weights' covariance.
    prior_scale
        What a ``BNN``'s prior function is multiplied by. On standardised inputs its own
        standard deviation is 1 to 2. None takes 1, or 0.1 in a tuned fit.
    weight_scale
        The standard deviation of the Normal prior on a ``BNN``'s slopes, ``A``. None takes 0.3. A
        fit is tuned only if both scales are None.
    indices, bootstrap
        See ``ENN``. A hand-written model has its data perturbed by default, also for classes.
    steps, batch_size, lr, draws
        See ``Method``. The default is 2,000 steps.

    Examples
    --------
    >>> Hypermodel(index_size=6, prior_scale=3.0).draws
    100
    """

    name, _rehearses_centre = "hypermodel", True
    index_size: int = 8
    prior_scale: float | None = None
    weight_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.index_size, "index_size")
        if self.prior_scale is not None:
            check_positive(self.prior_scale, "prior_scale", or_zero=True)
        check_scales(weight_scale=self.weight_scale)

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        if not isinstance(problem.function, BNN):
            return self._fit_hand_written(problem)
        if not any(name.startswith(SLOPES) for name in problem.model.sites):
            raise ValueError("A hypermodel varies the weights that have a prior, and none has.")
        problem = self._with_settled_scale(problem)
        return self._fit_as_it_stands(problem, *start_of_extension(problem, {}))

    def _with_settled_scale(self, problem: Problem) -> Problem:
        """Shrink an unstated prior function if this fit is tuned, or the one before it was."""
        earlier = problem.start.previous
        was_tuned = earlier and "prior_scale" in earlier.info and self.prior_scale is None
        if not (was_tuned or (tunes(self) and is_tunable(problem, self.steps, self.batch_size))):
            return problem
        problem, name = replace(problem), root_name("prior_scale")
        problem.settled["prior_scale"] = _TUNED_PRIOR_SCALE
        scale = problem.model.constants[name].new_tensor(_TUNED_PRIOR_SCALE)
        problem.density = Density(problem.model, constants={name: scale}, batch_statistics=True)
        return problem

    def _fit_hand_written(self, problem: Problem) -> FitResult:
        """Randomised MAP: exact for a linear Gaussian model, as the index grows."""
        is_usual = self.prior_scale in (None, _PRIOR_SCALE)
        if not (is_usual and self.weight_scale in (None, _SLOPE_SCALE)):
            raise ValueError(
                "prior_scale and weight_scale need a bn.BNN. Change this model's own priors."
            )
        density, (centre,) = problem.density, problem.starts(1)
        moving = _moving_sites(problem, centre)
        shape = self.index_size, moving.size
        slopes = problem.start.recall("slopes", centre.new_zeros(shape))
        keys = -1 - torch.arange(moving.size, device=centre.device).double()  # rows have the rest
        anchors = (
            self._perturbation(problem).unit_vectors(keys, 1, self.index_size)[:, 0].to(centre)
        )

        def at_index(vector: Tensor, batch: Batch, z: Tensor) -> tuple[Replay, Tensor]:
            centre, slopes = vector.split([density.size, math.prod(shape)])
            values, steps = density.split(centre), moving.split(z @ slopes.reshape(shape))
            theta = torch.cat([(v + steps.get(name, 0)).flatten() for name, v in values.items()])
            replay = density.replay(theta, batch)
            shifts = [
                shift_of(Observation.of(*replay.latents[name]), noise).sum()
                for name, noise in moving.split(anchors @ z).items()
            ]
            return replay, sum(shifts, density.log_prior(theta, replay, jacobian=False))

        start = torch.cat([centre, slopes.flatten()])
        ((vector,), history), state = self._train(
            problem, density, start, at_index, self.index_size, classes_too=True
        )
        centre, slopes = vector[: density.size], vector[density.size :].reshape(shape)
        rest = density.holding(density.sites.keys() - moving.sites.keys(), centre)
        mean = rest.flatten(density.split(centre))
        gaussian = FactoredNormal(mean, torch.zeros_like(mean), slopes.T)
        return collect.from_gaussians(
            problem, rest, [gaussian], self.draws, history, state=state | {"slopes": slopes}
        )


@tunes.register
def _(method: Hypermodel) -> bool:
    return method.prior_scale is None and method.weight_scale is None


@extension_of.register
def _(method: Hypermodel, model: Callable) -> dict[str, Any] | None:
    if not isinstance(model, BNN):
        return None
    prior_scale = _PRIOR_SCALE if method.prior_scale is None else method.prior_scale
    options = {"index_size": int(method.index_size), "prior_scale": float(prior_scale)}
    options["weight_scale"] = float(method.weight_scale or _SLOPE_SCALE)
    return {"kind": "hypermodel", **options}


def _moving_sites(problem: Problem, theta: Tensor) -> Layout:
    """Return the sites that are to move with the index."""
    density = problem.density
    if any(site.role is Role.INDEX for site in problem.model.sites.values()):
        raise ValueError("The model has an epistemic index of its own. Use method='enn'.")
    names = density.names(lambda site: site.is_latent and is_unconstrained(site.support))
    if not names:
        raise ValueError(
            "A hypermodel varies the latent sites that range over all real numbers, and the model "
            "has none. Give its unknowns Normal priors, or use method='ensemble'."
        )
    latents = density.replay(theta, problem.some_rows).latents
    if others := [name for name in names if not has_location(core_of(latents[name].distribution))]:
        raise ValueError(
            f"A hypermodel shifts each prior's centre by a random multiple of its scale, and the "
            f"priors of {others} have no such pair. Write them with Normal, StudentT, Laplace or "
            "Cauchy, or use method='svi'."
        )
    return Layout((density.sites[name] for name in names), density.dtype, density.device)
