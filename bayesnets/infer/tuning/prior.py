"""Give a network on a small table the prior that suits it, before its method runs."""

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
    has_correlated_targets,
    has_counts,
    is_regression,
    is_tunable,
    is_tunable_classifier,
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
    has_classes = is_tunable_classifier(model, problem.density, problem.data, problem.start)
    if has_classes and len(problem.data) >= _FEWEST_ROWS:
        return _anchored(model, problem, method, bind)
    return problem


def _held(bind: Bind, statistics: dict[str, Tensor], function: Callable) -> BoundModel:
    return bind(function).holding(statistics)


def _reshaped(model: BNN, problem: Problem, method: Method, bind: Bind) -> Problem:
    factor, previous = is_regression(model) and _FLATTENED.get(method.name), problem.start.previous
    is_fine_tuned = any(centre.any() and centre.ndim > 1 for centre in centres_of(model).values())
    spreads: dict[str, Tensor] = {}
    if factor and not is_fine_tuned and (flat := flattening_spreads(problem)):
        problem.settled[INPUT_SPREAD] = factor * min(flat.values())
        spreads = {name: problem.rows.new_tensor(factor * each) for name, each in flat.items()}
    elif previous and INPUT_SPREAD in previous.info:  # it would miss what the folds find
        problem = replace(problem, start=Start())
    if not (is_fine_tuned or spreads) and (spreads := column_spreads(problem)):
        problem.settled[PRIOR_SCALES] = {name: each.tolist() for name, each in spreads.items()}
        stretch = {name: _STRETCH * each for name, each in spreads.items()}
        problem = replace(problem, start=replace(problem.start, stretch=stretch))
    offsets = {} if is_fine_tuned else offsets_of(model, problem)
    if INPUT_SPREAD in problem.settled:  # which flattens the function already
        offsets = {name: offset / 2 for name, offset in offsets.items()}
    if problem.start.is_warm and not is_fine_tuned:
        offsets = {name: kept for name, kept in centres_of(model).items() if kept.ndim == 1}
    if not (spreads or offsets):
        return problem
    centres = {name: torch.zeros_like(problem.density.sites[name].start) for name in spreads}
    centres |= offsets | {name + SPREAD: each for name, each in spreads.items()}
    function, start = centred(model, centres), replace(problem.start, anchor=offsets)
    return replace(problem, function=function, model=bind(function), start=start)


def _levelled(model: BNN, problem: Problem, bind: Bind) -> Problem:
    level = centres_of(model) or level_of(model, problem)  # a warm start keeps its centres
    if any(centre.ndim > 1 for centre in level.values()):  # those are trained weights
        return problem
    function, start = centred(model, level), replace(problem.start, anchor=level)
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
        function, start = centred(model, anchor | spreads), replace(problem.start, anchor=anchor)
        return replace(problem, function=function, model=bind(function), start=start)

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
