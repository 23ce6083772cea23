"""A user's own guide for a general model."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import nn

from bayesnets.infer import SVI
from tests.model.general import styles
from tests.model.general.styles import noise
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
