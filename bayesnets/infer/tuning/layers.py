"""See what a network's linear layers read, whatever module calls them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch


class LinearInputs(TorchFunctionMode):
    """While active, keeps the matrix and the input of each linear layer that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.linear and len(args) > 1:
            self.calls.append((args[1], args[0].clone()))
        return func(*args, **kwargs or {})


def inputs_read(density: Density, theta: Tensor, rows: Batch) -> dict[str, Tensor]:
    """Return what each matrix reads, for those whose input has passed through no unknown."""
    with torch.enable_grad(), LinearInputs() as seen:
        density.replay(theta.clone().requires_grad_(), rows)
    return {
        name: columns
        for name, value in density.split(theta).items()
        for used, columns in seen.calls
        if density.sites[name].is_weight and value.ndim > 1 and not columns.requires_grad
        if torch.equal(used, value)
    }
