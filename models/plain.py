"""A network with one hidden layer, and noise of one unknown size. The place to start.

    posterior = bn.fit(plain_network, x, y, method="mclmc")

`x` is `(rows, inputs)` and `y` is `(rows,)`, both standardised.
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 16


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def plain_network(x, y=None):
    inputs = x.shape[1]
    # Scales of one over the root of the fan-in keep the output near unit size at any width.
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN), weights("b2", 1.0)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))

    mean = torch.tanh(x @ w1 + b1) @ w2 + b2
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)
