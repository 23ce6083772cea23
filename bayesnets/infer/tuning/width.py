"""Make a Gaussian over the weights as wide as the folds found the fit's own error to be.

Seeing a row moves its prediction by as much as that was in doubt. So the folds that saw it, and the
one that did not, tell the epistemic variance: ``Score.doubt``.

Wider draws also pull a classifier's mean probabilities towards each other. Held-out rows have
calibrated those, so the widening stops before it costs much.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.sample import rows_at_once
from bayesnets.model.density import Density
from bayesnets.posterior.draws import FactoredNormal, FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import ClassFamily

Gaussians = Sequence[FactoredNormal]
Build = Callable[[Gaussians, int], FitResult]  # a result with so many draws

_DRAWS, _ROWS = 24, 128
_ROUNDS = 2  # as a network is not linear
_LEAST, _MOST = 0.4, 6.0  # factors on the standard deviations
_DEAREST = 0.02  # rise in a classifier's loss on its own rows, as a share of it


@torch.no_grad()
def as_wide_as(
    doubt: float, gaussians: Gaussians, build: Build, problem: Problem, density: Density
) -> Gaussians:
    """Rescale the weights' spread, until the draws' means vary by ``doubt`` on training rows."""
    size = min(_ROWS, rows_at_once(density, problem.some_rows))
    rows = next(problem.data.shuffled(size, problem.seed / "rows"))
    seen = density.replay(gaussians[0].mean, rows).observation
    is_weight = density.flatten(
        {name: torch.full_like(site.start, site.is_weight) for name, site in density.sites.items()}
    )

    def measured(factor: float) -> tuple[float, float]:
        """Return that variance, and a classifier's loss."""
        pairs = [replace(_scaled(one, factor**is_weight), mirrored=True) for one in gaussians]
        family, outputs = Predictor(problem.model, build(pairs, _DRAWS))(range(_DRAWS), rows.x)
        means = family.moments(outputs["parameters"])[0].astype(float)
        if not isinstance(family, ClassFamily):
            return means.var(0).mean(), 0
        probs = rows.weight.new_tensor(means.mean(0)).view_as(seen.distribution.logits)
        averaged = seen._replace(distribution=type(seen.distribution)(probs, validate_args=False))
        by_label = (means.mean(0) * means.var(0)).sum(-1) if family.class_axes else means.var(0)
        return by_label.mean(), -float(rows.weight @ averaged.by_row())

    factor, (variance, first_loss) = 1.0, measured(1.0)
    least, most = 1.0 if first_loss else _LEAST, _MOST
    for _ in range(_ROUNDS):
        factor = min(max(factor * math.sqrt(doubt / (variance + 1e-30)), least), most)
        if factor == 1:
            break
        variance, loss = measured(factor)
        if loss > first_loss:  # it rises as the variance does
            most = min(_MOST, math.sqrt(1 + (factor**2 - 1) * _DEAREST / (loss / first_loss - 1)))
    factor = min(factor, most)
    problem.settled["width_factor"] = factor
    return [_scaled(one, factor**is_weight) for one in gaussians]


def _scaled(gaussian: FactoredNormal, by: Tensor) -> FactoredNormal:
    factor = None if gaussian.factor is None else by[:, None] * gaussian.factor
    return replace(gaussian, scale=by * gaussian.scale, factor=factor)
