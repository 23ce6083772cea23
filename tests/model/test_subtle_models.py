"""Models and data on which a fault would give a plausible, wrong number."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import bayesnets as bn
from bayesnets.infer import MAP, Ensemble
from bayesnets.io.arviz_bridge import groups_of
from bayesnets.model.bound import BoundModel
from tests.model import models
from tests.model.models import normal, observe
from tests.problems import brief, fit, seeded, small_bnn, wavy

X, Y = wavy(400)


def mean_only(x, y=None):
    observe(dist.Normal(pyro.sample("mean", dist.Normal(0.0, 100.0)), 1.0), x, y)


def test_heavy_rows_keep_their_weight_in_minibatches():
    weight = np.where(np.arange(400) < 4, 100.0, 1.0)
    y = Y + 5 * (weight > 1)
    posterior = fit(mean_only, X, y, method=MAP(batch_size=32, steps=8000), sample_weight=weight)
    assert posterior.draws["mean"].item() == pytest.approx(np.average(y, weights=weight), abs=0.05)


def test_a_support_that_only_shifts():
    def model(x, y=None):
        centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
        observe(dist.Normal(pyro.sample("near", dist.Uniform(centre - 1, centre + 1)), 0.1), x, y)

    assert fit(model, [0.0], [4.0], method="map").draws["near"].item() == pytest.approx(4, abs=0.01)


def test_dependence_is_found_where_trial_values_happen_to_agree():
    def rare_factor(x, y=None):
        w = normal("w", 2)
        pyro.factor("rare", ((x @ w) * (x[:, 0] > 50)).sum())
        observe(dist.Normal(x @ w, 1.0), x, y)

    def centred_in_groups(x, y=None):
        totals = torch.zeros(200).index_add(0, x["group"], x["value"])
        observe(dist.Normal(normal("w") * totals[x["group"]], 1.0), x["value"], y)

    def borrows_a_form(x, y=None):
        w = pyro.sample("w", dist.Normal(x.new_zeros(2), torch.ones(2).to(x)).to_event(1))
        observe(dist.Normal(x @ w, 1.0), x, y)

    assert not BoundModel(rare_factor, X, Y).shortcuts.minibatches
    assert not BoundModel(
        centred_in_groups, {"group": np.arange(400) // 2, "value": Y}, Y
    ).shortcuts.chunks
    innocent = BoundModel(borrows_a_form, X, Y).shortcuts
    assert (innocent.minibatches, list(innocent.fixed_priors)) == (True, ["w"])


def test_deterministic_sites_that_pool_rows_or_squeeze_them(monkeypatch):
    def model(x, y=None):
        mean = x @ normal("w", 2)
        pyro.deterministic("total", mean.sum())
        pyro.deterministic("each", mean.squeeze())
        observe(dist.Normal(mean, 1.0), x, y)

    monkeypatch.setattr("bayesnets.posterior.prediction._ACTIVATIONS", 100)
    posterior = bn.Posterior.from_draws(model, {"w": torch.eye(2)})
    np.testing.assert_allclose(
        posterior.predict(X, sites=["total"]).sites["total"], X.sum(0), atol=1e-3
    )
    np.testing.assert_allclose(
        posterior.predict(X[:1], sites=["each"]).sites["each"], X[:1].T, atol=1e-6
    )


def test_the_padding_vector_stays_zero():
    net = nn.Sequential(seeded(nn.Embedding, 9, 1, padding_idx=0), nn.Flatten())
    posterior = fit(
        bn.BNN(net, bn.nn.Gaussian(1.0)), models.TOKENS[:, :1], models.Y, method=brief("svi")
    )
    means = posterior.predict([[0], [1]]).draw_means
    assert (means[:, 0] == 0).all()
    assert means[:, 1].std() > 0


def test_members_of_a_model_made_of_params_start_apart():
    def model(x, y=None):
        hidden = (x @ pyro.param("a", lambda: torch.randn(2, 8))).tanh()
        observe(dist.Normal(hidden @ pyro.param("b", lambda: torch.randn(8)), 1.0), x, y)

    pred = fit(model, X[:50], Y[:50], method=brief("ensemble")).predict(X)
    assert bn.analysis.decompose(pred).epistemic.mean() > 0.1


def test_the_last_layer_is_not_a_normalisation_declared_after_it():
    net = nn.ModuleDict(
        {"first": nn.Linear(2, 4), "output": nn.Linear(4, 1), "norm": nn.LayerNorm(4)}
    )
    priors = bn.BNN(net, bn.nn.Gaussian(), bayesian="last").priors
    assert [name for name, prior in priors.items() if prior] == ["output.weight", "output.bias"]


@pytest.mark.arviz
def test_arviz_scores_rows_with_their_factors():
    w = torch.eye(3)
    idata = bn.Posterior.from_draws(models.factors, {"w": w}).to_arviz(models.X, models.Y)
    expected = stats.laplace.logpdf(models.Y, models.X.T) - 0.3 * np.abs(models.X.T)
    np.testing.assert_allclose(groups_of(idata)["log_likelihood"].y[0], expected, atol=1e-5)


def test_a_warm_started_sampler_refits_its_point_estimates():
    def model(x, y=None):
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        observe(dist.Normal(normal("mean"), noise), x, y)

    earlier = fit(model, X, Y, method=brief("map"))
    later = fit(model, X, 0.5 * Y, method=brief("sgld", steps=500), init=earlier)
    assert later.points["noise"].item() == pytest.approx(0.5 * Y.std(), rel=0.02)


def test_a_warm_start_brings_its_frozen_weights():
    first, second = small_bnn(), small_bnn(seed=1)
    for model in (first, second):
        model.net.hidden.requires_grad_(False)
    earlier = fit(first, X, Y, method=brief("map"))
    later = fit(second, X, Y, method=MAP(steps=0), init=earlier)
    np.testing.assert_allclose(later.predict(X).mean, earlier.predict(X).mean, atol=1e-6)


def test_networks_with_another_activation_do_not_combine():
    other = bn.nn.MLP(2, (8,), 1, activation="tanh")
    with pytest.raises(ValueError, match="other outputs"):
        fit(small_bnn(), X, Y, method=Ensemble(networks=[other]))


def test_mixtures_as_likelihoods_and_priors_and_flat_priors(tmp_path):
    posterior = fit(models.mixture_density, models.X, models.Y, method=brief("svi"))
    posterior.save(tmp_path / "posterior.nc")
    loaded = bn.Posterior.load(tmp_path / "posterior.nc", models.mixture_density)
    np.testing.assert_allclose(loaded.predict(models.X).mean, posterior.predict(models.X).mean)

    def model(x, y=None):
        wide = dist.Normal(torch.tensor([-1.0, 1.0]), 50.0)
        mean = pyro.sample("mean", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), wide))
        scale = pyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
        observe(dist.Normal(mean, scale), x, y)

    draws = fit(model, X[:99], Y[:99], method="map").draws
    np.testing.assert_allclose(
        [draws["mean"].item(), draws["scale"].item()], [Y[:99].mean(), Y[:99].std()], atol=2e-3
    )


def test_draws_with_pyros_plate_axes_and_measurements_that_were_whole():
    def model(x, y=None):
        observe(dist.Normal(normal("slope") * x["dose"], 1.0), x["dose"], y)

    posterior = bn.Posterior.from_draws(model, {"slope": [[2.0], [4.0]]})
    assert posterior.predict({"dose": [1, 2]}).mean.tolist() == [3, 6]
    assert posterior.predict({"dose": [2.5]}).mean.tolist() == [7.5]


@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize("is_masked", [True, False])
def test_a_flat_prior_whose_range_moves_is_not_cached(has_rows, is_masked):
    def model(x=None, y=None):
        a = pyro.sample("a", dist.Uniform(0.0, 1.0))
        flat = dist.ImproperUniform(dist.constraints.interval(0.0, 1 - a), (), ())
        pyro.sample("b", dist.Uniform(0.0, 1 - a).mask(False) if is_masked else flat)
        if has_rows:
            pyro.sample("y", dist.Normal(x, 1.0).to_event(1), obs=y)

    rows = ([0.0, 1.0], [0.0, 1.0]) if has_rows else ()
    draws = fit(model, *rows, method=bn.infer.MCLMC(chains=4, draws=300)).draws
    # Uniform on a triangle, so each is Beta(1, 2).
    assert (draws["a"] + draws["b"] <= 1).all()
    np.testing.assert_allclose([draws["a"].mean(), draws["b"].mean()], 1 / 3, atol=0.025)
