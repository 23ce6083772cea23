"""Mean coverage over thousands of independent repeats, against each method's theorem.

Outputs that are covered one by one, and Mondrian groups, share nothing. So where it saves time,
each repeat is one output or one group of a single call.
"""

import numpy as np
import pytest
from scipy import stats

from bayesnets import Predictive
from bayesnets.analysis import AdaptiveConformal, CrossConformal, SplitConformal, coverage_report
from tests.analysis.conformal.cases import assert_mean_within, classes, gaussian, inside, standard

LEVEL, ROWS, EXACT = 0.8, 11, 10 / 12  # rank 10; ranks 9 and 11 are 0.08 away
REPEATS = 2000
either_model = pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])


def regression(rng, shape, wrong):
    """If wrong: biased, surest where the noise is largest, and blind to Cauchy tails."""
    loc, scale = rng.normal(size=shape), rng.uniform(0.2, 2, shape)
    if wrong:
        return gaussian(3 - loc, 0.01 / scale), loc + scale * rng.standard_cauchy(shape)
    return gaussian(loc, scale), rng.normal(loc, scale)


def repeat_of_row(rows):
    return np.repeat(np.arange(REPEATS), rows)


@either_model
@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize("score", ["absolute", "normalized", "quantile"])
def test_split_intervals(score, side, wrong):
    rng = np.random.default_rng(0)
    conformal = SplitConformal(LEVEL, score, side=side)
    conformal.fit(*regression(rng, (ROWS, REPEATS), wrong))
    pred, y = regression(rng, (10, REPEATS), wrong)
    assert_mean_within(inside(conformal.predict(pred), y).mean(axis=0), EXACT)


@either_model
def test_joint_outputs(wrong):
    rng = np.random.default_rng(1)
    conformal = SplitConformal(LEVEL, joint=True)
    conformal.fit(*regression(rng, (REPEATS * ROWS, 3), wrong), groups=repeat_of_row(ROWS))
    pred, y = regression(rng, (REPEATS * 10, 3), wrong)
    covered = inside(conformal.predict(pred, groups=repeat_of_row(10)), y).all(axis=1)
    assert_mean_within(covered.reshape(REPEATS, -1).mean(axis=1), EXACT)


def set_coverage(sample, **options):
    (old, y_old), (new, y) = sample(REPEATS * ROWS), sample(REPEATS * 10)
    conformal = SplitConformal(LEVEL, **options)
    conformal.fit(Predictive.from_probs(old), y_old, groups=repeat_of_row(ROWS))
    sets = conformal.predict(Predictive.from_probs(new), groups=repeat_of_row(10))
    return inside(sets, y).reshape(REPEATS, -1).mean(axis=1)


@either_model
@pytest.mark.parametrize("randomized", [True, False])
@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
def test_split_sets(score, randomized, wrong):
    rng = np.random.default_rng(2)
    options = {"score": score, "randomized": randomized}
    coverage = set_coverage(lambda rows: classes(rng, rows, 10, wrong), **options)
    assert_mean_within(coverage, EXACT)


@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
def test_sets_with_ties_and_exact_zeros(score):
    rng = np.random.default_rng(3)

    def sample(rows):
        return rng.multinomial(2, [0.25] * 4, rows) / 2, rng.integers(4, size=rows)

    assert_mean_within(set_coverage(sample, score=score), EXACT, 1)


def test_a_class_that_the_model_slights_is_covered_per_class():
    rng = np.random.default_rng(4)
    old, new = (Predictive.from_probs(rng.dirichlet([8, 1], REPEATS * n)) for n in (2 * ROWS, 10))
    conformal = SplitConformal(LEVEL, per_class=True)
    conformal.fit(old, np.arange(len(old)) % 2, groups=repeat_of_row(2 * ROWS))
    for covered in conformal.predict(new, groups=repeat_of_row(10)).T:
        assert_mean_within(covered.reshape(REPEATS, -1).mean(axis=1), EXACT)


@pytest.mark.filterwarnings("ignore::bayesnets.errors.TooFewRowsWarning")
def test_weights_restore_coverage_under_covariate_shift():
    rng = np.random.default_rng(5)
    x_old, x_new = rng.normal(0, 1, REPEATS * 100), rng.normal(0.8, 1, REPEATS * 10)
    y_old, y_new = rng.normal(0, np.exp(x_old)), rng.normal(0, np.exp(x_new))

    def coverage(old, new):
        conformal = SplitConformal(LEVEL)
        conformal.fit(standard(len(y_old)), y_old, groups=repeat_of_row(100), weights=old)
        region = conformal.predict(standard(len(y_new)), groups=repeat_of_row(10), weights=new)
        return inside(region, y_new).reshape(REPEATS, -1).mean(axis=1)

    assert coverage(None, None).mean() < 0.7
    assert_mean_within(coverage(np.exp(0.8 * x_old), np.exp(0.8 * x_new)), LEVEL, LEVEL + 0.03)


def cross_guarantee(level, rows, folds):
    """Barber et al. (2021), Theorems 1 and 4."""
    loss = min(2 * (1 - 1 / folds) / (rows / folds + 1), (1 - folds / rows) / (folds + 1))
    return 1 - 2 * (1 - level) - loss


@pytest.mark.parametrize(
    ("folds", "model"),
    [(3, "wrong"), ("jackknife", "right"), ("jackknife", "wrong"), ("jackknife", "unstable")],
)
def test_cross_intervals(folds, model):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(22, REPEATS))
    y = x + rng.normal(size=x.shape)

    def train(x, y):
        slope = (x * y).sum(axis=0) / (x * x).sum(axis=0)
        slope = {"right": slope, "wrong": slope - 9, "unstable": np.sin(1000 * slope)}[model]
        return lambda x: slope * x

    conformal = CrossConformal(train, 0.9, "absolute", folds=folds).fit(x[:12], y[:12])
    coverage = inside(conformal.predict(x[12:]), y[12:]).mean(axis=0)
    assert_mean_within(coverage, cross_guarantee(0.9, 12, len(conformal.models_)), 1)
    if model != "unstable":  # the theorem has no ceiling, but stable models stay near 12 in 13
        assert_mean_within(coverage, 0.9, 0.95)


def test_cross_sets_under_a_wrong_and_unstable_model():
    rng = np.random.default_rng(7)

    def train(probs, y):
        return lambda new: Predictive.from_probs(np.roll(new, y.sum(), axis=1))

    coverage = []
    for _ in range(REPEATS):
        probs, y = classes(rng, 40, wrong=True)
        conformal = CrossConformal(train, 0.9, folds=2).fit(probs[:30], y[:30])
        coverage.append(inside(conformal.predict(probs[30:]), y[30:]).mean())
    assert_mean_within(coverage, cross_guarantee(0.9, 30, 2), 1)


@either_model
def test_adaptive_intervals_through_a_shift(wrong):
    rng = np.random.default_rng(8)
    stream = AdaptiveConformal(LEVEL, rate=0.2).fit(*regression(rng, (20, REPEATS), wrong))
    pred, y = regression(rng, (100, REPEATS), wrong)
    y *= np.linspace(1, 10, 100)[:, None]
    with pytest.warns(UserWarning, match="working level"):
        coverage = inside(stream.replay(pred, y), y).mean(axis=0)
    assert np.abs(coverage - LEVEL).max() <= (LEVEL + 0.2) / (0.2 * 100)  # in every repeat


def test_the_reported_band_holds_as_often_as_it_says():
    rng = np.random.default_rng(9)
    conformal = SplitConformal(0.9).fit(standard(50, REPEATS), rng.normal(size=(50, REPEATS)))
    y = rng.normal(size=(400, REPEATS))
    lower, upper = conformal.predict(standard(*y.shape))
    report = coverage_report((lower[:, 0], upper[:, 0]), y[:, 0], 0.9, calibration_rows=50)
    low, high = report.iloc[0][["expected_low", "expected_high"]]
    assert [low, high] == list(stats.betabinom.ppf([0.025, 0.975], 400, 46, 5) / 400)
    coverage = inside((lower, upper), y).mean(axis=0)
    assert_mean_within((low <= coverage) & (coverage <= high), 0.95, 0.96)
