"""The family of any distribution that has `log_prob` and `sample`.

Each summary uses the distribution's own closed form if it has one, then quadrature over its
quantile function, and Monte Carlo last. Every row is simulated from the same seed, so its result
repeats and does not depend on the other rows.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro.distributions import SineBivariateVonMises
from scipy import special
from torch.distributions import Distribution, VonMises, constraints

from bayesnets.model.walls import margin_of
from bayesnets.predictive.families.base import (
    Family,
    Parameters,
    Range,
    as_tensors,
    existing_moments,
    output_dims,
    probit_quadrature,
    weighted_moments,
)
from bayesnets.predictive.families.blueprint import Blueprint, is_library
from bayesnets.process import seeded

SIMULATIONS = 16_384  # per row, shared among the draws
LEAST_PER_DRAW = 16


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """Keep the tensors that a distribution makes beside its own, whatever the default device."""
    with torch.device("cpu"):
        yield


@dataclass(frozen=True)
class General(Family):
    """A distribution rebuilt from a blueprint.

    One row's target has the shape `outputs + event`; `outputs` are its independent axes.
    """

    blueprint: Blueprint
    outputs: tuple[int, ...]
    event: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        """The distribution's class name, such as "LogNormal"."""
        return self.blueprint.plan["root"]["class"].rpartition(".")[2]

    @property
    def parameters(self) -> tuple[str, ...]:  # type: ignore[override]
        """The names of its tensors."""
        return tuple(self.blueprint.plan["tensors"])

    def to_dict(self) -> dict[str, Any]:
        """Describe the family in JSON's types."""
        shapes = {"outputs": list(self.outputs), "event": list(self.event)}
        return {"name": self.name, "blueprint": self.blueprint.plan, **shapes}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> "General":
        """Invert `to_dict`."""
        blueprint = Blueprint.from_plan(description["blueprint"])
        return cls(blueprint, tuple(description["outputs"]), tuple(description["event"]))

    def distribution(self, parameters: Mapping[str, torch.Tensor]) -> Distribution:
        """Rebuild the torch distribution, from tensors with any leading axes."""
        return self.blueprint.build(parameters)

    def constraint(self, name: str) -> constraints.Constraint:
        """Give the set in which a parameter lives."""
        return self.blueprint.constraint(name)

    def target_shape(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of one row's target."""
        return self.outputs + self.event

    def elements(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of the independent targets, which lacks the event's axes."""
        return next(iter(p.values())).shape[:2] + self.outputs

    def by_element(self, p: Parameters) -> tuple[Family, Parameters]:
        """An event stays whole."""
        return replace(self, outputs=()), p

    def dims(self, name: str, p: Parameters) -> tuple[str, ...]:
        """Name a parameter's axes after `(draw, obs)`."""
        own = range(self.blueprint.plan["tensors"][name]["trailing"])
        shared = output_dims(len(self.outputs + self.event))[: len(self.outputs)]
        return shared + tuple(f"{name}_dim_{axis}" for axis in own)

    @_on_cpu()
    def is_discrete(self, p: Parameters) -> bool:
        """Ask the distribution's support."""
        support = _support(self._rebuild({name: value[:1, :1] for name, value in p.items()}))
        return support is not None and support.is_discrete

    @_on_cpu()
    def mean_range(self, p: Parameters) -> Range:
        """Take the ends of the support, where it has one of each for a target."""
        support: Any = _support(self._rebuild(p))
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        if support in (constraints.simplex, constraints.one_hot, constraints.boolean):
            return 0.0, 1.0
        shape = self.elements(p) + self.event

        def end(name: str, default: float) -> np.ndarray:
            value = np.asarray(getattr(support, name, default), float)
            return np.broadcast_to(value if value.shape in ((), shape) else default, shape)

        least = 0 if isinstance(support, constraints.multinomial) else -np.inf
        return end("lower_bound", least).min(0), end("upper_bound", np.inf).max(0)

    @_on_cpu()
    def has_exact_cdf(self, p: Parameters) -> bool:
        """Try the distribution's own."""
        return self._exact_cdf({name: value[:1, :1] for name, value in p.items()}) is not None

    @_on_cpu()
    def tail_index(self, p: Parameters) -> np.ndarray:
        """The heaviest draw decides."""
        return np.asarray(np.inf) if self._has_angles else _tail_index(self._rebuild(p)).min(0)

    @_on_cpu()
    def log_prob(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give -inf outside the support, where the distribution's formula may give anything."""
        return _log_density(self._rebuild(p), torch.tensor(y)).numpy()

    @_on_cpu()
    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Give one target for each draw and row."""
        with seeded(int(rng.integers(2**63))):
            return self._rebuild(p).sample().double().numpy()

    @_on_cpu()
    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Give each draw's mean and variance; NaN or infinite where they do not exist."""
        if self._has_angles:
            simulated = self._simulate(p, _sample_moments, axis=2)
            return simulated[0], simulated[1]
        if exact := self.exact_moments(as_tensors(p)):
            return exact[0].numpy(), exact[1].numpy()
        distribution = self._rebuild(p)
        estimate = _quadrature(distribution)
        if estimate is None:
            estimate = tuple(self._simulate(p, _sample_moments, axis=2))
        return existing_moments(estimate[0], estimate[1], _tail_index(distribution))

    def exact_moments(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor] | None:
        """Give the mean and variance as differentiable tensors, if both have a closed form."""
        distribution = self.distribution(tensors)
        shape = distribution.batch_shape + distribution.event_shape
        mean, variance = (_closed_form(distribution, name) for name in ("mean", "variance"))
        if mean is None or variance is None or self._has_angles:
            return None
        return [mean.expand(shape), variance.expand(shape)]

    @_on_cpu()
    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give the mixture's P(Y ≤ y)."""
        exact = self._exact_cdf(p)
        if exact is not None:
            return exact(y)
        return self._simulate(p, lambda samples, row: (samples <= y[row]).mean((0, 1)), axis=0)

    @_on_cpu()
    def quantile(self, p: Parameters, q: np.ndarray) -> np.ndarray:
        """Solve the mixture's cdf, or else sort simulated targets."""
        if self.has_exact_cdf(p):
            return super().quantile(p, q)
        return self._simulate(
            p, lambda samples, row: np.quantile(samples, q, (0, 1), method="inverted_cdf"), axis=1
        )

    @_on_cpu()
    def from_probit(self, p: Parameters, z: np.ndarray | float) -> np.ndarray:
        """Bisect the floats in their order as integers, which needs no bracket and no scale."""
        exact = self._exact_cdf(p)
        if exact is None:
            raise ValueError(f"The {self.name} distribution has no cdf in closed form.")
        shape = (next(iter(p.values())).shape[1], *self.target_shape(p))
        level = special.ndtr(np.clip(z, -self.probit_limit, self.probit_limit))
        above = np.full(shape, 1e300).view(np.int64)
        below = -above
        for _ in range(64):
            middle = (below >> 1) + (above >> 1) + (below & above & 1)
            reached = exact(_as_float(middle)) >= level
            below, above = np.where(reached, below, middle), np.where(reached, middle, above)
        return _as_float(above)

    @property
    def _has_angles(self) -> bool:
        """Angles have circular moments, unlike their samples', and a density that never falls."""
        classes = self.blueprint.classes.values()
        return any(issubclass(cls, VonMises | SineBivariateVonMises) for cls in classes)

    def _rebuild(self, p: Parameters) -> Distribution:
        return self.distribution(as_tensors(p))

    def _exact_cdf(self, p: Parameters) -> Callable[[np.ndarray], np.ndarray] | None:
        distribution = self._rebuild(p)
        inside = _typical(distribution)
        if self.event or _closed_form(distribution, "cdf", inside) is None or self.is_discrete(p):
            return None

        def cdf(y: np.ndarray) -> np.ndarray:
            value = torch.tensor(y).expand(inside.shape)
            valid = _in_support(distribution, value)
            per_draw = distribution.cdf(torch.where(valid, value, inside))
            beyond = (value > inside).double()
            return torch.where(valid & ~per_draw.isnan(), per_draw, beyond).mean(0).numpy()

        return cdf

    def _simulate(self, p: Parameters, summarise: Callable, axis: int) -> np.ndarray:
        """Stack `summarise(samples, row)` along `axis`; samples are `(simulation, draw, ...)`."""
        draws, rows = next(iter(p.values())).shape[:2]
        count = max(math.ceil(SIMULATIONS / draws), LEAST_PER_DRAW)
        summaries = []
        for row in range(rows):
            # Some of Pyro's samplers mix up a batch if they are given a sample shape as well.
            tensors = as_tensors({name: value[:, row] for name, value in p.items()})
            copies = {name: value.expand(count, *value.shape) for name, value in tensors.items()}
            with seeded(0):
                samples = self.distribution(copies).sample()
            summaries.append(summarise(samples.double().numpy(), row))
        return np.stack(summaries, axis)


def _typical(distribution: Distribution) -> torch.Tensor:
    """Give some point of the support."""
    with seeded(0):
        return distribution.sample().double()


def _as_float(rank: np.ndarray) -> np.ndarray:
    return np.sign(rank) * np.abs(rank).view(np.float64)


def _closed_form(distribution: Distribution, name: str, *arguments: Any) -> torch.Tensor | None:
    """Evaluate a property or method, unless it is missing or describes a parent class."""
    for cls in type(distribution).__mro__:
        if name in vars(cls):
            break
        if "log_prob" in vars(cls) and not is_library(cls):
            return None
    try:
        found = getattr(distribution, name)
        return found(*arguments) if arguments else found
    except NotImplementedError:
        return None


def _quadrature(distribution: Distribution) -> tuple[np.ndarray, ...] | None:
    if distribution.event_shape:
        return None
    nodes, weights = probit_quadrature()
    levels = torch.from_numpy(special.ndtr(nodes)).reshape(-1, *[1] * len(distribution.batch_shape))
    values = _closed_form(distribution, "icdf", levels)
    return None if values is None else weighted_moments(values.numpy(), weights)


def _sample_moments(samples: np.ndarray, row: int) -> np.ndarray:
    means, variances = samples.mean(0), samples.var(0, ddof=1)
    # Simulation noise in the means would pass for epistemic variance, so it is shrunk away.
    centre, spread = means.mean(0), means.var(0)
    noise = variances.mean(0) / len(samples) * (1 - 1 / len(means))
    signal = np.divide(spread - noise, spread, out=np.zeros_like(spread), where=spread > noise)
    return np.stack([centre + (means - centre) * np.sqrt(signal), variances])


def _tail_index(distribution: Distribution) -> np.ndarray:
    """Measure each draw's tail index from the slope of its log density, far out."""
    inside = _typical(distribution)
    size = math.prod(distribution.event_shape)
    directions = [*torch.eye(size, dtype=torch.bool), torch.ones(size, dtype=torch.bool)]
    index = torch.full(distribution.batch_shape, torch.inf, dtype=torch.float64)
    for moved in directions[: 1 if size == 1 else None]:
        for sign in (-1, 1):
            near, far = (
                _log_density(
                    distribution, inside.masked_fill(moved.reshape(distribution.event_shape), y)
                )
                for y in (sign * 1e50, sign * 1e100)
            )
            slope = (near - far) / math.log(1e50) - moved.sum()
            # No density falls more slowly than 1/y; a flat one is a formula that has overflowed.
            index = torch.where(slope > -0.5, torch.minimum(index, slope), index)
    return index.reshape(index.shape + (1,) * len(distribution.event_shape)).numpy()


def _support(distribution: Distribution) -> constraints.Constraint | None:
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if support is None or constraints.is_dependent(support) else support


def _in_support(distribution: Distribution, value: torch.Tensor) -> torch.Tensor:
    support = _support(distribution)
    if support is None:
        return torch.ones(distribution.batch_shape, dtype=torch.bool)
    value = value.expand(distribution.batch_shape + distribution.event_shape)
    tests = [support.check(value)]
    if (margin := margin_of(distribution, value)) is not None:  # a shift hides its base's support
        tests += list(margin >= 0)
    return torch.cat([test.reshape(*distribution.batch_shape, -1) for test in tests], -1).all(-1)


def _log_density(distribution: Distribution, value: torch.Tensor) -> torch.Tensor:
    valid = _in_support(distribution, value)
    if not valid.all():
        keep = valid.reshape(valid.shape + (1,) * len(distribution.event_shape))
        value = torch.where(keep, value, _typical(distribution))
    return torch.where(valid, distribution.log_prob(value), -torch.inf)
