"""Watch the torch calls of one run of a model: what it reads, and what flows where."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bayesnets.model.layers import Layers

_CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose2d}
_TAKES_FORM_FROM_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Watcher(Layers):
    """Layers that take notes.

    Attributes
    ----------
    reads
        The leaf tensors that calls read, in order.
    reads_before_dropout
        How many there were at each use of dropout.
    activations
        Each result's size, and whether it requires a gradient.
    convolves
        Whether any call was a convolution.
    """

    def __init__(self) -> None:
        super().__init__({}, validate=True)
        self.reads: list[Tensor] = []
        self.reads_before_dropout: list[int] = []
        self.activations: list[tuple[int, bool]] = []
        self.convolves = False
        self._sources: dict[int, tuple[Tensor, set[str]]] = {}  # held, so that ids stay unique

    def mark(self, tensor: Tensor, *sources: str) -> None:
        """Say where a tensor comes from. Whatever is computed from it inherits that."""
        self._sources[id(tensor)] = tensor, self.sources(tensor) | set(sources)

    def sources(self, tensor: Tensor) -> set[str]:
        """Return the marks of all that a tensor was computed from."""
        return self._sources.get(id(tensor), (tensor, set()))[1]

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        outputs = _tensors_in([args[0] if name == "__setitem__" else result])
        if outputs:
            inputs = _tensors_in([*args, *(kwargs or {}).values()])
            self.reads.extend(tensor for tensor in inputs if tensor.is_leaf)
            self.activations.append((outputs[0].numel(), outputs[0].requires_grad))
            if name.startswith("new_") or name.endswith("_like"):  # only the form is borrowed
                inputs = inputs[1:]
            flowing = inputs[:1] if name in _TAKES_FORM_FROM_SECOND else inputs
            if sources := set().union(*map(self.sources, flowing)):
                for output in outputs:
                    self.mark(output, *sources)
        if len(self.dropouts) > len(self.reads_before_dropout):
            self.reads_before_dropout.append(len(self.reads))
        self.convolves |= func in _CONVOLUTIONS
        return result


def _tensors_in(items: Any) -> list[Tensor]:
    nested = (_tensors_in(item) if isinstance(item, list | tuple) else [item] for item in items)
    return [item for group in nested for item in group if isinstance(item, Tensor)]
