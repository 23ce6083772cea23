"""A Gaussian posterior as the prior of a later fit (Ritter et al., 2018; Nguyen et al., 2018).

Each weight stays a site, with the Normal that it has given the others at their means. One factor
adds the rest of the joint density. So draws keep their names, and no dense matrix is ever formed.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from bayesnets.model.replay import correlations
from bayesnets.nn.precision import Precision
from bayesnets.nn.priors import Prior, Weight
from bayesnets.posterior.binding import Binding
from bayesnets.posterior.checks.memory import Memory, memories_of
from bayesnets.posterior.draws import FitResult, Mixture

_MOST_MEMORIES = 8


class EarlierPosterior(Prior):
    """What ``Posterior.as_prior`` returns.

    Parameters
    ----------
    result
        The earlier fit, from which the next begins.
    gaussian
        Its Gaussian, of one component. Sites that are not among the ``weights`` are summed out.
    points
        The weights that had a point estimate, which they keep.
    memories
        What the latest fits of the series predicted, for the next to be checked against.
    """

    def __init__(
        self,
        result: FitResult,
        gaussian: Mixture,
        weights: Collection[str],
        points: Mapping[str, Tensor],
        memories: Sequence[Memory],
    ) -> None:
        self.result, self.memories = result, memories[-_MOST_MEMORIES:]
        (self._joint,), self.points = gaussian.components, dict(points)
        self.places = {name: place for name, place in gaussian.places.items() if name in weights}
        is_kept = torch.zeros(len(self._joint.mean), dtype=torch.bool)
        for name in self.places:
            self._part(is_kept, name).fill_(True)
        precision = Precision.of(self._joint).without((~is_kept).nonzero()[:, 0])
        diagonal = torch.where(is_kept, precision.diagonal(), 1.0)
        self._shift = 0.5 * (precision.log_det - float(diagonal.log().sum()))
        self._is_diagonal, mean = precision.is_diagonal, self._joint.mean
        self._precision, self._scale = precision.to(mean), diagonal.rsqrt().to(mean)

    @classmethod
    def of(
        cls, fitted: Binding, parameters: Collection[str], before: "EarlierPosterior | None"
    ) -> "EarlierPosterior":
        """Return the prior for a network with these parameters, or say why a fit gives none.

        ``before`` is the fit's own prior, if that was a posterior too.
        """
        result = fitted.result
        gaussian = result.gaussian or result.draws.mixture
        if gaussian is None or len(gaussian.components) > 1:
            raise ValueError(
                f"as_prior needs one Gaussian, and this {result.method!r} posterior holds none. "
                "Fit with 'laplace', 'ivon', 'svi' and a guide that it names, or 'swag' with one "
                "member. An older file, or one saved with frozen=False, may hold only draws."
            )
        if "kind" in (result.extension or {}):
            raise ValueError(
                "These weights read rescaled rows, whose units a prior cannot bring along. "
                "Standardise the rows yourself, alike for every fit, and leave out rescale=True."
            )
        sites = {*gaussian.places, *result.points}
        parts = [n for n in sites if n not in parameters and n.rpartition(".")[0] in parameters]
        bounded = [n for n in result.draws if n in parameters and n not in gaussian.places]
        if parts or bounded or not any(name in parameters for name in gaussian.places):
            raise ValueError(
                "as_prior needs a Gaussian over the weights themselves, which a hierarchical or a "
                "bounded prior does not give. Fit with NormalPrior."
            )
        points = {name: value for name, value in result.points.items() if name in parameters}
        held, memories = (before.points, before.memories) if before else ({}, [])
        return cls(result, gaussian, parameters, held | points, [*memories, *memories_of(fitted)])

    def check_chosen(self, names: Collection[str]) -> None:
        """Refuse a choice of Bayesian weights that leaves out some of the Gaussian's."""
        if missing := [name for name in self.places if name not in names]:
            raise ValueError(
                f"The prior is a joint one over weights that bayesian leaves out, or that this "
                f"network lacks: {missing[:5]}. Use the same network, and the same bayesian."
            )

    def __call__(self, weight: Weight) -> Tensor:
        """Refuse: the weights are declared together."""
        raise TypeError("An earlier posterior is the prior of a whole network, not of one weight.")

    def sample_all(self, weights: Mapping[str, Weight]) -> dict[str, Tensor]:
        """Make the statements for a network's trainable weights, and return their values."""
        shapes = {name: shape for name, (_, shape) in self.places.items()}
        shapes |= {name: tuple(value.shape) for name, value in self.points.items()}
        ours = {name: tuple(weight.value.shape) for name, weight in weights.items()}
        if wrong := [n for n in ours | shapes if ours.get(n) != shapes.get(n)]:
            raise ValueError(
                f"The prior is a posterior of another network: {wrong[:5]} differ in shape, or are "
                "frozen or missing in one of the two. Use the same network, and the same bayesian."
            )
        like = next(iter(weights.values())).value
        mean, scale = self._joint.mean.to(like), self._scale.to(like)
        draw = cache(lambda: self._joint.draw(int(torch.randint(2**31, ())), [0])[0].to(like))
        values = {name: value.to(like) for name, value in self.points.items()}
        for name in self.places:
            part = _Part(self._part(mean, name), self._part(scale, name))
            part.joint_draw = lambda name=name: self._part(draw(), name)
            values[name] = weights[name].sample(part.to_event(len(part.batch_shape)))
        if not self._is_diagonal:
            correlations(lambda: self._remainder(values, mean, scale))
        return values

    def _remainder(self, values: Mapping[str, Tensor], mean: Tensor, scale: Tensor) -> Tensor:
        """Return the joint log density, less those of the sites."""
        pieces, end = [], 0
        for name, (start, shape) in sorted(self.places.items(), key=lambda item: item[1]):
            pieces += [mean[end:start], values[name].flatten()]
            end = start + math.prod(shape)
        offset = torch.cat([*pieces, mean[end:]]) - mean
        square = self._precision.to(mean).square(offset)
        return self._shift - 0.5 * (square - (offset / scale).square().sum())

    def _part(self, vector: Tensor, name: str) -> Tensor:
        start, shape = self.places[name]
        return vector[start : start + math.prod(shape)].view(shape)

    def __repr__(self) -> str:
        return f"EarlierPosterior({list(self.places)})"


class _Part(dist.Normal):
    """One site's Normal. Drawn in the same run of the model, the sites follow the joint prior."""

    joint_draw: Any

    def sample(self, sample_shape: Any = ()) -> Tensor:
        if sample_shape:
            raise NotImplementedError("A joint prior gives one draw in each run of the model.")
        return self.joint_draw()

    rsample = sample

    def __getstate__(self) -> dict[str, Any]:  # workers get cached priors, and only score them
        return {name: value for name, value in vars(self).items() if name != "joint_draw"}
