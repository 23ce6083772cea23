"""The simple model that fits are compared with."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from bayesnets.posterior.checks.yardstick import Process, gain_from_tails, left_out_errors

NOISE = 0.1


def product(rows, columns):
    """No column explains anything alone."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (rows, columns))
    y = np.sin(2 * x[:, :1]) * np.sin(2 * x[:, 1:2]) + NOISE * rng.normal(size=(rows, 1))
    return torch.from_numpy(x), torch.from_numpy(y)


def peer_of(process, amplitude=1.0):
    kernel = kernels.RBF((-process.log_rates).exp().numpy())
    kernel += kernels.WhiteKernel(float(process.log_ridge.exp()))
    return GaussianProcessRegressor(amplitude * kernel, optimizer=None)


def test_rows_are_left_out_as_scikit_learn_does_by_refitting():
    process = Process.fitted(*product(60, 3)).by_column()
    x, y = process.x.numpy(), process.y.numpy()
    for row in (0, 17, 59):
        others = peer_of(process).fit(np.delete(x, row, 0), np.delete(y, row, 0))
        mean, sd = others.predict(x[[row]], return_std=True)
        np.testing.assert_allclose(process.left_out_errors[row], y[row] - mean, rtol=1e-5)
        np.testing.assert_allclose(process.left_out_variances[row], sd**2, rtol=1e-5)


def test_the_evidence_and_its_slopes_are_scikit_learns_at_the_best_amplitude():
    fitted, gaps = Process.fitted(*product(60, 3)).by_column(), []
    for rates in ([1.0, 0.5, 0.2], [0.3, 2.0, 1.0]):
        process = replace(fitted, log_rates=torch.tensor(rates).double().log())
        x, y = process.x.numpy(), process.y.numpy()[:, 0]
        peer = peer_of(process, y @ peer_of(process).fit(x, y).alpha_ / 60).fit(x, y)
        evidence, slopes = peer.log_marginal_likelihood(peer.kernel_.theta, eval_gradient=True)
        apart = np.log(rates) - np.log(rates).mean()
        gaps.append(process.evidence - evidence - stats.norm.logpdf(apart).sum())
        expected = np.r_[-slopes[1:4] - apart, slopes[4]]
        np.testing.assert_allclose(process.slopes(), expected, rtol=1e-4)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)


@pytest.mark.parametrize("slope", [0, 0.7])
def test_it_finds_columns_that_matter_only_together(slope):
    x, y = product(250, 8)
    process = Process.fitted(x, y + slope * x[:, 2:3]).by_column()
    assert process.log_rates[:2].min() > process.log_rates[3:].max() + 2
    assert float(process.left_out_errors.std()) == pytest.approx(NOISE, rel=0.2)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(40, 120), st.sampled_from([1, 3, 10, 40, 150]), st.integers(0, 99))
def test_noise_singles_out_no_column(rows, columns, seed):
    rng = np.random.default_rng(seed)
    x, y = (torch.from_numpy(rng.normal(size=(rows, width))) for width in (columns, 1))
    process = Process.fitted(x, y).by_column()
    assert len(process.log_rates) == 1
    assert process.left_out_errors.std() > 0.9 * y.std()


def test_large_constant_columns_change_nothing():
    x, y = product(100, 2)
    wide = torch.cat([x, torch.full((100, 3), 1e9 + 0.1, dtype=x.dtype)], 1)
    np.testing.assert_allclose(left_out_errors(wide, y), left_out_errors(x, y), atol=NOISE / 2)


def test_the_simple_model_is_as_good_as_least_squares_on_a_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 20))
    y = x @ rng.normal(size=20) / 20**0.5 + 0.01 * rng.normal(size=120)
    theirs = y - cross_val_predict(LinearRegression(), x, y, cv=LeaveOneOut())
    ours = left_out_errors(torch.tensor(x), torch.tensor(y)[:, None])
    assert float(ours.std()) == pytest.approx(theirs.std(), rel=0.15)


def test_the_gain_from_heavy_tails_is_that_of_scipy():
    errors = np.random.default_rng(0).standard_t([1, 3, 100], (300, 3))
    theirs = [
        stats.t.logpdf(e, *stats.t.fit(e, f0=3, floc=0)).mean()
        - stats.norm.logpdf(e, *stats.norm.fit(e, floc=0)).mean()
        for e in errors.T
    ]
    np.testing.assert_allclose(gain_from_tails(torch.tensor(errors)), theirs, atol=0.01)
