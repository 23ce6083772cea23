import numpy as np
import pyro.distributions as dist
import pytest
from scipy import integrate, stats

from bayesnets import Predictive, analysis
from bayesnets.analysis import QuantileRecalibration, ScaleRecalibration
from tests.predictive.simulated import normal, predictive_of


def test_one_gaussian_is_stretched_by_its_root_mean_square_error():
    loc, y = normal(1, 100, 2), normal(100, 2, seed=1) * [1, 1e7]
    factor = ScaleRecalibration().fit(Predictive.from_gaussian(loc, 0.5), y).factor_
    np.testing.assert_allclose(factor, np.sqrt(((y - loc[0]) ** 2).mean(0)) / 0.5, rtol=1e-5)


def test_stretching_a_mixture_keeps_its_mean_and_its_parts():
    pred = predictive_of(lambda a: dist.StudentT(4.0, a, 1.0), normal(3, 3000))
    y = pred.mean + 3 * (pred.sample(3, seed=0)[np.arange(3000) % 3, np.arange(3000)] - pred.mean)
    scaling = ScaleRecalibration().fit(pred, y)
    after = scaling.transform(pred)
    assert scaling.factor_ == pytest.approx(3, rel=0.05)
    np.testing.assert_allclose(after.mean, pred.mean)
    before = analysis.decompose(pred).to_array()
    np.testing.assert_allclose(analysis.decompose(after).to_array(), scaling.factor_**2 * before)


@pytest.fixture(scope="module")
def skewed():
    """Predictions recalibrated to gamma noise in one output and wide Gaussian noise in another."""
    noise = [stats.gamma(4, scale=0.7), stats.norm(-1, 15)]
    centre = normal(8000, 2)
    y = centre + np.transpose([n.rvs(8000, random_state=1) for n in noise])
    pred = Predictive.from_gaussian(centre + np.array([-0.3, 0.3])[:, None, None], 1.0)
    return QuantileRecalibration().fit(pred, y).transform(pred[:3]), centre[:3], noise


def test_quantile_recalibration_recovers_the_true_noise(skewed):
    after, centre, noise = skewed
    for output, truth in enumerate(noise):
        levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
        reached = truth.cdf((after.quantile(levels) - centre)[:, 0, output])
        np.testing.assert_allclose(stats.norm.ppf(reached), stats.norm.ppf(levels), atol=0.1)
        assert abs((after.mean - centre)[0, output] - truth.mean()) < 0.04 * truth.std()
        assert after.std[0, output] == pytest.approx(truth.std(), rel=0.04)
    with pytest.raises(ValueError, match="pooled its draws"):
        analysis.decompose(after)


def test_the_recalibrated_density_cdf_and_samples_agree(skewed):
    after = skewed[0]
    y, h = after.quantile(0.3), 1e-5
    slopes = (after.cdf(y + h) - after.cdf(y - h)) / (2 * h)
    np.testing.assert_allclose(after.cdf(y), 0.3)
    np.testing.assert_allclose(after.log_prob(y), np.log(slopes).sum(1), rtol=1e-5)
    assert (after.sample(1000, seed=0) <= y).mean() == pytest.approx(0.3, abs=0.02)
    np.testing.assert_allclose(after.rescaled([1, 2], [3, 4]).quantile(0.3), y * [3, 4] + [1, 2])


@pytest.mark.arviz
def test_a_recalibrated_predictive_crosses_arviz(skewed):
    back = Predictive.from_arviz(skewed[0].to_arviz())
    np.testing.assert_array_equal(back.interval(), skewed[0].interval())


def test_a_general_family_can_be_recalibrated():
    pred = predictive_of(lambda a: dist.LogNormal(a, 1.0), np.zeros((2, 2000)))
    after = QuantileRecalibration().fit(pred, np.exp(1 + normal(2000) / 2)).transform(pred[0])
    grid = np.linspace(0.01, 40, 4000)
    assert after.mean == pytest.approx(np.exp(1 + 1 / 8), rel=0.03)
    density = np.exp(after[[0] * len(grid)].log_prob(grid))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=0.005)


def test_fattening_a_t_tail_can_cost_its_variance():
    pred = predictive_of(lambda a: dist.StudentT(3.0, a, 1.0), np.zeros((1, 2000)))
    y = stats.t(1.2).rvs(2000, random_state=0)
    assert not np.isfinite(QuantileRecalibration().fit(pred, y).transform(pred[0]).std)


def test_what_cannot_be_recalibrated_is_refused():
    counts = predictive_of(dist.Poisson, np.ones((1, 3)))
    flat = Predictive.from_gaussian([0.0] * 3, 1.0)
    for calibrator in (ScaleRecalibration, QuantileRecalibration):
        with pytest.raises(ValueError, match="poisson"):
            calibrator().fit(counts, [0, 1, 2])
        with pytest.raises(ValueError, match=r"no spread|several different"):
            calibrator().fit(flat, [0, 0, 0])
