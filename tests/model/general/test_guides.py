"""A user's own guide for a general model."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats
from torch import nn

from bayesnets.infer import MAP, SVI
from bayesnets.infer.methods.svi.noise import SuppliedNoise, draw
from tests.model.general import styles
from tests.model.general.styles import noise, normal
from tests.problems import fit, seeded


class LinearAutoencoder(nn.Module):
    """Probabilistic PCA, whose best decoder and encoder are known."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 2), nn.Linear(1, 3, bias=False)

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("images", len(x), subsample_size=32) as rows:
            z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([len(rows), 1]).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), 0.5).to_event(1), obs=x[rows])

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("images", len(x), subsample_size=32) as rows:
            loc, log_scale = self.encoder(x[rows]).chunk(2, -1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_an_amortised_guide_with_a_plate_that_subsamples(engine):
    x = noise(300, 1) * torch.tensor([1.0, -2.0, 0.5]) + 0.5 * noise(300, 3, seed=1)
    vae = seeded(LinearAutoencoder)
    before = vae.encoder.weight.clone()
    method = SVI(guide=vae.guide, steps=600, lr=0.05, particles=1)
    posterior = fit(vae.model, args=(x,), method=method, engine=engine)
    variances, axes = np.linalg.eigh(x.T @ x / 300)
    (w,) = (value[:, 0].numpy() for value in posterior.points.values())
    assert_allclose(abs(w), abs(axes[:, -1]) * (variances[-1] - 0.25) ** 0.5, atol=0.12)
    z = posterior.draws["z"][..., 0]
    assert_allclose(z.mean(0), x.numpy() @ w / (0.25 + w @ w), atol=0.15)
    assert_allclose(z.std(0).mean(), (0.25 / (0.25 + w @ w)) ** 0.5, rtol=0.1)
    assert torch.equal(vae.encoder.weight, before)


def test_an_autoguide_of_sites_with_two_lengths():
    model, (lab, field), _ = styles.two_lengths()
    method = SVI(guide=AutoNormal(model), steps=1000, lr=0.03, draws=1000)
    mean = fit(model, args=(lab, field), method=method).draws["mean"]
    precision = 1 + 4 / 0.25 + 11 / 4
    assert_allclose(mean.mean(), (lab.sum() / 0.25 + field.sum() / 4) / precision, atol=0.04)
    assert_allclose(mean.std(), precision**-0.5, rtol=0.15)


def test_a_guide_may_leave_out_what_is_summed_out():
    model, (y,), _ = styles.mixture()
    guide = AutoDelta(poutine.block(model, hide=["z"]))
    means = fit(model, args=(y,), method=SVI(guide=guide, steps=500, lr=0.05)).draws["means"][0]
    with pyro.get_param_store().scope():
        elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), elbo)
        for _ in range(200):
            svi.step(y)
        assert_allclose(means, guide.median(y)["means"], atol=0.02)


def concentration(name):
    return pyro.param(name, torch.tensor(2.0), constraint=dist.constraints.positive)


def test_beta_and_gamma_guides_compile_and_find_conjugate_posteriors():
    def model(flips, counts):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        rate = pyro.sample("rate", dist.Gamma(0.5, 1.0))
        for i in pyro.plate("flips", len(flips), subsample_size=2):
            pyro.sample(f"flip_{i}", dist.Bernoulli(chance), obs=flips[i])
        pyro.sample("counts", dist.Poisson(rate), obs=counts)

    def guide(flips, counts):
        pyro.sample("chance", dist.Beta(concentration("a"), concentration("b")))
        pyro.sample("rate", dist.Gamma(concentration("c"), concentration("d")))

    method = SVI(guide=guide, steps=4000, lr=0.03, draws=400)
    args = torch.tensor([1.0, 1, 0, 1]), torch.zeros(3)
    draws = fit(model, args=args, method=method, engine="compiled").draws
    assert stats.kstest(draws["chance"], stats.beta(4, 2).cdf).statistic < 0.09
    assert stats.kstest(draws["rate"], stats.gamma(0.5, scale=1 / 4).cdf).statistic < 0.09


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (dist.Gamma(0.2, 1.0), stats.gamma(0.2)),
        (dist.Gamma(300.0, 1.0), stats.gamma(300)),
        (dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
        (dist.StudentT(3.0), stats.t(3)),
        (dist.Laplace(0.0, 1.0), stats.laplace()),
        (dist.HalfCauchy(1.0), stats.halfcauchy()),
        (dist.Exponential(1.0), stats.expon()),
        (dist.Uniform(0.0, 1.0), stats.uniform()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_supplied_noise_alone_makes_a_guides_draws(ours, exact):
    supplied, before = noise(26 * 5000), torch.get_rng_state()
    with SuppliedNoise(supplied):
        draws = draw(ours.expand([5000]))
    assert stats.kstest(draws, exact.cdf).pvalue > 0.001
    assert torch.equal(torch.get_rng_state(), before)


def test_a_guide_without_a_reparameterised_sampler():
    def model(y):
        pyro.sample("y", dist.Normal(normal("mean"), 1.0), obs=y)

    def guide(y):
        q = dist.Normal(pyro.param("loc", torch.tensor(0.0)), concentration("scale"))
        pyro.sample("mean", q.has_rsample_(False))

    method = SVI(guide=guide, steps=2000, lr=0.03, draws=400)
    mean = fit(model, args=(torch.tensor(3.0),), method=method, engine="compiled").draws["mean"]
    assert_allclose([mean.mean(), mean.std()], [1.5, 0.5**0.5], atol=0.12)


def test_a_guides_discrete_site_is_summed_out_unless_others_depend_on_it():
    def model(y):
        shift = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(normal("mean") + shift, 1.0), obs=y)

    def guide(y, slope=None):
        z = pyro.sample("z", dist.Bernoulli(logits=pyro.param("odds", torch.tensor(3.0))))
        loc = pyro.param("loc", torch.tensor(1.0))
        pyro.sample("mean", dist.Delta(loc if slope is None else loc + slope * z))

    args = (torch.tensor(0.5),)  # midway, so that the mode is zero
    mean = fit(model, args=args, method=SVI(guide=guide, steps=200, lr=0.05, draws=2)).draws["mean"]
    assert_allclose(mean, 0, atol=0.01)
    with pytest.raises(ValueError, match="depend on its discrete ones"):
        fit(model, args=args, method=SVI(guide=partial(guide, slope=1.0)))


def test_a_given_subsample_weighs_the_guide_as_it_does_the_model():
    def model(y, rows):
        with pyro.plate("rows", 30, subsample=rows):
            pyro.sample("y", dist.Normal(normal("z"), 1.0), obs=y)

    def guide(y, rows):
        with pyro.plate("rows", 30, subsample=rows):
            pyro.sample("z", dist.Normal(y / 2, concentration("scale")))

    method = SVI(guide=guide, steps=1000, lr=0.03)
    z = fit(model, args=(noise(3), torch.arange(3)), method=method).draws["z"]
    assert_allclose(z.std(0).mean(), 0.5**0.5, rtol=0.15)


def test_an_empty_guide_gives_the_maximum_likelihood():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=y)

    method = SVI(guide=lambda y: None, steps=200, lr=0.05)
    posterior = fit(model, args=(y := 1 + noise(9),), method=method)
    assert_allclose(posterior.predict(args=(y,)).mean, y.mean(), atol=0.01)


class Stretch(dist.torch_transform.TransformModule):
    """A flow that reads its weight when it is asked for a density, and is never called."""

    domain = codomain = dist.constraints.real
    bijective, sign = True, 1

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def _call(self, x):
        return x * self.log_scale.exp()

    def _inverse(self, y):
        return y / self.log_scale.exp()

    def log_abs_det_jacobian(self, x, y):
        return self.log_scale.expand(x.shape)


def stretched(flow):
    return dist.TransformedDistribution(dist.Normal(0.0, 1.0), [pyro.module("flow", flow)])


def test_a_flow_is_trained_as_a_likelihood_and_as_a_guide():
    flow, y = Stretch(), 3 * noise(200)

    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", stretched(flow), obs=y)

    posterior = fit(model, y, y, method=MAP(steps=150, lr=0.1))
    assert_allclose(posterior.points["flow$$$log_scale"].exp(), y.square().mean().sqrt(), rtol=0.01)
    assert_allclose(posterior.to_arviz(y, y)["posterior_predictive"]["y"].std(), 3, rtol=0.2)
    method = SVI(guide=lambda: pyro.sample("z", stretched(flow)), steps=1000, lr=0.03)
    z = fit(lambda: normal("z", scale=3.0), method=method, engine="compiled").draws["z"]
    assert_allclose(z.std(), 3, rtol=0.2)
    assert flow.log_scale == 0


def test_a_models_own_noise_compiles_under_a_guide():
    def model(y):
        pyro.sample("y", dist.Normal(dist.Normal(normal("mean"), 0.3)(), 1.0), obs=y)

    method = SVI(guide=AutoDelta(model), steps=1000, lr=0.03, draws=2)
    mean = fit(model, args=(torch.tensor(3.0),), method=method, engine="compiled").draws["mean"]
    assert_allclose(mean, 1.5, atol=0.05)
