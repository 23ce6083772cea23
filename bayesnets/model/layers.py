"""Take charge of the layers that behave differently in training: dropout and the running norms.

They are caught as function calls, so a module, ``F.dropout`` and a hand-written Pyro model are all
treated alike, and no flag on the user's network has to be trusted.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pyro.poutine import util as handlers
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, redispatch_function
from torch.utils._pytree import tree_map

from bayesnets.model import dropouts
from bayesnets.model.masks import KEY, keyed_mask, mask_name
from bayesnets.process import LOCK

# A constant under this name plus a module's path puts the module in training mode. One under the
# name alone says that masks are numbered over every form of dropout, and obey its training flag.
TRAINING = "training."

_CAUGHT = {
    *(torch._is_all_true, F.batch_norm, F.instance_norm, F.embedding, F.embedding_bag),
    *(torch._weight_norm, F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *dropouts.USUAL_FORMS,
}
_CAUGHT_IN_TRAINING = {*_CAUGHT, *dropouts.ALL_FORMS, *dropouts.RECURRENT}


class DropoutCall(NamedTuple):
    """One use of dropout. Its coins have ``shape``, of which the first ``coin_axes`` are tossed."""

    rate: float
    shape: tuple[int, ...]
    is_alpha: bool
    is_on: bool
    coin_axes: int


def running_statistics(modules: nn.Module) -> list[tuple[str, str]]:
    """Return the names of the mean and variance of each unfrozen batch or instance norm."""
    return [
        (f"{name}.running_mean", f"{name}.running_var")
        for name, layer in modules.named_modules()
        if isinstance(layer, _NormBase)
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

    An embedding's ``max_norm`` shortens the rows that are read, and leaves the weight as it is.
    Autocast is bypassed.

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

    Attributes
    ----------
    dropouts
        The uses of dropout so far.
    training
        The paths of the modules that the values put in training mode.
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
        self._obeys_flags = TRAINING in values
        flags = [n for n in values if n.startswith(TRAINING)] if self._obeys_flags else []
        self.training = [name.removeprefix(TRAINING) for name in flags if name != TRAINING]
        self._caught = _CAUGHT_IN_TRAINING if self._obeys_flags else _CAUGHT
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}  # held, so that ids stay unique
        self._heads = 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._is_any_autocast_enabled():  # its rounding would depend on the batch's shape
            with torch._C._DisableAutocast():
                return Layers.__torch_function__(self, func, types, args, kwargs)
        if self._overwritten:
            args, kwargs = tree_map(self._latest, (args, kwargs))
        if func not in self._caught:
            return func(*args, **kwargs)
        if func is torch._is_all_true:
            return func(*args, **kwargs) if self.validates else True
        if func in dropouts.ALL_FORMS:
            return self._dropout(dropouts.ALL_FORMS[func], *args, **kwargs)
        if func is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if func is F.instance_norm:
            return self._instance_norm(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag):
            return _embedding(func, *args, **kwargs)
        if func is torch._weight_norm:
            return _weight_norm(*args, **kwargs)
        if func is F.scaled_dot_product_attention and not self._obeys_flags:
            return dropouts.mappable_attention(*args, **kwargs)
        drop = partial(self._dropout, dropouts.Form())
        if func is F.scaled_dot_product_attention:
            return dropouts.attention(drop, *args, **kwargs)
        if func is F.multi_head_attention_forward:  # which is Python, and calls the others
            if kwargs.get("training") and not self._obeys_flags:  # or masks would be renumbered
                return func(*args, **kwargs)
            self._heads = args[4]
            try:
                with self:
                    return redispatch_function(func, types, args, kwargs)
            finally:
                self._heads = 0
        return dropouts.recurrent(drop, func, *args)

    def _dropout(
        self,
        form: dropouts.Form,
        input: Tensor,
        p: float,
        train: bool = True,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        if self._heads and input.ndim == 3:  # rows share a draw's mask, and heads must not
            return self._dropout(form, input.unflatten(0, (-1, self._heads)), p).flatten(0, 1)
        name, axes = mask_name(len(self.dropouts)), form.coin_axes(input.ndim)
        is_on = bool(train and training) or not self._obeys_flags
        shape = (*input.shape[:axes], *(1,) * (input.ndim - axes))
        self.dropouts.append(DropoutCall(p, shape, form.is_alpha, is_on, axes))
        if name + KEY in self._values:
            mask = keyed_mask(self._values, name, shape, form.is_alpha)
        elif name in self._values:
            mask = self._values[name]
        else:
            return input
        if form.is_alpha:
            scale, shift = (_fitted(name, part, input) for part in mask.unbind(-1))
            output = input * scale + shift
        else:
            output = input * _fitted(name, mask, input)
        if inplace or form.in_place:  # a real write would keep draws from running side by side
            self._overwritten[id(input)] = input, output
        return output

    def _latest(self, value: Any) -> Any:
        while id(value) in self._overwritten:
            value = self._overwritten[id(value)][1]
        return value

    def _instance_norm(self, input: Tensor, **options: Any) -> Tensor:
        if id(options["running_mean"]) in self._adapting:
            options.update(use_input_stats=True, momentum=self._momentum)
            if not self._momentum:
                options.update(running_mean=None, running_var=None)
        return F.instance_norm(input, **options)

    def _batch_norm(self, input: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
        if id(mean) not in self._adapting:
            return F.batch_norm(input, mean, variance, **options)
        running = (mean, variance) if self._momentum else (None, None)
        options.update(training=True, momentum=self._momentum)
        return F.batch_norm(input, *running, **options)


@contextmanager
def attempt() -> Iterator[None]:
    """If the block fails, forget its uses of dropout, so that another try meets the same masks."""
    active = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, Layers)]
    counts = [len(layers.dropouts) for layers in active]
    try:
        yield
    except Exception:
        for layers, count in zip(active, counts, strict=True):
            del layers.dropouts[count:]
        raise


def _fitted(name: str, mask: Tensor, input: Tensor) -> Tensor:
    """Return a mask in a shape that broadcasts to its input's, from which one row may be gone."""
    if mask.ndim == input.ndim + 1 and 1 in mask.shape:
        mask = mask.squeeze(mask.shape.index(1))
    sizes = zip(mask.shape, input.shape, strict=False)
    if mask.ndim != input.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"The mask {name!r} has shape {tuple(mask.shape)}, but is applied to shape "
            f"{tuple(input.shape)}. Pad the input to the size used at fitting."
        )
    return mask


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Torch's fused kernel can be neither mapped over draws nor compiled."""
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]  # -1 is for all
    return v * (g / (torch.linalg.vector_norm(v, 2, others, True) if others else v.abs()))


def _embedding(func: Callable, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if (most := options["max_norm"]) is not None:
        lengths = torch.linalg.vector_norm(weight, options["norm_type"], 1, keepdim=True)
        weight = weight * (most / lengths.clamp(min=most))
    return func(input, weight, **options | {"max_norm": None, "sparse": False})
