"""The linear hypermodel (Dwaracherla et al., 2020): weights that are linear in the index.

f(x, z) = net(x; b + A z) + scale * net(x; b0 + A0 z)

``b`` and ``A`` are learned. ``b0`` and ``A0`` are drawn once, ``A0`` for the last layer and ``b0``
for the others. So the prior function has mean zero, and its hidden layers run once for all indices.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bayesnets.model.modules import copied, duplicate
from bayesnets.nn.bnn import BNN, observe_output, sample_weights, spread_of
from bayesnets.nn.epistemic import epistemic_index, frozen, learned
from bayesnets.nn.priors import Weight
from bayesnets.nn.selection import same_layer

SLOPES = "hypermodel."  # the prefix of A's sites; b keeps the weights' own names


class WithHypermodel(nn.Module):
    """A BNN whose Bayesian weights move with an index, plus a prior function."""

    prior_scale: Tensor

    def __init__(self, base: BNN, index_size: int, prior_scale: float, weight_scale: float) -> None:
        super().__init__()
        self.base, self.index_size, self.weight_scale = base, index_size, weight_scale
        self.register_buffer("prior_scale", torch.tensor(float(prior_scale)))
        # The prior function needs batch-norm statistics of its own, but no copy of the weights.
        self.prior_net = duplicate(base.net, sharing=base.net.parameters())

    def forward(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Run the model under Pyro, and return the targets."""
        z = epistemic_index(self.index_size, like=next(self.base.parameters(), None))
        weights = sample_weights(self.base)
        untrained, scale = dict(weights), self.weight_scale * spread_of(self.base)
        names = [name for name, value in weights.items() if value is not None]
        last = same_layer(names[-1], names) if names else []
        for name in names:
            value = weights[name]
            untrained[name] = self._untrained(name, value, z, moves=name in last)
            if self.base.priors[name] is not None:
                slopes = learned(SLOPES + name, (len(z), *value.shape), scale, z)
                weights[name] = value + torch.tensordot(z, slopes, 1)
        output = self.base.call(self.base.net, weights, copied(x))  # x is read again
        prior_output = self.base.call.untrained(self.prior_net, untrained, x)
        return observe_output(self.base, output + self.prior_scale * prior_output, y)

    def _untrained(self, name: str, like: Tensor, z: Tensor, moves: bool) -> Tensor:
        """Return a weight of the prior function, as large as the default prior makes it."""
        layer = dict(self.base.net.named_modules())[name.rpartition(".")[0]]
        usual = Weight.of(name, like, layer)
        if not moves:
            return usual.centre + usual.scale * frozen(name, like.shape, z)
        direction = torch.tensordot(z, frozen(name, (len(z), *like.shape), z), 1)
        return usual.scale / math.sqrt(2 * len(z)) * direction
