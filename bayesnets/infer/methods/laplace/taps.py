"""Find linear and convolutional layers by their function calls, so that any model may have them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d}
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}


class Layer(NamedTuple):
    """The sites of one layer. A ``transposed`` weight has shape ``(inputs, outputs)``."""

    weight: str
    bias: str | None
    transposed: bool


class Call(NamedTuple):
    """One use of a layer."""

    function: Callable
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    options: tuple
    keywords: dict[str, Any]

    def run(self) -> Tensor:
        """Return the output."""
        bias = () if self.function in _PRODUCTS else (self.bias,)
        return self.function(self.input, self.weight, *bias, *self.options, **self.keywords)

    @property
    def output_axis(self) -> int:
        """The axis of the output that runs over units or channels."""
        return 1 - self.weight.ndim if self.function in _CONVOLUTIONS else -1

    def layer(self, names: Mapping[int, str]) -> Layer | None:
        """Name the layer from its tensors' ids; None unless it is a site acting as one matrix."""
        is_grouped = (
            self.function in _CONVOLUTIONS
            and self.input.shape[self.output_axis] != self.weight.shape[1]
        )
        if is_grouped or id(self.weight) not in names:
            return None
        return Layer(names[id(self.weight)], names.get(id(self.bias)), self.function in _PRODUCTS)

    @torch.no_grad()
    def patches(self) -> Tensor:
        """Return what the matrix multiplies at each position, shape ``(..., inputs)``."""
        if self.function not in _CONVOLUTIONS:
            return self.input.detach()
        shape = self.weight.shape[1:]
        identity = torch.eye(shape.numel()).to(self.weight).reshape(-1, *shape)
        return self._replace(weight=identity, bias=None).run().movedim(self.output_axis, -1)


class Taps(TorchFunctionMode):
    """While active, each use of a layer is handed to a function, which returns its output."""

    def __init__(self, handle: Callable[[Call], Tensor]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if (func is F.linear or func in _CONVOLUTIONS or func in _PRODUCTS) and len(args) > 1:
            bias = args[2] if len(args) > 2 else keywords.pop("bias", None)
            if func in _CONVOLUTIONS or args[1].ndim == 2:
                return self._handle(Call(func, args[0], args[1], bias, args[3:], keywords))
        return func(*args, **kwargs or {})
