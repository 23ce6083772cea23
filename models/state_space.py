"""A hidden level that fades, drifts and is pushed by inputs, such as a room's temperature.

    level[t] = persistence * level[t - 1] + network(x[t]) + drift,    y[t] = level[t] + noise

A Kalman filter integrates the levels out, and `bn.scan` compiles its loop as one step. Each time is
predicted from the earlier ones that are `seen`. To forecast, append times that are not: their `y`
may be any finite number.

    posterior = bn.fit(state_space, args=(x, y, seen), method="mclmc")
    pred = posterior.predict(args=(x, y, seen), sites=["level"])
"""

import pyro
import pyro.distributions as dist
import torch

import bayesnets as bn

HIDDEN = 6


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def state_space(x, y, seen):
    inputs = x.shape[1]
    w1, b1 = weights("w1", inputs**-0.5, inputs, HIDDEN), weights("b1", 1.0, HIDDEN)
    w2, b2 = weights("w2", HIDDEN**-0.5, HIDDEN), weights("b2", 1.0)
    pushes = torch.tanh(x @ w1 + b1) @ w2 + b2
    persistence = pyro.sample("persistence", dist.Beta(2.0, 2.0))
    drift, noise = (pyro.sample(name, dist.LogNormal(-1.0, 1.0)) for name in ("drift", "noise"))

    def step(belief, now):  # the belief is the level's mean and variance
        push, reading, is_seen = now
        mean, variance = persistence * belief[0] + push, persistence**2 * belief[1] + drift**2
        gain = is_seen * variance / (variance + noise**2)
        level = mean + gain * (reading - mean)
        return (level, (1 - gain) * variance), (mean, variance, level)

    first = y.new_zeros(()), y.new_ones(())
    _, (means, variances, levels) = bn.scan(step, first, (pushes, y, seen))
    pyro.deterministic("level", levels)
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(means, (variances + noise**2).sqrt()).mask(seen), obs=y)
