"""A variational autoencoder (Kingma and Welling, 2014): a short code that explains each row.

The guide is amortised: one encoder gives every row's posterior, so a step needs only a subsample.
The codes have draws. Both networks are point estimates, so nothing here doubts their weights.

    vae = Autoencoder(columns=6, codes=2)
    posterior = bn.fit(vae.model, args=(x,), method=bn.infer.SVI(guide=vae.guide))
    codes = posterior.draws["code"]  # (draws, rows, codes)
    rebuilt = posterior.predict(args=(x,), redraw=()).mean
    invented = posterior.predict(args=(x,)).sample()  # from codes that the prior draws
"""

import pyro
import pyro.distributions as dist
import torch
from torch import nn

HIDDEN, BATCH = 16, 64


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))


def some_rows(x):
    return pyro.plate("rows", len(x), subsample_size=min(BATCH, len(x)))


class Autoencoder(nn.Module):
    def __init__(self, columns, codes):
        super().__init__()
        self.codes = codes
        self.encoder, self.decoder = network(columns, 2 * codes), network(codes, columns)

    def model(self, x):
        pyro.module("decoder", self.decoder)
        noise = pyro.param("noise", torch.tensor(0.3), constraint=dist.constraints.positive)
        with some_rows(x) as rows:
            code = pyro.sample("code", dist.Normal(x.new_zeros(self.codes), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(code), noise).to_event(1), obs=x[rows])

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with some_rows(x) as rows:
            mean, log_scale = self.encoder(x[rows]).chunk(2, -1)
            pyro.sample("code", dist.Normal(mean, log_scale.exp()).to_event(1))
