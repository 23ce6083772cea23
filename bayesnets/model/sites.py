"""A model's unknowns: their roles, their supports, and their places in a flat vector."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints


class Role(Enum):
    """What a site is to a fit."""

    GLOBAL = auto()  # a latent that all rows share
    PER_ROW = auto()  # a latent that belongs to one row
    SUMMED_OUT = auto()  # a discrete latent
    INDEX = auto()  # an epistemic index, which keeps its prior
    POINT = auto()  # a pyro.param, which gets a point estimate


@dataclass(frozen=True)
class Site:
    """An unknown of the model.

    Attributes
    ----------
    name
        The name in ``pyro.sample`` or ``pyro.param``.
    shape
        The shape of its value.
    start
        The centre of its initial values, in unconstrained space.
    spread
        Their standard deviation; zero if the model gives the initial value.
    support
        The constraint on its value.
    is_weight
        Whether the initial value comes from a torch module.
    is_builtin
        Whether the library wrote its prior, which then depends on nothing else.
    """

    name: str
    role: Role
    shape: torch.Size
    start: Tensor
    spread: float
    support: constraints.Constraint
    is_weight: bool
    is_builtin: bool = False

    @property
    def is_latent(self) -> bool:
        """Whether it has a prior."""
        return self.role is not Role.POINT

    def takes(self, shape: Sequence[int]) -> bool:
        """Tell whether a value has its shape, but for the axes that Pyro adds for plates."""
        return tuple(shape) == (1,) * (len(shape) - len(self.shape)) + tuple(self.shape)


class Layout:
    """Sites laid end to end in unconstrained space, latent sites first.

    Attributes
    ----------
    sites, slices
        Each site, and its place in the vector, by name.
    size, latent_size
        Length of the vector, and of the part that holds latent sites.
    """

    def __init__(self, sites: Iterable[Site], dtype: torch.dtype, device: torch.device) -> None:
        self.sites = {site.name: site for site in sites}
        self.dtype, self.device = dtype, device
        self.slices, self.size = {}, 0
        for name, site in self.sites.items():
            self.slices[name] = slice(self.size, self.size + site.start.numel())
            self.size += site.start.numel()
        self.latent_size = sum(s.start.numel() for s in self.sites.values() if s.is_latent)

    @property
    def start(self) -> Tensor:
        """The centre of the initial vectors."""
        return self.flatten({name: site.start for name, site in self.sites.items()})

    def names(self, wanted: Callable[[Site], bool]) -> list[str]:
        """Return the names of the sites that pass a test."""
        return [name for name, site in self.sites.items() if wanted(site)]

    def split(self, theta: Tensor) -> dict[str, Tensor]:
        """Cut vectors of shape ``(..., size)`` into sites."""
        if not self.sites:
            return {}
        pieces = theta.split([site.start.numel() for site in self.sites.values()], -1)
        return {
            name: piece.reshape(theta.shape[:-1] + site.start.shape)
            for (name, site), piece in zip(self.sites.items(), pieces, strict=True)
        }

    def flatten(self, values: Mapping[str, Tensor | float]) -> Tensor:
        """Join sites into one vector. Values broadcast, and a missing site is zero."""
        theta = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        for name, piece in self.split(theta).items():
            piece.copy_(torch.as_tensor(values.get(name, 0.0), dtype=self.dtype).detach())
        return theta


def shape_of(distribution: Distribution) -> torch.Size:
    """Return the shape of one sample."""
    return distribution.batch_shape + distribution.event_shape


def acts_as(distribution: Any, *kinds: Any) -> bool:
    """Tell whether a distribution has the density of one of these classes; a subclass may not."""
    return any(
        isinstance(distribution, kind) and type(distribution).log_prob is kind.log_prob
        for kind in kinds
    )


def core_of(prior: Any) -> Any:
    """Return a distribution without its ``to_event`` wrappers."""
    return core_of(prior.base_dist) if acts_as(prior, Independent) else prior


def support_of(prior: Distribution) -> constraints.Constraint:
    """Return a prior's support in a form that torch can transform to, as a mixture's is not."""
    return _unmixed(prior.support)


def elementwise(support: Any) -> Any:
    """Return the constraint on each entry of a value."""
    is_wrapped = isinstance(support, constraints.independent)
    return elementwise(support.base_constraint) if is_wrapped else support


def bounds_of(support: Any) -> list[Any]:
    """Return the tensors and numbers that a support is made of."""
    if isinstance(support, constraints.Constraint):
        return bounds_of(list(vars(support).values()))
    if isinstance(support, list | tuple):
        return [bound for part in support for bound in bounds_of(part)]
    return [support] if isinstance(support, Tensor | int | float) else []


def is_unconstrained(support: Any) -> bool:
    """Tell whether a support is all real numbers."""
    return elementwise(_unmixed(support)) is constraints.real


def _unmixed(support: Any) -> Any:
    if isinstance(support, constraints.independent):
        return constraints.independent(
            _unmixed(support.base_constraint), support.reinterpreted_batch_ndims
        )
    is_mixture = isinstance(support, constraints.MixtureSameFamilyConstraint)
    return _unmixed(support.base_constraint) if is_mixture else support
