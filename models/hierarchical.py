"""A curve for each group, such as a patient: one hidden layer for all, and a last layer each.

The groups' last layers scatter around a common one, by a spread that is learned. So a group with
few rows borrows the others' shape. To predict for new groups, draw their weights afresh.

    x = {"features": features, "group": group_numbers}
    posterior = bn.fit(hierarchical(groups=20), x, y, method="mclmc")
    known, new = posterior.predict(x), posterior.predict(x, redraw=["own"])
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 6


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def hierarchical(groups):
    """Return the model for groups numbered from 0 to `groups` - 1."""

    def model(x, y=None):
        inputs = x["features"].shape[1]
        w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
        hidden = torch.tanh(x["features"] @ w1 + b1)
        basis = torch.nn.functional.pad(2 * HIDDEN**-0.5 * hidden, (0, 1), value=1.0)  # and a bias

        common = weights("common", 1.0, HIDDEN + 1)
        spread = pyro.sample("spread", dist.HalfNormal(0.5))
        with pyro.plate("groups", groups):
            last_layers = common + spread * weights("own", 1.0, HIDDEN + 1)
        mean = (basis * last_layers[x["group"]]).sum(-1)

        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(mean)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model
