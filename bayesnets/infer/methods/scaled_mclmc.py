"""Chains that learn the default prior's scales with the weights: see ``tuning/scales.py``."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bayesnets.infer.chains import from_chains
from bayesnets.infer.copies import MANY_VALUES
from bayesnets.infer.methods.mclmc import MCLMC
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.columns import PRIOR_SCALES
from bayesnets.infer.tuning.layers import inputs_read
from bayesnets.infer.tuning.scales import ScaledDensity
from bayesnets.infer.tuning.scope import stated_noise
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import ROWS, TrainingRows, columns_of, flat, is_table
from bayesnets.posterior.draws import FitResult

_MOST_DOUBT = 3  # sds of the noise, between neighbouring rows; a sound fit has about 1


@dataclass(frozen=True, kw_only=True)
class ScaledMCLMC(MCLMC):
    """What ``"auto"`` runs on a small table.

    Rows that come in groups, which share a target, can widen the prior until it learns each group
    by heart. The chains then run again under the fixed one, and the fit warns.
    """

    def _sample(self, problem: Problem, density: Density, starts: list[Tensor]) -> FitResult:
        scaled = ScaledDensity(density, inputs_read(density, starts[0], problem.some_rows))
        thetas, *records = self._run(problem, scaled, list(map(scaled.extended, starts)))
        weights = torch.vmap(torch.vmap(scaled.as_plain))(thetas)
        result = from_chains(problem, density, weights, *records)
        problem.note(*(found := _check_between(problem, result)))
        if any(finding.problem for finding in found):
            return super()._sample(problem, density, starts)
        factors = scaled.factors(thetas.flatten(0, 1).cpu())
        medians = {name: factor.median(0).values.tolist() for name, factor in factors.items()}
        return replace(result, info={PRIOR_SCALES: medians})


def _check_between(problem: Problem, result: FitResult) -> list[Finding]:
    """See how far the draws part, halfway from a quarter of the rows to their neighbours."""
    rows = next(problem.data.shuffled(ROWS, problem.seed / "rows"))
    share, rows = len(rows.y) / len(problem.data), rows.take(rows.weight > 0)
    # Sparse rows with little noise leave as much doubt, but share no values.
    if stated_noise(problem.function) or not (is_table(rows.x) and len(rows.y) and _are_tied(rows)):
        return []
    seen = TrainingRows(problem.model, result, rows, problem.data, share)
    with np.errstate(all="ignore"):
        means, noises = map(flat, seen.family.moments(seen.between))
        doubts = np.nan_to_num(np.sqrt(means.var(0) / noises.mean(0)))
    doubt = np.quantile(doubts, 0.75, axis=0).max()
    trouble = (
        "The rows seem to come in groups that share a target, as a wider prior learned them by "
        "heart. If so, the intervals may be far too narrow for a new group. Check them on held-out "
        "groups, or fit one row of each."
    )
    return [Finding.at_most("spread between rows over the noise", doubt, _MOST_DOUBT, trouble)]


def _are_tied(rows: Batch) -> bool:
    """Tell whether a column of many values repeats them, as one that describes a group does."""
    counts = (len(column.unique()) for column in columns_of(rows.x).T)
    return any(MANY_VALUES <= count <= 0.75 * len(rows.y) for count in counts)
