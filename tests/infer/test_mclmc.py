import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning
from bayesnets.infer import MCLMC
from tests.problems import Groups, fit, seeded


def test_the_default_tuning_recovers_a_conjugate_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    x[:, 1] = 0.7 * x[:, 0] + 0.5 * x[:, 1]
    y = x @ [1, -2, 0.5] + 0.3 + 0.5 * rng.normal(size=100)
    design = np.c_[x, np.ones(100)]
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(4))
    mean = covariance @ design.T @ y / 0.25

    model = bn.BNN(torch.nn.Linear(3, 1), bn.nn.Gaussian(0.5), bn.nn.NormalPrior(1.0))
    method = MCLMC(chains=4, draws=1500, thin=10)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        draws = bn.fit(model, x, y, method=method, seed=0, progress=False).draws
    found = np.c_[draws["weight"][:, 0], draws["bias"]]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (found - mean).T)
    np.testing.assert_allclose(whitened.mean(1), 0, atol=0.08)
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(whitened)), 1, atol=0.12)


def test_a_scale_that_many_latents_share_is_not_biased_unless_a_loose_target_is_stated():
    problem = Groups.of(1000)
    mean, sd = problem.moments()["between"]
    usual, loose = (
        fit(problem.model, args=(), method=method).draws["between"]
        for method in (MCLMC(chains=4), MCLMC(chains=4, energy_variance=1e-3))
    )
    assert abs(usual.mean() - mean) < 0.3 * sd
    assert usual.std() == pytest.approx(sd, rel=0.2)
    assert loose.mean() < mean - 0.7 * sd


def test_a_chain_that_keeps_diverging_warns():
    def cliffs(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("wall", -1e3 * (w.abs() > 0.5).sum() + 0 * w.sum())  # no gradient tells of it
        with pyro.plate("obs", len(x)):
            return pyro.sample("y", dist.Normal(x @ w, 0.3), obs=y)

    method = MCLMC(steps=50, chains=1, warmup=5, draws=20, thin=5)
    with pytest.warns(ConvergenceWarning, match="undone"):
        posterior = bn.fit(cliffs, np.eye(2), np.zeros(2), method=method, seed=0, engine="eager")
    assert posterior.stats["undone"].mean() > 0.01


@pytest.mark.parametrize(("method", "outputs"), [("auto", 1), ("auto", 2), ("mclmc", 1)])
def test_chains_are_not_caught_at_a_mode_that_has_no_noise(method, outputs):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(1600, 30))
    y = 0.8 * np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] + 0.6 * rng.normal(size=len(x))
    likelihood = bn.nn.Gaussian() if outputs == 1 else bn.nn.HeteroscedasticGaussian()
    model = bn.BNN(seeded(bn.nn.MLP, 30, (64, 64), outputs), likelihood)
    pred = fit(model, x[:600], y[:600], method=method).predict(x[600:])
    noise = np.sqrt(bn.analysis.decompose(pred).aleatoric.values.mean())
    assert noise == pytest.approx(0.6, rel=0.25)
    lower, upper = pred.interval(0.9)
    assert np.mean((lower < y[600:]) & (y[600:] < upper)) == pytest.approx(0.9, abs=0.04)


def test_chains_that_are_told_to_begin_at_one_say_so():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(600, 12))
    y = 0.8 * np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] + 0.6 * rng.normal(size=len(x))
    model = bn.BNN(seeded(bn.nn.MLP, 12, (64, 64), 1, activation="relu"), bn.nn.Gaussian())
    method = MCLMC(steps=1000, chains=4, warmup=500, thin=10)
    with pytest.warns(ConvergenceWarning, match="noise is still rising"):
        posterior = bn.fit(model, x, y, method=method, seed=0, progress=False)
    assert posterior.draws["noise_scale"].mean() < 0.75 * 0.6
