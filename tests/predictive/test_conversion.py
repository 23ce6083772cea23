"""Outputs of other models: their precision, and signs that they are not what they are called."""

import numpy as np
import pytest
import torch
from scipy import special

from bayesnets import Predictive, analysis, decisions
from tests.predictive.simulated import classified, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "squashed",
    [
        special.softmax(normal(4, 3), -1),
        special.softmax(0.01 * normal(2, 30, 5), -1),
        torch.tensor(normal(30, 50)).softmax(-1).bfloat16(),
        special.expit(2 * normal(50)),
        special.expit(normal(200, 1) * 1.5 - 5),
        special.expit(1000 * normal(50, 3)),
    ],
)
def test_probabilities_are_not_taken_for_logits_in_silence(squashed):
    with pytest.warns(UserWarning, match="from_probs") as caught:
        Predictive.from_logits(squashed)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "logits",
    [
        [0.1, 0.9, 0.5],
        [[0.3, 0.7]],
        np.eye(4),
        np.zeros((100, 3)),
        0.01 * normal(100, 3),
        0.4 + 0.05 * normal(100),
        special.log_softmax(normal(100, 3), -1),
        special.log_softmax(normal(2, 9, 3, 3), -1),
    ],
)
def test_small_logits_and_few_rows_raise_no_alarm(logits):
    assert len(Predictive.from_logits(logits))


def test_classes_on_another_axis_are_noticed():
    images = normal(6, 3, 8, 8)
    for logits in (images, special.log_softmax(normal(6, 3, 5), 1)):
        with pytest.warns(UserWarning, match=r"moveaxis\(a, 1, -1\)"):
            Predictive.from_logits(logits)
    with pytest.raises(ValueError, match=r"moveaxis\(a, 1, -1\)"):
        Predictive.from_probs(special.softmax(images, 1))
    for logits, axis in [(normal(6, 3, 5), 1), (normal(3, 6), 0), (normal(6, 3, 4, 5), 1)]:
        with pytest.raises(ValueError, match=rf"moveaxis\(a, {axis}, -1\)"):
            analysis.accuracy(Predictive.from_logits(logits), logits.argmax(axis))
    cured = Predictive.from_logits(np.moveaxis(images, 1, -1)[None])
    assert analysis.accuracy(cured, images.argmax(1)) == 1
    assert Predictive.from_logits(images, labels=range(8)).classes == 8


def test_labels_tell_the_class_axis_where_shapes_cannot():
    logits = normal(1, 20, 4, 4, 4)
    pred = Predictive.from_logits(logits)
    with pytest.warns(UserWarning, match=r"moveaxis\(a, 2, -1\)"):
        analysis.accuracy(pred, logits[0].argmax(1))
    assert analysis.accuracy(pred, logits[0].argmax(-1)) == 1
    assert analysis.accuracy(pred, normal(20, 4, 4, 4, seed=1).argmax(-1)) < 0.35


def analysed(cast):
    logits, y = classified(40, 7, draws=3)
    probs, loc = cast(special.softmax(logits, -1)), cast(logits[..., 0])
    numbers, targets = Predictive.from_gaussian(loc, cast(np.ones(40))), cast(normal(40))
    conformal = analysis.SplitConformal().fit(numbers, targets, weights=cast(np.ones(40)))
    bounds = [cast(bound) for bound in conformal.predict(numbers, weights=cast(np.ones(40)))]
    return [
        *analysis.evaluate(Predictive.from_probs(probs), cast(y)).iloc[0],
        *analysis.evaluate(Predictive.from_logits(cast(logits)), y).iloc[0],
        *analysis.evaluate(numbers.rescaled(cast(1.0), cast(2.0)), targets).iloc[0],
        *analysis.evaluate(Predictive.from_samples(loc), targets).iloc[0],
        *analysis.coverage_report(bounds, targets, 0.9, groups=cast(y)).coverage,
        *decisions.best_action(Predictive.from_probs(probs), cast(1 - np.eye(7))),
        *decisions.flag_for_review(numbers, budget=3, score=targets),
        *decisions.acquire(Predictive.from_probs(probs), 2, "batchbald", seed=0),
        *Predictive.from_gaussian(loc, 1.0).interval(0.5)[0],
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_the_default_device_change_nothing(dtype):
    def rounded(values):
        return torch.tensor(values, dtype=dtype, device="cpu")

    expected = analysed(lambda values: rounded(values).double().numpy())
    with torch.device("meta"):
        np.testing.assert_allclose(analysed(rounded), expected, 1e-6)


def test_large_whole_numbers_stay_exact():
    start = 2**40 + 1
    pred = Predictive.from_gaussian(torch.arange(3) + start, 1.0)
    assert analysis.rmse(pred, torch.arange(3) + start + 1) == 1
    labels = np.array([2**62, 2**62 + 1])
    assert analysis.accuracy(Predictive.from_probs([0.9, 0.2], labels=labels), labels[::-1]) == 1
