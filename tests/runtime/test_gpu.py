"""Fits on a GPU, against closed forms, known truths and the CPU. They all skip without one."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.infer import HMC, MCLMC, NUTS, SGHMC, SVI, Laplace
from tests.model.models import normal, observe
from tests.model.networks import Calls, state_of
from tests.optim import loops
from tests.problems import NAMES, Conjugate, Groups, brief, fit, seeded, small_bnn, wavy

CARD = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FIVE = ["svi", "dropout", "ensemble", "laplace", "swag"]
(X, Y), (X_NEW, Y_NEW) = wavy(120), wavy(600, seed=1)


def on_card(*arrays):
    tensors = map(torch.as_tensor, arrays)
    return [(t.float() if t.is_floating_point() else t).to(CARD) for t in tensors]


def on_cpu(posterior, model, folder):
    posterior.save(folder / "posterior.nc")
    return bn.Posterior.load(folder / "posterior.nc", model, device="cpu")


def in_new_process(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(
    "method",
    [
        NUTS(draws=1000),
        HMC(draws=1000, leapfrogs=16),
        MCLMC(draws=400),
        SGHMC(draws=500, thin=100),
        SVI(guide="full-rank", batch_size=32, steps=5000, draws=8000),
        Laplace(draws=8000),
    ],
    ids=lambda method: method.name,
)
def test_a_conjugate_posterior_is_found(method):
    problem = Conjugate.of()
    posterior = fit(problem.model, problem.x, problem.y, method=method, device=CARD)
    assert posterior.draws["weight"].device.type == CARD
    problem.check(posterior, mean=0.12, variance=0.17)


def test_a_general_model_has_the_moments_that_quadrature_gives():
    groups = Groups.of(60)
    draws = fit(Groups(groups.y.to(CARD)).model, args=(), device=CARD).draws
    for name, (mean, sd) in groups.moments().items():
        assert float(draws[name].mean()) == pytest.approx(mean, abs=0.3 * sd)
        assert float(draws[name].std()) == pytest.approx(sd, rel=0.2)


def test_a_scanned_filter_has_the_cpus_posterior():
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
        _, means = bn.scan(lambda last, now: (now, level + 0.5 * last), y.new_zeros(()), y)
        pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=y)

    y = seeded(torch.randn, 50) + 2
    precision = len(y) + 1 / 9
    mean = float(y.sum() - 0.5 * y[:-1].sum()) / precision
    draws = fit(model, args=(y,), method="nuts", device=CARD).draws["level"].cpu()
    assert stats.kstest(draws, stats.norm(mean, precision**-0.5).cdf).statistic < 0.08


@pytest.mark.parametrize("name", ["auto", *FIVE])
def test_a_default_fit_in_raw_units_scores_near_the_truth(name):
    net = seeded(bn.nn.MLP, 2, (32, 32), 1, dropout=0.1 * (name == "dropout"))
    model = bn.BNN(net.to(CARD), bn.nn.Gaussian())
    x, y, x_new, y_new = on_card(50 * X + 7, 20 * Y - 3, 50 * X_NEW + 7, 20 * Y_NEW - 3)
    pred = fit(model, x, y, method=name, rescale=True).predict(x_new)
    assert pred.log_prob(y_new).mean() > -stats.norm(scale=4).entropy() - 0.3
    assert 0.82 < bn.analysis.interval_coverage(pred, y_new) < 0.97


@pytest.mark.parametrize("name", ["auto", "laplace", "svi"])
def test_a_default_classifier_scores_near_the_truth_and_is_analysed(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2200, 4))
    truth = special.softmax(1.5 * x[:, :3], 1)
    y = (rng.random((len(x), 1)) > truth.cumsum(1)).sum(1)
    best = -np.log(truth[np.arange(len(y)), y])[1200:].mean()
    x, y = on_card(x, y)
    model = bn.BNN(seeded(bn.nn.MLP, 4, (16,), 3), bn.nn.Categorical())
    posterior = fit(model, x[:200], y[:200], method=name)
    held, pred = posterior.predict(x[200:1200]), posterior.predict(x[1200:])
    cooled = bn.analysis.TemperatureScaling().fit(held, y[200:1200]).transform(pred)
    assert max(bn.analysis.nll(each, y[1200:]) for each in (pred, cooled)) < 1.12 * best
    sets = bn.analysis.SplitConformal().fit(held, y[200:1200]).predict(pred)
    assert 0.86 < sets[np.arange(1000), y[1200:].cpu()].mean() < 0.94
    assert not posterior.check(x[1200:], y[1200:]).problems


def test_a_warm_start_of_counts_keeps_their_level():
    rng = np.random.default_rng(0)
    y, model = rng.poisson(200 * np.exp(0.3 * X[:, 0])), small_bnn(bn.nn.Poisson())
    first = fit(model, X, y, method="ensemble", device=CARD)
    pred = fit(model, X, y, method="ensemble", init=first, device=CARD).predict(X)
    np.testing.assert_allclose(pred.mean, 200 * np.exp(0.3 * X[:, 0]), rtol=0.15)


def last_of(layer):
    def forward(self, x):
        out = self.layer(x)
        return self.head(self.drop(out[0] if isinstance(out, tuple) else out)[:, -1])

    return Calls(forward, layer=layer, drop=nn.Dropout(0.1), head=nn.Linear(8, 3))


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


NETWORKS = {
    "convolutional": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 6)),
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 8, 3),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(16, 3),
    ),
    "lstm": lambda: last_of(nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1)),
    "gru": lambda: last_of(nn.GRU(8, 8, batch_first=True)),
    "attention": lambda: last_of(encoder()),
    "tokens": lambda: last_of(
        nn.Sequential(Calls(lambda _, x: x.argmax(2)), nn.Embedding(8, 8), encoder())
    ),
}


@pytest.mark.parametrize("name", [*FIVE, "ivon", "epinet", "sghmc"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_predicts_on_the_cpu_as_on_the_card(kind, name, tmp_path):
    net, x = seeded(NETWORKS[kind]).to(CARD), seeded(torch.randn, 64, 6, 8)
    model, before = bn.BNN(net, bn.nn.Categorical()), state_of(net)
    loader = DataLoader(TensorDataset(x, x[:, -1, :3].argmax(1)), 16, shuffle=True)
    posterior = fit(model, loader, method=brief(name))
    found, expected = (
        each.predict(x).draw_probs for each in (posterior, on_cpu(posterior, model, tmp_path))
    )
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert state_of(net) == before


@pytest.mark.parametrize("name", ["ensemble", "dropout"])
@pytest.mark.parametrize("kind", ["convolutional", "attention", "tokens"])
def test_a_compiled_network_trains_as_an_eager_one(kind, name):
    model, x = bn.BNN(seeded(NETWORKS[kind]), bn.nn.Categorical()), seeded(torch.randn, 64, 6, 8)
    if kind == "convolutional":  # batch statistics are never compiled
        model.net[2].requires_grad_(False)
    eager, compiled = (
        fit(model, x, x[:, -1, :3].argmax(1), method=brief(name), engine=engine, device=CARD)
        for engine in ("eager", "compiled")
    )
    np.testing.assert_allclose(compiled.predict(x).probs, eager.predict(x).probs, atol=5e-3)


@pytest.mark.filterwarnings("error::bayesnets.errors.EagerFallbackWarning")
def test_a_recurrent_network_learns_without_a_failed_attempt_to_compile():
    model, x = bn.BNN(seeded(NETWORKS["gru"]), bn.nn.Categorical()), seeded(torch.randn, 900, 6, 8)
    y, method = x[:, -2, :3].argmax(1), bn.infer.MAP(steps=600, batch_size=128)
    posterior = fit(model, x[:700], y[:700], method=method, tune=False, device=CARD)
    assert bn.analysis.accuracy(posterior.predict(x[700:]), y[700:]) > 0.85


@pytest.mark.parametrize("name", ["svi", "ensemble", "sghmc", "dropout", "mclmc", "ivon", "swag"])
def test_both_engines_give_the_same_draws(name):
    eager, compiled = (
        fit(small_bnn(), X, Y, method=brief(name, batch_size=32), engine=engine, device=CARD)
        for engine in ("eager", "compiled")
    )
    expected = eager.predict(X).draw_means
    np.testing.assert_allclose(compiled.predict(X).draw_means, expected, atol=2e-3)
    np.testing.assert_allclose(eager.predict(X, engine="compiled").draw_means, expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_repeats_a_fit_and_the_users_generators_stay(name, tmp_path):
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    options = {"method": brief(name), "device": CARD, "checkpoint_interval": 0}
    path = tmp_path / "run.nc"
    first, *others = (
        fit(small_bnn(), X, Y, checkpoint=kept, **options).predict(X).draw_means
        for kept in (None, path, path)
    )
    np.testing.assert_array_equal(others, [first, first])
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.parametrize("name", ["laplace", "svi", "nuts"])
def test_the_default_device_autocast_and_tf32_change_little(name):
    problem, precision = Conjugate.of(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.device(CARD), torch.autocast(CARD), warnings.catch_warnings(action="error"):
            posterior = fit(problem.model, problem.x, problem.y, method=name)
            mean = posterior.predict(problem.x).mean
    finally:
        torch.set_float32_matmul_precision(precision)
    assert posterior.draws["weight"].device.type == CARD
    np.testing.assert_allclose(mean, np.c_[problem.x, np.ones(60)] @ problem.mean, atol=0.05)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
@pytest.mark.parametrize("way", loops.WAYS)
def test_a_loop_of_ones_own_ends_in_a_good_posterior(way, precision):
    net, (x, y) = loops.network().to(CARD), on_card(loops.X, loops.Y)
    net = bn.nn.to_bayesian(net) if way == "layers" else net
    ivon, swag = bn.optim.IVON(net, len(x), lr=0.03) if way == "ivon" else None, None
    optimiser, scaler = ivon or torch.optim.Adam(net.parameters(), 0.02), torch.amp.GradScaler(CARD)
    swag = bn.optim.SWAGCollector(net, rank=5) if way == "swag" else None
    for step in range(100):
        optimiser.zero_grad()
        with ivon.sampled() if ivon else torch.enable_grad():
            with torch.autocast(CARD, torch.float16, enabled=precision is torch.float16):
                kl = bn.nn.total_kl(net) / len(x) if way == "layers" else 0
                loss = F.cross_entropy(net(x), y) + kl
            scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        if swag and step >= 40 and step % 4 == 0:
            swag.update()
    options = {"draws": 12, "seed": 0}
    if way == "layers":
        loops.check_learned(bn.nn.to_posterior(net, bn.nn.Categorical(), x, **options))
    else:
        loops.check_learned((swag or ivon).to_posterior(bn.nn.Categorical(), x, **options))


def test_an_estimator_takes_a_mixed_table(tmp_path):
    def table(x):
        return pd.DataFrame({"dose": 100 * x[:, 0], "age": x[:, 1], "site": ["a", "b"] * 60})

    regressor = bn.BayesianRegressor(device=CARD, random_state=0, progress=False).fit(table(X), Y)
    pred = regressor.predict_dist(table(X_NEW[:120]))
    assert pred.log_prob(Y_NEW[:120]).mean() > -stats.norm(scale=0.2).entropy() - 0.3
    regressor.save(tmp_path / "regressor.nc")
    loaded = bn.BayesianRegressor.load(tmp_path / "regressor.nc")
    np.testing.assert_allclose(loaded.predict(table(X_NEW[:120])), pred.mean, atol=1e-4)


def test_a_served_module_moves_between_devices():
    posterior = fit(small_bnn(), X, Y, method=brief("svi"), device=CARD)
    module, (x,) = posterior.to_module(), on_card(X)
    here = [part.cpu() for part in torch.utils._pytree.tree_leaves(module(x))]
    there = torch.utils._pytree.tree_leaves(module.cpu()(x.cpu()))
    torch.testing.assert_close(here, there, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(posterior.predict(x).mean, posterior.predict(X).mean, atol=1e-5)


def test_labels_are_asked_for_where_the_posterior_is_least_sure():
    pool = np.r_[0.1 * X, [[30.0, -30.0]]]
    model = bn.BNN(seeded(nn.Linear, 2, 1), bn.nn.Gaussian(0.5))
    learner = bn.decisions.ActiveLearner(model, pool, method=Laplace(steps=50), device=CARD, seed=0)
    learner.tell(np.arange(20), Y[:20])
    assert learner.ask().tolist() == [120]


def test_a_tensor_that_a_closure_keeps_on_the_cpu_is_named():
    mixing = torch.eye(2)

    def model(x, y=None):
        observe(dist.Normal(x @ mixing @ normal("w", 2), 1.0), x, y)

    with pytest.raises(ValueError, match="another device than the fit's"):
        fit(model, X, Y, method=brief("svi"), device=CARD)


def test_a_fit_on_the_cpu_leaves_the_card_alone():
    in_new_process("""
import torch
import bayesnets as bn
from tests.problems import brief, fit, wavy
model = bn.BNN(bn.nn.MLP(2, (8,), 1), bn.nn.Gaussian())
fit(model, *wavy(40), method=brief("svi"), engine="compiled").predict(wavy(9)[0])
assert not torch.cuda.is_initialized()
import jax
assert not jax.devices()[0].memory_stats().get("pool_bytes")
""")


@pytest.mark.parametrize("where", ["label", "token", "new token", "group"])
def test_an_index_out_of_range_is_refused_and_the_card_stays_usable(where):
    in_new_process(f"""
import pyro, pyro.distributions as dist, pytest, torch
import bayesnets as bn
from tests.problems import brief, fit
def grouped(x, y=None):
    effects = pyro.sample("effects", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(effects[x], 1.0), obs=y)
good = torch.arange(90) % 3
bad = torch.cat([good[:-1], torch.tensor([3])])
model = bn.BNN(torch.nn.Embedding(3, 3), bn.nn.Categorical())
def run(model, x, y):
    return fit(model, x, y, method=brief("svi"), device={CARD!r})
with pytest.raises(ValueError):
    {{
        "label": lambda: run(model, good, bad),
        "token": lambda: run(model, bad, good),
        "new token": lambda: run(model, good, good).predict(bad).probs,
        "group": lambda: run(grouped, good, good.float()).predict(bad).mean,
    }}[{where!r}]()
assert torch.ones(3, device={CARD!r}).sum() == 3
""")
