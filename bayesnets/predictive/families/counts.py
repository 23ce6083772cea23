"""Families over 0, 1, 2, ..."""

from abc import abstractmethod

import numpy as np
import torch
from scipy import special

from bayesnets.predictive.families.base import Family, Parameters, Range, mixture_moments


class CountFamily(Family):
    """A family of counts whose variance is finite."""

    @abstractmethod
    def count_cdf(self, p: Parameters, k: np.ndarray) -> np.ndarray:
        """Give P(Y ≤ k) per draw, for whole k ≥ 0."""

    def is_discrete(self, p: Parameters) -> bool:
        """Counts are whole numbers."""
        return True

    def mean_range(self, p: Parameters) -> Range:
        """No count is negative."""
        return 0.0, np.inf

    def cdf(self, p: Parameters, y: np.ndarray) -> np.ndarray:
        """Average the draws' distribution functions."""
        return np.where(y < 0, 0.0, self.count_cdf(p, np.floor(y).clip(0)).mean(0))

    def quantile(self, p: Parameters, q: np.ndarray) -> np.ndarray:
        """Find the least count whose cdf reaches each level."""
        mean, variance = mixture_moments(*self.moments(p))
        return np.stack([self._bisect(p, level, mean, variance) for level in q])

    def _bisect(
        self, p: Parameters, q: float, mean: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        # Cantelli's inequality gives cdf(below) < q ≤ cdf(above), and each step keeps that so.
        below = np.floor(mean - np.sqrt(variance * (1 - q) / q) - 1).clip(-1)
        above = np.ceil(mean + np.sqrt(variance * q / (1 - q)))
        while True:
            middle = np.floor((below + above) / 2)
            undecided = (below < middle) & (middle < above)
            if not undecided.any():
                return np.where(np.isfinite(variance), above, np.nan)
            reached = self.cdf(p, middle) >= q
            above = np.where(undecided & reached, middle, above)
            below = np.where(undecided & ~reached, middle, below)


class Poisson(CountFamily):
    """Poisson counts, with parameter `rate`."""

    name = "poisson"
    parameters = ("rate",)
    torch_class = torch.distributions.Poisson

    def count_cdf(self, p: Parameters, k: np.ndarray) -> np.ndarray:
        """Give P(Y ≤ k) per draw."""
        return special.pdtr(k, p["rate"])

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Give one target for each draw and row."""
        return _poisson(p["rate"], rng)


class NegativeBinomial(CountFamily):
    """Overdispersed counts with mean `total_count * exp(logits)`, as in torch."""

    name = "negative_binomial"
    parameters = ("total_count", "logits")
    torch_class = torch.distributions.NegativeBinomial

    def count_cdf(self, p: Parameters, k: np.ndarray) -> np.ndarray:
        """Give P(Y ≤ k) per draw."""
        return special.betainc(p["total_count"], k + 1, special.expit(-p["logits"]))

    def sample(self, p: Parameters, rng: np.random.Generator) -> np.ndarray:
        """Draw a Poisson count with a gamma rate."""
        return _poisson(rng.gamma(p["total_count"], np.exp(p["logits"])), rng)


def _poisson(rate: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # Wide priors give rates past NumPy's limit, where the noise is under a part in 10⁹.
    return np.where(rate < 1e18, rng.poisson(np.minimum(rate, 1e18)), rate)
