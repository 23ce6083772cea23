import json
import subprocess
import sys

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayesnets.predictive import families
from bayesnets.predictive.predictive import Predictive
from tests.predictive.simulated import normal, predictive_of

PEERS = {
    "gaussian": (lambda a: dist.Normal(a, a.exp()), lambda a: stats.norm(a, np.exp(a))),
    "student_t": (
        lambda a: dist.StudentT(5 + a.exp(), a, 0.5),
        lambda a: stats.t(5 + np.exp(a), a, 0.5),
    ),
    "poisson": (lambda a: dist.Poisson(9 * a.exp()), lambda a: stats.poisson(9 * np.exp(a))),
    "negative_binomial": (
        lambda a: dist.NegativeBinomial(2.5, logits=a),
        lambda a: stats.nbinom(2.5, special.expit(-a)),
    ),
    "negative_binomial as gamma-Poisson": (
        lambda a: dist.GammaPoisson(2.5, a.exp()),
        lambda a: stats.nbinom(2.5, special.expit(a)),
    ),
}


@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 2), (1, 1), (3, 3, 3)])
@pytest.mark.parametrize("name", PEERS)
def test_summaries_are_those_of_scipys_mixture(name, shape):
    ours, theirs = PEERS[name]
    pred, peer = predictive_of(ours, normal(*shape)), theirs(normal(*shape))
    y, discrete = peer.rvs(shape, random_state=0)[0], hasattr(peer.dist, "pmf")
    per_draw = (peer.logpmf(y) if discrete else peer.logpdf(y)).reshape(*shape[:2], -1).sum(-1)
    assert pred.family.name == name.split()[0]
    np.testing.assert_allclose(pred.mean, peer.mean().mean(0))
    np.testing.assert_allclose(pred.std**2, peer.var().mean(0) + peer.mean().var(0))
    np.testing.assert_allclose(pred.cdf(y + 0.5), peer.cdf(y + 0.5).mean(0))
    np.testing.assert_allclose(pred.log_likelihood(y), per_draw)
    np.testing.assert_allclose(np.exp(pred.log_prob(y)), np.exp(per_draw).mean(0))
    for q in (1e-6, 0.05, 0.51, 0.999):
        found = pred.quantile(q)
        if discrete:
            assert (peer.cdf(found - 1).mean(0) < q).all()
            assert (peer.cdf(found).mean(0) >= q).all()
        else:
            np.testing.assert_allclose(peer.cdf(found).mean(0), q, rtol=1e-8)
    samples = pred.sample(6000, seed=0)
    np.testing.assert_allclose((samples <= y).mean(0), peer.cdf(y).mean(0), atol=0.025)


@given(
    st.lists(st.tuples(st.floats(-1e3, 1e3), st.floats(1e-2, 1e2)), min_size=1, max_size=6),
    st.floats(1e-6, 1 - 1e-6),
)
def test_quantiles_invert_the_cdf_of_any_gaussian_mixture(components, q):
    loc, scale = np.array(components).T[..., None]
    found = Predictive.from_gaussian(loc, scale).quantile(q)
    assert stats.norm(loc, scale).cdf(found).mean() == pytest.approx(q, abs=1e-9)


def test_moments_that_do_not_exist_are_not_finite():
    pred = predictive_of(lambda df: dist.StudentT(df, 0.0, 1.0), [[1.0, 2.0, 3.0], [3.0, 3.0, 3.0]])
    np.testing.assert_equal(pred.mean, [np.nan, 0, 0])
    np.testing.assert_allclose(pred.std, [np.nan, np.inf, np.sqrt(3)])
    assert np.isfinite(pred.interval(0.99)).all()


def test_class_probabilities_average_over_draws():
    logits = normal(5, 4, 3)
    many = predictive_of(lambda a: dist.Categorical(logits=a), logits)
    two = predictive_of(lambda a: dist.Bernoulli(a[:, :1].sigmoid()).to_event(1), logits)
    np.testing.assert_allclose(many.probs, special.softmax(logits, -1).mean(0))
    np.testing.assert_allclose(two.probs[:, 1], special.expit(logits[..., 0]).mean(0))
    for pred in (many, two):
        shares = (pred.sample(8000, seed=0)[..., None] == np.arange(pred.classes)).mean(0)
        np.testing.assert_allclose(shares, pred.probs, atol=0.02)
        np.testing.assert_allclose(np.exp(pred.log_prob([1] * 4)), pred.probs[:, 1])


def test_wrappers_are_seen_through_and_gradients_flow():
    def mean_of(loc):
        wrapped = dist.Normal(loc, 2.0).expand([3, 1]).to_event(2).mask(True)
        family, parameters = families.describe(wrapped, 3)
        assert family == families.Normal()
        return family.distribution(parameters).mean

    value, tangent = torch.func.jvp(mean_of, (torch.tensor(1.0),), (torch.tensor(5.0),))
    assert (value.tolist(), tangent.tolist()) == ([1.0] * 3, [5.0] * 3)


def test_families_survive_json_and_know_their_constraints():
    family = families.from_dict(json.loads(json.dumps(families.StudentT().to_dict())))
    assert {family} == {families.StudentT()}
    assert not family.constraint("scale").check(torch.tensor(-1.0))
    with pytest.raises(ValueError, match="unknown to this release"):
        families.from_dict({"name": "future"})


def test_distributions_without_independent_rows_are_refused():
    with pytest.raises(ValueError, match=r"\(4,\).*3 rows"):
        families.describe(dist.Normal(torch.zeros(4), 1.0), 3)
    with pytest.raises(ValueError, match="spans all rows"):
        families.describe(dist.MultivariateNormal(torch.zeros(3), torch.eye(3)), 3)


def test_importing_families_loads_no_heavy_library():
    heavy = {"xarray", "pandas", "arviz", "scipy.stats"}
    code = f"import sys, bayesnets.predictive.families; sys.exit(len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
