import math

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from joblib.parallel import ThreadingBackend
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

from bayesnets import Predictive
from bayesnets.analysis import CrossConformal
from bayesnets.errors import TooFewRowsWarning
from tests.analysis.conformal.cases import classes, gaussian, inside

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y = X.sum(axis=1) + RNG.normal(size=30)


def linear(x, y):
    return LinearRegression().fit(x, y)


def uneven(x, y):
    """A mean and a spread that both vary by row and by fold."""
    model = linear(x, y)
    return lambda new: gaussian(model.predict(new), 0.1 + np.abs(model.predict(new)))


@pytest.mark.parametrize("folds", [2, 7, "jackknife"])
@pytest.mark.parametrize("joint", [False, True])
def test_intervals_follow_the_definition(folds, joint):
    y, new = np.column_stack([Y, Y**2]), 2 * X[:5]
    conformal = CrossConformal(uneven, 0.8, folds=folds, joint=joint).fit(X, y)
    ends = []
    for row, fold in enumerate(conformal.folds_):
        model = uneven(X[conformal.folds_ != fold], y[conformal.folds_ != fold])
        own, pred = model(X[[row]]), model(new)
        score = np.abs(y[row] - own.mean) / own.std
        reach = (score.max() if joint else score) * pred.std
        ends.append([pred.mean - reach, pred.mean + reach])
    lowers, uppers = np.sort(ends, axis=0).swapaxes(0, 1)
    expected = lowers[math.floor(0.2 * 31) - 1], uppers[math.ceil(0.8 * 31) - 1]
    assert_allclose(conformal.predict(new), expected, rtol=1e-9)


@pytest.mark.parametrize("folds", [4, "jackknife"])
def test_sets_follow_the_definition(folds):
    probs, y = classes(np.random.default_rng(0), 60)

    def train(_, y):
        return lambda new: Predictive.from_logits(np.log(new * (np.bincount(y, minlength=4) + 1)))

    conformal = CrossConformal(train, 0.75, folds=folds).fit(probs[:20], y[:20])
    stranger = 0
    for row, fold in enumerate(conformal.folds_):
        scores = 1 - train(None, y[:20][conformal.folds_ != fold])(probs).probs
        stranger += scores[row, y[row]] >= scores[20:]
    assert_array_equal(conformal.predict(probs[20:]), (stranger + 1) / 21 > 0.25)


def test_one_sided_bounds_are_order_statistics_of_signed_errors():
    def bounds(side):
        conformal = CrossConformal(lambda x, y: lambda new: 0 * new, 0.8, "absolute", side=side)
        return np.ravel(conformal.fit(Y, Y).predict(Y[:1]))

    assert_allclose(bounds("upper"), [-np.inf, np.sort(Y)[24]])
    assert_allclose(bounds("lower"), [np.sort(Y)[5], np.inf])


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.integers(-5, 5))
def test_a_target_tied_with_the_threshold_is_covered(loc, scale, target):
    def train(x, y):
        return lambda new: gaussian(np.full(len(new), loc), scale)

    y = np.full(30, target)
    assert inside(CrossConformal(train, folds=2).fit(X, y).predict(X), y).all()


def test_point_predictions_are_scored_by_their_error():
    expected = CrossConformal(linear, score="absolute").fit(X, Y).predict(X)
    assert_allclose(CrossConformal(linear).fit(X, Y).predict(X), expected)
    for score in ("normalized", "quantile"):
        with pytest.warns(UserWarning, match="needs a spread, but this LinearRegression has none"):
            assert_allclose(CrossConformal(linear, score=score).fit(X, Y).predict(X), expected)


def test_too_few_rows():
    with pytest.warns(TooFewRowsWarning, match="has 8"):
        bounds = CrossConformal(uneven, folds=2).fit(X[:8], Y[:8]).predict(X[:1])
    assert_array_equal(bounds, [[-np.inf], [np.inf]])
    assert np.isfinite(CrossConformal(uneven, folds=2).fit(X[:9], Y[:9]).predict(X[:1])).all()


def test_a_class_missing_from_a_fold_keeps_its_column():
    y = np.where(X[:, 0] > 0, "yes", "no")
    y[0] = "fax"  # one row, and first in order
    conformal = CrossConformal(lambda x, y: LogisticRegression().fit(x, y), 0.8).fit(X, y)
    assert conformal.scores_[0] == 1
    assert conformal.labels_ == ["fax", "no", "yes"]
    assert_array_equal(conformal.predict([[-3, 0], [3, 0]]), [[0, 1, 0], [0, 0, 1]])


def shuffled_index(values):
    return pd.DataFrame(values, index=np.arange(len(values))[::-1])


@pytest.mark.parametrize(
    "container", [np.ndarray.tolist, torch.tensor, shuffled_index, pl.DataFrame]
)
def test_rows_reach_train_in_their_container(container):
    def train(x, y):
        assert type(x["inputs"]) is type(container(X))
        model = linear(np.asarray(x["inputs"]), np.asarray(y))
        return lambda new: model.predict(np.asarray(new["inputs"]))

    conformal = CrossConformal(train, score="absolute").fit({"inputs": container(X)}, container(Y))
    expected = CrossConformal(linear, score="absolute").fit(X, Y).predict(X)
    assert_allclose(conformal.predict({"inputs": container(X)}), expected)


def test_folds_go_to_the_chosen_joblib_backend():
    class Counting(ThreadingBackend):
        jobs = 0

        def submit(self, batch, callback=None):
            Counting.jobs += len(batch)
            return super().submit(batch, callback)

    with joblib.parallel_config(Counting(), n_jobs=2):
        spread = CrossConformal(uneven, folds=5).fit(X, Y)
    assert Counting.jobs == 5
    assert_array_equal(spread.predict(X), CrossConformal(uneven, folds=5).fit(X, Y).predict(X))


def test_blocks_of_new_rows_change_nothing(monkeypatch):
    conformal = CrossConformal(uneven, folds=3).fit(X, Y)
    whole = conformal.predict(X)
    monkeypatch.setattr("bayesnets.analysis.conformal.cross._PREDICTIONS_AT_ONCE", 21)
    assert_allclose(conformal.predict(X), whole, rtol=1e-12)


def test_misuse():
    def svm(x, y):
        return LinearSVC().fit(x, y)

    for misuse, error, message in [
        (lambda: CrossConformal(LinearRegression()), TypeError, "train must be a function"),
        (lambda: CrossConformal(linear, folds=1), ValueError, "folds"),
        (lambda: CrossConformal(linear).predict(X), ValueError, "not fitted"),
        (lambda: CrossConformal(linear).fit(X, Y[1:]), ValueError, r"\[30, 29\]"),
        (lambda: CrossConformal(linear, folds=31).fit(X, Y), ValueError, "fewer folds"),
        (lambda: CrossConformal(pytest.fail).fit(X, Y * np.nan), ValueError, "missing values"),
        (lambda: CrossConformal(LinearRegression().fit).fit(X, Y), ValueError, "same object"),
        (lambda: CrossConformal(lambda x, y: None).fit(X, Y), TypeError, "returned NoneType"),
        (lambda: CrossConformal(svm).fit(X, Y > 0), TypeError, "need probabilities"),
    ]:
        with pytest.raises(error, match=message):
            misuse()


@pytest.mark.parametrize("folds", [3, "jackknife"])
def test_masked_rows_count_for_nothing(folds):
    def train(x, y):
        def predict(new):
            pred = gaussian(new.sum(axis=1), np.ones(len(new)))
            return pred._replace(terms={"weight": 1.0 * (new[None, :, 0] > 0)})

        return predict

    counts = X[:, 0] > 0
    y, new = np.where(counts, Y, np.nan), np.ones((1, 2))
    errors = np.sort(np.abs(Y - X.sum(axis=1))[counts])
    half = errors[math.ceil((len(errors) + 1) * 0.75) - 1]
    found = CrossConformal(train, 0.75, folds=folds).fit(X, y).predict(new)
    assert_allclose(np.ravel(found), [2 - half, 2 + half])
    with pytest.warns(TooFewRowsWarning, match=str(counts.sum())):
        CrossConformal(train, 0.96, folds=folds).fit(X, y)


def test_a_missing_target_that_counts_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        CrossConformal(lambda x, y: lambda new: new[:, 0]).fit(X, np.append(Y[1:], np.nan))


def test_the_multiprocessing_backend_takes_a_lambda():
    conformal = CrossConformal(lambda x, y: LinearRegression().fit(x, y), folds=2, seed=0)
    alone = conformal.fit(X, Y).predict(X)
    with joblib.parallel_config("multiprocessing", n_jobs=2):
        assert_allclose(conformal.fit(X, Y).predict(X), alone)
