"""Time to an event, such as a relapse, where some rows leave the study before it comes.

The network gives the scale of a Weibull life. A row that left says only that its life was longer,
so it counts by its chance of surviving that long: in the fit, in the scores and in LOO.

    posterior = bn.fit(survival, args=(x, time, died), method="mclmc")  # `died` is boolean
    still_alive = 1 - posterior.predict(args=(new_x,)).cdf(2.0)
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 8


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def survival(x, time=None, died=None):
    inputs = x.shape[1]
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN), weights("b2", 1.0)
    scale = (torch.tanh(x @ w1 + b1) @ w2 + b2).exp()  # the prior expects times of about 1
    shape = pyro.sample("shape", dist.LogNormal(0.0, 0.5))  # above 1, the hazard rises with age

    life = dist.Weibull(scale, shape)
    with pyro.plate("rows", len(x)):
        pyro.sample("time", life if died is None else life.mask(died), obs=time)
        if died is not None:
            pyro.factor("outlived", torch.where(died, 0.0, -((time / scale) ** shape)))
