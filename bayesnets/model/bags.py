"""Compute an ``EmbeddingBag`` from parts, since its own kernel has no second derivative."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class PlainBags(TorchFunctionMode):
    """While active, a bag's embeddings are read one by one, and then pooled."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return (_pooled if func is F.embedding_bag else func)(*args, **kwargs or {})


def _pooled(input: Tensor, weight: Tensor, *, mode: str, **options: Any) -> Tensor:
    tokens, offsets = input.flatten(), options["offsets"]
    places = torch.arange(len(tokens), device=tokens.device)
    if offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count = len(offsets) - options["include_last_offset"]
        bags = torch.searchsorted(offsets[:count], places, right=True) - 1
    rows = F.embedding(tokens, weight)
    if (factors := options["per_sample_weights"]) is not None:
        rows = rows * factors.reshape(-1, 1)
    if (padding := options["padding_idx"]) is not None:  # which goes to a bag that is dropped
        bags = bags.where(tokens != padding % len(weight), count)
    empty, bags = rows.new_zeros(count + 1, weight.shape[1]), bags[:, None].expand_as(rows)
    if mode == "max":
        return empty.scatter_reduce(0, bags, rows, "amax", include_self=False)[:count]
    sums, sizes = (empty.scatter_add(0, bags, each) for each in (rows, torch.ones_like(rows)))
    return (sums if mode == "sum" else sums / sizes.clamp(min=1))[:count]
