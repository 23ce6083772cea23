"""``method="auto"``: what it picks, and that the pick then serves the model."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.infer.choice import Choice
from tests.problems import Groups, brief, fit, seeded, small_bnn, wavy

pytestmark = pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
X, Y = (torch.tensor(a).float() for a in wavy(40))
LABELS = {"y": (X[:, 0] > 0).long()}


@pytest.fixture
def briefly(monkeypatch):
    """Run whatever is picked, but for a few steps only."""
    pick = Choice.method
    monkeypatch.setattr(Choice, "method", lambda self: brief(pick(self).name))


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 1).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def level(x, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def shrunk(x, y=None):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    w = pyro.sample("w", dist.Normal(torch.zeros(2), scale).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def by_hand(x, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(2, 8), 1).to_event(2))
    v = pyro.sample("v", dist.Normal(torch.zeros(8), 1).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x @ w).tanh() @ v, 0.5), obs=y)


def random_effects(x, y=None):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0, scale)), 0.5), obs=y)


def noisy(x, y=None):
    line(x + 0.01 * torch.randn_like(x), y)


def no_prior(x, y=None):
    w = pyro.param("w", torch.zeros(2))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def many_columns():
    w = pyro.sample("w", dist.Normal(torch.zeros(6000), 1).to_event(1))
    pyro.sample("y", dist.Normal(torch.eye(3500, 6000) @ w, 1.0).to_event(1), obs=torch.zeros(3500))


def indexed(x, y=None):
    no_prior(x + bn.nn.epistemic_index(2), y)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.abs().max() < 1e6 else x / 2


def network(*layers, **options):
    net = seeded(lambda: nn.Sequential(nn.Linear(2, 8), nn.Tanh(), *layers, nn.Linear(8, 1)))
    return bn.BNN(net, bn.nn.Gaussian(), **options)


def wide():
    return bn.BNN(seeded(bn.nn.MLP, 2, (300, 300), 1), bn.nn.Gaussian())


def classifier(**options):
    return bn.BNN(seeded(bn.nn.MLP, 2, (8,), 2), bn.nn.Categorical(), **options)


def loader(x=X, y=Y):
    return {"x": DataLoader(TensorDataset(x, y), batch_size=len(x) // 2), "y": None}


def rows(n):
    return dict(zip("xy", (torch.tensor(a).float() for a in wavy(n)), strict=True))


def given(*args):
    return {"x": None, "y": None, "args": args}


CASES = {
    "a line": (line, {}, "nuts"),
    "a linear module": (bn.BNN(nn.Linear(2, 1), bn.nn.Gaussian()), {}, "nuts"),
    "a latent for each row": (random_effects, {}, "nuts"),
    "thousands of groups": (Groups.of(6000).model, given(), "mclmc"),
    "thousands of columns, outside the arguments": (many_columns, given(), "svi"),
    "a line, with validation": (line, {"validation": (X, Y)}, "mclmc"),
    "one latent, with validation": (level, {"validation": (X, Y)}, "laplace"),
    "a line, from a loader": (line, loader(), "laplace"),
    "noise of its own": (noisy, {}, "svi"),
    "no prior": (no_prior, {}, "map"),
    "an index": (indexed, {}, "enn"),
    "a small network": (network(), {}, "mclmc"),
    "a small classifier": (classifier(), LABELS, "ensemble"),
    "a small classifier, in raw units": (classifier(), LABELS | {"rescale": True}, "ensemble"),
    "a classifier that is not to be tuned": (classifier(), LABELS | {"tune": False}, "mclmc"),
    "a classifier with a stated prior": (classifier(prior=bn.nn.NormalPrior()), LABELS, "mclmc"),
    "a network written by hand": (by_hand, {}, "mclmc"),
    "a network, given args": (by_hand, given(X, Y), "mclmc"),
    "a network, given args of many rows": (by_hand, given(*rows(1000).values()), "mclmc"),
    "a network with no prior": (network(prior=lambda *_: None), {}, "ensemble"),
    "a network, eagerly": (network(), {"engine": "eager"}, "laplace"),
    "a network that cannot be compiled": (network(Branching()), {}, "laplace"),
    "batch norm": (network(nn.BatchNorm1d(8)), {}, "laplace"),
    "a wide network": (wide(), {}, "laplace"),
    "a wide network on many rows": (wide(), rows(3000), "ensemble"),
    "a loader of many rows": (network(), loader(**rows(3000)), "ensemble"),
    "a wide layer on many rows": (
        bn.BNN(seeded(nn.Linear, 400, 1), bn.nn.Gaussian()),
        {"x": torch.eye(400).repeat(6, 1), "y": torch.linspace(-1, 1, 2400), "engine": "eager"},
        "laplace",
    ),
    "a trained network": (network(), {"init": "trained"}, "laplace"),
    "a learned prior scale": (shrunk, loader(), "svi"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_pick_serves_the_model(case, briefly):
    model, options, expected = CASES[case]
    assert bn.fit(model, **{"x": X, "y": Y, "seed": 0} | options).method == expected


def test_the_default_classifier_of_a_rare_event_is_within_a_tenth_of_logistic_regression():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2300, 10, generator=generator)
    y = torch.bernoulli((x[:, 0] - 0.5 * x[:, 1] - 3).sigmoid(), generator=generator).long()
    peer = GridSearchCV(LogisticRegression(), {"C": np.logspace(-4, 4, 13)}, scoring="neg_log_loss")
    score = peer.fit(x[:300].numpy(), y[:300].numpy()).score(x[300:].numpy(), y[300:].numpy())
    model = bn.BNN(seeded(bn.nn.MLP, 10, (32, 32), 2), bn.nn.Categorical())
    pred = bn.fit(model, x[:300], y[:300], seed=0, progress=False).predict(x[300:])
    assert pred.log_prob(y[300:]).mean() / score < 1.1


def test_a_warm_start_keeps_a_method_that_serves_growing_data(briefly):
    model = small_bnn()
    for before, after in [("svi", "svi"), ("hmc", "laplace")]:
        earlier = fit(model, X, Y, method=brief(before))
        assert bn.fit(model, X, Y, init=earlier, engine="eager").method == after


def test_a_general_model_still_refuses_what_tells_rows_apart():
    with pytest.raises(ValueError, match="validation needs a model"):
        bn.fit(random_effects, X, Y, validation=(X, Y))
