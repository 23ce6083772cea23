"""Small problems with known answers, and short forms of the methods, for the tests to share."""

import dataclasses
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import bayesnets as bn
from bayesnets.infer.method import METHODS

# Every method that takes an ordinary model. "enn" trains only models with an index of their own.
NAMES = sorted(set(METHODS) - {"enn"})
_BRIEF = {
    "steps": 6,
    "warmup": 4,
    "draws": 4,
    "thin": 1,
    "chains": 2,
    "members": 2,
    "iterates": 3,
    "indices": 2,
    "max_tree_depth": 2,
    "leapfrogs": 2,
}


def method(name, **options):
    """The method with those of the options that it has."""
    fields = {field.name for field in dataclasses.fields(METHODS[name])}
    return METHODS[name](**{key: value for key, value in options.items() if key in fields})


def brief(name, **options):
    return method(name, **_BRIEF | options)


def fit(model, x=None, y=None, *, may_not_mix=False, may_misstate=False, **options):
    """A quiet, seeded fit. A ConvergenceWarning is an error, unless the fit is short on purpose."""
    lengths = [getattr(options.get("method"), name, None) for name in ("steps", "warmup")]
    action = "ignore" if any(n is not None and n < 100 for n in lengths) else "error"
    with warnings.catch_warnings(action=action, category=bn.errors.ConvergenceWarning):
        if may_not_mix:  # short chains on a network, whose answers the test checks by itself
            warnings.filterwarnings("ignore", "The chains have not mixed")
        if may_misstate:  # the test is of the approximation's own answer, or of predictions alone
            warnings.filterwarnings("ignore", "These draws misstate the posterior")
        return bn.fit(model, x, y, **{"seed": 0, "progress": False} | options)


def seeded(make, *args, seed=0, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make(*args, **kwargs)


def ripple(rows):
    """A line with a ripple on it, which is four times as high as the noise of 0.1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (rows, 1))
    return x, x[:, 0] + 0.4 * np.sin(4 * x[:, 0]) + 0.1 * rng.normal(size=rows)


def small_bnn(likelihood=None, outputs=1, seed=0, **options):
    net = seeded(bn.nn.MLP, 2, (8,), outputs, dropout=0.1, seed=seed)
    return bn.BNN(net, likelihood or bn.nn.Gaussian(), **options)


def wavy(n, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1] + noise * rng.normal(size=n)


def noisy_columns(rows):
    """Twenty columns, a target whose noise of 0.7 is half its variance, and the signal."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 20))
    signal = 0.8 * np.tanh(x[:, 0] + x[:, 1]) + 0.3 * x[:, 2] + 0.3 * x[:, 3] * x[:, 4]
    return x, signal + 0.7 * rng.normal(size=rows), signal


class Conjugate(NamedTuple):
    """Linear regression with correlated inputs, known noise and a Normal prior."""

    x: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    prior_scale: float

    @classmethod
    def of(cls, n=60, prior_scale=0.5, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n, 3))
        x[:, 1] = 0.7 * x[:, 0] + 0.5 * x[:, 1]
        y = x @ [1.0, -1.5, 0.5] + 0.3 + 0.5 * rng.normal(size=n)
        design = np.c_[x, np.ones(n)]
        covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(4) / prior_scale**2)
        return cls(x, y, covariance @ design.T @ y / 0.25, covariance, prior_scale)

    @property
    def model(self):
        prior = bn.nn.NormalPrior(self.prior_scale)
        return bn.BNN(seeded(nn.Linear, 3, 1), bn.nn.Gaussian(0.5), prior)

    def whitened(self, posterior):
        """The draws, in coordinates where the exact posterior is standard normal."""
        draws = torch.cat([posterior.draws["weight"][:, 0], posterior.draws["bias"]], 1)
        draws = draws.numpy(force=True)
        return np.linalg.solve(np.linalg.cholesky(self.covariance), (draws - self.mean).T).T

    def check(self, posterior, mean, variance):
        """Bound the mean's error in posterior sds, and the variance's in every direction."""
        draws = self.whitened(posterior)
        np.testing.assert_allclose(draws.mean(0), 0, atol=mean)
        np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(draws.T)), 1, atol=variance)


class Groups(NamedTuple):
    """Three readings in each of many groups, whose two scales are known by quadrature."""

    y: torch.Tensor

    @classmethod
    def of(cls, groups):
        rng = np.random.default_rng(0)
        return cls(torch.tensor(0.7 * rng.normal(size=groups) + rng.normal(size=(3, groups))))

    def model(self):
        one = self.y.new_ones(())
        between, within = (pyro.sample(n, dist.HalfNormal(2 * one)) for n in ("between", "within"))
        with pyro.plate("groups", self.y.shape[1]):
            effect = between * pyro.sample("z", dist.Normal(0 * one, one))
            with pyro.plate("readings", 3):
                pyro.sample("y", dist.Normal(effect, within), obs=self.y)

    def moments(self):
        """Return the posterior mean and sd of each scale, by name."""
        y, (between, within) = self.y.numpy(), np.mgrid[0.3:1.2:300j, 0.7:1.3:300j]
        groups, means, variance = y.shape[1], y.mean(0), between**2 + within**2 / 3
        log_p = -groups * np.log(within**2 * np.sqrt(variance)) - (between**2 + within**2) / 8
        log_p -= (np.square(y - means).sum() / within**2 + means @ means / variance) / 2
        mean = partial(np.average, weights=np.exp(log_p - log_p.max()))
        scales = {"between": between, "within": within}
        return {n: (mean(s), np.sqrt(mean((s - mean(s)) ** 2))) for n, s in scales.items()}
