import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_curve

from bayesnets import Predictive
from bayesnets.analysis.detector import OODDetector
from bayesnets.analysis.ood import ood_metrics, ood_score
from bayesnets.errors import TooFewRowsWarning


def scoring(values):
    """A predictive whose epistemic variance is the square of each value."""
    return Predictive.from_gaussian([values, np.negative(values)], 1.0)


def test_class_scores_match_their_definitions():
    probs = np.random.default_rng(0).dirichlet(np.ones(4), (6, 9))
    pred, mean = Predictive.from_probs(probs), probs.mean(0)
    expected = {
        "entropy": stats.entropy(mean, axis=-1),
        "mutual_information": stats.entropy(probs, mean, axis=-1).mean(0),
        "max_probability": 1 - mean.max(-1),
        "epistemic_variance": probs.var(0).sum(-1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(ood_score(pred, name), values)
    np.testing.assert_allclose(ood_score(pred), expected["mutual_information"])
    np.testing.assert_allclose(ood_score(Predictive.from_probs(mean)), expected["entropy"])


def test_regression_scores_add_up_over_outputs():
    pred = Predictive.from_gaussian([[[1.0, 3.0]], [[-1.0, -3.0]]], 2.0)
    assert ood_score(pred) == pytest.approx([10])
    assert ood_score(pred, "variance") == pytest.approx([18])
    assert ood_score(pred, "mutual_information") == pytest.approx([np.log(5 / 4 * 13 / 4) / 2])


@pytest.mark.parametrize("score", ["entropy", "max_probability"])
def test_very_sure_rows_keep_their_order(score):
    scores = ood_score(Predictive.from_logits([[0, 40], [0, 50], [-np.inf, 0]]), score)
    assert scores[0] > scores[1] > scores[2] == 0


@pytest.mark.arviz
def test_an_arviz_object_serves_as_a_predictive():
    familiar, unusual = scoring([1.0, 3.0]).to_arviz(), scoring([2.0, 4.0]).to_arviz()
    assert ood_metrics(familiar, unusual)["auroc"] == 0.75


few_scores = st.lists(st.sampled_from([0, 1, 2, 3, 4, np.inf]), min_size=1, max_size=30)


@given(few_scores, few_scores, st.sampled_from([0.5, 0.8, 0.95]))
def test_metrics_match_counting_with_ties(familiar, unusual, recall):
    found = ood_metrics(familiar, unusual, recall=recall)
    low, high = np.array(familiar), np.array(unusual)[:, None]
    assert found["auroc"] == pytest.approx(np.mean((high > low) + (high == low) / 2))
    caught, alarms = (high <= high.T).sum(1), (low >= high).sum(1)
    assert found["aupr"] == pytest.approx(np.mean(caught / (caught + alarms)))
    is_unusual = [0] * len(familiar) + [1] * len(unusual)
    fpr, tpr, _ = roc_curve(is_unusual, np.minimum(familiar + unusual, 9), drop_intermediate=False)
    assert found["fpr"] == pytest.approx(fpr[tpr >= recall].min())


@pytest.mark.parametrize(("rows", "rate", "exact"), [(9, 0.1, 0.1), (13, 0.2, 2 / 14)])
def test_the_false_alarm_rate_is_the_theorems(rows, rate, exact):
    # With uniform values, a threshold's true false-alarm rate is known. One rank off moves the
    # mean by 1 / (rows + 1), which is over ten standard errors.
    samples = np.random.default_rng(0).random((300, rows))
    thresholds = [OODDetector(rate).fit(scoring(values)).threshold_ for values in samples]
    rates = 1 - np.sqrt(thresholds)
    assert rates.mean() == pytest.approx(exact, abs=3 * stats.sem(rates))


@given(st.lists(st.integers(0, 5), min_size=11, max_size=25), st.sampled_from([0.1, 0.3, 0.55]))
def test_of_exchangeable_rows_at_most_the_rate_is_flagged_despite_ties(values, rate):
    values, flags = np.array(values, float), []
    for row, value in enumerate(values):
        detector = OODDetector(rate).fit(scoring(np.delete(values, row)))
        (p,), (flag,) = detector.p_values(scoring([value])), detector.predict(scoring([value]))
        assert p == (values >= value).mean()
        assert flag == (p <= rate)
        flags.append(flag)
    assert np.mean(flags) <= rate


def test_too_few_rows_flag_nothing_and_say_so():
    with pytest.warns(TooFewRowsWarning, match="at least 19"):
        detector = OODDetector(0.05).fit(scoring(np.arange(18.0)))
    assert not detector.predict(scoring([1e9]))


def test_a_saved_detector_gives_the_same_answers(tmp_path):
    detector, new = OODDetector(0.25, "variance").fit(scoring(np.arange(9.0))), scoring([6.5, 7.5])
    detector.save(tmp_path / "detector.nc")
    loaded = OODDetector.load(tmp_path / "detector.nc")
    assert loaded.p_values(new).tolist() == [0.3, 0.2]
    assert loaded.predict(new).tolist() == [False, True]


ONE_DRAW, ROWS = Predictive.from_probs([0.2, 0.7]), scoring(np.arange(20.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ood_score(ROWS, "energy"), "score must be one of"),
        (lambda: ood_score(ROWS, "entropy"), "needs a classification"),
        (lambda: ood_score(ONE_DRAW, "mutual_information"), "only one draw"),
        (lambda: ood_score(Predictive.from_gaussian([0.0], 1.0)), "only one draw"),
        (lambda: ood_metrics([0.1, np.nan], [1.0]), "NaN"),
        (lambda: ood_metrics(np.eye(2), [1.0]), "one number per row"),
        (lambda: ood_metrics([0.0], [1.0], "entropy"), "leave out score"),
        (lambda: ood_metrics(ROWS, ONE_DRAW), "comparable"),
        (lambda: OODDetector(5), "between 0 and 1"),
        (lambda: OODDetector().p_values(ROWS), "not fitted"),
        (lambda: OODDetector().fit(ROWS._replace(training=True)), "training rows"),
        (lambda: OODDetector().fit(ROWS).predict(ONE_DRAW), "draws=2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
