"""Tell a network from a statistical model, by the order of the torch calls in one run.

The names of the calls are not enough: a regression may have a hinge, or a bounded coefficient.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

HIDDEN_LAYER = "a hidden layer"  # inputs are mixed by sites, activated, and mixed again
STACK = "a stack of layers"  # the same with anything or nothing between
LOOKUP = "a lookup in a site"  # as of each row's group

ACTIVATIONS = {"tanh", "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish"}
# These are more often links than activations, unless a product reads their very result.
_LINKS = {"sigmoid", "softplus"}
_PRODUCTS = {
    *("linear", "matmul", "mm", "mv", "bmm", "dot", "inner", "outer", "linalg_vecdot"),
    *("addmm", "addmv", "baddbmm", "einsum", "tensordot", "bilinear"),
    *("embedding", "embedding_bag"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
}
_WHOLE_LAYERS = {
    *(name + form for name in ("rnn_tanh", "rnn_relu", "lstm", "gru") for form in ("", "_cell")),
    *("multi_head_attention_forward", "scaled_dot_product_attention"),
}
_LEARNED, _MIXED, _ACTIVATED = 1, 2, 3


class Motifs:
    """Follows tensors through those stages. ``sources`` tells what each was computed from."""

    def __init__(self, sources: Callable[..., set[str]]) -> None:
        self._sources = sources
        self._stages, self._linked = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def completed_by(self, call: str, inputs: Sequence[Tensor], outputs: list[Tensor]) -> set[str]:
        """Take note of a call, and return the motifs that end in it."""
        name, sources = call.strip("_"), self._sources(*inputs)
        # In its first run, a module reads its own parameters, and not their sites.
        is_learned = "site" in sources or any(isinstance(each, Parameter) for each in inputs)
        stage = max([_LEARNED * is_learned, *(self._stages.get(each, 0) for each in inputs)])
        if not stage:
            return set()
        is_product, size = name in _PRODUCTS, outputs[0].numel()
        # A sum of one number for each row is a factor's.
        mixes = is_product or (name in ("sum", "mean") and (size > 1 or inputs[0].ndim > 1))
        found = {
            HIDDEN_LAYER: (mixes and stage == _ACTIVATED)
            or (is_product and any(tensor in self._linked for tensor in inputs))
            or name in _WHOLE_LAYERS,
            STACK: mixes and stage >= _MIXED,
            LOOKUP: name in ("getitem", "index_select", "gather")
            and self._sources(inputs[0]) == {"site"}
            and "x" in sources,
        }
        if name in _LINKS and "x" in sources:
            self._linked[outputs[0]] = True
        if name in ACTIVATIONS and stage >= _MIXED:
            stage = _ACTIVATED
        elif is_product or (name == "mul" and size > max(map(Tensor.numel, inputs))):
            stage = max(stage, _MIXED)  # one column reaches all its units by broadcasting
        for tensor in outputs:
            self._stages[tensor] = stage
        return {motif for motif, is_there in found.items() if is_there}
