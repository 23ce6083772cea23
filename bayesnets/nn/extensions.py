"""What a method may add to a ``BNN``. A saved posterior names its extension, to rebuild it."""

import copy
from collections.abc import Callable
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayesnets.nn.bnn import BNN
from bayesnets.nn.epinet import WithEpinet
from bayesnets.nn.epistemic import FROZEN
from bayesnets.nn.hypermodel import WithHypermodel


class WithPriorFunction(nn.Module):
    """A BNN plus ``scale`` times a second, untrained network (Osband et al., 2018).

    The second network's weights are ``pyro.param`` sites that get no gradient. So each ensemble
    member draws its own when it starts afresh, and keeps them.
    """

    scale: Tensor  # a buffer, so that one compiled program serves every scale

    def __init__(self, base: BNN, scale: float) -> None:
        super().__init__()
        self.base, self.prior_net = base, copy.deepcopy(base.net)
        self.register_buffer("scale", torch.tensor(float(scale)))
        generator = torch.Generator().manual_seed(0)
        for weight in self.prior_net.parameters():
            if weight.requires_grad:
                order = torch.randperm(weight.numel(), generator=generator)
                weight.data = weight.data.flatten()[order].reshape(weight.shape)

    def forward(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Run the model under Pyro, and return the targets."""
        weights = self.base._sample_weights()
        output = self.base._output(weights, x)
        untrained = weights | {
            name: pyro.param(FROZEN + name, weight)
            for name, weight in self.prior_net.named_parameters()
            if weights.get(name) is not None
        }
        prior = functional_call(self.prior_net, untrained, (x,)).detach()
        return self.base._observe(output + self.scale * prior, y)


EXTENSIONS: dict[str, Callable[..., nn.Module]] = {
    "prior function": WithPriorFunction,
    "epinet": WithEpinet,
    "hypermodel": WithHypermodel,
}
