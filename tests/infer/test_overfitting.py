"""Untuned networks on thousands of rows, where a kernel on a few of them is too weak a rival."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from tests.problems import fit, seeded

ROWS, SHOPS = 3000, 400


class ByShop(nn.Module):
    """Reads the shop from a dict's integers, or from a table's last column."""

    def __init__(self, count=SHOPS, width=64):
        super().__init__()
        self.shop, self.net = nn.Embedding(count, 8), bn.nn.MLP(12, (width, width), 1)

    def forward(self, x):
        x, shop = (x["x"], x["shop"]) if isinstance(x, dict) else (x[:, :4], x[:, 4].long())
        return self.net(torch.cat([x, self.shop(shop)], 1))


def shops(count=SHOPS):
    rng = np.random.default_rng(0)
    x, shop = rng.normal(size=(2 * ROWS, 4)), rng.integers(count, size=2 * ROWS)
    signal = np.sin(2 * x[:, 0]) + 0.5 * rng.normal(size=count)[shop]
    numbers = signal + 0.35 * rng.normal(size=len(x))
    labels = rng.random(len(x)) < special.expit(2 * signal)
    return [torch.tensor(a).float() for a in (np.c_[x, shop], numbers, labels)]


def with_integers(x):
    return [{"x": rows[:, :4], "shop": rows[:, 4].long()} for rows in x.split(ROWS)]


def warned(likelihood, *data, method):
    model = bn.BNN(seeded(ByShop), likelihood, bn.nn.NormalPrior(1.0))
    with pytest.warns(bn.errors.ConvergenceWarning, match="by heart.*in a trial"):
        return bn.fit(model, *data, method=method, seed=0, progress=False)


def coverage(posterior, x, y):
    lower, upper = posterior.predict(x[ROWS:]).interval(0.9)
    return np.mean((lower <= y[ROWS:].numpy()) & (y[ROWS:].numpy() <= upper))


@pytest.mark.parametrize("method", ["auto", "swag"])
def test_codes_in_a_column_do_not_hide_a_collapsed_noise(method):
    x, y, _ = shops()
    assert coverage(warned(bn.nn.Gaussian(), x[:ROWS], y[:ROWS], method=method), x, y) < 0.8


def test_nor_does_a_loader():
    x, y, _ = shops()
    loader = DataLoader(TensorDataset(x[:ROWS], y[:ROWS]), batch_size=128)
    assert coverage(warned(bn.nn.Gaussian(), loader, method="map"), x, y) < 0.8


def test_a_classifier_of_integers_is_tried_without_a_kernel():
    x, _, y = shops()
    old, new = with_integers(x)
    posterior = warned(bn.nn.Bernoulli(), old, y[:ROWS], method="map")
    assert posterior.predict(new).log_prob(y[ROWS:]).mean() < np.log(0.5)


def test_a_sound_embedding_is_cleared_by_its_trial():
    x, y, _ = shops(20)
    model = bn.BNN(seeded(ByShop, 20, 16), bn.nn.Gaussian(), bn.nn.NormalPrior())
    old, new = with_integers(x)
    posterior = fit(model, old, y[:ROWS], method="map")
    assert posterior.check().table.ok["overfitting in a trial"]
    assert posterior.predict(new).log_prob(y[ROWS:]).mean() > -stats.norm(0, 0.35).entropy() - 0.1


def test_a_tuned_classifier_that_beats_the_kernel_is_cleared_by_its_folds():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = x[order].astype("float32") / 16, y[order]
    model = bn.BNN(seeded(bn.nn.MLP, 64, (64, 64), 10), bn.nn.Categorical())
    posterior = fit(model, x[:1078], y[:1078], method="laplace")
    probs = posterior.predict(x[1078:]).probs
    error = np.mean(probs.argmax(1) != y[1078:])
    assert error < 1 - probs.max(1).mean()
    assert posterior.info["held_out_labels_doubted"] == pytest.approx(error, abs=0.04)


@pytest.mark.parametrize("method", ["dropout", "ensemble"])
def test_counts_that_cover_are_allowed_a_larger_rise(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS + 2000, 20)).astype("float32")
    signal = np.abs(x[:, 0]) + (x[:, 1] > 0) * x[:, 2]
    y = torch.tensor(rng.poisson(np.exp(0.52 + 0.6 * signal) * rng.gamma(3, 1 / 3, len(x)))).float()
    model = bn.BNN(seeded(bn.nn.MLP, 20, (8,), 1, dropout=0.05), bn.nn.NegativeBinomial())
    posterior = fit(model, x[:1000], y[:1000], method=method, tune=False)
    assert posterior.check().table.value["overfitting in a trial"] > 0.2
    assert coverage(posterior, x, y) > 0.88


def noisy_rows(targets):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2 * ROWS, 20))
    y = np.sin(x[:, :targets]) + rng.normal(size=(len(x), targets))
    return torch.tensor(x).float(), torch.tensor(y).float().squeeze()


@pytest.mark.parametrize(("targets", "method"), [(2, "map"), (1, "dropout")])
def test_neither_a_few_missing_targets_nor_a_slight_dropout_hides_it(targets, method):
    x, y = noisy_rows(targets)
    known = y[:ROWS].clone()
    if targets > 1:
        known[::50, 0] = torch.nan
    net = seeded(bn.nn.MLP, 20, (48, 48), targets, dropout=0.01)
    model = bn.BNN(net, bn.nn.Gaussian(), bn.nn.NormalPrior(1.0))
    with pytest.warns(bn.errors.ConvergenceWarning, match="by heart"):
        posterior = bn.fit(model, x[:ROWS], known, method=method, seed=0, progress=False)
    assert coverage(posterior, x, y) < 0.8
