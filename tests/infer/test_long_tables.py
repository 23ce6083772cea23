"""Members that see the same many rows share one error, unless the rows are dealt out unevenly."""

import numpy as np
import pytest
import torch
from scipy import special

import bayesnets as bn

ROWS = 6000


def simulated(likelihood):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS + 2000, 6)).astype("float32")
    truth = x @ np.linspace(-0.5, 0.5, 6)
    if isinstance(likelihood, bn.nn.Bernoulli):
        truth = special.expit(truth)
        return x, (rng.random(len(x)) < truth).astype("float32"), truth
    return x, (truth + rng.normal(size=len(x))).astype("float32"), truth


def predictions(x, y, likelihood, **options):
    torch.manual_seed(0)
    model = bn.BNN(bn.nn.MLP(6, (12,), 1), likelihood)
    posterior = bn.fit(model, x[:ROWS], y[:ROWS], method="ensemble", seed=0, **options)
    assert "data_weight" not in posterior.info
    return posterior.predict(x[ROWS:])


def spread_of(pred):
    return np.sqrt(pred.draw_means.var(0, ddof=1).mean())


@pytest.mark.parametrize("likelihood", [bn.nn.Gaussian(), bn.nn.Bernoulli()])
def test_the_members_spread_as_far_as_their_mean_errs(likelihood):
    x, y, truth = simulated(likelihood)
    pred, truth = predictions(x, y, likelihood), truth[ROWS:]
    error = np.sqrt(np.mean((pred.mean - truth) ** 2))
    assert 0.6 < spread_of(pred) / error < 1.6
    lower, upper = pred.mean_interval(0.9)
    assert np.mean((lower <= truth) & (truth <= upper)) > 0.8

    plain = predictions(x, y, likelihood, tune=False)
    assert spread_of(plain) < 0.6 * spread_of(pred)
    assert pred.log_prob(y[ROWS:]).mean() > plain.log_prob(y[ROWS:]).mean() - 0.003


def test_a_frequency_table_is_dealt_out_as_its_observations_would_be():
    cells = np.indices((8, 8, 8)).reshape(3, -1).T / 2.3 - 1.5
    truth = special.expit(cells @ [0.5, -0.3, 0.2])
    ones = np.random.default_rng(0).binomial(100, truth)
    x, y = np.r_[cells, cells], np.repeat([1.0, 0.0], len(cells))
    torch.manual_seed(0)
    model, counts = bn.BNN(bn.nn.MLP(3, (12,), 1), bn.nn.Bernoulli()), np.r_[ones, 100 - ones]
    method = bn.infer.Ensemble(batch_size=len(x))
    pred = bn.fit(model, x, y, sample_weight=counts, method=method, seed=0).predict(cells)
    assert 0.6 < spread_of(pred) / np.sqrt(np.mean((pred.mean - truth) ** 2)) < 1.6
