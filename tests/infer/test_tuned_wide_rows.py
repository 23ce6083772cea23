"""Windows, images and embeddings, whose rows a network learns by heart as it does a table's."""

import numpy as np
import pytest
from scipy import signal, stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from torch import nn

import bayesnets as bn
from tests.problems import fit, seeded

NEW, NOISE = 1500, 0.4
SWAG = bn.infer.SWAG(steps=600, iterates=10, draws=30)


def windows(rows):
    """Each row is an autoregression of its own, whose next value is the target."""
    shocks = NOISE * np.random.default_rng(0).normal(size=(rows + NEW, 25))
    series = signal.lfilter([1], [1, -0.9], shocks)
    layers = nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 22, 16), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(16, 1)), series[:, None, :-1], series[:, -1]


def images(rows):
    """The target is the brightness of the upper half over that of the lower."""
    rng, halves = np.random.default_rng(0), np.repeat([1, -1], 8)[:, None]
    contrast = rng.normal(size=rows + NEW)
    x = contrast[:, None, None, None] * halves / 2 + rng.normal(size=(len(contrast), 1, 16, 16))
    layers = nn.Conv2d(1, 6, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 49, 1)
    return nn.Sequential(*layers), x, contrast + NOISE * rng.normal(size=len(x))


def embeddings(rows):
    """Three hundred columns mix ten causes, of which one is the target's."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(rows + NEW, 10))
    x = causes @ rng.normal(size=(10, 300)) / 3.3 + 0.3 * rng.normal(size=(len(causes), 300))
    return bn.nn.MLP(300, (64, 32), 1), x, causes[:, 0] + NOISE * rng.normal(size=len(x))


def coverage(pred, y):
    lower, upper = pred.interval(0.9)
    return np.mean((lower < y) & (y < upper))


@pytest.mark.parametrize(("make", "rows"), [(windows, 150), (images, 200), (embeddings, 2500)])
def test_a_regression_keeps_its_noise(make, rows):
    net, x, y = seeded(make, rows)
    posterior = fit(bn.BNN(net, bn.nn.Gaussian()), x[:rows], y[:rows], method=SWAG)
    pred = posterior.predict(x[rows:])
    assert 0.85 < coverage(pred, y[rows:]) < 0.96
    assert pred.log_prob(y[rows:]).mean() > -stats.norm(0, NOISE).entropy() - 0.25


def test_a_classifier_of_embeddings_matches_logistic_regression():
    rows = 2500
    net, x, y = seeded(embeddings, rows)
    y = (np.random.default_rng(1).random(len(y)) < expit(2 * y)).astype(int)
    posterior = fit(bn.BNN(net, bn.nn.Bernoulli()), x[:rows], y[:rows], method="laplace")
    peer = GridSearchCV(LogisticRegression(), {"C": [1e-3, 1e-2, 0.1]}, scoring="neg_log_loss")
    best = log_loss(y[rows:], peer.fit(x[:rows], y[:rows]).predict_proba(x[rows:]))
    assert -posterior.predict(x[rows:]).log_prob(y[rows:]).mean() < 1.05 * best


@pytest.mark.parametrize(
    ("make", "said"), [(windows, "noise has collapsed"), (embeddings, "learned on those alone")]
)
def test_under_a_stated_prior_the_collapse_is_reported_and_the_cure_works(make, said):
    rows = 200
    net, x, y = seeded(make, rows)
    model = bn.BNN(net, bn.nn.Gaussian(), bn.nn.NormalPrior())
    with pytest.warns(bn.errors.ConvergenceWarning, match=f"{said}.*validation rows"):
        posterior = bn.fit(model, x[:rows], y[:rows], method="map", seed=0, progress=False)
    assert coverage(posterior.predict(x[rows:]), y[rows:]) < 0.6
    held_out = x[rows : 2 * rows], y[rows : 2 * rows]
    posterior = fit(model, x[:rows], y[:rows], method="map", validation=held_out)
    assert coverage(posterior.predict(x[2 * rows :]), y[2 * rows :]) > 0.8


def test_swag_that_trains_on_past_its_validation_rows_is_reported():
    net, x, y = seeded(embeddings, 200)
    model, held_out = bn.BNN(net, bn.nn.Gaussian(), bn.nn.NormalPrior()), (x[200:400], y[200:400])
    with pytest.warns(bn.errors.ConvergenceWarning, match="of the validation rows"):
        posterior = bn.fit(
            model, x[:200], y[:200], method="swag", validation=held_out, seed=0, progress=False
        )
    assert coverage(posterior.predict(x[400:]), y[400:]) < 0.75


def test_validation_rows_with_no_label_are_no_misses():
    rng = np.random.default_rng(0)
    tokens = rng.integers(6, size=(200, 1))
    labels = np.where(rng.random(200) < 0.4, -100, tokens[:, 0])
    net = seeded(lambda: nn.Sequential(nn.Embedding(6, 8), nn.Flatten(), nn.Linear(8, 6)))
    model = bn.BNN(net, bn.nn.Categorical(ignore_index=-100))
    options = {"method": bn.infer.MAP(steps=500), "validation": (tokens, labels), "patience": 100}
    table = fit(model, tokens, tokens[:, 0], **options).check().table
    assert abs(table.value["overconfidence on validation rows"]) < 0.1
