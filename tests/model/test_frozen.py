"""Frozen weights are read where they lie, in their own precision, and can stay out of a file."""

import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import bayesnets as bn
from bayesnets.infer import MAP, SVI, Laplace
from tests.model.networks import Calls, state_of
from tests.problems import fit, seeded

X, Y = seeded(torch.randn, 12, 4), torch.arange(12) % 3


def network(dtype=torch.float32, seed=0, width=800):
    """A frozen layer of 640,000 weights, between trainable ones."""

    def make():
        base = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)).requires_grad_(False)
        return nn.Sequential(nn.Linear(4, width), base, nn.Tanh(), nn.Linear(width, 3))

    return seeded(make, seed=seed).to(dtype)


def fitted(net, method=None, **options):
    model = bn.BNN(net, bn.nn.Categorical())
    return fit(model, X, Y, method=method or SVI(steps=2, draws=100), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_copy_of_a_frozen_weight_is_kept_or_saved_for_a_gradient(dtype):
    net, held = network(dtype), set()

    def note(tensor):
        if tensor.numel() == 800**2:
            held.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, note):
        posterior = fitted(net, MAP(steps=2))
    for tensor in (
        posterior.binding.model_for(X).placed(posterior.binding.result.constants).values()
    ):
        note(tensor)
    assert held == {net[1][0].weight.data_ptr()}


@pytest.mark.parametrize(
    ("method", "engine"),
    [(Laplace(weights="all", tune=False, draws=4), "eager"), (MAP(steps=2), "compiled")],
)
def test_half_precision_weights_give_what_their_float32_values_do(method, engine):
    half = network(torch.bfloat16)
    options = {"init": "trained", "engine": engine}
    ours, wide = (fitted(net, method, **options) for net in (half, copy.deepcopy(half).float()))
    assert {value.dtype for value in ours.draws.values()} == {torch.float32}
    np.testing.assert_allclose(ours.predict(X).draw_probs, wide.predict(X).draw_probs, atol=2e-3)


def test_autocast_changes_no_number():
    net, method = network(width=8), Laplace(tune=False, draws=4)
    expected = fitted(net, method, init="trained").predict(X).draw_probs
    inside = Calls(torch.autocast("cpu")(lambda self, x: self.net(x)), net=net)
    with torch.autocast("cpu"):
        for each in (net, inside):
            found = fitted(each, method, init="trained").predict(X).draw_probs
            np.testing.assert_array_equal(found, expected)
        assert net(X).dtype == torch.bfloat16


@pytest.mark.parametrize("change", [lambda w: w.data[7, 9].add_(1e-3), torch.Tensor.neg_])
def test_a_later_change_of_frozen_weights_is_noticed(change, tmp_path):
    posterior = fitted(net := network())
    kept, expected = pickle.loads(pickle.dumps(posterior)), posterior.predict(X).probs
    change(net[1][0].weight)
    for use in (lambda: posterior.predict(X), lambda: posterior.save(tmp_path / "fit.nc")):
        with pytest.raises(ValueError, match=r"changed since the fit, '1\.0\.weight'"):
            use()
    np.testing.assert_array_equal(kept.predict(X).probs, expected)


def clamping(self, x):
    self.net[1][0].weight.data.clamp_(-0.01, 0.01)
    return self.net(x)


def assigning(self, x):
    self.net[1][0].weight.data = self.net[1][0].weight.clamp(-0.01, 0.01)
    return self.net(x)


class Averaging(Calls):
    def forward(self, x):
        if self.training:
            self.net[1][0].weight.mul_(0.5)
        return self.net(x)


@pytest.mark.filterwarnings("ignore:These modules act differently")
@pytest.mark.parametrize("kind", [clamping, assigning, None])
def test_a_network_that_writes_into_its_frozen_weights_is_left_as_it_was(kind):
    net = (Calls if kind else Averaging)(kind, net=network())
    before = state_of(net)
    fitted(net, MAP(steps=1)).predict(X)
    assert state_of(net) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_without_frozen_weights_is_small_and_knows_its_base(dtype, tmp_path):
    posterior, path = fitted(network(dtype), init="trained"), tmp_path / "fit.nc"
    posterior.save(path, frozen=False)
    assert path.stat().st_size < 3e5  # the base has 2.6 MB in float32, and the draws as much
    net = network(dtype, seed=1)
    with pytest.raises(ValueError, match=r"another model.*'1\.0\.weight'"):
        bn.Posterior.load(path, bn.BNN(net, bn.nn.Categorical()))
    net[1].load_state_dict(posterior.model.net[1].state_dict())
    loaded = bn.Posterior.load(path, bn.BNN(net, bn.nn.Categorical()))
    np.testing.assert_allclose(loaded.predict(X).draw_probs, posterior.predict(X).draw_probs, 1e-5)


def test_a_small_file_of_a_linear_model_holds_its_gaussian_in_place_of_its_draws(tmp_path):
    x = torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    model = bn.BNN(torch.nn.Linear(200, 1), bn.nn.Gaussian())
    posterior = bn.fit(model, x, x[:, 0], method=bn.infer.SVI(steps=5), seed=0, progress=False)
    for frozen in (True, False):
        posterior.save(tmp_path / f"{frozen}.nc", frozen=frozen)
    assert (tmp_path / "False.nc").stat().st_size < 0.5 * (tmp_path / "True.nc").stat().st_size


def test_a_hand_written_model_leaves_out_the_modules_that_it_calls(tmp_path):
    def model_on(net):
        def model(x, y=None):
            scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
            pyro.sample("y", dist.Categorical(logits=scale * net(x)), obs=y)

        return model

    posterior, path = fit(model_on(network()), X, Y, method=SVI(steps=2)), tmp_path / "fit.nc"
    posterior.save(path, frozen=False)
    assert path.stat().st_size < 2e5
    loaded = bn.Posterior.load(path, model_on(network()))
    np.testing.assert_allclose(loaded.predict(X).probs, posterior.predict(X).probs)
    with pytest.raises(ValueError, match="another model"):
        bn.Posterior.load(path, model_on(network(seed=1)))
