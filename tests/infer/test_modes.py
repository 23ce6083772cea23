"""Optimisers on raw units against Fisher scoring, and posteriors that have several modes."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning
from bayesnets.infer import problem
from bayesnets.infer.whitening import scope

pytestmark = pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
LAWS = {
    "poisson": lambda eta: dist.Poisson(eta.exp()),
    "sigmoid": lambda eta: dist.Bernoulli(eta.sigmoid()),
    "gamma": lambda eta: dist.Gamma(3.0, 3 / eta.exp()),
}


def fit(model, *data, method, **options):
    return bn.fit(model, *data, method=method, seed=0, progress=False, **options)


def regression(family, rows=400):
    """A model on years and incomes, its rows, and its coefficients' estimates and their sds."""
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.integers(1990, 2020, rows), rng.lognormal(10.5, 0.5, rows)]
    best = np.array([-60.5, 0.03, 1e-5])
    rate = np.exp(x @ best)
    y = {"poisson": rng.poisson(rate), "gamma": rng.gamma(3, rate / 3)}.get(family)
    y = rng.binomial(1, expit(x @ best)) if y is None else y
    for _ in range(30):
        mean = (expit if family == "sigmoid" else np.exp)(x @ best)
        weight = {"poisson": mean, "sigmoid": mean * (1 - mean), "gamma": 3}[family]
        covariance = np.linalg.inv(x.T * weight @ x)
        best += covariance @ x.T @ ((y - mean) * (3 / mean if family == "gamma" else 1))

    def model(x, y=None):
        eta = x @ pyro.sample("beta", dist.Normal(torch.zeros(3), 1e3).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", LAWS[family](eta), obs=y)

    return model, x.astype("f"), y.astype("f"), best, np.sqrt(np.diag(covariance))


def check(posterior, best, sds):
    draws = posterior.draws["beta"].numpy()
    np.testing.assert_allclose((draws.mean(0) - best) / sds, 0, atol=0.3)
    if posterior.method not in ("map", "ivon", "ensemble"):
        np.testing.assert_allclose(draws.std(0), sds, rtol=0.15)


@pytest.mark.parametrize("method", ["map", "laplace"])
@pytest.mark.parametrize("family", LAWS)
def test_an_optimiser_finds_the_mode_in_raw_units(family, method):
    model, x, y, *exact = regression(family)
    check(fit(model, x, y, method=method), *exact)


@pytest.mark.parametrize("method", ["ivon", "ensemble"])
def test_a_method_that_lacks_correlations_finds_the_mean_and_warns(method):
    model, x, y, *exact = regression("poisson")
    with pytest.warns(ConvergenceWarning, match="misstate"):
        check(fit(model, x, y, method=method), *exact)


def test_a_link_that_overflows_at_a_random_start_still_has_rows():
    model, x, y, *exact = regression("gamma")
    check(fit(model, x, y, method=bn.infer.Laplace(batch_size=50)), *exact)


def test_a_linear_layer_finds_prices_by_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal([2000, 80], [10, 30], (100, 2))
    y = x @ [3e3, 2e3] - 5.9e6 + 2e4 * rng.normal(size=100)
    model = bn.BNN(torch.nn.Linear(2, 1), bn.nn.Gaussian(2e4), bn.nn.NormalPrior(1e9))
    design = np.c_[x, np.ones(100)]
    exact = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    found = fit(model, x, y, method="map").predict(x).mean
    np.testing.assert_allclose(found.ravel(), exact, atol=300)


def loader_of(x, y):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=250)


@pytest.mark.parametrize("source", ["table", "loader"])
def test_many_rows_are_whitened_from_a_sample_though_they_are_sorted(source, monkeypatch):
    monkeypatch.setattr(problem, "_MOST_AT_ONCE", 4000)
    monkeypatch.setattr(scope, "_SAMPLE_WORK", 2000)
    model, x, y, *exact = regression("poisson", rows=4000)
    x, y = x[y.argsort()], np.sort(y)
    data = (x, y) if source == "table" else (loader_of(x, y),)
    check(fit(model, *data, method=bn.infer.Laplace(steps=200)), *exact)


def test_compiling_is_not_refused_where_large_gradients_cancel():
    model, x, y, *exact = regression("poisson", rows=400_000)
    method = bn.infer.SVI(steps=300, batch_size=4096)
    draws = fit(model, x, y, method=method, engine="compiled").draws["beta"].numpy()
    np.testing.assert_allclose((draws.mean(0) - exact[0]) / exact[1], 0, atol=2)


def test_a_loaders_fit_is_whitened_and_checked_as_a_tables_is():
    model, x, y, *exact = regression("poisson", rows=250)
    check(fit(model, loader_of(x, y), method=bn.infer.SVI(steps=500)), *exact)
    with pytest.warns(ConvergenceWarning, match="correlations"):
        fit(model, loader_of(x, y), method=bn.infer.SVI(guide="mean-field", steps=500))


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


WAVE = curve(dist.LogNormal(0.0, 1.0), lambda a, x: torch.sin(a * x))


@pytest.mark.parametrize("method", ["svi", "laplace"])
def test_a_frequency_is_found_among_many_modes(method):
    posterior = fit(WAVE, 6 * TIMES, torch.sin(3 * 6 * TIMES) + NOISE, method=method)
    assert posterior.draws["a"].mean() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("method", ["auto", "svi"])
def test_more_modes_than_scouts_can_visit_are_reported(method):
    with pytest.warns(ConvergenceWarning, match="so many modes"):
        fit(WAVE, 200 * TIMES, torch.sin(3 * 200 * TIMES) + NOISE, method=method)


def test_predictions_that_underflow_are_not_taken_for_chains_that_disagree():
    model = curve(dist.Normal(0.5, 0.05), lambda a, x: 2 * torch.exp(-(((x - a) / 0.03) ** 2)))
    y = 2 * torch.exp(-(((TIMES - 0.5) / 0.03) ** 2)) + NOISE
    report = fit(model, TIMES, y, method="nuts").check()
    assert report.table.loc["R-hat of predictions", "value"] < 1.05
