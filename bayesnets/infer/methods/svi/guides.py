"""Gaussian guides for SVI: three ways to turn a vector of free numbers into a covariance.

Each is ``diag(scale)`` times a unitless part. The optimiser's steps in that part are then the right
size for every weight, however tightly the data pin it down.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnets.posterior.draws import FactoredNormal
from bayesnets.runtime.seeds import Seed

MOST_FULL_RANK = 4096


class Spread(NamedTuple):
    """Offsets from the mean ``(draws, size)``, marginal variances ``(size,)`` and the entropy."""

    offsets: Tensor
    variance: Tensor
    entropy: Tensor


class GaussianGuide(ABC):
    """A covariance over ``size`` numbers. Its shape vector begins with the log scales."""

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank, self.noise_size = size, min(rank, size), size

    def start(self, scale: float | Tensor, seed: Seed, like: Tensor) -> Tensor:
        """Return the first shape vector."""
        if isinstance(scale, Tensor):
            return scale.log().to(like)
        return like.new_full((self.size,), math.log(scale))

    @abstractmethod
    def spread(self, shape: Tensor, noise: Tensor) -> Spread:
        """Apply the covariance's square root to noise of shape ``(draws, noise_size)``."""

    @abstractmethod
    def gaussian(self, mean: Tensor, shape: Tensor) -> FactoredNormal:
        """Return the guide in the form that a posterior keeps."""

    def _entropy(self, log_scale: Tensor) -> Tensor:
        return log_scale.sum() + 0.5 * self.size * math.log(2 * math.pi * math.e)


class MeanField(GaussianGuide):
    """Independent weights."""

    def spread(self, shape: Tensor, noise: Tensor) -> Spread:
        """Apply the covariance's square root."""
        scale = shape.exp()
        return Spread(scale * noise, scale.square(), self._entropy(shape))

    def gaussian(self, mean: Tensor, shape: Tensor) -> FactoredNormal:
        """Return the guide in the form that a posterior keeps."""
        return FactoredNormal(mean, shape.exp())


class LowRank(GaussianGuide):
    """Covariance S (I + U Uᵀ) S, with S diagonal and U of shape ``(size, rank)``."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(size, rank)
        self.noise_size = size + self.rank

    def start(self, scale: float | Tensor, seed: Seed, like: Tensor) -> Tensor:
        """Return the first shape vector. U = 0 would be a saddle point."""
        factor = 0.01 * seed.normal(self.size * self.rank, like=like)
        return torch.cat([super().start(scale, seed, like), factor])

    def spread(self, shape: Tensor, noise: Tensor) -> Spread:
        """Apply the covariance's square root."""
        log_scale, factor = self._parts(shape)
        own, shared = noise.split([self.size, self.rank], -1)
        scale = log_scale.exp()
        # det(I + U Uᵀ) = det(I + Uᵀ U), which is small.
        capacitance = torch.eye(self.rank).to(shape) + factor.T @ factor
        half_log_det = torch.linalg.cholesky_ex(capacitance).L.diagonal().log().sum()
        variance = scale.square() * (1 + factor.square().sum(1))
        return Spread(
            scale * (own + shared @ factor.T), variance, self._entropy(log_scale) + half_log_det
        )

    def gaussian(self, mean: Tensor, shape: Tensor) -> FactoredNormal:
        """Return the guide in the form that a posterior keeps."""
        log_scale, factor = self._parts(shape)
        return FactoredNormal(mean, log_scale.exp(), log_scale.exp()[:, None] * factor)

    def _parts(self, shape: Tensor) -> tuple[Tensor, Tensor]:
        log_scale, factor = shape.split([self.size, self.size * self.rank])
        return log_scale, factor.view(self.size, self.rank)


class FullRank(GaussianGuide):
    """Cholesky factor S (I + T), with S diagonal and T strictly lower triangular."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(size, rank)
        if size > MOST_FULL_RANK:
            raise MemoryError(
                f"A full-rank guide takes at most {MOST_FULL_RANK:,} latent numbers, and the model "
                f"has {size:,}. Use guide='low-rank', or BNN(..., bayesian='last')."
            )

    def start(self, scale: float | Tensor, seed: Seed, like: Tensor) -> Tensor:
        """Return the first shape vector."""
        return torch.cat([super().start(scale, seed, like), like.new_zeros(self.size**2)])

    def spread(self, shape: Tensor, noise: Tensor) -> Spread:
        """Apply the covariance's square root."""
        root = self._root(shape)
        return Spread(noise @ root.T, root.square().sum(1), self._entropy(shape[: self.size]))

    def gaussian(self, mean: Tensor, shape: Tensor) -> FactoredNormal:
        """Return the guide in the form that a posterior keeps."""
        return FactoredNormal(mean, torch.zeros_like(mean), self._root(shape))

    def _root(self, shape: Tensor) -> Tensor:
        log_scale, lower = shape.split([self.size, self.size**2])
        # A long row would add up the optimiser's jitter, so its entries are made smaller.
        unit = min(3.0, 10 / math.sqrt(self.size))
        lower = unit * lower.view(self.size, self.size).tril(-1)
        return log_scale.exp()[:, None] * (torch.eye(self.size).to(shape) + lower)


class WhitenedFullRank(FullRank):
    """The same Gaussians, with root R S (I + T), where R is a guess at that root."""

    def __init__(self, guess: Tensor) -> None:
        super().__init__(len(guess), len(guess))
        self._guess = guess
        self._log_volume = torch.linalg.slogdet(guess.cpu().double())[1].to(guess)

    def spread(self, shape: Tensor, noise: Tensor) -> Spread:
        """Apply one root after the other. The variances are sampled: exact ones cost size³."""
        whitened, _, entropy = super().spread(shape, noise)
        offsets = whitened @ self._guess.T
        return Spread(offsets, offsets.square().mean(0), entropy + self._log_volume)

    def gaussian(self, mean: Tensor, shape: Tensor) -> FactoredNormal:
        """Return the guide in the form that a posterior keeps."""
        return FactoredNormal(mean, torch.zeros_like(mean), self._guess @ self._root(shape))


GUIDES: dict[str, type[GaussianGuide]] = {
    "mean-field": MeanField,
    "low-rank": LowRank,
    "full-rank": FullRank,
}
