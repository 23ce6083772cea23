"""Predictives with known truth."""

import numpy as np
import pyro
import torch

from bayesnets.predictive.families import describe
from bayesnets.predictive.predictive import Predictive


def predictive_of(make, inputs, **options):
    """Describe `make(inputs[draw])` under vmap, as a posterior does."""
    inputs, seen = torch.as_tensor(inputs), []

    def one_draw(draw):
        family, parameters = describe(make(draw), inputs.shape[1])
        seen.append(family)
        return parameters

    with pyro.validation_enabled(False):
        parameters = torch.func.vmap(one_draw)(inputs)
    return Predictive(seen[0], {k: v.numpy() for k, v in parameters.items()}, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def classified(rows, classes, *, draws=1, seed=0):
    """Give logits `(draw, obs, class)` and labels for which their mixture is calibrated."""
    logits = 1.5 * normal(rows, classes, seed=seed) + normal(draws, rows, classes, seed=seed + 1)
    chosen = logits[np.random.default_rng(seed + 2).integers(draws, size=rows), np.arange(rows)]
    noise = np.random.default_rng(seed + 3).gumbel(size=chosen.shape)
    return logits, (chosen + noise).argmax(1)
