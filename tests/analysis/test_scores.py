import numpy as np
import pyro.distributions as dist
import pytest
import scoringrules as sr
import torch
from scipy import integrate, special, stats
from sklearn import metrics

from bayesnets import Predictive, analysis
from bayesnets.model.mixtures import HurdleGammaMixture
from tests.predictive.simulated import classified, normal, predictive_of


@pytest.mark.parametrize("labels", [["no", "yes"], [2, 5, 9]])
def test_class_scores_agree_with_scikit_learn(labels):
    logits, codes = classified(200, len(labels), draws=3)
    probs, y = special.softmax(logits, -1).mean(0), np.array(labels)[codes]
    row = analysis.evaluate(Predictive.from_logits(logits, labels=labels), y).loc["model"]
    assert row.nll == pytest.approx(metrics.log_loss(y, probs))
    assert row.brier == pytest.approx(metrics.brier_score_loss(codes, probs))
    assert row.accuracy == metrics.accuracy_score(codes, probs.argmax(1))


def test_regression_scores_agree_with_scoringrules():
    loc, y = normal(50), 2 * normal(50, seed=1)
    pred, (lower, upper) = Predictive.from_gaussian(loc, 1.5), stats.norm(loc, 1.5).interval(0.8)
    expected = {
        "rmse": metrics.root_mean_squared_error(y, loc),
        "nll": sr.logs_normal(y, loc, 1.5).mean(),
        "crps": sr.crps_normal(y, loc, 1.5).mean(),
        "coverage": np.mean((lower <= y) & (y <= upper)),
        "width": np.mean(upper - lower),
        "interval_score": sr.interval_score(y, lower, upper, 0.2).mean(),
    }
    table = analysis.evaluate(
        {"ours": pred, "samples": Predictive.from_samples(normal(9, 50))}, y, level=0.8
    )
    assert table.loc["ours", list(expected)].to_dict() == pytest.approx(expected)
    assert table.loc["samples"].isna().tolist() == [name == "nll" for name in table]
    assert analysis.interval_coverage(pred, y, 0.8) == expected["coverage"]
    assert analysis.interval_width(pred, 0.8) == pytest.approx(expected["width"])
    assert analysis.interval_score(pred, y, 0.8) == pytest.approx(expected["interval_score"])


@pytest.mark.parametrize(("draws", "noise"), [(7, 1.0), (200, 1.0), (200, 0.01)])
def test_crps_of_gaussian_mixtures(draws, noise):
    loc, scale = normal(draws, 6), noise * np.exp(normal(draws, 6, seed=1))
    y = np.array([0, 0.5, -1, 3, -40, 1e4])
    found = analysis.crps(Predictive.from_gaussian(loc, scale), y, pointwise=True)
    np.testing.assert_allclose(found, sr.crps_mixnorm(y, loc.T, scale.T), rtol=3e-5)


@pytest.mark.parametrize(
    ("make", "peer", "tolerance"),
    [
        (lambda a: dist.StudentT(1.5, a, 2.0), lambda y, a: sr.crps_t(y, 1.5, a, 2.0), 1e-5),
        (lambda a: dist.Poisson(9 * a.exp()), lambda y, a: sr.crps_poisson(y, 9 * np.exp(a)), 1e-5),
        (
            lambda a: dist.NegativeBinomial(3.0, logits=a),
            lambda y, a: sr.crps_negbinom(y, 3.0, special.expit(-a)),
            1e-5,
        ),
        (lambda a: dist.LogNormal(a, 0.75), lambda y, a: sr.crps_lognormal(y, a, 0.75), 1e-5),
        (
            lambda a: dist.Binomial(30, logits=a),
            lambda y, a: sr.crps_binomial(y, 30, special.expit(a)),
            0.03,
        ),
    ],
)
def test_crps_of_other_families_with_two_outputs(make, peer, tolerance):
    a, y = normal(1, 3, 2), np.array([[1.0, 2], [3, 7], [12, 25]])
    found = analysis.crps(predictive_of(make, a), y, pointwise=True)
    np.testing.assert_allclose(found.ravel(), peer(y.ravel(), a.ravel()), rtol=tolerance)


def test_crps_of_far_apart_draws_and_of_large_counts():
    loc, rate, k = np.array([[0.0], [100.0]]), np.array([[3.0], [1e5]]), np.arange(110_000)

    def integrand(x):
        return (stats.t.cdf(x, 4, loc).mean() - (x >= 1)) ** 2

    edges = [-np.inf, 1, 50, 100, np.inf]
    expected = sum(integrate.quad(integrand, *edges[i : i + 2])[0] for i in range(4))
    pred = predictive_of(lambda a: dist.StudentT(4.0, a, 1.0), loc)
    assert analysis.crps(pred, [1.0]) == pytest.approx(expected, rel=1e-5)
    expected = ((stats.poisson.cdf(k, rate).mean(0) - (k >= 0)) ** 2).sum()
    assert analysis.crps(predictive_of(dist.Poisson, rate), [0]) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("mean", [0.3, 2, 20, 300])
def test_crps_of_mixed_counts_is_the_sum_over_all_counts(mean):
    rng = np.random.default_rng(0)
    logits, y = np.log(mean / 3) + rng.normal(0, 0.1, (20, 30)), rng.poisson(mean, 30)
    counts = np.arange(int(20 * mean) + 40)[:, None]
    cdf = stats.nbinom.cdf(counts[..., None], 3, special.expit(-logits)).mean(1)
    pred = predictive_of(lambda a: dist.NegativeBinomial(3.0, logits=a), logits)
    expected = ((cdf - (counts >= y)) ** 2).sum(0)
    np.testing.assert_allclose(analysis.crps(pred, y, pointwise=True), expected, rtol=5e-5)


def test_crps_of_samples_and_of_tails_too_heavy_to_have_one():
    samples, y = normal(30, 5), normal(5, seed=1)
    expected = sr.crps_ensemble(y, samples.T, estimator="nrg").mean()
    assert analysis.crps(Predictive.from_samples(samples), y) == pytest.approx(expected)
    assert np.isnan(analysis.crps(predictive_of(lambda a: dist.StudentT(0.5, a), [[0.0]]), [0]))


def test_crps_of_an_amount_that_is_almost_surely_zero():
    def amount(logit):
        logits, ones = torch.stack([0 * logit, logit], -1), torch.ones(*logit.shape, 2)
        return HurdleGammaMixture(logits=logits, loc=0 * ones, scale=1e3 * ones, concentration=ones)

    chance = special.expit(-12.0)  # of an exponential amount, so that 1 - F is a multiple of it
    found = analysis.crps(predictive_of(amount, [[-12.0]]), [0.0])
    assert found == pytest.approx(chance**2 * 1e3 / 2, rel=1e-2)


@pytest.mark.parametrize("kind", ["gaussian", "counts", "samples"])
def test_pit_is_uniform_under_the_true_model(kind):
    a = normal(4, 4000)
    if kind == "samples":
        pred, y = Predictive.from_samples(a), normal(4000, seed=1)
    else:
        pred = predictive_of(
            lambda a: dist.Poisson(a.exp()) if kind == "counts" else dist.Normal(a, 1), a
        )
        y = pred.sample(seed=0)[0]
    assert stats.kstest(analysis.pit(pred, y), "uniform").pvalue > 0.01
    assert analysis.regression_calibration_error(pred, y) < 0.01


def test_calibration_error_of_overconfidence_and_of_opposite_biases():
    levels, y = np.arange(1, 100) / 100, normal(20_000, 2)
    expected = np.abs(special.ndtr(special.ndtri(levels) / 2) - levels).mean()
    narrow = Predictive.from_gaussian(np.zeros((1, 20_000, 2)), 0.5)
    assert analysis.regression_calibration_error(narrow, y) == pytest.approx(expected, abs=0.004)
    assert analysis.regression_calibration_error(narrow, y + np.array([50, -50])) == pytest.approx(
        0.5
    )


def test_tools_refuse_the_other_task():
    numbers, classes = Predictive.from_gaussian([0.0], 1.0), Predictive.from_probs([0.5])
    for name in ("accuracy", "brier", "ece", "mce", "ece_interval", "reliability_table"):
        with pytest.raises(ValueError, match=f"{name} needs a classification"):
            getattr(analysis, name)(numbers, [0])
    for name in ("rmse", "crps", "pit", "interval_score", "regression_calibration_error"):
        with pytest.raises(ValueError, match=f"{name} needs a regression"):
            getattr(analysis, name)(classes, [0])
    with pytest.raises(ValueError, match="cannot share"):
        analysis.evaluate([numbers, classes], [0])
