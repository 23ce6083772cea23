"""Find the few inputs that matter, with a regularised horseshoe (Piironen and Vehtari, 2017).

All weights that leave an input share one scale. Its prior is sharply peaked at zero and has a heavy
tail, so an input is either switched off or left alone.

    posterior = bn.fit(horseshoe, x, y, method="nuts")
    relevance = posterior.predict(x[:1], sites=["relevance"]).sites["relevance"]  # (draws, inputs)
"""

import pyro
import pyro.distributions as dist
import torch

HIDDEN = 8
TYPICAL_SCALE, LARGEST_SCALE = 0.05, 1.5


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def horseshoe(x, y=None):
    inputs = x.shape[1]
    overall = pyro.sample("overall", dist.HalfNormal(TYPICAL_SCALE))
    own = pyro.sample("own", dist.HalfCauchy(1.0).expand([inputs]).to_event(1))
    scale = ((overall * own) ** -2 + LARGEST_SCALE**-2) ** -0.5
    # Scaling unit weights, instead of sampling Normal(0, scale), spares the sampler a funnel.
    w1 = scale[:, None] * weights("w1_unit", 1.0, inputs, HIDDEN)
    pyro.deterministic("relevance", w1.square().mean(1).sqrt())

    b1 = weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", 2 * HIDDEN**-0.5, HIDDEN), weights("b2", 1.0)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ w1 + b1) @ w2 + b2, noise), obs=y)
