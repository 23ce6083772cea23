"""See what a network's linear layers read, whatever module calls them."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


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
