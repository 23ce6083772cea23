import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import ndimage, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.posterior.checks.neighbours import neighbour_correlation
from tests.problems import Conjugate, Groups, fit, noisy_columns, ripple, seeded, wavy


def warned(*args, **options):
    """Fit, and return the posterior with its one warning, which must repeat the report."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        posterior = bn.fit(*args, seed=0, progress=False, **options)
    (said,) = (str(w.message) for w in heard if w.category is bn.errors.ConvergenceWarning)
    report = posterior.check()
    assert not report.ok
    assert not report
    assert not report.table.ok.all()
    assert all(problem in said for problem in report.problems)
    return posterior, said


def funnel():
    scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0)).exp()
    pyro.sample("effects", dist.Normal(torch.zeros(6), scale).to_event(1))
    pyro.factor("nothing", torch.zeros(()))


@pytest.fixture(scope="module")
def exact():
    problem = Conjugate.of(n=200)
    return problem, fit(problem.model, problem.x, problem.y, method="nuts")


@pytest.mark.arviz
def test_the_figures_of_a_sound_fit_are_those_of_arviz(exact):
    report = exact[1].check()
    assert report.ok
    assert report.problems == []
    assert str(report).startswith("No problem found.")
    idata, values = exact[1].to_arviz(), report.table.value
    assert values["R-hat of 'bias'"] == pytest.approx(float(az.rhat(idata)["bias"][0]), abs=0.01)
    theirs = float(az.ess(idata)["bias"][0])
    assert values["effective draws of 'bias'"] == pytest.approx(theirs, rel=0.3)
    assert values["divergent transitions"] == 0


def test_held_out_rows_add_coverage(exact):
    new = Conjugate.of(n=2000, seed=1)
    report = exact[1].check(new.x, new.y)
    lower, upper = exact[1].predict(new.x).interval(0.9)
    covered = np.mean((lower < new.y) & (new.y < upper))
    assert report.ok
    assert report.table.value["coverage of 90% intervals"] == pytest.approx(covered, abs=1e-3)
    noisier = new.y + np.random.default_rng(0).normal(0, 0.6, 2000)
    assert "90% intervals cover" in exact[1].check(new.x, noisier).problems[0]


def test_held_out_rows_add_the_calibration_of_classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 1))
    y, noisier = (slope * x[:, 0] + rng.logistic(size=3000) > 0 for slope in (3, 0.7))
    model = bn.BNN(seeded(torch.nn.Linear, 1, 1), bn.nn.Bernoulli())
    posterior = fit(model, x[:1000], y[:1000], method="laplace")
    assert posterior.check(x[1000:], y[1000:]).ok
    assert "miscalibrated" in posterior.check(x[1000:], noisier[1000:]).problems[0]


def test_held_out_rows_show_a_rare_class_that_is_commoner_than_claimed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 1))
    y, commoner = (x[:, 0] + rng.logistic(size=12_000) > edge for edge in (4.5, 3.5))
    model = bn.BNN(seeded(torch.nn.Linear, 1, 1), bn.nn.Bernoulli())
    posterior = fit(model, x[:6000], y[:6000], method="laplace")
    assert posterior.check(x[6000:], y[6000:]).ok
    (problem,) = posterior.check(x[6000:], commoner[6000:]).problems
    assert f"Class 1 occurs {commoner[6000:].sum()} times" in problem


def test_held_out_rows_may_have_soft_labels():
    x = np.random.default_rng(0).normal(size=(2000, 1))
    y = stats.logistic.cdf(2 * x[:, 0])
    model = bn.BNN(seeded(torch.nn.Linear, 1, 1), bn.nn.Bernoulli())
    posterior = fit(model, x[:1000], y[:1000], method="laplace")
    assert posterior.check(x[1000:], y[1000:]).table.value["calibration error"] < 0.01
    assert not posterior.check(x[1000:], y[1000:] ** 3).ok


def test_arguments_without_targets_are_not_scored():
    def line(x, y=None):
        mean = pyro.sample("slope", dist.Normal(0.0, 5.0)) * x
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.1), obs=y)

    def doubled(x, factor, y=None):
        line(factor * x, y)

    x = torch.linspace(1, 2, 40)
    y = 3 * x + 0.1 * seeded(torch.randn, 40)
    for model, args in (line, (x,)), (doubled, (x, 2.0)):
        posterior = fit(model, args=(*args, y), method="laplace")
        assert str(posterior.check(args=args)) == str(posterior.check())
        assert not posterior.check(args=(*args, y + 1)).ok


def test_the_report_is_saved(exact, tmp_path):
    exact[1].save(tmp_path / "posterior.nc")
    loaded = bn.Posterior.load(tmp_path / "posterior.nc", exact[0].model)
    assert str(loaded.check()) == str(exact[1].check())


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_funnel_is_loud(method):
    posterior, _ = warned(funnel, args=(), method=method, engine="compiled")
    assert posterior.draws["log_scale"].mean() > -5  # the mode is at -54, and the mean at 0


@pytest.mark.parametrize("seed", range(3))
def test_the_error_of_an_sd_counts_the_tail_that_a_gaussian_lacks(seed):
    y = torch.tensor([-0.6, 0.6, -1.5, 1.3])

    def few_rows():
        sd = pyro.sample("sd", dist.HalfNormal(5.0))
        pyro.sample("y", dist.Normal(torch.zeros(4), sd).to_event(1), obs=y)

    grid = np.linspace(0.1, 25, 5000)
    density = stats.halfnorm.pdf(grid, scale=5) * stats.norm.pdf(y[:, None], 0, grid).prod(0)
    method = bn.infer.Laplace(draws=20_000)
    posterior = fit(few_rows, args=(), method=method, seed=seed, may_misstate=True)
    error = 1 - posterior.draws["sd"].std().item() / np.sqrt(np.cov(grid, aweights=density))
    assert posterior.check().table.value["error of an sd"] == pytest.approx(error, abs=0.05)


def test_correlations_that_a_guide_leaves_out_are_loud_on_very_many_rows():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300_000, 2, generator=generator) + 2
    y = x[:, 0] + torch.randn(len(x), generator=generator)
    model = bn.BNN(seeded(torch.nn.Linear, 2, 1), bn.nn.Gaussian(1.0), bn.nn.NormalPrior(1.0))
    posterior, said = warned(model, x, y, method=bn.infer.SVI(guide="mean-field"))
    assert "misstate" in said
    assert posterior.draws["bias"].std() < 0.5 * 3 / len(x) ** 0.5  # the true sd, halved


def test_correlations_that_a_guide_leaves_out_are_loud():
    problem = Conjugate.of()
    _, said = warned(problem.model, problem.x, problem.y, method=bn.infer.SVI(guide="mean-field"))
    assert "misstate the posterior" in said
    assert fit(problem.model, problem.x, problem.y, method="laplace").check().ok


@pytest.mark.parametrize("method", ["svi", "ivon", "ensemble", "guide"])
def test_a_wrong_scale_among_too_many_latents_for_importance_weights_is_loud(method):
    problem = Groups.of(400)
    method = bn.infer.SVI(guide=AutoNormal(problem.model)) if method == "guide" else method
    posterior, said = warned(problem.model, args=(), method=method)
    assert "misstate" in said
    assert posterior.draws["between"].std() < 0.75 * problem.moments()["between"][1]


@pytest.mark.parametrize("guide", ["mean-field", "Pyro's"])
@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_a_newton_step_misses_by_the_correlation_that_was_left_out(guide, correlation):
    def pairs():
        first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([200]).to_event(1))
        given = dist.Normal(correlation * first, (1 - correlation**2) ** 0.5).to_event(1)
        pyro.sample("second", given)
        pyro.factor("nothing", torch.zeros(()))

    method = bn.infer.SVI(guide=AutoNormal(pairs) if guide == "Pyro's" else guide)
    report = fit(pairs, args=(), method=method, may_misstate=True).check()
    miss = report.table.value["miss of a Newton step, in sds"]
    expected = correlation * stats.halfnorm.mean()  # of each latent; the worst of 400 is reported
    assert expected <= miss < 1.5 * expected + 0.15
    assert report.ok == (not correlation)


def test_the_labels_of_a_mixture_raise_no_alarm():
    def mixture(y):
        means = pyro.sample("means", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        either = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(means, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", either, obs=y)

    y = seeded(torch.randn, 100) + 6 * (torch.arange(100) % 2) - 3
    posterior = fit(mixture, args=(y,), method=bn.infer.NUTS(chains=8))
    assert len(posterior.draws["means"][:, 0].sign().unique()) == 2  # the labels did switch
    assert posterior.check().ok


@pytest.mark.parametrize("case", ["a loader", "a likelihood of the user's"])
def test_collapsed_noise_is_loud_whatever_brings_the_rows_or_scores_them(case):
    x, y = (torch.tensor(a).float() for a in noisy_columns(1100)[:2])
    rows, likelihood = (x[:100], y[:100]), lambda out: dist.Laplace(out[:, 0], out[:, 1].exp())
    if case == "a loader":
        rows = [DataLoader(TensorDataset(*rows), batch_size=50)]
        likelihood = bn.nn.HeteroscedasticGaussian()
    model = bn.BNN(seeded(bn.nn.MLP, 20, (32,), 2, activation="relu"), likelihood)
    posterior, said = warned(model, *rows, method=bn.infer.MAP(steps=800))
    assert "noise has collapsed" in said
    lower, upper = posterior.predict(x[100:]).interval(0.9)
    assert np.mean((lower < y[100:].numpy()) & (y[100:].numpy() < upper)) < 0.6


@pytest.mark.parametrize(
    ("noise", "prior", "method", "problem"),
    [
        (0.1, None, "ensemble", "stated noise seems too small"),
        (0.7, bn.nn.NormalPrior(1.0), "laplace", "needlessly vague"),
    ],
)
def test_what_is_stated_is_kept_but_loud_if_it_spoils_the_intervals(noise, prior, method, problem):
    x, y, _ = noisy_columns(1100)
    net = seeded(bn.nn.MLP, 8, (32, 32), 1, activation="relu")
    model = bn.BNN(net, bn.nn.Gaussian(noise), prior)
    posterior, said = warned(model, x[:100, :8], y[:100], method=method)
    assert problem in said
    pred = posterior.predict(x[100:, :8])
    np.testing.assert_allclose(bn.analysis.decompose(pred).aleatoric, noise**2, rtol=1e-5)
    assert not 1 / 3 < np.mean((y[100:] - pred.mean) ** 2 / pred.std**2) < 3


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_known_noise_that_was_fitted_is_loud_and_the_cure_works(family):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(1200, 8))
    signal = np.sin(2 * x[:, 0]) + x[:, 1] / 2
    is_count = family == "poisson"
    y = rng.poisson(np.exp(1 + signal / 2)) if is_count else rng.normal(signal, 0.5)
    likelihood = bn.nn.Poisson() if is_count else bn.nn.Gaussian(0.5)
    net = seeded(bn.nn.MLP, 8, (32, 32), 1)
    wide, said = warned(
        bn.BNN(net, likelihood, bn.nn.NormalPrior(1.0)), x[:200], y[:200], method="swag"
    )
    assert "learned its rows' noise" in said
    tuned = bn.fit(bn.BNN(net, likelihood), x[:200], y[:200], method="swag", seed=0, progress=False)
    scores = [each.predict(x[200:]).log_prob(y[200:]).mean() for each in (wide, tuned)]
    assert scores[0] < scores[1] - 0.5


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
def test_a_noise_that_was_stated_too_large_is_not_taken_for_one_that_was_fitted():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(200, 2))
    model = bn.BNN(seeded(bn.nn.MLP, 2, (32, 32), 1), bn.nn.Gaussian(0.5), bn.nn.NormalPrior(1.0))
    y = rng.normal(np.sin(x[:, 0]), 0.15)
    assert bn.fit(model, x, y, method="swag", seed=0, progress=False).check().ok


def test_tiny_targets_are_loud_and_the_cure_works():
    x, y, _ = noisy_columns(1150)
    x, y = x[:, :8], y / 100
    model = bn.BNN(seeded(bn.nn.MLP, 8, (32, 32), 1, activation="relu"), bn.nn.Gaussian())
    assert "rescale=True" in warned(model, x[:150], y[:150], method="svi")[1]
    assert fit(model, x[:150], y[:150], method="svi", rescale=True).check(x[150:], y[150:]).ok


def test_collapsed_noise_is_loud_on_thousands_of_rows():
    x, y, _ = noisy_columns(4100)
    model = bn.BNN(seeded(bn.nn.MLP, 20, (128, 64), 1, activation="relu"), bn.nn.Gaussian())
    posterior, said = warned(model, x[:2100], y[:2100], method="map", tune=False)
    assert "noise has collapsed" in said
    assert posterior.check(x[2100:], y[2100:]).table.value.filter(like="coverage").item() < 0.5


def test_neighbours_correlate_as_a_moving_average_makes_them():
    noise = np.random.default_rng(0).normal(size=(300, 40))
    residuals = noise - ndimage.uniform_filter1d(noise, 5, axis=0, mode="wrap")
    x = torch.arange(300.0)[:, None]
    assert neighbour_correlation(x, torch.tensor(noise)) == pytest.approx(0, abs=0.04)
    # Its variance is 4/5, and its covariances at lags 1 and 2 are -6/25 and -7/25.
    expected = 2 * (-6 / 25 - 7 / 25) / (4 / 5) / np.sqrt(4)
    assert neighbour_correlation(x, torch.tensor(residuals)) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("has_classes", [False, True])
def test_a_network_that_follows_the_noise_of_many_rows_is_loud(has_classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 6))
    y = np.tanh(x[:, 0]) + x[:, 1] / 2 + 0.6 * rng.normal(size=2500)
    y, likelihood = (y > 0, bn.nn.Bernoulli()) if has_classes else (y, bn.nn.Gaussian())
    net = seeded(bn.nn.MLP, 6, (64, 64), 1, activation="relu")
    model = bn.BNN(net, likelihood, bn.nn.NormalPrior(1.0))
    posterior, said = warned(model, x[:1500], y[:1500], method="map")
    assert ("by heart" if has_classes else "noise has collapsed") in said
    assert not posterior.check(x[1500:], y[1500:]).table.ok.filter(like="calibration").item()


def test_a_network_that_is_far_better_than_the_simple_model_is_quiet():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 12))
    first, second = rng.normal(size=(2, 12)) @ x.T / 3.5
    y = np.sin(2 * first) + first * second / 2 + 0.2 * rng.normal(size=5000)
    model = bn.BNN(seeded(bn.nn.MLP, 12, (64, 64), 1), bn.nn.Gaussian(), bn.nn.NormalPrior(1.0))
    values = fit(model, x[:4000], y[:4000], method="map").check(x[4000:], y[4000:]).table.value
    assert values["a simple model's error over the claimed"] > 2
    assert values["coverage of 90% intervals"] > 0.8


@pytest.mark.parametrize("method", ["ensemble", "auto"])
def test_overdispersed_counts_are_loud_and_the_cure_works(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 3))
    y = rng.poisson(np.exp(3.5 + np.tanh(x[:, 0]) / 2) * rng.gamma(5, 0.2, 1300))
    net = seeded(bn.nn.MLP, 3, (32, 32), 1)
    _, said = warned(bn.BNN(net, bn.nn.Poisson()), x[:300], y[:300], method=method)
    assert "NegativeBinomial()" in said
    cured = fit(bn.BNN(net, bn.nn.NegativeBinomial()), x[:300], y[:300], method=method)
    assert cured.check(x[300:], y[300:]).ok


def test_collapsed_noise_is_loud():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 8))
    model = bn.BNN(seeded(bn.nn.MLP, 8, (32, 32), 1), bn.nn.Gaussian())
    _, said = warned(model, x, x[:, 0] + rng.normal(size=80), method="ensemble", tune=False)
    assert "noise has collapsed" in said


@pytest.mark.parametrize(
    ("likelihood", "outputs"), [(bn.nn.Bernoulli(), 1), (bn.nn.Categorical(), 2)]
)
def test_labels_that_were_learned_by_heart_are_loud_and_the_cure_beats_a_sampler(
    likelihood, outputs
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 8))
    y, net = x[:, 0] + rng.logistic(size=120) > 0, seeded(bn.nn.MLP, 8, (32, 32), outputs)
    _, said = warned(bn.BNN(net, likelihood, bn.nn.NormalPrior(3.0)), x, y, method="map")
    assert "by heart" in said

    assert "state no prior and use method='ensemble'" in said
    new = rng.normal(size=(2000, 8))
    labels = new[:, 0] + rng.logistic(size=2000) > 0
    tuned, sampled = (
        fit(bn.BNN(net, likelihood), x, y, **options).predict(new).log_prob(labels).mean()
        for options in ({"method": "ensemble"}, {"method": "mclmc", "tune": False})
    )
    assert tuned > sampled  # the default prior is too wide for so few labels


@pytest.mark.parametrize("method", ["ensemble", "laplace", "sghmc"])
def test_a_column_that_gives_the_label_away_is_loud(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 4))
    y = x[:, 0] + rng.logistic(size=150) > 0
    model = bn.BNN(seeded(bn.nn.MLP, 4, (16,), 1), bn.nn.Bernoulli())
    honest = fit(model, x, y, method=method).check()
    assert honest.ok
    best = stats.bernoulli(stats.logistic.cdf(x[:, 0])).entropy().sum()
    assert honest.table.value["loss of all held-out rows"] == pytest.approx(best, rel=0.15)

    x[:, 3] = 2 * y - 1
    _, said = warned(model, x, y, method=method)
    assert "separable" in said
    assert "1 new label in 50" in said


def test_draws_that_are_needlessly_wide_are_loud():
    model = bn.BNN(seeded(bn.nn.MLP, 2, (16,), 1, dropout=0.3), bn.nn.Gaussian())
    assert "needlessly vague" in warned(model, *wavy(150, noise=0.02), method="dropout")[1]


def test_a_fit_that_takes_detail_for_noise_is_loud():
    x, y = ripple(200)
    model = bn.BNN(seeded(bn.nn.MLP, 1, (16,), 1), bn.nn.Gaussian(), bn.nn.NormalPrior(0.3))
    posterior, said = warned(model, x, y, method="laplace")
    assert "nats a row less on the training rows" in said
    assert posterior.predict(x).std.mean() > 0.2  # twice the true noise


def test_a_fit_that_finds_a_slope_and_misses_a_wiggle_is_loud():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (150, 6))
    wiggle = np.sin(2 * x[:, 1]) * np.sin(2 * x[:, 2])
    y = 0.7 * x[:, 0] + wiggle + 0.1 * rng.normal(size=150)
    model = bn.BNN(seeded(bn.nn.MLP, 6, (16,), 1), bn.nn.Gaussian(), bn.nn.NormalPrior(0.15))
    posterior, said = warned(model, x, y, method="laplace")
    assert "misses a clear signal" in said
    assert np.corrcoef(y - posterior.predict(x).mean, wiggle)[0, 1] > 0.9


def test_a_vague_fit_is_loud_though_a_few_far_rows_make_up_the_simple_models_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1150, 2))
    y = np.cos(x @ rng.normal(0, 2, (2, 100)) + rng.uniform(0, 7, 100)).sum(1) / 7
    y += 0.03 * rng.normal(size=1150)
    model = bn.BNN(seeded(bn.nn.MLP, 2, (32, 32), 1), bn.nn.Gaussian())
    posterior, said = warned(model, x[:150], y[:150], method="ensemble")
    assert "nats a row less on the training rows" in said
    peer = GaussianProcessRegressor(kernels.RBF(0.5), alpha=0.03**2, optimizer=None)
    mean, sd = peer.fit(x[:150], y[:150]).predict(x[150:], return_std=True)
    theirs = stats.norm.logpdf(y[150:], mean, np.hypot(sd, 0.03)).mean()
    assert posterior.predict(x[150:]).log_prob(y[150:]).mean() < theirs - 0.5


def test_a_vague_fit_to_a_column_that_gives_the_target_away_is_loud():
    x = np.random.default_rng(0).normal(size=(120, 6))
    model = bn.BNN(seeded(bn.nn.MLP, 6, (32, 32), 1), bn.nn.Gaussian())
    posterior, said = warned(model, x, x[:, 0], method="svi")
    assert "no column gives y away" in said
    assert posterior.predict(x).std.mean() > 0.005  # least squares has no error at all


def test_wrong_values_under_a_gaussian_noise_are_loud_and_the_cure_works():
    x, clean = wavy(150, noise=0.1)
    y = clean + 12 * np.isin(np.arange(150), [10, 70])
    net = seeded(bn.nn.MLP, 2, (16,), 1)
    spoilt, said = warned(bn.BNN(net, bn.nn.Gaussian()), x, y, method="laplace")
    assert "far from Gaussian" in said
    cured = fit(bn.BNN(net, bn.nn.StudentT()), x, y, method="laplace")
    before, after = (each.predict(x).log_prob(y).mean() for each in (spoilt, cured))
    assert after > before + 1


def test_a_flat_line_through_a_signal_is_loud():
    model = bn.BNN(seeded(bn.nn.MLP, 2, (8,), 1), bn.nn.Gaussian(), bn.nn.NormalPrior(0.01))
    assert "little better than a constant" in warned(model, *wavy(100), method="laplace")[1]


def test_members_that_are_one_function_are_loud():
    problem = Conjugate.of()
    assert "all but one function" in warned(problem.model, *problem[:2], method="ensemble")[1]


def test_adopted_draws_are_examined(exact):
    problem, posterior = exact
    draws = dict(posterior.draws)
    assert bn.Posterior.from_draws(problem.model, draws).check(problem.x).ok
    draws["bias"] = draws["bias"] + torch.linspace(0, 1, len(draws["bias"]))[:, None]
    assert "not mixed" in bn.Posterior.from_draws(problem.model, draws).check(problem.x).problems[0]


def test_a_chain_that_was_held_up_in_a_tail_is_loud(exact):
    problem, posterior = exact
    draws = {name: value.clone() for name, value in posterior.draws.items()}
    bias, held_up = draws["bias"], len(draws["bias"]) // 25
    sd = bias.std()
    bias[100 : 100 + held_up] += 8 * sd
    assert bias.std() > 1.5 * sd
    report = bn.Posterior.from_draws(problem.model, draws, chains=4).check(problem.x)
    assert report.table.loc["R-hat of 'bias'", "value"] < 1.1
    assert "effective draws are down to" in report.problems[0]


@pytest.mark.parametrize("link", [torch.sigmoid, torch.nn.functional.softplus])
@pytest.mark.parametrize("is_hidden", [True, False])
def test_a_link_makes_a_network_only_as_a_hidden_layer(link, is_hidden):
    def model(x, y=None):
        inner, outer = (pyro.sample(n, dist.Normal(torch.zeros(6), 1.0).to_event(1)) for n in "ab")
        mean = link(x * inner) @ outer if is_hidden else link((x * inner) @ outer)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, method = torch.linspace(-1, 1, 20)[:, None], bn.infer.HMC(draws=60, warmup=10, leapfrogs=2)
    posterior = bn.fit(model, x, x[:, 0].abs(), method=method, seed=0, progress=False)
    assert ("R-hat of 'a'" in str(posterior.check())) != is_hidden


@pytest.mark.parametrize(("biases", "is_mixed"), [((-40.0, -80.0), True), ((-1.0, -2.0), False)])
def test_a_classifiers_chains_must_agree_on_probabilities_and_not_on_logits(biases, is_mixed):
    model = bn.BNN(bn.nn.MLP(2, (4,), 1), bn.nn.Bernoulli())
    rng = np.random.default_rng(0)
    draws = {
        name: 0.05 * rng.normal(size=(400, *value.shape)).astype("float32")
        for name, value in model.net.named_parameters()
    }
    draws["output.bias"] += np.repeat(biases, 200)[:, None]
    x, y = rng.normal(size=(20, 2)), np.zeros(20)
    table = bn.Posterior.from_draws(model, draws, chains=2).check(x, y).table
    assert (table.loc["R-hat of predictions", "value"] < 1.1) == is_mixed
