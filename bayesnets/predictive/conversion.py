"""Read the outputs of models that were fitted elsewhere as a family and its parameters."""

from typing import Any

import numpy as np
from scipy import special

from bayesnets.predictive import families
from bayesnets.predictive.arrays import to_finite, to_floats
from bayesnets.predictive.families import Family, Parameters

SUM_TOLERANCE = 1e-3  # passes probabilities kept in half precision or with four decimals


def gaussian(loc: Any, scale: Any) -> tuple[Family, Parameters]:
    """Read means and standard deviations."""
    loc, scale = to_finite(loc, "loc").copy(), to_finite(scale, "scale").copy()
    if scale.min() <= 0:
        raise ValueError(f"scale must be positive, but its least value is {scale.min()}.")
    if loc.ndim == 0:
        raise ValueError("loc must have shape (obs,), (draw, obs) or (draw, obs, output).")
    if scale.ndim == 1 and loc.ndim > 1 and len(scale) == len(loc) == loc.shape[-1] > 1:
        raise ValueError(
            f"With loc of shape {loc.shape}, a scale of shape {scale.shape} could run along the "
            "first axis or the last. Give it as many axes as loc."
        )
    try:
        scale = np.broadcast_to(scale, loc.shape)
    except ValueError:
        raise ValueError(
            f"scale has shape {scale.shape}, which does not broadcast to loc's {loc.shape}. "
            "Draws come first: one scale per draw has shape (draw, 1)."
        ) from None
    return families.Normal(), {"loc": _draws_first(loc), "scale": _draws_first(scale)}


def samples(values: Any) -> tuple[Family, Parameters]:
    """Read simulated targets."""
    values = to_finite(values, "samples").copy()
    if values.ndim < 2 or len(values) < 2:
        raise ValueError(
            f"samples must have shape (draw, obs, ...) with several draws; got {values.shape}."
        )
    return families.Samples(), {"value": _draws_first(values)}


def logits(values: Any) -> tuple[Family, Parameters]:
    """Read logits."""
    values = _with_class_axis(to_floats(values, "logits").copy())
    if values.shape[-1] > 1 and not np.isfinite(values.max(-1)).all():
        raise ValueError("Each row of logits needs a finite largest value; only -inf is allowed.")
    return _classes(values)


def probabilities(values: Any) -> tuple[Family, Parameters]:
    """Read class probabilities."""
    values = _with_class_axis(to_floats(values, "probabilities").astype(np.float64))
    if values.min() < 0 or values.max() > 1 + 1e-6:
        raise ValueError(
            f"Probabilities must lie in [0, 1], but these span {values.min():.3g} to "
            f"{values.max():.3g}. If they are logits, use Predictive.from_logits."
        )
    if values.shape[-1] == 1:
        return _classes(special.logit(values.clip(max=1)))
    sums = values.sum(-1)
    worst = sums.flat[np.abs(sums - 1).argmax()]
    if abs(worst - 1) > SUM_TOLERANCE:
        raise ValueError(
            f"Probabilities must sum to 1 over the last axis, but a row sums to {worst:.4g}. For "
            "logits use Predictive.from_logits; for draws of one probability, shape (draw, obs, 1)."
        )
    with np.errstate(divide="ignore"):
        return _classes(np.log(values, out=values))


def _draws_first(values: np.ndarray) -> np.ndarray:
    if values.ndim == 1:
        return values[None]
    return values[..., 0] if values.shape[2:] == (1,) else values


def _with_class_axis(values: np.ndarray) -> np.ndarray:
    if values.ndim == 0:
        raise ValueError("Expected shape (obs,), (obs, class) or (draw, obs, class), not a scalar.")
    values = values[:, None] if values.ndim == 1 else values
    return values[None] if values.ndim == 2 else values


def _classes(values: np.ndarray) -> tuple[Family, Parameters]:
    if values.shape[-1] == 1:
        return families.Bernoulli(), {"logits": values[..., 0]}
    return families.Categorical(), {"logits": values}
