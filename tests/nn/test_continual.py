"""Priors that remember: one centred on trained weights, and an earlier posterior."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from torch import nn

import bayesnets as bn
from bayesnets.infer import MAP, SVI, Ensemble, Laplace
from bayesnets.nn.precision import Precision
from bayesnets.posterior.draws import FactoredNormal, Rotation
from tests.problems import Conjugate, fit, seeded

PROBLEM = Conjugate.of()
X, Y, DESIGN = PROBLEM.x, PROBLEM.y, np.c_[PROBLEM.x, np.ones(60)]
EXACT = Laplace(steps=0, draws=4000), Laplace(steps=1, draws=4000)


def vector_of(values):
    return torch.cat([values["weight"].flatten(), values["bias"].flatten()]).detach().numpy()


def mode_under(centre, scales, rows=slice(4)):
    design, prior = DESIGN[rows], np.diag(np.broadcast_to(scales, 4) ** -2.0)
    return np.linalg.solve(
        design.T @ design / 0.25 + prior, design.T @ Y[rows] / 0.25 + prior @ centre
    )


def test_a_stated_centre_is_the_networks_weights_when_the_fit_begins(tmp_path):
    def model_of(net):
        return bn.BNN(net, bn.nn.Gaussian(0.5), bn.nn.NormalPrior(0.2, centre="trained"))

    model = model_of(net := nn.Linear(3, 1))
    nn.init.constant_(net.weight, 2.0)
    posterior = fit(model, X[:4], Y[:4], method=EXACT[1])
    expected = mode_under(vector_of(net.state_dict()), 0.2)
    np.testing.assert_allclose(vector_of(posterior.binding.result.centre), expected, atol=1e-4)
    posterior.save(tmp_path / "fit.nc")
    loaded = bn.Posterior.load(tmp_path / "fit.nc", model_of(nn.Linear(3, 1)))
    np.testing.assert_allclose(loaded.predict(X).mean, posterior.predict(X).mean)


def test_the_default_prior_of_a_trained_network_stays_on_its_weights_through_warm_starts():
    net = nn.Linear(3, 1)
    nn.init.constant_(net.weight, 3.0)
    x, method = np.c_[X[:, :2], np.zeros(60)], MAP(steps=250, lr=0.1)
    model, stated = (
        bn.BNN(net, bn.nn.Gaussian(0.5), prior) for prior in (None, bn.nn.NormalPrior())
    )
    first = fit(model, x, Y, method=method, init="trained")
    nn.init.constant_(net.weight, -3.0)
    fits = first, fit(model, x, Y, method=method, init=first)
    fits += fit(model, x, Y, method=method), fit(stated, x, Y, method=method, init="trained")
    unseen = [float(posterior.draws["weight"][0, 0, 2]) for posterior in fits]
    np.testing.assert_allclose(unseen, [3, 3, 0, 0], atol=0.02)


def later(posterior, **options):
    model = posterior.model
    return bn.BNN(model.net, model.likelihood, posterior.as_prior(), **options)


@pytest.mark.parametrize("cuts", [(30,), (2, 40)])  # two rows give a precision of low rank
def test_parts_in_turn_equal_one_fit(cuts, tmp_path):
    model, evidence = PROBLEM.model, 0.0
    for rows in np.split(np.arange(60), cuts):
        fit(model, X[rows], Y[rows], method=EXACT[1]).save(tmp_path / "fit.nc")
        posterior = bn.Posterior.load(tmp_path / "fit.nc", model)
        model, evidence = later(posterior), evidence + posterior.info["log_evidence"]
    PROBLEM.check(posterior, mean=2e-3, variance=0.13)
    marginal = stats.multivariate_normal(cov=0.25 * DESIGN @ DESIGN.T + 0.25 * np.eye(60))
    assert evidence == pytest.approx(marginal.logpdf(Y), abs=0.01)


def test_another_method_and_the_prior_predictive_see_the_correlations():
    first = fit(PROBLEM.model, X[:50], Y[:50], method=EXACT[1])
    method = SVI(guide="full-rank", steps=5000, draws=4000)
    PROBLEM.check(fit(later(first), X[50:], Y[50:], method=method, init=first), 0.15, 0.25)
    probe = np.array([[3.0, 3.0, 0.0], [3.0, -3.0, 0.0]])
    found = bn.prior_predictive(later(first), probe, draws=300, seed=0).draw_means.std(0)
    np.testing.assert_allclose(found, first.predict(probe).draw_means.std(0), rtol=0.15)


def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return x[order] / 16, y[order]


def accuracy(posterior, x, y):
    return (posterior.predict(x).probs.argmax(1) == y).mean()


def test_a_classifier_follows_the_online_laplace_approximation():
    x, y = seeded(torch.randn, 90, 2).double().numpy(), np.arange(90) % 3
    x += np.eye(3, 2)[y] + np.repeat([[0, 0], [1, -1], [-2, 0]], 30, 0)  # the rows drift
    model = bn.BNN(seeded(nn.Linear, 2, 3, False), bn.nn.Categorical(), bn.nn.NormalPrior(1.0))
    mode, precision = np.zeros(6), np.eye(6)

    def loss(w, rows, mean):
        fitted = special.log_softmax(x[rows] @ w.reshape(3, 2).T, 1)[range(30), y[rows]]
        return 0.5 * (w - mean) @ precision @ (w - mean) - fitted.sum()

    for rows in np.split(np.arange(90), 3):
        posterior = fit(model, x[rows], y[rows], method=Laplace(steps=60, lr=0.1, draws=2))
        model, mode = later(posterior), optimize.minimize(loss, mode, (rows, mode)).x
        for row, p in zip(x[rows], special.softmax(x[rows] @ mode.reshape(3, 2).T, 1), strict=True):
            precision += np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row))
    np.testing.assert_allclose(posterior.draws["weight"].mean(0).flatten(), mode, atol=5e-3)


def test_fine_tuning_on_few_rows_keeps_a_networks_accuracy():
    (x, y), net = digits(), seeded(bn.nn.MLP, 64, (32,), 10)
    model, method = bn.BNN(net, bn.nn.Categorical()), MAP(steps=400, lr=0.02)
    trained = fit(model, x[:1000], y[:1000], method=method)
    net.load_state_dict({name: value[0] for name, value in trained.draws.items()})
    tuned = fit(model, x[1000:1100], y[1000:1100], method=method, init="trained")
    assert accuracy(tuned, x[1100:], y[1100:]) > accuracy(trained, x[1100:], y[1100:]) - 0.02


def test_point_estimates_stay_and_the_noise_is_summed_out():
    model = bn.BNN(seeded(bn.nn.MLP, 3, (4,), 1), bn.nn.Gaussian(), bayesian="last")
    first = fit(model, X, Y, method=SVI(guide="low-rank", steps=50, draws=2000))
    found = bn.prior_predictive(later(first, bayesian="last"), X[:3], draws=100, seed=0)
    expected = first.predict(X[:3]).draw_means
    np.testing.assert_allclose(
        found.draw_means.mean(0), expected.mean(0), atol=0.4 * expected.std(0).max()
    )
    second = fit(later(first, bayesian="last"), X, Y, method=SVI(steps=1))
    third = fit(later(second, bayesian="last"), X, Y, method=MAP(steps=0), init=first)
    np.testing.assert_allclose(third.predict(X[:3]).mean, expected.mean(0), atol=0.05)


def test_what_gives_no_prior_is_told_why():
    with pytest.raises(ValueError, match="needs one Gaussian"):
        fit(PROBLEM.model, X, Y, method=Ensemble(steps=1)).as_prior()
    layered = bn.BNN(nn.Linear(3, 1), bn.nn.Gaussian(), bn.nn.HierarchicalPrior())
    with pytest.raises(ValueError, match="hierarchical"):
        fit(layered, X, Y, method=SVI(steps=1)).as_prior()
    first = fit(PROBLEM.model, X, Y, method=EXACT[0])
    with pytest.raises(ValueError, match="bayesian leaves out"):
        later(first, bayesian=["bias"])
    with pytest.raises(ValueError, match="another network"):
        fit(bn.BNN(nn.Linear(2, 1), bn.nn.Gaussian(), first.as_prior()), X[:, :2], Y, method="map")
    with pytest.raises(ValueError, match="tune"):
        fit(later(first), X, Y, method=Laplace(steps=0, tune=True))
    with pytest.raises(ValueError, match="trained already"):
        fit(later(first), X, Y, rescale=True)


def curve(x, seed):
    return np.sin(2 * x[:, 0]) + 0.15 * np.random.default_rng(seed).normal(size=len(x))


def error_on(posterior, x):
    return np.sqrt(np.square(posterior.predict(x).mean - np.sin(2 * x[:, 0])).mean())


def test_a_network_that_forgets_says_so_and_one_that_remembers_is_quiet():
    old, new = np.linspace(-2, 0, 80)[:, None], np.linspace(0, 2, 160)[:, None]
    model = bn.BNN(seeded(bn.nn.MLP, 1, (32,), 1), bn.nn.Gaussian(0.15))
    first = fit(model, old, curve(old, 0), method="svi")
    second = fit(later(first), old + 0.01, curve(old + 0.01, 1), method="svi", init=first)
    assert error_on(second, old) < 0.06
    with pytest.warns(bn.errors.ConvergenceWarning, match="forgotten its earlier rows"):
        third = bn.fit(later(second), new, curve(new, 2), method="laplace", init=second, seed=0)
    assert error_on(third, old) > 0.15


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_the_next_fit_begins_where_its_prior_is_centred(norm):
    x = np.random.default_rng(0).uniform(-2, 2, (300, 1))
    net = seeded(lambda: nn.Sequential(nn.Linear(1, 32), norm(32), nn.Tanh(), nn.Linear(32, 1)))
    first = fit(bn.BNN(net, bn.nn.Gaussian(0.15)), x[:150], curve(x[:150], 0), method="laplace")
    rows = x[150:], curve(x[150:], 1)
    implied = fit(later(first), *rows, method="laplace")
    stated = fit(later(first), *rows, method="laplace", init=first)
    np.testing.assert_allclose(implied.predict(x).mean, stated.predict(x).mean, atol=1e-3)
    assert error_on(implied, x) < 0.05


def test_a_linearised_network_that_strays_from_its_gaussian_says_so():
    x = np.random.default_rng(0).normal(size=(120, 3))
    model, y = bn.BNN(seeded(bn.nn.MLP, 3, (32,), 1), bn.nn.Gaussian()), curve(x, 1)
    first = fit(model, x[:100], y[:100], method="laplace")
    with pytest.warns(bn.errors.ConvergenceWarning, match="forgotten its earlier rows"):
        second = bn.fit(later(first), x[100:], y[100:], method="laplace", init=first, seed=0)
    assert error_on(second, x[:100]) > 2 * error_on(first, x[:100])


@settings(max_examples=24, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sets(st.sampled_from(["rotation", "deflation", "factor", "noise"])))
def test_the_precision_is_the_inverse_of_the_covariance(seed, parts):
    rng = np.random.default_rng(seed)
    scale, root, factor = rng.uniform(0.5, 2, 9), np.eye(9), rng.normal(size=(9, 2))
    left, right = (rng.normal(size=(n, n)) + 3 * np.eye(n) for n in (2, 3))
    index, deflation = rng.permutation(9)[:6], 0.9 * np.linalg.qr(rng.normal(size=(9, 2)))[0]
    options = {}
    if "rotation" in parts:
        root[np.ix_(index, index)] = np.kron(left, right)
        options["rotations"] = [Rotation(*map(torch.tensor, (index.reshape(2, 3), left, right)))]
    root = root * scale
    if "deflation" in parts:
        root, options["deflation"] = root - root @ deflation @ deflation.T, torch.tensor(deflation)
    if "factor" in parts:
        root, options["factor"] = np.c_[root, factor], torch.tensor(factor)
    n = 7 if "noise" in parts else 9
    expected, offset = np.linalg.inv((root @ root.T)[:n, :n]), rng.normal(size=n)
    gaussian = FactoredNormal(torch.zeros(9), torch.tensor(scale), **options)
    found = Precision.of(gaussian).without(torch.arange(n, 9))
    np.testing.assert_allclose(found.diagonal()[:n], expected.diagonal())
    assert found.log_det == pytest.approx(np.linalg.slogdet(expected)[1])
    square = found.square(torch.tensor(np.pad(offset, (0, 9 - n))))
    assert float(square) == pytest.approx(offset @ expected @ offset)
