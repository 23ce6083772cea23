import tracemalloc

import numpy as np
import pytest
from mapie.metrics.calibration import expected_calibration_error
from scipy import special
from sklearn.calibration import calibration_curve

from bayesnets import Predictive
from bayesnets.analysis import ece, ece_interval, mce, reliability_table
from tests.predictive.simulated import classified


def test_confidences_of_zero_and_one_fall_in_the_end_bins():
    table = reliability_table(Predictive.from_probs([0.0, 1.0]), [0, 1], 4, kind="positive")
    assert table["count"].values.tolist() == [1, 0, 0, 1]
    for kind in ("top", "positive"):
        assert ece(Predictive.from_probs([0.92, 1.0]), [1, 0], 10, kind=kind) == pytest.approx(0.46)


def test_probabilities_on_an_edge_stay_in_the_bin_below_it():
    pred = Predictive.from_probs(np.arange(1, 101) / 100)
    assert (reliability_table(pred, [1] * 100, 100, kind="positive")["count"] == 1).all()


@pytest.mark.parametrize(("binning", "strategy"), [("width", "uniform"), ("mass", "quantile")])
def test_bins_agree_with_scikit_learn(binning, strategy):
    logits, y = classified(500, 3)
    pred = Predictive.from_logits(2 * logits)
    table = reliability_table(pred, y, 7, kind="classwise", binning=binning)
    errors = []
    for k in range(3):
        frequency, confidence = calibration_curve(
            y == k, pred.probs[:, k], n_bins=7, strategy=strategy
        )
        np.testing.assert_allclose(
            [table.frequency[k], table.confidence[k]], [frequency, confidence]
        )
        errors.append(np.abs(frequency - confidence))
    options = {"kind": "classwise", "binning": binning}
    assert mce(pred, y, 7, **options) == pytest.approx(np.max(errors))
    assert ece(pred, y, 7, **options) == pytest.approx(np.average(errors, weights=table["count"]))


def test_top_label_ece_agrees_with_mapie():
    logits, y = classified(600, 4)
    pred = Predictive.from_logits(2 * logits)
    right = (pred.probs.argmax(1) == y).astype(int)
    expected = expected_calibration_error(right, pred.probs, 11, "uniform")  # it counts edges
    assert ece(pred, y, 10) == pytest.approx(expected)


def test_equal_probabilities_share_a_bin_whatever_their_order():
    assert ece(Predictive.from_probs([0.5] * 20), [0] * 10 + [1] * 10, binning="mass") == 0


@pytest.mark.parametrize("overconfidence", [1, 3])
def test_the_interval_covers_the_true_ece_even_when_that_is_zero(overconfidence):
    grid = np.linspace(0, 2, 10_001)
    truth = np.mean(special.expit(overconfidence * grid) - special.expit(grid))
    rng, intervals = np.random.default_rng(0), []
    for _ in range(60):
        logits = rng.uniform(-2, 2, 1000)
        y = rng.random(1000) < special.expit(logits)
        pred = Predictive.from_logits(overconfidence * logits)
        intervals.append(ece_interval(pred, y, 10, resamples=100))
    lower, upper = np.transpose(intervals)
    assert np.mean((lower <= truth) & (truth <= upper)) >= 0.85
    assert np.mean(upper - lower) < 0.08


def test_a_million_rows_take_linear_memory():
    rng = np.random.default_rng(0)
    probs = rng.random(1_000_000)
    pred, y = Predictive.from_probs(probs), rng.random(len(probs)) < probs
    tracemalloc.start()
    try:
        error, peak = ece(pred, y, bins=100), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert error < 0.005
    assert peak < 16 * probs.nbytes


@pytest.mark.parametrize(
    "options", [{"bins": 0}, {"bins": 2.5}, {"kind": "all"}, {"binning": "x"}, {"kind": "positive"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ece(Predictive.from_probs([[0.2, 0.3, 0.5]]), [0], **options)
