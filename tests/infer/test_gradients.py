"""A site that the gradient misses is named before the run, and no other is."""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad"),
    pytest.mark.filterwarnings("ignore::bayesnets.errors.EagerFallbackWarning"),
]

X = torch.linspace(-2, 2, 200)
Y = 1 + 2 * X + torch.randn(200, generator=torch.Generator().manual_seed(0))
BRIEF = bn.infer.MAP(steps=1)


def line(parameters):
    def model(x, y=None):
        a, b = (pyro.sample(name, dist.Normal(0.0, 3.0)) for name in "ab")
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(*parameters(x, a, b)), obs=y)

    return model


def told(model, x=X, y=Y, method=BRIEF):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = bn.fit(model, x, y, method=method, seed=0, engine="eager")
    found = [str(w.message) for w in caught if "density depends on the sites" in str(w.message)]
    assert len(found) <= 1
    assert all(text in posterior.check().problems for text in found)
    return "".join(found)


@pytest.mark.parametrize(
    ("parameters", "sites"),
    [
        (lambda x, a, b: (a * x, math.exp(b)), "['b']"),
        (lambda x, a, b: (torch.tensor([a, b])[0] + torch.tensor([a, b])[1] * x, 1), "['a', 'b']"),
        (lambda x, a, b: (a + b.item() * x, 1.0), "['b']"),
        (lambda x, a, b: (a.detach() + b * x, 1.0), "['a']"),
        (lambda x, a, b: (a + float(np.sin(b.detach().numpy())) * x, 1.0), "['b']"),
        (lambda x, a, b: (a * x + 3 * math.exp(b), b.exp()), "['b']"),  # only one use is cut
    ],
)
def test_a_cut_gradient_is_named(parameters, sites):
    message = told(line(parameters))
    assert f"sites {sites}, but its gradient" in message
    assert "torch.stack" in message


def test_the_warning_comes_before_the_run():
    endless = bn.infer.NUTS(draws=100_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        with pytest.raises(ConvergenceWarning, match=r"\['b'\].*very slow"):
            bn.fit(line(lambda x, a, b: (a * x, math.exp(b))), X, Y, method=endless)


def test_a_cut_in_a_prior_or_in_one_entry_is_named():
    def model(x, y):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        w = pyro.sample("w", dist.Normal(torch.zeros(2), float(spread)).to_event(1))
        pyro.sample("y", dist.Normal(w[0] * x, w[1].detach().exp()).to_event(1), obs=y)

    assert "['w', 'spread']" in told(model)


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_a_hard_change_point_is_named_unless_the_sampler_can_reject(unit):
    def model(x, y=None):
        at = pyro.sample("at", dist.Normal(0.0, unit))
        step = pyro.sample("step", dist.Normal(0.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(step * (x > at), 1.0), obs=y)

    assert "['at'] only in steps" in told(model, unit * X)
    assert not told(model, unit * X, method=bn.infer.HMC(chains=1, warmup=2, draws=4, leapfrogs=2))


@pytest.mark.parametrize(
    "parameters",
    [
        lambda x, a, b: (a * x, 1.0),  # b is unused
        lambda x, a, b: (a + (b if b.item() > 0 else 3 * b) * x, 1.0),
        lambda x, a, b: (a * x + (b - 4).relu(), 1.0),
        lambda x, a, b: (a * x + (b - 2).clamp(-0.01, 0.01) * 100, 1.0),
        lambda x, a, b: (a * x + b + (b.round() - b).detach(), 1.0),
        lambda x, a, b: (a * torch.sigmoid(20 * (x - b)), 1.0),
        lambda x, a, b: (1e6 + a + 1e4 * b * x + 0 * float(a), 1.0),
    ],
)
def test_a_sound_gradient_raises_no_alarm(parameters):
    assert not told(line(parameters))


class Network(nn.Module):
    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.between = nn.Linear(1, 4), nn.Linear(4, 1), between
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.last(self.between(self.first(x)))


@pytest.mark.parametrize(
    "between",
    [
        lambda h: (h - 3).relu(),
        lambda h: h + (h.sign() - h).detach(),
        lambda h: (h - h.amax(1, keepdim=True).detach()).softmax(1),
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)),
    ],
)
def test_an_ordinary_network_raises_no_alarm(between):
    net = Network(between)
    nn.init.zeros_(net.last.weight)
    assert not told(bn.BNN(net, bn.nn.Gaussian()), X[:, None])


def test_a_detached_layer_is_named_only_if_a_prior_would_take_it_over():
    net = Network(torch.detach)
    assert "['first.weight', 'first.bias']" in told(bn.BNN(net, bn.nn.Gaussian()), X[:, None])
    assert not told(bn.BNN(net, bn.nn.Gaussian(), bayesian=["last"]), X[:, None])
