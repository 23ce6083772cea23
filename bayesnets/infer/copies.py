"""Tell a row that was copied from one that happens to equal another.

A copy says nothing new, and must not vouch for its original. But where every column has few values,
equal rows are separate observations, and new rows will equal them too.
"""

import torch
from torch import Tensor

from bayesnets.model.inputs import Batch, parts

_CHANCE = 0.02  # real columns depend on each other, so chance gives far more than is worked out


def originals_of(rows: Batch) -> Tensor:
    """Return a number for each row, from 0, that only its copies share."""
    columns = [part.reshape(len(part), -1).cpu().double() for part in (*parts(rows.x), rows.y)]
    table = torch.cat(columns, 1).nan_to_num()
    _, which, counts = table.unique(dim=0, return_inverse=True, return_counts=True)
    if 1 < len(counts) < len(table):
        equal = counts[which]
        if _equal_by_chance(table, equal).sum() > _CHANCE * (equal - 1).sum():
            return torch.arange(len(table), device="cpu")
    return which


def _equal_by_chance(table: Tensor, equal: Tensor) -> Tensor:
    """Return how many rows would equal each, if columns were drawn apart from the unequal rows."""
    expected = torch.full_like(table[:, 0], len(table))
    for column in table.T:
        _, which, counts = column.unique(return_inverse=True, return_counts=True)
        expected *= (counts[which] - equal) / (len(table) - equal)
        if not expected.any():  # usually after one column, and an embedding may have thousands
            break
    return expected
