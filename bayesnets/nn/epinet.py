"""The epinet (Osband et al., 2023): a small network on a base network's features.

f(x, z) = base(x) + [G(x, h, z) + scale * P(x)] z

``h`` is the input of the base's last linear layer, with gradients stopped. ``G`` is learned. Column
``i`` of ``P`` is a tiny network that is never trained. Only ``G`` reads ``z``, so under ``vmap``
over indices the base and ``P`` run once.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bayesnets.model.inputs import parts
from bayesnets.model.modules import copied
from bayesnets.nn.bnn import BNN, observe_output, sample_weights, spread_of
from bayesnets.nn.epistemic import epistemic_index, frozen, learned
from bayesnets.nn.selection import LastLinear

LEARNED = "epinet."  # the prefix of G's sites
_PRIOR_WIDTH = 5


class WithEpinet(nn.Module):
    """A BNN plus an epinet; ``bayesnets.infer.Epinet`` explains the options.

    Its weights are sites, whose shapes follow from the first rows that it sees.
    """

    prior_scale: Tensor

    def __init__(
        self,
        base: BNN,
        index_size: int,
        hidden: Sequence[int],
        prior_scale: float,
        weight_scale: float,
        inputs: bool,
    ) -> None:
        super().__init__()
        self.base, self.index_size, self.hidden = base, index_size, hidden
        self.weight_scale, self.inputs = weight_scale, inputs
        self.register_buffer("prior_scale", torch.tensor(float(prior_scale)))

    def forward(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Run the model under Pyro, and return the targets."""
        z = epistemic_index(self.index_size, like=next(self.base.parameters(), None))
        weights = sample_weights(self.base)
        with LastLinear() as last:
            output = self.base.call(self.base.net, weights, copied(x))  # x is read again
        features = last.features_for(output)
        if not any(part.requires_grad for part in parts(x)):  # a gradient in x needs every path
            features = features.detach()
        seen_by_prior = features
        if self.inputs and _is_table(x) and features.ndim == 2:
            features, seen_by_prior = torch.cat([x, features], 1), x
        outputs = math.prod(output.shape[features.ndim - 1 :])
        change = (self._learned(features, z, outputs) * z).sum(-1)
        change = change + self.prior_scale * (self._prior(seen_by_prior, outputs) @ z)
        return observe_output(self.base, output + change.reshape(output.shape), y)

    def _learned(self, features: Tensor, z: Tensor, outputs: int) -> Tensor:
        """Return G, shape ``(..., outputs, index_size)``."""

        def weight(name: str, *shape: int) -> Tensor:
            return learned(LEARNED + name, shape, self.weight_scale * spread_of(self.base), z)

        def linear(name: str, value: Tensor, width: int) -> Tensor:
            matrix = weight(f"{name}.weight", width, value.shape[-1])
            return F.linear(value, matrix, weight(f"{name}.bias", width))

        # Two products instead of one over [features, z]: the large one then serves all indices.
        first, *rest = self.hidden
        value = linear("features", features, first)
        value = value + F.linear(z, weight("index.weight", first, len(z)))
        for number, width in enumerate(rest):
            value = linear(f"hidden.{number}", value.relu(), width)
        value = linear("output", value.relu(), outputs * self.index_size)
        return value.unflatten(-1, (outputs, self.index_size))

    def _prior(self, features: Tensor, outputs: int) -> Tensor:
        """Return P, shaped like G. On standardised features, P z has a variance of about 1."""
        count, fan_in = self.index_size, features.shape[-1]
        first = frozen("0.weight", (count * _PRIOR_WIDTH, fan_in), features)
        bias = frozen("0.bias", (count * _PRIOR_WIDTH,), features)
        value = F.linear(features, first) / math.sqrt(fan_in) + bias
        value = value.reshape(-1, count, _PRIOR_WIDTH).transpose(0, 1)
        for layer, shape in enumerate(pairwise([_PRIOR_WIDTH, _PRIOR_WIDTH, outputs]), 1):
            value = value.relu() @ frozen(f"{layer}.weight", (count, *shape), features)
        value = value * (math.sqrt(2 / count) / _PRIOR_WIDTH)
        return value.permute(1, 2, 0).reshape(*features.shape[:-1], outputs, count)


def _is_table(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()
