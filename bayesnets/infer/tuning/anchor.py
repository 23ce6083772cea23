"""Where a prior is centred, so that a strong one leaves a sound model.

Around zero, each layer's pull depends on the others being alive. A prior there either lets a
classifier overfit or switches it off, with little between. Around weights that ignore the inputs
but pass on any change, the first layer acts linearly, and the prior is a ridge on its slopes.
Counts cannot be standardised, so there a strong prior must leave their mean, and not a mean of 1.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import initial
from bayesnets.infer.tuning.norms import draw, offsets_of
from bayesnets.infer.tuning.sample import sample_of
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, parts
from bayesnets.nn.bnn import BNN, default_of
from bayesnets.nn.selection import embeddings_of

# Near an anchor, embeddings only add up. So many rows can show how pairs of them act together.
_ENOUGH_FOR_PAIRS = 800


def anchor_of(model: BNN, problem: Problem) -> dict[str, Tensor]:
    """Return random weights with which the network gives every row the classes' shares.

    There are none if it cannot ignore its inputs, or if some weights are not ours to choose: those
    that are frozen may hold features, which random neighbours would spoil.
    """
    density, rows = problem.density, sample_of(problem)
    is_ours = model.priors.keys() <= model.unstated & density.sites.keys()
    if not (is_ours and problem.model.structure.is_repeatable):
        return {}
    drawn = {name: draw(model, name, density, problem.seed / "anchor") for name in model.priors}
    drawn |= offsets_of(model, problem, for_anchor=True)
    matrices = [name for name, value in reversed(drawn.items()) if value.ndim > 1]
    values = density.split(initial(density, problem.seed / "anchor")) | drawn
    values |= {name: torch.zeros_like(drawn[name]) for name in matrices}
    if not _ignores_inputs(density, values, problem.some_rows):
        return {}
    # Only those that must be zero stay so. Layers that seem to read the inputs are tried last.
    widths = {part.shape[-1] for part in parts(rows.x)}
    for name in sorted(matrices, key=lambda name: drawn[name].shape[1] in widths):
        if _ignores_inputs(density, values | {name: drawn[name]}, problem.some_rows):
            values[name] = drawn[name]
    zeroed = {name for name in matrices if not values[name].any()}
    if zeroed <= embeddings_of(model.net) and len(problem.data) >= _ENOUGH_FOR_PAIRS:
        return {}
    held = (density.sites.keys() - drawn.keys()).union(matrices)
    biases = density.holding(held, density.flatten(values))
    values |= biases.split(_fitted(biases, biases.flatten(values), rows))
    return {name: values[name] for name in drawn}


def level_of(model: BNN, problem: Problem) -> dict[str, Tensor]:
    """Return the output's biases that suit the rows best while all matrices are zero."""
    density = problem.density
    values = density.split(initial(density, problem.seed / "anchor"))
    ours = model.unstated & density.sites.keys()
    values |= {n: default_of(model, n, values[n]).centre + 0 * values[n] for n in ours}
    values |= (offsets := offsets_of(model, problem))
    held = [name for name, value in values.items() if name not in ours or value.ndim > 1]
    biases = density.holding(held, density.flatten(values))
    found = biases.split(_fitted(biases, biases.flatten(values), sample_of(problem)))
    return offsets | {name: value for name, value in found.items() if not value.equal(values[name])}


def log_odds(density: Density, values: Mapping[str, Tensor], rows: Batch) -> Tensor:
    """Return those of each class against another, by row."""
    labels = density.replay(density.flatten(values), rows).observation.distribution
    logits = labels.logits
    return logits if isinstance(labels, Bernoulli) else logits - logits.roll(1, -1)


@torch.no_grad()
def _ignores_inputs(density: Density, values: Mapping[str, Tensor], rows: Batch) -> bool:
    odds = log_odds(density, values, rows)
    return torch.allclose(odds, odds[:1], atol=1e-2)


@torch.enable_grad()
def _fitted(density: Density, start: Tensor, rows: Batch) -> Tensor:
    """Return the likeliest vector near the start, which is finite even if a class has no rows."""
    from scipy.optimize import minimize  # slow to import, and most fits do not need it

    def loss(theta: Tensor) -> Tensor:
        misfit = -density.log_likelihood(density.replay(theta, rows), rows)
        return misfit + (theta - start).square().sum() / 2

    def with_slope(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = value_and_grad(loss, start.new_tensor(point))
        return float(value), slope.cpu().double().numpy()

    if not len(start):
        return start
    found = minimize(
        with_slope, start.cpu().double().numpy(), jac=True, method="L-BFGS-B", tol=1e-4
    )
    return start.new_tensor(found.x)
