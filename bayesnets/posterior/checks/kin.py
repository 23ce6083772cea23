"""Rows that were made from other rows, by jitter or by interpolation, or that come in tight groups.

Such a row vouches for its kin in every fold, and in the likelihood. So a network learns them by
heart, and neither held-out rows nor a simple model can tell. Only the inputs' geometry shows it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows, columns_of
from bayesnets.predictive.families import ClassFamily
from bayesnets.runtime.data import Table

MOST_ROWS, MOST_TARGETS = 100_000, 50
_FEWEST_ROWS, _FEWEST_COLUMNS, MANY_VALUES = 60, 3, 20
_CENTRES, _NEIGHBOURS, _LARGEST_GROUP, _ENDS = 300, 128, 30, 8


def check_kin(seen: TrainingRows) -> list[Finding]:
    """See whether a table's rows are independent."""
    if not (seen.has_rival and isinstance(seen.data, Table)):
        return []
    if len(seen.data) > MOST_ROWS or seen.y.shape[1] > MOST_TARGETS:
        return []
    rows = seen.data.rows.take(seen.data.rows.weight > 0)
    y = torch.from_numpy(seen.targets_of(rows)).nan_to_num()
    return kin_among(columns_of(rows.x), y, isinstance(seen.family, ClassFamily))


def kin_among(x: Tensor, y: Tensor, has_classes: bool) -> list[Finding]:
    """Return the findings. Inputs and targets are ``(rows, columns)``, with classes one-hot."""
    some = x[:: math.ceil(len(x) / _CENTRES / 10)]
    x = x[:, [len(column.unique()) >= MANY_VALUES for column in some.T]]
    if x.shape[1] < _FEWEST_COLUMNS:
        return []
    x = (x - x.mean(0)) / x.std(0)
    # Exact copies are dealt with elsewhere. One number for each row is quicker to sort.
    keys = (x * torch.arange(1, x.shape[1] + 1).to(x).sin()).sum(1)
    _, firsts, which = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    if len(x := x[firsts]) < _FEWEST_ROWS:
        return []
    places = torch.from_numpy(which)
    y = y.new_zeros(len(x), y.shape[1]).index_add(0, places, y) / places.bincount()[:, None]
    centres = torch.arange(0, len(x), math.ceil(len(x) / _CENTRES), device="cpu")
    count = min(len(x) // 4, _NEIGHBOURS) + 1
    found = [torch.cdist(part, x).topk(count, largest=False) for part in x[centres].split(50)]
    distances, nearest = map(torch.cat, zip(*found, strict=True))
    distances, nearest = distances[:, 1:].clamp(min=1e-6), nearest[:, 1:]
    findings = [_twins(distances, (y[nearest] - y[centres, None]) / y.std(0).clamp(min=1e-30))]
    if has_classes:
        findings.append(_blends(x[nearest[:, :_ENDS]] - x[centres, None], y[centres]))
    return findings


def _twins(distances: Tensor, differences: Tensor) -> Finding:
    """Find rows whose first k neighbours are far nearer than the next, and share their targets.

    Among independent rows in d dimensions, k d log(r[k + 1] / r[k]) is a unit exponential (Levina
    and Bickel, 2004). The further neighbours give d, since their number doubles within 2^(1/d).
    """
    rows, neighbours = distances.shape
    dimension = math.log(2) / (distances[:, -1] / distances[:, neighbours // 2]).log().median()
    gaps = distances[:, : _LARGEST_GROUP + 1].log().diff()
    surprise = torch.arange(1, gaps.shape[1] + 1) * dimension * gaps * (gaps > math.log(2))
    most, last = surprise.max(1)
    is_twin, squares = most > math.log(100), differences.square().sum(2)
    within, beyond = squares[is_twin, 0].sum(), squares[torch.arange(rows), last + 1][is_twin].sum()
    share = is_twin.double().mean() if within < beyond / 4 else 0
    trouble = (
        f"{share:.0%} of the rows have near copies, with much the same target, as after "
        "augmentation or from repeated visits. Each vouches for the others, so the fit is likely "
        "far too sure of rows from new groups. Keep or average one row of each group. If new rows "
        "will come from the same groups, this does no harm."
    )
    return Finding.at_most("share of rows with near copies", share, 1 / 3, trouble)


def _blends(offsets: Tensor, y: Tensor) -> Finding:
    """Find a class whose rows lie straight between two neighbours, while another's do not.

    SMOTE (Chawla et al., 2002) makes such rows. A grid of inputs has them in every class.
    """
    is_oblique = offsets.count_nonzero(2) >= _FEWEST_COLUMNS  # rounded values line up along axes
    directions = offsets * (is_oblique / offsets.norm(dim=2))[..., None]
    is_in_line = (directions @ directions.mT).amin((1, 2)) < 1e-6 - 1
    members = torch.cat([y, 1 - y], 1) > 0.5
    members = members[:, members.sum(0) >= MANY_VALUES].double()
    shares = is_in_line.double() @ members / members.sum(0)
    share = shares.max() if (shares < 0.02).any() else 0
    trouble = (
        f"{share:.0%} of one class's rows lie on straight lines between others, as after SMOTE. "
        "They vouch for the rows that they were made from, so the fit is likely far too sure. Fit "
        "the real rows alone, and favour a rare class with sample_weight."
    )
    return Finding.at_most("share of a class that is interpolated", share, 0.2, trouble)
