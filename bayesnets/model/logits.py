"""Check that what a likelihood takes for logits are logits, with their classes last."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Binomial, Categorical, Multinomial, OneHotCategorical

from bayesnets.errors import warn
from bayesnets.model.bound import BoundModel
from bayesnets.model.class_axis import FeatureAxes, axis_cure
from bayesnets.model.far_points import at_far_points
from bayesnets.process import seeded

_BINARY, _CLASSES = (Bernoulli, Binomial), (Categorical, Multinomial, OneHotCategorical)
_ROUNDING = 1e-2


@torch.no_grad()
def check_logits(model: BoundModel, x: Any, y: Any = None) -> None:
    """Run the model on a few rows. Refuse what is surely wrong, and warn of what may be."""
    starts = {name: site.start for name, site in model.sites.items()}
    with seeded(0, model.device):
        with FeatureAxes() as axes:
            observations = model.run({}, x, y, free=starts).observations
        for name, observation in observations.items():
            distribution = observation.distribution
            if isinstance(distribution, _CLASSES) and "logits" in vars(distribution):
                _check_axis(distribution.logits, axes.of(distribution.logits), y is not None)
            if isinstance(distribution, _BINARY + _CLASSES):
                _check_unbounded(model, map(_heights, at_far_points(model, name, x, y)))


def _check_axis(logits: Tensor, axis: int | None, has_targets: bool) -> None:
    """Targets that fit have settled the matter, unless they would fit either way."""
    if axis in (None, 0, logits.ndim - 1):
        return
    if not has_targets or logits.movedim(axis, -1).shape == logits.shape:
        warn(f"{axis_cure(axis)} As it is, its answers are wrong.")


def _heights(distribution: Any) -> Tensor:
    """Return the logits; those of classes as their height above the least, which has a meaning."""
    logits = distribution.logits
    return logits - logits.amin(-1, True) if isinstance(distribution, _CLASSES) else logits


def _check_unbounded(model: BoundModel, points: Iterator[Tensor]) -> None:
    """Logits grow with the weights. Probabilities fill the unit interval, and never leave it."""
    seen = []
    for logits in points:
        if ((logits < -_ROUNDING) | (logits > 1 + _ROUNDING)).any():
            return
        seen += [] if logits.isnan().any() else [logits]
    if not seen or not seen[0].numel():
        return
    least, most = torch.stack(seen).aminmax(dim=0)
    if most.max() > 0.9 and (most - least).max() > 0.4:
        message = (
            "The likelihood takes logits, but is given probabilities: they stay between 0 and 1 "
            "whatever the weights, and would be squashed twice. Remove the last sigmoid or softmax "
            "(log_softmax is fine), or pass them as probs=, as in "
            "bn.BNN(net, lambda p: pyro.distributions.Bernoulli(probs=p))."
        )
        if any(site.is_weight for site in model.sites.values()):
            raise ValueError(message)
        warn(message)  # priors with bounds may be what holds them there
