import numpy as np
import pytest
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from bayesnets import Predictive
from bayesnets.analysis import IsotonicCalibration, PlattScaling, TemperatureScaling, decompose, ece
from tests.predictive.simulated import classified

CALIBRATORS = [TemperatureScaling, PlattScaling, IsotonicCalibration]


class Scores(ClassifierMixin, BaseEstimator):
    """Hands its inputs to scikit-learn's calibrators as they are."""

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, x):
        return x if len(self.classes_) > 2 else x[:, 1]

    def predict(self, x):
        return x.argmax(1)


@pytest.mark.parametrize(
    ("calibrator", "method", "scores", "classes"),
    [
        (TemperatureScaling, "temperature", np.log, 4),
        (PlattScaling, "sigmoid", special.logit, 2),
        (PlattScaling, "sigmoid", special.logit, 4),
        (IsotonicCalibration, "isotonic", np.asarray, 2),
        (IsotonicCalibration, "isotonic", np.asarray, 4),
    ],
)
def test_agreement_with_scikit_learn(calibrator, method, scores, classes):
    logits, y = classified(2500, classes)
    pred, seen, new = Predictive.from_logits(1.5 * logits), slice(2000), slice(2000, None)
    x = scores(pred.probs)
    peer = CalibratedClassifierCV(FrozenEstimator(Scores().fit(x, y)), method=method)
    ours = calibrator().fit(pred[seen], y[seen]).transform(pred[new])
    np.testing.assert_allclose(
        ours.probs, peer.fit(x[seen], y[seen]).predict_proba(x[new]), atol=5e-4
    )


@pytest.mark.parametrize("draws", [1, 5])
def test_calibrated_logits_times_three_give_a_temperature_of_three(draws):
    logits, y = classified(30_000, 4, draws=draws)
    pred = Predictive.from_logits(3 * logits)
    scaling = TemperatureScaling().fit(pred, y)
    assert scaling.temperature_ == pytest.approx(3, rel=0.03)
    expected = special.softmax(3 * logits / scaling.temperature_, -1)
    np.testing.assert_allclose(scaling.transform(pred).draw_probs, expected)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_overconfidence_is_mended_on_new_rows_and_labels_are_kept(calibrator):
    logits, codes = classified(30_000, 2, draws=2)
    pred = Predictive.from_logits(5 * np.diff(logits), labels=["well", "ill"])
    y = pred.labels[codes]
    after = calibrator().fit(pred[:15_000], y[:15_000]).transform(pred[15_000:])
    # Averaging sharpened draws is no sigmoid distortion, so Platt's curve mends only most of it.
    assert (
        ece(after, y[15_000:])
        < (0.05 if calibrator is PlattScaling else 0.02)
        < 0.07
        < ece(pred, y)
    )
    if calibrator is TemperatureScaling:
        assert (decompose(after).epistemic > 0).all()
    else:
        with pytest.raises(ValueError, match="a calibrator pooled its draws"):
            decompose(after)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("classes", [2, 3])
def test_separable_data_and_absent_classes_give_no_certainty(calibrator, classes):
    y = np.arange(20) % 2
    pred = Predictive.from_logits(np.eye(classes)[y] - 0.5)
    fitted = calibrator().fit(pred, y)
    assert (np.abs(fitted.transform(pred).probs.max(1) - 0.92) < 0.07).all()
    for far in (
        Predictive.from_logits(1e4 * np.eye(classes)),
        Predictive.from_probs(np.eye(classes)),
    ):
        np.testing.assert_allclose(fitted.transform(far).probs.sum(1), 1)


def test_true_classes_of_probability_zero():
    pred, y = (
        Predictive.from_probs([0.0] * 4 + [0.9] * 4 + [1.0] * 4),
        [1, 0, 0, 0] + [1, 1, 1, 0] * 2,
    )
    with pytest.warns(UserWarning, match="2 of 12 rows"):
        assert TemperatureScaling().fit(pred, y).temperature_ == pytest.approx(2)
    for calibrator in (PlattScaling, IsotonicCalibration):
        probs = calibrator().fit(pred, y).transform(pred).probs
        np.testing.assert_allclose(
            probs[[0, -1], 1], [0.25, 0.75], atol=0.1
        )  # smoothed, from 4 rows


@pytest.mark.parametrize(
    ("calibrator", "scale", "shift"),
    [(calibrator, scale, 0) for calibrator in CALIBRATORS for scale in (1e-6, 1e3, 1e9)]
    + [(calibrator, 1, shift) for calibrator in CALIBRATORS[1:] for shift in (50, -2000)],
)
def test_the_size_of_logits_does_not_matter(calibrator, scale, shift, tmp_path):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=2000)
    y = rng.random(2000) < special.expit(logits)
    modest, huge = Predictive.from_logits(logits), Predictive.from_logits(scale * logits + shift)
    calibrator().fit(huge, y).save(tmp_path / "calibrator.nc")
    found = calibrator.load(tmp_path / "calibrator.nc").transform(huge).probs
    np.testing.assert_allclose(
        found, calibrator().fit(modest, y).transform(modest).probs, atol=1e-5
    )


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_huge_logits_of_several_classes_are_calibrated(calibrator):
    logits, y = classified(3000, 4)
    pred = Predictive.from_logits(1e6 * logits + 1e9)
    found = calibrator().fit(pred[:2000], y[:2000]).transform(pred[2000:])
    assert np.abs(found.probs - special.softmax(logits[0, 2000:], -1)).mean() < 0.04
