"""Tuning and checks, on inputs that are no single matrix and noises that are no single normal."""

import numpy as np
import pytest
from scipy import stats

import bayesnets as bn
from tests.problems import fit, seeded

ROWS = 200


def signal(x):
    return np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1]


def inputs(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(ROWS + 1000, 6)), rng


def held_out(outputs, likelihood, x, y, **options):
    model = bn.BNN(seeded(bn.nn.MLP, 6, (50,), outputs, activation="relu"), likelihood)
    return fit(model, x[:ROWS], y[:ROWS], **options).predict(x[ROWS:])


class Flattening(bn.nn.MLP):
    def forward(self, x):
        return super().forward((x["window"] if isinstance(x, dict) else x).flatten(1))


def test_windows_are_tuned_as_columns_are():
    x, rng = inputs()
    y, windows = signal(x) + 0.5 * rng.normal(size=len(x)), x.reshape(-1, 3, 2)
    model = bn.BNN(seeded(Flattening, 6, (32, 32), 1), bn.nn.Gaussian())
    pred = fit(model, windows[:ROWS], y[:ROWS], method="ensemble").predict(windows[ROWS:])
    assert pred.log_prob(y[ROWS:]).mean() > stats.norm.logpdf(y, signal(x), 0.5).mean() - 0.2


@pytest.mark.parametrize("is_named", [False, True])
def test_a_collapse_is_noticed_whatever_form_the_inputs_have(is_named):
    x, rng = inputs()
    y, windows = (signal(x) + 0.5 * rng.normal(size=len(x)))[:100], x[:100].reshape(-1, 3, 2)
    model = bn.BNN(seeded(Flattening, 6, (32, 32), 1), bn.nn.Gaussian(), bn.nn.NormalPrior())
    with pytest.warns(bn.errors.ConvergenceWarning, match="noise has collapsed"):
        bn.fit(model, {"window": windows} if is_named else windows, y, method="ensemble", seed=0)


@pytest.mark.parametrize("name", ["ensemble", "swag"])
def test_a_mixture_learns_a_skew_without_collapsing(name):
    x, rng = inputs()
    noise = stats.gamma(3, loc=-0.9, scale=0.3)
    y = signal(x) + noise.rvs(len(x), rng)
    pred = held_out(2, bn.nn.GaussianMixture(), x, y, method=name)
    assert pred.log_prob(y[ROWS:]).mean() > -noise.entropy() - 0.55  # the mean's error costs 0.3
    lower, upper = pred.interval(0.9)
    assert np.mean(upper - pred.mean) > 1.05 * np.mean(pred.mean - lower)
    assert 0.84 < np.mean((lower < y[ROWS:]) & (y[ROWS:] < upper)) < 0.96


@pytest.mark.parametrize("spread", [0.3, 1.2])
def test_amounts_are_predicted_about_as_well_as_by_the_truth(spread):
    x, rng = inputs()
    truth = stats.lognorm(spread, scale=100 * np.exp(0.7 * signal(x)))
    y = truth.rvs(random_state=rng)
    pred = held_out(2, bn.nn.GammaMixture(), x, y, method="ensemble", rescale=True)
    assert pred.log_prob(y[ROWS:]).mean() > truth.logpdf(y)[ROWS:].mean() - 0.35


@pytest.mark.parametrize("name", ["ensemble", "laplace"])
def test_a_correlation_is_learned_from_held_out_residuals(name):
    x, rng = inputs()
    noise = stats.multivariate_normal(cov=0.25 * np.array([[1, 0.8], [0.8, 1]]))
    y = np.column_stack([signal(x), x[:, 2]]) + noise.rvs(len(x), rng)
    joint, apart = (
        held_out(2, likelihood, x, y, method=name).log_prob(y[ROWS:]).mean()
        for likelihood in (bn.nn.MultivariateGaussian(), bn.nn.Gaussian())
    )
    assert joint > max(apart + 0.15, -noise.entropy() - 0.6)


def test_a_precise_target_is_not_held_back_by_a_noisy_one():
    x, rng = inputs()
    y = np.column_stack([signal(x), 0 * x[:, 0]]) + [0.05, 1] * rng.normal(size=(len(x), 2))
    errors = (held_out(2, bn.nn.Gaussian(), x, y, method="ensemble").mean - y[ROWS:]).std(0)
    assert errors[0] < 0.24  # 0.16 if it is fitted alone, and 0.28 under equal weights
    assert errors[1] < 1.03


def test_correlated_targets_may_have_gaps():
    x, rng = inputs()
    y = x[:, :2] + rng.multivariate_normal([0, 0], [[0.25, 0.2], [0.2, 0.25]], len(x))
    whole = held_out(2, bn.nn.MultivariateGaussian(), x, y, method="ensemble")
    y[:ROWS][rng.random((ROWS, 2)) < 0.15] = np.nan
    gapped = held_out(2, bn.nn.MultivariateGaussian(), x, y, method="ensemble")
    assert gapped.log_prob(y[ROWS:]).mean() > whole.log_prob(y[ROWS:]).mean() - 0.2


class Pooling(bn.nn.MLP):
    def forward(self, x):
        return super().forward(x).sum(1)


def test_a_network_that_pools_a_set_may_beat_a_kernel_without_an_alarm():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(650, 12, 2))
    y = (x[..., 0] * x[..., 1]).sum(1) / 3.5 + 0.1 * rng.normal(size=650)
    model = bn.BNN(seeded(Pooling, 2, (32,), 1), bn.nn.Gaussian())
    pred = fit(model, x[:150], y[:150], method="ensemble").predict(x[150:])
    assert np.std(pred.mean - y[150:]) < 0.15
