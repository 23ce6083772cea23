"""A draw is a pure function: it has derivatives, and threads share nothing."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import bayesnets as bn
from bayesnets.posterior.function import DrawFunction
from bayesnets.process import LOCK
from tests.model import models
from tests.problems import NAMES, brief, fit, small_bnn, wavy

X, Y = wavy(30)


@pytest.mark.parametrize(
    ("model", "name"),
    [(small_bnn().double(), name) for name in ("laplace", "epinet", "hypermodel")]
    + [(models.factors, "svi")],
)
def test_a_draws_gradient_in_its_input_is_its_finite_difference(model, name):
    x = X if isinstance(model, bn.BNN) else models.X
    posterior = fit(model, x, x[:, 0], method=brief(name))
    bound, result = posterior.binding.model_for(x), posterior.binding.result
    function = DrawFunction(bound, result)
    draw = {n: v[0] for n, v in function.prepared(result.draws.take([1])).items()}
    rows = bound.convert(x[:5]).requires_grad_()
    (gradient,) = torch.autograd.grad(function(draw, rows)["parameters"]["loc"].sum(), rows)
    step = 1e-6 if bound.dtype == torch.float64 else 0.1
    above, below = (posterior.predict(x[:5] + s * np.eye(x.shape[1])[0]) for s in (step, -step))
    slope = (above.arrays["loc"][1] - below.arrays["loc"][1]) / (2 * step)
    np.testing.assert_allclose(gradient[:, 0], slope, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_network_predicts_while_another_thread_holds_pyro(name):
    posterior = fit(small_bnn(), X, Y, method=brief(name))
    expected = posterior.predict(X).draw_means
    with ThreadPoolExecutor(1) as pool, LOCK, pyro.poutine.scale(scale=3.0):
        found = pool.submit(posterior.predict, X).result(timeout=60)
    np.testing.assert_array_equal(found.draw_means, expected)


def test_two_threads_are_inside_one_network_at_once_and_it_keeps_its_weights():
    model, meeting = small_bnn(), []
    weight = model.net.output.weight

    def wait(*_):
        for barrier in meeting:
            barrier.wait(timeout=60)
            assert model.net.output.weight is weight

    model.net.output.register_forward_pre_hook(wait)
    posteriors = [fit(model, X, Y, method=brief(name)) for name in ("svi", "laplace")]
    expected = [posterior.predict(X).mean for posterior in posteriors]
    meeting.append(threading.Barrier(2))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda posterior: posterior.predict(X).mean, posteriors))
    np.testing.assert_array_equal(found, expected)


class Captures(nn.Module):
    """Its closure reaches the layer itself, and never a replica's."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.call = lambda x: self.layer(x)

    def forward(self, x):
        return self.call(x)


def own_noise(output):
    return dist.Normal(output, pyro.sample("noise", dist.HalfNormal(1.0)))


@pytest.mark.parametrize(("net", "likelihood"), [(Captures(), None), (nn.Linear(2, 1), own_noise)])
def test_what_a_replica_would_get_wrong_runs_under_pyro(net, likelihood):
    posterior = fit(bn.BNN(net, likelihood or bn.nn.Gaussian()), X, Y, method=brief("svi"))
    weight, bias, noise = posterior.draws.values()
    pred = posterior.predict(X)
    np.testing.assert_allclose(
        pred.draw_means, weight[:, 0].numpy() @ X.T + bias.numpy(), atol=1e-5
    )
    np.testing.assert_allclose(pred.arrays["scale"][:, 0], noise, rtol=1e-6)


def test_a_posterior_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit(small_bnn(), X, Y, method=brief("map")).method = "nuts"
