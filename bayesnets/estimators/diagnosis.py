"""What an estimator checks of its fit, beyond what ``fit`` can know."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from bayesnets.errors import ConvergenceWarning, warn
from bayesnets.estimators.columns import Table, as_numbers, kind_of
from bayesnets.estimators.features import wild_rows
from bayesnets.posterior.checks.kin import MOST_ROWS, MOST_TARGETS, kin_among
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult

_MOST_COLUMNS = 200
_MOST_BIAS, _CHANCE = 0.1, 2.5  # in a target's standard deviations, and in standard errors


def with_findings(result: FitResult, found: list[Finding]) -> FitResult:
    """Return the result with any of these problems that it lacks, and warn of those."""
    said = {each.check for each in map(Finding._make, result.findings) if each.problem}
    if not (new := [each for each in found if each.problem and each.check not in said]):
        return result
    warn("\n".join(each.problem for each in new), ConvergenceWarning)
    checks = {each.check for each in new}
    kept = [each for each in map(Finding._make, result.findings) if each.check not in checks]
    return replace(result, findings=kept + new)


def check_kin(table: Table, y: np.ndarray, has_classes: bool) -> list[Finding]:
    """Look for near copies and interpolated rows among a table's own numbers.

    ``fit`` looks too, but sees the encoded table, where the categories' summaries hide them.
    """
    names = [name for name, column in table.columns.items() if kind_of(column) == "numbers"]
    targets = int(y.max()) + 1 if has_classes and y.ndim == 1 else y[0].size
    if not 0 < len(names) <= _MOST_COLUMNS or len(y) > MOST_ROWS or targets > MOST_TARGETS:
        return []
    x = pd.DataFrame({name: as_numbers(name, table.columns[name]) for name in names})
    y = np.eye(targets)[y] if has_classes and y.ndim == 1 else y.reshape(len(y), -1)
    inputs = x.fillna(x.median()).fillna(0).to_numpy(copy=True)
    return kin_among(torch.from_numpy(inputs), torch.from_numpy(y.astype(float)), has_classes)


def check_bias(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> list[Finding]:
    """See whether predictions, ``(rows, targets)``, average to what the targets do.

    A noise with heavy tails follows the bulk of the targets. Wild ones are meant to be left out.
    """
    findings = []
    for number, (values, residuals) in enumerate(zip(y.T, (y - predicted).T, strict=True)):
        shares = weight * ~wild_rows(values)
        shares = shares / shares.sum()
        if not (sd := np.sqrt(shares @ np.square(values - shares @ values))) > 1e-6:
            continue
        bias = shares @ residuals / sd
        error = np.linalg.norm(shares * (residuals / sd - bias))
        name = f"y[:, {number}]" if y.shape[1] > 1 else "y"
        trouble = (
            f"On the training rows, the predictions of {name} are too "
            f"{'low' if bias > 0 else 'high'} by {abs(bias):.2g} of its standard deviation on "
            "average. Unless the run was too short, the noise's shape does not suit it. For the "
            "mean, pass likelihood=bn.nn.Gaussian(). The noise is chosen only for 50 rows or more "
            "of one target, with method='auto'."
        )
        limit = max(_MOST_BIAS, _CHANCE * error)
        findings.append(Finding.at_most(f"bias of {name}", abs(bias), limit, trouble))
    return findings
