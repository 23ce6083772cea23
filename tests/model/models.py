"""Varied models, as users write them. Each entry makes a model and rows for it."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import bayesnets as bn

RNG = np.random.default_rng(0)
N = 24
X, Y = RNG.normal(size=(N, 3)), RNG.normal(size=N)
LABELS, COUNTS = RNG.integers(3, size=N), RNG.poisson(3, size=N)
IMAGES, TOKENS = RNG.normal(size=(N, 1, 6, 6)), RNG.integers(9, size=(N, 5))


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def observe(distribution, x, y):
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", distribution, obs=y)


def horseshoe(x, y=None):
    local = pyro.sample("local", dist.HalfCauchy(torch.ones(3)).to_event(1))
    weights = pyro.deterministic(
        "weights", normal("unit", 3) * local * pyro.sample("overall", dist.HalfCauchy(0.1))
    )
    observe(dist.Normal(x @ weights, pyro.sample("noise", dist.Exponential(1.0))), x, y)


def groups(x, y=None):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 3):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
    rate = x["exposure"] * (x["features"] @ normal("w", 3) + effect[x["group"]]).exp()
    observe(dist.Poisson(rate), rate, y)


def mixture_density(x, y=None):
    logits, loc, scale = (torch.tanh(x @ normal("w", 3, 4)) @ normal("v", 4, 6)).chunk(3, -1)
    observe(
        dist.MixtureSameFamily(
            dist.Categorical(logits=logits), dist.Normal(loc, F.softplus(scale))
        ),
        x,
        y,
    )


def gamma_regression(x, y=None):
    shape = pyro.param("shape", torch.tensor(2.0), constraint=dist.constraints.positive)
    observe(dist.Gamma(shape, shape / (x @ normal("w", 3)).exp()), x, y)


def simplex_weights(x, y=None):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    df = 2 + pyro.sample("df", dist.Gamma(2.0, 0.5))
    observe(dist.StudentT(df, x @ shares, pyro.sample("scale", dist.Beta(2.0, 2.0))), x, y)


def correlated_outputs(x, y=None):
    root = pyro.sample("root", dist.LKJCholesky(2, 2.0))
    observe(dist.MultivariateNormal(x @ normal("w", 3, 2), scale_tril=root), x, y)


def factors(x, y=None):
    w = normal("w", 3)
    pyro.factor("smooth", -w.diff().square().sum())
    with pyro.plate("rows", len(x)):
        pyro.factor("small", -0.3 * (x @ w).abs())
        pyro.sample("y", dist.Laplace(x @ w, 1.0), obs=y)


def masked_and_scaled(x, y=None):
    mean = x @ normal("w", 3)
    with pyro.poutine.scale(scale=0.5), pyro.poutine.mask(mask=x[:, 0] > 0):
        observe(dist.Normal(mean, 1.0), x, y)


def stops_a_gradient(x, y=None):
    w = normal("w", 3)
    observe(dist.Normal(x @ w, F.softplus(100 * w[0].detach()) + 1), x, y)


def zero_inflated(x, y=None):
    gate = pyro.sample("gate", dist.Uniform(0.0, 1.0))
    observe(dist.ZeroInflatedPoisson((x @ normal("w", 3)).exp(), gate=gate), x, y)


def no_plate(x, y=None):
    pyro.sample("y", dist.LogNormal(x @ normal("w", 3), 0.5).to_event(1), obs=y)


def registered_module():
    features = nn.Sequential(nn.Linear(3, 4), nn.Tanh())

    def model(x, y=None):
        pyro.module("features", features)
        observe(dist.Normal(features(x) @ normal("w", 4), 1.0), x, y)

    return model


class ModuleStyle(PyroModule):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.last = PyroModule[nn.Linear](4, 1)
        self.last.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 4]).to_event(2))
        self.noise = PyroParam(torch.tensor(0.7), dist.constraints.positive)

    def forward(self, x, y=None):
        observe(dist.Normal(self.last(F.gelu(self.first(x))).squeeze(-1), self.noise), x, y)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4, batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(F.dropout(self.lstm(self.embed(tokens))[0][:, -1], 0.2, self.training))


class Attending(nn.Module):
    """Takes a dict, and has tied and frozen weights."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4).requires_grad_(False)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True)
        self.mix, self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.again.weight = self.mix.weight

    def forward(self, x):
        pooled = self.block(self.embed(x["tokens"])).mean(1)
        return self.head(self.again(torch.tanh(self.mix(pooled))))


def convolutional(*middle):
    return nn.Sequential(
        nn.Conv2d(1, 3, 3),
        *middle,
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(12, 3),
    )


def mlp(likelihood, outputs, prior=None, activation="silu", **options):
    return bn.BNN(bn.nn.MLP(3, (5,), outputs, activation=activation), likelihood, prior, **options)


def reads_a_value(x, y=None):
    w = normal("w", 3)
    observe(dist.Normal(x @ w, 1 + abs(w[0].item())), x, y)


def branches(x, y=None):
    w = normal("w", 3)
    observe(dist.Normal(x @ w if w[0] > 0 else x @ w.square(), 1.0), x, y)


def through_numpy(x, y=None):
    w = normal("w", 3)
    observe(dist.Normal(x @ w + float(np.sin(w.detach().numpy()).sum()), 1.0), x, y)


COMPILABLE = {
    "horseshoe": lambda: (horseshoe, X, Y),
    "groups": lambda: (groups, {"features": X, "group": LABELS, "exposure": np.exp(Y)}, COUNTS),
    "mixture density": lambda: (mixture_density, X, Y),
    "gamma": lambda: (gamma_regression, X, np.exp(Y)),
    "simplex": lambda: (simplex_weights, X, Y),
    "correlated outputs": lambda: (correlated_outputs, X, X[:, :2]),
    "factors": lambda: (factors, X, Y),
    "masked and scaled": lambda: (masked_and_scaled, X, Y),
    "detach": lambda: (stops_a_gradient, X, Y),
    "zero-inflated": lambda: (zero_inflated, X, COUNTS),
    "no plate": lambda: (no_plate, X, np.exp(Y)),
    "pyro.module": lambda: (registered_module(), X, Y),
    "PyroModule": lambda: (ModuleStyle(), X, Y),
    "Laplace prior": lambda: (
        mlp(bn.nn.HeteroscedasticGaussian(), 4, bn.nn.LaplacePrior(), "relu"),
        X,
        X[:, :2],
    ),
    "Student prior": lambda: (
        mlp(bn.nn.StudentT(heteroscedastic=True), 2, bn.nn.StudentTPrior(), "tanh"),
        X,
        Y,
    ),
    "mixture prior": lambda: (
        mlp(bn.nn.Bernoulli(), 1, bn.nn.ScaleMixturePrior(), "gelu"),
        X,
        Y > 0,
    ),
    "hierarchical": lambda: (
        mlp(bn.nn.NegativeBinomial(), 1, bn.nn.HierarchicalPrior()),
        X,
        COUNTS,
    ),
    "last layer": lambda: (mlp(bn.nn.Categorical(), 3, bayesian="last"), X, LABELS),
    "float64": lambda: (mlp(bn.nn.Poisson(), 1).double(), X, COUNTS),
    "convolutional": lambda: (bn.BNN(convolutional(), bn.nn.Categorical()), IMAGES, LABELS),
    "LSTM": lambda: (bn.BNN(Recurrent(), bn.nn.Categorical()), TOKENS, LABELS),
    "attention": lambda: (bn.BNN(Attending(), bn.nn.Categorical()), {"tokens": TOKENS}, LABELS),
}
EAGER_ONLY = {"item": reads_a_value, "branch": branches, "numpy": through_numpy}
