"""Pick out part of a network: weights by name, and the last layer, as declared or as called."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def select_weights(names: Sequence[str], patterns: str | Sequence[str]) -> list[str]:
    """Return the names that any of the patterns picks out."""
    found = [
        matching(one, names) for one in ([patterns] if isinstance(patterns, str) else patterns)
    ]
    return [name for name in names if any(name in matches for matches in found)]


def select_preferring(
    trainable: Sequence[str], names: Sequence[str], patterns: str | Sequence[str]
) -> set[str]:
    """Return the trainable weights that each pattern picks out, or else the frozen ones."""
    found = [
        set(matching(one, names)) for one in ([patterns] if isinstance(patterns, str) else patterns)
    ]
    return set().union(*(matches.intersection(trainable) or matches for matches in found))


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that are the pattern's, or those of a layer that it names."""
    matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    if not matches:
        raise ValueError(f"{pattern!r} matches none of the weights {list(names)}.")
    return matches


def last_declared(net: nn.Module) -> list[str]:
    """Return the trainable weights of the last layer with a matrix that is not an embedding."""
    trainable = {name: value for name, value in net.named_parameters() if value.requires_grad}
    embeddings = embeddings_of(net)
    matrices = [n for n, value in trainable.items() if value.ndim > 1 and n not in embeddings]
    last = _declared_as((matrices or [*trainable] or [""])[-1])
    return [name for name in trainable if same_layer(last, [_declared_as(name)])]


def embeddings_of(net: nn.Module) -> set[str]:
    """Return the names of the weights in which rows are looked up."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return {f"{name}.weight" for name, layer in net.named_modules() if isinstance(layer, kinds)}


def _declared_as(name: str) -> str:
    """Return a weight's name as it was before any parametrization moved it."""
    return re.sub(r"\bparametrizations\.(\w+)\..*", r"\1", name)


def same_layer(name: str, names: Iterable[str]) -> list[str]:
    """Return the names of the weights that share a layer with this one."""
    return [other for other in names if other.rpartition(".")[0] == name.rpartition(".")[0]]


class LastLinear(TorchFunctionMode):
    """Notes the input of the last linear layer to run, without a hook on the user's module."""

    features: Tensor | None = None
    width = 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.linear:
            self.features = args[0] if args else (kwargs or {})["input"]
            self.width = result.shape[-1]
        return result

    def features_for(self, output: Tensor) -> Tensor:
        """Return features for each row, or for each position if the output has positions too."""
        if self.features is not None and len(output) == 1:  # squeezed, or else run twice over
            self.features = torch.atleast_2d(self.features)[:1]
        if self.features is None or self.features.ndim < 2 or len(self.features) != len(output):
            raise ValueError(
                "An epinet reads the input of the network's last linear layer, which must have "
                "rows first, and this network has no such layer. End it with nn.Linear, or use "
                "method='hypermodel'."
            )
        features, positions = self.features, self.features.shape[:-1]
        is_squeezed = self.width == 1 and output.shape == positions
        if features.ndim == 2 or is_squeezed or output.shape == (*positions, self.width):
            return features
        return features.flatten(1, -2).mean(1)
