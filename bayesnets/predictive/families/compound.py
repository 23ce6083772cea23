"""The family of rows that each have latents of their own, which are averaged out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayesnets.predictive.families.base import Family, Parameters, Range, mixture_moments
from bayesnets.predictive.families.classes import Bernoulli, ClassFamily


@dataclass(frozen=True)
class Compound(Family):
    """Each draw is an equal mixture of `base`, whose spread is therefore aleatoric.

    The components lie on the last axis of each parameter, `(draw, obs, ..., component)`. Several
    outputs are each scored by their own marginal.
    """

    base: Family

    name = "compound"

    @classmethod
    def of(cls, base: Family, p: Parameters, components: int) -> tuple[Family, Parameters]:
        """Pool each run of `components` draws. A mixture over classes is of the same family."""
        if isinstance(base, ClassFamily):
            log_probs = base.log_probs({"logits": p["logits"].astype(np.float64)})
            logits = special.logsumexp(_by_draw(log_probs, components), 1)
            is_binary = isinstance(base, Bernoulli)
            return base, {"logits": logits[..., 1] - logits[..., 0] if is_binary else logits}
        return cls(base), {k: np.moveaxis(_by_draw(v, components), 1, -1) for k, v in p.items()}

    @property
    def is_joint(self) -> bool:
        """Ask the base."""
        return self.base.is_joint

    def to_dict(self) -> dict[str, Any]:
        """Describe the family in JSON's types."""
        return {"name": self.name, "base": self.base.to_dict()}

    def target_shape(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of one row's target."""
        return self.base.target_shape(_first(p))

    def elements(self, p: Parameters) -> tuple[int, ...]:
        """Give the shape of the independent targets, `(draw, obs, ...)`."""
        return self.base.elements(_first(p))

    def by_element(self, p: Parameters) -> tuple[Family, Parameters]:
        """Ask the base."""
        base, parameters = self.base.by_element(p)
        return Compound(base), parameters

    def dims(self, name: str, p: Parameters) -> tuple[str, ...]:
        """Name a parameter's axes after `(draw, obs)`."""
        return (*self.base.dims(name, _first(p)), "component")

    def is_discrete(self, p: Parameters) -> bool:
        """Ask the base."""
        return self.base.is_discrete(_first(p))

    def has_exact_cdf(self, p: Parameters) -> bool:
        """Ask the base."""
        return self.base.has_exact_cdf(_first(p))

    def tail_index(self, p: Parameters) -> np.ndarray | float:
        """The heaviest component decides."""
        return self.base.tail_index(_as_draws(p))

    def log_prob(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Average the components' densities."""
        terms = _by_draw(self.base.log_prob(_as_draws(p), y), _count(p))
        return special.logsumexp(terms, 1) - np.log(_count(p))

    def moments(self, p: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Pool the components' by the law of total variance."""
        moments = self.base.moments(_as_draws(p))
        return mixture_moments(*(_by_draw(m, _count(p)).swapaxes(0, 1) for m in moments))

    def mean_range(self, p: Parameters) -> Range:
        """Ask the base."""
        return self.base.mean_range(_as_draws(p))

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Pick a component for each draw and row."""
        draws, rows = next(iter(p.values())).shape[:2]
        draw, row = np.ogrid[:draws, :rows]
        chosen = rng.integers(_count(p), size=(draws, rows))
        return self.base.sample({k: v[draw, row, ..., chosen] for k, v in p.items()}, rng)

    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Give P(Y ≤ y) under all components of all draws."""
        return self.base.cdf(_as_draws(p), y)

    def quantile(self, p: Parameters, q: np.ndarray) -> np.ndarray:
        """Give quantiles under all components of all draws."""
        return self.base.quantile(_as_draws(p), q)

    def from_probit(self, p: Parameters, z: np.ndarray | float) -> np.ndarray:
        """Invert `probit`."""
        return self.base.from_probit(_as_draws(p), z)

    def rescale(self, p: Parameters, shift: np.ndarray, scale: np.ndarray) -> Parameters:
        """Rescale every component."""
        return self.base.rescale(p, shift[..., None], scale[..., None])


def _count(p: Parameters) -> int:
    return next(iter(p.values())).shape[-1]


def _first(p: Parameters) -> Parameters:
    return {name: value[..., 0] for name, value in p.items()}


def _as_draws(p: Parameters) -> Parameters:
    moved = {name: np.moveaxis(value, -1, 1) for name, value in p.items()}
    return {name: v.reshape(v.shape[0] * v.shape[1], *v.shape[2:]) for name, v in moved.items()}


def _by_draw(values: np.ndarray, components: int) -> np.ndarray:
    return values.reshape(len(values) // components, components, *values.shape[1:])
