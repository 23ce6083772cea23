"""A shortcut gives what Pyro's own trace of all the rows gives, or it is not taken."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import example, given, settings
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.infer import MAP, NUTS, SVI, Laplace
from bayesnets.model import reading
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.runtime.data import Table
from bayesnets.runtime.seeds import Seed
from tests.model.generated import NUMBERS, Recipe, recipes, rows
from tests.model.models import normal, observe
from tests.problems import fit

X, Y = rows(42)
POINTS = torch.tensor([[0.2, 0.5, -0.4], [2.0, -1.0, 0.3], [-5.0, 0.4, 0.9], [7.0, 1.2, -0.6]])
DRAWS = {"a": POINTS[:, 0], "w": POINTS[:, 1:]}


def check_density(recipe):
    model = BoundModel(recipe, X, Y)
    density, table = Density(model), Table.of(model, X, Y)
    assert model.shortcuts.minibatches == recipe.is_a_sum_over_rows
    for theta in POINTS:
        found = [density.log_joint(theta, table.rows)]
        if model.shortcuts.minibatches:
            epoch = table.minibatches(7, Seed(0))(0, 6)
            found.append(sum(density.log_joint(theta, epoch.take(n)) for n in range(6)) / 6)
            found.append(density.log_joint(theta, table.rows.padded(64)))
        np.testing.assert_allclose(found, recipe.log_joint(theta, X, Y), rtol=2e-5)


@pytest.mark.parametrize("part", Recipe._fields[:5])
@pytest.mark.parametrize("number", NUMBERS)
def test_each_number_in_each_part_of_a_model(part, number):
    check_density(Recipe(**{part: number}))


@settings(max_examples=60)
@given(recipes())
def test_cached_priors_minibatches_and_padding_give_pyros_density(recipe):
    check_density(recipe)


@pytest.mark.filterwarnings("ignore:This model", "ignore::bayesnets.errors.EagerFallbackWarning")
@settings(max_examples=15)
@given(recipes())
@example(Recipe(prior="row count", factor="site", row_factor="site", mask="of y"))
@example(Recipe(prior="site", row_factor="constant", scale="site", mask="of x"))
def test_both_engines_follow_pyros_density_in_a_fit(recipe):
    """With steps too small to move, a fit's losses are its density at the start."""
    theta = POINTS[2]
    start = bn.Posterior.from_draws(recipe, {name: v[2:3] for name, v in DRAWS.items()})
    expected = -float(recipe.log_joint(theta, X, Y)) / len(X)
    for engine in ("eager", "auto"):  # a warm start is padded and compiled, if it can be
        for batch_size in (None, 7):
            method = MAP(steps=6, lr=1e-12, batch_size=batch_size)
            posterior = fit(recipe, X, Y, method=method, init=start, engine=engine)
            assert posterior.history["loss"].mean() == pytest.approx(expected, rel=1e-4)
            in_python = any(word in str(recipe) for word in ("branch", "python", "rare"))
            assert in_python or posterior.engine == engine.replace("auto", "compiled")


@pytest.mark.filterwarnings("ignore:This model")
@settings(max_examples=30)
@given(recipes())
def test_chunked_and_compiled_predictions_score_as_pyro_does(recipe):
    posterior, (x, y) = bn.Posterior.from_draws(recipe, DRAWS), rows(50, seed=1)
    expected = np.array([recipe.by_row(theta, x, y) for theta in POINTS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bayesnets.posterior.prediction._ACTIVATIONS", 200)
        posterior.predict(x[:1])  # one row shows nothing of how rows bear on each other
        np.testing.assert_allclose(posterior.predict(x).log_likelihood(y), expected, 1e-4, 1e-5)
    try:
        compiled = posterior.predict(x, engine="compiled")
    except bn.errors.CompilationError:
        assert any(word in str(recipe) for word in ("branch", "python", "rare"))
    else:
        np.testing.assert_allclose(compiled.log_likelihood(y), expected, 1e-4, 1e-5)


def ridge(scale):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, scale(x)))
        observe(dist.Normal(w * x[:, 0], 1.0), x, y)

    return model


@pytest.mark.parametrize("method", [MAP(), SVI(), Laplace(), NUTS(chains=1)], ids=lambda m: m.name)
def test_a_prior_that_counts_the_rows_gives_the_conjugate_posterior(method):
    x, y = rows(600)
    with warnings.catch_warnings(action="error"):
        draws = bn.fit(ridge(lambda x: len(x) ** -0.5), x, y, method=method, seed=0).draws["w"]
    precision = float(x[:, 0] @ x[:, 0] + len(x))
    assert draws.mean() == pytest.approx(float(x[:, 0] @ y) / precision, abs=0.3 * precision**-0.5)
    assert method.name == "map" or draws.std() == pytest.approx(precision**-0.5, rel=0.15)


def test_minibatches_that_were_asked_for_are_dropped_aloud():
    model = ridge(lambda x: len(x) ** -0.5)
    with pytest.warns(UserWarning, match="batch_size is ignored"):
        posterior = fit(model, X, Y, method=MAP(batch_size=4))
    assert np.isclose(posterior.draws["w"], X[:, 0] @ Y / (X[:, 0] @ X[:, 0] + 42), atol=1e-4)
    with pytest.raises(ValueError, match=r"cannot be minibatched.*pass arrays"):
        fit(model, DataLoader(TensorDataset(X, Y), batch_size=1), method="map")


@pytest.mark.parametrize("number", ["row count", "rare row", "python statistic"])
def test_rows_beyond_one_run_are_inspected_in_part_and_then_whole(number, monkeypatch):
    monkeypatch.setattr(reading, "NUMBERS_AT_ONCE", 64)
    x, y = rows(600)
    assert BoundModel(Recipe(), x, y).rows_checked <= 64
    model = BoundModel(recipe := Recipe(prior=number), x, y)
    found = Density(model).log_joint(POINTS[0], model.batch(x, y))
    assert not model.shortcuts.minibatches
    assert found == pytest.approx(float(recipe.log_joint(POINTS[0], x, y)), rel=1e-5)


def test_a_shortcut_that_fails_only_where_the_fit_ends_is_dropped_then():
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        scale = torch.where((a - 3.0).abs() < 0.25, len(x) ** -0.5, 1.0)
        w = pyro.sample("w", dist.Normal(0.0, scale))
        observe(dist.Normal(torch.stack([a + 0 * x[:, 0], w * x[:, 0]], 1), 1.0).to_event(1), x, y)

    x, y = rows(400)
    targets = torch.stack([torch.full_like(y, 3.0), y], 1)
    assert BoundModel(model, x, targets).shortcuts.minibatches
    found = fit(model, x, targets, method=MAP(lr=0.02)).draws["w"]
    with_all_rows = fit(model, x, targets, method=MAP(lr=0.02, batch_size=400)).draws["w"]
    assert found == pytest.approx(float(with_all_rows), abs=1e-3)


def test_a_model_that_takes_only_all_of_its_rows():
    design = torch.linalg.qr(rows(42, seed=2)[0]).Q

    def model(x, y=None):
        observe(dist.Normal(design @ normal("w", 2) + x[:, 0], 1.0), design, y)

    with warnings.catch_warnings(action="error"):
        posterior = bn.fit(model, X, Y, method="laplace", seed=0)
        mean = posterior.predict(X).mean
    np.testing.assert_allclose(mean, X[:, 0] + design @ design.T @ (Y - X[:, 0]) / 2, atol=1e-4)


def test_a_prior_that_subclasses_normal_keeps_its_own_density():
    class Steeper(dist.Normal):
        def log_prob(self, value):
            return 9 * super().log_prob(value)

    def model(x, y=None):
        observe(dist.Normal(pyro.sample("mean", Steeper(0.0, 1.0)), 1.0), x, y)

    assert fit(model, [0.0], [5.0], method="map").draws["mean"] == pytest.approx(0.5, abs=1e-3)


def test_a_noisy_model_is_compared_without_its_noise():
    def noisy(scale):
        def model(x, y=None):
            observe(dist.Normal((x + torch.randn_like(x)) @ normal("w", 2), scale(x)), x, y)

        return BoundModel(model, X, Y).shortcuts.minibatches

    assert noisy(lambda x: 1.0)
    assert not noisy(lambda x: len(x) ** 0.5)


def test_rounding_in_a_deep_or_confident_network_drops_no_shortcut():
    def deep(x, y=None):
        for layer in range(12):
            x = (3 * x @ normal(f"w{layer}", x.shape[1], 24)).tanh()
        observe(dist.Categorical(logits=x @ normal("head", 24, 3)), x, y)

    confident = bn.BNN(bn.nn.MLP(2, (64, 64), 3), bn.nn.Categorical())
    nn.init.normal_(confident.net.output.weight, std=50.0)
    x = rows(700)[0]
    for model in (deep, confident):
        assert BoundModel(model, x, confident.net(x).argmax(1)).shortcuts.minibatches


def test_compiled_prediction_tells_whole_numbers_from_fractions():
    def model(x, y=None):
        observe(dist.Normal(normal("slope") * (x["dose"] - 1) / 2, 1.0), x["dose"], y)

    posterior = bn.Posterior.from_draws(model, {"slope": [2.0]})
    assert posterior.predict({"dose": [1, 2]}, engine="compiled").mean.tolist() == [0, 1]
    assert posterior.predict({"dose": [1.5, 2.5]}, engine="compiled").mean.tolist() == [0.5, 1.5]
