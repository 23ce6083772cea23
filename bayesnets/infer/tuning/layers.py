"""See what a network's layers read, whatever module calls them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.process import seeded

_LAYERS = F.linear, F.conv1d, F.conv2d, F.conv3d, torch.lstm, torch.gru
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


class _Readings(TorchFunctionMode):
    """While active, keeps the input and the summed output of each of the ``_LAYERS``."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _LAYERS and args and args[0].layout is torch.strided:
            x, is_recurrent = args[0].clone(), isinstance(result, tuple)
            if is_recurrent and x.ndim == 3 and not args[-1]:  # which is batch_first
                x = x.transpose(0, 1)
            self.pairs.append((x, (result[0] if is_recurrent else result).sum()))
        return result


@torch.no_grad()
def columns_read(density: Density, thetas: list[Tensor], rows: Batch) -> list[Tensor]:
    """Return what trained layers read of each row, with zeros where two ``thetas`` differ in it.

    So numbers count even after they were joined to an embedding.
    """
    runs = []
    for theta in thetas:
        with seeded(0, theta.device), _Readings() as seen:
            density.replay(theta, rows)
        runs.append(seen.pairs)
    found = []
    for (x, output), (other_x, other_output) in zip(*runs, strict=False):
        if x.shape == other_x.shape and len(x) == len(rows.y) and not output.equal(other_output):
            found.append((x * (x == other_x).all(0)).reshape(len(x), -1))
    return [x for x in found if x.any()]
