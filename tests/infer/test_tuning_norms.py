"""A network that normalises its layers is tuned as well as one that does not."""

from contextlib import nullcontext
from itertools import chain

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

import bayesnets as bn
from tests.problems import fit, seeded

ROWS, NOISE = 150, 0.1
NORMS = [nn.LayerNorm, nn.BatchNorm1d]


def normalised(norm, outputs=1, first=nn.Identity):
    def build():
        layers = [first(5), nn.Linear(5, 32), norm(32), nn.SiLU()]
        layers += [nn.Linear(32, 32), norm(32), nn.SiLU()]
        return nn.Sequential(*layers, nn.Linear(32, outputs))

    return seeded(build)


def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS + 1000, 5))
    return x, 0.4 * x.sum(1) + 0.5 * np.tanh(2 * x[:, 0]) + NOISE * rng.normal(size=len(x))


def shortfall(posterior, x, y):
    """In nats, of the new rows' score under the truth's."""
    return -stats.norm(0, NOISE).entropy() - posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean()


@pytest.mark.parametrize("norm", NORMS)
def test_a_regression_comes_near_its_noise_and_goes_on_from_a_file(norm, tmp_path):
    (x, y), model = table(), bn.BNN(normalised(norm), bn.nn.Gaussian())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fitted = fit(model, x[:ROWS], y[:ROWS], method="laplace")
    assert shortfall(fitted, x, y) < 0.35
    torch.testing.assert_close(model.state_dict(), before)

    fitted.save(tmp_path / "fit.nc")
    loaded = bn.Posterior.load(tmp_path / "fit.nc", model)
    np.testing.assert_allclose(loaded.predict(x).mean, fitted.predict(x).mean, atol=1e-5)
    assert shortfall(fit(model, x[:ROWS], y[:ROWS], method="laplace", init=loaded), x, y) < 0.35
    one_step = fit(model, x[:ROWS], y[:ROWS], method=bn.infer.MAP(steps=1, lr=1e-6), init=loaded)
    np.testing.assert_allclose(one_step.predict(x).mean, fitted.predict(x).mean, atol=NOISE)


@pytest.mark.parametrize("norm", NORMS)
def test_a_classifier_matches_logistic_regression(norm):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(ROWS + 1000, 5))
    y = (1.5 * x[:, :4] + rng.gumbel(size=(len(x), 4))).argmax(1)
    posterior = fit(bn.BNN(normalised(norm, 4), bn.nn.Categorical()), x[:ROWS], y[:ROWS])
    theirs = LogisticRegression().fit(x[:ROWS], y[:ROWS]).predict_proba(x[ROWS:])
    ours = posterior.predict(x[ROWS:]).probs
    assert log_loss(y[ROWS:], ours) < 1.06 * log_loss(y[ROWS:], theirs)


@pytest.mark.parametrize("norm", NORMS)
def test_counts_come_near_their_true_rates(norm):
    x, _ = table()
    rates = 20 * special.expit(x[:, 0] + x[:, 1])
    y = np.random.default_rng(1).poisson(rates)
    model = bn.BNN(normalised(norm), bn.nn.Poisson())
    pred = fit(model, x[:ROWS], y[:ROWS], method="ensemble").predict(x[ROWS:])
    assert pred.log_prob(y[ROWS:]).mean() > stats.poisson.logpmf(y, rates)[ROWS:].mean() - 0.12


def test_a_deep_network_still_hears_its_inputs():
    def build():
        blocks = [(nn.Linear(16 if n else 5, 16), nn.LayerNorm(16), nn.SiLU()) for n in range(6)]
        return nn.Sequential(*chain(*blocks), nn.Linear(16, 1))

    (x, y), model = table(), bn.BNN(seeded(build), bn.nn.Gaussian())
    assert shortfall(fit(model, x[:ROWS], y[:ROWS], method="ensemble"), x, y) < 0.6


def test_a_warm_start_gets_no_offsets_that_its_weights_lack():
    (x, y), model = table(), bn.BNN(normalised(nn.LayerNorm), bn.nn.Gaussian())
    first = fit(model, x[:ROWS], y[:ROWS], method=bn.infer.MAP(steps=100, lr=0.03))
    posterior = fit(model, x[:ROWS], y[:ROWS], method="laplace", init=first)
    assert "1.bias" not in posterior.binding.result.prior_centres
    lower, upper = posterior.predict(x[ROWS:]).interval(0.9)
    assert np.mean((lower < y[ROWS:]) & (y[ROWS:] < upper)) > 0.83


def test_held_statistics_pass_to_an_epinet_but_not_to_rows_that_have_moved():
    (x, y), model = table(), bn.BNN(normalised(nn.BatchNorm1d), bn.nn.Gaussian())
    first = fit(model, x[:ROWS], y[:ROWS], method="laplace")
    extended = fit(model, x[:ROWS], y[:ROWS], method="epinet", init=first)
    assert extended.info["held_statistics"]
    assert shortfall(extended, x, y) < 0.5
    moved = fit(model, 20 * x[:ROWS], y[:ROWS], method=bn.infer.MAP(steps=5), init=first)
    assert "held_statistics" not in moved.info


def test_batch_norm_on_the_inputs_still_standardises_them():
    x, y = table()
    x = x * [1, 100, 0.1, 5, 1e4] + [0, 2000, 3, -50, 0]
    model = bn.BNN(normalised(nn.BatchNorm1d, first=nn.BatchNorm1d), bn.nn.Gaussian())
    posterior = fit(model, x[:ROWS], y[:ROWS], method="laplace")
    assert posterior.info["held_statistics"]
    assert shortfall(posterior, x, y) < 0.35


@pytest.mark.parametrize(("shift", "tune"), [(50, True), (0, False)])
def test_batch_norm_adapts_if_only_it_can_centre_the_inputs_or_if_told(shift, tune):
    x, y = table()
    model = bn.BNN(normalised(nn.BatchNorm1d), bn.nn.Gaussian(NOISE))
    method = bn.infer.Ensemble(members=2, steps=500)
    options = {"method": method, "tune": tune, "seed": 0, "progress": False}
    with nullcontext() if tune else pytest.warns(bn.errors.ConvergenceWarning, match="noise"):
        posterior = bn.fit(model, x[:ROWS] + shift, y[:ROWS], **options)
    assert "held_statistics" not in posterior.info
    assert np.std(posterior.predict(x[ROWS:] + shift).mean - y[ROWS:]) < 3 * NOISE
