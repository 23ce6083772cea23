"""Whether a fit is overconfident on the very rows that were held out to stop it.

Those rows flatter it, and few draws are read, so only a gross shortfall counts.
"""

import math

import numpy as np

from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows
from bayesnets.predictive.families import ClassFamily, LocationScale

_LEAST_COVERAGE, _MOST_EXCESS = 0.85, 0.05  # before what chance allows
_CURE = (
    "If they are like the training rows, it has overfitted. Leave steps and the prior open, so "
    "that a small table is tuned, or use method='ensemble'. SWAG trains on past the best weights."
)


def check_validation(seen: TrainingRows) -> list[Finding]:
    """Compare what the fit claims for these rows with what it achieves."""
    if seen.rows.y.shape[1:].numel() > 1 or not seen.is_plain:
        return []
    is_known = seen.y.any(1) if seen.family.class_axes else np.isfinite(seen.y[:, 0])
    if not is_known.any():
        return []
    chance = 1 / math.sqrt(is_known.sum())
    if isinstance(seen.family, ClassFamily):
        probs, y = seen.mean[is_known], seen.y[is_known]
        if seen.family.class_axes:
            claimed, hits = probs.max(1), y[np.arange(len(y)), probs.argmax(1)]
        else:
            claimed, hits = np.maximum(probs, 1 - probs), np.where(probs > 0.5, y, 1 - y)
        trouble = (
            f"The classifier claims to be right on {claimed.mean():.0%} of the validation rows, "
            f"and is on {hits.mean():.0%}. {_CURE}"
        )
        excess, limit = (claimed - hits).mean(), _MOST_EXCESS + chance
        return [Finding.at_most("overconfidence on validation rows", excess, limit, trouble)]
    if not isinstance(seen.family, LocationScale):
        return []
    levels = seen.family.cdf(seen.at, seen.y)[is_known]
    coverage = np.mean(np.abs(levels - 0.5) < 0.45)
    trouble = f"90% intervals cover only {coverage:.0%} of the validation rows. {_CURE}"
    return [
        Finding.at_least("coverage of validation rows", coverage, _LEAST_COVERAGE - chance, trouble)
    ]
