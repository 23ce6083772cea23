"""What every family can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import special
from torch.distributions import Distribution, constraints

Parameters = Mapping[str, np.ndarray]
"""Arrays of shape `(draw, obs, ...)`; float64 by the time a family computes with them."""

Range = tuple[np.ndarray | float, np.ndarray | float]
"""The least and the largest value: one of each, or one for each row and output."""


@dataclass(frozen=True)
class Family(ABC):
    """A kind of likelihood, without its parameters.

    `log_prob`, `moments` and `sample` answer per draw. `cdf`, `probit` and `quantile` answer for
    the equal mixture over draws, one output at a time.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]]
    torch_class: ClassVar[Any]
    class_axes: ClassVar[int] = 0  # trailing parameter axes that the target lacks
    has_point_mass: ClassVar[bool] = False  # whether a cdf that is otherwise continuous jumps
    probit_limit: ClassVar[float] = 8.0  # Φ(8) is as near to 1 as float64 can tell apart

    @property
    def is_joint(self) -> bool:
        """Whether `log_prob` scores the last axis of outputs together, leaving out any NaN."""
        return False

    def to_dict(self) -> dict[str, Any]:
        """Describe the family in JSON's types."""
        return {"name": self.name}

    def distribution(self, parameters: Mapping[str, torch.Tensor]) -> Distribution:
        """Rebuild the torch distribution, from tensors with any leading axes."""
        return self.torch_class(**parameters, validate_args=False)

    def constraint(self, name: str) -> constraints.Constraint:
        """Give the set in which a parameter lives."""
        return self.torch_class.arg_constraints[name]

    def target_shape(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of one row's target."""
        shape = next(iter(p.values())).shape
        return shape[2 : len(shape) - self.class_axes]

    def elements(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of the independent targets, `(draw, obs, ...)`."""
        return next(iter(p.values())).shape[:2] + self.target_shape(p)

    def by_element(self, p: Parameters) -> tuple["Family", Parameters]:
        """Give the family of one element alone, and those of the parameters that it takes."""
        return self, p

    def dims(self, name: str, p: Parameters) -> tuple[str, ...]:
        """Name a parameter's axes after `(draw, obs)`."""
        return output_dims(len(self.target_shape(p))) + ("class",) * self.class_axes

    def is_discrete(self, p: Parameters) -> bool:
        """Tell whether targets are whole numbers."""
        return False

    def has_exact_cdf(self, p: Parameters) -> bool:
        """Tell whether `cdf` is a formula, as opposed to a count of samples."""
        return True

    def tail_index(self, p: Parameters) -> np.ndarray | float:
        """Give the mixture's α in P(|Y| > y) ~ y^-α. Only moments of order below α exist."""
        return np.inf

    def log_prob(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give the log-likelihood of targets `(obs, ...)`, with the shape of `elements`."""
        value = torch.tensor(y, device="cpu")
        return self.distribution(as_tensors(p)).log_prob(value).numpy()

    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Give each draw's mean and variance; NaN or infinite where they do not exist."""
        distribution = self.distribution(as_tensors(p))
        return distribution.mean.numpy(), distribution.variance.numpy()

    def mean_range(self, p: Parameters) -> Range:
        """Give the range that no mean of this family can leave."""
        return -np.inf, np.inf

    @abstractmethod
    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Give one target for each draw and row."""

    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give the mixture's P(Y ≤ y), with the shape of `y`."""
        raise ValueError(f"A {self.name} predictive has no cdf.")

    def quantile(self, p: Parameters, q: np.ndarray) -> np.ndarray:
        """Give the mixture's quantiles at the levels `q`: `(len(q), obs, ...)`."""
        return np.stack([self.from_probit(p, z) for z in special.ndtri(q)])

    def probit(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give Φ⁻¹(cdf(y)), which is nearly linear in y and so is quick to invert."""
        return special.ndtri(self.cdf(p, y)).clip(-self.probit_limit, self.probit_limit)

    def from_probit(self, p: Parameters, z: np.ndarray | float) -> np.ndarray:
        """Invert `probit`, for one `z` or one per row and output."""
        raise ValueError(f"A {self.name} predictive has no continuous cdf to invert.")

    def rescale(self, p: Parameters, shift: np.ndarray, scale: np.ndarray) -> Parameters:
        """Give the parameters of `shift + scale * Y`."""
        raise ValueError(
            f"A {self.name} predictive cannot change units, because the result would leave its "
            "family. Fit the model to targets in the units you want."
        )


def mixture_moments(means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool per-draw moments by the law of total variance."""
    return means.mean(0), variances.mean(0) + spread_of(means)


def spread_of(means: np.ndarray) -> np.ndarray:
    """Give the variance over draws: exactly zero for equal draws, infinite for infinite ones."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(means).any(0), np.inf, (means - means[0]).var(0))


def existing_moments(
    mean: np.ndarray, variance: np.ndarray, tail_index: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Strike out estimates of moments that do not exist; a finite sum would hide that."""
    index = tail_index - 1e-6
    return np.where(index <= 1, np.nan, mean), np.where(index <= 2, np.inf, variance)


def probit_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Give nodes and weights for E f(Z), Z standard normal, by the trapezoid rule."""
    nodes = np.linspace(-7.5, 7.5, 61)
    weights = np.exp(-0.5 * nodes**2)
    return nodes, weights / weights.sum()


def weighted_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and variance over quadrature nodes; NaN if the nodes stop short of either."""

    def average(terms: np.ndarray) -> np.ndarray:
        size = np.abs(terms)
        cut_short = weights[0] * (size[0] + size[-1]) > 1e-3 * np.tensordot(weights, size, 1)
        return np.where(cut_short, np.nan, np.tensordot(weights, terms, 1))

    mean = average(values)
    return mean, average((values - mean) ** 2)


def find_roots(
    excess: Callable[[np.ndarray, np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Solve the increasing functions `excess(x, which) = 0`, each bracketed by `low` and `high`.

    `which` holds the indices of the problems that are still open.
    """
    from scipy.optimize.elementwise import find_root

    roots = low.copy()
    which = np.flatnonzero(low < high)
    if len(which):
        found = find_root(
            excess, (low[which], high[which]), args=(which,), tolerances={"fatol": 1e-11}
        )
        # Rounding can push a root that sits on one end of its bracket just outside it.
        nearer_end = np.where(found.f_bracket[0] >= 0, low[which], high[which])
        roots[which] = np.where(found.status == -1, nearer_end, found.x)
    return roots


def output_dims(count: int) -> tuple[str, ...]:
    """Name the axes of one row's target."""
    return ("output",) if count == 1 else tuple(f"output_{axis}" for axis in range(count))


def as_tensors(p: Parameters) -> dict[str, torch.Tensor]:
    """View arrays as tensors, copying only those that torch cannot share."""
    return {name: torch.from_numpy(np.require(a, requirements=["C", "W"])) for name, a in p.items()}
