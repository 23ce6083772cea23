"""A mixture density network (Bishop, 1994), for targets with several plausible values.

The mixture sums out which component made a row, so no site is discrete. The mean of such a
predictive can lie where no target does: read `pred.quantile`, `pred.log_prob` or `pred.sample`.

    posterior = bn.fit(mixture_density, x, y, method="ensemble")
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN, COMPONENTS = 16, 3


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def mixture_density(x, y=None):
    inputs, outputs = x.shape[1], 3 * COMPONENTS
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN, outputs), weights("b2", 1.0, outputs)

    logits, means, spreads = (torch.tanh(x @ w1 + b1) @ w2 + b2).chunk(3, -1)
    # Without a floor, one component could collapse onto a single row.
    components = dist.Normal(means, 0.02 + torch.nn.functional.softplus(spreads - 1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(logits=logits), components), obs=y)
