"""Follow the torch calls of one run of a model: what it reads, and what flows where."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bayesnets.model.layers import Layers

_TAKES_FORM_FROM_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
HIDDEN_LAYER = "a hidden layer"
ACTIVATIONS = {"tanh", "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish"}
# These are more often links than activations, unless a matrix product reads their very result.
_LINKS, _PRODUCTS = {"sigmoid", "softplus"}, {"matmul", "__matmul__", "mm", "mv", "linear"}
_MIXES_UNITS = {
    *_PRODUCTS,
    *("bmm", "addmm", "addmv", "baddbmm", "einsum", "tensordot", "inner", "sum", "mean"),
    *("conv1d", "conv2d", "conv3d"),
}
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
        The names of the functions that were called, and ``HIDDEN_LAYER`` if units that depend on a
        site were activated and then mixed. A hinge in the data, or a bounded coefficient, is none.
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
        self._linked, self._activated = WeakIdKeyDictionary(), WeakIdKeyDictionary()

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
        if HIDDEN_LAYER not in self.calls:
            self._follow_units(name, inputs, _tensors_in([result]))
        if name in _ESCAPES:
            self.escaped |= self.sources(*inputs)
        if outputs := _tensors_in([args[0] if name == "__setitem__" else result]):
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

    def _follow_units(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        is_activated = any(tensor in self._activated for tensor in inputs)
        is_mixed = name in _MIXES_UNITS and is_activated and outputs[0].ndim > 0
        if is_mixed or (name in _PRODUCTS and any(tensor in self._linked for tensor in inputs)):
            self.calls.add(HIDDEN_LAYER)
        elif name in _LINKS and {"x"} < self.sources(*inputs):
            self._linked[outputs[0]] = True
        if is_activated or (name in ACTIVATIONS and "site" in self.sources(*inputs)):
            for tensor in outputs or inputs[: name == "__setitem__"]:
                self._activated[tensor] = True


def _tensors_in(items: Any) -> list[Tensor]:
    if isinstance(items, list | tuple | dict):
        parts = items.values() if isinstance(items, dict) else items
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [items] if isinstance(items, Tensor) else []
