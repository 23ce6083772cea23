"""What every method promises. A new method joins by being registered."""

import copy
import functools
import pickle
import random
import subprocess
import sys

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.io.arviz_bridge import arviz, groups_of
from bayesnets.posterior import prediction
from tests.problems import NAMES, brief, fit, method, seeded, small_bnn, wavy

every_method = pytest.mark.parametrize("name", NAMES)
uncertain_methods = pytest.mark.parametrize("name", [name for name in NAMES if name != "map"])
FULL_BATCH = ("nuts", "hmc", "mclmc")
X, Y = wavy(120)
X_NEW, Y_NEW = wavy(600, seed=1)


@functools.cache
def converged(name):
    """One real fit for each method, on the compiled engine."""
    options = {"chains": 2, "warmup": 150, "draws": 100, "max_tree_depth": 6, "leapfrogs": 48}
    if name not in ("nuts", "hmc"):
        options = {"chains": 4, "draws": 60, "thin": 25, "rate": 0.03}
    chosen, is_short = method(name, **options), name in ("nuts", "hmc")
    return fit(small_bnn(), X, Y, method=chosen, engine="compiled", may_not_mix=is_short)


def means(posterior, x=X_NEW[:7]):
    return posterior.predict(x).draw_means


@every_method
def test_the_fit_is_good_and_intervals_include_the_noise(name):
    posterior = converged(name)
    pred = posterior.predict(X_NEW)
    assert (posterior.engine, posterior.method) == ("compiled", name)
    # Against the curve itself, the best straight line is off by 0.28. Mean-field SVI and dropout
    # are known to smooth.
    curve = wavy(600, seed=1, noise=0)[1]
    assert bn.analysis.rmse(pred, curve) < (0.19 if name in ("svi", "dropout") else 0.13)
    coverage = bn.analysis.interval_coverage(pred, Y_NEW, 0.9)
    assert coverage == pytest.approx(0.9, abs=0.05 if name in FULL_BATCH else 0.1)


@uncertain_methods
def test_uncertainty_adds_up_and_grows_away_from_the_data(name):
    near, far = (converged(name).predict(scale * X_NEW[:200]) for scale in (0.7, 6))
    parts = bn.analysis.decompose(near)
    np.testing.assert_allclose(parts.aleatoric + parts.epistemic, near.std**2, rtol=1e-6)
    np.testing.assert_allclose(near.mean, near.draw_means.mean(0), atol=1e-6)
    assert (np.ptp(near.mean_interval(0.9), axis=0) < np.ptp(near.interval(0.9), axis=0)).all()
    assert bn.analysis.decompose(far).epistemic.mean() > 4 * parts.epistemic.mean() > 0


@every_method
def test_a_draw_is_one_function_whatever_the_rows_and_chunks(name, monkeypatch):
    posterior = converged(name)
    whole = means(posterior, X_NEW[:40])
    np.testing.assert_allclose(means(posterior, X_NEW[[31, 5]]), whole[:, [31, 5]], atol=2e-5)
    np.testing.assert_allclose(means(posterior, X_NEW[5:6]), whole[:, 5:6], atol=2e-5)
    pieces = posterior.predict_chunks(X_NEW[:40], rows=17)
    np.testing.assert_allclose(np.hstack([p.draw_means for p in pieces]), whole, atol=2e-5)
    monkeypatch.setattr(prediction, "_ACTIVATIONS", 3000)
    np.testing.assert_allclose(means(posterior, X_NEW[:40]), whole, atol=2e-5)


def test_a_fresh_process_repeats_every_methods_predictions(tmp_path):
    for name in NAMES:
        converged(name).save(tmp_path / f"{name}.nc")
    script = f"""
import numpy as np, pickle, bayesnets as bn
from tests.problems import NAMES, small_bnn, wavy
pickle.load = pickle.loads = None
for name in NAMES:
    posterior = bn.Posterior.load({str(tmp_path)!r} + f"/{{name}}.nc", small_bnn(seed=9))
    np.save({str(tmp_path)!r} + f"/{{name}}.npy", posterior.predict(wavy(9, 1)[0]).interval(0.8))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for name in NAMES:
        expected = converged(name).predict(wavy(9, 1)[0]).interval(0.8)
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-5)


@every_method
def test_a_pickled_posterior_predicts_the_same(name):
    np.testing.assert_array_equal(
        means(pickle.loads(pickle.dumps(converged(name)))), means(converged(name))
    )


@pytest.mark.arviz
@every_method
@pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"
)  # ArviZ's standard deviation of MAP's one draw
def test_arviz_holds_the_posterior_and_never_leaks_targets(name):
    posterior = fit(small_bnn(), X, Y, method=brief(name))
    idata, shuffled = (posterior.to_arviz(X, y) for y in (Y, Y[::-1]))
    groups, pred = groups_of(idata), posterior.predict(X)
    assert groups["posterior_predictive"].equals(groups_of(shuffled)["posterior_predictive"])
    expected = stats.norm.logpdf(Y, pred.arrays["loc"], pred.arrays["scale"])
    np.testing.assert_allclose(
        groups["log_likelihood"].y.values.reshape(expected.shape), expected, rtol=1e-4, atol=1e-5
    )
    assert groups["posterior"].sizes["chain"] == (2 if hasattr(brief(name), "chains") else 1)
    np.testing.assert_allclose(
        means(bn.Posterior.from_arviz(idata, small_bnn(seed=3))), means(posterior), atol=1e-5
    )

    site = next(iter(posterior.draws))
    slim = posterior.to_arviz(X, Y, var_names=[site], log_likelihood=False)
    assert list(groups_of(slim)["posterior"].data_vars) == [site]
    assert "log_likelihood" not in groups_of(slim)
    assert len(arviz().summary(slim, kind="stats")) == posterior.draws[site][0].numel()


def global_state():
    return (
        torch.get_rng_state().tolist(),
        pickle.dumps(np.random.get_state()),  # noqa: NPY002
        random.getstate(),
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
        torch.distributions.Distribution._validate_args,
        pyro.settings.get(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("method", ["bn.infer.MAP(steps=5)", "bn.infer.HMC(draws=5, warmup=5)"])
def test_the_first_compiled_fit_of_a_process_leaves_numpys_generator_alone(method):
    script = f"""
import numpy as np, torch, bayesnets as bn
np.random.seed(0)
model, x = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(1.0)), np.arange(5.0)
bn.fit(model, x[:, None], x, method={method}, engine="compiled", progress=False)
assert np.random.rand() == np.random.RandomState(0).rand()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


@every_method
def test_nothing_of_the_users_changes_even_after_an_error(name):
    net = seeded(
        lambda: nn.Sequential(
            nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1)
        )
    )
    net[3].eval()
    model, weights, flags = (
        bn.BNN(net, bn.nn.Gaussian()),
        copy.deepcopy(net.state_dict()),
        [m.training for m in net.modules()],
    )
    earlier = fit(small_bnn(), X, Y, method=brief("svi"))
    earlier_means = means(earlier)
    with pyro.get_param_store().scope():
        pyro.param("0.weight", torch.ones(3))
        before = global_state()
        posterior = fit(model, X, Y, method=brief(name))
        np.testing.assert_allclose(means(posterior, X[:2]), means(posterior, X)[:, :2], atol=1e-4)
        with pytest.raises(ValueError, match="shape"):
            fit(model, X, X, method=brief(name))
        assert global_state() == before
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert [m.training for m in net.modules()] == flags
    assert all(weight.grad is None for weight in net.parameters())
    np.testing.assert_array_equal(means(earlier), earlier_means)


@every_method
def test_a_seed_repeats_a_run_and_a_column_of_targets_is_a_vector(name):
    first, column, other = (
        fit(small_bnn(), X, y, method=brief(name), seed=seed)
        for y, seed in [(Y, 1), (Y[:, None], 1), (Y, 2)]
    )
    np.testing.assert_array_equal(means(first), means(column))
    if name != "map":
        assert not np.allclose(means(first), means(other))
        assert not np.allclose(*np.split(means(first), 2))  # chains differ too
    with pytest.raises(ValueError, match=r"\(120, 1\).*\(120, 2\)"):
        fit(small_bnn(), X, X, method=brief(name))


@every_method
@pytest.mark.parametrize("n", [1, 2])  # two is also the number of outputs, members and chains
def test_tiny_tables_and_float64_modules(name, n):
    model = small_bnn(outputs=2).double()
    posterior = fit(model, X[:n].astype(np.float32), X[:n], method=brief(name))
    pred = posterior.predict(X[:4])
    assert {value.dtype for value in posterior.draws.values()} == {torch.float64}
    assert pred.arrays["loc"].dtype == np.float64
    assert pred.mean.shape == (4, 2)
    np.testing.assert_allclose(posterior.predict(X[:n]).mean, pred.mean[:n], atol=1e-12)


LIKELIHOODS = {
    "heteroscedastic": (bn.nn.HeteroscedasticGaussian(), 2, Y),
    "student": (bn.nn.StudentT(), 1, Y),
    "bernoulli": (bn.nn.Bernoulli(), 1, Y > 0),
    "categorical": (bn.nn.Categorical(), 3, np.digitize(Y, [-0.5, 0.5])),
    "poisson": (bn.nn.Poisson(), 1, np.exp(Y).round()),
    "negative binomial": (bn.nn.NegativeBinomial(), 1, np.exp(Y).round().astype(int)),
}


@every_method
@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_every_likelihood_is_learned(name, kind):
    likelihood, outputs, y = LIKELIHOODS[kind]
    model = small_bnn(likelihood, outputs)
    posterior = fit(
        model,
        X,
        y,
        method=brief(
            name,
            steps=30,
            lr=0.03,
            warmup=15,
            max_tree_depth=3,
            leapfrogs=6,
            chains=1,
            # So short a run cannot cancel a full-sized prior function under an exponential link.
            **({"prior_scale": 0.1} if name == "hypermodel" else {}),
        ),
    )
    pred = posterior.predict(X)
    learned = pred.probs[:, -1] if pred.is_classification else pred.mean
    assert stats.spearmanr(learned, Y).statistic > 0.3
    assert np.isfinite(pred.log_prob(y)).all()


@every_method
def test_a_warm_start_goes_on_from_any_earlier_posterior(name):
    # A hypermodel adds a prior function, which a plain network has not learned to cancel.
    for earlier in {name, name if name == "hypermodel" else "map"}:
        posterior = fit(
            small_bnn(),
            X[:100],
            Y[:100],
            method=brief(name, steps=2, warmup=2, lr=1e-3),
            init=converged(earlier),
            engine="eager",
        )
        assert bn.analysis.rmse(posterior.predict(X_NEW), Y_NEW) < 0.5  # untrained, it is 0.85


@every_method
def test_a_loader_serves_all_but_full_batch_methods(name):
    rows = TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = DataLoader(rows, batch_size=50, shuffle=True)
    if name in FULL_BATCH:
        with pytest.raises(ValueError, match="cannot read a DataLoader"):
            fit(small_bnn(), loader, method=brief(name))
        return
    first, again = (
        fit(small_bnn(), loader, method=brief(name, steps=25, lr=0.05, chains=1)) for _ in "12"
    )
    np.testing.assert_array_equal(means(first), means(again))
    assert stats.pearsonr(first.predict(X).mean, Y).statistic > 0.6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_method
@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_posterior_fitted_on_a_gpu_loads_on_a_cpu(name, engine, tmp_path):
    posterior = fit(small_bnn(), X, Y, method=brief(name), device="cuda", engine=engine)
    assert all(value.is_cuda for value in posterior.draws.values())
    posterior.save(tmp_path / "posterior.nc")
    loaded = bn.Posterior.load(tmp_path / "posterior.nc", small_bnn())
    np.testing.assert_allclose(means(loaded), means(posterior), atol=1e-3)
    loaded = bn.Posterior.load(tmp_path / "posterior.nc", small_bnn(), device="cuda")
    np.testing.assert_allclose(means(loaded), means(posterior), atol=1e-5)
