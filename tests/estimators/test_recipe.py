"""The defaults themselves. Tables share one shape, and so one compiled program."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import BayesianRidge

import bayesnets as bn
from bayesnets.estimators import recipe

pytestmark = pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")

ROWS = 150
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(3000, 4)), RNG.normal(size=3000)
MEAN, SCALE = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2, 0.15 * np.exp(0.5 * X[:, 0])
CURVED = MEAN + SCALE * NOISE


def fitted(y):
    return bn.BayesianRegressor(effort=0.25, random_state=0).fit(X[:ROWS], y[:ROWS])


@pytest.fixture(scope="module")
def model():
    return fitted(CURVED)


def test_it_comes_near_the_truth_and_covers(model):
    pred, y = model.predict_dist(X[ROWS:]), CURVED[ROWS:]
    assert pred.log_prob(y).mean() > stats.norm(MEAN, SCALE).logpdf(CURVED)[ROWS:].mean() - 0.35
    assert np.mean(np.abs(pred.cdf(y) - 0.5) < 0.45) == pytest.approx(0.9, abs=0.05)


def test_doubt_grows_away_from_the_data(model):
    near, far = (bn.analysis.decompose(model.predict_dist(k * X[:50])).epistemic for k in (1, 5))
    assert far.median() > 20 * near.median()


def test_a_change_of_units_changes_only_the_units(model):
    scaled = fitted(1000 * CURVED)
    np.testing.assert_allclose(scaled.predict(X[:50]), 1000 * model.predict(X[:50]), rtol=1e-6)
    widths = [np.subtract(*one.predict_interval(X[:50])) for one in (scaled, model)]
    np.testing.assert_allclose(widths[0], 1000 * widths[1], rtol=1e-6)


def test_it_does_not_overfit_where_a_line_is_the_truth():
    y = 0.3 * X[:, 0] + NOISE
    line = BayesianRidge().fit(X[:ROWS], y[:ROWS]).predict(X[ROWS:], return_std=True)
    found = fitted(y).predict_dist(X[ROWS:]).log_prob(y[ROWS:]).mean()
    assert found > stats.norm(*line).logpdf(y[ROWS:]).mean() - 0.03


def test_the_activation_sharpens_for_a_kink_and_not_for_a_curve():
    kinked, smooth = (
        fitted(signal + 0.02 * NOISE).posterior_.draws["sharpness"].mean()
        for signal in (np.abs(X[:, 0]), X[:, 0] ** 2 / 2)
    )
    assert kinked > smooth + 0.3


def test_a_rounded_target_gets_no_spikes():
    y = (0.3 * X[:, 0] + 0.2 * NOISE).round()
    density = np.exp(fitted(y).predict_dist(X[ROWS:]).log_prob(y[ROWS:]))
    assert density.max() < stats.norm(0, 12**-0.5).pdf(0)


def test_a_large_weighted_table_gets_an_ensemble():
    x = np.random.default_rng(0).normal(size=(21_000, 2))
    y = np.random.default_rng(1).random(len(x)) < special.expit(x[:, 0])
    model = bn.BayesianClassifier(effort=0.03, random_state=0).fit(x, y, np.where(y, 3.0, 1.0))
    assert model.method_.name == "ensemble"
    odds_tripled = special.expit(x[:500, 0] + np.log(3))
    assert np.abs(model.predict_proba(x[:500])[:, 1] - odds_tripled).mean() < 0.02


@pytest.mark.parametrize("features", [2, 20, 500])
def test_ten_times_the_rows_never_take_ten_times_the_work(features):
    def work(rows):
        method = recipe.default_method(rows, features, 1.0)
        network = recipe.build_network(**recipe.default_network(method, rows, features, 2, None))
        weights = sum(parameter.numel() for parameter in network.parameters())
        if method.name == "ensemble":
            return weights * method.members * method.steps * method.batch_size
        return weights * method.chains * 2 * (method.warmup + method.draws * method.thin) * rows

    for rows in np.geomspace(10, 1e6, 21).astype(int):
        assert work(10 * rows) <= 10 * work(rows)


@pytest.mark.parametrize(("rows", "columns"), [(200, 300), (600, 60)])
def test_a_wide_table_keeps_its_noise(rows, columns):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows + 1000, columns))
    signal = 0.8 * np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1]
    y = signal + 0.6 * rng.normal(size=len(x))
    pred = bn.BayesianRegressor(random_state=0).fit(x[:rows], y[:rows]).predict_dist(x[rows:])
    assert pred.log_prob(y[rows:]).mean() > stats.norm.logpdf(y, signal, 0.6)[rows:].mean() - 0.2
