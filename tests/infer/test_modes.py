"""Posteriors that have several modes, and some that only seem to."""

import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning
from bayesnets.infer.whitening import scope

pytestmark = pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
fit = partial(bn.fit, seed=0, progress=False)
TIMES = torch.tensor(np.random.default_rng(0).uniform(0, 1, 100), dtype=torch.float32)
NOISE = 0.3 * torch.tensor(np.random.default_rng(1).normal(size=100), dtype=torch.float32)


def curve(prior, mean):
    def model(x, y=None):
        a = pyro.sample("a", prior)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean(a, x), 0.3), obs=y)

    return model


@pytest.mark.parametrize("method", ["svi", "laplace", "ivon", bn.infer.NUTS(chains=1)])
def test_a_fit_that_keeps_to_one_of_two_modes_says_how_much_it_leaves_out(method):
    model = curve(dist.Normal(0.2, 1.0), lambda a, x: a**2 * x)
    with pytest.warns(ConvergenceWarning, match="several modes"):
        posterior = fit(model, TIMES, 4 * TIMES + NOISE, method=method)
    missed = posterior.check().table.loc[scope.OTHER_MODES, "value"]
    # The likelihood is the same at both, so their odds are the prior's.
    assert missed == pytest.approx(expit(-0.4 * float(posterior.draws["a"].mean())), abs=0.02)


def test_a_mode_of_no_mass_and_a_point_estimate_raise_no_alarm():
    y = 4 * TIMES + NOISE
    lopsided = fit(curve(dist.Normal(2.0, 1.0), lambda a, x: a**2 * x), TIMES, y, method="laplace")
    point = fit(curve(dist.Normal(0.0, 1.0), lambda a, x: a**2 * x), TIMES, y, method="map")
    assert lopsided.draws["a"].mean() == pytest.approx(2, abs=0.05)
    assert point.draws["a"].abs().mean() == pytest.approx(2, abs=0.05)


def test_the_kink_of_a_lasso_is_not_taken_for_several_modes():
    def lasso(x, y=None):
        beta = pyro.sample("beta", dist.Laplace(torch.zeros(20), 0.02).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ beta, 0.5), obs=y)

    generator = torch.Generator().manual_seed(1)
    x = torch.randn(100, 20, generator=generator)
    y = x[:, 0] + 0.5 * torch.randn(100, generator=generator)
    assert fit(lasso, x, y, method="nuts").check().ok


def test_an_angles_further_turns_are_not_taken_for_other_modes():
    angles = torch.tensor(np.random.default_rng(0).vonmises(1, 4, 50), dtype=torch.float32)

    def model():
        mean = pyro.sample("mean", dist.VonMises(0.0, 0.1))
        pyro.sample("y", dist.VonMises(mean, 4.0).expand([50]).to_event(1), obs=angles)

    found = fit(model, method="svi", args=()).draws["mean"].mean()
    assert torch.cos(found - torch.atan2(angles.sin().sum(), angles.cos().sum())) > 0.999


WAVE = curve(dist.LogNormal(0.0, 1.0), lambda a, x: torch.sin(a * x))


@pytest.mark.parametrize("method", ["svi", "laplace"])
def test_a_frequency_is_found_among_many_modes(method):
    posterior = fit(WAVE, 6 * TIMES, torch.sin(3 * 6 * TIMES) + NOISE, method=method)
    assert posterior.draws["a"].mean() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("seed", [11, 19, 20, 21, 23])  # whose scouts all end in other wells
def test_a_narrow_well_that_every_descent_leaps_over_is_found(seed):
    warnings.filterwarnings("ignore", "The posterior has so many modes")  # as indeed it has
    posterior = fit(WAVE, 6 * TIMES, torch.sin(3 * 6 * TIMES) + NOISE, method="svi", seed=seed)
    assert posterior.draws["a"].mean() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("method", ["auto", "svi"])
def test_more_modes_than_scouts_can_visit_are_reported(method):
    with pytest.warns(ConvergenceWarning, match="so many modes"):
        fit(WAVE, 200 * TIMES, torch.sin(3 * 200 * TIMES) + NOISE, method=method)


def one_cluster(add):
    """A model of one cluster on a background, whose start lies far from the larger of two."""
    rng = np.random.default_rng(0)
    y = torch.tensor(np.r_[rng.normal(0, 1, 60), rng.normal(-9, 1, 40)], dtype=torch.float32)

    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
        terms = dist.Normal(centre, 1.0).log_prob(y), dist.Normal(0.0, 3.0).log_prob(y)
        pyro.factor("rows", add(*terms).sum())

    return model


@pytest.mark.parametrize("method", ["auto", "laplace"])
def test_a_mode_beyond_the_scouts_reach_is_found_along_an_axis(method):
    model = one_cluster(lambda *terms: torch.stack(terms).logsumexp(0))
    assert fit(model, method=method, args=()).draws["centre"].mean() == pytest.approx(-9, abs=0.4)


def test_a_second_derivative_that_overflows_is_named():
    with pytest.raises(ValueError, match=r"use torch\.logsumexp"):
        fit(one_cluster(lambda a, b: torch.logaddexp(3 * a, b)), method="laplace", args=())


def test_predictions_that_underflow_are_not_taken_for_chains_that_disagree():
    model = curve(dist.LogNormal(-3.5, 0.3), lambda a, x: 2 * torch.exp(-(((x - 0.5) / a) ** 2)))
    y = 2 * torch.exp(-(((TIMES - 0.5) / 0.03) ** 2)) + NOISE
    report = fit(model, TIMES, y, method="nuts").check()
    assert report.table.loc["R-hat of predictions", "value"] < 1.05
