"""Networks behave as they do in plain torch, and are handed back as they came."""

import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import bayesnets as bn
from bayesnets.infer import MAP, Ensemble, Laplace
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.layers import Layers
from bayesnets.model.plain import plain_calls
from tests.model.networks import BLOCKS, Calls, linear, network, quietly, recipes, state_of
from tests.problems import NAMES, brief, fit, seeded

X = seeded(torch.randn, 17, 4)
Y = X[:, 0] - X[:, 1]


def regression(net):
    return bn.BNN(net, bn.nn.Gaussian(0.5), bn.nn.NormalPrior(1.0))


def check_against_torch(names, seed):
    """Compare a step of training, at other weights than the module's own."""
    net, twin, x = network(names, seed).double(), network(names, seed).double(), X.double()
    before = state_of(net)
    model = BoundModel(regression(net), x, Y)
    density = Density(model, batch_statistics=True)
    weights = dict(twin.named_parameters())
    theta = density.flatten(weights).detach() + 0.3 * seeded(torch.randn, density.size)
    for name, value in density.split(theta).items():
        weights[name].data.copy_(value)

    expected = torch.distributions.Normal(twin(x.clone())[:, 0], 0.5).log_prob(Y).sum()
    expected.backward()
    batch = model.batch(x, Y)
    for _ in range(2):  # the second step must see the same rows
        found = density.log_likelihood(density.replay(theta.requires_grad_(), batch), batch)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    gradients = density.split(torch.autograd.grad(found, theta)[0])
    for name, weight in weights.items():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-4, atol=1e-4)
    assert state_of(net) == before
    assert torch.equal(x, X.double())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(recipes)
def test_generated_networks_have_torchs_density_and_gradient(recipe):
    check_against_torch(*recipe)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_trains_and_predicts_as_in_torch(name):
    check_against_torch([name], 0)
    net, twin, x = network([name]), network([name]), X.numpy().copy()
    before = state_of(net)
    posterior = fit(regression(net), x, Y, method=MAP(steps=4, batch_size=8, lr=0.1))
    values = posterior.binding.result.values(0)
    values = {key.removeprefix("module.0.net."): value for key, value in values.items()}
    if "spectral" in name:  # torch finds the vectors itself, in training mode
        values = {key: value for key, value in values.items() if key[-2:] not in ("_u", "_v")}
    twin.load_state_dict(values, strict=False)
    expected = twin.train("spectral" in name)(X.clone()).detach()[:, 0]
    np.testing.assert_allclose(posterior.predict(x).mean, expected, atol=1e-4)
    np.testing.assert_allclose(posterior.predict(x[:1]).mean, expected[:1], atol=1e-4)
    assert posterior.binding.model_for(x).is_direct
    assert state_of(net) == before
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("name", NAMES)
def test_every_method_takes_an_awkward_network(name):
    net, x = (
        network(["in place", "weight hook", "reentrant checkpoint", "spectral norm"]),
        X.clone(),
    )
    before = state_of(net.insert(1, nn.Dropout(0.1)))
    posterior = fit(regression(net), x, Y, method=brief(name))
    np.testing.assert_allclose(
        posterior.predict(x[:1]).mean, posterior.predict(x).mean[:1], atol=1e-4
    )
    assert state_of(net) == before
    assert torch.equal(x, X)


def test_the_engines_agree_on_an_awkward_network():
    model = regression(
        network(["in place", "weight norm", "checkpoint", "reentrant checkpoint", "spectral hook"])
    )
    eager, compiled = (
        fit(model, X, Y, method=MAP(steps=10), engine=engine).predict(X).mean
        for engine in ("eager", "compiled")
    )
    np.testing.assert_allclose(compiled, eager, atol=1e-4)


def test_a_failed_fit_changes_nothing():
    def fail_later(self, x):
        if x.requires_grad:
            raise KeyboardInterrupt
        return x

    net = network(["twice", "spectral hook", "counting", "recurrent"]).append(Calls(fail_later))
    before = state_of(net)
    with pytest.raises(KeyboardInterrupt):
        fit(regression(net), X, Y, method=brief("map"))
    assert state_of(net) == before


def test_a_write_that_only_new_rows_bring_about_spares_them():
    net = nn.Sequential(Calls(lambda _, x: x.div_(255) if x.max() > 99 else x), nn.Linear(4, 1))
    x = torch.full((3, 4), 255.0)
    fit(regression(net), X, Y, method=brief("map")).predict(x)
    assert (x == 255).all()


def test_other_threads_still_checkpoint():
    calls = []

    def step():
        x = torch.ones(2, requires_grad=True)
        checkpoint(lambda x: calls.append(1) or x.sin(), x, use_reentrant=False).sum().backward()

    with plain_calls():
        (thread := threading.Thread(target=step)).start()
        thread.join()
        assert len(calls) == 2
        step()
        assert len(calls) == 3
    step()
    assert len(calls) == 5


def compiled_in_place(net):
    net.compile()
    return net


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        compiled_in_place,
        torch.jit.script,
        lambda net: torch.jit.trace(net, X),
        lambda net: nn.Sequential(Calls(torch.compile(lambda _, x: x + 0)), net),
    ],
)
@pytest.mark.parametrize("name", ["svi", "laplace"])
def test_a_compiled_network_gives_the_plain_ones_answer(wrap, name):
    def make():
        return nn.Sequential(linear(), nn.Tanh(), nn.Linear(4, 1))

    method = brief(name, structure="full")
    expected = fit(regression(seeded(make)), X, Y, method=method).predict(X)
    net = quietly(wrap, seeded(make))
    weights = [(id(w), w.tolist()) for w in net.parameters()]
    found = fit(regression(net), X, Y, method=method).predict(X)
    np.testing.assert_allclose(found.draw_means, expected.draw_means, atol=1e-3)
    assert weights == [(id(w), w.tolist()) for w in net.parameters()]
    assert all(module.training for module in net.modules())


def test_a_lazy_module_is_named_and_left_lazy():
    net = nn.Sequential(nn.LazyLinear(1))
    with pytest.raises(ValueError, match=r"lazy modules.*Call the network once"):
        fit(regression(net), X, Y, method="map")
    assert net[0].has_uninitialized_params()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_shortens_rows_and_leaves_the_weight(kind):
    def make():
        embedding = kind(5, 4, max_norm=0.7, norm_type=1.5, sparse=True)
        return nn.Sequential(embedding, nn.Flatten(), nn.Linear(4, 1))

    net, twin, x = seeded(make), seeded(make), torch.arange(17)[:, None] % 5
    before = state_of(net)
    posterior = fit(regression(net), x, Y, method=brief("map"))
    twin.load_state_dict({name: draws[0] for name, draws in posterior.draws.items()})
    np.testing.assert_allclose(posterior.predict(x).mean, twin(x).detach()[:, 0], atol=1e-5)
    assert state_of(net) == before


def test_every_draw_keeps_spectral_norms_bound():
    net = seeded(lambda: parametrizations.spectral_norm(nn.Linear(4, 3, bias=False)))
    posterior = fit(regression(net), X, X[:, :3], method=brief("sgld"))
    matrices = posterior.predict(torch.eye(4)).draw_means
    np.testing.assert_allclose(np.linalg.norm(matrices, 2, axis=(1, 2)), 1, atol=1e-3)


@pytest.mark.parametrize("structure", ["full", "kronecker", "diagonal"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_laplace_is_the_same_with_and_without_squeeze(outputs, structure):
    likelihood, y = (
        (bn.nn.Gaussian(), Y) if outputs == 1 else (bn.nn.Categorical(), X[:, :3].argmax(1))
    )
    method, answers = Laplace(steps=3, structure=structure, batch_size=8), []
    for last in (nn.Identity(), Calls(lambda _, x: x.squeeze())):
        model = bn.BNN(network(["weight norm"], outputs=outputs).append(last), likelihood)
        posterior = fit(model, X, y, method=method)
        answers.append([posterior.predict(X[:n]).log_prob(y[:n]) for n in (1, 5)])
    for plain, squeezed in zip(*answers, strict=True):
        np.testing.assert_allclose(squeezed, plain, atol=1e-4)


@pytest.mark.parametrize("way", ["from_draws", "networks"])
def test_members_keep_their_own_buffers(way, tmp_path):
    def make(seed):
        net = network(["leaky in place", "batch norm", "instance norm"], seed)
        return seeded(parametrizations.spectral_norm, net[0][1], seed=seed) and net

    nets = [make(seed) for seed in range(3)]
    for number, net in enumerate(nets):
        net(X * (2 + number) + 1)
        net.eval()
    model, states = regression(nets[0]), [net.state_dict() for net in nets]
    if way == "networks":
        posterior = fit(model, X, Y, method=Ensemble(networks=nets))
    else:
        stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        posterior = bn.Posterior.from_draws(model, stacked)
    expected = torch.stack([net(X.clone())[:, 0] for net in nets]).detach()
    np.testing.assert_allclose(posterior.predict(X).draw_means, expected, atol=1e-5)
    posterior.save(tmp_path / "members.nc")
    loaded = bn.Posterior.load(tmp_path / "members.nc", model)
    np.testing.assert_allclose(loaded.predict(X).draw_means, expected, atol=1e-5)


def test_a_parametrized_last_layer_is_bayesian_as_a_whole():
    net = nn.Sequential(linear(), parametrizations.weight_norm(nn.Linear(4, 1)))
    priors = bn.BNN(net, bn.nn.Gaussian(), bayesian="last").priors
    assert [prior is not None for prior in priors.values()] == [False] * 2 + [True] * 3


def test_a_batch_norm_behind_a_closure_keeps_its_statistics():
    norm = nn.BatchNorm1d(4)
    net = nn.Sequential(Calls(lambda _, x: norm(x), norm=norm), nn.Linear(4, 1))
    before = state_of(net)
    fit(regression(net), X, Y, method=brief("map")).predict(X)
    assert state_of(net) == before


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x if self.training and torch.rand(()) < 1e-9 else x.tanh()


class OwnStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=self.training)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (nn.RReLU, "RReLU"),
        (StochasticDepth, "StochasticDepth"),
        (OwnStatistics, "OwnStatistics"),
        (lambda: quietly(torch.jit.script, nn.BatchNorm1d(4)), "BatchNorm1d"),
    ],
)
def test_a_module_that_would_train_differently_is_named(make, kind):
    net = nn.Sequential(linear(), make(), nn.Linear(4, 1))
    buffers = [buffer.tolist() for buffer in net.buffers()]
    with pytest.warns(UserWarning, match=rf"evaluation mode: '1' \({kind}\)"):
        fit(regression(net), X, Y, method=brief("map"))
    assert buffers == [buffer.tolist() for buffer in net.buffers()]
    with warnings.catch_warnings(action="error"):
        fit(regression(net.eval()), X, Y, method=brief("map"))


@pytest.mark.filterwarnings("error")
def test_torchs_attention_layer_is_mapped_over_draws_without_a_warning():
    def make():
        layer = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 1)).eval()

    nets = [seeded(make, seed=seed) for seed in range(2)]
    draws = torch.func.stack_module_state(nets)[0]
    found = bn.Posterior.from_draws(regression(nets[0]), draws).predict(X).draw_means
    np.testing.assert_allclose(found, [net(X).detach()[:, 0].numpy() for net in nets], atol=1e-5)


def test_attentions_own_dropout_takes_no_number_among_the_masks_of_older_files():
    x, inner, outer = torch.ones(3, 2, 4), torch.ones(12, 4), torch.ones(4, 4)
    with Layers({}) as layers:
        F.multi_head_attention_forward(x, x, x, 4, 2, inner, *[None] * 3, False, 0.3, outer, None)
        F.dropout(x, 0.1)
    assert [call.rate for call in layers.dropouts] == [0.1]
