"""Rows that follow one another, as in a time series or a panel, and whose noise does too.

The inputs then tell when a row was seen, so a network can learn the noise of that time. Neighbours
vouch for each other in the likelihood and in every fold. Only leaving out whole stretches of rows
shows it.
"""

import numpy as np
import torch
from torch import Tensor

from bayesnets.model.symmetry import is_network
from bayesnets.posterior.checks.kin import MANY_VALUES
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import ROWS, TrainingRows, columns_of, flat, is_table
from bayesnets.predictive.families import LocationScale
from bayesnets.runtime.data import Table

_STRETCHES, _FEWEST_ROWS, _FEWEST_COLUMNS = 10, 60, 3
_MOST_COLUMNS = 2000  # the kernel is mostly compared with itself, so it need not be a fair rival
_PROBED = 100  # columns, at most
_TURNS = 0.15  # the share of its steps at which a column changes direction, unless it was sorted
_IN_STEP = 0.15  # the share of rows whose nearest is next to them; by chance, 2 over their number


def check_series(seen: TrainingRows) -> list[Finding]:
    """See whether a simple model errs more without a row's stretch than the fit would allow."""
    is_free = isinstance(seen.data, Table) and seen.model.shortcuts.minibatches
    if not (is_free and is_network(seen.model) and is_table(seen.rows.x, _MOST_COLUMNS)):
        return []
    whole = seen.data.everything()
    is_known = whole.y.reshape(len(whole.y), -1).isfinite().all(1)
    counted = (is_known & (whole.weight > 0)).nonzero()[:, 0].cpu()
    stretches = [part[: ROWS // _STRETCHES] for part in counted.tensor_split(_STRETCHES)]
    rows = whole.take(torch.cat(stretches))
    if len(rows.y) < _FEWEST_ROWS or not wanders(columns_of(rows.x)):
        return []
    seen = TrainingRows(seen.model, seen.result, rows, seen.data, len(rows.y) / len(counted))
    if not seen.suits_a_kernel:
        return []
    means, variances = map(flat, seen.family.moments(seen.parameters))
    noise = seen.at["scale"] ** 2 if isinstance(seen.family, LocationScale) else variances
    apart = np.square(seen.rival_errors_without([len(part) for part in stretches]))
    # What it errs with the neighbours at hand is its own weakness, and no fault of the fit.
    allowed = np.maximum(
        (noise.mean(0) + means.var(0)).mean(0), np.square(seen.rival_errors).mean(0)
    )
    ratio = np.sqrt((apart.mean(0) / allowed.clip(1e-30)).mean())
    trouble = (
        "The rows follow one another, as in a time series or a panel, and each vouches for its "
        f"neighbours. Without those, a simple model errs {ratio:.1f} times as much as the fit "
        "claims, so it is likely too sure of later times or new groups. Hold out the latest rows, "
        "and calibrate on them with AdaptiveConformal or SplitConformal. If new rows will lie "
        "among these, this does no harm."
    )
    return [Finding.at_most("error on a stretch that is left out", ratio, 1.2, trouble)]


def wanders(x: Tensor) -> bool:
    """Tell whether rows of shape ``(rows, columns)`` trace a path in several rough columns.

    A sorted column, any smooth function of it, and a grid trace one too, but only by design.
    """
    x = x[:, :: 1 + x.shape[1] // _PROBED]
    x = x[:, [_is_rough(column) for column in x.T]]
    if x.shape[1] < _FEWEST_COLUMNS:
        return False
    x = (x - x.mean(0)) / x.std(0)
    distances = torch.cdist(x, x)
    nearest = distances.masked_fill(distances < 1e-6, torch.inf).argmin(1)
    gaps = (nearest - torch.arange(len(x), device="cpu")).abs()
    return bool((gaps == 1).double().mean() > _IN_STEP)


def _is_rough(column: Tensor) -> bool:
    directions = (steps := column.diff())[steps != 0].sign()
    is_measured = len(column.unique()) >= MANY_VALUES
    return is_measured and bool(directions.diff().count_nonzero() > _TURNS * len(directions))
