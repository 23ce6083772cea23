"""The default prior's scales follow the data, so that a wiggle is found among idle columns."""

import numpy as np
import pytest
import torch
from scipy import stats

import bayesnets as bn
from bayesnets.infer.methods.scaled_mclmc import ScaledMCLMC
from bayesnets.posterior.checks.yardstick import left_out_errors
from tests.problems import fit, seeded

NOISE = 0.3


def wiggle(rows, columns, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1.7, 1.7, (rows, columns))
    return x, np.sin(4 * x[:, 0]) + NOISE * rng.normal(size=rows)


def network(columns):
    return bn.BNN(seeded(bn.nn.MLP, columns, (32, 32), 1), bn.nn.Gaussian())


def test_the_default_finds_the_wiggle_and_names_its_column(tmp_path):
    (x, y), (x_new, y_new) = wiggle(150, 4, 0), wiggle(1000, 4, 1)
    fit(network(4), x, y).save(tmp_path / "fit.nc")
    posterior = bn.Posterior.load(tmp_path / "fit.nc", network(4))
    pred = posterior.predict(x_new)
    lower, upper = pred.interval(0.9)
    assert pred.log_prob(y_new).mean() > -stats.norm(scale=NOISE).entropy() - 0.2
    assert np.mean((lower < y_new) & (y_new < upper)) == pytest.approx(0.9, abs=0.05)
    first, *idle = posterior.info["prior_scales"]["hidden.0.weight"]
    assert first > 5 * max(idle)
    assert "between rows" not in str(posterior.check())  # with no ties, that was not measured
    assert set(posterior.draws) == {*dict(network(4).net.named_parameters()), "noise_scale"}


def test_groups_that_share_a_target_are_named_and_not_learned_by_heart():
    rng = np.random.default_rng(0)
    features, effects = rng.normal(size=(600, 6)), 0.7 * rng.normal(size=600)

    def rows(groups):
        x = np.c_[features[groups], rng.normal(size=(len(groups), 6))]
        return x, 0.7 * x[:, 0] + effects[groups] + 0.005 * rng.normal(size=len(groups))

    (x, y), (x_new, y_new) = rows(rng.integers(120, size=240)), rows(np.arange(200, 600))
    with pytest.warns(bn.errors.ConvergenceWarning, match="come in groups"):
        posterior = bn.fit(network(12), x, y, seed=0, progress=False)
    assert "prior_scales" not in posterior.info
    assert posterior.predict(x_new).log_prob(y_new).mean() > -stats.norm(0, 0.7).entropy() - 0.5


def test_sparse_rows_and_rows_without_weight_are_not_taken_for_groups():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.5, 1.5, (20, 6))
    model = bn.BNN(seeded(bn.nn.MLP, 6, (16,), 1), bn.nn.Gaussian(0.005))
    assert "prior_scales" in fit(model, x, np.sin(x).sum(1)).info
    x = np.r_[np.linspace(-2, 0, 25).repeat(2), np.linspace(1, 2, 25)][:, None]
    y, weight = np.sin(2 * x[:, 0]) + 0.05 * rng.normal(size=75), 1.0 * (x[:, 0] < 0.5)
    assert "prior_scales" in fit(network(1), x, y, sample_weight=weight).info


def test_a_constant_target_does_not_hide_anothers_wiggle():
    x, y = wiggle(150, 8, 0)
    model = bn.BNN(seeded(bn.nn.MLP, 8, (32, 32), 2), bn.nn.Gaussian(NOISE))
    posterior = fit(model, x, np.c_[y, np.full(150, 0.1)], method="laplace")
    assert np.std(posterior.predict(x).mean[:, 0] - np.sin(4 * x[:, 0])) < 0.5 * NOISE


def test_the_posterior_is_that_of_the_stated_hierarchy():
    """For a line, the weight sums out in closed form, and t and c by Monte Carlo."""
    x, y = np.array([[1.0], [-1.0]]), np.array([6.0, -6.0])  # the bias is then independent
    model = bn.BNN(seeded(torch.nn.Linear, 1, 1), bn.nn.Gaussian(3.0))
    method = ScaledMCLMC(draws=1500, thin=10, energy_variance=1e-4)
    draws = fit(model, x, y, method=method, may_not_mix=True).draws["weight"].flatten()

    t, c = np.exp(2 * np.random.default_rng(0).normal(size=(2, 400_000)))
    prior, data = 2 * (0.81 + 0.19 * t) * (0.09 + 0.91 * c), 9 / 2  # variances
    chances, shrinkage = stats.norm.pdf(6, scale=np.sqrt(prior + data)), prior / (prior + data)
    mean = np.average(6 * shrinkage, weights=chances)
    square = np.average((6 * shrinkage) ** 2 + data * shrinkage, weights=chances)
    assert float(draws.mean()) == pytest.approx(mean, abs=0.2)  # a fixed prior gives 1.85
    assert float(draws.std()) == pytest.approx(np.sqrt(square - mean**2), rel=0.1)


@pytest.mark.parametrize("options", [{"tune": False}, {"method": "mclmc"}])
def test_the_fixed_prior_can_be_had_and_says_that_it_is_flat(options):
    with pytest.warns(bn.errors.ConvergenceWarning, match="misses a clear signal"):
        posterior = bn.fit(network(4), *wiggle(150, 4, 0), seed=0, progress=False, **options)
    assert "prior_scales" not in posterior.info


@pytest.mark.parametrize("method", ["ensemble", "laplace"])
def test_a_tuned_optimiser_finds_it_too_and_goes_on_from_there(method, tmp_path):
    (x, y), (x_new, y_new) = wiggle(240, 12, 0), wiggle(500, 12, 1)
    fit(network(12), x[:200], y[:200], method=method).save(tmp_path / "fit.nc")
    first = bn.Posterior.load(tmp_path / "fit.nc", network(12))
    for posterior in (first, fit(network(12), x, y, method=method, init=first)):
        assert (
            posterior.predict(x_new).log_prob(y_new).mean() > -stats.norm(0, NOISE).entropy() - 0.25
        )
        assert np.argmax(posterior.info["prior_scales"]["hidden.0.weight"]) == 0


@pytest.mark.parametrize("method", ["ensemble", "svi"])
def test_a_tuned_optimiser_finds_columns_that_matter_only_together(method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (1200, 8))
    y = 2 * np.sin(2 * x[:, 2]) * np.sin(2 * x[:, 5]) + NOISE * rng.normal(size=1200)
    posterior = fit(network(8), x[:200], y[:200], method=method)
    score = posterior.predict(x[200:]).log_prob(y[200:]).mean()
    assert score > -stats.norm(0, NOISE).entropy() - 0.3
    assert set(np.argsort(posterior.info["prior_scales"]["hidden.0.weight"])[-2:]) == {2, 5}


@pytest.mark.parametrize("columns", [4, 30])
def test_the_simple_model_reaches_the_noise_and_finds_nothing_in_noise(columns):
    x, y = map(torch.from_numpy, wiggle(200, columns, 2))
    assert float(left_out_errors(x, y[:, None]).std()) == pytest.approx(NOISE, rel=0.15)
    assert left_out_errors(x, y.flip(0)[:, None]).std() > 0.95 * y.std()


def test_a_poisson_rate_that_underflows_leaves_a_gradient():
    output = torch.tensor([-200.0, 1.0], requires_grad=True)
    bn.nn.Poisson()(output).log_prob(torch.tensor([0.0, 2.0])).sum().backward()
    np.testing.assert_allclose(output.grad, [0, 2 - np.e], rtol=1e-6)
