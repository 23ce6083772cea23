import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import bayesnets as bn
from bayesnets.infer.tuning.scores import Anchored
from tests.problems import fit, method, noisy_columns, ripple, seeded, wavy

TUNED = ["svi", "dropout", "ensemble", "laplace", "swag", "ivon", "epinet", "hypermodel"]


def network(inputs, outputs, name=""):
    return seeded(bn.nn.MLP, inputs, (32, 32), outputs, dropout=0.05 * (name == "dropout"))


@pytest.mark.parametrize("name", TUNED)
def test_the_noise_does_not_collapse_on_few_rows(name):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(1080, 8))
    signal = 0.8 * np.tanh(x[:, 0] + x[:, 1]) + 0.3 * x[:, 2]
    y = signal + 0.6 * rng.normal(size=1080)
    posterior = fit(bn.BNN(network(8, 1, name), bn.nn.Gaussian()), x[:80], y[:80], method=name)
    pred, best = posterior.predict(x[80:]), stats.norm.logpdf(y, signal, 0.6)[80:].mean()
    assert pred.log_prob(y[80:]).mean() > best - 0.3
    lower, upper = pred.interval(0.9)
    assert 0.82 < np.mean((lower < y[80:]) & (y[80:] < upper)) < 0.96
    growth = posterior.predict(5 * x[80:]).draw_means.std(0).mean() / pred.draw_means.std(0).mean()
    assert growth > (1.5 if name == "swag" else 2)
    assert 0.3 <= posterior.info["data_weight"] <= 1e4
    assert "final_data_weight" not in posterior.info  # under such noise, the prior stays strong


@pytest.mark.parametrize("scale", [None, 0.35])
def test_laplace_on_a_deep_network_claims_the_error_that_it_makes(scale):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(1100, 6))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.2 * rng.normal(size=1100)
    model = bn.BNN(seeded(bn.nn.MLP, 6, (24,) * 5, 1, activation="relu"), bn.nn.Gaussian(scale))
    pred = fit(model, x[:100], y[:100], method="laplace").predict(x[100:])
    assert 0.65 < np.mean((y[100:] - pred.mean) ** 2 / pred.std**2) < 1.4


def test_a_run_that_is_too_short_for_the_folds_to_see_every_row_learns_its_own_noise():
    x, y = wavy(3000, noise=0.5)
    short = bn.infer.Ensemble(members=2, steps=600, batch_size=8)
    posterior = fit(bn.BNN(network(2, 1), bn.nn.Gaussian()), x, y, method=short)
    assert "data_weight" not in posterior.info
    noise = bn.analysis.decompose(posterior.predict(x[:5])).aleatoric.to_numpy() ** 0.5
    np.testing.assert_allclose(noise, 0.5, rtol=0.2)


def test_a_last_layer_does_not_stand_in_for_hidden_layers_that_have_no_prior():
    x, y, _ = noisy_columns(1100)
    model = bn.BNN(network(8, 1), bn.nn.Gaussian(), bayesian="last")
    pred = fit(model, x[:100, :8], y[:100], method="laplace").predict(x[100:, :8])
    lower, upper = pred.interval(0.9)
    assert 0.82 < np.mean((lower < y[100:]) & (y[100:] < upper)) < 0.96


@pytest.mark.parametrize(("name", "rows"), [("auto", 2500), ("svi", 5000), ("swag", 5000)])
def test_thousands_of_rows_are_not_learned_by_heart(name, rows):
    x, y, signal = noisy_columns(rows + 2000)
    model = bn.BNN(seeded(bn.nn.MLP, 20, (128, 64), 1, activation="relu"), bn.nn.Gaussian())
    pred = fit(model, x[:rows], y[:rows], method=name).predict(x[rows:])
    assert pred.log_prob(y[rows:]).mean() > stats.norm.logpdf(y, signal, 0.7)[rows:].mean() - 0.12
    lower, upper = pred.interval(0.9)
    assert 0.86 < np.mean((lower < y[rows:]) & (y[rows:] < upper)) < 0.94


@pytest.mark.parametrize("name", TUNED)
def test_a_head_for_the_noise_does_not_flatten_the_signal(name):
    rng = np.random.default_rng(4)
    x = rng.uniform(-1.7, 1.7, 200)
    y = np.sin(4 * x) + np.where(x > 0, 0.4, 0.1) * rng.normal(size=200)
    model = bn.BNN(network(1, 2, name), bn.nn.HeteroscedasticGaussian())
    pred = fit(model, x, y, method=name).predict(grid := np.linspace(-1.5, 1.5, 50))
    assert np.sqrt(np.mean((pred.mean - np.sin(4 * grid)) ** 2)) < 0.2  # a flat line has 0.7
    noise = bn.analysis.decompose(pred).aleatoric.to_numpy() ** 0.5
    assert noise[35:].mean() > 1.5 * noise[:15].mean()


@pytest.mark.parametrize("rescale", [False, True])
def test_a_head_reaches_a_small_noise_without_an_alarm(rescale):
    rng = np.random.default_rng(6)
    x = rng.uniform(-1.7, 1.7, (200, 1))
    noise = np.array([0.03, 0.3]) * (unit := 500 if rescale else 1)
    y = unit * np.hstack([x, -x]) + noise * rng.normal(size=(200, 2))
    model = bn.BNN(seeded(bn.nn.MLP, 1, (96, 96), 4), bn.nn.HeteroscedasticGaussian())
    posterior = bn.fit(model, x, y, method="laplace", rescale=rescale, seed=0, progress=False)
    assert posterior.check().ok
    found = bn.analysis.decompose(posterior.predict(x)).aleatoric.to_numpy().mean(0) ** 0.5
    np.testing.assert_allclose(found, noise, rtol=0.3)


@pytest.mark.parametrize("name", TUNED)
def test_a_classifier_does_not_learn_its_noise(name):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(1150, 8))
    truth = stats.logistic.cdf(2 * x[:, 0] - x[:, 1])
    y = rng.random(1150) < truth
    posterior = fit(bn.BNN(network(8, 1, name), bn.nn.Bernoulli()), x[:150], y[:150], method=name)
    peer = LogisticRegression().fit(x[:150], y[:150]).predict_proba(x[150:])
    assert -posterior.predict(x[150:]).log_prob(y[150:]).mean() < log_loss(y[150:], peer) + 0.07


def test_folds_that_have_yet_to_overfit_do_not_vouch_for_the_weakest_prior():
    (x, y), (x_new, y_new) = wavy(120), wavy(600, seed=1)
    model = bn.BNN(seeded(bn.nn.MLP, 2, (32, 32), 1), bn.nn.Gaussian())
    pred = fit(model, x, y, method="svi", rescale=True).predict(x_new)
    assert pred.log_prob(y_new).mean() > -stats.norm(scale=0.2).entropy() - 0.3


@pytest.mark.parametrize("name", ["laplace", "ensemble"])
def test_the_final_fit_finds_the_detail_that_its_rehearsal_found(name):
    x, y = ripple(1200)
    pred = fit(bn.BNN(network(1, 1), bn.nn.Gaussian()), *ripple(200), method=name).predict(x)
    assert pred.log_prob(y).mean() > -stats.norm(scale=0.1).entropy() - 0.3


@pytest.mark.parametrize("name", ["ensemble", "swag"])
def test_a_nearly_exact_line_stays_straight_at_the_edge_of_the_rows(name):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(2100, 5))
    line = x @ np.full(5, 5**-0.5)
    y = line + 0.015 * rng.normal(size=2100)
    model = bn.BNN(network(5, 2), bn.nn.HeteroscedasticGaussian())
    posterior = fit(model, x[:100], y[:100], method=name)
    best = stats.norm.logpdf(y, line, 0.015)[100:].mean()
    assert posterior.predict(x[100:]).log_prob(y[100:]).mean() > best - 0.35
    assert posterior.info["final_data_weight"] > posterior.info["data_weight"]


def test_langevin_chains_begin_at_a_mode_that_has_not_overfitted():
    rng = np.random.default_rng(6)
    x = rng.normal(size=(570, 12))
    y = 0.7 * x[:, 0] + 0.7 * rng.normal(size=570)
    model = bn.BNN(network(12, 2), bn.nn.HeteroscedasticGaussian())
    posterior = fit(model, x[:70], y[:70], method="sgld")
    best = stats.norm.logpdf(y, 0.7 * x[:, 0], 0.7)[70:].mean()
    assert posterior.predict(x[70:]).log_prob(y[70:]).mean() > best - 0.4
    assert "data_weight" not in posterior.info  # the target is the model's own posterior


def hand_written(x, y=None):
    first = pyro.sample("first", dist.Normal(torch.zeros(2, 4), 1.0).to_event(2))
    second = pyro.sample("second", dist.Normal(torch.zeros(4, 1), 1.0).to_event(2))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(((x @ first).tanh() @ second)[:, 0], 0.3), obs=y)


def bnn(prior=None, noise=None):
    return bn.BNN(seeded(bn.nn.MLP, 2, (8,), 1), bn.nn.Gaussian(noise), prior)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (hand_written, {}),
        (bnn(bn.nn.NormalPrior()), {}),
        (bnn({"output.bias": bn.nn.NormalPrior(0.3)}), {}),
        (bnn(), {"tune": False}),
    ],
)
def test_what_is_stated_is_not_tuned(model, options):
    posterior = fit(model, *wavy(60), method=method("svi", steps=1500), **options)
    assert "data_weight" not in posterior.info


@pytest.mark.parametrize(
    ("name", "scale"),
    [("epinet", "weight_scale"), ("hypermodel", "weight_scale"), ("hypermodel", "prior_scale")],
)
def test_an_indexed_network_with_a_stated_prior_is_not_tuned(name, scale):
    posterior = fit(bnn(noise=0.25), *wavy(60), method=method(name, steps=600, **{scale: 1.0}))
    assert not {"data_weight", "prior_scale"} & posterior.info.keys()


def test_a_tuned_hypermodel_keeps_its_small_prior_function(tmp_path):
    model, (x, y) = bnn(), wavy(60)
    posterior = fit(model, x, y, method=method("hypermodel", steps=600))
    posterior.save(tmp_path / "fit.nc")
    loaded = bn.Posterior.load(tmp_path / "fit.nc", model)
    assert loaded.info["prior_scale"] == 0.1
    same, stated = (
        fit(model, x, y, method=method("hypermodel", steps=0, prior_scale=scale), init=loaded)
        for scale in (None, 1.0)
    )
    spread = posterior.predict(x).draw_means.std(0)
    np.testing.assert_allclose(same.predict(x).draw_means.std(0), spread, rtol=1e-4)
    assert stated.predict(x).draw_means.std(0).mean() > 2 * spread.mean()


def test_a_stated_noise_and_number_of_steps_are_kept():
    x, y = wavy(60)
    posterior = fit(bnn(noise=0.25), x, y, method=method("ensemble", steps=700))
    assert "data_weight" in posterior.info
    assert posterior.history["loss"].shape[-1] == 700
    np.testing.assert_allclose(bn.analysis.decompose(posterior.predict(x)).aleatoric, 0.25**2)


def test_copied_rows_do_not_vouch_for_each_other():
    rng = np.random.default_rng(6)
    x, y = rng.normal(size=(40, 8)), rng.normal(size=40)
    model = bn.BNN(network(8, 1), bn.nn.Gaussian())
    posterior = fit(model, np.tile(x, (3, 1)), np.tile(y, 3), method="laplace")
    assert posterior.predict(x).std.mean() > 0.7 * y.std()


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (bn.nn.Gaussian(), 2),
        (bn.nn.StudentT(heteroscedastic=True), 4),
        (bn.nn.NegativeBinomial(heteroscedastic=True), 4),
        (bn.nn.MultivariateGaussian(), 2),
        (bn.nn.GaussianMixture(), 4),
    ],
    ids=str,
)
def test_several_targets_with_gaps_are_learned_under_any_likelihood(likelihood, outputs):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (150, 1))
    mean = np.exp(2 + x * [1, -1])
    y = np.where(rng.random(mean.shape) < 0.1, np.nan, rng.poisson(mean))
    model, method = bn.BNN(network(1, outputs), likelihood), bn.infer.Ensemble(members=2, steps=500)
    pred = bn.fit(model, x, y, method=method, rescale=True, seed=0).predict(x)
    assert np.abs(pred.mean / mean - 1).mean() < 0.12


def rare_events(seed, rows, columns=10):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 3000, columns))
    truth = stats.logistic.cdf(0.9 * x[:, 0] - 0.5 * x[:, 1] - 2.2)
    return x[:rows], (rng.random(rows) < truth[:rows]).astype(int), x[rows:], truth[rows:]


def expected_loss(probs, truth):
    return -np.mean(truth * np.log(probs[:, 1]) + (1 - truth) * np.log(probs[:, 0]))


@pytest.mark.parametrize("name", ["mclmc", "sghmc", "svi", "laplace", "hypermodel"])
def test_rare_events_are_predicted_as_well_as_by_logistic_regression(name):
    x, y, new, truth = rare_events(0, 200)
    chosen = method(name, chains=4, warmup=600, draws=30, thin=10) if name == "mclmc" else name
    pred = fit(bn.BNN(network(10, 2), bn.nn.Categorical()), x, y, method=chosen).predict(new)
    peer = LogisticRegression().fit(x, y).predict_proba(new)
    assert expected_loss(pred.probs, truth) < 1.1 * expected_loss(peer, truth)
    assert stats.spearmanr(pred.probs[:, 1], truth).statistic > 0.6


@pytest.mark.parametrize("rows", [30, 300, 2000])
def test_the_folds_update_a_normal_belief_about_the_log_of_the_weight(rows):
    log_weights, best, curvature = torch.linspace(8, -4, 2401).double(), 3.0, 0.02
    errors = curvature * (log_weights - best) ** 2 / 2
    belief = Anchored(torch.ones(rows)).belief(errors, log_weights)
    precisions = np.log(3) ** -2, 0.15 * rows * curvature
    expected = np.average([1.5 * float(errors[-1]), best], weights=precisions)
    assert float(belief @ log_weights) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "rows"), [("ensemble", 80), ("epinet", 300)])
def test_no_sample_of_few_labels_leads_far_behind_logistic_regression(name, rows):
    ratios = []
    for seed in range(6):
        x, y, new, truth = rare_events(seed, rows, columns=16)
        pred = fit(bn.BNN(network(16, 2), bn.nn.Categorical()), x, y, method=name).predict(new)
        peer = LogisticRegression(C=0.1).fit(x, y).predict_proba(new)
        ratios.append(expected_loss(pred.probs, truth) / expected_loss(peer, truth))
    assert max(ratios) < 1.1


def test_an_anchored_prior_still_learns_an_interaction():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(1200, 3))
    truth = stats.logistic.cdf(4 * x[:, 0] * x[:, 1])
    y = (rng.random(200) < truth[:200]).astype(int)
    pred = fit(bn.BNN(network(3, 2), bn.nn.Categorical()), x[:200], y).predict(x[200:])
    assert expected_loss(pred.probs, truth[200:]) < 0.5  # no linear model is under 0.69


class WideAndDeep(torch.nn.Module):
    """Declares its head first, and has a second path from the inputs."""

    def __init__(self):
        super().__init__()
        self.head, self.wide = torch.nn.Linear(12, 3), torch.nn.Linear(4, 3, bias=False)
        self.body = torch.nn.Sequential(
            torch.nn.Linear(4, 12), torch.nn.LayerNorm(12), torch.nn.ReLU()
        )

    def forward(self, x):
        return self.head(self.body(x)) + self.wide(x)


def test_the_anchor_gives_every_row_the_shares_of_the_classes():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(200, 4)), rng.choice(3, 200, p=[0.7, 0.2, 0.1])
    net = seeded(WideAndDeep)
    posterior = fit(bn.BNN(net, bn.nn.Categorical()), x, y, method=method("laplace", steps=500))
    anchor = {n: posterior.binding.result.prior_centres[n] for n, _ in net.named_parameters()}
    assert {n for n, value in anchor.items() if not value.any()} == {"wide.weight", "body.0.weight"}
    probs = torch.func.functional_call(net, anchor, 3 * torch.randn(5, 4)).softmax(1)
    np.testing.assert_allclose(probs, np.tile(np.bincount(y) / 200, (5, 1)), atol=0.02)


@pytest.mark.parametrize("size", [0.2, 3.0])
def test_a_tuned_classifier_does_not_depend_on_the_size_of_its_inputs(size):
    x, y, new, _ = rare_events(5, 120, 6)
    model = bn.BNN(network(6, 2), bn.nn.Categorical())
    standard, scaled = (fit(model, s * x, y, method="ensemble") for s in (1, size))
    assert 0.7 < scaled.info["data_weight"] / standard.info["data_weight"] < 1.4  # not 1 / size²
    assert np.abs(scaled.predict(size * new).probs - standard.predict(new).probs).mean() < 0.01


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.Sigmoid])
def test_the_slopes_prior_spreads_the_log_odds_alike_whatever_the_activation(activation):
    def build():
        layers = torch.nn.Linear(6, 24), activation(), torch.nn.Linear(24, 1)
        return torch.nn.Sequential(*layers)

    x, y, *_ = rare_events(5, 120, 6)
    net, rows = seeded(build), torch.tensor(x, dtype=torch.float32)
    posterior = fit(bn.BNN(net, bn.nn.Bernoulli()), x, y, method=method("laplace", steps=500))
    trace = pyro.poutine.trace(posterior.binding.fitted_function()).get_trace(rows)
    anchor = {name: trace.nodes[name]["fn"].mean for name, _ in net.named_parameters()}
    slopes = torch.func.jacrev(lambda at: torch.func.functional_call(net, at, rows)[:, 0])(anchor)
    slopes = slopes["0.weight"] * trace.nodes["0.weight"]["fn"].stddev
    assert float(slopes.var(0).sum().sqrt()) == pytest.approx(0.4 * 2, rel=0.25)


@pytest.mark.parametrize("kind", ["frozen", "normalised"])
def test_a_network_that_cannot_be_anchored_is_tuned_around_zero(kind):
    x, y, new, truth = rare_events(1, 200, 3)
    net = network(3, 2)
    if kind == "frozen":
        net.hidden[0].requires_grad_(False)
    else:  # zero weights have no direction
        torch.nn.utils.parametrizations.weight_norm(net.hidden[0])
    posterior = fit(bn.BNN(net, bn.nn.Categorical()), x, y, method="ensemble")
    assert not posterior.binding.result.prior_centres
    peer = LogisticRegression().fit(x, y).predict_proba(new)
    assert expected_loss(posterior.predict(new).probs, truth) < 1.15 * expected_loss(peer, truth)


def test_a_scripted_classifier_is_anchored_too():
    x, y, new, truth = rare_events(1, 200, 3)
    layers = seeded(torch.nn.Linear, 3, 16), torch.nn.ReLU(), seeded(torch.nn.Linear, 16, 2)
    net = torch.jit.script(torch.nn.Sequential(*layers))
    posterior = fit(bn.BNN(net, bn.nn.Categorical()), x, y, method="ensemble")
    assert posterior.binding.result.prior_centres
    peer = LogisticRegression().fit(x, y).predict_proba(new)
    assert expected_loss(posterior.predict(new).probs, truth) < 1.1 * expected_loss(peer, truth)


SHORT_CHAINS = method("mclmc", chains=2, warmup=200, draws=20, thin=5)


def test_thirty_labels_do_not_pin_a_sampler_to_a_constant():
    x = np.random.default_rng(0).normal(size=(1030, 10))
    y = x[:, 0] + x[:, 1] * x[:, 2] > 0
    model = bn.BNN(seeded(bn.nn.MLP, 10, (32,), 1), bn.nn.Bernoulli())
    pred = fit(model, x[:30], y[:30], method=method("mclmc", chains=2)).predict(x[30:])
    assert -pred.log_prob(y[30:]).mean() < 0.55  # a constant has 0.69


def test_a_sampler_becomes_sure_of_a_clear_boundary():
    rng = np.random.default_rng(6)
    x = rng.normal(size=(3000, 8))
    x[:, 0] += np.sign(x[:, 0]) / 2
    x, y = x / x.std(0), x[:, 0] > 0
    model = bn.BNN(seeded(bn.nn.MLP, 8, (16,), 1), bn.nn.Bernoulli())
    with pytest.warns(bn.errors.ConvergenceWarning, match="separable"):
        posterior = bn.fit(model, x[:100], y[:100], method=method("mclmc", chains=2), seed=0)
    pred = posterior.predict(x[100:])
    assert -pred.log_prob(y[100:]).mean() < 0.048  # the truth has 0, and wide slopes give 0.065


def test_a_sampler_keeps_its_settled_prior_in_a_file(tmp_path):
    x, y, new, _ = rare_events(3, 100, 3)
    model = bn.BNN(seeded(bn.nn.MLP, 3, (16,), 1), bn.nn.Bernoulli())
    posterior = fit(model, x, y, method=SHORT_CHAINS)
    posterior.save(tmp_path / "fit.nc")
    loaded = bn.Posterior.load(tmp_path / "fit.nc", model)
    np.testing.assert_array_equal(loaded.predict(new).probs, posterior.predict(new).probs)
    rows = torch.tensor(x, dtype=torch.float32)
    trace = pyro.poutine.trace(loaded.binding.fitted_function()).get_trace(rows)
    prior = trace.nodes["output.weight"]["fn"]
    spread = posterior.info["prior_spread"]
    np.testing.assert_allclose(prior.stddev, spread * np.sqrt(2 / 16), rtol=1e-5)
    # The slopes have an optimiser's prior, which a sampler narrows but never widens.
    optimised = fit(model, x, y, method=method("laplace", steps=500)).binding.fitted_function()
    usual = pyro.poutine.trace(optimised).get_trace(rows).nodes["hidden.0.weight"]["fn"].stddev
    slopes = trace.nodes["hidden.0.weight"]["fn"].stddev
    np.testing.assert_allclose(slopes, usual * min(spread / 0.4, 1), rtol=1e-5)


def test_a_warm_start_keeps_the_anchor_but_not_a_spread_that_suited_fewer_rows():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(3000, 3))
    truth = stats.logistic.cdf(3 * x[:, 0])
    y = rng.random(3000) < truth
    model = bn.BNN(seeded(bn.nn.MLP, 3, (16,), 1), bn.nn.Bernoulli())
    first = fit(model, x[:80], rng.random(80) < 0.5, method=SHORT_CHAINS)
    later = fit(model, x, y, method=method("laplace", steps=1000), init=first)
    before, after = (each.binding.result.prior_centres for each in (first, later))
    assert torch.equal(before["output.weight"], after["output.weight"])
    assert np.abs(later.predict(x).probs[:, 1] - truth).mean() < 0.02


@pytest.mark.parametrize(("prior", "tune"), [(bn.nn.NormalPrior(), True), (None, False)])
@pytest.mark.parametrize("chosen", [SHORT_CHAINS, method("map", steps=500)], ids=["mclmc", "map"])
def test_a_classifier_keeps_a_prior_that_was_asked_for(chosen, prior, tune):
    model = bn.BNN(seeded(bn.nn.MLP, 3, (16,), 1), bn.nn.Bernoulli(), prior)
    posterior = fit(model, *rare_events(3, 100, 3)[:2], method=chosen, tune=tune)
    assert not posterior.binding.result.prior_centres
    assert "prior_spread" not in posterior.info


@pytest.mark.parametrize("name", ["svi", "ivon", "dropout"])
def test_the_folds_jitter_is_not_taken_off_a_small_noise(name):
    rng = np.random.default_rng(1)
    x = rng.uniform(-1.7, 1.7, size=(1250, 2))
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.1 * rng.normal(size=1250)
    model = bn.BNN(network(2, 1, name), bn.nn.Gaussian())
    pred = fit(model, x[:250], y[:250], method=name).predict(x[250:])
    assert float(bn.analysis.decompose(pred).aleatoric.mean()) ** 0.5 == pytest.approx(0.1, rel=0.2)
    assert 0.85 < bn.analysis.interval_coverage(pred, y[250:]) < 0.95


def test_a_guide_on_a_noisy_table_claims_the_error_that_it_makes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1150, 5))
    y = np.tanh(x[:, 0] + x[:, 1]) + 0.3 * x[:, 2] + 0.4 * rng.normal(size=1150)
    model = bn.BNN(seeded(bn.nn.MLP, 5, (50,), 1, activation="relu"), bn.nn.Gaussian())
    pred = fit(model, x[:150], y[:150], method="svi").predict(x[150:])
    assert np.mean(pred.std**2) == pytest.approx(np.mean((pred.mean - y[150:]) ** 2), rel=0.25)


def test_long_steps_do_not_pass_for_a_strong_prior():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(1100, 4))
    y = np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] + 0.3 * rng.normal(size=1100)
    model = bn.BNN(seeded(bn.nn.MLP, 4, (32, 32), 1), bn.nn.Gaussian())
    usual, bold = (fit(model, x[:100], y[:100], method=bn.infer.SVI(lr=lr)) for lr in (None, 0.1))
    assert bold.info["data_weight"] == usual.info["data_weight"]
    lower, upper = bold.predict(x[100:]).interval(0.9)
    assert np.mean((lower < y[100:]) & (y[100:] < upper)) > 0.83
