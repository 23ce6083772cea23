"""See whether a fresh network was given columns in units that it cannot learn from.

Its first weights, their prior and the optimiser's steps all suit inputs of about 1. A column in the
thousands then drowns the others, and one in the thousandths is never heard.
"""

import numpy as np
from scipy.special import ndtri

from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.infer.tuning.layers import columns_read
from bayesnets.model.inputs import Batch
from bayesnets.model.symmetry import is_deep
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import TrainingRows

_LARGE, _FAINT = 100.0, 0.2  # a root mean square; a spread, over 1 or over a larger mean
_MOST_COLUMNS = 200  # among more, as among pixels, a faint one is no sign of other units
_CHANCE = 1e-3  # of a false alarm, among all the faint columns
_CURE = "Standardise x; for a BNN, rescale=True does that and answers in your units."


def check_raw_inputs(problem: Problem, seen: TrainingRows) -> list[Finding]:
    """Judge what the first layers read, as a network may standardise x by itself."""
    is_exact = seen.result.stats and not getattr(problem.function, "unstated", None)
    if is_exact or not (problem.start.is_fresh and is_deep(problem.model)):
        return []
    if not (x := _columns(problem, seen.rows)).size:
        return []
    sizes = np.sqrt(np.square(x).mean(0))
    trouble = (
        f"Column {sizes.argmax()} of the network's input has values of about {sizes.max():.3g}, "
        f"and a fresh network suits about 1. The fit may be far worse than it could be. {_CURE}"
    )
    finding = Finding.at_most("size of the largest input", sizes.max(), _LARGE, trouble)
    return [finding] if finding.problem else [finding, *_check_faint(x, problem, seen)]


def _columns(problem: Problem, rows: Batch) -> np.ndarray:
    (start,) = problem.starts(1)
    thetas = [start, jittered(problem.density, start, problem.seed / "marks")]
    read = [each.cpu().double() for each in columns_read(problem.density, thetas, rows)]
    return np.concatenate([np.empty((len(rows.y), 0)), *read], 1)


def _faint(x: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.ptp(x, 0) * (x.std(0) < _FAINT * np.abs(x.mean(0)).clip(1)))


def _check_faint(x: np.ndarray, problem: Problem, seen: TrainingRows) -> list[Finding]:
    """A faint column matters only if the fit's residuals still slope along it: a score test."""
    if not len(faint := _faint(x)) or np.count_nonzero(np.ptp(x, 0)) > _MOST_COLUMNS:
        return []
    if (more := seen.enlarged(problem.seed / "rows")) is not seen:
        seen, x = more, _columns(problem, more.rows)
        faint = _faint(x)
    if not (len(faint) and seen.suits_a_kernel and seen.is_even):
        return []
    columns, residuals = (each - each.mean(0) for each in (x[:, faint], seen.y - seen.mean))
    scores = np.abs(columns.T @ residuals) / np.sqrt(columns.T**2 @ residuals**2).clip(1e-150)
    worst = faint[scores.max(1).argmax()]
    trouble = (
        f"The fit misses a trend along column {worst} of the network's input, which varies only by "
        f"{x[:, worst].std():.2g} around {x[:, worst].mean():.3g}. {_CURE}"
    )
    limit = -ndtri(_CHANCE / scores.size)
    return [Finding.at_most("trend along a faint input", scores.max(), limit, trouble)]
