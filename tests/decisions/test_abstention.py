import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bayesnets import Predictive
from bayesnets.decisions import ErrorControl, flag_for_review, risk_coverage

PRED = Predictive.from_probs([0.99, 0.6, 0.2, 0.4])


@pytest.mark.parametrize(
    ("options", "flagged"),
    [
        ({"threshold": 0.1}, [1, 2, 3]),
        ({"budget": 0}, []),
        ({"budget": 1.0}, [0, 1, 2, 3]),
        ({"budget": 0.7}, [1, 3]),
        ({"budget": 3, "threshold": 0.3}, [1, 3]),
        ({"budget": 1, "score": [[5], [0], [5], [1]]}, [0]),
        ({"threshold": 1, "score": [5, 0, 5, 1]}, [0, 2]),
    ],
)
def test_flags_follow_the_threshold_and_the_budget(options, flagged):
    assert np.flatnonzero(flag_for_review(PRED, **options)).tolist() == flagged


def test_a_share_is_taken_as_written():
    pred = Predictive.from_gaussian(np.zeros(100), np.arange(1, 101))
    assert flag_for_review(pred, budget=0.29).tolist() == [False] * 71 + [True] * 29


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=1, max_size=20))
def test_the_curve_is_what_flagging_gives(rows):
    score, y = np.transpose(rows)
    pred = Predictive.from_gaussian(np.zeros(len(y)), 1.0)
    for tolerance, losses in [(None, y**2), (1, np.abs(y) > 1)]:
        curve = risk_coverage(pred, y, score=score, tolerance=tolerance)
        kept = [~flag_for_review(pred, threshold=t, score=score) for t in curve.threshold.values]
        np.testing.assert_allclose(curve.coverage, np.mean(kept, 1))
        np.testing.assert_allclose(curve.risk, [losses[k].mean() for k in kept])
        assert curve.area == pytest.approx(np.mean([losses[score <= s].mean() for s in score]))


def test_a_calibrated_classifier_has_the_known_curve():
    rng = np.random.default_rng(0)
    p = rng.random(100_000)
    pred = Predictive.from_probs(p, labels=["no", "yes"])
    curve = risk_coverage(pred, np.where(rng.random(len(p)) < p, "yes", "no"))
    np.testing.assert_allclose(curve.risk[10_000:], curve.coverage[10_000:] / 4, atol=0.005)
    assert curve.area == pytest.approx(1 / 8, abs=0.002)


def coverages(chance_of_error, rows, repeats, **options):
    """Fit on rows with uniform doubt u, and give each threshold's true coverage."""
    rng, found = np.random.default_rng(0), []
    for u in rng.random((repeats, rows)):
        wrong = rng.random(rows) < chance_of_error(u)
        control = ErrorControl(0.2, **options).fit(Predictive.from_probs(u / 2), wrong)
        found.append(np.clip(2 * control.threshold_, 0, 1))
    return np.array(found)


@pytest.mark.filterwarnings("ignore:These .* rows cannot show")
@pytest.mark.parametrize(
    ("chance_of_error", "is_too_high", "least_failures"),
    [
        (lambda u: 0.2001, lambda coverage: coverage > 0, 0),  # every threshold is barely wrong
        (lambda u: u / 2, lambda coverage: coverage > 0.8, 0.06),  # the risk is coverage / 4
        (lambda u: 0.4 - 0.399 * u, lambda coverage: coverage > 0, 0),  # the score misleads
    ],
    ids=["flat", "rising", "falling"],
)
def test_the_error_rate_fails_no_more_often_than_stated(
    chance_of_error, is_too_high, least_failures
):
    failures = is_too_high(coverages(chance_of_error, 1000, 400, confidence=0.8))
    assert stats.binomtest(int(failures.sum()), 400, 0.2, "greater").pvalue > 0.05
    assert failures.mean() >= least_failures  # refusing everything would also be safe


def test_the_threshold_nears_the_best_with_many_rows():
    assert 0.77 < coverages(lambda u: u / 2, 50_000, 5).mean() < 0.8


def test_a_perfect_model_needs_enough_rows_to_show_it():
    pred, y = Predictive.from_gaussian(np.zeros(100), np.arange(1, 101)), np.full(100, 0.5)
    assert ErrorControl(0.05, tolerance=0.5).fit(pred, y).coverage_ == 1
    with pytest.warns(UserWarning, match="every row is flagged"):  # 0.95 ** 58 > 0.05
        control = ErrorControl(0.05, tolerance=0.5).fit(pred[:58], y[:58])
    assert control.predict(pred).all()


def test_a_saved_threshold_gives_the_same_flags(tmp_path):
    pred = Predictive.from_probs(np.linspace(0, 0.5, 500))
    control = ErrorControl(0.1, score="entropy").fit(pred, np.arange(500) > 300)
    control.save(tmp_path / "control.nc")
    loaded = ErrorControl.load(tmp_path / "control.nc")
    assert 0.6 < loaded.coverage_ < 2 / 3
    assert (~loaded.predict(pred)).mean() == control.coverage_
    assert repr(loaded) == repr(control)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flag_for_review(PRED), "threshold on the score"),
        (lambda: flag_for_review(PRED, budget=2.5), "budget must be"),
        (lambda: flag_for_review(PRED, budget=-1), "budget must be"),
        (lambda: flag_for_review(PRED, threshold=np.nan), "threshold must be"),
        (lambda: flag_for_review(PRED, budget=1, score=[1, 2]), "score has 2 rows"),
        (lambda: risk_coverage(PRED, [0, 1]), "y has shape"),
        (lambda: risk_coverage(PRED, [0] * 4, tolerance=1), "needs a regression"),
        (lambda: ErrorControl(confidence=95), "between 0 and 1"),
        (lambda: ErrorControl(tolerance=-1), "at least 0"),
        (lambda: ErrorControl().predict(PRED), "not fitted"),
        (lambda: ErrorControl().fit(Predictive.from_gaussian([0], 1), [0]), "give tolerance"),
        (lambda: ErrorControl().fit(PRED._replace(training=True), [0] * 4), "training rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
