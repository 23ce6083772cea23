"""Take charge of the layers that behave differently in training: dropout and batch norm.

They are caught as function calls, so a module, ``F.dropout`` and a hand-written Pyro model are all
treated alike, and no flag on the user's network has to be trusted.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pyro.poutine import util as handlers
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from bayesnets.process import LOCK

# How many trailing axes share one coin toss. Alpha dropout is listed so that it is switched off.
_SHARED_AXES: dict[Callable, int | None] = {
    F.dropout: 0,
    torch.dropout: 0,
    F.dropout1d: 1,
    F.dropout2d: 2,
    F.dropout3d: 3,
    F.alpha_dropout: None,
    F.feature_alpha_dropout: None,
}


class DropoutCall(NamedTuple):
    """One use of dropout: its rate, and the shape of its coin tosses (empty for alpha dropout)."""

    rate: float
    shape: tuple[int, ...]


def mask_name(call: int) -> str:
    """Return the name of the site that holds the mask of the n-th use of dropout."""
    return f"dropout.{call}"


def running_statistics(modules: nn.Module) -> list[tuple[str, str]]:
    """Return the names of the mean and variance of each batch norm that is not frozen."""
    return [
        (f"{name}.running_mean", f"{name}.running_var")
        for name, layer in modules.named_modules()
        if isinstance(layer, _BatchNorm)
        and layer.track_running_stats
        and (layer.weight is None or layer.weight.requires_grad)
    ]


class Unchecked(TorchFunctionMode):
    """While active, distributions accept any argument.

    Their checks branch on values, which neither ``vmap`` nor tracing can follow, and would turn a
    sampler's stray proposal into an exception. So they run only on the first pass over the data.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return True if func is torch._is_all_true else func(*args, **kwargs or {})


@contextmanager
def validation_set_to(validate: bool) -> Iterator[None]:
    """Set torch's and Pyro's defaults for a moment. Older distributions keep their own."""
    with LOCK:
        before = Distribution._validate_args, handlers.is_validation_enabled()
        Distribution._validate_args = validate
        handlers.enable_validation(validate)
        try:
            yield
        finally:
            Distribution._validate_args = before[0]
            handlers.enable_validation(before[1])


class Layers(TorchFunctionMode):
    """While active, dropout multiplies by a given mask, or else does nothing.

    Parameters
    ----------
    values
        Site values, among which any masks are found.
    adapting
        Names, among the values, of the running means of the batch-norm layers that are to use the
        batch's own statistics.
    momentum
        How far those layers move their running statistics, in place, towards the batch's.
    validate
        Whether distributions may check their arguments; if not, it acts as ``Unchecked`` too.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        adapting: Collection[str] = (),
        momentum: float = 0.0,
        validate: bool = False,
    ) -> None:
        super().__init__()
        self._values, self._momentum, self.validates = values, momentum, validate
        self._adapting = {id(values[name]) for name in adapting}
        self.dropouts: list[DropoutCall] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SHARED_AXES:
            return self._dropout(_SHARED_AXES[func], *args, **kwargs)
        if func is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if func is torch._is_all_true and not self.validates:
            return True
        return func(*args, **kwargs)

    def _dropout(self, shared: int | None, input: Tensor, p: float, *_: Any, **__: Any) -> Tensor:
        name = mask_name(len(self.dropouts))
        shape = () if shared is None else (*input.shape[: input.ndim - shared], *(1,) * shared)
        self.dropouts.append(DropoutCall(p, shape))
        if name not in self._values:
            return input
        mask = self._values[name]
        if any(m not in (1, size) for m, size in zip(mask.shape, input.shape, strict=True)):
            raise ValueError(
                f"The mask {name!r} has shape {tuple(mask.shape)}, but is applied to shape "
                f"{tuple(input.shape)}. Pad sequences and images to the size used at fitting."
            )
        return input * mask

    def _batch_norm(self, input: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
        if id(mean) not in self._adapting:
            return F.batch_norm(input, mean, variance, **options)
        running = (mean, variance) if self._momentum else (None, None)
        options.update(training=True, momentum=self._momentum)
        return F.batch_norm(input, *running, **options)
