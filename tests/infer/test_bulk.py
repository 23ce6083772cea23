"""Hierarchical models in raw units, whose mass is not at a mode, against quadrature."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import multivariate_normal

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning

LEVEL, NOISE = 250_000.0, 20_000.0


def prices(groups, readings, between):
    rng = np.random.default_rng(0)
    y = LEVEL + between * rng.normal(size=groups) + NOISE * rng.normal(size=(readings, groups))
    return torch.tensor(y, dtype=torch.float32)


def districts(y, is_centred=True):
    mean = pyro.sample("mean", dist.Normal(0.0, 10 * LEVEL))
    between, within = (pyro.sample(n, dist.HalfNormal(4 * NOISE)) for n in ("between", "within"))
    with pyro.plate("districts", y.shape[1]):
        if is_centred:
            level = pyro.sample("level", dist.Normal(mean, between))
        else:
            level = mean + between * pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("sales", len(y)):
            pyro.sample("y", dist.Normal(level, within), obs=y)


def moments(y):
    """The mean and sd of each shared site. The levels are integrated out, and the mean as flat."""
    (readings, groups), y = y.shape, y.double().numpy() / NOISE
    means, (between, within) = y.mean(0), np.mgrid[0.002:4:800j, 0.6:1.6:400j]
    variance = between**2 + within**2 / readings
    log_p = -groups * (readings - 1) * np.log(within) - (groups - 1) * np.log(variance) / 2
    log_p -= (np.square(y - means).sum() / within**2 + groups * means.var() / variance) / 2
    log_p -= (between**2 + within**2) / 32
    weights = np.exp(log_p - log_p.max())
    weights /= weights.sum()
    found = {"mean": (means.mean(), np.sqrt((weights * variance).sum() / groups))}
    for name, grid in (("between", between), ("within", within)):
        mean = (weights * grid).sum()
        found[name] = mean, np.sqrt((weights * (grid - mean) ** 2).sum())
    return {name: NOISE * np.array(pair) for name, pair in found.items()}


def fit(model, method, *args):
    return bn.fit(model, args=args, method=method, seed=0, progress=False)


@pytest.mark.parametrize(
    ("groups", "method"),
    [(20, "auto"), (20, "sghmc"), (60, "mclmc"), (400, "auto"), (400, "svi")],
)
def test_centred_levels_far_from_zero_do_not_fall_into_the_funnel(groups, method):
    y = prices(groups, 6, between=2 * NOISE)
    posterior = fit(districts, method, y)
    for name, (mean, sd) in moments(y).items():
        assert abs(posterior.draws[name].mean() - mean) < 0.3 * sd
        assert posterior.draws[name].std() == pytest.approx(sd, rel=0.25)


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
def test_svi_leaves_a_non_centred_models_mode_for_its_mass():
    y = prices(30, 6, between=1.5 * NOISE)
    mean, sd = moments(y)["between"]
    assert abs(fit(districts, "svi", y, False).draws["between"].mean() - mean) < 0.5 * sd


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("groups", [60, 310])
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_warm_start_of_no_steps_stays_where_it_was(groups, is_centred):
    y = prices(groups, 3, between=0.7 * NOISE)
    options = {"args": (y, is_centred), "progress": False}
    first = bn.fit(districts, method=bn.infer.SVI(steps=1000), seed=0, **options)
    again = bn.fit(districts, method=bn.infer.SVI(steps=0), init=first, seed=1, **options)
    before, after = first.draws["between"], again.draws["between"]
    assert abs(after.mean() - before.mean()) < 0.2 * before.std()


@pytest.mark.parametrize("method", ["mclmc", "sghmc"])
def test_chains_that_cannot_enter_a_funnel_say_so(method):
    with pytest.warns(ConvergenceWarning, match="has a funnel"):
        fit(districts, method, prices(100, 2, between=NOISE / 3))


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
def test_a_walk_that_could_pass_through_every_reading_keeps_its_noise():
    rng = np.random.default_rng(0)
    y = 1000 + 40 * rng.normal(size=80).cumsum() + 120 * rng.normal(size=80)

    def walk(y):
        steps = pyro.sample("steps", dist.Normal(0.0, 40.0).expand([80]).to_event())
        noise = pyro.sample("noise", dist.HalfNormal(300.0))
        pyro.sample("y", dist.Normal(1000 + steps.cumsum(-1), noise).to_event(), obs=y)

    grid, shared = np.linspace(60, 200, 50), 40**2 * np.minimum.outer(*[np.arange(1, 81)] * 2)
    weights = [multivariate_normal(cov=shared + s**2 * np.eye(80)).pdf(y - 1000) for s in grid]
    mean = np.average(grid, weights=weights * np.exp(-(grid**2) / (2 * 300**2)))
    noise = fit(walk, "nuts", torch.tensor(y, dtype=torch.float32)).draws["noise"]
    assert noise.mean() == pytest.approx(mean, rel=0.03)
