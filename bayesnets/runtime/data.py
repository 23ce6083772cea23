"""Training rows, in memory or behind a DataLoader, served as weighted batches.

This is the only place that scales a minibatch: each row carries a weight, and the weighted sum of
a batch's log-likelihoods is an unbiased estimate of the sum over all rows.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bayesnets.errors import warn
from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Batch, apply, as_tensor, check_finite
from bayesnets.runtime.extent import Extent, extent_of
from bayesnets.runtime.loaders import Loader, Pair
from bayesnets.runtime.seeds import Seed

_FEWEST_INSPECTED = 8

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
        weight = checked_weight(sample_weight, rows.weight)
        if weight.square().sum() < 0.25 * weight.sum():
            warn(
                f"Weights count as rows, and these make {len(weight)} rows count as "
                f"{weight.sum():.3g}. If they are only relative, divide them by their mean."
            )
        return cls(rows._replace(weight=weight))

    def __len__(self) -> int:
        return len(self.rows.y)

    @property
    def total_weight(self) -> float:
        """The number of rows, each counted by its weight."""
        return float(self.rows.weight.sum())

    @property
    def extent(self) -> Extent:
        """Roughly where the rows lie."""
        return extent_of([(self.rows.x, self.rows.y)])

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

    def sample(self, size: int, seed: Seed) -> Batch:
        """Return at most that many rows, chosen at random and weighted to stand for all."""
        rows = next(self.shuffled(size, seed))
        return rows._replace(weight=rows.weight * (len(self) / len(rows.y)))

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
    """Rows behind a DataLoader, which decides the size of the batches.

    Rows that come sorted by their targets are trained on in random order, if ``may_shuffle``.

    Attributes
    ----------
    stays_sorted
        Whether they are sorted, and that could not be done.
    """

    def __init__(
        self, loader: Loader, convert: Callable[[Any, Any], Batch], may_shuffle: bool = True
    ) -> None:
        self._loader, self._convert = loader, convert
        sizes, levels, shapes = [], [], set()

        def counted(pair: Pair) -> Pair:
            batch = convert(*pair)
            sizes.append(len(batch.weight))
            levels.append(float(batch.y.reshape(sizes[-1], -1)[:, 0].float().nanmean()))
            shapes.add(_row_shapes(batch))
            return batch.x, batch.y

        self.extent = extent_of(map(counted, loader.pairs()))
        self._rows, self._batches = sum(sizes), len(sizes)
        self.total_weight = float(self._rows)
        self.batch_size, is_sorted = max(sizes), _drift(np.nan_to_num(levels))
        # Rows of several shapes may have been ordered so that a batch can be stacked.
        self._order = loader.shuffling() if is_sorted and may_shuffle and len(shapes) == 1 else {}
        self.stays_sorted = is_sorted and not self._order

    def __len__(self) -> int:
        return self._rows

    def everything(self) -> Batch:
        """Refuse: the point of a loader is that its rows are never all in memory."""
        raise ValueError(
            "This method needs all rows at every step, so it cannot read a DataLoader. "
            "Pass arrays, or use a minibatch method such as 'svi' or 'sghmc'."
        )

    def gathered(self) -> "Data":
        """Return the data set, in its order, as a table; or this stream if its shapes differ."""
        pairs = self._loader.pairs(**self._loader.ordering())
        rows = _joined([self._convert(*pair) for pair in pairs])
        return Table(rows) if rows else self

    def sample(self, size: int, seed: Seed) -> Batch | None:
        """Do as a table does, in one pass. Return None if the batches differ in shape."""
        chances, share = seed.generator(), min(1, size / len(self))
        kept = [
            batch.take(torch.rand(len(batch.y), generator=chances) < share)
            for batch in self.sweep(self.batch_size)
        ]
        rows = _joined(kept)
        return rows and rows._replace(weight=rows.weight * (len(self) / len(rows.y)))

    def sweep(self, size: int) -> Iterator[Batch]:
        """Yield every row once, unscaled, in batches of at most ``size``."""
        for pair in self._loader.pairs():
            yield from Table(self._convert(*pair)).sweep(size)

    def shuffled(self, size: int, seed: Seed) -> Iterator[Batch]:
        """Sweep the rows in the loader's order."""
        return self.sweep(size)

    def minibatches(self, size: int, seed: Seed) -> BatchSource:
        """Serve the loader's own batches, one at a time, epoch after epoch."""
        pairs = self._loader.pairs(endless=True, **self._order)
        tables = (Table(self._convert(*pair)) for pair in pairs)
        batches, served = (batch for table in tables for batch in table.sweep(size)), 0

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


def _drift(levels: np.ndarray) -> bool:
    """Tell whether each batch's mean target is much like the last one's, beyond chance."""
    levels = levels - levels.mean()
    return bool(levels[1:] @ levels[:-1] > max(0.3, 3 / len(levels) ** 0.5) * (levels @ levels))


def _row_shapes(batch: Batch) -> tuple:
    return tuple(part.shape[1:] for part in tree_leaves(batch))


def _joined(batches: list[Batch]) -> Batch | None:
    if len(set(map(_row_shapes, batches))) > 1:
        return None
    x, y, weight, _ = tree_map(lambda *pieces: torch.cat(pieces), *batches)
    return Batch.of(x, y, weight.dtype)


def checked_weight(sample_weight: Any, ones: Tensor) -> Tensor:
    """Return a user's weights in the form of ``ones``, which None stands for."""
    if sample_weight is None:
        return ones
    weight = as_tensor(sample_weight, "sample_weight").to(ones)
    check_finite(weight, "sample_weight")
    if weight.shape != ones.shape or weight.min() < 0 or weight.max() == 0:
        raise ValueError(
            f"sample_weight needs shape {tuple(ones.shape)}, no negative values, and "
            f"not all zeros. It has shape {tuple(weight.shape)}, and runs from "
            f"{weight.min()} to {weight.max()}."
        )
    return weight


def first_batch(loader: Loader) -> Pair:
    """Return the first inputs and targets: from several batches, if one is too few to inspect."""
    pairs = loader.pairs()
    first = next(pairs)
    with suppress(RuntimeError, TypeError, ValueError):  # only tensors of one shape can be joined
        while len(first[1]) < _FEWEST_INSPECTED and (more := next(pairs, None)):
            first = tree_map(lambda *both: torch.cat(both), first, more)
    return first
