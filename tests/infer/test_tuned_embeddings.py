"""Recommenders, whose signal lies wholly in how two embeddings act together."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

import bayesnets as bn
from tests.problems import fit, seeded

USERS, ITEMS, ROWS, NOISE = 90, 70, 3000, 0.4


class Recommender(nn.Module):
    def __init__(self, has_layers):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 8), nn.Embedding(ITEMS, 8)
        self.layers = bn.nn.MLP(16, (32,), 1) if has_layers else None

    def forward(self, x):
        users, items = self.users(x[:, 0]), self.items(x[:, 1])
        if self.layers is None:
            return (users * items).sum(1, keepdim=True)
        return self.layers(torch.cat([users, items], 1))


def liking(rng):
    """Return all pairs in random order, and a score of rank 2."""
    users, items = np.divmod(rng.permutation(USERS * ITEMS), ITEMS)
    scores = rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS)) / np.sqrt(2)
    return np.c_[users, items], scores[users, items]


@pytest.mark.parametrize("has_layers", [False, True])
def test_ratings_are_predicted_nearly_to_their_noise(has_layers):
    x, truth = liking(rng := np.random.default_rng(3))
    y = truth + NOISE * rng.normal(size=len(x))
    model = bn.BNN(seeded(Recommender, has_layers), bn.nn.Gaussian())
    pred = fit(model, x[:ROWS], y[:ROWS], method="ensemble").predict(x[ROWS:])
    assert np.sqrt(np.mean((pred.mean - y[ROWS:]) ** 2)) < 1.25 * NOISE
    lower, upper = pred.interval(0.9)
    assert 0.85 < np.mean((lower < y[ROWS:]) & (y[ROWS:] < upper)) < 0.96


@pytest.mark.parametrize("has_layers", [False, True])
def test_clicks_gain_half_of_what_the_truth_does_over_a_coin(has_layers):
    x, truth = liking(rng := np.random.default_rng(3))
    chance = expit(3 * truth)
    y = (rng.random(len(x)) < chance).astype(int)
    model = bn.BNN(seeded(Recommender, has_layers), bn.nn.Bernoulli())
    score = fit(model, x[:ROWS], y[:ROWS]).predict(x[ROWS:]).log_prob(y[ROWS:]).mean()
    best = np.log(np.where(y, chance, 1 - chance))[ROWS:].mean()
    assert score > (best + np.log(0.5)) / 2


@pytest.mark.parametrize(
    ("likelihood", "outputs", "method"),
    [(bn.nn.Gaussian(), 1, "laplace"), (bn.nn.HeteroscedasticGaussian(), 2, "ensemble")],
)
def test_intervals_cover_with_three_rows_for_each_level(likelihood, outputs, method):
    rng = np.random.default_rng(0)
    x = rng.integers(300, size=(3000, 2))
    y = 0.7 * (rng.normal(size=300)[x[:, 0]] + rng.normal(size=len(x)))
    net = seeded(lambda: nn.Sequential(nn.Embedding(300, 8), nn.Flatten()))
    model = bn.BNN(net.append(seeded(bn.nn.MLP, 16, (32, 32), outputs)), likelihood)
    lower, upper = fit(model, x[:1000], y[:1000], method=method).predict(x[1000:]).interval(0.9)
    assert np.mean((lower < y[1000:]) & (y[1000:] < upper)) == pytest.approx(0.9, abs=0.05)
