"""Which fits are tuned: those of a fresh or warm network, with the default prior, on few rows."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from bayesnets.infer.optimiser import LONG_RUN
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.tallies import spelled_out
from bayesnets.infer.tuning.balance import balanced
from bayesnets.infer.tuning.counts import MeanAndDispersion, Rates
from bayesnets.infer.tuning.scores import (
    Anchored,
    MeanAndNoise,
    Score,
    StatedNoise,
    TemperedDiscrete,
)
from bayesnets.infer.tuning.shaped import AddedNoise, RelativeNoise
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, row_size
from bayesnets.nn import likelihoods
from bayesnets.nn.bnn import BNN
from bayesnets.nn.mixtures import GammaMixture, GaussianMixture
from bayesnets.nn.multivariate import MultivariateGaussian
from bayesnets.nn.units import InUnits
from bayesnets.posterior.checks.training_rows import MOST_MEMORISED
from bayesnets.runtime.data import Data, Table

_FEWEST_ROWS, _MOST_WEIGHTS = 12, 10_000_000
# Tuning runs all the rows at once, and keeps sums for every target.
_MOST_ACTIVATIONS, _MOST_TARGETS = 2**25, 2**18
_FEWEST_EPOCHS = 15  # with fewer, the folds' first look would come before they saw every row
_ROWS_PER_WEIGHT = 3  # with more, a network cannot overfit, and the default prior hardly matters
_CONTINUOUS: set[type] = {
    likelihoods.Gaussian,
    likelihoods.HeteroscedasticGaussian,
    likelihoods.StudentT,
}
_CLASSES = likelihoods.Bernoulli, likelihoods.Categorical
_COUNTS = likelihoods.Poisson, likelihoods.NegativeBinomial
_DISCRETE = *_CLASSES, *_COUNTS
_SHAPED: dict[type, type[MeanAndNoise]] = {
    MultivariateGaussian: AddedNoise,
    GaussianMixture: AddedNoise,
    GammaMixture: RelativeNoise,
}

Kind = TypeVar("Kind", bound=likelihoods.Likelihood)


def is_tunable(problem: Problem, steps: int | None, batch_size: int | None) -> bool:
    """Tell whether a run with these options is tuned, if its method allows."""
    is_long = steps is None or steps >= LONG_RUN  # or there is no time to follow a path
    if steps and (rows := problem.batch_size(batch_size)):
        is_long = is_long and steps * rows >= _FEWEST_EPOCHS * len(problem.data)
    is_stopped_early = steps is not None and problem.validation  # as the user laid it out
    if is_stopped_early or not (is_long and problem.may_tune):
        return False
    return is_open(problem.function, problem.density, problem.data, problem.start)


@torch.no_grad()
def first_score(problem: Problem) -> Score:
    """Return the score to rehearse with."""
    likelihood, rows = _likelihood(problem.function), problem.data.everything()
    observation = problem.density.replay(problem.starts(1)[0], rows).observation
    counts = observation.weighted(rows.weight.new_ones(observation.distribution.batch_shape))
    counts = counts * rows.weight.view(-1, *[1] * (counts.ndim - 1))
    if problem.start.anchor and type(likelihood) in _CLASSES:
        return Anchored(counts)
    if isinstance(likelihood, likelihoods.NegativeBinomial) and not likelihood.concentration:
        return MeanAndDispersion.of(observation, counts)
    if isinstance(likelihood, likelihoods.Poisson):
        return Rates(counts, observation.value)
    if type(likelihood) in _DISCRETE:
        return TemperedDiscrete(counts)
    if getattr(likelihood, "scale", None):
        return StatedNoise(counts, observation.distribution.scale[0])
    is_raw = likelihood is getattr(problem.function, "likelihood", None)
    score = _SHAPED.get(type(likelihood), MeanAndNoise).of(observation, counts, is_raw)
    return score if isinstance(score, RelativeNoise) else balanced(score, problem)


def adds_noise(likelihood: type[Kind]) -> type[Kind]:
    """Register a likelihood that gives a Normal or a Student's t, and so may be tuned as theirs."""
    _CONTINUOUS.add(likelihood)
    return likelihood


def is_regression(function: Callable) -> bool:
    """Tell whether the network predicts the location of a noise."""
    return type(_likelihood(function)) in _CONTINUOUS


def has_correlated_targets(function: Callable) -> bool:
    """Tell whether the network predicts the location of a joint Normal noise."""
    return type(_likelihood(function)) is MultivariateGaussian


def has_counts(function: Callable) -> bool:
    """Tell whether the network predicts the logarithm of a count's mean."""
    return type(_likelihood(function)) in _COUNTS


def has_classes(function: Callable) -> bool:
    """Tell whether the network predicts the log-odds of classes."""
    return type(_likelihood(function)) in _CLASSES


def stated_noise(function: Callable) -> float | None:
    """Return the likelihood's scale in the targets' units, unless it is learned."""
    return getattr(_likelihood(function), "scale", None)


def is_tunable_classifier(function: Callable, density: Density, data: Data, start: Start) -> bool:
    """Tell whether the model predicts classes, and a method left at its defaults would tune it."""
    return has_classes(function) and is_open(function, density, data, start)


def _likelihood(function: Callable) -> object:
    likelihood = getattr(function, "likelihood", None)
    return likelihood.likelihood if isinstance(likelihood, InUnits) else likelihood


def is_open(function: Callable, density: Density, data: Data, start: Start) -> bool:
    """Tell whether a method left at its defaults would tune the model."""
    if not isinstance(data, Table):
        return False
    allows = partial(may_be_tuned, function, density, data.rows, start=start)
    return allows(len(data)) and allows(len(spelled_out(data.rows).y))


def may_be_tuned(
    function: Callable, density: Density, some: Batch, rows: int, start: Start
) -> bool:
    """Tell that for a table of so many rows, given ``some`` of them."""
    if type(likelihood := _likelihood(function)) not in (*_CONTINUOUS, *_DISCRETE, *_SHAPED):
        return False
    if getattr(likelihood, "zeros", False):  # labels and amounts would each want their own weight
        return False
    if not isinstance(function, BNN) or start.is_trained or start.resumes_0_1:
        return False
    model = density.model
    is_unstated = {name in function.unstated for name, prior in function.priors.items() if prior}
    matrices = density.names(lambda site: site.is_weight and len(site.shape) > 1)
    is_network = len(matrices) > 1 and model.shortcuts.minibatches
    return is_unstated == {True} and is_network and _is_small(density, some, rows)


def _is_small(density: Density, some: Batch, rows: int) -> bool:
    fixed = *density.held.values(), *density.model.constants.values()
    trained = sum(site.start.numel() for site in density.sites.values() if site.is_weight)
    return (
        _FEWEST_ROWS <= rows <= min(MOST_MEMORISED, _ROWS_PER_WEIGHT * trained)
        and density.size + sum(tensor.numel() for tensor in fixed) <= _MOST_WEIGHTS
        and density.model.activations(rows) <= _MOST_ACTIVATIONS
        and rows * row_size(some.y) <= _MOST_TARGETS
    )
