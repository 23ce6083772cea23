import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import special, stats

from bayesnets.predictive import chunks, families
from bayesnets.predictive.predictive import Predictive
from bayesnets.predictive.targets import targets_of
from tests.predictive.simulated import normal


def test_the_mixtures_mean_is_not_weighted_by_precision():
    assert Predictive.from_gaussian([[0.0], [10.0]], [[0.1], [5.0]]).mean == 5


def test_intervals_cover_observations_and_mean_intervals_cover_means():
    pred = Predictive.from_gaussian(normal(200, 3000), 2.0)
    truth = normal(3000, seed=1)
    y = truth + 2 * normal(3000, seed=2)
    for values, (lower, upper) in [(y, pred.interval(0.9)), (truth, pred.mean_interval(0.9))]:
        assert np.mean((lower <= values) & (values <= upper)) == pytest.approx(0.9, abs=0.02)


def test_joint_predictions_tell_ambiguity_from_ignorance():
    ambiguous = Predictive.from_probs(np.full((2, 3, 1), 0.5))
    ignorant = Predictive.from_probs(np.array([[0.0] * 3, [1.0] * 3])[..., None])
    np.testing.assert_allclose(ambiguous.probs, ignorant.probs)
    assert ambiguous.joint_log_prob([1, 1, 1]) == pytest.approx(np.log(1 / 8))
    assert ignorant.joint_log_prob([1, 1, 1]) == pytest.approx(np.log(1 / 2))
    assert ignorant.joint_log_prob([1, 0, 1]) == -np.inf
    assert set(ignorant.sample(50, seed=0).sum(1)) == {0, 3}


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    def summaries():
        pred, y = Predictive.from_gaussian(normal(5, 23, 2), 0.5), normal(23, 2)
        found = [pred.mean, pred.std, *pred.interval(), *pred.mean_interval(), pred.cdf(y)]
        return np.r_[np.ravel(found), pred.log_prob(y), pred.joint_log_prob(y)]

    whole = summaries()
    monkeypatch.setattr(chunks, "CHUNK", 40)
    np.testing.assert_allclose(summaries(), whole, rtol=1e-12)


def test_summaries_are_float64_and_cannot_be_spoilt_from_outside():
    loc = np.float32([[1e6], [1e6 + 1]])
    pred = Predictive.from_gaussian(loc, 1e-9)
    loc[:] = pred.mean[:] = 0
    assert (pred.mean, pred.std) == (1e6 + 0.5, 0.5)


@pytest.mark.parametrize(
    "rows", [2, -1, slice(1, 4), [3, 0], np.arange(5) > 2, torch.tensor([1]), pd.Series([4, 4]), []]
)
def test_rows_can_be_selected(rows):
    loc, index = normal(3, 5), np.atleast_1d(np.arange(5)[rows])
    whole = Predictive.from_gaussian(loc, 1.0)
    pred = whole._replace(training=True, sites={"h": loc}, global_sites={"g": loc})[rows]
    np.testing.assert_allclose(pred.mean, loc.mean(0)[index])
    np.testing.assert_allclose(pred.quantile(0.2), whole.quantile(0.2)[index])
    np.testing.assert_array_equal(pred.sites["h"], loc[:, index])
    np.testing.assert_array_equal(pred.sites["g"], loc)
    assert pred.training


def test_shared_parameters_stay_shared():
    pred = Predictive.from_gaussian(normal(3, 6), [[1.0], [2.0], [3.0]])
    rejoined = Predictive.concatenate([pred[:1], pred[[1, 2, 3]], pred[4:]])
    np.testing.assert_array_equal(rejoined.std, pred.std)
    for derived in (pred[[0, 5]], rejoined, pred.rescaled(1, 2)):
        assert derived.parameters["scale"].dims == ("draw", "obs")
        assert derived.parameters["scale"].values.strides[1] == 0


def test_concatenation_keeps_differences_and_refuses_mismatches():
    narrow, wide = (Predictive.from_gaussian([0.0, 0.0], scale) for scale in (1.0, 2.0))
    joined = Predictive.concatenate([narrow, wide._replace(training=True)])
    assert (joined.std.tolist(), joined.training) == ([1, 1, 2, 2], True)
    with pytest.raises(ValueError, match="agree in draws: 1 and 2"):
        Predictive.concatenate([narrow, Predictive.from_gaussian(normal(2, 2), 1.0)])


def test_a_change_of_units_moves_quantiles_and_densities():
    pred, y = Predictive.from_gaussian(normal(4, 3, 2), 0.5), normal(3, 2)
    shift, scale = np.array([5.0, -1e6]), np.array([1e3, 0.1])
    moved = pred.rescaled(shift, scale)
    np.testing.assert_allclose(moved.quantile(0.1), shift + scale * pred.quantile(0.1))
    np.testing.assert_allclose(moved.log_prob(shift + scale * y), pred.log_prob(y) - np.log(100))


def test_outside_arrays_are_read_as_documented():
    logits = normal(4, 3)
    probs = special.softmax(logits, 1)
    np.testing.assert_allclose(Predictive.from_logits(torch.tensor(logits)).probs, probs)
    np.testing.assert_allclose(Predictive.from_probs(pd.DataFrame(probs)).probs, probs)
    np.testing.assert_array_equal(Predictive.from_probs([0.0, 1.0]).probs, np.eye(2))
    samples = Predictive.from_samples(logits)
    np.testing.assert_allclose(samples.interval(0.5), np.quantile(logits, [0.25, 0.75], axis=0))
    np.testing.assert_allclose(samples.std, logits.std(0))
    assert Predictive.from_gaussian(logits[..., None], 1.0).mean.shape == (3,)


@pytest.mark.parametrize(
    "keep", [list, torch.tensor, pd.Series, pd.DataFrame, pl.Series, np.vstack]
)
def test_targets_may_be_kept_in_any_way(keep):
    y = [0.0, 1.0, 1.0]
    numbers, classes = Predictive.from_gaussian([0.0] * 3, 1.0), Predictive.from_probs([0.2] * 3)
    np.testing.assert_allclose(numbers.log_prob(keep(y)), stats.norm.logpdf(y))
    np.testing.assert_allclose(classes.log_prob(keep(y)), np.log([0.8, 0.2, 0.2]))


@pytest.mark.parametrize("labels", [["b", "a"], [True, False], [7, 3]])
def test_labels_stand_for_classes(labels):
    pred = Predictive.from_probs([[1.0, 0.0], [0.0, 1.0]], labels=labels)
    assert targets_of(pred, pd.Categorical(labels[::-1])).values.tolist() == [1, 0]
    assert pred.sample()[0].tolist() == labels
    with pytest.raises(ValueError, match="unknown label 'z'"):
        targets_of(pred, np.array([labels[0], "z"], object))


NUMBERS, CLASSES = Predictive.from_gaussian([0.0, 1.0], 1.0), Predictive.from_probs([0.2, 0.7])
COUNTS = Predictive(families.Poisson(), {"rate": np.ones((1, 2))})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Predictive.from_probs([[2.0, -1.0]]), "from_logits"),
        (lambda: Predictive.from_probs([[0.5, 0.4]]), "sum to 1"),
        (lambda: Predictive.from_probs([np.nan]), "NaN"),
        (lambda: Predictive.from_probs([]), "empty"),
        (lambda: Predictive.from_probs([0.5], labels=["a", "a"]), "2 distinct"),
        (lambda: Predictive.from_logits([[np.inf, 0.0]]), "finite"),
        (lambda: Predictive.from_gaussian([0.0], 0.0), "positive"),
        (lambda: Predictive.from_gaussian([np.inf], 1.0), "infinite"),
        (lambda: Predictive.from_gaussian(np.zeros(3), np.ones((3, 1))), "broadcast"),
        (lambda: Predictive.from_gaussian(np.zeros((3, 3)), np.ones(3)), "first axis or the last"),
        (lambda: Predictive.from_samples(normal(3, 2)).log_prob([0, 0]), "no density"),
        (lambda: Predictive(families.Poisson(), {"rate": [[np.nan]]}), "'rate' contains NaN"),
        (lambda: NUMBERS._replace(chains=2), "equal chains"),
        (lambda: NUMBERS.log_prob([0.0]), r"\(1,\).*\(2,\)"),
        (lambda: NUMBERS.log_prob([0.0, np.nan]), "NaN .first at index 1"),
        (lambda: NUMBERS.log_prob(["0", "1"]), "real numbers"),
        (lambda: NUMBERS.interval(90), "between 0 and 1"),
        (lambda: NUMBERS.quantile(1.0), "between 0 and 1"),
        (lambda: NUMBERS.mean_interval(), "only one draw"),
        (lambda: NUMBERS.probs, "classification"),
        (lambda: NUMBERS.rescaled(0, -1), "positive"),
        (lambda: CLASSES.interval(), "regression"),
        (lambda: CLASSES.log_prob([0, 2]), "unknown label 2"),
        (lambda: CLASSES.log_prob([0, None]), "missing"),
        (lambda: COUNTS.log_prob([1, 0.5]), "counts"),
        (lambda: COUNTS.rescaled(0, 2), "cannot change units"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
