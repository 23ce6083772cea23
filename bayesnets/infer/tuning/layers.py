"""See what a network's linear layers read, whatever module calls them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch

_NORMS_WITHIN_ROWS = F.layer_norm, F.group_norm, F.rms_norm


class LinearCall(NamedTuple):
    """The arguments of one."""

    x: Tensor
    matrix: Tensor
    bias: Tensor | None = None


class LinearCalls(TorchFunctionMode):
    """While active, keeps all ``calls``, and the latest before each layer, group or RMS norm."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LinearCall] = []
        self.normalised: list[LinearCall] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.linear and len(args) > 1:
            self.calls.append(LinearCall(args[0].clone(), *args[1:]))
        elif func in _NORMS_WITHIN_ROWS:
            self.normalised += self.calls[-1:]
        return func(*args, **kwargs or {})

    def read_by(self, matrices: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what each of these matrices last read. They are known by their values."""
        return {
            n: c.x for n, value in matrices.items() for c in self.calls if c.matrix.equal(value)
        }


def inputs_read(density: Density, theta: Tensor, rows: Batch) -> dict[str, Tensor]:
    """Return what each matrix reads, for those whose input has passed through no unknown."""
    with torch.enable_grad(), LinearCalls() as seen:
        density.replay(theta.clone().requires_grad_(), rows)
    seen.calls = [call for call in seen.calls if not call.x.requires_grad]
    values, names = density.split(theta), density.names(lambda s: s.is_weight and len(s.shape) > 1)
    return seen.read_by({name: values[name] for name in names})
