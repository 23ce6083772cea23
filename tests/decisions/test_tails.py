import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

from bayesnets import Predictive
from bayesnets.decisions import expected_shortfall, value_at_risk
from bayesnets.predictive.families import describe


def mixture(distribution, *draws):
    """A predictive of one row, with one tuple of parameters for each draw."""
    parts = [describe(distribution(*torch.tensor(d).double()[:, None]), 1) for d in draws]
    return Predictive(parts[0][0], {k: np.stack([p[k] for _, p in parts]) for k in parts[0][1]})


@pytest.mark.parametrize("tail", ["upper", "lower"])
@pytest.mark.parametrize(
    ("distribution", "draws", "peer"),
    [
        (dist.Normal, [(0, 1), (3, 0.5)], stats.norm),
        (dist.StudentT, [(2.5, 0, 1), (8, 3, 0.5)], stats.t),
        (dist.LogNormal, [(0, 1), (1, 0.3)], lambda m, s: stats.lognorm(s, scale=np.exp(m))),
        (dist.Gamma, [(2, 1), (30, 2)], lambda a, rate: stats.gamma(a, scale=1 / rate)),
    ],
)
def test_continuous_mixtures_match_integration(distribution, draws, peer, tail):
    pred, parts = mixture(distribution, *draws), [peer(*draw) for draw in draws]
    below = 0.9 if tail == "upper" else 0.1
    q = optimize.brentq(lambda y: np.mean([part.cdf(y) for part in parts]) - below, -50, 50)
    ends = (q, np.inf) if tail == "upper" else (parts[0].support()[0], q)
    mean = integrate.quad(lambda y: y * np.mean([part.pdf(y) for part in parts]), *ends)[0] / 0.1
    assert value_at_risk(pred, 0.9, tail=tail) == pytest.approx([q])
    assert expected_shortfall(pred, 0.9, tail=tail) == pytest.approx([mean], rel=1e-5)


@pytest.mark.parametrize("tail", ["upper", "lower"])
@pytest.mark.parametrize(
    ("distribution", "draws", "peer", "tolerance"),
    [
        (dist.Poisson, [(0.125,), (4,)], stats.poisson, 1e-7),
        (dist.NegativeBinomial, [(3, 0.75), (9, 0.5)], lambda r, p: stats.nbinom(r, 1 - p), 1e-7),
        (dist.Binomial, [(40, 0.5), (40, 0.25)], stats.binom, 0.01),  # simulated
    ],
)
def test_an_atom_at_the_quantile_counts_in_part(distribution, draws, peer, tolerance, tail):
    k = np.arange(300)[:: -1 if tail == "upper" else 1]
    mass = np.mean([peer(*draw).pmf(k) for draw in draws], 0)
    inside = np.diff(mass.cumsum().clip(max=0.2), prepend=0)
    found = expected_shortfall(mixture(distribution, *draws), 0.8, tail=tail)
    assert found == pytest.approx([inside @ k / 0.2], rel=tolerance)


def test_samples_give_the_mean_of_their_worst():
    pred = Predictive.from_samples(np.arange(10.0)[:, None])
    assert expected_shortfall(pred, 0.75) == pytest.approx([(9 + 8 + 7 / 2) / 2.5])
    assert expected_shortfall(pred, 0.9, tail="lower") == pytest.approx([0])


def test_a_tail_without_a_mean_is_infinite():
    assert expected_shortfall(mixture(dist.StudentT, (5, 0, 1), (1, 0, 1))) == [np.inf]
    assert expected_shortfall(mixture(dist.Cauchy, (0, 1)), tail="lower") == [-np.inf]
    assert np.isfinite(expected_shortfall(mixture(dist.Pareto, (1, 0.5)), tail="lower"))
    heavy = expected_shortfall(mixture(dist.Pareto, (1, 1.5)), 0.9)
    assert heavy == pytest.approx([3 * 10 ** (1 / 1.5)], rel=1e-3)


@given(st.integers(0, 1000), st.floats(0.5, 0.999))
def test_tails_mirror_and_the_shortfall_lies_beyond_the_quantile(seed, level):
    loc, scale = np.random.default_rng(seed).lognormal(size=(2, 4, 3, 2))
    pred, mirrored = Predictive.from_gaussian(loc, scale), Predictive.from_gaussian(-loc, scale)
    shortfall = expected_shortfall(pred, level)
    assert (shortfall > value_at_risk(pred, level)).all()
    np.testing.assert_allclose(expected_shortfall(mirrored, level, tail="lower"), -shortfall)


@pytest.mark.parametrize(
    ("pred", "options", "message"),
    [
        (Predictive.from_probs([0.5]), {}, "needs a regression"),
        (Predictive.from_gaussian([0.0], 1.0), {"level": 0.05}, "tail='lower'"),
        (Predictive.from_gaussian([0.0], 1.0), {"tail": "left"}, "tail must be"),
        (Predictive.from_samples(np.zeros((10, 1))), {}, "at least 20 samples"),
        (mixture(dist.Binomial, (4, 0.5)), {"level": 0.9999}, "too short"),
    ],
)
def test_bad_input_is_named(pred, options, message):
    with pytest.raises(ValueError, match=message):
        expected_shortfall(pred, **options)
