"""Tell a row that was copied from one that happens to equal another.

A copy says nothing new, and must not vouch for its original. Nor can a replicate, which shares only
the inputs, vouch for rows elsewhere. But where every column has few values, equal rows are separate
observations, and new rows will equal them too.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.inputs import Batch, parts, row_size
from bayesnets.runtime.seeds import Seed

_CHANCE = 0.02  # real columns depend on each other, so chance gives far more than is worked out
MANY_VALUES = 20  # in a column that is measured, and not a set of levels
# A mean count of each distinct row at which exact posteriors were seen to lose their noise.
REPEATED = 1.05
_HEAVY = 1.5  # the heft at which they were seen to learn their heavy rows by heart
_MOST_JOINED = 2**23  # numbers; sorting rows takes several copies of them


def originals_of(rows: Batch) -> Tensor:
    """Return a number for each row, from 0, that only its copies share."""
    return _numbered(*parts(rows.x), rows.y)


def places_of(rows: Batch) -> Tensor:
    """Return a number for each row, from 0, that its copies and its replicates share."""
    inputs, originals = parts(rows.x), originals_of(rows)
    places = _numbered(*inputs)
    if places.max() >= originals.max():
        return originals
    is_measured = any(len(column.unique()) >= MANY_VALUES for column in _columns(*inputs))
    are_levels = places.max() < 2 * row_size(rows.x)  # as when each has its own indicator
    return places if is_measured and not are_levels else originals


def firsts_of(places: Tensor) -> Tensor:
    """Return the numbers of the rows that come first at their places, in order."""
    return torch.from_numpy(np.sort(np.unique(places.numpy(), return_index=True)[1]))


def excess_over_replicates(rows: Batch, residuals: Tensor) -> float | None:
    """Return the residuals' size over their scatter at one place, if enough places have several."""
    _, kept = np.unique(originals_of(rows).numpy(), return_index=True)
    places, residuals = places_of(rows)[kept], residuals.reshape(len(residuals), -1)[kept]
    sizes = places.bincount()
    if (freedom := len(places) - len(sizes)) < len(sizes):
        return None
    sums = residuals.new_zeros(len(sizes), residuals.shape[1]).index_add(0, places, residuals)
    scatter = (residuals - (sums / sizes[:, None])[places]).square().sum() / freedom
    return float((residuals.square().sum() / len(places) / scatter).sqrt())


def are_repeated(rows: Batch) -> bool:
    """Tell whether distinct rows count for more than one, by their copies and their weights.

    A network that passes through such rows seems to predict some of them exactly. So the exact
    posterior learns their labels by heart, or takes its noise to zero.
    """
    weight = _distinct_weights(rows)
    return bool(weight.mean() > REPEATED) or heft_of(weight) > _HEAVY


def effective_rows(rows: Batch) -> float:
    """Return Kish's effective size, with a row's copies as its weight."""
    weight = _distinct_weights(rows)
    return float(weight.sum()) / heft_of(weight)


def sample_by_weight(rows: Batch, size: int, seed: Seed) -> Batch:
    """Return a priority sample (Duffield et al., 2007), whose weights stand for the rest too."""
    if len(rows.y) <= size:
        return rows
    chance = 1 - torch.rand(len(rows.y), generator=seed.generator(), device="cpu")
    priority, taken = (rows.weight / chance.to(rows.weight.device)).topk(size + 1)
    sample = rows.take(taken[:-1])
    return sample._replace(weight=sample.weight.clamp(min=priority[-1]))


def heft_of(weight: np.ndarray) -> float:
    """Return the weighted mean weight. Divided by it, weights sum to Kish's effective size."""
    return float(np.average(weight, weights=weight))


def are_equal_by_chance(columns: Iterable[Tensor], equal: Tensor, seen: Tensor | int = 1) -> bool:
    """Tell whether chance explains that each row, ``seen`` so often, is one of so many ``equal``.

    That is judged by how many would equal it, if columns were drawn apart from the unequal rows.
    """
    seen = seen * torch.ones_like(equal, dtype=torch.float64)
    rows = seen.sum()
    expected = rows * seen
    for column in columns:
        _, which = column.unique(return_inverse=True)
        expected *= (which.bincount(seen)[which] - equal) / (rows - equal)
        if not expected.any():  # usually after one column, and an embedding may have thousands
            break
    return bool(expected.sum() > _CHANCE * (seen * (equal - 1)).sum())


def joined(*tensors: Tensor) -> Tensor:
    """Return the tensors side by side, ``(rows, numbers)``, in a form that can be compared."""
    return torch.cat([t.reshape(len(t), -1).cpu().double() for t in tensors], 1).nan_to_num()


def fingerprints(*tensors: Tensor) -> Tensor:
    """Return an integer for each row, which only an equal row will share."""
    width, found = sum(t[0].numel() for t in tensors), []
    factors = 2 * torch.randint(2**62, (width,), generator=Seed(0).generator(), device="cpu") + 1
    for some in zip(*(t.split(max(1, _MOST_JOINED // 8 // width)) for t in tensors), strict=True):
        bits = (joined(*some) + 0.0).view(torch.int64)  # adding zero drops a zero's sign
        found.append(((bits ^ (bits >> 32)) * factors).sum(1))
    return torch.cat(found)


def _numbered(*tensors: Tensor) -> Tensor:
    is_large = sum(t.numel() for t in tensors) > _MOST_JOINED
    keys = fingerprints(*tensors) if is_large else joined(*tensors)
    _, which, counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
    if 1 < len(counts) < len(keys) and are_equal_by_chance(_columns(*tensors), counts[which]):
        return torch.arange(len(keys), device="cpu")
    return which


def _columns(*tensors: Tensor) -> Iterator[Tensor]:
    return (joined(column)[:, 0] for t in tensors for column in t.reshape(len(t), -1).T)


def _distinct_weights(rows: Batch) -> np.ndarray:
    counted = rows.take(rows.weight > 0)
    return originals_of(counted).bincount(counted.weight.cpu().double()).numpy()
