"""Let a prior restrain a network that normalises its layers.

A normalisation undoes any shrinking of the weights before it (van Laarhoven, 2017). However strong,
a prior around zero then leaves the function as it is, and the network overfits.
"""

from collections.abc import Callable
from itertools import chain, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayesnets.infer.batch_norm import statistics_by_draw
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import jittered
from bayesnets.model.density import Density
from bayesnets.nn.bnn import BNN, default_of
from bayesnets.runtime.seeds import Seed

HELD_STATISTICS = "held_statistics"  # where ``Posterior.info`` says so
_PAIRS = 4  # of opposite draws, whose means cancel
_MOST_SHIFT = 25  # the variance that the draw of the weights adds, over that which the rows do
_OFFSET, _ANCHORS_OFFSET, _ANCHORS_OUTPUT = 3.0, 5.0, 8.0  # in sds of the default prior
_WITHIN_ROWS = F.layer_norm, F.group_norm, F.rms_norm


def statistics_to_hold(model: BNN, problem: Problem, is_tuned: bool) -> dict[str, Tensor]:
    """Return batch norm's statistics for random weights. Held at those, it is an affine layer.

    There are none if they turn on the draw, as with inputs far from zero, which only it can centre.
    """
    pairs, previous = problem.model.running_statistics, problem.start.previous
    if previous and previous.info.get(HELD_STATISTICS):  # its weights rest on them
        return problem.model.placed({name: previous.constants[name] for name in chain(*pairs)})
    if previous or not (is_tuned and pairs):
        return {}
    density, seed = problem.density, problem.seed / "statistics"
    values = density.split(problem.starts(1)[0])
    draws = (
        {name: draw(model, name, density, seed / n, sign) for name in model.priors.keys() & values}
        for n, sign in product(range(_PAIRS), (1, -1))
    )
    found = statistics_by_draw(problem, density, [(density.flatten(values | d), {}) for d in draws])
    held: dict[str, Tensor] = {}
    for mean, variance in pairs:
        between, within = found[mean].var(0, correction=0), found[variance].mean(0)
        if between.mean() > _MOST_SHIFT * within.mean():
            return {}
        held |= {mean: found[mean].mean(0), variance: within + between}
    return held


@torch.no_grad()
def offsets_of(model: BNN, problem: Problem, for_anchor: bool = False) -> dict[str, Tensor]:
    """Return large centres for the biases that precede a normalisation within each row.

    They make up most of the row's spread, so that small weights again mean a flat function. They
    also damp the signal. An anchor's later layers hardly move, so it gets a large last matrix too.
    """
    density, (start,) = problem.density, problem.starts(1)
    marks = jittered(density, start, problem.seed / "marks")  # or all biases might be zero
    with _NormalisedBiases() as seen:
        density.replay(marks, problem.some_rows)
    sizes = [(bias, _ANCHORS_OFFSET if for_anchor else _OFFSET) for bias in seen.biases]
    sizes += [(matrix, _ANCHORS_OUTPUT) for matrix in seen.latest[:1] if sizes and for_anchor]
    return {
        name: size * draw(model, name, density, problem.seed / "anchor")
        for name, value in density.split(marks).items()
        for used, size in sizes
        if name in model.unstated and value.equal(used)
    }


def draw(model: BNN, name: str, density: Density, seed: Seed, sign: int = 1) -> Tensor:
    """Draw a weight at the size that keeps a signal alive. A normalisation's gain stays at 1."""
    like = density.sites[name].start
    weight = default_of(model, name, like)
    noise = sign * (seed / name).normal(like.numel(), like=like).view_as(like)
    return torch.full_like(like, weight.centre) if weight.centre else weight.scale * noise


class _NormalisedBiases(TorchFunctionMode):
    """While active, keeps the bias of the latest linear layer before each such normalisation."""

    def __init__(self) -> None:
        super().__init__()
        self.biases: list[Tensor] = []
        self.latest: list[Tensor] = []  # a linear layer's matrix, and any bias

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.linear:
            self.latest = [weight for weight in args[1:] if weight is not None]
        elif func in _WITHIN_ROWS:
            self.biases += self.latest[1:]
        return func(*args, **kwargs or {})
