"""A likelihood whose support moves with a site finds a start, and keeps the data possible."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning, DivergenceError
from bayesnets.model.bound import BoundModel

RANDOM = np.random.default_rng(0)
TIMES = 0.25 + RANDOM.lognormal(-1, 0.5, 100)
WAITS = 0.25 + RANDOM.exponential(1, 10)


def shifted(base, shift):
    return dist.TransformedDistribution(base, [dist.transforms.AffineTransform(shift, 1.0)])


def model_of(likelihood, high=1.0):
    def model(x, y=None):
        s = pyro.sample("s", dist.Uniform(0.0, high))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(s + x), obs=y)

    return model


def on_a_grid(log_density, y, high=1.0):
    grid = np.linspace(0, high, 5001)[1:-1]
    mass = np.exp((terms := log_density(y, grid[:, None]).sum(1)) - terms.max())
    mean = np.average(grid, weights=mass)
    return mean, np.average((grid - mean) ** 2, weights=mass) ** 0.5


@pytest.mark.parametrize(("method", "has_rows"), [("auto", True), ("svi", False)])
def test_a_shifted_lognormal_is_fitted(method, has_rows):
    model = model_of(lambda s: shifted(dist.LogNormal(-1.0, 0.5), s))
    function = model if has_rows else lambda y: model(0 * y, y)
    data = {"x": 0 * TIMES, "y": TIMES} if has_rows else {"args": (TIMES,)}
    draws = bn.fit(function, **data, method=method, seed=0).draws["s"]
    mean, sd = on_a_grid(lambda y, s: stats.lognorm.logpdf(y, 0.5, s, np.exp(-1)), TIMES)
    assert abs(draws.mean() - mean) < 0.25 * sd
    assert draws.std() == pytest.approx(sd, rel=0.2)


@pytest.mark.parametrize(
    ("likelihood", "log_density", "high"),
    [
        (lambda s: shifted(dist.Exponential(1.0), s), stats.expon.logpdf, 1.0),
        (lambda s: dist.Pareto(s, 1.0), lambda y, s: stats.pareto.logpdf(y, 1, scale=s), 1.0),
        (lambda s: dist.Uniform(0.0, s), lambda y, s: stats.uniform.logpdf(y, 0, s), 5.0),
    ],
)
def test_a_sampler_stays_where_the_data_are_possible(likelihood, log_density, high):
    with pytest.warns(ConvergenceWarning, match="Keep the prior within"):
        posterior = bn.fit(
            model_of(likelihood, high), 0 * WAITS, WAITS, method=bn.infer.NUTS(draws=2000), seed=0
        )
    draws, (mean, sd) = np.asarray(posterior.draws["s"]), on_a_grid(log_density, WAITS, high)
    assert np.isfinite(log_density(WAITS.astype("f"), draws[:, None])).all()
    assert abs(draws.mean() - mean) < 0.2 * sd
    assert draws.std() == pytest.approx(sd, rel=0.2)


def test_an_optimiser_that_crosses_the_wall_says_so_and_its_cure_works():
    def fit(high):
        model = model_of(lambda s: shifted(dist.Exponential(1.0), s), high)
        return bn.fit(model, 0 * WAITS, WAITS, method="map", seed=0)

    with pytest.raises(DivergenceError, match="Keep the prior within"):
        fit(1.0)
    assert fit(float(WAITS.min())).draws["s"].item() == pytest.approx(WAITS.min(), abs=0.01)


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
def test_a_shift_for_each_group_is_found_in_a_general_model():
    def model(y):
        with pyro.plate("groups", 20):
            s = pyro.sample("s", dist.Uniform(0.0, 1.0))
            with pyro.plate("rows", 100):
                pyro.sample("y", shifted(dist.LogNormal(-1.0, 0.5), s), obs=y)

    y = TIMES[:, None].repeat(20, 1)
    draws = bn.fit(model, args=(y,), seed=0).draws["s"]
    mean, sd = on_a_grid(lambda y, s: stats.lognorm.logpdf(y, 0.5, s, np.exp(-1)), TIMES)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.3 * sd)


def test_rows_that_no_start_allows_are_refused_with_the_cure():
    with pytest.raises(ValueError, match=r'(?s)y holds -.*out of range.*infer=\{"start"'):
        bn.fit(model_of(lambda s: dist.Uniform(0.0, s)), 0 * WAITS, -WAITS)


def test_a_fixed_support_refuses_with_no_search():
    runs = []

    def likelihood(s):
        runs.append(s)
        return dist.Binomial(torch.full_like(s, 3), s)

    assert not BoundModel(model_of(likelihood), torch.zeros(4), torch.ones(4)).has_walls
    runs.clear()
    with pytest.raises(ValueError, match=r"y holds 4.0, which is out of range") as refusal:
        bn.fit(model_of(likelihood), torch.zeros(4), torch.full((4,), 4.0))
    assert "start" not in str(refusal.value)
    assert len(runs) < 30


def test_predictions_give_no_density_below_a_shift():
    model = model_of(lambda s: shifted(dist.Exponential(1.0), s))
    pred = bn.Posterior.from_draws(model, {"s": torch.tensor([0.2, 0.6])}).predict(np.zeros(3))
    y = np.array([0.1, 0.4, 2.0])
    expected = stats.expon.pdf(y, np.array([[0.2], [0.6]])).mean(0)
    np.testing.assert_allclose(np.exp(pred.log_prob(y)), expected, rtol=1e-5)
