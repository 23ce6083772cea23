"""Networks in which some weights have no prior, and so could learn their rows by heart."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import bayesnets as bn
from tests.problems import fit, method, seeded

ROWS = 80
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS + 1000, 4))
SIGNAL = np.sin(X[:, 0]) + 0.5 * X[:, 1]
Y = SIGNAL + 0.4 * RNG.normal(size=len(X))
BEST = stats.norm.logpdf(Y, SIGNAL, 0.4)[ROWS:].mean()
CHAINS = method("mclmc", chains=2, warmup=400, draws=50, thin=4)


def last_layer(inputs=4):
    return bn.BNN(seeded(bn.nn.MLP, inputs, (32, 32), 1), bn.nn.Gaussian(), bayesian="last")


@pytest.mark.parametrize("chosen", ["auto", "laplace", "svi", "ivon", "swag", CHAINS], ids=str)
def test_the_layers_below_a_bayesian_last_one_do_not_overfit(chosen):
    is_chain = chosen is CHAINS  # whose noise is that of the training rows
    pred = fit(last_layer(), X[:ROWS], Y[:ROWS], method=chosen).predict(X[ROWS:])
    assert pred.log_prob(Y[ROWS:]).mean() > BEST - (0.4 if is_chain else 0.25)
    assert (0.75 if is_chain else 0.8) < bn.analysis.interval_coverage(pred, Y[ROWS:]) < 0.95


def test_chains_warn_where_even_tuned_layers_fit_their_rows_far_better_than_others():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1060, 6))
    y = x[:, 0] * x[:, 1] + x[:, 2] + 0.1 * rng.normal(size=1060)
    with pytest.warns(bn.errors.ConvergenceWarning, match="weights without a prior"):
        posterior = bn.fit(last_layer(6), x[:60], y[:60], method=CHAINS, seed=0, progress=False)
    assert bn.analysis.interval_coverage(posterior.predict(x[60:]), y[60:]) < 0.75
    assert posterior.info["data_weight_of_points"] > 1


@pytest.mark.parametrize("has_classes", [False, True])
def test_chains_under_a_hand_written_head_are_checked_for_overfitting(has_classes):
    base = seeded(lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()))

    def model(x, y=None):
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([32]).to_event(1))
        output = pyro.module("base", base)(x) @ weights
        if has_classes:
            likelihood = dist.Bernoulli(logits=output)
        else:
            likelihood = dist.Normal(output, pyro.sample("noise", dist.HalfNormal(1.0)))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood, obs=y)

    y = 1.0 * (Y > 0) if has_classes else Y
    said = "by heart" if has_classes else "give every unknown a prior"
    with pytest.warns(bn.errors.ConvergenceWarning, match=said):
        posterior = bn.fit(model, X[:ROWS], y[:ROWS], method=CHAINS, seed=0, progress=False)
    assert posterior.predict(X[ROWS:]).log_prob(y[ROWS:]).mean() < np.log(0.5)


def overfitted(y, loss, outputs=1):
    net = seeded(bn.nn.MLP, 4, (48, 48), outputs)
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(600):
        optimiser.zero_grad()
        loss(net(torch.tensor(X[:ROWS]).float()).squeeze(1), y).backward()
        optimiser.step()
    return net


def test_a_frozen_base_that_has_learned_the_same_rows_is_warned_of():
    net = overfitted(torch.tensor(Y[:ROWS]).float(), nn.MSELoss())
    for weight in list(net.parameters())[:-2]:
        weight.requires_grad_(False)
    model = bn.BNN(net, bn.nn.Gaussian())
    with pytest.warns(bn.errors.ConvergenceWarning, match="noise has collapsed"):
        posterior = bn.fit(model, X[:ROWS], Y[:ROWS], method=CHAINS, seed=0, progress=False)
    assert bn.analysis.interval_coverage(posterior.predict(X[ROWS:]), Y[ROWS:]) < 0.6


def test_the_centres_of_a_tuned_prior_are_no_frozen_layers():
    model = bn.BNN(seeded(bn.nn.MLP, 4, (16,), 1), bn.nn.Bernoulli())
    posterior = fit(model, X[:ROWS], 1.0 * (Y[:ROWS] > 0), method=CHAINS)
    assert "prior_spread" in posterior.info
    assert "error rate that is not admitted" not in posterior.check().table.index


def test_a_trained_classifier_is_checked_though_its_fit_takes_no_step():
    labels = 1 * (Y + np.random.default_rng(1).normal(size=len(Y)) > 0)
    net = overfitted(torch.tensor(labels[:ROWS]), nn.CrossEntropyLoss(), 2)
    model = bn.BNN(net, bn.nn.Categorical())
    with pytest.warns(bn.errors.ConvergenceWarning, match="by heart"):
        posterior = bn.fit(model, X[:ROWS], labels[:ROWS], init="trained", seed=0, progress=False)
    assert posterior.predict(X[ROWS:]).log_prob(labels[ROWS:]).mean() < np.log(0.5)


class Bell(dist.TorchDistribution):
    """A Normal that does not state its support."""

    def __init__(self, mean, noise):
        self.normal = dist.Normal(mean, noise)
        super().__init__(mean.shape, validate_args=False)

    def log_prob(self, value):
        return self.normal.log_prob(value)


@pytest.mark.parametrize("is_general", [False, True])
def test_where_no_simple_model_applies_the_weights_without_a_prior_are_counted(is_general):
    net, group = seeded(bn.nn.MLP, 4, (32, 32), 1), np.arange(ROWS) % 5

    def mixed(columns, group, y=None):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        mean = pyro.module("net", net)(columns)[:, 0] + effect[group]
        with pyro.plate("rows", len(mean)):
            pyro.sample("y", (Bell if is_general else dist.Normal)(mean, noise), obs=y)

    def by_rows(x, y=None):
        mixed(**x, y=y)

    data = {"x": {"columns": X[:ROWS], "group": group}, "y": Y[:ROWS]}
    model, data = (mixed, {"args": (X[:ROWS], group, Y[:ROWS])}) if is_general else (by_rows, data)
    with pytest.warns(bn.errors.ConvergenceWarning, match="1,249 weights have no prior, for 80 "):
        posterior = bn.fit(model, **data, method="svi", seed=0, progress=False)
    assert posterior.draws["noise"].mean() < 0.2  # the truth is 0.4
