"""Masks, scales and factors in a predictive's log-likelihoods, and on their way through it."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import special, stats

from bayesnets import Predictive, analysis
from bayesnets.io.arviz_bridge import assemble, groups_of
from bayesnets.predictive import chunks
from bayesnets.predictive.terms import Rescoring
from tests.predictive.simulated import normal, predictive_of

LOC, Y = normal(4, 9, 3), normal(9, 3, seed=1)
WEIGHT = np.exp(normal(4, 9, 3, seed=2)) * (normal(9, 3, seed=3) > -0.5)
WEIGHT[:, :2] = 0
FACTORS = normal(4, 9, seed=4) * (np.arange(9) > 0)  # row 0 has nothing, and row 1 only a factor
PLAIN = Predictive.from_gaussian(LOC, 0.7)
PRED = PLAIN._replace(terms={"weight": WEIGHT, "factors": FACTORS})
HOLED = np.where(WEIGHT[0] > 0, Y, np.nan)
EXPECTED = (WEIGHT * stats.norm.logpdf(Y, LOC, 0.7)).sum(-1) + FACTORS


def censoring(inputs, y):
    """Targets of 1 and more are known only to be that large."""
    loc, is_seen = inputs["loc"].T, y < 1
    return {"weight": is_seen[None], "factors": ~is_seen * stats.norm.logsf(1, loc)}


def censored_likelihood(y):
    return np.where(y < 1, stats.norm.logpdf(y, LOC[..., 0]), stats.norm.logsf(1, LOC[..., 0]))


CENSORED = Predictive.from_gaussian(LOC[..., 0], 1.0)._replace(
    rescoring=Rescoring({"loc": LOC[..., 0].T}, censoring)
)
TIMES = np.linspace(-1, 2, 9)


def test_log_likelihoods_are_weighted_sums_plus_factors(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 30)
    by_row = special.logsumexp(EXPECTED, 0) - np.log(4)
    np.testing.assert_allclose(PRED.log_likelihood(HOLED), EXPECTED)
    np.testing.assert_allclose(PRED.log_prob(HOLED), by_row, atol=1e-12)
    assert PRED.joint_log_prob(HOLED) == pytest.approx(special.logsumexp(EXPECTED.sum(1), b=1 / 4))
    assert analysis.nll(PRED, HOLED) == pytest.approx(-by_row[1:].mean())
    np.testing.assert_allclose(analysis.nll(PRED, HOLED, pointwise=True), [np.nan, *-by_row[1:]])


def test_a_target_that_counts_is_still_checked():
    with pytest.raises(ValueError, match="NaN"):
        PRED.log_prob(np.full_like(Y, np.nan))
    pred = Predictive.from_logits(LOC[0, :2])._replace(terms={"weight": np.array([[True, False]])})
    assert pred.log_prob([2, -100]) == pytest.approx([special.log_softmax(LOC[0, 0])[2], 0])
    with pytest.raises(ValueError, match="unknown label -100"):
        pred.log_prob([-100, 2])


def test_an_event_has_one_weight():
    weight = np.array([[0.0, 2.0] + [1.0] * 7])
    pred = predictive_of(
        lambda loc: torch.distributions.MultivariateNormal(loc, torch.eye(3).double()),
        LOC,
        terms={"weight": weight},
    )
    y = np.where(weight.T > 0, Y, np.nan)
    np.testing.assert_allclose(pred.log_likelihood(y), weight * stats.norm.logpdf(Y, LOC).sum(-1))
    squares = ((Y - LOC.mean(0)) ** 2).mean(1)
    assert analysis.rmse(pred, y) ** 2 == pytest.approx(np.average(squares, weights=weight[0]))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"weight": np.ones((4, 9))}, "must have shape"),
        ({"weight": -WEIGHT}, "not negative"),
        ({"factors": FACTORS * np.nan}, "NaN"),
        ({"mask": WEIGHT}, "not 'mask'"),
    ],
)
def test_bad_terms_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        PLAIN._replace(terms=terms)


def test_terms_follow_rows_units_and_pickles():
    joined = Predictive.concatenate([PRED[[5, 1]], PLAIN[:2], pickle.loads(pickle.dumps(PRED))[7:]])
    unweighted = stats.norm.logpdf(Y, LOC, 0.7).sum(-1)
    expected = np.hstack([EXPECTED[:, [5, 1]], unweighted[:, :2], EXPECTED[:, 7:]])
    np.testing.assert_allclose(joined.log_likelihood(Y[[5, 1, 0, 1, 7, 8]]), expected)
    moved = PRED.rescaled(3.0, 2.0).log_likelihood(3 + 2 * HOLED)
    np.testing.assert_allclose(moved, EXPECTED - WEIGHT.sum(-1) * np.log(2))


def test_terms_that_depend_on_targets_follow_rows_units_and_pickles():
    for y in (TIMES, TIMES[::-1]):
        np.testing.assert_allclose(CENSORED.log_likelihood(y), censored_likelihood(y))
    expected = censored_likelihood(TIMES)
    halves = Predictive.concatenate([CENSORED[4:], CENSORED[:4]])
    np.testing.assert_allclose(halves.log_likelihood(np.roll(TIMES, -4)), np.roll(expected, -4, 1))

    plain = CENSORED._replace(rescoring=None)
    mixed = Predictive.concatenate([CENSORED, CENSORED.rescaled(5.0, 2.0), plain])
    y = np.concatenate([TIMES, 5 + 2 * TIMES, TIMES])
    parts = [expected, expected - (TIMES < 1) * np.log(2), stats.norm.logpdf(TIMES, LOC[..., 0])]
    rows = np.random.default_rng(0).permutation(27)[:20]
    found = pickle.loads(pickle.dumps(mixed[rows])).log_likelihood(y[rows])
    np.testing.assert_allclose(found, np.hstack(parts)[:, rows])


@pytest.mark.parametrize(
    ("labels", "y", "seen"),
    [
        (None, [2, -100, 0], [2, -100, 0]),
        (None, [2, np.nan, 0], [2, np.nan, 0]),
        ([10, 20, 30], [30, -100, 10], [2, -100, 0]),
        (list("abc"), ["c", "<pad>", "a"], [2, -1, 0]),
        (list("abc"), ["c", None, "a"], [2, -1, 0]),
    ],
)
def test_rescoring_sees_codes_once_for_each_call(labels, y, seen, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 1)
    calls = []

    def padding(inputs, codes):
        calls.append(codes)
        return {"weight": (codes >= 0)[None]}

    pred = Predictive.from_logits(LOC[0, :3], labels=labels)
    table = analysis.evaluate(pred._replace(rescoring=Rescoring({}, padding)), y)
    np.testing.assert_array_equal(calls, [seen])
    assert table.nll.item() == pytest.approx(-special.log_softmax(LOC[0], 1)[[0, 2], [2, 0]].mean())


def through_a_file(idata, folder):
    xr.DataTree.from_dict(groups_of(idata)).to_netcdf(folder / "pred.nc", engine="h5netcdf")
    with xr.open_datatree(folder / "pred.nc", engine="h5netcdf") as tree:
        return assemble(groups_of(tree.load()))


@pytest.mark.arviz
def test_terms_cross_to_arviz_and_back(tmp_path):
    idata = through_a_file(PRED._replace(chains=2).to_arviz(HOLED), tmp_path)
    groups = groups_of(idata)
    np.testing.assert_allclose(groups["log_likelihood"]["y"].values.reshape(4, 9), EXPECTED)
    np.testing.assert_array_equal(groups["observed_data"]["y"], HOLED)
    np.testing.assert_allclose(Predictive.from_arviz(idata).log_likelihood(Y), EXPECTED)


@pytest.mark.arviz
def test_arviz_holds_terms_only_for_the_targets_that_it_was_given(tmp_path):
    restored = Predictive.from_arviz(through_a_file(CENSORED.to_arviz(TIMES), tmp_path))
    expected = censored_likelihood(TIMES)
    np.testing.assert_allclose(restored[3:].log_likelihood(TIMES[3:]), expected[:, 3:])
    for pred, y in [
        (restored, TIMES[::-1]),
        (Predictive.from_arviz(CENSORED.to_arviz()), TIMES),
        (Predictive.from_arviz(restored.to_arviz()), TIMES),
    ]:
        with pytest.raises(ValueError, match="depend on the targets"):
            pred.log_prob(y)
