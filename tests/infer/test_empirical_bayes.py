"""A ``pyro.param`` beside latent sites, against the maximum of the exact marginal likelihood."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats
from torch.distributions import constraints

import bayesnets as bn
from tests.problems import fit, method, seeded

GROUPS, EACH = 30, 4
RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(GROUPS), EACH)
Y = 0.6 * RNG.normal(size=GROUPS)[GROUP] + RNG.normal(size=len(GROUP))


def scale(name):
    return pyro.param(name, torch.tensor(1.0), constraint=constraints.positive)


def effects(group, y, is_centred):
    between = scale("between")
    with pyro.plate("groups", GROUPS):
        unit = pyro.sample("unit", dist.Normal(0.0, between if is_centred else 1.0))
    effect = pyro.deterministic("effect", unit if is_centred else between * unit)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(effect[group], scale("within")), obs=y)


def likeliest_scales():
    def misfit(logs):
        between, within = np.exp(2 * logs)
        covariance = between * (GROUP[:, None] == GROUP) + within * np.eye(len(Y))
        return -stats.multivariate_normal.logpdf(Y, cov=covariance)

    return np.exp(optimize.minimize(misfit, np.zeros(2)).x)


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("name", ["nuts", "laplace", "ivon"])
def test_scales_take_their_marginal_maximum_and_the_effects_shrink_by_it(name, is_centred):
    chosen = method(name, chains=2, warmup=200, draws=400)
    posterior = fit(effects, args=(GROUP, Y, is_centred), method=chosen)
    between, within = likeliest_scales()
    found = [float(posterior.points[name]) for name in ("between", "within")]
    np.testing.assert_allclose(found, [between, within], atol=0.03)

    draws = np.asarray(posterior.draws["unit"]) * (1 if is_centred else found[0])
    variance = 1 / (between**-2 + EACH / within**2)
    means = variance * Y.reshape(GROUPS, EACH).sum(1) / within**2
    np.testing.assert_allclose(draws.mean(0), means, atol=0.25 * variance**0.5)
    assert draws.var(0).mean() == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_scale_beside_a_network_does_not_collapse(is_attribute):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(600, 2)), rng.integers(150, size=600)
    y = np.sin(x[:, 0]) + 0.5 * rng.normal(size=150)[group] + 0.7 * rng.normal(size=600)
    net = seeded(bn.nn.MLP, 2, (6,), 1, activation="tanh")
    if is_attribute:
        net.log_scale = torch.nn.Parameter(torch.tensor(0.0))

    def mixed(x, y=None):
        pyro.module("net", net)
        between = net.log_scale.exp() if is_attribute else scale("between")
        with pyro.plate("groups", 150):
            effect = pyro.sample("effect", dist.Normal(0.0, between))
        mean = net(x["columns"])[:, 0] + effect[x["group"]]
        with pyro.plate("rows", len(mean)):
            pyro.sample("y", dist.Normal(mean, scale("within")), obs=y)

    points = fit(mixed, {"columns": x, "group": group}, y, method="laplace").points
    between = points["net$$$log_scale"].exp() if is_attribute else points["between"]
    assert float(between) == pytest.approx(0.5, abs=0.1)
    assert float(points["within"]) == pytest.approx(0.7, abs=0.05)


def test_a_covariance_that_hides_what_a_mean_field_leaves_out_is_warned_of():
    def pairs(y):
        root = pyro.param("root", torch.eye(2), constraint=constraints.lower_cholesky)
        with pyro.plate("groups", len(y)):
            pair = pyro.sample("pair", dist.MultivariateNormal(torch.zeros(2), scale_tril=root))
            pyro.sample("y", dist.Normal(pair, 0.7).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    y = rng.multivariate_normal([0, 0], [[1.49, 0.8], [0.8, 1.49]], size=400)
    with pytest.warns(bn.errors.ConvergenceWarning, match="point estimates .* may be far off"):
        root = bn.fit(pairs, args=(y,), method="laplace", seed=0, progress=False).points["root"]
    assert (root @ root.T)[0, 1] < np.mean(y.prod(1)) - 0.1


def test_points_that_a_poor_gaussian_has_set_are_warned_of():
    def walk(y):
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand(y.shape).to_event(1))
        level = scale("drift") * steps.cumsum(0)
        pyro.sample("y", dist.Normal(level, scale("noise")).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    y = np.cumsum(0.2 * rng.normal(size=400)) + rng.normal(size=400)
    with pytest.warns(bn.errors.ConvergenceWarning, match="point estimates .* may be far off"):
        posterior = bn.fit(walk, args=(y,), method="laplace", seed=0, progress=False)
    assert float(posterior.points["noise"]) > 1.2  # the truth is 1
