"""Let a prior restrain a network that normalises its layers.

A normalisation undoes any shrinking of the weights before it (van Laarhoven, 2017). However strong,
a prior around zero then leaves the function as it is, and the network overfits.
"""

from itertools import chain, product
from typing import cast

import torch
from torch import Tensor

from bayesnets.infer.batch_norm import statistics_by_draw
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import initial, jittered
from bayesnets.infer.tuning.layers import LinearCalls
from bayesnets.model.density import Density
from bayesnets.nn.bnn import BNN, default_of
from bayesnets.runtime.seeds import Seed

HELD_STATISTICS = "held_statistics"  # where ``Posterior.info`` says so
_PAIRS = 4  # of opposite draws, whose means cancel
_MOST_SHIFT = 12  # the variance that the draw of the weights adds, over that which the rows do
_MOST_DRIFT = 4  # a factor on the mean square about held statistics
_OFFSET, _ANCHORS_OFFSET, _ANCHORS_OUTPUT = 3.0, 5.0, 8.0  # in sds of the default prior
_USUAL_SPREAD = 0.7  # the least of standardised inputs, among which some may be indicators


def statistics_to_hold(model: BNN, problem: Problem, is_tuned: bool) -> dict[str, Tensor]:
    """Return the statistics at which batch norm is to be an affine layer, or none.

    A warm start keeps those that its weights rest on, unless the rows have moved far from them.
    """
    pairs, previous = problem.model.running_statistics, problem.start.previous
    if not (pairs and (previous.info.get(HELD_STATISTICS) if previous else is_tuned)):
        return {}
    if not previous:
        return _of_random_weights(model, problem)
    earlier = {_unextended(name): value for name, value in previous.constants.items()}
    own = {name: problem.model.constants[name] for name in chain(*pairs)}
    held = {name: earlier.get(_unextended(name)) for name in own}
    if any(value is None or value.shape != own[name].shape for name, value in held.items()):
        return {}
    kept = problem.model.placed(cast(dict[str, Tensor], held))
    if model.earlier:  # that prior is over the functions that they give
        return kept
    if not (found := _of_random_weights(model, problem)):
        return {}
    drifts = (((found[m] - kept[m]).square() + found[v]).mean() / kept[v].mean() for m, v in pairs)
    return kept if all(1 / _MOST_DRIFT < drift < _MOST_DRIFT for drift in drifts) else {}


@torch.no_grad()
def offsets_of(model: BNN, problem: Problem, for_anchor: bool = False) -> dict[str, Tensor]:
    """Return large centres for the biases that precede a normalisation within each row.

    They make up most of the row's spread, so that small weights again mean a flat function.
    An anchor's later layers hardly move, so it gets a large last matrix too.
    """
    density, (start,) = problem.density, problem.starts(1)
    marks = jittered(density, start, problem.seed / "marks")  # or all biases might be zero
    with LinearCalls() as seen:
        density.replay(marks, problem.some_rows)
    layers = [(x, bias) for x, _, bias in seen.normalised if bias is not None and x.ndim > 1]
    if not layers or problem.start.is_warm:
        return {}
    # Each damps the signal, which must still get through, so many together do as much as two.
    size = (_ANCHORS_OFFSET if for_anchor else _OFFSET) ** min(1, 2 / len(layers))
    (x, first), *later = layers
    spread = float(x.flatten(0, -2).var(0).mean().sqrt())
    parts = [(first, size * min(spread / _USUAL_SPREAD, 1))]  # small inputs would drown
    parts += [(bias, size) for _, bias in later]
    parts += [(seen.calls[-1].matrix, _ANCHORS_OUTPUT)] * for_anchor
    return {
        name: size * draw(model, name, density, problem.seed / "anchor")
        for name, value in density.split(marks).items()
        for used, size in parts
        if name in model.unstated and value.equal(used)
    }


def draw(model: BNN, name: str, density: Density, seed: Seed, sign: int = 1) -> Tensor:
    """Draw a weight at the size that keeps a signal alive. A normalisation's gain stays at 1."""
    like = density.sites[name].start
    weight = default_of(model, name, like)
    noise = sign * (seed / name).normal(like.numel(), like=like).view_as(like)
    return torch.full_like(like, weight.centre) if weight.centre else weight.scale * noise


def _of_random_weights(model: BNN, problem: Problem) -> dict[str, Tensor]:
    """There are none if they turn on the draw, as for inputs that only batch norm can centre."""
    density, seed = problem.density, problem.seed / "statistics"
    values = density.split(initial(density, seed))
    draws = (
        {name: draw(model, name, density, seed / n, sign) for name in model.priors.keys() & values}
        for n, sign in product(range(_PAIRS), (1, -1))
    )
    found = statistics_by_draw(problem, density, [(density.flatten(values | d), {}) for d in draws])
    held: dict[str, Tensor] = {}
    for mean, variance in problem.model.running_statistics:
        between, within = found[mean].var(0, correction=0), found[variance].mean(0)
        if between.mean() > _MOST_SHIFT * within.mean():
            return {}
        held |= {mean: found[mean].mean(0), variance: within + between}
    return held


def _unextended(name: str) -> str:
    """Return a constant's name inside the network, whatever a method has wrapped around that."""
    return name.partition(".net.")[2]
