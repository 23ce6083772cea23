import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bayesnets import Predictive
from bayesnets.analysis import AdaptiveConformal, SplitConformal
from bayesnets.errors import TooFewRowsWarning
from tests.analysis.conformal.cases import classes, inside, standard

pytestmark = pytest.mark.filterwarnings("error", "ignore:The working level")
ONE = standard(1)


def started(level=0.9, rows=200, **options):
    y = np.random.default_rng(0).normal(size=rows)
    return AdaptiveConformal(level, **options).fit(standard(rows), y)


def test_it_starts_as_split_conformal():
    y = np.arange(1.0, 100)
    for kind in (AdaptiveConformal, SplitConformal):
        assert kind(0.55).fit(standard(99), y).predict(ONE)[1] == 55
    with pytest.warns(TooFewRowsWarning, match="has 8"):
        assert started(rows=8).predict(ONE)[1] == np.inf


def test_steps_by_hand():
    stream = AdaptiveConformal(0.5, rate=0.25, window=9).fit(standard(9), np.arange(1, 10))
    assert stream.update(ONE, [100]).working_level == 0.625
    assert stream.predict(ONE)[1] == 8  # rank 7 of 2, 3, ..., 9, 100
    assert stream.update(ONE, [8]).working_level == 0.5
    assert stream.predict(ONE)[1] == 7  # rank 5 of 3, 4, ..., 8, 8, 9, 100


def test_late_outcomes_are_judged_by_what_was_issued():
    stream = started(rate=0.01)
    assert_allclose(stream.update(ONE, [0], issued=([1], [2])).working_level, 0.909)
    assert_allclose(stream.update(ONE, [50], issued=([0], [99])).working_level, 0.908)


@pytest.mark.parametrize("delay", [0, 3, 99])
def test_replay_is_the_loop(delay):
    y, looped, replayed, issued = np.linspace(0, 4, 20), started(), started(), []
    for t in range(20 + delay):
        if t < 20:
            issued.append(looped.predict(ONE))
        if t >= delay:
            looped.update(ONE, y[[t - delay]], issued=issued[t - delay])
    assert_array_equal(replayed.replay(standard(20), y, delay=delay), np.hstack(issued))
    assert replayed.working_level == looped.working_level


@settings(max_examples=10)
@given(st.sampled_from([0.1, 0.5, "auto"]), st.integers(0, 5), st.sampled_from([0.98, 1.02]))
def test_the_bound_holds_on_streams_that_only_grow_or_shrink(rate, delay, growth):
    y = growth ** np.arange(500)
    coverage = inside(started(0.5, rate=rate).replay(standard(500), y, delay=delay), y).mean()
    first, last = (100**-0.5, 600**-0.5) if rate == "auto" else (rate, rate)
    assert abs(coverage - 0.5) <= (1 + (delay + 1) * first) / (500 * last)


@pytest.mark.parametrize(("rate", "delay"), [(0.01, 0), ("auto", 0), ("auto", 20)])
def test_intervals_recover_after_a_shift(rate, delay):
    y = np.random.default_rng(1).normal(2, 3, 1500)
    stream = started(rate=rate, rows=1000)
    assert inside(stream.predict(standard(1500)), y).mean() < 0.4
    lower, upper = stream.replay(standard(1500), y, delay=delay)
    assert inside((lower, upper), y).mean() == pytest.approx(0.9, abs=0.015)
    assert inside((lower, upper), y)[-500:].mean() == pytest.approx(0.9, abs=0.02)
    assert np.isfinite(upper[-500:]).all()


@pytest.mark.parametrize("score", ["lac", "aps"])
def test_sets_recover_after_a_shift(score):
    rng = np.random.default_rng(2)
    (old, y_old), (new, y) = classes(rng, 300), classes(rng, 1000, wrong=True)
    stream = AdaptiveConformal(0.9, score).fit(Predictive.from_probs(old), y_old)
    assert inside(stream.predict(Predictive.from_probs(new)), y).mean() < 0.6
    sets = stream.replay(Predictive.from_probs(new), y)
    assert inside(sets, y).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("joint", [False, True])
def test_several_outputs(joint):
    rng = np.random.default_rng(3)
    stream = AdaptiveConformal(0.8, joint=joint).fit(standard(100, 2), rng.normal(size=(100, 2)))
    y = rng.normal(0, [3, 2], (800, 2))
    covered = inside(stream.replay(standard(800, 2), y), y)
    assert_allclose((covered.all(axis=1) if joint else covered).mean(axis=0), 0.8, atol=0.02)


def test_large_batches_do_not_overshoot():
    stream, rng, coverage = started(rate=0.05, rows=2000), np.random.default_rng(4), []
    for y in rng.normal(0, 2, (12, 2000)):
        coverage.append(inside(stream.predict(standard(2000)), y).mean())
        stream.update(standard(2000), y)
    assert_allclose(coverage[5:], 0.9, atol=0.04)
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.005)


def test_a_run_of_exact_predictions_is_soon_forgotten():
    stream = started(0.5, rate=0.1)
    assert inside(stream.replay(standard(500), np.zeros(500)), 0).all()
    assert stream.working_level > -0.1


def test_an_unbounded_interval_is_announced():
    stream = started(rate=0.5).update(ONE, [100])
    with pytest.warns(TooFewRowsWarning, match="working level"):
        assert stream.predict(ONE)[1] == np.inf


def test_misuse_loses_nothing():
    stream = started()
    for misuse, message in [
        *[(lambda rate=rate: AdaptiveConformal(rate=rate), "rate") for rate in (0, 2, "fast")],
        (lambda: AdaptiveConformal(window=0), "window"),
        (lambda: AdaptiveConformal().update(ONE, [0]), "not fitted"),
        (lambda: stream.update(ONE, [np.nan]), "(?i)nan|missing|finite"),
        (lambda: stream.update(ONE, [0], issued=([0, 0], [1, 1])), "exactly these rows"),
        (lambda: stream.update(ONE, [0], issued=([1], [0])), "order"),
        (lambda: stream.replay(ONE, [0], delay=-1), "delay"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    assert stream.working_level == 0.9
    assert_array_equal(stream.scores_, started().scores_)
