"""Chains that learn the default prior's scales with the weights: see ``tuning/scales.py``."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bayesnets.infer.chains import from_chains
from bayesnets.infer.methods.mclmc import MCLMC
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.layers import inputs_read
from bayesnets.infer.tuning.scales import ScaledDensity
from bayesnets.model.density import Density
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.checks.training_rows import ROWS, TrainingRows, flat, is_table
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
        problem.note(finding := _check_between(problem, result))
        if finding.problem:
            return super()._sample(problem, density, starts)
        factors = scaled.factors(thetas.flatten(0, 1).cpu())
        medians = {name: factor.median(0).values.tolist() for name, factor in factors.items()}
        return replace(result, info={"prior_scales": medians})


def _check_between(problem: Problem, result: FitResult) -> Finding:
    """See how far the draws part, halfway from a quarter of the rows to their neighbours."""
    rows, doubt = next(problem.data.shuffled(ROWS, problem.seed / "rows")), 0.0
    if is_table(rows.x):
        share = len(rows.y) / len(problem.data)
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
    return Finding.at_most("spread between rows over the noise", doubt, _MOST_DOUBT, trouble)
