"""Follow the torch calls of one run of a model: what it reads, and what flows where."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bayesnets.model.layers import Layers
from bayesnets.model.motifs import Motifs

_TAKES_FORM_FROM_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# These hand a tensor's numbers to Python, as values or as a shape, where nothing can follow them.
_ESCAPES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("nonzero", "unique", "masked_select"),
    *(f"__{name}__" for name in ("array", "dlpack", "bool", "float", "int", "index", "contains")),
}


class Provenance(Layers):
    """Layers that take notes.

    Attributes
    ----------
    calls
        The names of the functions that were called, and of the motifs that they made up.
    reads
        The leaf tensors that calls read, in order, but for those that come from ``"x"``.
    reads_before_dropout
        How many there were at each use of dropout.
    activations
        Each result's size, and its sources.
    escaped
        The sources whose numbers have reached Python. Anything later may depend on those.
    """

    def __init__(self, values: Mapping[str, Tensor], validate: bool = False) -> None:
        super().__init__(values, validate=validate)
        self.calls: set[str] = set()
        self.reads: list[Tensor] = []
        self.reads_before_dropout: list[int] = []
        self.activations: list[tuple[int, set[str]]] = []
        self.escaped: set[str] = set()
        self._sources = WeakIdKeyDictionary()  # an image's activations are too large to hold
        self._motifs = Motifs(self.sources)

    def mark(self, tensors: Any, *sources: str) -> None:
        """Say where tensors come from. Whatever is computed from them inherits that."""
        for tensor in _tensors_in([tensors]):
            self._sources[tensor] = self.sources(tensor) | set(sources)

    def sources(self, *tensors: Tensor | None) -> set[str]:
        """Return the marks of all that these tensors were computed from."""
        return set().union(*(self._sources.get(t, ()) for t in tensors if t is not None))

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        name, inputs = getattr(func, "__name__", ""), _tensors_in([args, kwargs])
        self.calls.add(name)
        if name in _ESCAPES:
            self.escaped |= self.sources(*inputs)
        if outputs := _tensors_in([args[0] if name == "__setitem__" else result]):
            self.calls |= self._motifs.completed_by(name, inputs, outputs)
            self.reads.extend(t for t in inputs if t.is_leaf and "x" not in self.sources(t))
            if name.startswith("new_") or name.endswith("_like"):  # only the form is borrowed
                inputs = inputs[1:]
            sources = self.sources(*(inputs[:1] if name in _TAKES_FORM_FROM_SECOND else inputs))
            self.activations.append((outputs[0].numel(), sources))
            if sources:  # writing into a view changes its base
                is_write = name == "__setitem__" or (inputs and outputs[0] is inputs[0])
                self.mark([outputs, outputs[0]._base if is_write else None], *sources)
        while len(self.dropouts) > len(self.reads_before_dropout):
            self.reads_before_dropout.append(len(self.reads))
        return result


def _tensors_in(items: Any) -> list[Tensor]:
    if isinstance(items, list | tuple | dict):
        parts = items.values() if isinstance(items, dict) else items
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [items] if isinstance(items, Tensor) else []
