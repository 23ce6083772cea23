"""A fit, its scores, conformal prediction and ArviZ all see the same terms."""

import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import bayesnets as bn
from bayesnets.io.arviz_bridge import groups_of
from tests.model.generated import Recipe, rows
from tests.model.models import normal, observe
from tests.problems import fit

X, Y = rows(60)


def log_likelihood_of(idata):
    return groups_of(idata)["log_likelihood"]["y"].values[0]


@pytest.mark.arviz
@pytest.mark.parametrize("masks_distribution", [False, True])
@pytest.mark.parametrize("mask", ["of x", "of y"])
def test_a_fit_its_predictive_and_arviz_have_pyros_terms(mask, masks_distribution, tmp_path):
    recipe = Recipe("constant", None, "site", "constant", "site", mask, masks_distribution)
    fitted = fit(recipe, X, Y, method=bn.infer.SVI(steps=30, draws=5))
    fitted.save(tmp_path / "posterior.nc")
    thetas = torch.column_stack([fitted.draws["a"], fitted.draws["w"]])
    expected = np.array([recipe.by_row(theta, X, Y) for theta in thetas])
    for posterior in (fitted, bn.Posterior.load(tmp_path / "posterior.nc", recipe)):
        pred = pickle.loads(pickle.dumps(posterior.predict(X)))
        np.testing.assert_allclose(pred.log_likelihood(Y), expected, atol=1e-4)
        np.testing.assert_allclose(pred[7:9].log_likelihood(Y[7:9]), expected[:, 7:9], atol=1e-4)
        np.testing.assert_allclose(log_likelihood_of(posterior.to_arviz(X, Y)), expected, atol=1e-4)


@pytest.mark.parametrize("mask", ["of x", "of y"])
def test_masked_rows_enter_no_score_and_no_conformal_rank(mask):
    draws = {"a": [0.0, 1.0], "w": [[0.8, -0.3], [0.6, -0.2]]}
    plain = bn.Posterior.from_draws(Recipe(), draws)
    pred = bn.Posterior.from_draws(Recipe(mask=mask), draws).predict(X)
    counts = (X[:, 0] > -0.5) if mask == "of x" else Y < 0.8
    spoiled, kept = torch.where(counts, Y, 1e6), plain.predict(X[counts])
    np.testing.assert_allclose(
        bn.analysis.evaluate(pred, spoiled), bn.analysis.evaluate(kept, Y[counts]), rtol=1e-5
    )
    ours, theirs = (
        bn.analysis.SplitConformal(0.8).fit(*calibration).predict(plain.predict(X))
        for calibration in [(pred, spoiled), (kept, Y[counts])]
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_padding_is_not_fitted_or_scored_whatever_its_label():
    def tagger(x, y=None):
        logits = normal("table", 4, 3)[x]
        tags = None if y is None else y.clamp(min=0)
        observe(dist.Categorical(logits=logits).mask(x > 0).to_event(1), x, tags)

    tokens = torch.randint(4, (50, 5))
    pred = fit(tagger, tokens, (tokens - 1) % 3, method="map").predict(tokens)
    assert bn.analysis.accuracy(pred, torch.where(tokens > 0, tokens - 1, -100)) == 1


def network(extra):
    def model(x, y=None):
        mean = (x @ normal("a", 2, 8)).tanh() @ normal("b", 8)
        with pyro.plate("rows", len(x)), extra(x):
            pyro.sample("y", dist.Normal(mean, 0.2), obs=y)

    return model


@pytest.mark.arviz
def test_a_linearised_draw_is_scored_as_it_predicts():
    def weighted(x):
        pyro.factor("shift", -x[:, 1].abs())
        return pyro.poutine.scale(scale=1.0 + (x[:, 0] > 0))

    posterior = fit(network(weighted), X, Y, method=bn.infer.Laplace(steps=300, draws=20))
    means = posterior.predict(X).draw_means
    expected = (1 + (X[:, 0] > 0).numpy()) * stats.norm.logpdf(Y, means, 0.2) - X[
        :, 1
    ].abs().numpy()
    np.testing.assert_allclose(log_likelihood_of(posterior.to_arviz(X, Y)), expected, 1e-4, 1e-4)
    unexpanded = (X @ posterior.draws["a"]).tanh() @ posterior.draws["b"][..., None]
    assert np.abs(unexpanded[..., 0].numpy() - means).mean() > 0.1


def test_a_linear_models_factors_stay_exact_under_laplace():
    recipe = Recipe(row_factor="constant")
    posterior = fit(recipe, X, Y, method=bn.infer.Laplace(steps=100, draws=6))
    thetas = torch.column_stack([posterior.draws["a"], posterior.draws["w"]])
    expected = [recipe.by_row(theta, X, Y) for theta in thetas]
    np.testing.assert_allclose(posterior.predict(X).log_likelihood(Y), expected, atol=1e-4)
