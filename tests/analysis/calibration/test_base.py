from pathlib import Path

import numpy as np
import pytest

from bayesnets import Predictive, analysis
from tests.predictive.simulated import classified, normal

LOGITS, CODES = classified(60, 3, draws=2)
CLASSES = Predictive.from_logits(LOGITS, labels=list("abc")), np.array(list("abc"))[CODES]
NUMBERS = Predictive.from_gaussian(normal(2, 60), 1.0), normal(60, seed=1)
CASES = [
    (analysis.TemperatureScaling, CLASSES, NUMBERS),
    (analysis.PlattScaling, CLASSES, NUMBERS),
    (analysis.IsotonicCalibration, CLASSES, NUMBERS),
    (analysis.ScaleRecalibration, NUMBERS, CLASSES),
    (analysis.QuantileRecalibration, NUMBERS, CLASSES),
]


@pytest.mark.parametrize(("calibrator", "suited", "unsuited"), CASES)
def test_saving_loading_and_misuse(calibrator, suited, unsuited, tmp_path):
    (pred, y), path = suited, tmp_path / "calibrator.nc"
    for call, argument in [(calibrator().transform, pred), (calibrator().save, path)]:
        with pytest.raises(ValueError, match="not fitted"):
            call(argument)
    fitted = calibrator().fit(pred, y)
    expected = fitted.transform(pred).log_prob(y)
    for arguments, message in [
        ((pred._replace(training=True), y), "training rows"),
        ((pred, y[1:]), r"\(59,\)"),
        (unsuited, f"{calibrator.__name__} needs a"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.fit(*arguments)
    fitted.save(path)
    loaded = calibrator.load(path)
    np.testing.assert_array_equal(loaded.transform(pred).log_prob(y), expected)
    assert loaded.transform(pred._replace(training=True)).training


def test_other_classes_are_refused():
    fitted = analysis.PlattScaling().fit(*CLASSES)
    with pytest.raises(ValueError, match=r"fitted with classes \['a', 'b', 'c'\]"):
        fitted.transform(CLASSES[0]._replace(labels=list("cba")))


def test_a_file_of_format_version_1_opens():
    path = Path(__file__).with_name("temperature_v1.nc")
    pred = Predictive.from_probs([0.9], labels=["no", "yes"])
    after = analysis.TemperatureScaling.load(path).transform(pred)
    np.testing.assert_allclose(after.probs, [[0.25, 0.75]], rtol=1e-6)
    with pytest.raises(ValueError, match="holds a temperature scaling"):
        analysis.PlattScaling.load(path)
