"""Training rows, in memory or behind a DataLoader, served as weighted batches.

This is the only place that scales a minibatch: each row carries a weight, and the weighted sum of
a batch's log-likelihoods is an unbiased estimate of the sum over all rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Batch, apply, as_tensor, check_finite
from bayesnets.runtime.seeds import Seed

# Given a first step and a count, returns that many batches stacked on a new first axis.
BatchSource = Callable[[int, int], Batch]


@dataclass(frozen=True)
class Table:
    """Rows held in memory."""

    rows: Batch

    @classmethod
    def of(cls, model: BoundModel, x: Any, y: Any, sample_weight: Any = None) -> "Table":
        """Return a user's rows as the model reads them."""
        rows = model.batch(x, y)
        if sample_weight is None:
            return cls(rows)
        weight = as_tensor(sample_weight, "sample_weight").to(rows.weight)
        check_finite(weight, "sample_weight")
        if weight.shape != rows.weight.shape or weight.min() < 0 or weight.max() == 0:
            raise ValueError(
                f"sample_weight needs shape {tuple(rows.weight.shape)}, no negative values, and "
                f"not all zeros. It has shape {tuple(weight.shape)}, and runs from "
                f"{weight.min()} to {weight.max()}."
            )
        return cls(rows._replace(weight=weight))

    def __len__(self) -> int:
        return len(self.rows.y)

    @property
    def total_weight(self) -> float:
        """The number of rows, each counted by its weight."""
        return float(self.rows.weight.sum())

    def everything(self) -> Batch:
        """Return all rows as one batch."""
        return self.rows

    def sweep(self, size: int) -> Iterator[Batch]:
        """Yield every row once, unscaled, in batches of at most ``size``."""
        for first in range(0, len(self), size):
            yield self.rows.take(slice(first, first + size))

    def shuffled(self, size: int, seed: Seed) -> Iterator[Batch]:
        """Sweep the rows in a random order."""
        return map(
            self.rows.take, torch.randperm(len(self), generator=seed.generator()).split(size)
        )

    def minibatches(self, size: int, seed: Seed) -> BatchSource:
        """Cut an endless run of shuffled epochs into batches, so that none is short."""
        n, device = len(self), self.rows.y.device

        @lru_cache(maxsize=1)
        def order(period: int) -> Tensor:
            generator = (seed / period).generator()
            return torch.cat([torch.randperm(n, generator=generator) for _ in range(epochs)])

        epochs = max(1, 2**13 // n)  # shuffled in one go, as seeding costs more than a small epoch
        length = epochs * n

        def source(first: int, count: int) -> Batch:
            start, stop = first * size, (first + count) * size
            pieces = [
                order(period)[max(start - period * length, 0) : stop - period * length]
                for period in range(start // length, (stop - 1) // length + 1)
            ]
            rows = torch.cat(pieces).to(device)
            batch = tree_map(
                lambda t: t.index_select(0, rows).unflatten(0, (count, size)), self.rows
            )
            return batch._replace(weight=batch.weight * (n / size))

        return source


class Stream:
    """Rows behind a DataLoader, which decides the batches and their order."""

    def __init__(self, loader: DataLoader, convert: Callable[[Any, Any], Batch]) -> None:
        self._loader, self._convert = loader, convert
        sizes = [len(split_pair(item)[1]) for item in loader]
        self._rows, self._batches = sum(sizes), len(sizes)
        self.total_weight = float(self._rows)
        self.batch_size = max(sizes, default=0)

    def __len__(self) -> int:
        return self._rows

    def everything(self) -> Batch:
        """Refuse: the point of a loader is that its rows are never all in memory."""
        raise ValueError(
            "This method needs all rows at every step, so it cannot read a DataLoader. "
            "Pass arrays, or use a minibatch method such as 'svi' or 'sghmc'."
        )

    def sweep(self, size: int) -> Iterator[Batch]:
        """Yield every row once, unscaled, in batches of at most ``size``."""
        item = None
        for item in self._loader:
            yield from Table(self._convert(*split_pair(item))).sweep(size)
        if item is None:
            raise ValueError("The DataLoader ran dry. It must allow several passes.")

    def shuffled(self, size: int, seed: Seed) -> Iterator[Batch]:
        """Sweep the rows in the loader's order."""
        return self.sweep(size)

    def minibatches(self, size: int, seed: Seed) -> BatchSource:
        """Serve the loader's own batches, one at a time, epoch after epoch."""

        def endless() -> Iterator[Batch]:
            while True:
                yield from self.sweep(size)

        batches, served = endless(), 0

        def source(first: int, count: int) -> Batch:
            nonlocal served
            while served <= first:  # a resumed run passes over the batches that it has had
                with (seed / served).as_default(torch.device("cpu")):
                    x, y, weight, index = next(batches)
                served += 1
            # One weight for all: a short last batch then counts for what it holds.
            weight = weight * self._batches
            return Batch(apply(lambda part: part[None], x), y[None], weight[None], index[None])

        return source


Data = Table | Stream


def first_batch(loader: DataLoader) -> tuple[Any, Any]:
    """Return the inputs and targets that a loader yields first."""
    for item in loader:
        return split_pair(item)
    raise ValueError("The DataLoader is empty.")


def split_pair(item: Any) -> tuple[Any, Any]:
    """Return the inputs and targets of a loader's batch."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(
            "The DataLoader must yield (x, y) pairs, where x is a tensor or a dict of tensors."
        )
    return item[0], item[1]
