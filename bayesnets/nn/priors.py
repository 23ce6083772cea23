"""Priors over a network's weights."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, cast

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from bayesnets.model.replay import deterministic, sample
from bayesnets.options import check_level, check_scales

SPREAD = ".spread"  # among the centres, alone or after a weight's name, where no weight can be
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Weight(NamedTuple):
    """A network's parameter, with the centre and the scale that suit its place.

    ``trained`` is what a centred prior is centred on, if that was noted, and ``spread`` multiplies
    its scale.
    """

    name: str
    value: Tensor
    centre: float
    scale: float
    trained: Tensor | None = None
    spread: Tensor | None = None

    @classmethod
    def of(cls, name: str, value: Tensor, layer: nn.Module, gain: float = 2.0) -> "Weight":
        """Choose ``sqrt(gain / fan_in)`` for matrices; 2 keeps activations near unit size.

        Biases and embeddings get scale 1, and a normalisation's gain is centred on 1.
        """
        # A Bayesian layer may state its own. On any other module, the name means something else.
        if hasattr(layer, "_log_variances") and (stated := cast(float, layer.prior_scale)):
            return cls(name, value, 0.0, stated)
        if isinstance(layer, _NORMS):
            return cls(name, value, float(name.endswith("weight")), 1.0)
        if value.ndim < 2 or isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return cls(name, value, 0.0, 1.0)
        return cls(name, value, 0.0, math.sqrt(gain / math.prod(value.shape[1:])))

    def full(self, number: float) -> Tensor:
        """Return a number as a scalar of this weight's dtype and device."""
        return torch.full((), number, dtype=self.value.dtype, device=self.value.device)

    def sample(self, prior: Distribution, part: str = "", start: Tensor | None = None) -> Tensor:
        """Declare the weight, or a part that makes it up, with the same prior for each entry."""
        start = self.value if start is None else start
        shape = start.shape
        batch = shape[: len(shape) - len(prior.event_shape)]
        whole: Any = _moved(prior, start.device)
        whole = (
            dist.Independent(whole.expand(batch), len(batch))
            if batch or not callable(whole)
            else whole
        )
        return sample(self.name + part, whole, weight=self.value, start=start)


class Centres(nn.Module):
    """What priors are centred on. As buffers they are a fit's constants, and are saved with it."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_buffer(name.replace(".", ":"), weight.detach().clone())

    def of(self, name: str) -> Tensor | None:
        """Return a weight's copy, if there is one."""
        return self._buffers.get(name.replace(".", ":"))

    def spread_of(self, name: str) -> Tensor | None:
        """Return the factor on a weight's scale: its own, or else any that all share."""
        return self.of(SPREAD) if (own := self.of(name + SPREAD)) is None else own


class Prior(ABC):
    """A rule that gives any parameter of a network its prior."""

    @abstractmethod
    def __call__(self, weight: Weight) -> Tensor:
        """Make the Pyro statements for one parameter, and return its value."""


@dataclass(frozen=True)
class NormalPrior(Prior):
    """Independent Normal weights: the default.

    Parameters
    ----------
    scale
        The standard deviation. None takes ``sqrt(2 / fan_in)`` for matrices, so that a prior
        function has the same size whatever the width, and 1 for biases and embeddings. Under
        ``Bernoulli`` and ``Categorical`` it takes ``sqrt(16 / fan_in)``, unless it is centred.
    centre
        ``"trained"`` centres each weight on the value that it has when the fit begins, and not on
        zero. Under ``init="trained"``, that is what a ``BNN``'s default prior does.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(3, (8,), 1), bn.nn.Gaussian(), NormalPrior(scale=0.5))
    >>> near = bn.BNN(model.net, bn.nn.Gaussian(), NormalPrior(0.02, centre="trained"))
    """

    scale: float | None = None
    centre: str | None = None

    def __post_init__(self) -> None:
        check_scales(scale=self.scale)
        if not (self.centre is None or (isinstance(self.centre, str) and self.centre == "trained")):
            raise ValueError(f"centre must be None or 'trained', not {self.centre!r}.")

    def __call__(self, weight: Weight) -> Tensor:
        """Declare the weight, and return its value."""
        value, scale = weight.value, self.scale or weight.scale
        if self.centre:
            centre = value.detach() if weight.trained is None else weight.trained
            spread = weight.full(1.0) if weight.spread is None else weight.spread
            return weight.sample(dist.Normal(centre, scale * spread))
        return weight.sample(_normal(weight.centre, scale, value.shape, value.dtype, value.device))


@dataclass(frozen=True)
class LaplacePrior(Prior):
    """Independent Laplace weights, which favour sparse networks.

    ``scale`` is the distribution's own; None gives the variance of the default Normal.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(3, (8,), 1), bn.nn.Gaussian(), LaplacePrior())
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        check_scales(scale=self.scale)

    def __call__(self, weight: Weight) -> Tensor:
        """Declare the weight, and return its value."""
        scale = self.scale or weight.scale / math.sqrt(2)
        return weight.sample(dist.Laplace(weight.full(weight.centre), scale))


@dataclass(frozen=True)
class StudentTPrior(Prior):
    """Independent Student-t weights, which allow a few to be large.

    ``scale`` is the distribution's own; None takes that of the default Normal.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(3, (8,), 1), bn.nn.Gaussian(), StudentTPrior(df=3))
    """

    scale: float | None = None
    df: float = 4.0

    def __post_init__(self) -> None:
        check_scales(scale=self.scale, df=self.df)

    def __call__(self, weight: Weight) -> Tensor:
        """Declare the weight, and return its value."""
        centre = weight.full(weight.centre)
        return weight.sample(dist.StudentT(self.df, centre, self.scale or weight.scale))


@dataclass(frozen=True)
class ScaleMixturePrior(Prior):
    """A wide and a narrow Normal, mixed (Blundell et al., 2015, equation 7).

    Parameters
    ----------
    wide, narrow
        The two standard deviations. None takes that of the default Normal, and a tenth of ``wide``.
    share
        The probability of the wide one.

    Examples
    --------
    >>> import bayesnets as bn
    >>> prior = ScaleMixturePrior(wide=1.0, narrow=0.0025, share=0.25)
    >>> model = bn.BNN(bn.nn.MLP(3, (8,), 1), bn.nn.Gaussian(), prior)
    """

    wide: float | None = None
    narrow: float | None = None
    share: float = 0.5

    def __post_init__(self) -> None:
        check_scales(wide=self.wide, narrow=self.narrow)
        check_level(self.share, "share")

    def __call__(self, weight: Weight) -> Tensor:
        """Declare the weight, and return its value."""
        wide = self.wide or weight.scale
        centre = weight.full(weight.centre)
        return weight.sample(_TwoNormals(centre, wide, self.narrow or wide / 10, self.share))


@dataclass(frozen=True)
class HierarchicalPrior(Prior):
    """Normal weights whose scale is learned, one for each parameter tensor.

    The weight ``w`` is ``centre + w.scale * w.unit``, from two sites: this non-centred form avoids
    the funnel that traps samplers and optimisers. ``w`` itself is a deterministic site.

    Parameters
    ----------
    scale
        The median of the scale's LogNormal prior. None takes that of the default Normal.
    spread
        The standard deviation of the scale's logarithm.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(3, (8,), 1), bn.nn.Gaussian(), HierarchicalPrior())
    """

    scale: float | None = None
    spread: float = 1.0

    def __post_init__(self) -> None:
        check_scales(scale=self.scale, spread=self.spread)

    def __call__(self, weight: Weight) -> Tensor:
        """Declare the weight, and return its value."""
        median = weight.full(self.scale or weight.scale)
        scale = weight.sample(dist.LogNormal(median.log(), self.spread), ".scale", median)
        start = (weight.value.detach() - weight.centre) / median
        unit = weight.sample(dist.Normal(weight.full(0.0), 1.0), ".unit", start)
        return deterministic(weight.name, weight.centre + scale * unit)


def is_centred_on_trained(prior: Any) -> bool:
    """Tell whether a weight's prior is centred on its trained value."""
    return isinstance(prior, NormalPrior) and prior.centre is not None


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _normal(
    centre: float, scale: float, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Distribution:
    """Building these on every run of the model would take a third of an eager step."""
    loc = torch.full((), centre, dtype=dtype, device=device)
    return dist.Normal(loc, scale).expand(shape).to_event(len(shape))


def _moved(prior: Distribution, device: torch.device) -> Distribution:
    """Return a user's distribution, which is built on the CPU, on the weight's device."""
    if device.type == "cpu":
        return prior
    moved = copy.copy(prior)
    for key, part in vars(prior).items():
        if isinstance(part, Tensor | Distribution):
            vars(moved)[key] = part.to(device) if isinstance(part, Tensor) else _moved(part, device)
    return moved


class _TwoNormals(dist.TorchDistribution):
    """Cheaper than MixtureSameFamily, which holds mixing weights for every entry."""

    arg_constraints: ClassVar = {"loc": constraints.real}
    support = constraints.real

    def __init__(self, loc: Tensor, wide: float, narrow: float, share: float) -> None:
        self.loc, self.wide, self.narrow, self.share = loc, wide, narrow, share
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_TwoNormals":
        return _TwoNormals(self.loc.expand(batch_shape), self.wide, self.narrow, self.share)

    @property
    def variance(self) -> Tensor:
        return torch.full_like(
            self.loc, self.share * self.wide**2 + (1 - self.share) * self.narrow**2
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc = self.loc.expand(*sample_shape, *self.loc.shape)
        scale = torch.where(torch.rand_like(loc) < self.share, self.wide, self.narrow)
        return loc + scale * torch.randn_like(loc)

    def log_prob(self, value: Tensor) -> Tensor:
        wide, narrow = (dist.Normal(self.loc, s).log_prob(value) for s in (self.wide, self.narrow))
        return torch.logaddexp(wide + math.log(self.share), narrow + math.log1p(-self.share))
