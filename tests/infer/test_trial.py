"""Tables too large to be tuned as a matter of course, on which a trial decides."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.infer import copies
from bayesnets.model.inputs import Batch
from tests.problems import fit, seeded

ROWS, COLUMNS = 12_500, 100


@pytest.fixture(scope="module")
def wide():
    """Inputs, a signal in a few of their columns, and noisy labels."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS + 4000, COLUMNS)).astype("float32")
    signal = x[:, :4] @ [0.7, -0.5, 0.4, 0.3]
    return x, signal, (rng.logistic(size=len(x)) < signal).astype("float32")


def model(likelihood, columns=COLUMNS, hidden=(32, 32), **options):
    net = seeded(bn.nn.MLP, columns, hidden, 1, dropout=options.pop("dropout", 0.0))
    return bn.BNN(net, likelihood, **options)


def loss_over_a_lines(posterior, x, y, rows=ROWS):
    line = LogisticRegression().fit(x[:rows], y[:rows]).predict_proba(x[ROWS:])
    return -posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean() / log_loss(y[ROWS:], line)


@pytest.mark.parametrize(
    "name", ["auto", "laplace", "dropout", "swag", "svi", "ivon", "epinet", "hypermodel"]
)
def test_many_noisy_labels_are_not_learned_by_heart(wide, name):
    x, _, y = wide
    classifier = model(bn.nn.Bernoulli(), dropout=0.05 * (name == "dropout"))
    posterior = fit(classifier, x[:ROWS], y[:ROWS], method=name)
    assert loss_over_a_lines(posterior, x, y) < 1.03


def test_nor_with_more_than_three_rows_for_each_weight(wide):
    x, _, y = wide
    posterior = fit(model(bn.nn.Bernoulli(), hidden=(16,)), x[:5500], y[:5500], method="laplace")
    assert loss_over_a_lines(posterior, x, y, 5500) < 1.03


def test_nor_if_one_class_is_rare(wide):
    x, signal, _ = wide
    y = (np.random.default_rng(1).logistic(size=len(x)) < signal - 4.5).astype("float32")
    posterior = fit(model(bn.nn.Bernoulli()), x[:ROWS], y[:ROWS], method="laplace")
    assert loss_over_a_lines(posterior, x, y) < 1.03


def test_nor_from_a_loader(wide):
    x, _, y = wide
    rows = TensorDataset(torch.tensor(x[:ROWS]), torch.tensor(y[:ROWS]))
    posterior = fit(model(bn.nn.Bernoulli()), DataLoader(rows, 128, shuffle=True), method="swag")
    assert loss_over_a_lines(posterior, x, y) < 1.03


def test_copies_do_not_vouch_for_each_other_in_the_trial(wide):
    x, _, y = wide
    taken = np.arange(ROWS) % (ROWS // 4)
    posterior = fit(model(bn.nn.Bernoulli()), x[taken], y[taken], method="laplace")
    assert loss_over_a_lines(posterior, x, y, ROWS // 4) < 1.03


def test_a_wide_regression_keeps_its_noise(wide):
    x, signal, _ = wide
    y = signal + np.random.default_rng(1).normal(size=len(x))
    regression = model(bn.nn.Gaussian(), hidden=(64, 64))
    pred = fit(regression, x[:ROWS], y[:ROWS], method="ensemble", rescale=True).predict(x[ROWS:])
    lower, upper = pred.interval(0.9)
    assert np.mean((lower < y[ROWS:]) & (y[ROWS:] < upper)) == pytest.approx(0.9, abs=0.025)
    assert pred.log_prob(y[ROWS:]).mean() > stats.norm.logpdf(y, signal)[ROWS:].mean() - 0.05


def test_a_fit_that_does_not_overfit_is_left_untuned(wide):
    x = wide[0][:, :3]
    signal = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]
    y = signal + 0.1 * np.random.default_rng(1).normal(size=len(x))
    posterior = fit(model(bn.nn.Gaussian(), 3), x[:ROWS], y[:ROWS], method="ensemble")
    assert posterior.info["trial_overfitting"] < 0.05
    assert "data_weight" not in posterior.info
    score = posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean()
    assert score > stats.norm.logpdf(y, signal, 0.1)[ROWS:].mean() - 0.15


def test_a_stated_prior_gets_no_trial_and_its_small_noise_is_doubted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 300))
    y = 0.7 * (x[:, 0] + rng.normal(size=ROWS))
    regression = model(bn.nn.Gaussian(), 300, (64, 64), prior=bn.nn.NormalPrior())
    with pytest.raises(bn.errors.ConvergenceWarning, match="learned on those alone"):
        fit(regression, x, y, method="map")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.sampled_from([-1.0, -0.0, 0.0, 0.5, 1.0, 2.0])] * 3), min_size=1))
def test_rows_share_a_fingerprint_just_if_they_are_equal(rows):
    table = torch.tensor(rows)
    found = copies.fingerprints(table[:, :2], table[:, 2])
    assert (found[:, None] == found).equal((table[:, None] == table).all(2))


def test_a_large_table_finds_the_same_copies(monkeypatch):
    x = seeded(torch.randn, 40, 5)[torch.arange(100) % 40]
    rows = Batch.of(x, torch.zeros(100), torch.float32)
    monkeypatch.setattr(copies, "_MOST_JOINED", 100)
    places = copies.places_of(rows)
    assert (places[:, None] == places).equal((x[:, None] == x).all(2))


def by_hand(x, y=None):
    first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([COLUMNS, 32]).to_event(2))
    last = pyro.sample("last", dist.Normal(0.0, 1.0).expand([32]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=(x @ first).tanh() @ last), obs=y)


@pytest.mark.parametrize(
    ("stated", "options"),
    [
        (model(bn.nn.Bernoulli(), prior=bn.nn.NormalPrior()), {"method": "ensemble"}),
        (model(bn.nn.Bernoulli()), {"method": "laplace", "tune": False}),
        (model(bn.nn.Bernoulli()), {"method": "map"}),
        (by_hand, {"method": "map"}),
    ],
)
def test_untuned_they_are_learned_by_heart_and_the_fit_says_so(wide, stated, options):
    x, _, y = wide
    with pytest.warns(bn.errors.ConvergenceWarning, match="by heart.*in a trial"):
        posterior = bn.fit(stated, x[:6000], y[:6000], seed=0, progress=False, **options)
    assert loss_over_a_lines(posterior, x, y, 6000) > 1.2


def test_a_network_that_truly_beats_the_kernel_is_cleared_by_its_trial(wide):
    x = wide[0][:, :30]
    y = (np.random.default_rng(1).logistic(size=len(x)) < 8 * x[:, 0] * x[:, 1]).astype("float32")
    posterior = fit(model(bn.nn.Bernoulli(), 30), x[:ROWS], y[:ROWS], method="map")
    assert posterior.check().table.ok["overfitting in a trial"]
    best = np.log(stats.logistic.cdf(8 * x[:, 0] * x[:, 1] * (2 * y - 1)))[ROWS:].mean()
    assert posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean() > best - 0.05
