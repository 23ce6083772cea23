from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.compiler.programs import _PROGRAMS
from bayesnets.infer import Ensemble, Epinet, Hypermodel
from bayesnets.infer.method import extension_of
from bayesnets.posterior.binding import extended

both = pytest.mark.parametrize("method", [Epinet, Hypermodel])


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def fit(model, *data, **options):
    return bn.fit(model, *data, **{"seed": 0, "progress": False} | options)


def spread(posterior, x):
    return posterior.predict(x).draw_means.std(0).mean()


def regression(rows):
    x = torch.randn(rows, 1)
    model = bn.BNN(bn.nn.MLP(1, (20,), 1), bn.nn.Gaussian())
    return model, x, 1.5 * x[:, 0].sin() + 0.2 * torch.randn(rows)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)  # registered first, run last
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 6, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x["tokens"]))[0])[:, -1]


def images():
    layers = nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(32 * 10 * 10, 3))
    return net, torch.randn(24, 1, 12, 12), torch.randint(3, (24,))


def tokens():
    return Tokens(), {"tokens": torch.randint(9, (24, 5))}, torch.randint(3, (24,))


@both
def test_doubt_grows_away_from_the_data_and_warm_starts_reuse_the_program(method):
    model, x, y = regression(128)
    far = torch.tensor([[-8.0], [8.0]])
    posterior = fit(model, x, y, method=method())
    assert posterior.points["noise_scale"].item() == pytest.approx(0.2, rel=0.25)
    assert 0.01 < spread(posterior, x) < 0.1  # about 0.2 sqrt(free parameters / 128)
    assert spread(posterior, far) > 5 * spread(posterior, x)

    programs, frozen = [], [name for name in posterior.points if "prior_function" in name]
    for rows in (70, 99):
        later = fit(model, x[:rows], y[:rows], method=method(steps=5), init=posterior, seed=rows)
        programs.append(set(_PROGRAMS))
        assert (later.engine, programs[-1]) == ("compiled", programs[0])
        assert np.abs(later.predict(x).mean - posterior.predict(x).mean).mean() < 0.05
        assert all(torch.equal(later.points[name], posterior.points[name]) for name in frozen)
        assert later.binding.result.state["salt"] == posterior.binding.result.state["salt"]


@both
@pytest.mark.parametrize("case", [images, tokens])
def test_a_draw_is_one_function_for_any_rows_and_through_a_file(method, case, tmp_path):
    net, x, y = case()
    state = torch.get_rng_state()
    settings = method(steps=3, indices=2, draws=4)
    posterior = fit(bn.BNN(net, bn.nn.Categorical()), x, y, method=settings)
    assert torch.equal(state, torch.get_rng_state())
    probs = posterior.predict(x).draw_probs
    assert probs.std(0).mean() > 0.01
    assert [name for name in posterior.draws if "running" not in name] == ["index"]
    posterior.save(tmp_path / "saved.nc")
    loaded = bn.Posterior.load(tmp_path / "saved.nc", bn.BNN(case()[0], bn.nn.Categorical()))
    one_row = {"tokens": x["tokens"][5:6]} if case is tokens else x[5:6]
    np.testing.assert_allclose(loaded.predict(one_row).draw_probs, probs[:, 5:6], atol=1e-5)


def test_a_trained_base_stays_frozen_and_runs_once_for_all_indices():
    net, x, y = images()
    net(x)  # moves the batch norm's statistics
    model, calls = bn.BNN(net.eval(), bn.nn.Categorical()), []
    net[0].register_forward_hook(lambda layer, inputs, output: calls.append(len(output)))
    loader, counts = DataLoader(TensorDataset(x, y), batch_size=12), []
    for steps in (1, 4):
        calls.clear()
        posterior = fit(model, loader, method=Epinet(steps=steps), init="trained")
        counts.append(sum(calls))
    assert counts[1] - counts[0] == 3 * 12

    posterior = fit(model, x, y, method=Epinet(steps=3), init=posterior, engine="eager")
    calls.clear()
    posterior.predict(x)
    assert calls.count(len(x)) == 1
    assert sum(calls) < len(x) + 10  # a few more rows serve to size the chunks
    at_zero = bn.Posterior(model, replace(posterior.binding.result, draws=zero_index()))
    np.testing.assert_allclose(at_zero.predict(x).probs, net(x).softmax(1).detach(), atol=1e-6)


def zero_index():
    return bn.Posterior.from_draws(None, {"index": torch.zeros(1, 8)}).draws


@both
def test_the_prior_function_scales_and_depends_on_the_seed(method):
    model, x = bn.BNN(bn.nn.MLP(10, (50,), 20), bn.nn.Gaussian()), torch.randn(30, 10)

    def untrained(scale, seed):
        settings = method(steps=0, prior_scale=scale, draws=50)
        return fit(model, x, torch.zeros(30, 20), method=settings, seed=seed)

    posterior, other = untrained(100.0, 0), untrained(100.0, 1)
    assert 70 < spread(posterior, x) < 150
    assert spread(untrained(300.0, 0), x) == pytest.approx(3 * spread(posterior, x), rel=0.02)
    name = next(name for name in posterior.points if "prior_function" in name)
    assert not torch.equal(posterior.points[name], other.points[name])


def test_the_epinet_sends_no_gradient_into_the_bases_features():
    net = bn.nn.MLP(2, (5,), 1)
    nn.init.zeros_(net.output.weight)  # so the base's own output sends none either
    weights = dict(net.named_parameters())
    model = extended(bn.BNN(net, bn.nn.Gaussian(1.0)), extension_of(Epinet(), None))
    with pyro.get_param_store().scope():
        trace = pyro.poutine.trace(pyro.condition(model, weights)).get_trace(torch.randn(4, 2))
    trace.nodes["y"]["fn"].mean.sum().backward()
    assert net.output.weight.grad.any()
    assert not net.hidden[0].weight.grad.any()


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (bn.nn.HeteroscedasticGaussian(), 4),
        (bn.nn.StudentT(), 2),
        (bn.nn.NegativeBinomial(), 2),
        (bn.nn.Bernoulli(), 2),
    ],
    ids=str,
)
def test_other_likelihoods_learn_in_double_precision(likelihood, outputs):
    x = torch.randn(60, 2)
    y = ((x + 0.3 * torch.randn(60, 2)) > 0).double()
    model = bn.BNN(nn.Linear(2, outputs).double(), likelihood)
    method = Epinet(steps=40, lr=0.1, hidden=(8,), indices=4, bootstrap=True, prior_scale=0.3)
    mean = fit(model, x, y, method=method).predict(x).mean
    assert np.corrcoef(mean.ravel(), y.ravel())[0, 1] > 0.5


@pytest.mark.parametrize("method", [Epinet, Hypermodel, Ensemble])
def test_a_warm_start_takes_the_prior_scale_that_it_is_given(method):
    model, x, y = regression(60)
    first = fit(model, x, y, method=method(steps=0, prior_scale=1.0))
    one, two, four = (
        fit(model, x, y, method=method(steps=0, prior_scale=scale), init=first)
        .predict(x)
        .draw_means
        for scale in (1.0, 2.0, 4.0)
    )
    assert (two - one).std() > 0.01
    np.testing.assert_allclose(four - one, 3 * (two - one), atol=1e-4)


def test_validation_scores_the_mixture_over_indices():
    model, x, y = regression(60)
    method = Epinet(steps=2, prior_scale=5.0, indices=300, draws=300)
    posterior = fit(model, x[:30], y[:30], method=method, validation=(x[30:], y[30:]))
    expected = -posterior.predict(x[30:]).log_prob(y[30:]).mean()
    assert np.nanmin(posterior.history["validation_loss"]) == pytest.approx(expected, abs=0.25)


def linear(x, y=None, prior=None):
    weights = pyro.sample("weights", prior or dist.Normal(torch.ones(3), 0.5).to_event(1))
    pyro.sample("y", dist.Normal(x @ weights, 0.4), obs=y)


def test_a_hand_written_hypermodel_finds_the_conjugate_posterior():
    x, y = torch.randn(12, 3) * torch.tensor([1.0, 0.3, 0.0]), torch.randn(12)
    covariance = torch.linalg.inv(x.T @ x / 0.4**2 + torch.eye(3) / 0.5**2)
    mean = covariance @ (x.T @ y / 0.4**2 + 1 / 0.5**2)
    method = Hypermodel(index_size=300, indices=64, draws=2000, steps=1500)
    posterior = fit(linear, x, y, method=method)
    warm = fit(linear, x, y, method=Hypermodel(index_size=300, steps=0, draws=2000), init=posterior)
    for draws in (posterior.draws["weights"], warm.draws["weights"]):
        torch.testing.assert_close(draws.mean(0), mean, atol=0.04, rtol=0)
        torch.testing.assert_close(draws.std(0), covariance.diag().sqrt(), rtol=0.12, atol=0)


def test_unfit_models_are_refused_with_a_reason():
    x, y = torch.randn(12, 3), torch.randn(12)

    def correlated(x, y=None):
        linear(x, y, dist.MultivariateNormal(torch.zeros(3), torch.eye(3)))

    pooling = nn.Sequential(nn.LayerNorm(3), nn.AdaptiveAvgPool1d(1))
    points = bn.BNN(nn.Linear(3, 1), bn.nn.Gaussian(), prior={"*": None})
    for model, method, message in [
        (linear, Epinet(), r"must be a bn\.BNN"),
        (bn.BNN(pooling, bn.nn.Gaussian()), Epinet(), "last linear layer"),
        (correlated, Hypermodel(), r"\['weights'\] have no such pair"),
        (linear, Hypermodel(prior_scale=2), r"need a bn\.BNN"),
        (points, Hypermodel(), "have a prior"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(model, x, y, method=method)


@pytest.mark.parametrize(
    "options",
    [{"index_size": 0}, {"indices": 0}, {"prior_scale": -1}, {"weight_scale": 0}, {"bootstrap": 2}],
    ids=str,
)
@both
def test_bad_options_are_named(method, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        method(**options)
