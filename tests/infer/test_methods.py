"""What is particular to each method, and how their uncertainty behaves."""

import copy
import functools

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize, special, stats
from torch import nn

import bayesnets as bn
from bayesnets.infer import MAP, NUTS, SVI, SWAG, Dropout, Ensemble, collect
from tests.model import models
from tests.problems import NAMES, Conjugate, brief, fit, seeded, small_bnn, wavy

X, Y = wavy(60)


class Functional(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.layer = rate, nn.Linear(2, 1, bias=False)

    def forward(self, x):
        return self.layer(F.dropout(x, self.rate))


def test_dropout_has_the_variance_of_its_coins_plus_the_noise():
    net = seeded(Functional, 0.3)
    posterior = fit(
        bn.BNN(net, bn.nn.Gaussian(0.1)), X, Y, method=Dropout(draws=20_000), init="trained"
    )
    terms, pred = X[:5] * net.layer.weight.detach().numpy(), posterior.predict(X[:5])
    np.testing.assert_allclose(pred.mean, terms.sum(1), atol=0.02)
    np.testing.assert_allclose(pred.std**2, 0.01 + (terms**2).sum(1) * 0.3 / 0.7, rtol=0.04)
    assert {name: value.shape for name, value in posterior.draws.items()} == {
        "dropout.0": (20_000, 1, 2)
    }
    assert torch.equal(posterior.points["layer.weight"], net.layer.weight)


def test_training_with_dropout_is_ridge_regression():
    model = bn.BNN(seeded(Functional, 0.3), bn.nn.Gaussian(1.0), bn.nn.NormalPrior(100.0))
    expected = np.linalg.solve(X.T @ X + np.diag((X**2).sum(0)) * 0.3 / 0.7, X.T @ Y)
    np.testing.assert_allclose(
        fit(model, X, Y, method="dropout").points["layer.weight"][0], expected, atol=0.015
    )


def test_learned_dropout_rates_fall_with_more_data():
    few, many = (
        fit(small_bnn(bn.nn.Gaussian(0.5)), *wavy(n), method=Dropout(concrete=True))
        for n in (10, 2000)
    )
    assert few.info["rates"]["dropout.0"] > 0.15 > 0.03 > many.info["rates"]["dropout.0"]


def test_dropout_refuses_what_gives_no_spread():
    for net, message in [
        (nn.Linear(2, 1), "no dropout"),
        (Functional(0.0), "no dropout"),
        (Functional(1.0), r"in \[0, 1\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(bn.BNN(net, bn.nn.Gaussian()), X, Y, method="dropout")
    with pytest.raises(ValueError, match="rate"):
        Dropout(rate=1.0)
    with pytest.raises(ValueError, match="draws"):
        Dropout(draws=1)


def test_bootstrap_members_spread_like_the_estimator():
    problem = Conjugate.of(n=200, prior_scale=10.0)
    posterior = fit(
        problem.model,
        problem.x,
        problem.y,
        method=Ensemble(members=120, bootstrap=True, steps=600, lr=0.05),
    )
    design = np.c_[problem.x, np.ones(200)]
    influence = np.linalg.pinv(design) * (problem.y - design @ problem.mean)  # the sandwich's root
    draws = torch.cat([posterior.draws["weight"][:, 0], posterior.draws["bias"]], 1)
    np.testing.assert_allclose(draws.std(0), np.linalg.norm(influence, axis=1), rtol=0.2)


def test_adversarial_training_minimises_the_worst_case_loss():
    x, y, reach = X[:, :1], Y, 0.05 * np.ptp(X[:, 0])
    model = bn.BNN(
        seeded(nn.Linear, 1, 1, bias=False), bn.nn.Gaussian(1.0), bn.nn.NormalPrior(100.0)
    )

    def loss(w):
        errors = np.abs(y - w * x[:, 0])
        return (errors**2 + (errors + reach * abs(w)) ** 2).sum()

    found = fit(model, x, y, method=Ensemble(members=1, adversarial=0.05)).draws["weight"].item()
    assert found == pytest.approx(optimize.minimize_scalar(loss).x, abs=0.003)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_brier_score_as_the_loss(outputs):
    labels = (Y + X[:, 1] > 0).astype(int)
    likelihood = bn.nn.Bernoulli() if outputs == 1 else bn.nn.Categorical()
    model = bn.BNN(seeded(nn.Linear, 1, outputs, bias=False), likelihood, bn.nn.NormalPrior(100.0))
    weights = (
        fit(model, X[:, :1], labels, method=Ensemble(members=1, loss="brier"))
        .draws["weight"]
        .flatten()
    )
    best = optimize.minimize_scalar(lambda w: ((special.expit(w * X[:, 0]) - labels) ** 2).sum()).x
    assert weights[-1] - weights[:-1].sum() == pytest.approx(best, abs=0.005)


def test_prior_functions_differ_stay_untrained_and_widen_the_spread(tmp_path):
    plain, with_priors, short = (
        fit(small_bnn(), X, Y, method=Ensemble(prior_scale=scale, steps=steps))
        for scale, steps in [(0.0, 1500), (10.0, 1500), (10.0, 2)]
    )
    weights = with_priors.draws["prior_function.output.weight"]
    assert torch.equal(weights, short.draws["prior_function.output.weight"])
    assert len(weights.unique(dim=0)) == 5
    spreads = [
        bn.analysis.decompose(p.predict(5 * X)).epistemic.mean() for p in (plain, with_priors)
    ]
    assert spreads[1] > 2 * spreads[0]
    with_priors.save(tmp_path / "priors.nc")
    loaded = bn.Posterior.load(tmp_path / "priors.nc", small_bnn(seed=5))
    np.testing.assert_allclose(loaded.predict(X).mean, with_priors.predict(X).mean, atol=1e-5)
    with pytest.raises(ValueError, match=r"must be a bn\.BNN"):
        fit(models.factors, models.X, models.Y, method=Ensemble(prior_scale=1.0))


def with_batch_norm(seed):
    net = seeded(
        lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)),
        seed=seed,
    )
    net(torch.tensor(X).float())  # which moves the running statistics
    return net


def test_trained_networks_combine_with_their_own_buffers_and_noise():
    nets = [with_batch_norm(seed) for seed in range(2)]
    pred = fit(bn.BNN(nets[0], bn.nn.Gaussian()), X, Y, method=Ensemble(networks=nets)).predict(X)
    outputs = np.stack(
        [copy.deepcopy(net).eval()(torch.tensor(X).float()).detach()[:, 0] for net in nets]
    )
    np.testing.assert_allclose(pred.draw_means, outputs, atol=1e-5)
    np.testing.assert_allclose(
        pred.arrays["scale"][:, 0], np.sqrt(((outputs - Y) ** 2).mean(1)), rtol=0.03
    )


def test_swag_has_the_moments_of_its_iterates(monkeypatch):
    iterates, add = [], SWAG._add_iterate
    monkeypatch.setattr(
        SWAG, "_add_iterate", lambda *args: iterates.append(args[2].theta.numpy()) or add(*args)
    )
    problem = Conjugate.of()
    method = SWAG(iterates=30, rank=10, draws=20_000)
    posterior = fit(problem.model, problem.x, problem.y, method=method, may_misstate=True)
    draws = torch.cat([posterior.draws["weight"][:, 0], posterior.draws["bias"]], 1).numpy()
    mean, latest = np.mean(iterates, 0), np.array(iterates[-10:])
    covariance = 0.5 * np.diag(np.var(iterates, 0)) + 0.5 * (latest - mean).T @ (latest - mean) / 9
    assert len(iterates) == 30
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.03 * covariance.max() ** 0.5)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.04 * covariance.max())


def test_multiswag_draws_take_turns_among_its_runs():
    weights = fit(
        small_bnn(), X, Y, method=SWAG(members=2, draws=20, steps=600, iterates=10)
    ).draws["hidden.0.weight"]
    assert (weights[::2].mean(0) - weights[1::2].mean(0)).norm() > 3 * weights[::2].std(0).norm()


def test_swag_refreshes_batch_norm_for_each_draw():
    posterior = fit(
        bn.BNN(with_batch_norm(0), bn.nn.Gaussian(0.5)),
        X,
        Y,
        method=brief("swag", lr=0.1),
        init="trained",
    )
    draws = posterior.draws
    inputs = torch.tensor(X).float() @ draws["0.weight"].mT + draws["0.bias"][:, None]
    torch.testing.assert_close(draws["module.0.net.1.running_mean"], inputs.mean(1))
    torch.testing.assert_close(draws["module.0.net.1.running_var"], inputs.var(1))


@pytest.mark.parametrize("name", ["svi", "swag"])
def test_a_compact_posterior_gives_the_same_functions(name, monkeypatch, tmp_path):
    stored = fit(small_bnn(), X, Y, method=brief(name, draws=6))
    monkeypatch.setattr(collect, "MOST_STORED", 0)
    fit(small_bnn(), X, Y, method=brief(name, draws=6)).save(tmp_path / "compact.nc")
    compact = bn.Posterior.load(tmp_path / "compact.nc", small_bnn())
    assert list(compact.draws.stored) == ["noise_scale"]
    torch.testing.assert_close(dict(compact.draws), dict(stored.draws))
    np.testing.assert_allclose(compact.predict(X).std, stored.predict(X).std, rtol=1e-5)


def test_requests_that_cannot_fit_are_refused():
    wide = bn.BNN(bn.nn.MLP(2, (2000,), 1), bn.nn.Gaussian())
    for method, cure in [
        (SVI(guide="full-rank"), "low-rank"),
        (NUTS(draws=10**8), "fewer draws"),
        (SWAG(rank=10**9), "Lower rank"),
    ]:
        with pytest.raises(MemoryError, match=cure):
            fit(wide, X, Y, method=method)


ARCHITECTURES = {
    "CNN": (functools.partial(models.convolutional, nn.BatchNorm2d(3)), models.IMAGES),
    "LSTM": (models.Recurrent, models.TOKENS),
    "attention": (models.Attending, {"tokens": models.TOKENS}),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(name, architecture, tmp_path):
    make, x = ARCHITECTURES[architecture]
    method = brief(name, steps=3, warmup=2, draws=2, chains=1)
    posterior = fit(bn.BNN(seeded(make), bn.nn.Categorical()), x, models.LABELS, method=method)
    assert architecture != "attention" or not {"embed.weight", "again.weight"} & set(
        posterior.draws
    )
    posterior.save(tmp_path / "posterior.nc")
    loaded = bn.Posterior.load(
        tmp_path / "posterior.nc", bn.BNN(seeded(make, seed=1), bn.nn.Categorical())
    )
    few = {"tokens": x["tokens"][:2]} if isinstance(x, dict) else x[:2]
    np.testing.assert_allclose(loaded.predict(few).probs, posterior.predict(x).probs[:2], atol=1e-5)
    if name == "svi" and architecture != "CNN":  # a draw is the plain network with those weights
        net = seeded(make).eval()
        net.load_state_dict({n: value[1] for n, value in posterior.draws.items()}, strict=False)
        inputs = {"tokens": torch.tensor(x["tokens"])} if isinstance(x, dict) else torch.tensor(x)
        np.testing.assert_allclose(
            posterior.predict(x).draw_probs[1], net(inputs).softmax(1).detach(), atol=1e-5
        )


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"dropout", "epinet"}))
def test_hand_written_models_with_point_estimates(name):
    for make in (models.ModuleStyle, models.registered_module):
        y = models.X[:, 0]
        posterior = fit(
            seeded(make), models.X, y, method=brief(name, steps=40, lr=0.05, warmup=10, chains=1)
        )
        assert stats.pearsonr(posterior.predict(models.X).mean, y).statistic > 0.8


def test_the_hand_written_parameters_are_found_by_map():
    rng = np.random.default_rng(0)
    x, y = np.zeros((400, 3)), rng.gamma(5.0, 0.2, 400)
    posterior = fit(models.gamma_regression, x, y, method=MAP())
    best = optimize.minimize_scalar(
        lambda a: -stats.gamma.logpdf(y, a, scale=1 / a).sum(), bounds=(1, 20)
    ).x
    assert posterior.points["shape"] == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("name", ["svi", "ensemble", "sghmc"])
def test_aleatoric_uncertainty_follows_heteroscedastic_noise(name):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1500, 1))
    y = np.sin(x[:, 0]) + (0.1 + 0.2 * x[:, 0] ** 2) * rng.normal(size=1500)
    model = bn.BNN(seeded(bn.nn.MLP, 1, (16,), 2), bn.nn.HeteroscedasticGaussian())
    method = bn.infer.SGHMC(chains=2, draws=20) if name == "sghmc" else name
    grid = np.linspace(-1.8, 1.8, 13)
    noise = np.sqrt(bn.analysis.decompose(fit(model, x, y, method=method).predict(grid)).aleatoric)
    truth = 0.1 + 0.2 * grid**2
    np.testing.assert_array_less(abs(noise - truth), np.minimum(0.06, 0.3 * truth))


def test_with_ten_times_the_data_only_the_epistemic_part_shrinks():
    method = NUTS(chains=2, warmup=150, draws=100, max_tree_depth=6)
    few, many = (
        bn.analysis.decompose(
            fit(small_bnn(), *wavy(n, noise=0.4), method=method, may_not_mix=True).predict(X)
        ).mean()
        for n in (60, 600)
    )
    assert many.epistemic < 0.3 * few.epistemic
    np.testing.assert_allclose([few.aleatoric, many.aleatoric], 0.16, rtol=0.3)


@pytest.mark.parametrize("name", ["map", "svi"])
def test_a_hand_written_classifier_is_not_switched_off_before_it_finds_a_parity(name):
    def model(x, y=None):
        hidden = torch.tanh(x @ models.normal("w1", 4, 16) / 2 + models.normal("b1", 16))
        hidden = torch.tanh(hidden @ models.normal("w2", 16, 16) / 4 + models.normal("b2", 16))
        models.observe(dist.Categorical(logits=hidden @ models.normal("w3", 16, 2) / 2), x, y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 4))
    parity = x[:, :3].prod(1) > 0
    y = (parity ^ (rng.random(1600) < 0.1)).astype(int)
    pred = fit(model, x[:600], y[:600], method=name).predict(x[600:])
    assert bn.analysis.accuracy(pred, parity[600:].astype(int)) > 0.75
