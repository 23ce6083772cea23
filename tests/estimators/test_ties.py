"""Targets of which many are equal, and predictions that miss the targets' mean."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bayesnets as bn
from bayesnets.estimators import noise
from bayesnets.estimators.diagnosis import check_bias
from bayesnets.estimators.models import TiedValues
from bayesnets.runtime.seeds import Seed

RNG = np.random.default_rng(0)
X, NORMAL, UNIFORM = RNG.normal(size=(6000, 3)), RNG.normal(size=6000), RNG.random(6000)
BELOW = special.expit(np.array([-2.3, -1.8, -1.3, -0.5]) - X[:, :1])
ROOM = (5 - 10 * X[:, 0]) / 15  # under the ceiling, in the noise's standard deviations
DEAR = special.expit(X[:, 0] - 1.5)
TARGETS = {  # and their true means
    "stars": (1.0 + (UNIFORM[:, None] > BELOW).sum(1), 5 - BELOW.sum(1)),
    "ceiling": (
        100 - 15 * (ROOM - NORMAL).clip(0),
        100 - 15 * (ROOM * stats.norm.cdf(ROOM) + stats.norm.pdf(ROOM)),
    ),
    "two prices": (np.where(UNIFORM < DEAR, 100.0, 30.0), 30 + 70 * DEAR),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TARGETS)
def test_the_commonest_value_does_not_drag_the_mean(name, tmp_path):
    y, truth = TARGETS[name]
    model = bn.BayesianRegressor(effort=0.3, random_state=0).fit(X[:400], y[:400])
    model.save(tmp_path / "model.nc")
    loaded = bn.BayesianRegressor.load(tmp_path / "model.nc")
    assert loaded.likelihood_ == model.likelihood_
    pred = loaded.predict_dist(X[400:2000], draws=40)
    errors = (pred.mean - truth[400:2000]) / y.std()
    assert abs(errors.mean()) < 0.1
    assert np.sqrt(np.square(errors).mean()) < 0.2
    np.testing.assert_allclose(loaded.predict(X[:20]), model.predict(X[:20]))


def test_ties_are_found_in_a_sample_of_a_long_table_with_weights():
    y, weight = TARGETS["ceiling"][0], 0.5 + UNIFORM
    chosen = noise.choose(X, y, weight, False, Seed(0))
    shift, scale = noise.units_of(chosen, y, weight)
    assert shift + scale * np.array(chosen.values) == pytest.approx([100])


def test_a_measurement_that_is_merely_rounded_has_no_ties():
    y = (2 * X[:1000, 0] + X[:1000, 1] + 0.2 * NORMAL[:1000]).round()
    assert noise.choose(X[:1000], y, None, True, Seed(0)) is None


def test_outputs_of_zero_give_each_tied_value_its_share():
    found = TiedValues(1e-3, values=(-1.0, 2.0), shares=(0.5, 0.2))(torch.zeros(1, 4))
    assert found.logits.softmax(-1)[0, 0, :2].tolist() == pytest.approx([0.5, 0.2])
    assert found.mean.item() == pytest.approx(-0.5 + 0.4, abs=1e-6)


def test_a_biased_target_among_several_is_named():
    y = np.c_[X[:, 1] + NORMAL, TARGETS["stars"][0]]
    with pytest.warns(bn.errors.ConvergenceWarning, match=r"y\[:, 1\] are too high"):
        model = bn.BayesianRegressor(effort=0.3, random_state=0).fit(X[:600], y[:600])
    assert (model.predict(X[600:2000]) - y[600:2000]).mean(0)[1] > 0.1 * y[:, 1].std()
    assert not any("y[:, 0]" in problem for problem in model.posterior_.check().problems)


def test_a_wild_target_that_is_left_out_is_no_bias():
    y = np.r_[[1e3] * 20, NORMAL[20:]][:, None]
    assert not check_bias(y, 0 * y, np.ones(len(y)))[0].problem
    assert check_bias(y, 0 * y + 0.2, np.ones(len(y)))[0].value == pytest.approx(0.2, abs=0.03)
