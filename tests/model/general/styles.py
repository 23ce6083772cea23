"""Models as Pyro's users write them. Each function returns ``(model, args, kwargs)``."""

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from pyro.nn import PyroModule, PyroSample
from torch import nn

from tests.problems import seeded

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def normal(name, *shape, scale=1.0):
    return pyro.sample(name, dist.Normal(torch.zeros(shape), scale).to_event(len(shape)))


def positive(name):
    return pyro.sample(name, dist.LogNormal(0.0, 0.5))


def any_signature():
    def model(n, age, dose, *, outcome=None, link="identity"):
        mean = normal("a") * age + normal("b") * dose
        with pyro.plate("patients", n):
            pyro.sample("obs", dist.Normal(mean if link == "identity" else -mean, 1), obs=outcome)

    return model, (9, noise(9), noise(9, seed=1)), {"outcome": noise(9, seed=2), "link": "minus"}


def closure():
    flips = (noise(20) > 0.5).float()

    def model():
        chance = pyro.sample("chance", dist.Beta(2.0, 2.0))
        with pyro.plate("flips", 20):
            pyro.sample("heads", dist.Bernoulli(chance), obs=flips)

    return model, (), {}


def only_factors():
    def model():
        z = normal("z", 2, scale=2.0)
        pyro.factor("pull", -0.5 * (z[0] - z[1] - 1) ** 2)

    return model, (), {}


def a_site_for_each_row():
    def model(data):
        chance = pyro.sample("chance", dist.Beta(2.0, 2.0))
        for i in pyro.plate("loop", len(data)):
            pyro.sample(f"obs_{i}", dist.Bernoulli(chance), obs=data[i])

    return model, (torch.tensor([1.0, 1, 0, 1]),), {}


def two_lengths():
    def model(lab, field):
        mean = normal("mean")
        with pyro.plate("samples", len(lab)):
            pyro.sample("lab", dist.Normal(mean, 0.5), obs=lab)
        with pyro.plate("visits", len(field)):
            pyro.sample("field", dist.Normal(mean, 2.0), obs=field)

    return model, (1 + noise(4), 1 + noise(11, seed=1)), {}


def log_of_y():
    def model(x, y=None):
        mean = normal("w") * x
        with pyro.plate("rows", len(x)):
            pyro.sample("log_y", dist.Normal(mean, 0.5), obs=None if y is None else y.log())

    return model, (noise(12), (noise(12) + 0.5 * noise(12, seed=1)).exp()), {}


def autoregression():
    def model(y):
        mean = normal("rho") * y[:-1]
        with pyro.plate("time", len(y) - 1):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[1:])

    return model, (noise(15).cumsum(0),), {}


def joint_normal():
    def model(x, y=None):
        kernel = (-(x[:, None] - x).square() / positive("length")).exp() + 0.2 * torch.eye(len(x))
        pyro.sample("y", dist.MultivariateNormal(normal("level").expand(len(x)), kernel), obs=y)

    return model, (noise(7), noise(7, seed=1)), {}


def gaussian_hmm():
    def model(y):
        def scaled(scale):
            return dist.Normal(torch.zeros(1), scale).to_event(1)

        step, one = normal("rho", scale=0.5) * torch.eye(1), torch.eye(1)
        hmm = dist.GaussianHMM(
            scaled(1.0), step, scaled(positive("drift")), one, scaled(0.5), duration=len(y)
        )
        pyro.sample("y", hmm, obs=y)

    return model, (noise(10, 1).cumsum(0) / 2,), {}


def discrete_hmm():
    def model(y):
        steps = pyro.sample("steps", dist.Dirichlet(torch.ones(2, 2) + torch.eye(2)).to_event(1))
        emission = dist.Normal(normal("means", 2), 0.7)
        hmm = dist.DiscreteHMM(torch.zeros(2), steps.log(), emission, duration=len(y))
        pyro.sample("y", hmm, obs=y)

    return model, (noise(9),), {}


def gaussian_process():
    kernel = gp.kernels.RBF(1)
    process = gp.models.GPRegression(noise(8), noise(8).sin(), kernel)
    kernel.lengthscale, kernel.variance = (PyroSample(dist.LogNormal(0.0, 1.0)) for _ in range(2))
    process.noise = PyroSample(dist.LogNormal(-1.0, 1.0))
    return process.model, (), {}


def schools(errors, effects=None):
    mean, spread = normal("mean", scale=5.0), pyro.sample("spread", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(errors)):
        theta = pyro.sample("theta", dist.Normal(mean, spread))
        pyro.sample("effect", dist.Normal(theta, errors), obs=effects)


def eight_schools():
    return schools, (ERRORS, EFFECTS), {}


def reparameterised():
    return poutine.reparam(schools, {"theta": LocScaleReparam(0.0)}), (ERRORS, EFFECTS), {}


def transformed():
    def model(y):
        shift = dist.transforms.AffineTransform(normal("loc"), positive("scale"))
        with poutine.reparam(config={"z": TransformReparam()}):
            z = pyro.sample("z", dist.TransformedDistribution(dist.Normal(0.0, 1.0), [shift]))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    return model, (torch.tensor(0.7),), {}


def conditioned():
    data = {"effect": EFFECTS, "spread": torch.tensor(4.0)}
    return pyro.condition(schools, data), (ERRORS,), {}


def blocked():
    def model(y):
        mean = normal("mean")
        with poutine.block(hide=["ignored"]):
            pyro.sample("ignored", dist.Normal(mean, 0.01), obs=torch.tensor(5.0))
        pyro.sample("y", dist.Normal(mean, 1.0).expand([len(y)]).to_event(1), obs=y)

    return model, (noise(5),), {}


def missing_inputs():
    def model(x, y=None):
        is_missing = x.isnan()
        with pyro.plate("holes", int(is_missing.sum())):
            guesses = pyro.sample("guesses", dist.Normal(0.0, 1.0))
        filled = x.clone()
        filled[is_missing] = guesses
        mean = normal("w") * filled
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.5), obs=y)

    return model, (noise(10).index_fill(0, torch.tensor([2, 7]), torch.nan), noise(10)), {}


def missing_targets():
    def model(y):
        mean = normal("mean")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y.nan_to_num(), obs_mask=~y.isnan())

    return model, (noise(6).index_fill(0, torch.tensor([1]), torch.nan),), {}


def random_walk():
    def model(y):
        state, drift = torch.zeros(()), positive("drift")
        for t in range(len(y)):
            state = pyro.sample(f"state_{t}", dist.Normal(state, drift))
            pyro.sample(f"y_{t}", dist.Normal(state, 0.5), obs=y[t])

    return model, (noise(4).cumsum(0),), {}


def nested_plates():
    def model(scores):
        pupils, items = pyro.plate("pupil", 4, dim=-2), pyro.plate("item", 3, dim=-1)
        with pupils:
            ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
        with items:
            difficulty = pyro.sample("difficulty", dist.Normal(0.0, 1.0))
        with pupils, items:
            pyro.sample("right", dist.Bernoulli(logits=ability - difficulty), obs=scores)

    return model, ((noise(4, 3) > 0).float(),), {}


def mixture():
    @config_enumerate
    def model(y=None, n=10):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
        with pyro.plate("component", 2):
            means = pyro.sample("means", dist.Normal(torch.tensor([-2.0, 2.0]), 0.5))
        with pyro.plate("rows", n):
            z = pyro.sample("z", dist.Categorical(shares))
            pyro.sample("y", dist.Normal(means[z], 1.0), obs=y)

    return model, (2 * noise(10),), {}


def markov_chain():
    def model(y):
        steps = pyro.sample("steps", dist.Dirichlet(torch.ones(2, 2) + torch.eye(2)).to_event(1))
        means, state = normal("means", 2), 0
        for t in pyro.markov(range(len(y))):
            prior = dist.Categorical(steps[state])
            state = pyro.sample(f"state_{t}", prior, infer={"enumerate": "parallel"})
            pyro.sample(f"y_{t}", dist.Normal(means[state], 0.7), obs=y[t])

    return model, (noise(5),), {}


def survival(seed=0, n=40):
    x = noise(n, seed=seed)
    lives = -torch.special.ndtr(noise(n, seed=seed + 1)).log() / (0.5 * x).exp()
    return x, lives.clamp(max=1.0), lives < 1


def censored_by_two_sites():
    def model(x, time, died):
        life = dist.Exponential((normal("w") * x).exp())
        with pyro.plate("patients", len(x)):
            with poutine.mask(mask=died):
                pyro.sample("time", life, obs=time)
            with poutine.mask(mask=~died):
                pyro.sample("alive", dist.Bernoulli(1 - life.cdf(time)), obs=torch.ones(len(x)))

    return model, survival(), {}


def censored_by_a_factor():
    def model(x, time, died):
        life = dist.Exponential((normal("w") * x).exp())
        with pyro.plate("patients", len(x)):
            pyro.sample("time", life.mask(died), obs=time)
            pyro.factor("alive", torch.where(died, 0.0, -life.rate * time))

    return model, survival(), {}


def physics_informed():
    net = PyroModule[nn.Sequential](
        *seeded(lambda: [PyroModule[nn.Linear](1, 3), nn.Tanh(), PyroModule[nn.Linear](3, 1)])
    )
    for layer in (net[0], net[2]):
        layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event(2))
        layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(layer.bias.shape).to_event(1))

    def model(t, u, grid):
        points = torch.cat([t, grid]).requires_grad_()
        curve = net(points)
        (slope,) = torch.autograd.grad(curve.sum(), points, create_graph=True)
        pyro.factor("decay", -50 * (slope + curve)[len(t) :].square().sum())
        with pyro.plate("rows", len(t)):
            pyro.sample("u", dist.Normal(curve[: len(t), 0], 0.05), obs=u)

    return model, (torch.zeros(1, 1), torch.ones(1), torch.linspace(0, 2, 9)[:, None]), {}


STYLES = [
    any_signature,
    closure,
    only_factors,
    a_site_for_each_row,
    two_lengths,
    log_of_y,
    autoregression,
    joint_normal,
    gaussian_hmm,
    discrete_hmm,
    gaussian_process,
    eight_schools,
    reparameterised,
    transformed,
    conditioned,
    blocked,
    missing_inputs,
    missing_targets,
    random_walk,
    nested_plates,
    mixture,
    markov_chain,
    censored_by_two_sites,
    censored_by_a_factor,
    physics_informed,
]
