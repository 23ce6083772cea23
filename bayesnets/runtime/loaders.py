"""Read a user's DataLoader so that each pass holds each of its rows once, and leaves it untouched.

A sampler says which rows there are, and whether to shuffle them. How often it would draw a row is
no evidence about the world, so that is not followed.
"""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice, pairwise
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data
from torch.utils._pytree import tree_map

from bayesnets.errors import warn
from bayesnets.model.inputs import as_tensor, parts
from bayesnets.process import LOCK

_PASSES = 20  # over an unknown sampler whose rows vary, to find them all

Pair = tuple[Any, Any]


class Loader:
    """Opens private copies of a DataLoader, which draw from torch's default generator.

    Parameters
    ----------
    target
        The key of ``y`` in batches that are dicts.
    """

    def __init__(self, loader: data.DataLoader, target: str | None = None) -> None:
        self._loader, self._target = loader, target
        self._changes: dict[str, Any] = {"generator": None, "_iterator": None, "in_order": True}
        self._yields_rows = False
        is_batched = loader.batch_sampler is not None
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if not is_iterable:
            name = "batch_sampler" if is_batched else "sampler"
            self._changes[name] = _epoch_of(getattr(loader, name), loader.dataset, is_batched)
        elif is_batched:
            whole = data.BatchSampler(loader.sampler, loader.batch_size or 1, drop_last=False)
            self._changes |= {"batch_sampler": whole, "drop_last": False}
        if not is_batched:
            with torch.random.fork_rng(devices=[]):
                self._yields_rows = any(map(self._is_one_row, islice(self.pairs(), 1)))
        if is_iterable and loader.num_workers > 1 and self._workers_repeat_rows():
            self._changes["num_workers"] = 1

    def pairs(self, endless: bool = False, **changes: Any) -> Iterator[Pair]:
        """Yield the inputs and targets of each batch, for one pass or for pass after pass."""
        own = copy.copy(self._loader)  # and not a new one, as it may be of a subclass
        vars(own).update(self._changes, **changes)
        if isinstance(own.dataset, Iterator):  # it holds its own position
            vars(own)["dataset"] = copy.copy(own.dataset)
        while True:
            items, is_empty = chain.from_iterable([own]), True
            for number in count():
                with _other_generators_seeded(number):
                    item = next(items, None)
                if item is None:
                    break
                pair, is_empty = split_pair(item, self._target), False
                yield tree_map(_as_batch, pair) if self._yields_rows else pair
            if is_empty:
                raise ValueError("The DataLoader is empty, or ran dry: it must allow many passes.")
            if not endless:
                return

    def shuffling(self) -> dict[str, Any]:
        """Return the changes with which ``pairs`` shuffles, if it has a say."""
        return {name: replace(epoch, shuffles=True) for name, epoch in self._epochs.items()}

    def ordering(self) -> dict[str, Any]:
        """Return those with which it follows the data set's order."""
        return {name: epoch.in_order() for name, epoch in self._epochs.items()}

    @property
    def _epochs(self) -> dict[str, "_Epoch"]:
        return {name: each for name, each in self._changes.items() if isinstance(each, _Epoch)}

    def _is_one_row(self, pair: Pair) -> bool:
        """With ``batch_size=None``, the data set gives either rows or whole batches."""
        lengths = {tuple(np.shape(part)[:1]) for side in pair for part in parts(side)}
        if () in lengths or len(lengths) > 1:
            return True
        dataset = self._loader.dataset
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        is_flat = all(np.ndim(part) == 1 for part in parts(pair[0]))
        keys = self._changes.get("sampler", ())
        return is_flat and isinstance(dataset, data.TensorDataset) and not np.ndim(next(iter(keys)))

    def _workers_repeat_rows(self) -> bool:
        """Each worker gives all of an IterableDataset, unless that shares itself out."""

        def targets(workers: int) -> np.ndarray:
            batches = (as_tensor(y, "y") for _, y in self.pairs(num_workers=workers))
            sums = [y.cpu().double().reshape(len(y), -1).sum(1).numpy() for y in batches]
            return np.sort(np.concatenate(sums))

        workers = self._loader.num_workers
        one, every = targets(1).repeat(workers), targets(workers)
        return one.shape == every.shape and np.allclose(one, every, equal_nan=True)


def split_pair(item: Any, target: str | None = None) -> Pair:
    """Return the inputs and targets of a loader's batch."""
    if target is None and isinstance(item, tuple | list) and len(item) == 2:
        return dict(item[0]) if isinstance(item[0], Mapping) else item[0], item[1]
    if not isinstance(item, Mapping):
        raise ValueError(
            "The DataLoader must yield (x, y) pairs, where x is a tensor or a dict of tensors, and "
            "y is left out of the call. Or it must yield dicts, whose target y names."
        )
    if target not in item:
        raise ValueError(
            f"The DataLoader yields dicts with the keys {list(item)}, so y must name the target "
            f"among them. It is {target!r}."
        )
    return {key: part for key, part in item.items() if key != target}, item[target]


@dataclass(frozen=True)
class _Epoch:
    """A sampler that gives each key once: singly, or in lists of ``size``."""

    keys: Sequence
    shuffles: bool
    size: int | None = None
    avoids_short: bool = False  # the rows of a short last batch are then shared among the others

    def in_order(self) -> "_Epoch":
        """A random sampler's keys were noted as it happened to draw them."""
        is_jumbled = self.shuffles and all(isinstance(key, int) for key in self.keys)
        return replace(self, keys=sorted(self.keys) if is_jumbled else self.keys, shuffles=False)

    def __len__(self) -> int:
        n, size = len(self.keys), self.size or 1
        return max(min(n, 1), n // size) if self.avoids_short else -(-n // size)

    def __iter__(self) -> Iterator:
        n = len(self.keys)
        order = data.RandomSampler(range(n)) if self.shuffles and n else range(n)
        keys = (self.keys[position] for position in order)
        if self.size is None:
            yield from keys
        elif n:
            ends = np.arange(len(self) + 1)
            ends = ends * n // len(self) if self.avoids_short else ends * self.size
            yield from (list(islice(keys, stop - start)) for start, stop in pairwise(ends.tolist()))


def _epoch_of(sampler: Any, dataset: Any, is_batched: bool) -> _Epoch:
    """Return the sampler that stands in for the user's."""
    if type(sampler) is data.BatchSampler:
        rows = _epoch_of(sampler.sampler, dataset, is_batched=False)
        return _Epoch(rows.keys, rows.shuffles, sampler.batch_size, sampler.drop_last)
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return _Epoch(range(len(sampler.data_source)), type(sampler) is data.RandomSampler)
    if type(sampler) is data.DistributedSampler:
        return _Epoch(range(len(cast(Sized, sampler.dataset))), sampler.shuffle)
    if type(sampler) is data.WeightedRandomSampler:
        if len(sampler.weights[sampler.weights > 0].unique()) > 1:
            _warn_of(sampler, "draws some rows more often than others")
        return _Epoch(sampler.weights.nonzero()[:, 0].tolist(), shuffles=True)
    return _observed_epoch(sampler, dataset, is_batched)


def _observed_epoch(sampler: Iterable, dataset: Any, is_batched: bool) -> _Epoch:
    """Find a sampler's rows by running it. Batches of its own making stay together."""
    own, most = sampler, 4 * len(dataset) if isinstance(dataset, Sized) else None
    with suppress(TypeError):  # a copy leaves its generator and its count of epochs alone
        own = copy.deepcopy(sampler, {id(dataset): dataset})
    batches: list[list] = []
    passes: list[list] = []
    seen: set = set()
    for number in range(_PASSES):
        with _other_generators_seeded(number):
            items = [i.tolist() if hasattr(i, "tolist") else i for i in islice(own, most)]
        is_batched = is_batched or any(isinstance(item, list) for item in items)
        drawn = [[_plain(key) for key in (item if is_batched else [item])] for item in items]
        for batch in drawn:
            batches.append([key for key in dict.fromkeys(batch) if key not in seen])
            seen.update(batch)
        passes = [*passes[:1], list(chain.from_iterable(drawn))]
        if number and all(len(set(keys)) == len(seen) for keys in passes):
            break
    if len(passes[0]) != len(seen) or len(set(passes[0])) != len(seen):
        _warn_of(sampler, "repeats rows, or leaves out other rows on each pass")
    keys = [batch if is_batched else batch[0] for batch in batches if batch]
    return _Epoch(keys, shuffles=passes[0] != passes[1])


def _plain(key: Any) -> Any:
    """Tensors hash by identity."""
    return key.item() if isinstance(key, torch.Tensor) else key


def _as_batch(row: Any) -> torch.Tensor:
    return torch.as_tensor(row)[None]


def _warn_of(sampler: Any, habit: str) -> None:
    warn(
        f"The DataLoader's sampler, a {type(sampler).__name__}, {habit}, which would change the "
        "likelihood. Each row that it can draw counts once instead. To weigh rows, pass arrays and "
        "sample_weight, or use poutine.scale; otherwise use shuffle=True."
    )


@contextmanager
def _other_generators_seeded(number: int) -> Iterator[None]:
    """Make NumPy's and Python's generators follow torch's seed, as they do in a worker."""
    with LOCK:
        states, seed = (np.random.get_state(), random.getstate()), torch.initial_seed() + number  # noqa: NPY002
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])  # noqa: NPY002
            random.setstate(states[1])
