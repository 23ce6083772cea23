"""A predictive's mean and std are those of its own samples, for torch's and Pyro's families."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro.distributions as dist
import pytest
import torch

from bayesnets import Predictive
from bayesnets.predictive.families import describe


def three(a):
    return torch.stack([a, 1 - a, a / 2], -1)


def lower(a):
    return torch.tensor([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 0.7]]).to(a) * a[:, None, None]


def two_by_three(a):
    return torch.stack([three(a), 3 * three(a)], 1)


# Each takes one number between 0 and 1 for each row.
MAKERS = {
    "AffineBeta": lambda a: (a, 2 * a, a, 3 * a),
    "AsymmetricLaplace": lambda a: (a, 2 * a, a),
    "Beta": lambda a: (a, 2 * a),
    "BetaBinomial": lambda a: (a, 2 * a, 7),
    "Binomial": lambda a: (7, a),
    "Chi2": lambda a: (5 * a,),
    "ContinuousBernoulli": lambda a: (a,),
    "Delta": lambda a: (a,),
    "Dirichlet": lambda a: (three(a),),
    "DirichletMultinomial": lambda a: (three(a), 7),
    "Exponential": lambda a: (a,),
    "ExtendedBetaBinomial": lambda a: (a, 2 * a, 7),
    "ExtendedBinomial": lambda a: (7, a),
    "FisherSnedecor": lambda a: (9 * a, 90 * a),
    "FoldedDistribution": lambda a: (dist.Normal(a, 1.0),),
    "Gamma": lambda a: (4 * a, a),
    "GammaPoisson": lambda a: (4 * a, a),
    "GeneralizedPareto": lambda a: (a, 2 * a, a / 9),
    "Geometric": lambda a: (a,),
    "Gumbel": lambda a: (a, 2 * a),
    "HalfNormal": lambda a: (a,),
    "InverseGamma": lambda a: (40 * a, a),
    "Kumaraswamy": lambda a: (3 * a, 5 * a),
    "LKJ": lambda a: (3, 3 * a),
    "LKJCholesky": lambda a: (3, 3 * a),
    "Laplace": lambda a: (a, 2 * a),
    "LogNormal": lambda a: (a, a / 2),
    "Logistic": lambda a: (a, 2 * a),
    "LogisticNormal": lambda a: (three(a), three(a)),
    "LowRankMultivariateNormal": lambda a: (three(a), lower(a)[..., :2], three(a)),
    "MaskedMixture": lambda a: (a > 0.5, dist.Normal(a, 1.0), dist.Laplace(a, 3.0)),
    "MixtureOfDiagNormals": lambda a: (two_by_three(a), two_by_three(a), three(a)[:, :2]),
    "MixtureOfDiagNormalsSharedCovariance": lambda a: (two_by_three(a), three(a), three(a)[:, :2]),
    "MixtureSameFamily": lambda a: (dist.Categorical(three(a)), dist.Normal(5 * three(a), 1.0)),
    "MixtureSameFamily of angles": lambda a: (
        dist.Categorical(three(a)),
        dist.VonMises(three(a), 9.0),
    ),
    "Multinomial": lambda a: (7, three(a)),
    "MultivariateNormal": lambda a: (three(a), None, None, lower(a)),
    "MultivariateStudentT": lambda a: (40 * a, three(a), lower(a)),
    "NegativeBinomial": lambda a: (4 * a, a),
    "OneHotCategorical": lambda a: (three(a),),
    "Pareto": lambda a: (a, 60 * a),
    "ProjectedNormal": lambda a: (three(a),),
    "RelaxedBernoulli": lambda a: (a[0], a),
    "SineBivariateVonMises": lambda a: (a, 4 * a, 5 * a, 6 * a, a),
    "SkewLogistic": lambda a: (a, 2 * a, 3 * a),
    "SoftAsymmetricLaplace": lambda a: (a, 2 * a, a, 3 * a),
    "SoftLaplace": lambda a: (a, 2 * a),
    "Stable": lambda a: (2 + 0 * a, a, 2 * a, a),
    "StudentT": lambda a: (40 * a, a, 2 * a),
    "Uniform": lambda a: (a, 3 * a),
    "VonMises": lambda a: (4 * a, 20 * a),
    "VonMises of little spread": lambda a: (a, 400 * a),
    "Weibull": lambda a: (a, 4 * a),
    "Wishart": lambda a: (4 + a, None, None, lower(a)),
    "ZeroInflatedDistribution": {
        "base_dist": lambda a: dist.Normal(5 * a, 1.0),
        "gate": lambda a: a,
    },
    "ZeroInflatedDistribution of angles": {
        "base_dist": lambda a: dist.VonMises(a, 9.0),
        "gate": lambda a: a,
    },
    "ZeroInflatedNegativeBinomial": {
        "total_count": lambda a: 9 * a,
        "probs": lambda a: a,
        "gate": lambda a: a,
    },
    "ZeroInflatedPoisson": {"rate": lambda a: 9 * a, "gate": lambda a: a},
}


def predictive(name):
    a, maker = torch.tensor([0.3, 0.7], dtype=torch.float64), MAKERS[name]
    kind = getattr(dist, name.split()[0])
    made = kind(*maker(a)) if callable(maker) else kind(**{k: f(a) for k, f in maker.items()})
    family, parameters = describe(made, 2)
    return Predictive(family, {key: value[None] for key, value in parameters.items()})


@pytest.mark.parametrize("name", MAKERS)
def test_moments_agree_with_samples_whatever_the_default_device(name):
    pred = predictive(name)
    with torch.device("meta"):
        samples, mean, std = pred.sample(20_000, seed=0), pred.mean, pred.std
    np.testing.assert_allclose(std, samples.std(0), 0.05, 1e-9)
    assert (np.abs(mean - samples.mean(0)) <= 0.05 * std + 1e-9).all()


def test_simulations_in_threads_give_what_they_give_alone():
    def summaries(seed):
        pred = predictive("FoldedDistribution")[[0, 1] * 10]
        return np.concatenate([pred.std, pred.quantile(0.3), pred.sample(1, seed=seed)[0]])

    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(summaries, range(4)))
    np.testing.assert_array_equal(together, [summaries(seed) for seed in range(4)])
    assert torch.equal(torch.get_rng_state(), state)
