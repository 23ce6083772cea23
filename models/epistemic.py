"""An epistemic network of your own, f(x, z) (Osband et al., 2023), over random Fourier features.

    f(x, z) = φ(x) · (mean + (prior + correction) z)

Before training, each index z gives a different smooth function, much like a draw from a Gaussian
process. Training moves `mean` to the data, and `correction` cancels the prior where they speak.

    posterior = bn.fit(fourier_enn(inputs=1, noise=0.1), x, y, method="enn")
"""

import math

import pyro
import pyro.distributions as dist
import torch

import bayesnets as bn

FEATURES, INDEX_SIZE = 256, 64


def weights(name, *shape):
    """Declare standard normal unknowns. They start at zero, which leaves the prior function."""
    prior = dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))
    return pyro.sample(name, prior, infer={"start": torch.zeros(shape)})


def fourier_enn(inputs, noise, length_scale=1.0, seed=0):
    """Return the model. The same seed gives the same features, as loading a posterior needs."""
    generator = torch.Generator().manual_seed(seed)
    frequencies = torch.randn(inputs, FEATURES, generator=generator) / length_scale
    phases = 2 * math.pi * torch.rand(FEATURES, generator=generator)
    prior = torch.randn(FEATURES, INDEX_SIZE, generator=generator) / math.sqrt(INDEX_SIZE)

    def model(x, y=None):
        z = bn.nn.epistemic_index(INDEX_SIZE)
        mean = weights("mean", FEATURES)
        correction = weights("correction", FEATURES, INDEX_SIZE)

        features = math.sqrt(2 / FEATURES) * torch.cos(x @ frequencies.to(x) + phases.to(x))
        f = features @ (mean + (prior.to(x) + correction) @ z)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(f, noise), obs=y)

    return model
