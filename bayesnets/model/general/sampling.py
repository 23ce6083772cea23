"""Draw from a model's distributions in ways that ``vmap`` can map over the posterior's draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, MultivariateNormal
from torch.overrides import TorchFunctionMode

from bayesnets.model.observation import Observation

_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.cauchy_}


class NoiseForEachDraw(TorchFunctionMode):
    """Rewords the steps of torch's samplers that ``vmap`` refuses, or warns of."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in _FILLS:  # the empty tensor that gets the noise must be a mapped one
            args = torch.rand_like(args[0]), *args[1:]
        elif func is torch.binomial:
            args = tuple(arg + 0 * torch.rand_like(arg) for arg in args)
        elif func is Tensor.clamp_:
            return args[0].copy_(torch.clamp(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


def quantile(distribution: Any, levels: Tensor) -> Tensor:
    """Draw at stratified levels where there is a quantile function, and else at random."""
    core = Observation.of(distribution, levels, None).distribution
    if isinstance(core, Categorical):
        return (core.probs.cumsum(-1)[..., :-1] < levels[..., None]).sum(-1)
    if isinstance(core, Bernoulli):
        return (levels < core.probs).to(core.probs.dtype)
    if isinstance(core, MultivariateNormal):
        return core.loc + (core.scale_tril * torch.special.ndtri(levels)[..., None, :]).sum(-1)
    try:
        return core.icdf(levels)
    except NotImplementedError:
        with NoiseForEachDraw():
            return core.sample()
