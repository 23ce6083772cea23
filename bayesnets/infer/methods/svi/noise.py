"""Make a guide's random numbers from one standard normal vector, which a compiled step is given."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet
from torch.overrides import TorchFunctionMode

from bayesnets.model.sites import core_of

_PROPOSALS = 6  # for a Gamma draw; each is rejected less than once in twenty


class SuppliedNoise(TorchFunctionMode):
    """Serves torch's samplers from one vector; given none, it counts what they need."""

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self._noise, self.used = noise, 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.rand and "generator" not in (kwargs or {}):
            return self._uniform(torch.empty(*args, **kwargs or {}))
        if func in (torch.randn, torch.randn_like) and "generator" not in (kwargs or {}):
            blank = torch.empty if func is torch.randn else torch.empty_like
            return self._normal(blank(*args, **kwargs or {}))
        if kwargs:
            return func(*args, **kwargs)
        match func, args:
            case Tensor.normal_, [blank]:
                return self._normal(blank)
            case torch.normal, [Tensor() as mean, Tensor() as scale]:
                return mean + scale * self._normal(mean + scale)
            case Tensor.uniform_, [blank, low, high]:
                return low + (high - low) * self._uniform(blank)
            case Tensor.exponential_, [blank]:
                return -self._uniform(blank).log()
            case Tensor.cauchy_, [blank]:
                return (math.pi * (self._uniform(blank) - 0.5)).tan()
            case torch.randperm, [int() as size]:
                return self._normal(torch.empty(size)).argsort()
            case torch._standard_gamma, [shape]:
                return self._gamma(shape)
        return func(*args)

    def _normal(self, like: Tensor) -> Tensor:
        first, self.used = self.used, self.used + like.numel()
        if self._noise is None or self.used > len(self._noise):  # a branch may need more
            return torch.randn_like(like)
        return self._noise[first : self.used].view(like.shape).to(like.dtype)

    def _uniform(self, like: Tensor) -> Tensor:
        eps = torch.finfo(like.dtype).eps
        return torch.special.ndtr(self._normal(like)).clamp(eps, 1 - eps)

    def _gamma(self, shape: Tensor) -> Tensor:
        """Marsaglia and Tsang's (2000) sampler, with the implicit gradient that torch gives it."""
        fixed = shape.detach()
        d = fixed + 2 / 3  # for a shape that is larger by one, which a uniform's root takes back
        value = d
        for _ in range(_PROPOSALS):
            x = self._normal(d)
            v = (1 + x / (9 * d).sqrt()) ** 3
            is_accepted = self._uniform(d).log() < x * x / 2 + d * (1 - v + v.clamp(min=0).log())
            value = torch.where(is_accepted, d * v, value)
        value = (value * self._uniform(d) ** (1 / fixed)).clamp(min=torch.finfo(d.dtype).tiny)
        return value + (shape - fixed) * torch._standard_gamma_grad(fixed, value)


def draw(distribution: Any) -> Tensor:
    """Sample so that gradients pass if they can. Shares are made from Gamma draws."""
    core = core_of(distribution)
    if isinstance(core, Beta | Dirichlet):
        dirichlet = core._dirichlet if isinstance(core, Beta) else core
        gammas = torch._standard_gamma(dirichlet.concentration)
        limits = torch.finfo(gammas.dtype)
        shares = (gammas / gammas.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps)
        return shares[..., 0] if isinstance(core, Beta) else shares
    return distribution.rsample() if distribution.has_rsample else distribution.sample()


def passes_gradients(distribution: Any) -> bool:
    """Tell whether ``draw`` is differentiable."""
    return distribution.has_rsample or isinstance(core_of(distribution), Beta | Dirichlet)
