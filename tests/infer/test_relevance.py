import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import bayesnets as bn
from bayesnets.infer.tuning.relevance import by_least_squares, by_logistic_regression, relevances
from tests.problems import fit, method, seeded


def relevances_of(x, y, weights=None):
    weights = np.ones(len(x)) if weights is None else weights
    counts = np.broadcast_to(weights[:, None], y.shape)
    return relevances(*tensors(x, y, counts)).numpy()


def tensors(*arrays):
    return [torch.tensor(np.array(each, float)) for each in arrays]


def peak_of_prior(slopes, df):
    # Variances integrated out of Normal slopes leave Student's t, whose scale is the common one.
    common = optimize.minimize_scalar(
        lambda v: -stats.t.logpdf(slopes, df, scale=v**0.5).sum(), bounds=(0.01, 9)
    ).x
    return (df * common + slopes**2) / (df + 1)


def test_known_slopes_give_the_variances_at_which_their_prior_peaks():
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(200_000, 4)), np.array([2.0, -1.0, 0.7, 0.5])
    y = x @ slopes + rng.normal(size=len(x))
    found = by_least_squares(*tensors(x, y[:, None], np.ones(len(x))))
    np.testing.assert_allclose(found, peak_of_prior(slopes / y.std(), 2), rtol=0.03)

    labels = stats.logistic.cdf(x[:50_000] @ slopes - 1)[None]
    found = by_logistic_regression(*tensors(x[:50_000], labels, np.ones_like(labels)))
    np.testing.assert_allclose(found, peak_of_prior(slopes, 1), rtol=0.01)


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_weights_count_as_repeats_and_units_do_not_count(seed, classes):
    rng = np.random.default_rng(seed)
    x, repeats = rng.standard_t(3, (60, 5)), rng.integers(3, size=60)
    y = np.eye(classes)[(x[:, :classes] + rng.normal(size=(60, classes))).argmax(1)]
    moved = rng.normal(size=5) + x * 10 ** rng.uniform(-3, 3, 5)
    repeated = relevances_of(x.repeat(repeats, 0), y.repeat(repeats, 0))
    np.testing.assert_allclose(relevances_of(moved, y, repeats), repeated, rtol=1e-6)


def test_labels_that_are_all_alike_favour_no_column():
    x = np.random.default_rng(0).normal(size=(80, 3))
    np.testing.assert_allclose(relevances_of(x, np.ones((80, 1))), 1, rtol=0.01)


def table(signal, columns, rows=120):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows + 3000, columns))
    truth = stats.logistic.cdf(signal(x))
    return x[:rows], (rng.random(rows) < truth[:rows]).astype(int), x[rows:], truth[rows:]


def expected_loss(probs, truth):
    return -np.mean(truth * np.log(probs[:, 1]) + (1 - truth) * np.log(probs[:, 0]))


def ridge():
    return GridSearchCV(LogisticRegression(), {"C": np.logspace(-2, 2, 9)}, scoring="neg_log_loss")


def classifier(columns):
    return bn.BNN(seeded(bn.nn.MLP, columns, (32, 32), 2), bn.nn.Categorical())


@pytest.mark.parametrize("name", ["ensemble", "laplace", "svi", "sghmc", "epinet", "hypermodel"])
def test_one_decisive_column_among_many_is_found(name):
    x, y, new, truth = table(lambda x: 5 * x[:, 3], 20)
    probs = fit(classifier(20), x, y, method=name).predict(new).probs
    peer = ridge().fit(x, y).predict_proba(new)
    assert expected_loss(probs, truth) < 0.9 * expected_loss(peer, truth)


@pytest.mark.parametrize("repeats", [1, 3])
def test_no_column_of_noise_is_taken_for_a_signal(repeats):
    x, y, new, truth = table(lambda x: 0 * x[:, 0], 60, rows=70)
    posterior = fit(classifier(60), x.repeat(repeats, 0), y.repeat(repeats), method="ensemble")
    assert expected_loss(posterior.predict(new).probs, truth) < 1.06 * np.log(2)


def test_a_column_that_splits_the_classes_is_told_from_those_that_follow_them():
    rng = np.random.default_rng(0)
    cause = rng.standard_t(2, 3150)
    truth = stats.logistic.cdf(12 * cause)
    y = (rng.random(3150) < truth).astype(int)
    x = np.c_[cause, y[:, None] + 0.6 * rng.normal(size=(3150, 2)), rng.normal(size=(3150, 6))]
    x = (x - x[:150].mean(0)) / x[:150].std(0)
    assert relevances_of(x[:150], y[:150, None]).argmax() == 0
    probs = fit(classifier(9), x[:150], y[:150], method="ensemble").predict(x[150:]).probs
    peer = ridge().fit(x[:150], y[:150]).predict_proba(x[150:])
    assert log_loss(y[150:], probs) < 0.9 * log_loss(y[150:], peer)


def test_an_interaction_is_learned_beside_a_strong_column():
    x, y, new, truth = table(lambda x: 3 * x[:, 0] + 4 * x[:, 1] * x[:, 2], 3, rows=250)
    probs = fit(classifier(3), x, y, method="ensemble").predict(new).probs
    linear = ridge().fit(x, y).predict_proba(new)
    assert expected_loss(probs, truth) < 0.8 * expected_loss(linear, truth)


class Reversed(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.last = torch.nn.Linear(6, 16), torch.nn.Linear(16, outputs)

    def forward(self, x):
        return self.last(self.first(x.flip(1)).tanh())


@pytest.mark.parametrize("labels", ["hard", "soft", "padded", "several"])
def test_the_widest_prior_is_on_the_decisive_column_as_the_layer_reads_it(labels):
    x, y, *_ = table(lambda x: 4 * x[:, 1], 6)
    is_missing = np.arange(len(y)) % 5 == 0
    likelihood, y = {
        "hard": (bn.nn.Categorical(), y),
        "soft": (bn.nn.Categorical(), 0.1 + 0.8 * np.eye(2)[y]),
        "padded": (bn.nn.Categorical(ignore_index=-1), np.where(is_missing, -1, y)),
        "several": (bn.nn.Bernoulli(), np.c_[np.where(is_missing, np.nan, y), x[:, 1] > 1]),
    }[labels]
    model = bn.BNN(seeded(Reversed, 2), likelihood)
    posterior = fit(model, x, y, method=method("laplace", steps=500))
    spreads = posterior.binding.result.prior_centres["first.weight.spread"]
    assert spreads[4] > 2 * np.delete(spreads.numpy(), 4).max()
