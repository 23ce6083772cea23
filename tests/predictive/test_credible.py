"""Intervals for the mean hold a truth that is like the draws, however few those are."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

from bayesnets import Predictive
from bayesnets.model.mixtures import GammaMixture
from tests.predictive.simulated import normal, predictive_of


def coverage(pred, truth, level):
    lower, upper = pred.mean_interval(level)
    return np.mean((lower <= truth) & (truth <= upper))


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("draws", [2, 3, 5, 10, 30, 100])
def test_normal_draws_of_any_number_cover_at_the_level(draws, level):
    truth, *means = 3 + normal(draws + 1, 20_000)
    missed = 1 - coverage(Predictive.from_gaussian(means, 1.0), truth, level)
    assert missed == pytest.approx(1 - level, rel=0.25)


def test_five_draws_give_students_prediction_interval():
    means = np.array([1.0, 2.0, 4.0, 5.0, 8.0])
    expected = stats.t.interval(0.9, 4, means.mean(), means.std(ddof=1) * np.sqrt(1.2))
    found = Predictive.from_gaussian(means[:, None], 1.0).mean_interval(0.9)
    np.testing.assert_allclose(np.ravel(found), expected)


@pytest.mark.parametrize(("draws", "level"), [(19, 0.9), (60, 0.9), (800, 0.99)])
def test_a_skewed_posterior_misses_as_often_on_each_side(draws, level):
    truth, *rates = np.random.default_rng(0).beta(4, 200, (draws + 1, 10_000))
    lower, upper = Predictive.from_logits(special.logit(rates)[..., None]).mean_interval(level)
    for is_missed in (truth < lower, upper < truth):
        assert is_missed.mean() == pytest.approx((1 - level) / 2, rel=0.3)


def test_many_draws_give_their_own_quantiles():
    means = np.exp(normal(100, 7))
    found = Predictive.from_gaussian(means, 1.0).mean_interval(0.9)
    np.testing.assert_allclose(found, np.quantile(means, [0.05, 0.95], axis=0))


@pytest.mark.parametrize("centre", [-6.0, 0.0, 4.0])
def test_probabilities_stay_between_zero_and_one(centre):
    truth, *logits = centre + normal(6, 20_000)
    pred = Predictive.from_logits(np.array(logits)[..., None])
    assert np.min(pred.mean_interval()) >= 0
    assert np.max(pred.mean_interval()) <= 1
    assert coverage(pred, special.expit(truth), 0.9) == pytest.approx(0.9, abs=0.03)


def gamma_mixture(z):
    scale = torch.stack([z, z + 1], -1).exp()
    return GammaMixture(logits=0 * scale, loc=0 * scale, scale=scale, concentration=1 + 0 * scale)


@pytest.mark.parametrize(
    ("make", "least", "most"),
    [
        (lambda z: dist.Poisson(z.exp()), 0, np.inf),
        (lambda z: dist.LogNormal(z, 0.5), 0, np.inf),
        (lambda z: dist.Beta(z.exp(), (-z).exp()), 0, 1),
        (lambda z: dist.Binomial(torch.tensor([3.0, 20.0]), logits=z), 0, [3, 20]),
        (lambda z: dist.Dirichlet(torch.stack([z, -z], -1).exp()), 0, 1),
        (lambda z: dist.Multinomial(5, logits=torch.stack([z, -z], -1)), 0, 5),
        (gamma_mixture, 0, np.inf),
    ],
)
def test_the_interval_stops_where_the_support_does(make, least, most):
    pred = predictive_of(make, torch.tensor([[-3.0, -2.0], [3.0, 2.0]]))
    lower, upper = pred.mean_interval(0.9)
    assert (lower == least).all()
    assert (upper > pred.draw_means.max(0)).all()
    assert np.isinf(most).all() or (upper == most).all()
