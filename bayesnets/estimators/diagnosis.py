"""Look for near copies and interpolated rows among a table's own numbers.

``fit`` looks too, but sees the encoded table, where the categories' summaries hide them.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from bayesnets.errors import ConvergenceWarning, warn
from bayesnets.estimators.columns import Table, as_numbers, kind_of
from bayesnets.posterior.checks.kin import MOST_ROWS, MOST_TARGETS, kin_among
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult

_MOST_COLUMNS = 200


def checked_for_kin(result: FitResult, table: Table, y: np.ndarray, has_classes: bool) -> FitResult:
    """Return the result with any such problem that it lacks, and warn of that."""
    names = [name for name, column in table.columns.items() if kind_of(column) == "numbers"]
    targets = int(y.max()) + 1 if has_classes and y.ndim == 1 else y[0].size
    if not 0 < len(names) <= _MOST_COLUMNS or len(y) > MOST_ROWS or targets > MOST_TARGETS:
        return result
    x = pd.DataFrame({name: as_numbers(name, table.columns[name]) for name in names})
    y = np.eye(targets)[y] if has_classes and y.ndim == 1 else y.reshape(len(y), -1)
    inputs = x.fillna(x.median()).fillna(0).to_numpy(copy=True)
    found = kin_among(torch.from_numpy(inputs), torch.from_numpy(y.astype(float)), has_classes)
    said = {each.check for each in map(Finding._make, result.findings) if each.problem}
    if not (new := [each for each in found if each.problem and each.check not in said]):
        return result
    warn("\n".join(each.problem for each in new), ConvergenceWarning)
    checks = {each.check for each in new}
    kept = [each for each in map(Finding._make, result.findings) if each.check not in checks]
    return replace(result, findings=kept + new)
