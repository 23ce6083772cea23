"""Regression whose noise depends on the input: one head for the mean, and one for the noise.

posterior = bn.fit(heteroscedastic, x, y, method="mclmc")
noise = posterior.predict(x_new, sites=["noise"]).sites["noise"]  # (draws, rows)
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 16


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def heteroscedastic(x, y=None):
    inputs = x.shape[1]
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN, 2), weights("b2", 1.0, 2)

    mean, spread = (torch.tanh(x @ w1 + b1) @ w2 + b2).unbind(-1)
    # The floor keeps a flexible network from explaining a row with no noise at all.
    noise = pyro.deterministic("noise", 0.01 + torch.nn.functional.softplus(spread - 1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)
