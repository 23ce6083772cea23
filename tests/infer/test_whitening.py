"""Whitening against Gaussians in closed form, and where a mode would mislead it."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit

import bayesnets as bn
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer import collect, fitting
from bayesnets.infer.identity import identity_of
from bayesnets.infer.whitening import Whitening, placing, rewhiten, scope
from bayesnets.runtime.seeds import Seed

SDS = torch.tensor([1e3, 1e-3, 1.0], dtype=torch.float64)
MEAN = torch.tensor([2e4, 0.5, -3.0], dtype=torch.float64)
CORRELATION = torch.tensor([[1, -0.999, 0], [-0.999, 1, 0], [0, 0, 1]], dtype=torch.float64)
GAUSSIAN = dist.MultivariateNormal(MEAN, SDS[:, None] * CORRELATION * SDS)


def gradient_of(log_density):
    return partial(value_and_grad, lambda theta: -log_density(theta).sum())


def starts_at(*points, dtype=torch.float64):
    return list(torch.tensor(points, dtype=dtype))


def whiten(gradient, starts, seed):
    found = placing.whiten(gradient, starts, 0 * starts[0], seed)
    return found and (found.frames, found.starts)


def variances_in(whitening):
    """The eigenvalues of the Gaussian's covariance in these coordinates."""
    return torch.linalg.svdvals(whitening.scale.double().inverse() @ GAUSSIAN.scale_tril) ** 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gaussian_in_wild_units_becomes_standard_and_starts_are_wider(dtype):
    starts = starts_at(*[[0.0, 0.0, 0.1 * n] for n in range(8)], dtype=dtype)
    whitenings, moved = whiten(
        gradient_of(lambda t: GAUSSIAN.log_prob(t.double())), starts, Seed(0)
    )
    for whitening in whitenings:
        np.testing.assert_allclose(variances_in(whitening), 1, rtol=0.05)
        assert ((whitening.centre - MEAN).abs() < 0.5 * SDS).all()
    assert 1.3 < torch.stack(moved).std() < 3


def test_draws_that_have_not_mixed_whiten_a_gaussian_all_the_same():
    thetas = Seed(0).normal(2, 10, 3, like=MEAN) * SDS * torch.tensor([0.5, 0.4, 2.0])
    plain = Whitening(0 * MEAN, torch.eye(3).double())
    for whitening in rewhiten(gradient_of(GAUSSIAN.log_prob), thetas, [plain] * 2):
        assert 0.45 < variances_in(whitening).min() <= variances_in(whitening).max() < 2.2
    stuck = rewhiten(gradient_of(GAUSSIAN.log_prob), 0 * thetas, [plain] * 2)
    assert torch.equal(stuck[0].scale, plain.scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("centre", [0.0, 4.0])
def test_the_neck_of_a_funnel_is_not_taken_for_a_mode(dtype, centre):
    def log_density(theta):
        log_scale, effects = theta[0], theta[1:]
        prior = dist.Normal(centre, log_scale.exp(), validate_args=False).log_prob(effects)
        return log_scale - log_scale.exp() + (prior - (effects - 1) ** 2 / 200).sum()

    starts = list(Seed(1).normal(2, 5, like=torch.zeros((), dtype=dtype)))
    for whitening in whiten(gradient_of(log_density), starts, Seed(0))[0]:
        # The data say next to nothing, so the scale keeps its prior: 90% lies in 0.05 to 3.
        assert 0.05 < whitening.centre[0].exp() < 3
        assert 0.05 < whitening.scale[1:].norm(dim=1).min() < 3


def test_a_flat_density_has_no_whitening():
    assert whiten(gradient_of(lambda theta: 0 * theta), starts_at([1.0, 2.0]), Seed(0)) is None


@pytest.mark.parametrize(
    ("log_odds", "starts", "centres"),
    [
        (0.0, [-2.0, 2.0], [-2, 2]),  # chains stay apart
        (0.0, [-0.2, -0.3], [-2, 2]),  # one goes to the mode that both missed
        (20.0, [-0.2, -0.3], [2, 2]),  # both leave a mode of no mass
    ],
)
def test_chains_go_to_the_modes_that_have_mass(log_odds, starts, centres):
    weights = dist.Categorical(logits=torch.tensor([0, log_odds]))
    mixture = dist.MixtureSameFamily(weights, dist.Normal(torch.tensor([-2.0, 2.0]), 0.1))
    whitenings, _ = whiten(gradient_of(mixture.log_prob), starts_at(*zip(starts)), Seed(0))
    np.testing.assert_allclose([w.centre[0] for w in whitenings], centres, atol=0.05)


@pytest.mark.parametrize("size", [10, 80])
def test_scouts_find_a_heavy_mode_among_many_latents(size):
    def log_density(theta):
        light, heavy = (dist.Normal(*each).log_prob(theta[0]) for each in [(0, 0.3), (2.5, 0.2)])
        return light.logaddexp(heavy + 20) - theta[1:].square().sum() / 2

    starts = list(0.05 * Seed(1).normal(4, size, like=MEAN))
    whitenings, _ = whiten(gradient_of(log_density), starts, Seed(0))
    assert max(w.centre[0] for w in whitenings) == pytest.approx(2.5, abs=0.05)


YEARS = torch.linspace(1990, 2020, 50)
PRICES = 3e3 * (YEARS - 1900) + 2e4 * Seed(0).normal(50, like=YEARS)


def trend(x, y=None):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1e9).to_event(1))
    pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, 2e4), obs=y)


DESIGN = np.column_stack([np.ones(50), YEARS.double()])
PRECISION = DESIGN.T @ DESIGN / 2e4**2
BEST = np.linalg.lstsq(DESIGN, PRICES.double().numpy(), rcond=None)[0]
MARGINAL, CONDITIONAL = np.diag(np.linalg.inv(PRECISION)) ** 0.5, np.diag(PRECISION) ** -0.5
BRIEF_SVI = bn.infer.SVI(guide="mean-field", init_scale=0.003, steps=100)
BRIEF_MCLMC = bn.infer.MCLMC(chains=1, steps=0, warmup=100, draws=5, thin=1, energy_variance=1e-3)


def check_trend(posterior, sds=MARGINAL):
    draws = np.asarray(posterior.draws["beta"])
    np.testing.assert_allclose((draws.mean(0) - BEST) / MARGINAL, 0, atol=0.25)
    np.testing.assert_allclose(draws.std(0), sds, rtol=0.2)


@pytest.mark.parametrize(
    ("engine", "method"),
    [("compiled", bn.infer.NUTS()), ("eager", bn.infer.NUTS(chains=1, warmup=40, draws=250))],
)
def test_a_regression_in_raw_units_has_its_closed_form(engine, method):
    posterior = bn.fit(trend, YEARS, PRICES, method=method, engine=engine, seed=0, progress=False)
    check_trend(posterior)
    assert posterior.history["loss"].shape == (method.chains, method.warmup + method.draws)


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("method", ["svi", bn.infer.SVI(batch_size=25)])
def test_the_other_methods_find_that_closed_form_too(method):
    check_trend(bn.fit(trend, YEARS, PRICES, method=method, seed=0, progress=False))


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("method", ["auto", "svi"])
@pytest.mark.parametrize("family", ["overflows", "saturates"])
def test_a_link_on_raw_columns_is_fitted_though_it_fails_at_a_random_start(family, method):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(400), rng.integers(1990, 2020, 400), rng.lognormal(10.5, 0.5, 400)]
    eta = x @ [-60.5, 0.03, 1e-5]
    is_count = family == "overflows"
    y = rng.poisson(np.exp(eta)) if is_count else rng.binomial(1, expit(eta))

    def model(x, y=None):
        eta = x @ pyro.sample("beta", dist.Normal(torch.zeros(3), 1e3).to_event(1))
        with pyro.plate("rows", len(x)):
            law = dist.Poisson(eta.exp()) if is_count else dist.Bernoulli(eta.sigmoid())
            pyro.sample("y", law, obs=y)

    best = np.zeros(3)
    for _ in range(30):  # Fisher scoring
        mean = np.exp(x @ best) if is_count else expit(x @ best)
        covariance = np.linalg.inv(x.T * (mean if is_count else mean * (1 - mean)) @ x)
        best += covariance @ x.T @ (y - mean)
    draws = bn.fit(model, x, y, method=method, seed=0, progress=False).draws["beta"].numpy()
    sds = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(0) - best) / sds, 0, atol=0.3)
    np.testing.assert_allclose(draws.std(0), sds, rtol=0.2)


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
def test_a_stated_mean_field_stays_independent_in_the_models_own_sites():
    method = bn.infer.SVI(guide="mean-field", particles=2, draws=1000)
    posterior = bn.fit(trend, YEARS, PRICES, method=method, seed=0, progress=False)
    check_trend(posterior, CONDITIONAL)
    assert abs(np.corrcoef(posterior.draws["beta"].T)[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_gaussians_few_draws_have_its_moments_more_nearly_than_chance_would(seed):
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(40), 1.0).to_event(1))

    method = bn.infer.SVI(guide="mean-field", steps=1000)
    draws = bn.fit(model, args=(), method=method, seed=seed, progress=False).draws["z"]
    # The worst of 40 would be off by about 0.17 and 0.12.
    np.testing.assert_allclose(draws.mean(0), 0, atol=0.04)
    np.testing.assert_allclose(draws.std(0), 1, atol=0.05)


def test_a_short_warm_start_stays_whitened_and_follows_the_new_rows():
    options = {"seed": 0, "progress": False, "engine": "eager"}
    first = bn.fit(trend, YEARS, PRICES + 1e7, method=bn.infer.SVI(steps=400), **options)
    check_trend(bn.fit(trend, YEARS, PRICES, method=bn.infer.SVI(steps=5), init=first, **options))


def without_probes(*args):
    return {key: value for key, value in identity_of(*args).items() if key != "probes"}


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("was_whitened", [True, False])
@pytest.mark.parametrize("method", ["nuts", BRIEF_SVI, BRIEF_MCLMC])
def test_a_checkpoint_goes_on_in_its_own_coordinates(method, was_whitened, tmp_path, monkeypatch):
    options = {"method": method, "seed": 0, "checkpoint": tmp_path / "fit.nc", "progress": False}
    with monkeypatch.context() as patch:
        if not was_whitened:  # write it as version 0.1 did
            patch.setattr(scope, "is_deep", lambda model: True)
            patch.setattr(collect, "is_network", lambda model: True)
            patch.setattr(fitting, "identity_of", without_probes)
        first = bn.fit(trend, YEARS, PRICES, **options)
    again = bn.fit(trend, YEARS, PRICES, **options)
    np.testing.assert_array_equal(again.draws["beta"], first.draws["beta"])
