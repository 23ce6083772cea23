import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import bayesnets as bn
from tests.estimators.cases import classifier


def blobs(classes, rows=90, gap=5.0, seed=0):
    codes = np.arange(rows) % classes
    return np.random.default_rng(seed).normal(size=(rows, 3)) + gap * np.eye(3)[codes], codes


@pytest.mark.parametrize(
    ("labels", "form"),
    [
        (["no", "yes"], list),
        ([True, False], np.array),
        ([True, False], lambda y: pd.Series(y, dtype="boolean")),
        ([40, -3, 7], pd.Series),
        (["b", "c", "a"], lambda y: pd.Series(y, dtype="category")),
        (["b", "c", "a"], pl.Series),
    ],
)
def test_labels_round_trip_and_analysis_accepts_them(labels, form):
    x, codes = blobs(len(labels))
    y = [labels[code] for code in codes]
    model = classifier().fit(x, form(y))
    found = model.predict(x).tolist()
    assert found == y
    assert type(found[0]) is type(y[0])
    assert model.classes_.tolist() == sorted(labels)
    expected = log_loss(y, model.predict_proba(x))
    assert -model.predict_dist(x).log_prob(form(y)).mean() == pytest.approx(expected)
    assert bn.analysis.ece(model.predict_dist(x), form(y)) < 0.1


def test_intervals_are_labels_and_survive_a_file(tmp_path):
    x, codes = blobs(3)
    y = pd.cut(5 * codes, [-np.inf, 2, 10, np.inf], right=False)
    classifier().fit(x, y).save(tmp_path / "model.nc")
    assert bn.BayesianClassifier.load(tmp_path / "model.nc").predict(x).tolist() == list(y)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "cat ", "dog"], "spelled almost alike.*'cat', 'cat '"),
        (["cat", "Dog", "dog"], "spelled almost alike.*'Dog', 'dog'"),
        (["cat", "", "dog"], "the label '', which counts as a class"),
    ],
)
def test_doubtful_labels_warn_and_stay_as_given(labels, message):
    x, codes = blobs(3)
    with pytest.warns(UserWarning, match=message):
        assert classifier().fit(x, np.array(labels)[codes]).classes_.tolist() == sorted(labels)


def test_an_unknown_label_is_named():
    x, codes = blobs(2)
    pred = classifier().fit(x, np.array(["cat", "dog"])[codes]).predict_dist(x[:2])
    with pytest.raises(ValueError, match="unknown label 'eel'"):
        bn.analysis.ece(pred, ["cat", "eel"])


def test_probabilities_are_those_of_weighted_logistic_regression():
    x, y = blobs(2, rows=200, gap=1.0)
    weight = 1.0 + 3 * y
    model = classifier(method=bn.infer.MAP(steps=100, lr=0.2)).fit(x, y, weight)
    expected = LogisticRegression().fit(x, y, weight).predict_proba(x)
    np.testing.assert_allclose(model.predict_proba(x), expected, atol=0.02)


def test_conformal_sets_cover_although_a_class_is_absent_from_calibration():
    (x, y), (new, truth) = blobs(3, 3000, gap=1.0), blobs(3, 3000, gap=1.0, seed=1)
    y[0] = 9
    model = classifier(conformal=True).fit(x, y)
    assert 3 not in model._calibration["y"]
    for level in (0.6, 0.9):
        sets = model.predict_set(new, level)
        assert sets.shape == (3000, 4)
        assert sets[np.arange(3000), truth].mean() == pytest.approx(level, abs=0.05)


def test_a_plain_set_is_the_smallest_that_reaches_the_level():
    x, y = blobs(3, gap=1.5)
    model = classifier().fit(x, y)
    probs, sets = model.predict_proba(x), model.predict_set(x, 0.8)
    mass = (probs * sets).sum(1)
    assert (mass >= 0.8).all()
    assert (mass - np.where(sets, probs, 1).min(1) < 0.8).all()


def test_several_columns_of_labels():
    x = np.random.default_rng(0).normal(size=(250, 3))
    truth = special.expit(2 * x[:, :2])
    model = classifier().fit(x, np.random.default_rng(1).random(truth.shape) < truth)
    assert np.abs(model.predict_proba(x) - truth).mean() < 0.06
    np.testing.assert_array_equal(model.predict(x), model.predict_proba(x) > 0.5)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", "a", "a"], "only one class, 'a'"),
        (["a", None, "b"], "missing"),
        (["a", 1, "b"], "mixes text and numbers"),
        ([0.1, 0.2, 0.7], "continuous"),
        ([[0, 2], [1, 1], [0, 0]], "MultiOutputClassifier"),
    ],
)
def test_bad_labels_are_refused_with_their_cause(y, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(np.eye(3), y)
