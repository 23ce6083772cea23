"""Devices, as far as a CPU can show. Whatever strays to the "meta" device loses its numbers."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.overrides import TorchFunctionMode

import bayesnets as bn
from tests.model.models import normal, observe
from tests.problems import NAMES, brief, fit, small_bnn, wavy

X, Y = wavy(20)


def gamma(x, y=None):
    observe(dist.Gamma(2.0, (x @ normal("w", 2)).exp()), x, y)


def answers(model, method, path, **device):
    fit(model, X, abs(Y), method=method, **device).save(path)
    posterior = bn.Posterior.load(path, model, **device)
    scores = posterior.to_arviz(X, abs(Y))["log_likelihood"]["y"]
    return np.r_[posterior.predict(X).log_prob(abs(Y)), scores.mean(["chain", "draw"])]


@pytest.mark.parametrize("name", [*NAMES, "autoguide"])
def test_torchs_default_device_changes_nothing_on_another(name, tmp_path):
    model = gamma if name == "autoguide" else small_bnn()
    method = brief("svi", guide=AutoNormal(gamma)) if name == "autoguide" else brief(name)
    expected = answers(model, method, tmp_path / "plain.nc")
    with torch.device("meta"):
        found = answers(model, method, tmp_path / "meta.nc", device="cpu")
        assert torch.empty(0).is_meta
    np.testing.assert_array_equal(found, expected)


class WithoutFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (kwargs or {}).get("dtype") is torch.float64:
            raise TypeError("This device has no float64.")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["laplace", "epinet"])
def test_a_method_that_needs_float64_says_so(name):
    with WithoutFloat64(), pytest.raises(ValueError, match=f"{name}' computes in float64"):
        fit(small_bnn(), X, Y, method=name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_autoguide_on_a_gpu():
    method = brief("svi", guide=AutoNormal(gamma))
    assert fit(gamma, X, abs(Y), method=method, device="cuda").draws["w"].is_cuda
