import warnings

import jax
import numpy as np
import pyro
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.compiler import backstop, xla
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.compiler.devices import to_jax, to_torch
from bayesnets.compiler.lowering import lower
from bayesnets.compiler.tracing import trace
from bayesnets.errors import CompilationError, EagerFallbackWarning
from bayesnets.infer.start import initial
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.runtime import runner
from bayesnets.runtime.data import Table
from bayesnets.runtime.seeds import Seed
from tests.model import models
from tests.problems import brief, fit, seeded, small_bnn, wavy

X, Y = wavy(40)


def prepared(name):
    function, x, y = seeded(models.COMPILABLE[name])
    model = BoundModel(function, x, y)
    return function, Density(model), Table.of(model, x, y).everything()


@pytest.mark.parametrize("name", models.COMPILABLE)
def test_lowered_value_and_gradient_equal_torchs_at_a_new_point(name):
    _, density, rows = prepared(name)

    def evaluate(theta):
        return value_and_grad(lambda t: density.log_joint(t, rows), theta)

    tape = trace(evaluate, [initial(density, Seed(0))])
    theta = initial(density, Seed(1), shuffled=True)
    with jax.enable_x64(True):
        found, _ = jax.jit(lower(tape))(list(map(to_jax, tape.constants)), [to_jax(theta)])
        torch.testing.assert_close(
            tuple(map(to_torch, found)), evaluate(theta), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(
    "name", [name for name in models.COMPILABLE if name not in ("pyro.module", "PyroModule")]
)
def test_the_density_is_pyros_own(name):
    function, density, rows = prepared(name)
    theta = initial(density, Seed(0))
    values = {name: s.value for name, s in density.replay(theta, rows).latents.items()}
    if isinstance(function, torch.nn.Module):
        function.eval()
    with pyro.get_param_store().scope():
        expected = pyro.poutine.trace(pyro.condition(function, values)).get_trace(
            rows.x, rows.y.to(theta)
        )
    found = density.log_joint(theta, rows, jacobian=False)
    assert float(found) == pytest.approx(float(expected.log_prob_sum().detach()), rel=1e-5)


@pytest.mark.parametrize("name", ["factors", "groups", "masked and scaled"])
def test_minibatch_objectives_average_to_the_full_one(name):
    function, x, y = models.COMPILABLE[name]()
    model = BoundModel(function, x, y)
    density, table = Density(model), Table.of(model, x, y)
    theta = initial(density, Seed(0))
    batches = table.minibatches(7, Seed(0))(0, 24)  # seven epochs, cut across their ends
    mean = np.mean([density.log_joint(theta, batches.take(step)) for step in range(24)])
    assert mean == pytest.approx(float(density.log_joint(theta, table.everything())), rel=1e-5)


def test_a_loaders_short_last_batch_counts_for_what_it_holds():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=17)
    still = bn.infer.MAP(steps=3, lr=1e-12)
    whole = fit(small_bnn(), X, Y, method=still).history["loss"][0, 0]
    for engine in ("eager", "compiled"):
        losses = fit(small_bnn(), loader, method=still, engine=engine).history["loss"][0]
        assert losses.mean() == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("name", ["svi", "ensemble", "sghmc", "dropout"])
def test_both_engines_give_the_same_draws(name):
    eager, lowered = (
        fit(small_bnn(), X, Y, method=brief(name, steps=20, batch_size=16), engine=engine).predict(
            X
        )
        for engine in ("eager", "compiled")
    )
    np.testing.assert_allclose(eager.draw_means, lowered.draw_means, atol=1e-3)


@pytest.mark.parametrize("name", ["ensemble", "nuts"])
def test_chains_under_vmap_as_on_a_gpu_give_the_same_draws(name, monkeypatch):
    options = {"method": brief(name, batch_size=16), "engine": "compiled"}
    apart = fit(small_bnn(), X, Y, **options).predict(X)
    monkeypatch.setattr("bayesnets.compiler.lanes.lane_width", lambda chains, device: chains)
    together = fit(small_bnn(), X, Y, **options).predict(X)
    np.testing.assert_allclose(apart.draw_means, together.draw_means, atol=1e-3)


@pytest.mark.parametrize("name", models.EAGER_ONLY)
def test_a_model_that_cannot_be_lowered_falls_back_once_or_raises(name):
    model, method = (
        models.EAGER_ONLY[name],
        bn.infer.SGLD(steps=260, warmup=2, draws=2, thin=1, chains=2),
    )
    with pytest.raises(CompilationError, match="engine='eager'"):
        fit(model, models.X, models.Y, method=method, engine="compiled")
    with pytest.warns(EagerFallbackWarning, match="the model") as caught:
        posterior = fit(model, models.X, models.Y, method=method)
    assert (len(caught), posterior.engine) == (1, "eager")
    w = posterior.draws["w"][0]
    expected = pyro.poutine.trace(pyro.condition(model, {"w": w})).get_trace(
        torch.tensor(models.X).float()
    )
    np.testing.assert_allclose(
        posterior.predict(models.X).draw_means[0], expected.nodes["y"]["fn"].loc, atol=1e-5
    )


def test_the_backstop_catches_a_wrong_lowering(monkeypatch):
    def wrong(tape):
        return lambda *args: ([1.05 * array for array in lower(tape)(*args)[0]], True)

    monkeypatch.setattr("bayesnets.compiler.programs._PROGRAMS", {})
    monkeypatch.setattr(xla, "lower", wrong)
    with pytest.raises(CompilationError, match="differ at a second point"):
        fit(small_bnn(), X, Y, method=brief("map"), engine="compiled")


def test_the_backstop_allows_for_rounding_where_large_terms_cancel():
    def eager(point):
        return [(point + 2**-17).exp() - point.exp()]

    def exact(point, factor=1.0):
        return [factor * point.exp() * 2**-17], True

    point = torch.linspace(20, 21, 50)
    assert (eager(point)[0] / exact(point)[0][0] - 1).std() > 2e-3
    backstop.check_agreement(exact, eager, [point])
    with pytest.raises(CompilationError):
        backstop.check_agreement(lambda point: exact(point, 1.5), eager, [point])


def test_auto_compiles_only_where_that_wins():
    def engine(model, x, y, steps):
        with warnings.catch_warnings(action="error"):
            return fit(model, x, y, method=bn.infer.MAP(steps=steps)).engine

    assert engine(small_bnn(), X, Y, 600) == "compiled"
    assert engine(small_bnn(), X, Y, 20) == "eager"
    assert engine(*seeded(models.COMPILABLE["convolutional"]), 500) == "eager"


@pytest.mark.parametrize("name", ["svi", "nuts", "mclmc"])
def test_later_fits_and_refits_on_growing_data_do_not_compile(name):
    compilations = []

    def count(event, *_, **__):
        compilations.extend([event] * ("backend_compile" in event))

    def run(n, seed, **options):
        return fit(
            small_bnn(seed=seed), *wavy(n, seed), method=brief(name), engine="compiled", **options
        )

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        posterior = run(34, 1, init=run(33, 0))
        assert compilations
        compilations.clear()
        run(33, 2)
        for n in (35, 50, 64):
            posterior = run(n, n, init=posterior)
        assert not compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert not jax.config.jax_enable_x64


def test_long_runs_show_a_bar_unless_told_not_to(capsys, monkeypatch):
    monkeypatch.setattr("bayesnets.runtime.loop._BAR_DELAY", 0)
    fit(small_bnn(), X, Y, method=brief("map"))
    assert not capsys.readouterr().err
    fit(small_bnn(), X, Y, method=brief("map"), progress=True)
    assert "map:" in capsys.readouterr().err


def recursion(loop, length):
    def step(level, u):
        return (level * u).tanh() + 1, None

    def model():
        level, series = (
            pyro.sample("level", pyro.distributions.Normal(0.0, 1.0)),
            torch.ones(length),
        )
        pyro.factor("last", loop(step, level, series)[0])

    return model


def python_loop(step, carry, xs):
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def test_auto_weighs_a_loops_length_against_the_runs(monkeypatch):
    def engine(loop, steps):
        method = bn.infer.MAP(steps=steps)
        return bn.fit(recursion(loop, 40), method=method, seed=0, progress=False).engine

    assert (engine(bn.scan, 100), engine(python_loop, 100)) == ("compiled", "eager")
    monkeypatch.setattr(runner, "_LONG_LOOP", 100)
    monkeypatch.setattr(runner, "_LONG_WAIT", 1e4)
    with pytest.warns(UserWarning, match="bn.scan"):
        assert engine(python_loop, 500) == "compiled"
    monkeypatch.setattr(runner, "_LONGEST_TAPE", 100)
    with pytest.warns(EagerFallbackWarning, match="bn.scan"):
        assert engine(python_loop, 500) == "eager"
