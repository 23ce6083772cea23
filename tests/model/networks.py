"""Torch modules as people write them. Each block maps rows of four numbers to rows of four."""

import warnings

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.problems import seeded


class Calls(nn.Module):
    """A module whose forward is ``function(self, x)``."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", None)

    def forward(self, x):
        self.calls += 1
        self.last = self.seen = x.detach()
        return x


def linear():
    return nn.Linear(4, 4)


def twice():
    layer = linear()
    return nn.Sequential(layer, nn.Tanh(), layer)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def saving(reentrant):
    def forward(self, x):  # torch's reentrant form needs an input that has a gradient
        return checkpoint(self.body, self.first(x), use_reentrant=reentrant)

    return lambda: Calls(forward, first=linear(), body=nn.Sequential(linear(), nn.Tanh(), linear()))


def on_sequences(layer):
    return Calls(lambda self, x: self.layer(x.unflatten(1, (2, 2)))[0].flatten(1), layer=layer)


def quietly(make, *args):
    with warnings.catch_warnings(action="ignore"):  # torch deprecates what people still write
        return make(*args)


BLOCKS = {
    "twice": twice,
    "tied": tied,
    "in place": lambda: nn.Sequential(Calls(lambda _, x: x.div_(2)), linear()),
    "leaky in place": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), linear()),
    "checkpoint": saving(False),
    "reentrant checkpoint": saving(True),
    "spectral norm": lambda: parametrizations.spectral_norm(linear(), n_power_iterations=500),
    "spectral hook": lambda: nn.utils.spectral_norm(linear(), n_power_iterations=500),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "whole weight norm": lambda: parametrizations.weight_norm(linear(), dim=None),
    "bias norm": lambda: parametrizations.weight_norm(linear(), "bias"),
    "weight hook": lambda: quietly(nn.utils.weight_norm, linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.3),
    "parallel": lambda: nn.DataParallel(linear()),
    "counting": lambda: nn.Sequential(linear(), Counting()),
    "batch norm": lambda: nn.Sequential(linear(), nn.BatchNorm1d(4)),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)),
        nn.InstanceNorm1d(1, affine=True, track_running_stats=True),
        nn.Flatten(),
        linear(),
    ),
    "recurrent": lambda: on_sequences(nn.GRU(2, 2, batch_first=True)),
    "squeezed": lambda: nn.Sequential(
        linear(), Calls(lambda _, x: F.softmax(x[..., None].squeeze(), dim=1)), linear()
    ),
}


def network(names, seed=0, outputs=1):
    def make():
        return nn.Sequential(*(BLOCKS[name]() for name in names), nn.Linear(4, outputs))

    return seeded(make, seed=seed)


recipes = st.tuples(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=4), st.integers(0, 99)
)


def state_of(net):
    """All that a caller could see of a module: every attribute's identity, and every number."""

    def identities(value):
        if isinstance(value, dict):
            return {key: identities(part) for key, part in value.items()}
        if isinstance(value, torch.Tensor):
            return id(value), value.tolist(), value.requires_grad
        return [*map(id, value)] if isinstance(value, list) else id(value)

    return [identities(vars(module)) for module in net.modules()]
