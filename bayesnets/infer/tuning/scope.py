"""Which fits are tuned: those of a fresh or warm network, with the default prior.

On a small table they always are, and on a larger one if a trial overfits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from bayesnets.infer.optimiser import LONG_RUN
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.tallies import Reading, reading_of_rows, spelled_out
from bayesnets.infer.tuning.balance import balanced
from bayesnets.infer.tuning.counts import MeanAndDispersion, Rates
from bayesnets.infer.tuning.head import Restraint
from bayesnets.infer.tuning.sample import all_targets, rows_at_once
from bayesnets.infer.tuning.scores import (
    Anchored,
    MeanAndNoise,
    Score,
    StatedNoise,
    TemperedDiscrete,
    scarcity,
)
from bayesnets.infer.tuning.shaped import AddedNoise, RelativeNoise
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, row_size
from bayesnets.nn import likelihoods
from bayesnets.nn.bnn import BNN
from bayesnets.nn.mixtures import GammaMixture, GaussianMixture
from bayesnets.nn.multivariate import MultivariateGaussian
from bayesnets.nn.units import InUnits
from bayesnets.runtime.data import Data, Table

_FEWEST_ROWS, _MOST_WEIGHTS = 12, 10_000_000
_MOST_TARGETS = 2**18  # tuning keeps sums for each
_FEWEST_EPOCHS = 15  # with fewer, the folds' first look would come before they saw every row
# With more rows than the first, a network seldom overfits, and past the second it cannot.
_SMALL_ROWS_PER_WEIGHT, _MOST_ROWS_PER_WEIGHT = 3, 20
_SPARE_ROWS_PER_WEIGHT = 2  # with fewer, a fit depends much on where it began
_FEWEST_FOR_A_TRIAL = 500  # rows, and weights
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
    situation = problem.function, problem.density, problem.data, problem.start
    return _has_time(problem, steps, batch_size) and (problem.overfits or is_open(*situation))


def needs_a_trial(problem: Problem, steps: int | None, batch_size: int | None) -> bool:
    """Tell whether such a run would be tuned only if it overfits."""
    if problem.validation or not isinstance(problem.data, Table):
        return False
    if not (_has_time(problem, steps, batch_size) and may_be_tuned(problem)):
        return False
    is_a_sample = reading_of_rows(problem.data.rows) is not Reading.TALLIES
    return is_a_sample and not is_tunable(problem, steps, batch_size)


def is_settled_by_its_rows(problem: Problem, steps: int | None, batch_size: int | None) -> bool:
    """Tell whether such a run is ours to shape, on a table with rows to spare for each weight."""
    density, data = problem.density, problem.data
    if not (isinstance(data, Table) and _has_time(problem, steps, batch_size)):
        return False
    is_long = len(data) >= _SPARE_ROWS_PER_WEIGHT * _weights(density)
    is_ours = _is_ours(problem.function, density, problem.start)
    return is_long and is_ours and not problem.model.structure.convolves


def _has_time(problem: Problem, steps: int | None, batch_size: int | None) -> bool:
    is_long = steps is None or steps >= LONG_RUN  # or there is no time to follow a path
    if steps and (rows := problem.batch_size(batch_size)):
        is_long = is_long and steps * rows >= _FEWEST_EPOCHS * len(problem.data)
    is_stopped_early = steps is not None and problem.validation  # as the user laid it out
    return is_long and problem.may_tune and not is_stopped_early


def first_score(problem: Problem) -> Score:
    """Return the score to rehearse with."""
    likelihood, (observation, counts) = _likelihood(problem.function), all_targets(problem)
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
    least = scarcity(len(counts)) if score.is_normal else 0  # few rows' residuals are pooled
    score = replace(score, restraint=Restraint.of(problem, least))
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
    """Tell whether a method left at its defaults would tune the model, with no trial."""
    if not (isinstance(data, Table) and _is_ours(function, density, start)):
        return False
    sizes = len(data), len(spelled_out(data.rows).y)
    return all(_is_small(density, data.rows, rows) for rows in sizes)


def may_be_tuned(problem: Problem) -> bool:
    """Tell whether it might, with or without one, if the rows were in a table."""
    size = problem.density, problem.some_rows, len(problem.data)
    is_ours = _is_ours(problem.function, problem.density, problem.start)
    return is_ours and (_is_small(*size) or _may_overfit(*size))


def _is_ours(function: Callable, density: Density, start: Start) -> bool:
    if type(likelihood := _likelihood(function)) not in (*_CONTINUOUS, *_DISCRETE, *_SHAPED):
        return False
    if getattr(likelihood, "zeros", False):  # labels and amounts would each want their own weight
        return False
    if not isinstance(function, BNN) or start.is_trained or start.resumes_0_1:
        return False
    model = density.model
    is_unstated = {name in function.unstated for name, prior in function.priors.items() if prior}
    matrices = density.names(lambda site: site.is_weight and len(site.shape) > 1)
    fixed = *density.held.values(), *model.constants.values()
    is_affordable = density.size + sum(tensor.numel() for tensor in fixed) <= _MOST_WEIGHTS
    is_network = len(matrices) > 1 and model.shortcuts.minibatches
    return is_unstated == {True} and is_network and is_affordable


def _is_small(density: Density, some: Batch, rows: int) -> bool:
    most = min(rows_at_once(density, some), _SMALL_ROWS_PER_WEIGHT * _weights(density))
    return _FEWEST_ROWS <= rows <= most and rows * row_size(some.y) <= _MOST_TARGETS


def _may_overfit(density: Density, some: Batch, rows: int) -> bool:
    return (
        min(rows, _weights(density), rows_at_once(density, some)) >= _FEWEST_FOR_A_TRIAL
        and rows <= _MOST_ROWS_PER_WEIGHT * _weights(density)
        and rows * row_size(some.y) <= _MOST_TARGETS
    )


def _weights(density: Density) -> int:
    return sum(site.start.numel() for site in density.sites.values() if site.is_weight)
