"""A head for the noise on a wide table, where it could learn the size of every residual."""

import numpy as np
import pytest
from scipy import stats

import bayesnets as bn
from tests.problems import fit, seeded

NEW = 2000


def table(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + NEW, columns))
    return x, np.sin(1.5 * x[:, 0]) + 0.6 * x[:, 1] + 0.5 * x[:, 2] * x[:, 3], rng


def held_out(likelihood, outputs, x, y, method="laplace"):
    model = bn.BNN(seeded(bn.nn.MLP, x.shape[1], (64, 64), outputs), likelihood)
    return fit(model, x[:-NEW], y[:-NEW], method=method).predict(x[-NEW:])


def coverage(pred, y):
    lower, upper = pred.interval(0.9)
    return np.mean((lower < y[-NEW:]) & (y[-NEW:] < upper))


@pytest.mark.parametrize(
    ("likelihood", "outputs", "method"),
    [
        (bn.nn.HeteroscedasticGaussian(), 2, "laplace"),
        (bn.nn.HeteroscedasticGaussian(), 2, "swag"),
        (bn.nn.StudentT(heteroscedastic=True), 2, "laplace"),
        (bn.nn.GaussianMixture(), 2, "laplace"),
    ],
)
def test_intervals_cover_on_many_columns(likelihood, outputs, method):
    x, signal, rng = table(2000, 300)
    y = signal + rng.normal(size=len(x))
    assert coverage(held_out(likelihood, outputs, x, y, method), y) == pytest.approx(0.9, abs=0.06)


def test_so_do_those_of_amounts():
    x, signal, rng = table(1000, 100)
    y = np.exp(signal / 2) * rng.gamma(4, 1 / 4, len(x))
    assert coverage(held_out(bn.nn.GammaMixture(), 2, x, y), y) == pytest.approx(0.9, abs=0.06)


def test_a_noise_that_does_vary_is_still_found():
    x, signal, rng = table(3000, 30)
    is_noisy = x[:, 4] > 0
    noise = np.where(is_noisy, 0.95, 0.15)
    y = signal + noise * rng.normal(size=len(x))
    pred = held_out(bn.nn.HeteroscedasticGaussian(), 2, x, y)
    best_with_one_noise = stats.norm.logpdf(y, signal, np.mean(noise**2) ** 0.5)[-NEW:].mean()
    assert pred.log_prob(y[-NEW:]).mean() > best_with_one_noise + 0.1
