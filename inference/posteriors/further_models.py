"""Twelve statistical models on simulated data, five of them with over 300 latent numbers.

Each one's reference is a long, careful run of NUTS, which posteriordb.py compares with Stan's.
"""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import expit

import bayesnets as bn
from inference.posteriors.posteriordb import observe

LONG_NUTS = bn.infer.NUTS(draws=2500, warmup=1000, target_accept=0.95)


def normal(name, sd, *shape):
    return pyro.sample(name, dist.Normal(0.0, sd).expand(shape).to_event())


def half_normal(name, sd):
    return pyro.sample(name, dist.HalfNormal(sd))


def areas(data):
    effects = half_normal("sd", 1.0) * normal("z", 1.0, len(data["y"]))
    log_rate = normal("level", 10.0) + normal("slope", 0.1) * data["age"] + effects
    observe("y", dist.Poisson(data["people"] * log_rate.exp()), data["y"])


def tournament(data):
    skill = half_normal("sd", 2.0) * normal("z", 1.0, 320)
    lead = skill[data["host"].long()] - skill[data["guest"].long()]
    observe("y", dist.Bernoulli(logits=normal("home", 1.0) + lead), data["y"])


def volatility(data):
    steps = half_normal("sd", 0.3) * normal("z", 1.0, len(data["y"]))
    observe("y", dist.Normal(0.0, (normal("start", 5.0) + steps.cumsum(-1)).exp()), data["y"])


def rates(data):
    mean, size = pyro.sample("mean", dist.Beta(1.0, 1.0)), half_normal("size", 50.0)
    prior = dist.Beta(mean * size, (1 - mean) * size).expand(data["y"].shape).to_event()
    observe("y", dist.Binomial(data["tries"], pyro.sample("rate", prior)), data["y"])


def panel(data):
    levels = dist.Normal(normal("mean", 100.0), half_normal("between", 30.0))
    own = pyro.sample("level", levels.expand([data["y"].shape[1]]).to_event())
    line = own + normal("slope", 10.0) * data["x"]
    observe("y", dist.Normal(line, half_normal("within", 10.0)), data["y"])


def grades(data):
    gaps = pyro.sample("gaps", dist.LogNormal(0.0, 1.0).expand([3]).to_event())
    cuts = gaps.cumsum(-1) + normal("first", 10.0)
    observe("y", dist.OrderedLogistic(normal("slope", 1.0) * data["x"], cuts), data["y"].long())


def claims(data):
    shape, mean = half_normal("shape", 5.0), (data["X"] @ normal("beta", 10.0, 3)).exp()
    observe("y", dist.Gamma(shape, shape / mean), data["y"])


def shares(data):
    size, mean = half_normal("size", 50.0), (data["X"] @ normal("beta", 5.0, 3)).sigmoid()
    observe("y", dist.Beta(mean * size, (1 - mean) * size), data["y"])


def cooling(data):
    decay = (-data["minutes"] / pyro.sample("time", dist.LogNormal(3.0, 1.0))).exp()
    curve = normal("room", 50.0) + half_normal("excess", 100.0) * decay
    observe("y", dist.Normal(curve, half_normal("sd", 5.0)), data["y"])


def censored(data):
    noise = dist.Normal(data["X"] @ normal("beta", 20.0, 3), half_normal("sd", 10.0))
    below = torch.special.log_ndtr(-noise.loc / noise.scale)
    pyro.factor("y", torch.where(data["y"] > 0, noise.log_prob(data["y"]), below).sum())


def floods(data):
    observe("y", dist.Gumbel(normal("usual", 2000.0), half_normal("scale", 500.0)), data["y"])


def trend(data):
    curve = data["year"][:, None] ** torch.arange(3) @ normal("beta", 1e5, 3)
    observe("y", dist.Normal(curve, half_normal("sd", 5.0)), data["y"])


def simulated():
    """Yield each model with its data."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal
    age, people = 40 + 5 * noise(350), rng.integers(2000, 50_000, 350)
    cases = rng.poisson(people * np.exp(-8 + 0.03 * age + 0.3 * noise(350)))
    yield areas, {"age": age, "people": people, "y": cases}
    skill, (host, guest) = noise(320), rng.integers(320, size=(2, 4000))
    wins = rng.random(4000) < expit(0.3 + skill[host] - skill[guest])
    yield tournament, {"host": host, "guest": guest, "y": wins}
    yield volatility, {"y": np.exp(-4 + 0.08 * noise(350).cumsum()) * noise(350)}
    tries = rng.integers(30, 300, 400)
    yield rates, {"tries": tries, "y": rng.binomial(tries, rng.beta(6, 14, 400))}
    x = noise((8, 500))
    yield panel, {"x": x, "y": 70 + 10 * noise(500) + 2 * x + 3 * noise((8, 500))}
    x = rng.uniform(20, 70, 150)
    yield grades, {"x": x, "y": np.digitize(0.06 * x + rng.logistic(size=150), [1.5, 2.5, 4])}
    design = np.c_[np.ones(80), rng.uniform(18, 80, 80), rng.random(80) < 0.3]
    yield claims, {"X": design, "y": rng.gamma(2, np.exp(design @ [6, 0.02, 0.5]) / 2)}
    mean = expit(design @ [-2, 0.03, 0.5])
    yield shares, {"X": design, "y": rng.beta(15 * mean, 15 * (1 - mean))}
    minutes = np.arange(0.0, 60, 3)
    yield cooling, {"minutes": minutes, "y": 21 + 70 * np.exp(-minutes / 25) + noise(20)}
    yield censored, {"X": design, "y": (design @ [-10, 0.2, 3] + 4 * noise(80)).clip(0)}
    yield floods, {"y": rng.gumbel(900, 250, 25)}
    year = np.arange(1980.0, 2020)
    yield trend, {"year": year, "y": 0.01 * (year - 1990) ** 2 + noise(40)}


def reference(model, data):
    """The mean and sd of each latent number, under posteriordb's names."""
    tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in data.items()}
    torch.set_default_dtype(torch.float64)
    draws = bn.fit(model, args=(tensors,), method=LONG_NUTS, seed=1000, progress=False).draws
    return {
        f"{name}[{place}]": [float(entry.mean()), float(entry.std())]
        for name, values in draws.items()
        for place, entry in enumerate(values.reshape(len(values), -1).T, 1)
    }
