import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from bayesnets import Predictive
from bayesnets.analysis import decompose
from tests.predictive.simulated import normal


def test_variances_add_up_to_that_of_simulated_targets():
    loc, scale = normal(20, 3, 2), np.exp(normal(20, 3, 2, seed=1) / 3)
    pred = Predictive.from_gaussian(loc, scale)
    parts = decompose(pred)
    assert parts.total.dims == ("obs", "output")
    np.testing.assert_allclose(parts.aleatoric, (scale**2).mean(0))
    np.testing.assert_allclose(parts.epistemic, loc.var(0))
    np.testing.assert_allclose(parts.total, pred.sample(40_000, seed=0).var(0), rtol=0.04)


def test_information_is_the_mean_divergence_from_the_mixture():
    probs = special.softmax(normal(6, 4, 3), -1)
    parts = decompose(Predictive.from_probs(probs))
    np.testing.assert_allclose(parts.total, stats.entropy(probs.mean(0), axis=-1))
    np.testing.assert_allclose(
        parts.epistemic, stats.entropy(probs, probs.mean(0), axis=-1).mean(0)
    )


def test_certain_draws_that_disagree_are_all_epistemic():
    parts = decompose(Predictive.from_probs([[[0.0]], [[1.0]]]))
    assert (parts.aleatoric.item(), parts.epistemic.item()) == (0, pytest.approx(np.log(2)))


@given(arrays(float, (3, 4, 3), elements=st.sampled_from([0, 1e-300, 0.1, 0.1 + 1e-15, 1])))
def test_information_is_finite_never_negative_and_zero_for_equal_draws(weights):
    weights[..., 0] += weights.sum(-1) == 0
    probs = weights / weights.sum(-1, keepdims=True)
    information = decompose(Predictive.from_probs(probs)).epistemic
    assert ((information >= 0) & (information <= np.log(3) + 1e-12)).all()
    assert not decompose(Predictive.from_probs(probs[[0] * 7])).epistemic.any()


def test_equal_regression_draws_have_no_epistemic_part():
    assert not decompose(Predictive.from_gaussian(normal(1, 50)[[0] * 7], 1.0)).epistemic.any()


def test_an_unknown_epistemic_part_is_not_reported_as_zero():
    with pytest.raises(ValueError, match="only one draw"):
        decompose(Predictive.from_probs([[0.5, 0.5]]))
    with pytest.raises(ValueError, match="made from samples"):
        decompose(Predictive.from_samples(normal(9, 2)))
