import json
import sys
from typing import ClassVar

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints, transforms
from scipy import stats

from bayesnets.analysis import decompose
from bayesnets.predictive import families
from bayesnets.predictive.predictive import Predictive
from tests.predictive.simulated import normal, predictive_of


class Shifted(dist.TorchDistribution):
    """An exponential whose constructor changes its argument, with no moments of its own."""

    arg_constraints: ClassVar = {"rate": constraints.positive}

    def __init__(self, start, rate):
        self.start, self.rate = start + 1, rate
        super().__init__(start.shape, validate_args=False)

    @property
    def support(self):
        return constraints.greater_than(self.start)

    def sample(self, sample_shape=()):
        noise = torch.empty(self._extended_shape(sample_shape)).exponential_()
        return self.start + noise / self.rate

    def log_prob(self, value):
        return self.rate.log() - self.rate * (value - self.start)


class Doubled(dist.Normal):
    """It inherits a mean and a cdf that are wrong for it."""

    def sample(self, sample_shape=()):
        return 2 * super().sample(sample_shape)

    def log_prob(self, value):
        return super().log_prob(value / 2) - np.log(2)


def pair(a):
    return torch.stack([a, 1 - a], -1)


def transformed(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


WITH_PEERS = {
    "log-normal": (lambda a: dist.LogNormal(a, 0.5), lambda a: stats.lognorm(0.5, 0, np.exp(a))),
    "gamma": (lambda a: dist.Gamma(2.0, a.exp()), lambda a: stats.gamma(2, 0, np.exp(-a))),
    "beta": (lambda a: dist.Beta(a.exp(), 2.0), lambda a: stats.beta(np.exp(a), 2)),
    "binomial": (
        lambda a: dist.Binomial(30, logits=a),
        lambda a: stats.binom(30, 1 / (1 + np.exp(-a))),
    ),
    "laplace": (lambda a: dist.Laplace(a, 2.0), lambda a: stats.laplace(a, 2)),
    "transformed": (
        lambda a: transformed(
            dist.Normal(a, 0.5), transforms.ExpTransform(), transforms.AffineTransform(a, 2.0)
        ),
        lambda a: stats.lognorm(0.5, a, 2 * np.exp(a)),
    ),
    "inverse gamma": (
        lambda a: dist.InverseGamma(9.0, a.exp()),
        lambda a: stats.invgamma(9, 0, np.exp(a)),
    ),
    "own class": (lambda a: Shifted(a, a.new_tensor(2.0)), lambda a: stats.expon(a + 1, 0.5)),
    "own subclass": (lambda a: Doubled(a, 1.0), lambda a: stats.norm(2 * a, 2)),
}
OTHERS = {
    "mixture": lambda a: dist.MixtureSameFamily(
        dist.Categorical(a.new_tensor([0.3, 0.7])), dist.Normal(pair(a), 0.5)
    ),
    "multivariate normal": lambda a: dist.MultivariateNormal(
        pair(a), a.new_tensor([[1, 0.5], [0.5, 2]])
    ),
    "low rank": lambda a: dist.LowRankMultivariateNormal(pair(a), a.new_ones(2, 1), a.new_ones(2)),
    "dirichlet": lambda a: dist.Dirichlet(1 + pair(a).exp()),
    "multinomial": lambda a: dist.Multinomial(5, logits=pair(a)),
    "zero-inflated poisson": lambda a: dist.ZeroInflatedPoisson(a.exp(), gate=a.sigmoid()),
    "zero-inflated negative binomial": lambda a: dist.ZeroInflatedNegativeBinomial(
        a.new_tensor(3.0), logits=a, gate_logits=a
    ),
    "zero-inflated anything": lambda a: dist.ZeroInflatedDistribution(
        dist.Poisson(a.exp()), gate=a.new_tensor(0.3)
    ),
    "beta-binomial": lambda a: dist.BetaBinomial(a.exp(), 2.0, 7),
    "two outputs": lambda a: dist.Gamma(pair(a).exp(), 1.0).to_event(1),
    "one column": lambda a: dist.Weibull(a[:, None].exp(), 2.0).to_event(1),
    "inverted": lambda a: transformed(dist.Gamma(a.exp(), 1.0), transforms.ExpTransform().inv),
    "folded": lambda a: dist.FoldedDistribution(dist.Normal(a, 1.0)),
    "uniform": lambda a: dist.Uniform(a, a + 2, validate_args=False),
    "asymmetric": lambda a: dist.AsymmetricLaplace(a, 1.0, 2.0),
}


@pytest.mark.parametrize("name", WITH_PEERS)
def test_summaries_are_those_of_scipys_mixture(name):
    ours, theirs = WITH_PEERS[name]
    pred, peer = predictive_of(ours, normal(5, 3) / 2), theirs(normal(5, 3) / 2)
    y, std = peer.median()[0], np.sqrt(peer.var().mean(0) + peer.mean().var(0))
    density = peer.pmf(y) if name == "binomial" else peer.pdf(y)
    np.testing.assert_allclose(np.exp(pred.log_prob(y)), density.mean(0), rtol=1e-6)
    np.testing.assert_allclose((pred.mean - peer.mean().mean(0)) / std, 0, atol=0.03)
    np.testing.assert_allclose(pred.std, std, rtol=0.04)
    np.testing.assert_allclose(pred.cdf(y), peer.cdf(y).mean(0), atol=0.015)
    upper = pred.quantile(0.9)
    assert (peer.cdf(upper).mean(0) > 0.89).all()
    assert (peer.cdf(upper - 1e-9).mean(0) < 0.91).all()


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_any_distribution_keeps_its_density_and_moments_through_json(make):
    inputs = torch.as_tensor(normal(4, 3) / 2)
    pred = predictive_of(make, inputs)
    pred = Predictive(
        families.from_dict(json.loads(json.dumps(pred.family.to_dict()))), pred.arrays
    )
    samples = pred.sample(4000, seed=0)
    originals = [make(draw) for draw in inputs]
    y = torch.as_tensor(samples[0]).reshape(originals[0].shape())
    expected = torch.stack([original.log_prob(y) for original in originals])
    np.testing.assert_allclose(pred.log_likelihood(y), expected, rtol=1e-6)
    if not pred.is_classification:
        np.testing.assert_allclose((pred.mean - samples.mean(0)) / pred.std, 0, atol=0.07)
        np.testing.assert_allclose(pred.std, samples.std(0), rtol=0.15)
        assert ((samples <= pred.quantile(0.8)).mean(0) > 0.77).all()


@pytest.mark.arviz
@pytest.mark.parametrize(
    "make", [OTHERS["mixture"], OTHERS["dirichlet"], WITH_PEERS["own class"][0]]
)
def test_general_families_cross_arviz(make):
    pred = predictive_of(make, normal(4, 3))
    back = Predictive.from_arviz(pred.to_arviz())
    assert back.family == pred.family
    np.testing.assert_array_equal(back.interval(), pred.interval())


@pytest.mark.parametrize(
    ("make", "has_mean"),
    [
        (lambda a: dist.Cauchy(a, 1.0), False),
        (lambda a: dist.HalfCauchy(a.exp()), False),
        (lambda a: dist.InverseGamma(2.0, a.exp()), True),
        (lambda a: dist.FoldedDistribution(dist.StudentT(1.5, a, 1.0)), True),
        (lambda a: transformed(dist.Cauchy(a, 1.0), transforms.AffineTransform(0, 2)), False),
        (lambda a: transformed(dist.StudentT(30.0, a, 1.0), transforms.ExpTransform()), False),
    ],
)
def test_simulation_invents_no_moments(make, has_mean):
    pred = predictive_of(make, normal(3, 2))
    assert (np.isfinite(pred.mean) == has_mean).all()
    assert not np.isfinite(pred.std).any()
    assert np.isfinite(pred.interval()).all()


def test_subclasses_that_change_nothing_keep_their_closed_forms():
    class Coin(dist.Bernoulli):
        def __init__(self, bias):
            super().__init__(logits=2 * bias)

        def flip(self):
            return self.sample()

    assert predictive_of(Coin, normal(2, 3)).family == families.Bernoulli()
    family, parameters = families.describe(dist.OrderedLogistic(torch.zeros(2), torch.zeros(1)), 2)
    np.testing.assert_allclose(family.distribution(parameters).probs, 0.5)


def test_quadrature_is_accurate_or_says_that_it_is_not():
    exp = transforms.ExpTransform()
    pred = predictive_of(lambda s: transformed(dist.Normal(0.0, s), exp), [[1.0, 4.0]])
    np.testing.assert_allclose(pred.std, [stats.lognorm(1).std(), np.nan], rtol=1e-5)


def test_a_bounded_transform_of_a_heavy_tail_has_moments():
    squash = transforms.SigmoidTransform()
    pred = predictive_of(lambda a: transformed(dist.Cauchy(a, 1.0), squash), np.zeros((2, 1)))
    assert pred.mean == pytest.approx(0.5)


def test_simulation_repeats_ignores_other_rows_and_leaves_the_generator_alone():
    pred, before = predictive_of(WITH_PEERS["beta"][0], normal(4, 5)), torch.get_rng_state()
    np.testing.assert_array_equal(pred.quantile(0.3)[2:], pred[2:].quantile(0.3))
    np.testing.assert_array_equal(pred.sample(3, seed=1), pred.sample(3, seed=1))
    assert (pred.sample(3, seed=1) != pred.sample(3, seed=2)).all()
    assert torch.equal(torch.get_rng_state(), before)


def test_simulation_noise_does_not_pass_for_epistemic_variance():
    parts = decompose(predictive_of(WITH_PEERS["own class"][0], np.zeros((1000, 1))))
    assert parts.epistemic < 0.01 * parts.aleatoric


def test_targets_outside_the_support_are_impossible():
    pred = predictive_of(WITH_PEERS["gamma"][0], normal(3, 2))
    assert pred.log_prob([-1.0, 1.0])[0] == -np.inf
    assert pred.cdf(-1.0).tolist() == [0, 0]


def test_parameters_keep_their_constraints():
    family = predictive_of(OTHERS["mixture"], normal(2, 3)).family
    assert family.constraint("component_distribution.scale") is constraints.positive


def test_a_file_cannot_make_the_library_import_or_call_anything():
    text = json.dumps(predictive_of(WITH_PEERS["gamma"][0], normal(2, 3)).family.to_dict())
    for name in ("colorsys.rgb_to_hls", "builtins.dict"):
        before = set(sys.modules)
        with pytest.raises(ValueError, match=f"{name}, which is not defined"):
            families.from_dict(json.loads(text.replace("pyro.Gamma", name)))
        assert set(sys.modules) == before


def test_state_that_cannot_be_stored_is_named():
    own = Shifted(torch.zeros(3), torch.ones(()))
    own.link = torch.exp
    with pytest.raises(ValueError, match="'link'"):
        families.describe(own, 3)
    with pytest.raises(ValueError, match=r"Shifted.rate has shape \(2,\)"):
        families.describe(Shifted(torch.zeros(3), torch.ones(2)), 3)
