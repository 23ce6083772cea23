"""Which models count as networks. The others are whitened, and each of their sites is checked."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout

import bayesnets as bn
from tests.problems import fit, method, seeded

X = np.random.default_rng(0).normal(size=(20, 4))
MEANS = {
    "a layer": (True, lambda x, w, v: (x @ w).tanh() @ v),
    "a layer, summed": (True, lambda x, w, v: ((x @ w).relu() * v).sum(-1)),
    "a layer, reshaped": (True, lambda x, w, v: dropout((x @ w).relu(), 0.0).flatten(1) @ v),
    "a layer, by einsum": (True, lambda x, w, v: torch.einsum("nh,h->n", (x @ w).tanh(), v)),
    "a layer, in place": (True, lambda x, w, v: (x @ w).relu_() @ v),
    "a layer, by rows": (True, lambda x, w, v: torch.vmap(lambda r: (r @ w).tanh().dot(v))(x)),
    "a layer on one column": (True, lambda x, w, v: (x[:, :1] * w[0] + w[1]).tanh() @ v),
    "saturating channels": (False, lambda x, w, v: (v * (w[0] * x).tanh()).sum(-1)),
    "learned knots": (False, lambda x, w, v: (x[:, :1] - w[0]).relu() @ v),
    "hinges in the data": (False, lambda x, w, v: x.relu() @ v + x @ w[0]),
    "a bounded coefficient": (False, lambda x, w, v: v[0].tanh() * (x @ w[0])),
    "a saturating dose": (False, lambda x, w, v: v[0] * (v[1] * x[:, 0]).tanh() + x @ w[0]),
    "a link": (False, lambda x, w, v: (x @ w @ v).relu()),
}


@pytest.mark.parametrize("name", MEANS)
def test_an_activation_makes_a_network_only_if_its_units_are_learned_and_then_mixed(name):
    is_network, mean = MEANS[name]

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([4, 4]).to_event(2))
        v = pyro.sample("v", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean(x, w, v), 1.0), obs=y)

    chains = method("hmc", chains=2, warmup=10, draws=30, leapfrogs=2)
    checks = fit(model, X, X[:, 0], method=chains, engine="eager").check().table.index
    assert ("R-hat of 'v'" not in checks) == is_network


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("layers", [[nn.Tanh], [Sine, lambda: nn.Linear(4, 4)]])
def test_the_layers_of_a_registered_module_are_seen(layers):
    base = seeded(lambda: nn.Sequential(nn.Linear(4, 4), *(make() for make in layers)))

    def model(x, y=None):
        v = pyro.sample("v", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.module("base", base)(x) @ v, 1.0), obs=y)

    chains = method("hmc", chains=2, warmup=10, draws=30, leapfrogs=2)
    assert "R-hat of 'v'" not in fit(model, X, X[:, 0], method=chains).check().table.index


def test_a_hinge_in_calendar_years_gets_its_exact_posterior():
    rng = np.random.default_rng(0)
    x = np.c_[2010 + 6 * rng.normal(size=300), rng.normal(size=(300, 9))]
    y = 0.05 * (x[:, 0] - 2010) + 0.1 * (x[:, 0] - 2012).clip(0) + rng.normal(size=300)

    def design(x):
        return torch.cat([torch.ones_like(x[:, :1]), (x[:, :1] - 2012).relu(), x], 1)

    def model(x, y=None):
        slopes = pyro.sample("slopes", dist.Normal(0.0, 100.0).expand([12]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(design(x) @ slopes, 1.0), obs=y)

    columns = design(torch.tensor(x)).numpy()
    covariance = np.linalg.inv(columns.T @ columns + np.eye(12) / 100**2)
    mean, sd = covariance @ columns.T @ y, np.sqrt(covariance.diagonal())
    draws = np.asarray(fit(model, x, y).draws["slopes"])
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.2)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.15)


def test_a_small_layer_beside_many_positive_effects_is_sampled():
    rng, layer = np.random.default_rng(0), seeded(nn.Linear, 1, 1)
    x = {"dose": rng.normal(size=(1600, 1)), "group": np.arange(1600) % 400}
    y = rng.poisson(rng.gamma(3, 1 / 3, 400)[x["group"]] * np.exp(0.3 * x["dose"][:, 0]))

    def frailty(x, y=None):
        with pyro.plate("groups", 400):
            effect = pyro.sample("effect", dist.Gamma(3.0, 3.0))
        rate = pyro.module("layer", layer)(x["dose"])[:, 0].exp() * effect[x["group"]]
        with pyro.plate("rows", len(rate)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    posterior = fit(frailty, x, y)
    exposure = np.bincount(x["group"], np.exp(0.3 * x["dose"][:, 0]))
    sd = np.sqrt(3 + np.bincount(x["group"], y)) / (3 + exposure)  # of the conjugate Gamma
    np.testing.assert_allclose(np.asarray(posterior.draws["effect"]).std(0), sd, rtol=0.2)


def test_a_layer_and_an_embedding_side_by_side_are_a_linear_model():
    class Intercepts(nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes, self.intercepts = nn.Linear(2, 1, bias=False), nn.Embedding(20, 1)

        def forward(self, x):
            return self.slopes(x["columns"]) + self.intercepts(x["group"])

    rng = np.random.default_rng(0)
    x = {"columns": rng.normal(size=(200, 2)) * [1, 500], "group": np.arange(200) % 20}
    design = np.c_[x["columns"], np.eye(20)[x["group"]]]
    y = design @ np.r_[1, 0.01, rng.normal(size=20)] + rng.normal(size=200)
    model = bn.BNN(seeded(Intercepts), bn.nn.Gaussian(1.0), bn.nn.NormalPrior(1.0))
    draws = np.asarray(fit(model, x, y).draws["slopes.weight"])[:, 0]
    covariance = np.linalg.inv(design.T @ design + np.eye(22))
    mean, sd = (covariance @ design.T @ y)[:2], np.sqrt(covariance.diagonal())[:2]
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.2)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.15)


@pytest.mark.parametrize("is_centred", [True, False])
def test_the_scale_of_group_effects_beside_a_network_does_not_collapse(is_centred):
    rng, net = np.random.default_rng(0), seeded(bn.nn.MLP, 2, (6,), 1)
    x = {"columns": rng.normal(size=(4000, 2)), "group": np.arange(4000) % 1000}
    y = np.sin(x["columns"][:, 0]) + rng.normal(0, 0.3, 1000)[x["group"]] + rng.normal(0, 0.5, 4000)

    def mixed(x, y=None):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        prior = dist.Normal(torch.zeros(1000), scale if is_centred else 1.0)
        effect = pyro.sample("effect", prior.to_event(1)) * (1.0 if is_centred else scale)
        mean = pyro.module("net", net)(x["columns"])[:, 0] + effect[x["group"]]
        with pyro.plate("rows", len(mean)):
            pyro.sample("y", dist.Normal(mean, 0.5), obs=y)

    assert float(fit(mixed, x, y).draws["scale"].mean()) == pytest.approx(0.3, abs=0.04)
