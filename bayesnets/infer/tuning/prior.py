"""Give a network that would overfit the prior that suits it, before its method runs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bayesnets.infer.method import Method, tunes
from bayesnets.infer.optimiser import Objective, Training
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.tuning.anchor import anchor_of, level_of
from bayesnets.infer.tuning.columns import PRIOR_SCALES, column_spreads
from bayesnets.infer.tuning.final import Tuning
from bayesnets.infer.tuning.norms import offsets_of, statistics_to_hold
from bayesnets.infer.tuning.plane import INPUT_SPREAD, flattening_spreads
from bayesnets.infer.tuning.scope import (
    has_classes,
    has_correlated_targets,
    has_counts,
    is_regression,
    is_tunable,
)
from bayesnets.infer.tuning.slopes import slopes_of
from bayesnets.model.bound import BoundModel
from bayesnets.nn.bnn import BNN, centres_of
from bayesnets.nn.priors import SPREAD
from bayesnets.posterior.binding import centred

# A factor on the scales of the prior that the data are weighed against. It is near what most tables
# settle on, since a guide that gives the data little weight becomes as wide as that prior.
_SPREAD = 0.4
_FEWEST_ROWS = 60  # with fewer, the folds may miss a clear signal and pin the network to its anchor
# Factors on a flattened prior. A narrower one has the same modes at a greater weight of the data,
# where a guide is about as wide as least squares is. Dropout's own noise would drown the gain.
_FLATTENED = {"ensemble": 1.0, "laplace": 1.0, "swag": 1.0, "svi": 0.35, "ivon": 0.35}
_STRETCH = 3  # of fresh weights that read a wiggle, which would else take most of a run to grow

Bind = Callable[[Callable], BoundModel]


def with_settled_prior(problem: Problem, method: Method, bind: Bind) -> Problem:
    """Return the problem with its default prior reshaped, if the method is going to tune that."""
    model, steps = problem.function, None if method.samples else getattr(method, "steps", None)
    batch_size = getattr(method, "batch_size", None)
    is_open = (method.samples or tunes(method)) and is_tunable(problem, steps, batch_size)
    if not isinstance(model, BNN):
        return problem
    if statistics := statistics_to_hold(model, problem, is_open):
        problem = replace(problem, model=problem.model.holding(statistics))
        bind = partial(_held, bind, statistics)
    if not is_open:
        return problem
    if is_regression(model) or has_correlated_targets(model):
        return problem if method.samples else _reshaped(model, problem, method, bind)
    if has_counts(model):
        return problem if method.samples else _levelled(model, problem, bind)
    if has_classes(model) and len(problem.data) >= _FEWEST_ROWS:
        return _anchored(model, problem, method, bind)
    return problem


def _held(bind: Bind, statistics: dict[str, Tensor], function: Callable) -> BoundModel:
    return bind(function).holding(statistics)


def _reshaped(model: BNN, problem: Problem, method: Method, bind: Bind) -> Problem:
    """A regression's prior stays centred on zero, but for the biases before a normalisation."""
    kept, previous = centres_of(model), problem.start.previous
    if any(centre.any() and centre.ndim > 1 for centre in kept.values()):  # trained weights
        return problem
    if not (spreads := _flattened(problem, method)):
        if previous and INPUT_SPREAD in previous.info:  # it would miss what the folds find
            problem = replace(problem, start=Start())
        problem, spreads = _by_column(problem)
    if problem.start.is_warm:
        offsets = {name: centre for name, centre in kept.items() if centre.ndim == 1}
    else:
        share = 0.5 if INPUT_SPREAD in problem.settled else 1  # that flattens the function already
        offsets = {name: share * offset for name, offset in offsets_of(model, problem).items()}
    if not (spreads or offsets):
        return problem
    zeros = {name: torch.zeros_like(problem.density.sites[name].start) for name in spreads}
    others = zeros | {name + SPREAD: each for name, each in spreads.items()}
    return _around(offsets, model, problem, bind, others)


def _flattened(problem: Problem, method: Method) -> dict[str, Tensor]:
    factor = is_regression(problem.function) and _FLATTENED.get(method.name)
    if not (factor and (spreads := flattening_spreads(problem))):
        return {}
    problem.settled[INPUT_SPREAD] = factor * min(spreads.values())
    return {name: problem.rows.new_tensor(factor * each) for name, each in spreads.items()}


def _by_column(problem: Problem) -> tuple[Problem, dict[str, Tensor]]:
    if not (spreads := column_spreads(problem)):
        return problem, {}
    problem.settled[PRIOR_SCALES] = {name: each.tolist() for name, each in spreads.items()}
    stretch = {name: _STRETCH * each for name, each in spreads.items()}
    return replace(problem, start=replace(problem.start, stretch=stretch)), spreads


def _levelled(model: BNN, problem: Problem, bind: Bind) -> Problem:
    level = centres_of(model) or level_of(model, problem)  # a warm start keeps its centres
    if any(centre.ndim > 1 for centre in level.values()):  # those are trained weights
        return problem
    return _around(level, model, problem, bind, {})


def _around(
    anchor: dict[str, Tensor], model: BNN, problem: Problem, bind: Bind, others: dict[str, Tensor]
) -> Problem:
    """Centre the prior and fresh starts on the anchor. ``others`` go to the prior alone."""
    function, start = centred(model, anchor | others), replace(problem.start, anchor=anchor)
    return replace(problem, function=function, model=bind(function), start=start)


def _anchored(model: BNN, problem: Problem, method: Method, bind: Bind) -> Problem:
    """An optimiser goes on to weigh the data against this prior.

    A sampler must keep the likelihood whole, so here its prior takes the spread that amounts to
    the same for a mode.
    """
    if previous := problem.start.previous:  # its centres are trained weights if they had no spread
        anchor = centres_of(model) if SPREAD in previous.prior_centres else {}
    else:
        anchor = anchor_of(model, problem)
    if not anchor:
        return problem
    slopes = slopes_of(model, problem, anchor)

    def under(spread: float, of_slopes: float) -> Problem:
        spreads = {name + SPREAD: of_slopes * factors for name, factors in slopes.items()}
        spreads[SPREAD] = problem.rows.new_tensor(spread)
        return _around(anchor, model, problem, bind, spreads)

    anchored = under(_SPREAD, _SPREAD)
    if not method.samples:
        return anchored
    objective, training = Objective.mode(anchored.density), Training(method.name)
    widening = math.sqrt(Tuning.of(replace(anchored, settled={}), objective, training).weight)
    # Wide slopes in every direction would blur a clear boundary, so later layers steepen it.
    later = sum(value.ndim > 1 for value in anchor.values()) - len(slopes)
    passed_on = max(widening, 1) if later else 1
    problem.settled["prior_spread"] = spread = _SPREAD * widening * passed_on ** (1 / max(later, 1))
    return replace(under(spread, _SPREAD * widening / passed_on), may_tune=False)
