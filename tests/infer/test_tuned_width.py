"""A tuned Gaussian's draws spread as far as its mean errs, on simulations with a known truth."""

import numpy as np
import pytest
from scipy import special

import bayesnets as bn
from tests.problems import fit, seeded


def spread_over_error(method, likelihood, signal, observe, rows, columns):
    ratios = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows + 500, columns)).astype("float32")
        truth = signal(x)
        model = bn.BNN(seeded(bn.nn.MLP, columns, (32, 32), 1), likelihood)
        posterior = fit(model, x[:rows], observe(truth[:rows], rng), method=method)
        means = posterior.predict(x[rows:]).draw_means
        ratios.append(np.sqrt(means.var(0).mean() / np.square(means.mean(0) - truth[rows:]).mean()))
    return np.exp(np.log(ratios).mean())


@pytest.mark.parametrize(("rows", "columns", "noise"), [(100, 3, 1.0), (2000, 4, 0.2)])
def test_swag_is_as_wide_as_its_error_whatever_the_rows_and_the_noise(rows, columns, noise):
    def signal(x):
        return x[:, 0] + noise * np.abs(x[:, 1])

    def observe(truth, rng):
        return truth + noise * rng.normal(size=len(truth))

    ratio = spread_over_error("swag", bn.nn.Gaussian(), signal, observe, rows, columns)
    assert 0.7 < ratio < 1.5


@pytest.mark.parametrize("method", ["swag", "laplace"])
def test_a_classifier_of_few_rows_doubts_its_probabilities(method):
    def signal(x):
        return special.expit(x[:, :4].sum(1) / 2)

    def observe(truth, rng):
        return rng.random(len(truth)) < truth

    assert 0.7 < spread_over_error(method, bn.nn.Bernoulli(), signal, observe, 100, 10) < 1.5


def test_a_stated_step_size_keeps_its_own_width():
    x = np.random.default_rng(0).normal(size=(100, 3))
    model = bn.BNN(seeded(bn.nn.MLP, 2, (16,), 1), bn.nn.Gaussian())
    spreads = []
    for lr in (0.002, 0.02):
        posterior = fit(model, x[:, :2], x[:, 0] + x[:, 2], method=bn.infer.SWAG(lr=lr))
        spreads.append(posterior.predict(x[:, :2]).draw_means.std(0).mean())
        assert "width_factor" not in posterior.info
    assert spreads[1] > 2 * spreads[0]
