"""Analysis, decisions and plots leave out what a model masks, and weigh what it scales."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression

from bayesnets import Predictive, analysis, decisions, plots
from bayesnets.predictive.terms import Rescoring
from tests.predictive.simulated import classified, normal

ROWS = 300
COPIES = np.random.default_rng(0).integers(4, size=ROWS)
KEPT = COPIES > 0
LOGITS, CODES = classified(ROWS, 3, draws=3)
LOC = normal(ROWS) + 0.5 * normal(3, ROWS, seed=1)
Y = LOC.mean(0) + 2 * normal(ROWS, seed=2)
CLASSES = Predictive.from_logits(2 * LOGITS), CODES, np.where(KEPT, CODES, -100)
NUMBERS = Predictive.from_gaussian(LOC, 1.0), Y, np.where(KEPT, Y, np.nan)

MEANS, TARGETS = normal(3, ROWS, 2), 3 * normal(ROWS, 2, seed=5)
SEEN = normal(ROWS, 2, seed=6) > [-1.0, 0.5]
PAIRS = Predictive.from_gaussian(MEANS, 1.0)._replace(terms={"weight": SEEN[None]})
HOLED = np.where(SEEN, TARGETS, np.nan)


def weighted(pred, weight):
    return pred._replace(terms={"weight": weight[None]})


def output(k):
    return Predictive.from_gaussian(MEANS[:, SEEN[:, k], k], 1.0), TARGETS[SEEN[:, k], k]


def calibrated(calibrator, problem, summary):
    return lambda p, y: summary(calibrator().fit(p, y).transform(problem[0][:20]))


def drawn(plot):
    def numbers(pred, y):
        ax = plot(pred, y, ax=Figure().subplots())
        lines = [np.ravel(line.get_xydata()) for line in ax.lines]
        return np.concatenate([*lines, *(np.ravel(bars.datavalues) for bars in ax.containers)])

    return numbers


def curve(pred, y):
    found = decisions.risk_coverage(pred, y)
    return np.concatenate([found.threshold, found.coverage, found.risk, [found.area]])


# For these, a weight of 3 is as good as three copies.
AVERAGES = [
    (CLASSES, analysis.accuracy),
    (CLASSES, analysis.brier),
    (CLASSES, analysis.ece),
    (CLASSES, lambda p, y: analysis.mce(p, y, kind="classwise")),
    (CLASSES, curve),
    (CLASSES, drawn(plots.accuracy_vs_confidence)),
    (CLASSES, lambda p, y: analysis.TemperatureScaling().fit(p, y).temperature_),
    (NUMBERS, lambda p, y: analysis.evaluate(p, y).drop(columns="nll")),
    (NUMBERS, analysis.interval_coverage),
    (NUMBERS, analysis.interval_score),
    (NUMBERS, lambda p, y: analysis.interval_width(p)),
    (NUMBERS, curve),
    (NUMBERS, drawn(plots.calibration_curve)),
    (NUMBERS, drawn(plots.pit_histogram)),
    (NUMBERS, lambda p, y: analysis.ScaleRecalibration().fit(p, y).factor_),
]
RANKS = [
    (CLASSES, lambda p, y: analysis.SplitConformal(per_class=True).fit(p, y).predict(CLASSES[0])),
    (CLASSES, lambda p, y: analysis.AdaptiveConformal().fit(p, y).update(p, y).working_level),
    (CLASSES, lambda p, y: decisions.ErrorControl(0.45).fit(p, y).threshold_),
    (CLASSES, lambda p, y: analysis.OODDetector().fit(p).p_values(CLASSES[0])),
    (CLASSES, lambda p, y: list(analysis.ood_metrics(p, CLASSES[0][:50]).values())),
    (NUMBERS, lambda p, y: analysis.SplitConformal().fit(p, y).scores_),
    (NUMBERS, lambda p, y: analysis.AdaptiveConformal().fit(p, y).predict(NUMBERS[0])),
]
OTHERS = [
    (CLASSES, analysis.evaluate),
    (CLASSES, analysis.joint_log_loss),
    (CLASSES, lambda p, y: analysis.ece_interval(p, y, resamples=50)),
    (CLASSES, lambda p, y: analysis.reliability_table(p, y, binning="mass").to_dataarray()),
    (CLASSES, drawn(plots.reliability_diagram)),
    (CLASSES, calibrated(analysis.PlattScaling, CLASSES, lambda p: p.probs)),
    (CLASSES, calibrated(analysis.IsotonicCalibration, CLASSES, lambda p: p.probs)),
    (NUMBERS, analysis.evaluate),
    (NUMBERS, calibrated(analysis.QuantileRecalibration, NUMBERS, lambda p: p.cdf(0.5))),
]


@pytest.mark.parametrize(("problem", "result"), AVERAGES + RANKS + OTHERS)
def test_masked_rows_change_nothing(problem, result):
    pred, y, holed = problem
    expected = result(pred[KEPT], y[KEPT])
    np.testing.assert_allclose(result(weighted(pred, KEPT), holed), expected, 1e-6)
    with pytest.raises(ValueError, match="nothing counts"):
        result(weighted(pred, 0 * COPIES), holed)


@pytest.mark.parametrize(("problem", "result"), AVERAGES)
def test_a_scale_weighs_an_average(problem, result):
    (pred, y, holed), rows = problem, np.arange(ROWS).repeat(COPIES)
    expected = result(pred[rows], y[rows])
    np.testing.assert_allclose(result(weighted(pred, 0.1 * COPIES), holed), expected, 1e-5)


@pytest.mark.parametrize(("problem", "result"), RANKS)
def test_ranks_ignore_scales(problem, result):
    pred, y, holed = problem
    np.testing.assert_allclose(result(weighted(pred, COPIES), holed), result(pred[KEPT], y[KEPT]))


def test_padded_tokens_score_as_in_scikit_learn():
    weight, y = COPIES.reshape(30, 10), CLASSES[2].reshape(30, 10)
    pred = weighted(Predictive.from_logits(LOGITS.reshape(3, 30, 10, 3)), weight)
    probs, given = special.softmax(LOGITS, -1).mean(0), {"sample_weight": COPIES}
    accuracy = metrics.accuracy_score(CODES, probs.argmax(1), **given)
    assert analysis.accuracy(pred, y) == pytest.approx(accuracy)
    assert analysis.brier(pred, y) == pytest.approx(metrics.brier_score_loss(CODES, probs, **given))
    np.testing.assert_array_equal(np.isnan(analysis.accuracy(pred, y, pointwise=True)), weight == 0)


def test_curves_are_fitted_with_the_weights():
    probs, y = special.expit(LOC[0]), Y > 0
    pred = weighted(Predictive.from_probs(probs), COPIES)
    peer = IsotonicRegression().fit(probs, y, COPIES).predict(probs[KEPT])
    ours = analysis.IsotonicCalibration().fit(pred, y).transform(pred[KEPT])
    np.testing.assert_allclose(ours.probs[:, 1], peer, atol=1 / KEPT.sum())
    pred = weighted(Predictive.from_probs(np.full(ROWS, 0.5)), np.where(y, 9.0, 1.0))
    share = 9 * y.sum() / (9 * y.sum() + (~y).sum())
    ours = analysis.PlattScaling().fit(pred, y).transform(pred)
    assert ours.probs[0, 1] == pytest.approx(share, abs=0.01)
    y = stats.norm.ppf((np.arange(ROWS) + 0.5) / ROWS)  # tilted by exp(y / 2), this moves by a half
    pred = weighted(Predictive.from_gaussian(np.zeros(ROWS), 1.0), np.exp(y / 2))
    ours = analysis.QuantileRecalibration().fit(pred, y).transform(pred[0])
    assert ours.quantile(0.5) == pytest.approx(0.5, abs=0.02)


def test_each_output_is_calibrated_on_its_own_targets():
    scaling = analysis.ScaleRecalibration().fit(PAIRS, HOLED)
    bent = analysis.QuantileRecalibration().fit(PAIRS, HOLED).transform(PAIRS)
    split = np.array(analysis.SplitConformal().fit(PAIRS, HOLED).predict(PAIRS))
    stream = analysis.AdaptiveConformal(rate=0.001).fit(PAIRS, HOLED).update(PAIRS, 2 * HOLED)
    values, errors = analysis.pit(PAIRS, HOLED), []
    for k in range(2):
        (one, y), rows = output(k), SEEN[:, k]
        assert scaling.factor_[k] == pytest.approx(
            analysis.ScaleRecalibration().fit(one, y).factor_
        )
        alone = analysis.QuantileRecalibration().fit(one, y).transform(one)
        np.testing.assert_allclose(bent.cdf(0.3)[rows, k], alone.cdf(0.3))
        np.testing.assert_allclose(
            split[:, rows, k], analysis.SplitConformal().fit(one, y).predict(one)
        )
        alone = analysis.AdaptiveConformal(rate=0.001).fit(one, y).update(one, 2 * y)
        assert stream.working_level[k] == pytest.approx(alone.working_level[0])
        errors.append(analysis.regression_calibration_error(one, y))
    np.testing.assert_allclose(values, stats.norm.cdf(HOLED, MEANS).mean(0))
    overall = np.average(errors, weights=SEEN.sum(0))
    assert analysis.regression_calibration_error(PAIRS, HOLED) == pytest.approx(overall)


def test_joint_regions_cover_the_outputs_that_count():
    conformal = analysis.SplitConformal(score="absolute", joint=True).fit(PAIRS, HOLED)
    worst = np.nanmax(np.abs(HOLED - MEANS.mean(0))[SEEN.any(1)], 1)
    np.testing.assert_allclose(conformal.scores_[:, 0], worst)


def test_a_stream_skips_masked_outcomes():
    pred, y, holed = NUMBERS
    ours, peer = (analysis.AdaptiveConformal().fit(pred, y / 2 + 1) for _ in range(2))
    ours.update(weighted(pred, 0 * COPIES)[0], [np.nan])
    issued = np.array(ours.replay(weighted(pred, COPIES), holed))
    np.testing.assert_allclose(issued[:, KEPT], peer.replay(pred[KEPT], y[KEPT]))


def test_doubt_is_summed_over_outputs_that_count():
    expected = np.where(SEEN.any(1), (MEANS.var(0) * SEEN).sum(1), np.nan)
    np.testing.assert_allclose(analysis.ood_score(PAIRS), expected)
    np.testing.assert_array_equal(
        decisions.acquire(PAIRS, 9, "variance"), np.argsort(-expected)[:9]
    )
    for score in ("epistemic_variance", expected):
        flagged = decisions.flag_for_review(PAIRS, budget=0.5, score=score)
        assert set(np.flatnonzero(flagged)) == set(np.argsort(-expected)[: SEEN.any(1).sum() // 2])
    assert np.isnan(analysis.OODDetector().fit(PAIRS).p_values(PAIRS)[~SEEN.any(1)]).all()
    assert SEEN[decisions.acquire(PAIRS, 200, "random", seed=0)].any(1).all()
    first = PAIRS._replace(terms={"weight": (SEEN & [True, False])[None]})
    expected = np.flatnonzero(SEEN[:, 0])[decisions.acquire(output(0)[0], 2, "batchbald")]
    np.testing.assert_array_equal(decisions.acquire(first, 2, "batchbald"), expected)


@pytest.mark.parametrize("calibrator", [analysis.TemperatureScaling, analysis.PlattScaling])
def test_calibrators_keep_weights_and_drop_factors_aloud(calibrator):
    pred, y, holed = CLASSES
    fitted = calibrator().fit(weighted(pred, KEPT), holed)
    expected = analysis.nll(fitted.transform(pred[KEPT]), y[KEPT])

    def terms(inputs, y):
        return {"weight": np.tile(y >= 0, (3, 1)), "factors": LOC}

    with pytest.warns(UserWarning, match="pyro.factor"):
        fixed = fitted.transform(pred._replace(terms=terms({}, holed)))
    dependent = pred._replace(rescoring=Rescoring({}, terms))
    with pytest.warns(UserWarning, match="pyro.factor"):
        dependent = calibrator().fit(dependent, holed).transform(dependent)
    assert [analysis.nll(p, holed) for p in (fixed, dependent)] == pytest.approx([expected] * 2)


def test_conformal_prediction_says_that_it_leaves_censored_rows_out():
    pred, y, _ = NUMBERS
    censored = pred._replace(terms={"weight": KEPT[None], "factors": -1.0 * ~KEPT[None]})
    with pytest.warns(UserWarning, match="only rows whose target is observed"):
        ours = analysis.SplitConformal().fit(censored, y)
    theirs = analysis.SplitConformal().fit(pred[KEPT], y[KEPT])
    np.testing.assert_array_equal(ours.predict(pred), theirs.predict(pred))
