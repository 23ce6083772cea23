"""Counts over unequal exposures, such as claims on policies held for different lengths of time.

The network gives the rate per unit of exposure. Counts are negative binomial, since real ones vary
more than Poisson's law allows: their variance is mean + mean² / concentration.

    x = {"features": features, "exposure": years}
    posterior = bn.fit(counts_with_exposure, x, claims, method="mclmc")
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 8


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def counts_with_exposure(x, y=None):
    inputs = x["features"].shape[1]
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN), weights("b2", 2.0)
    concentration = pyro.sample("concentration", dist.LogNormal(1.5, 1.5))

    # A bounded activation keeps the rate finite however far an input strays.
    rate = pyro.deterministic("rate", (torch.tanh(x["features"] @ w1 + b1) @ w2 + b2).exp())
    mean = rate * x["exposure"]
    with pyro.plate("rows", len(mean)):
        pyro.sample("y", dist.GammaPoisson(concentration, concentration / mean), obs=y)
