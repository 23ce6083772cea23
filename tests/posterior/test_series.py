"""Rows whose neighbours in time give their noise away must be named, and no others."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal
from sklearn.datasets import make_moons
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import bayesnets as bn
from bayesnets.posterior.checks.series import wanders
from bayesnets.posterior.checks.yardstick import Process
from tests.problems import fit, seeded

ROWS, SAID = 300, "rows follow one another"
seeds = st.integers(0, 10_000)


def drifting(rng, memory, *shape):
    shocks = rng.normal(size=shape)
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)


def windows(horizon):
    rows = sliding_window_view(drifting(np.random.default_rng(2), 0.95, 4000), 16 + horizon)
    return rows[:, :16].copy(), rows[:, -1].copy()


def regression(columns=16):
    return bn.BNN(seeded(bn.nn.MLP, columns, (32, 32), 1), bn.nn.Gaussian())


def coverage(interval, y):
    return np.mean((interval[0] < y) & (y < interval[1]))


@given(seeds, st.integers(4, 20), st.floats(0.85, 0.98))
def test_a_series_wanders_until_it_is_shuffled_or_sorted(seed, columns, memory):
    rng = np.random.default_rng(seed)
    x = drifting(rng, memory, ROWS, columns)
    assert wanders(torch.tensor(x))
    assert not wanders(torch.tensor(rng.permutation(x)))
    x = rng.normal(size=x.shape)
    assert not wanders(torch.tensor(x[x[:, 0].argsort()]))


@pytest.mark.parametrize(
    "x",
    [
        np.sin(np.linspace(0, 3, ROWS)[:, None] * np.arange(1, 9)),
        np.mgrid[:1:7j, :1:7j, :1:7j].reshape(3, -1).T,
        make_moons(ROWS, shuffle=False, noise=0.03, random_state=0)[0],
    ],
)
def test_a_design_does_not(x):
    assert not wanders(torch.tensor(x))


def test_errors_without_a_stretch_are_those_of_a_refit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)), rng.normal(size=(30, 1))
    process = Process(*map(torch.tensor, (x, y, np.log([0.5]), np.log([0.1]))))
    peer = GaussianProcessRegressor(RBF(2.0), alpha=0.1, optimizer=None)
    kept = np.r_[:8, 20:30]
    expected = y[8:20, 0] - peer.fit(x[kept], y[kept, 0]).predict(x[8:20])
    np.testing.assert_allclose(process.errors_without([8, 12, 10])[8:20, 0], expected)


def test_a_far_horizon_is_reported_and_the_cure_works():
    x, y = windows(horizon=8)
    with pytest.warns(bn.errors.ConvergenceWarning, match=SAID):
        posterior = bn.fit(regression(), x[:ROWS], y[:ROWS], method="swag", seed=0, progress=False)
    later, last = slice(ROWS, 1000), slice(1000, None)
    assert coverage(posterior.predict(x[last]).interval(0.9), y[last]) < 0.8
    conformal = bn.analysis.SplitConformal(level=0.9).fit(posterior.predict(x[later]), y[later])
    assert 0.85 < coverage(conformal.predict(posterior.predict(x[last])), y[last]) < 0.96


def test_the_next_step_has_a_noise_of_its_own_and_passes():
    x, y = windows(horizon=1)
    posterior = fit(regression(), x[:ROWS], y[:ROWS], method="swag")
    assert coverage(posterior.predict(x[ROWS:]).interval(0.9), y[ROWS:]) > 0.85


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": SubsetRandomSampler(range(ROWS))}]
)
def test_a_shuffling_loader_does_not_hide_the_order(order):
    x, y = (torch.tensor(values[:ROWS]).float() for values in windows(horizon=8))
    loader = DataLoader(TensorDataset(x, y), batch_size=100, **order)
    with pytest.warns(bn.errors.ConvergenceWarning, match=SAID):
        bn.fit(regression(), loader, method="swag", seed=0, progress=False)


def test_nor_do_wide_rows_or_a_missing_target():
    series = drifting(np.random.default_rng(0), 0.95, ROWS + 60, 5)
    rows = sliding_window_view(series, 60, axis=0)[:ROWS]
    x, y = rows[..., :48].reshape(ROWS, -1), rows[:, :2, -1].copy()
    y[7, 1] = np.nan
    model = bn.BNN(seeded(bn.nn.MLP, 240, (16,), 2), bn.nn.Gaussian())
    with pytest.warns(bn.errors.ConvergenceWarning, match=SAID):
        bn.fit(model, x, y, method="swag", seed=0, progress=False)


def test_labels_that_persist_are_reported():
    rng = np.random.default_rng(1)
    x = drifting(rng, 0.97, 4000, 8)
    y = (0.5 * x[:, 0] + drifting(rng, 0.97, len(x)) > 0).astype(int)
    model = bn.BNN(seeded(bn.nn.MLP, 8, (32, 32), 1), bn.nn.Bernoulli())
    with pytest.warns(bn.errors.ConvergenceWarning, match=SAID):
        posterior = bn.fit(model, x[:ROWS], y[:ROWS], method="swag", seed=0, progress=False)
    assert posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean() < np.log(0.5)
