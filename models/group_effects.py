"""One network for all groups, such as hospitals, plus an offset for each, partly pooled.

A group with few rows is pulled towards the others. Number more groups than the data hold, and the
spare ones predict for a group that has not been seen.

    x = {"features": features, "group": group_numbers}
    posterior = bn.fit(with_group_effects(groups=20), x, y, method="mclmc")
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 8


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def with_group_effects(groups):
    """Return the model for groups numbered from 0 to `groups` - 1."""

    def model(x, y=None):
        inputs = x["features"].shape[1]
        w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
        w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN), weights("b2", 1.0)
        shared = torch.tanh(x["features"] @ w1 + b1) @ w2 + b2

        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            unit_effect = pyro.sample("unit_effect", dist.Normal(0.0, 1.0))
        effect = pyro.deterministic("effect", spread * unit_effect)

        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(shared)):
            pyro.sample("y", dist.Normal(shared + effect[x["group"]], noise), obs=y)

    return model
