"""Optimisers, loaders and large tables in raw units, against Fisher scoring."""

from functools import partial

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
from bayesnets.infer.whitening import many_rows, scope
from tests.problems import seeded

pytestmark = pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
fit = partial(bn.fit, seed=0, progress=False)
LAWS = {
    "poisson": lambda eta: dist.Poisson(eta.exp()),
    "sigmoid": lambda eta: dist.Bernoulli(eta.sigmoid()),
    "gamma": lambda eta: dist.Gamma(3.0, 3 / eta.exp()),
}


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


@pytest.mark.parametrize("method", ["map", "laplace"])
def test_a_checkpoint_of_a_whitened_optimiser_gives_the_same_draws(method, tmp_path):
    model, x, y, *exact = regression("poisson")
    first, again = (fit(model, x, y, method=method, checkpoint=tmp_path / "fit.nc") for _ in "12")
    check(again, *exact)
    np.testing.assert_array_equal(again.draws["beta"], first.draws["beta"])


def test_a_wide_layer_on_raw_columns_predicts_as_its_closed_form_does():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(1200, 320))
    x, y = z * 10 ** rng.uniform(0, 3, 320), z.sum(1) / 18 + 0.5 * rng.normal(size=1200)
    design = np.c_[x, np.ones(1200)]
    covariance = np.linalg.inv(design.T @ design / 0.25 + 100 * np.eye(321))
    sds = np.sqrt((design @ covariance * design).sum(1))
    model = bn.BNN(torch.nn.Linear(320, 1), bn.nn.Gaussian(0.5), bn.nn.NormalPrior(0.1))
    means = fit(model, x, y, method="svi").predict(x).draw_means.reshape(-1, 1200)
    assert np.std((means.mean(0) - design @ covariance @ design.T @ y / 0.25) / sds) < 0.3
    assert np.median(means.std(0) / sds) == pytest.approx(1, abs=0.15)


def test_a_linear_layer_finds_prices_by_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal([2000, 80], [10, 30], (100, 2))
    y = x @ [3e3, 2e3] - 5.9e6 + 2e4 * rng.normal(size=100)
    model = bn.BNN(torch.nn.Linear(2, 1), bn.nn.Gaussian(2e4), bn.nn.NormalPrior(1e9))
    design = np.c_[x, np.ones(100)]
    exact = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    found = fit(model, x, y, method="map").predict(x).mean
    np.testing.assert_allclose(found.ravel(), exact, atol=300)


def test_a_head_for_the_noise_is_fitted_though_its_initial_weights_saturate_it():
    rng = np.random.default_rng(0)
    x = rng.normal([5000, 50], [1000, 20], (400, 2))
    y = x @ [1e-3, -0.05] + 0.3 * rng.normal(size=400)
    model = bn.BNN(seeded(torch.nn.Linear, 2, 2), bn.nn.HeteroscedasticGaussian())
    prediction = fit(model, x, y, method="map").predict(x)
    assert np.square(prediction.mean.ravel() - x @ [1e-3, -0.05]).mean() < 0.08**2
    assert prediction.std.mean() == pytest.approx(0.3, rel=0.1)


def test_a_tuned_ivon_does_not_begin_at_the_untuned_mode(monkeypatch):
    rng = np.random.default_rng(0)
    x = 4 * rng.normal(size=(18, 1))
    y = 3 * np.tanh(x[:, 0] / 3) + 0.2 * rng.normal(size=18)
    model = bn.BNN(seeded(bn.nn.MLP, 1, (2,), 1), bn.nn.Gaussian())
    with pytest.warns(ConvergenceWarning, match="misstate"):
        found = fit(model, x, y, method="ivon")
    monkeypatch.setattr(scope, "is_deep", lambda model: True)
    with pytest.warns(ConvergenceWarning, match="misstate"):
        unwhitened = fit(model, x, y, method="ivon")
    assert "data_weight" in found.info
    np.testing.assert_array_equal(found.predict(x).mean, unwhitened.predict(x).mean)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    noise = pyro.sample("noise", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def loader_of(x, y):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=250)


@pytest.mark.parametrize("source", ["table", "loader"])
def test_many_rows_are_whitened_from_a_sample_though_they_are_sorted(source, monkeypatch):
    monkeypatch.setattr(problem, "_MOST_AT_ONCE", 4000)
    monkeypatch.setattr(many_rows, "_NUMBERS", 2000)
    model, x, y, *exact = regression("poisson", rows=4000)
    x, y = x[y.argsort()], np.sort(y)
    data = (x, y) if source == "table" else (loader_of(x, y),)
    check(fit(model, *data, method=bn.infer.Laplace(steps=200)), *exact)


def test_wild_rows_that_a_sample_leaves_out_still_count(monkeypatch):
    monkeypatch.setattr(problem, "_MOST_AT_ONCE", 4000)
    monkeypatch.setattr(many_rows, "_NUMBERS", 1000)
    y = np.r_[300.0, np.random.default_rng(0).normal(0, 0.1, 20_000)]
    posterior = fit(line, np.ones_like(y), y, method="map")
    assert posterior.draws["noise"][0] == pytest.approx(y.std(), rel=0.01)


def test_a_category_that_the_sample_misses_gets_its_own_width(monkeypatch):
    monkeypatch.setattr(problem, "_MOST_AT_ONCE", 4000)
    monkeypatch.setattr(many_rows, "_NUMBERS", 400)
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(4000), np.arange(4000) < 4]
    y = x @ [1.0, 2.0] + rng.normal(size=4000)

    def model(x, y=None):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1e3).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)

    covariance = np.linalg.inv(x.T @ x)
    check(fit(model, x, y, method="svi"), covariance @ x.T @ y, np.sqrt(np.diag(covariance)))


def test_an_adversarial_ensemble_is_not_held_near_the_plain_mode():
    x = np.random.default_rng(0).uniform(-5, 5, 5000)
    y = x + np.random.default_rng(1).normal(0, 0.001, 5000)
    with pytest.warns(ConvergenceWarning):
        posterior = fit(line, x, y, method=bn.infer.Ensemble(members=2, adversarial=0.01))
    # Half of the rows are moved by a hundredth of their range.
    np.testing.assert_allclose(posterior.draws["noise"], 0.1 / 2**0.5, rtol=0.1)


def test_a_loaders_fit_is_whitened_and_checked_as_a_tables_is():
    model, x, y, *exact = regression("poisson", rows=250)
    check(fit(model, loader_of(x, y), method=bn.infer.SVI(steps=500)), *exact)
    with pytest.warns(ConvergenceWarning, match="correlations"):
        fit(model, loader_of(x, y), method=bn.infer.SVI(guide="mean-field", steps=500))
