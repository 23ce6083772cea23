"""Prior checks, posterior checks and model comparison in ArviZ."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import bayesnets as bn
from tests.model.general.styles import noise, normal

X = noise(30)
Y = X + 0.5 * noise(30, seed=1)


def slope(dose, scale, *, response=None):
    mean = normal("w") * dose
    with pyro.plate("patient", len(dose)):
        pyro.sample("obs", dist.Normal(mean, scale), obs=response)


def by_rows(x, y=None):
    slope(x, 0.5, response=y)


def exact(scale, rows=slice(None)):
    precision = 1 + X[rows] @ X[rows] / scale**2
    return X[rows] @ Y[rows] / scale**2 / precision, precision**-0.5


def inference_data(model, scale, **data):
    mean, spread = exact(scale)
    levels = np.random.default_rng(0).permutation(np.arange(0.5, 2000) / 2000)
    posterior = bn.Posterior.from_draws(
        model, {"w": stats.norm.ppf(levels, mean, spread)}, chains=2
    )
    return posterior.to_arviz(**data, prior=True)


@pytest.fixture(scope="module", params=["general", "rows"])
def idata(request):
    if request.param == "rows":
        return inference_data(by_rows, 0.5, x=X, y=Y)
    return inference_data(slope, 0.5, args=(X, 0.5), kwargs={"response": Y})


def test_the_prior_groups_hold_the_prior(idata):
    replicates = idata["prior_predictive"]["obs"]
    assert replicates.dims == idata["log_likelihood"]["obs"].dims == ("chain", "draw", "patient")
    assert stats.kstest(idata["prior"]["w"][0], "norm").pvalue > 0.001
    assert_allclose(replicates[0].std("draw"), (X**2 + 0.25).sqrt(), rtol=0.1)
    assert_allclose(idata["posterior_predictive"]["obs"].std("draw").mean(), 0.51, atol=0.02)


def test_loo_is_the_exact_leave_one_out_score(idata):
    left_out = [exact(0.5, torch.arange(30) != row) for row in range(30)]
    mean, spread = np.array(left_out).T
    expected = stats.norm.logpdf(Y, mean * X.numpy(), np.hypot(spread * X.numpy(), 0.5)).sum()
    loo = az.loo(idata)
    assert_allclose(loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo, expected, atol=0.15)


def test_compare_prefers_the_true_noise(idata):
    vague = inference_data(slope, 3.0, args=(X, 3.0), kwargs={"response": Y})
    assert list(az.compare({"vague": vague, "true": idata}).index) == ["true", "vague"]


@pytest.mark.parametrize("group", ["prior", "posterior"])
def test_predictive_checks_draw_the_replicates(idata, group):
    if hasattr(az, "plot_ppc_dist"):
        az.plot_ppc_dist(idata, group=f"{group}_predictive", num_samples=7)
    else:
        az.plot_ppc(idata, group=group, num_pp_samples=7)
    assert len(plt.gcf().axes[0].lines) >= 7
    plt.close("all")
