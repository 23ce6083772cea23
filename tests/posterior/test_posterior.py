import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot as plt
from pyro.infer import Predictive
from scipy import stats

import bayesnets as bn
from bayesnets.io.arviz_bridge import arviz, assemble, groups_of
from tests.model.models import normal, observe
from tests.problems import Conjugate, brief, fit, seeded, small_bnn, wavy

X, Y = wavy(30)


def linear(x, y=None):
    w = normal("w/1", 2)
    pyro.deterministic("length", w.norm())
    mean = pyro.deterministic("mean", x @ w)
    observe(dist.LogNormal(mean, 0.5), x, y)


W = seeded(torch.randn, 40, 2) / 4


def test_adopted_draws_predict_as_pyro_does():
    pyros = Predictive(linear, {"w/1": W})(torch.tensor(X).float())
    # Pyro's output holds the observed site too, which must not be conditioned on.
    pred = bn.Posterior.from_draws(linear, {"w/1": W, **pyros}).predict(X, sites=["mean", "length"])
    np.testing.assert_allclose(pred.sites["mean"], pyros["mean"].squeeze(), atol=1e-6)
    np.testing.assert_allclose(pred.sites["length"], W.norm(dim=1), atol=1e-6)
    expected = stats.lognorm.pdf(np.exp(Y), 0.5, scale=np.exp(W.numpy() @ X.T)).mean(0)
    np.testing.assert_allclose(pred.log_prob(np.exp(Y)), np.log(expected), atol=1e-5)


def test_compiled_prediction_equals_eager():
    posterior = bn.Posterior.from_draws(linear, {"w/1": W})
    for x, draws in [(X, None), (-X, 7), (X[:2], None)]:
        eager, compiled = (
            posterior.predict(x, draws=draws, sites=["mean", "length"], engine=e)
            for e in ("eager", "compiled")
        )
        np.testing.assert_allclose(compiled.std, eager.std, rtol=1e-5)
        np.testing.assert_allclose(compiled.sites["length"], eager.sites["length"], rtol=1e-5)


def test_compiled_prediction_refuses_an_index_out_of_range():
    def by_group(x, y=None):
        observe(dist.Normal(normal("effect", 2)[x], 1.0), x, y)

    posterior = bn.Posterior.from_draws(by_group, {"effect": W})
    np.testing.assert_allclose(posterior.predict([1, 0], engine="compiled").draw_means, W.flip(1))
    with pytest.raises(ValueError, match=r"index.*out of range"):
        posterior.predict([1, 2], engine="compiled")


def test_fewer_draws_are_spread_over_the_chains():
    posterior = bn.Posterior.from_draws(linear, {"w/1": W}, chains=2)
    pred = posterior.predict(X, draws=4, sites="length")
    np.testing.assert_allclose(pred.sites["length"], W[::10].norm(dim=1), atol=1e-6)
    assert pred.chains == 2
    with pytest.raises(ValueError, match="from 1 to the posterior's 40"):
        posterior.predict(X, draws=41)


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"v": W}, "'w/1': 'missing'"),
        ({"w/1": W[:, :1]}, r"\(1,\)"),
        ({"w/1": W / 0}, "infinite"),
        ({"w/1": W, "v": W[1:]}, "same number"),
    ],
)
def test_adopted_draws_are_replayed_strictly(draws, message):
    with pytest.raises(ValueError, match=message):
        bn.Posterior.from_draws(linear, draws).predict(X)


def test_training_the_module_further_does_not_change_a_posterior():
    model = small_bnn()
    model.net.hidden.requires_grad_(False)
    posterior = fit(model, X, Y, method=brief("svi"))
    before = posterior.predict(X).mean
    with torch.no_grad():
        for weight in model.parameters():
            weight += 1
    np.testing.assert_array_equal(posterior.predict(X).mean, before)
    assert not any(name.startswith("hidden") for name in [*posterior.draws, *posterior.points])


def test_prior_predictive_has_the_closed_form():
    problem = Conjugate.of()
    pred = bn.prior_predictive(problem.model, problem.x[:5], draws=2000, seed=0)
    np.testing.assert_allclose(
        pred.std**2, 0.25 * (1 + (problem.x[:5] ** 2).sum(1)) + 0.25, rtol=0.08
    )


@pytest.mark.arviz
def test_arviz_summarises_plots_and_compares(tmp_path):
    az, problem = arviz(), Conjugate.of()
    posterior = fit(problem.model, problem.x, problem.y, method="nuts")
    names = {"coords": {"input": ["$a", "b", "c"]}, "dims": {"weight": ["out", "input"]}}
    idata = posterior.to_arviz(problem.x, problem.y, **names)
    assert {
        "posterior",
        "sample_stats",
        "observed_data",
        "posterior_predictive",
        "log_likelihood",
    } <= set(groups_of(idata))
    summary = az.summary(idata).astype(float)
    np.testing.assert_allclose(summary["mean"], problem.mean, atol=0.03)
    assert summary.index[0] == "weight[0, $a]"
    assert summary["r_hat"].max() < 1.03
    assert posterior.diagnostics(problem.x).r_hat.max() < 1.03
    az.plot_trace(idata)
    plt.close("all")

    # Leaving one row out has a closed form.
    design = np.c_[problem.x, np.ones(60)]
    precision = np.linalg.inv(0.25 * design @ design.T + 0.25 * np.eye(60))
    exact = stats.norm.logpdf(
        precision @ problem.y / np.diag(precision), 0, np.diag(precision) ** -0.5
    ).sum()
    rival = fit(problem.model, problem.x[::-1], problem.y, method="nuts").to_arviz(
        problem.x[::-1], problem.y
    )
    table = az.compare({"rival": rival, "right": idata})
    assert list(table.index) == ["right", "rival"]
    loo = az.loo(idata)
    assert (loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd) == pytest.approx(exact, abs=0.5)

    posterior.save(tmp_path / "posterior.nc")
    opened = az.from_netcdf(tmp_path / "posterior.nc")
    np.testing.assert_array_equal(
        groups_of(opened)["posterior"]["bias"].values.ravel(), posterior.draws["bias"].flatten()
    )
    with pytest.raises(ValueError, match="training rows"):
        bn.analysis.SplitConformal(0.9).fit(idata, problem.y)


@pytest.mark.arviz
def test_another_librarys_arviz_object_and_deterministic_sites():
    groups = groups_of(
        bn.Posterior.from_draws(linear, {"w/1": W}, chains=2).to_arviz(X, var_names=["w/1", "mean"])
    )
    np.testing.assert_allclose(
        groups["posterior"]["mean"].values.reshape(40, 30), W.numpy() @ X.T, atol=1e-5
    )
    adopted = bn.Posterior.from_arviz(assemble({"posterior": groups["posterior"]}), linear)
    assert adopted.chains == 2
    assert torch.equal(adopted.draws["w/1"], W)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (bn.BNN(bn.nn.MLP(2, (9,), 1), bn.nn.Gaussian()), r"another model.*\(9, 2\)"),
        (bn.BNN(bn.nn.MLP(2, (8,), 1, activation="tanh"), bn.nn.Gaussian()), "another 'loc'"),
        (small_bnn(bn.nn.Gaussian(0.1)), "another 'scale'"),
        (small_bnn(bn.nn.StudentT(df=3)), "its likelihood is gaussian"),
        (linear, "another model"),
    ],
)
def test_a_file_from_another_model_says_so(other, message, tmp_path):
    fit(small_bnn(), X, Y, method=brief("svi")).save(tmp_path / "posterior.nc")
    with pytest.raises(ValueError, match=message):
        bn.Posterior.load(tmp_path / "posterior.nc", other)


def test_a_cut_off_file_says_so(tmp_path):
    path = tmp_path / "posterior.nc"
    fit(small_bnn(), X, Y, method=brief("svi")).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match="cut off"):
        bn.Posterior.load(path, small_bnn())
