"""Split uncertainty into noise in the data and doubt about the model."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from bayesnets.analysis.inputs import as_predictive
from bayesnets.predictive.chunks import map_rows
from bayesnets.predictive.families import ClassFamily, Family, Parameters
from bayesnets.predictive.families.base import output_dims, spread_of
from bayesnets.predictive.requirements import require_draws


def decompose(pred: Any) -> xr.Dataset:
    """Split each row's uncertainty into an aleatoric and an epistemic part.

    For regression this is the law of total variance, Var[y] = E Var[y | w] + Var E[y | w]. For
    classes it is H[y] = E H[y | w] + I(y; w), in nats. More data shrinks only the epistemic part.

    Parameters
    ----------
    pred : Predictive or ArviZ object
        With several draws: a single draw says nothing about the epistemic part, and is refused.

    Returns
    -------
    xarray.Dataset
        `aleatoric`, `epistemic` and their sum `total`, each `(obs,)` or `(obs, output)`. A variance
        that does not exist is infinite or NaN.

    Examples
    --------
    >>> from bayesnets import Predictive
    >>> parts = decompose(Predictive.from_gaussian([[-2.0], [2.0]], scale=1.0))
    >>> parts.aleatoric.item(), parts.epistemic.item(), parts.total.item()
    (1.0, 4.0, 5.0)
    """
    pred = as_predictive(pred)
    require_draws(pred, "A decomposition")
    family = pred.family
    if isinstance(family, ClassFamily):
        aleatoric, epistemic = map_rows(pred, lambda p: _entropies(family.probs(p)), axis=1)
    else:
        aleatoric, epistemic = map_rows(pred, lambda p: _variances(family, p), axis=1)
    parts = {"aleatoric": aleatoric, "epistemic": epistemic, "total": aleatoric + epistemic}
    dims = ("obs", *output_dims(aleatoric.ndim - 1))
    return xr.Dataset(
        {name: (dims, values) for name, values in parts.items()},
        attrs={"measure": "entropy (nats)" if pred.is_classification else "variance"},
    )


def _variances(family: Family, p: Parameters) -> np.ndarray:
    means, variances = family.moments(p)
    return np.stack([variances.mean(0), spread_of(means)])


def _entropies(probs: np.ndarray) -> np.ndarray:
    expected = special.entr(probs).sum(-1).mean(0)
    information = special.entr(probs.mean(0)).sum(-1) - expected
    # Rounding must make the information neither negative nor, for equal draws, positive.
    disagree = (probs != probs[0]).any(0).any(-1)
    return np.stack([expected, np.where(disagree, information.clip(0), 0.0)])
