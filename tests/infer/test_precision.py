import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesnets as bn
from tests.problems import fit


def counts(y):
    rate = pyro.sample("rate", dist.Gamma(1.0, 1e-6))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


def observed(mean):
    return np.random.default_rng(0).poisson(mean, 100)


def test_chains_that_rounding_holds_up_name_it():
    with pytest.warns(bn.errors.ConvergenceWarning, match="rounding in single precision"):
        bn.fit(counts, args=(observed(2e4),), seed=0, progress=False)
    with pytest.raises(bn.errors.DivergenceError, match="rounding in single precision"):
        bn.fit(counts, args=(observed(2e6),), seed=0, progress=False)


def test_the_advice_gives_the_conjugate_posterior():
    y, usual = observed(2e6), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        draws = fit(counts, args=(y,)).draws["rate"]
    finally:
        torch.set_default_dtype(usual)
    sd = np.sqrt(y.sum() + 1) / 100
    assert float(draws.mean()) == pytest.approx((y.sum() + 1) / (100 + 1e-6), abs=0.2 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.15)
