import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LinearRegression

import bayesnets as bn
from tests.estimators.cases import line, regressor, shops


def test_a_frame_of_every_kind_is_learned_and_realigned():
    (table, y), (new, truth) = shops(), shops(seed=1)
    model = regressor().fit(table, y)
    assert model.score(new, truth) > 0.98
    np.testing.assert_array_equal(model.predict(new.iloc[:, ::-1]), model.predict(new))
    assert model.feature_names_in_.tolist() == list(table)


def test_every_summary_is_of_one_distribution_in_the_target_s_units(monkeypatch):
    x, y = line()
    model = regressor(likelihood=None).fit(x, y)
    pred = model.predict_dist(x)
    monkeypatch.setattr("bayesnets.estimators.base._NUMBERS_AT_ONCE", 100)
    np.testing.assert_allclose(model.predict(x, return_std=True), [pred.mean, pred.std])
    lower, upper = model.predict_interval(x, 0.8)
    np.testing.assert_allclose([pred.cdf(lower), pred.cdf(upper)], [[0.1] * 60, [0.9] * 60])
    np.testing.assert_allclose(pred.mean, LinearRegression().fit(x, y).predict(x), atol=0.5)


@pytest.mark.parametrize("form", [list, pd.Series, pl.Series, torch.tensor, lambda y: y[:, None]])
def test_targets_in_any_container_give_the_same_fit(form):
    x, y = line()
    quick = {"method": bn.infer.MAP(steps=5)}
    expected = regressor(**quick).fit(x, y).predict(x)
    np.testing.assert_array_equal(regressor(**quick).fit(x, form(y)).predict(x), expected)


def test_several_targets_keep_their_own_units():
    x, y = line()
    model = regressor(likelihood=None).fit(x, pd.DataFrame({"m": y, "km": -y / 1000}))
    mean, std = model.predict(x, return_std=True)
    np.testing.assert_allclose(mean, np.c_[y, -y / 1000], rtol=0.03)
    assert 300 < np.median(std[:, 0] / std[:, 1]) < 3000
    assert model.predict_interval(x)[0].shape == (60, 2)


def test_weights_give_weighted_least_squares():
    x, y = line()
    weight = np.where(np.arange(60) < 30, 9.0, 1.0) * (np.arange(60) != 0)
    y = y + 5 * (weight == 1) + 1e9 * (weight == 0)
    model = regressor(method=bn.infer.MAP(steps=150, lr=0.1)).fit(x, y, weight)
    expected = LinearRegression().fit(x, y, weight).predict(x)
    np.testing.assert_allclose(model.predict(x), expected, atol=0.03)
    with pytest.warns(UserWarning, match="count as 1"):
        regressor(method=bn.infer.MAP(steps=1)).fit(x, y, weight / weight.sum())


def test_a_fixed_noise_is_in_the_target_s_units():
    x, y = line()
    model = regressor(method=bn.infer.MAP(steps=1), likelihood=bn.nn.Gaussian(scale=7.0))
    np.testing.assert_allclose(model.fit(x, np.c_[y, 50 * y]).predict(x, return_std=True)[1], 7)


def test_counts_are_not_standardised():
    x, _ = line(200)
    rate = np.exp(2 + 0.5 * x[:, 0])
    y = np.random.default_rng(0).poisson(rate)
    model = regressor(method=bn.infer.MAP(steps=100, lr=0.2), likelihood=bn.nn.Poisson()).fit(x, y)
    np.testing.assert_allclose(model.predict(x), rate, rtol=0.15)
    expected = stats.poisson.ppf(0.95, model.predict(x))
    np.testing.assert_array_equal(model.predict_interval(x)[1], expected)


def test_a_constant_target_is_predicted():
    x, _ = line()
    np.testing.assert_allclose(regressor().fit(x, np.full(60, 3e6)).predict(x), 3e6, rtol=1e-6)


@pytest.mark.parametrize("wild", [-9999, 1e30])
def test_one_wild_target_leaves_the_other_rows_their_intervals(wild):
    (x, y), (new, truth) = line(300), line(300, seed=1)
    y[5] = wild
    model = regressor(method=bn.infer.MAP(steps=300, lr=0.1), likelihood=None)
    with pytest.warns(UserWarning, match="in 1 row.*count as outliers"):
        lower, upper = model.fit(x, y).predict_interval(new)
    assert np.median(upper - lower) == pytest.approx(2 * stats.norm.ppf(0.95) * 0.5, rel=0.35)
    assert np.mean((lower < truth) & (truth < upper)) > 0.85
    with pytest.warns(UserWarning, match=r"y\[:, 1\] is .*may spoil"):
        regressor().fit(x, np.c_[truth, y])


@pytest.mark.filterwarnings("error")
def test_skewed_and_mostly_zero_targets_are_not_wild():
    x, _ = line(200)
    for y in (np.exp(1.5 * x[:, 0]), np.where(x[:, 0] > 1.5, 1000 * x[:, 0], 0)):
        regressor(method=bn.infer.MAP(steps=1)).fit(x, y)


def test_conformal_intervals_cover_at_any_level_although_the_model_is_wrong():
    (x, y), (new, truth) = line(4000), line(4000, seed=1)
    options = {"likelihood": bn.nn.Gaussian(scale=0.05), "method": bn.infer.MAP(steps=40, lr=0.1)}
    plain, conformal = (regressor(conformal=c, **options).fit(x, y) for c in (False, True))

    def coverage(model, level):
        lower, upper = model.predict_interval(new, level)
        return np.mean((lower <= truth) & (truth <= upper))

    assert coverage(plain, 0.9) < 0.3
    assert coverage(conformal, 0.9) == pytest.approx(0.9, abs=0.03)
    assert coverage(conformal, 0.5) == pytest.approx(0.5, abs=0.05)


def test_the_user_s_module_and_generators_are_left_alone():
    x, y = line()
    net = torch.nn.Linear(2, 1)
    weight, torch_state = net.weight.detach().clone(), torch.get_rng_state()
    numpy_state = np.random.get_state()  # noqa: NPY002
    method = bn.infer.Ensemble(members=2, steps=150, lr=0.2)  # enough from any initial weights
    assert regressor(network=net, method=method).fit(x, y).score(x, y) > 0.95
    regressor(random_state=None, likelihood=None).fit(x, y).predict(x)
    assert net.weight.dtype == torch.float32
    assert torch.equal(net.weight, weight)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)  # noqa: NPY002


def test_a_failed_fit_keeps_the_earlier_one():
    x, y = line()
    model = regressor().fit(x, y)
    before = model.predict(x)
    with pytest.raises(ValueError, match="engine"):
        model.set_params(engine="steam").fit(*shops())
    np.testing.assert_array_equal(model.predict(x), before)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, [1.0, None, 2.0], r"missing \(NaN\) in 1 row\(s\), first in row 1"),
        ({}, ["1", "2,5", "3"], "'y' must hold numbers, but holds '2,5'"),
        ({}, [1, 2], "X has 3 rows, but y has 2"),
        ({"conformal": 0.9}, [1, 2, 3], "not the level"),
        ({"effort": 2}, [1, 2, 3], "effort scales method='auto'"),
        ({"method": "magic"}, [1, 2, 3], "Unknown method"),
        ({"network": 32}, [1, 2, 3], "hidden widths"),
        ({"network": torch.nn.Linear(5, 1)}, [1, 2, 3], "must map 3 encoded features"),
        ({"network": torch.nn.Linear(3, 4)}, [1, 2, 3], "It gives 4"),
        ({"likelihood": bn.nn.Bernoulli()}, [1, 0, 1], "Use BayesianClassifier"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, y, message):
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(np.eye(3), y)
