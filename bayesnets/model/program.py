"""A Pyro function made pure: every tensor that it depends on is passed in by name."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bayesnets.model.discovery import Survey
from bayesnets.model.layers import Layers, validation_set_to
from bayesnets.model.modules import Networks
from bayesnets.model.replay import Replay
from bayesnets.process import LOCK


class Program:
    """A model or a guide, with what its first run revealed.

    Attributes
    ----------
    sites
        Its unknowns, latent sites first.
    constants
        A copy of its modules' buffers, and of their parameters that are not sites.
    """

    def __init__(
        self, function: Callable, survey: Survey, device: torch.device, *args: Any
    ) -> None:
        self.networks, self.device = Networks(function), device
        for tensor in tree_leaves(args):
            survey.watcher.mark(tensor, "data")
        # Until they are copied below, the modules' tensors may be on another device.
        moved = {
            n: _copy_to(device, t) for n, t in self.networks.tensors().items() if t.device != device
        }
        with self.networks.discovering(), self._on_device(), survey, survey.watcher:
            self.networks.run(moved, *args)

        self.sites = dict(sorted(survey.sites.items(), key=lambda item: not item[1].is_latent))
        tensors = self.networks.tensors() | moved
        self.constants = {
            name: tensor.detach().clone()
            for name, tensor in tensors.items()
            if id(tensor) not in survey.registered and id(tensor) not in survey.replaced
        }
        self._moved = moved
        # pyro.module ignores the value that pyro.param returns, so it is put into the module.
        self._slots = {name: name for name in self.constants} | {
            name: survey.registered[id(tensor)]
            for name, tensor in tensors.items()
            if id(tensor) in survey.registered
        }
        reads = {id(tensor) for tensor in survey.watcher.reads}
        for identity, name in survey.registered.items():
            if identity in reads and name not in self._slots.values():
                raise ValueError(
                    f"The model registers the parameter {name!r}, but reads it without calling "
                    "its module. Call the module, or use the value that pyro.param returns."
                )

    def call(
        self,
        replay: Replay,
        values: Mapping[str, Tensor],
        *args: Any,
        adapting: Collection[str] = (),
        momentum: float = 0.0,
        validate: bool = False,
    ) -> None:
        """Run the function under a replay; ``Layers`` explains the options."""
        tensors = self._moved | {slot: values[name] for slot, name in self._slots.items()}
        layers = Layers(values, [values[name] for name in adapting], momentum, validate)
        with LOCK, validation_set_to(validate), self._on_device(), replay, layers:
            self.networks.run(tensors, *args)
        replay.dropouts = layers.dropouts

    def _on_device(self) -> AbstractContextManager:
        return nullcontext() if self.device.type == "cpu" else self.device


def _copy_to(device: torch.device, tensor: Tensor) -> Tensor:
    copy = tensor.detach().to(device)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
