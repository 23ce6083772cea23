"""Fits of general models, against posteriors and predictives that are known exactly."""

import itertools
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning
from bayesnets.infer import MAP, NUTS, Ensemble, Laplace
from tests.model.general import styles
from tests.model.general.styles import EFFECTS, ERRORS, noise, normal
from tests.problems import brief, fit

EXACT = Laplace(steps=50, draws=4000)  # for Gaussian posteriors


def fitted(style, method=EXACT, **options):
    model, args, kwargs = style()
    return fit(model, args=args, kwargs=kwargs, method=method, **options), args


def assert_is_regression(draws, x, y, scale):
    """Compare with the posterior of one slope under a standard Normal prior."""
    precision = 1 + (x / scale).square().sum()
    assert_allclose(draws.mean(), (x * y / scale**2).sum() / precision, atol=2e-3)
    assert_allclose(draws.std(), precision**-0.5, rtol=0.05)


def test_data_in_a_closure():
    posterior, _ = fitted(styles.closure, NUTS())
    heads = float(posterior.to_arviz()["observed_data"]["heads"].sum())
    exact, draws = stats.beta(2 + heads, 22 - heads), posterior.draws["chance"]
    assert heads == (noise(20) > 0.5).sum()
    assert_allclose([draws.mean(), draws.std()], [exact.mean(), exact.std()], atol=0.015)


def test_factors_alone():
    posterior, _ = fitted(styles.only_factors)
    covariance = np.linalg.inv(np.eye(2) / 4 + np.array([[1, -1], [-1, 1]]))
    assert_allclose(posterior.draws["z"].mean(0), covariance @ [1, -1], atol=2e-3)
    assert_allclose(posterior.draws["z"].T.cov(), covariance, rtol=0.1)
    with pytest.raises(ValueError, match="nothing to predict"):
        posterior.predict()


def test_sites_of_two_lengths_are_fitted_predicted_and_scored():
    posterior, (lab, field) = fitted(styles.two_lengths)
    scales = torch.tensor([0.5] * 4 + [2.0] * 11)
    assert_is_regression(mean := posterior.draws["mean"], 1, torch.cat([lab, field]), scales)
    with pytest.raises(ValueError, match=r"one of \['lab', 'field'\]"):
        posterior.predict(args=(lab, field))
    parts = bn.analysis.decompose(posterior.predict(args=(lab, field), observed="field"))
    assert_allclose(parts.aleatoric, np.full(11, 4.0), rtol=1e-5)
    assert_allclose(parts.epistemic, mean.var(), rtol=1e-2)
    scores = posterior.to_arviz(args=(lab, field))["log_likelihood"]
    assert scores["field"].dims == ("chain", "draw", "visits")
    assert_allclose(scores["lab"][0], stats.norm.logpdf(lab, mean[:, None], 0.5), atol=1e-4)


def test_y_may_be_a_dict_or_name_a_column():
    def both(x, y=None):
        mean = normal("w") * x[:, 0]
        with pyro.plate("rows", len(x)):
            for name in ("left", "right"):
                pyro.sample(name, dist.Normal(mean, 1.0), obs=y and y[name])

    def one(x, y=None):
        pyro.sample("y", dist.Normal(normal("w") * x[:, 0], 1.0).to_event(1), obs=y)

    x, left, right = (noise(8, seed=seed) for seed in range(3))
    frame = pd.DataFrame({"left": left.numpy(), "x": x.numpy()})
    posterior = fit(both, frame[["x"]], {"left": frame["left"], "right": right}, method=EXACT)
    assert_is_regression(w := posterior.draws["w"], x.repeat(2), torch.cat([left, right]), 1)
    assert_allclose(posterior.predict([[2.0]], observed="right").mean, [2 * w.mean()], atol=1e-4)
    mode = fit(one, frame, "left", method="map").draws["w"]
    assert_allclose(mode, [x @ left / (1 + x @ x)], atol=5e-3)


def test_a_transform_of_y_is_fitted_and_its_scale_is_pointed_out():
    model, (x, y), _ = styles.log_of_y()
    posterior = fit(model, x, y, method=EXACT)
    assert_is_regression(posterior.draws["w"], x, y.log(), 0.5)
    with pytest.warns(UserWarning, match="something other than y"):
        posterior.predict(x)


def test_a_mean_that_uses_earlier_targets():
    posterior, (y,) = fitted(styles.autoregression)
    assert_is_regression(rho := posterior.draws["rho"], y[:-1], y[1:], 1)
    assert_allclose(posterior.predict(args=(y,)).mean, rho.mean() * y[:-1], atol=1e-4)


def test_a_joint_likelihood_says_that_it_does_not_condition_on_old_rows():
    posterior, (x, _) = fitted(styles.joint_normal, brief("svi"))
    with pytest.warns(UserWarning, match="not conditioned on the training targets"):
        parts = bn.analysis.decompose(posterior.predict(args=(x[:3],)))
    assert_allclose(parts.aleatoric, [1.2] * 3, rtol=1e-5)
    posterior, args = fitted(styles.gaussian_hmm, brief("svi"))
    with pytest.raises(ValueError, match="hidden Markov model"):
        posterior.predict(args=args)


def test_eight_schools_agrees_with_quadrature():
    posterior, _ = fitted(styles.reparameterised, NUTS(draws=500, target_accept=0.95))
    mean, spread = np.meshgrid(np.linspace(-20, 30, 200), np.linspace(0, 60, 600))
    scales = np.hypot(spread[..., None], ERRORS.numpy())
    weights = stats.norm.pdf(EFFECTS, mean[..., None], scales).prod(-1)
    weights *= stats.norm.pdf(mean, 0, 5) * stats.halfcauchy.pdf(spread, 0, 5)
    for name, grid in {"mean": mean, "spread": spread}.items():
        assert_allclose(posterior.draws[name].mean(), np.average(grid, weights=weights), atol=0.4)
    theta = posterior.to_arviz(args=(ERRORS, EFFECTS), var_names="theta")["posterior"]["theta"]
    share = spread**2 / scales[..., 0] ** 2
    assert theta.dims == ("chain", "draw", "school")
    assert_allclose(
        theta[..., 0].mean(), np.average(mean + share * (28 - mean), weights=weights), atol=0.6
    )


def test_a_rows_own_latent_is_redrawn_and_its_spread_is_aleatoric():
    draws = {"mean": 4 + noise(50), "spread": torch.full((50,), 3.0), "theta": noise(50, 8)}
    posterior = bn.Posterior.from_draws(styles.schools, draws)
    pred = posterior.predict(args=(torch.tensor([4.0, 1.0]),))
    parts = bn.analysis.decompose(pred)
    assert_allclose(parts.aleatoric, [16 + 9, 1 + 9], rtol=0.02)
    assert_allclose(parts.epistemic, draws["mean"].var(), rtol=0.05)
    exact = stats.norm.pdf([9, 2], draws["mean"][:, None], [5, 10**0.5]).mean(0)
    assert_allclose(pred.log_prob([9.0, 2.0]), np.log(exact), atol=0.02)
    kept = posterior.predict(args=(ERRORS,), redraw=())
    assert_allclose(kept.mean, draws["theta"].mean(0), atol=1e-5)
    with pytest.raises(ValueError, match="theta"):
        posterior.predict(args=(ERRORS[:2],), redraw=())


def test_a_latent_for_each_row_of_x_and_y_is_conformalised():
    def model(x, y=None):
        w = normal("w")
        with pyro.plate("rows", len(x)):
            true = pyro.sample("true", dist.Normal(x, 0.5))
            pyro.sample("y", dist.Normal(w * true, 0.3), obs=y)

    x = noise(2400)
    y = 2 * (x + 0.5 * noise(2400, seed=1)) + 0.3 * noise(2400, seed=2)
    posterior = bn.Posterior.from_draws(model, {"w": torch.full((4,), 2.0), "true": noise(4, 9)})
    lower, upper = posterior.predict(x[:5]).interval(0.9)
    assert_allclose(upper - lower, 2 * 1.645 * np.hypot(1, 0.3), rtol=0.02)
    conformal = bn.analysis.SplitConformal(0.9).fit(posterior.predict(x[:400]), y[:400])
    lower, upper = conformal.predict(posterior.predict(x[400:]))
    assert abs(np.mean((lower < y[400:].numpy()) & (y[400:].numpy() < upper)) - 0.9) < 0.04


def test_a_mixtures_members_are_recovered_and_summed_out_of_its_scores():
    model, (y,), _ = styles.mixture()
    point = {"shares": torch.tensor([0.3, 0.7]), "means": torch.tensor([-1.0, 1.0])}
    posterior = bn.Posterior.from_draws(model, {n: v.expand(400, 2) for n, v in point.items()})
    idata = posterior.to_arviz(args=(y,), var_names=["z"])
    joint = np.array([0.3, 0.7]) * stats.norm.pdf(y[:, None], [-1, 1])
    assert_allclose(idata["posterior"]["z"][0].mean("draw"), joint[:, 1] / joint.sum(1), atol=0.08)
    assert_allclose(idata["log_likelihood"]["y"][0, 0], np.log(joint.sum(1)), atol=1e-5)
    pred = posterior.predict(kwargs={"n": 10})
    assert_allclose(pred.log_prob(y), np.log(joint.sum(1)), atol=0.03)


def test_a_markov_chains_states_are_recovered():
    model, (y,), _ = styles.markov_chain()
    steps, means = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([-0.5, 0.5])
    draws = {"steps": np.tile(steps, (200, 1, 1)), "means": np.tile(means, (200, 1))}
    idata = bn.Posterior.from_draws(model, draws).to_arviz(args=(y,), var_names="state_2")
    paths = np.array(list(itertools.product([0, 1], repeat=5)))
    chances = steps[np.c_[np.zeros(32, int), paths[:, :-1]], paths].prod(1)
    chances *= stats.norm.pdf(y, means[paths], 0.7).prod(1)
    expected = np.average(paths[:, 2], weights=chances)
    assert_allclose(idata["posterior"]["state_2"].mean(), expected, atol=0.1)


@pytest.mark.parametrize("style", [styles.censored_by_two_sites, styles.censored_by_a_factor])
def test_a_censored_row_is_scored_by_its_survival(style):
    model, args, _ = style()
    (x, time, died), w = args, torch.tensor([0.2, 0.6])
    posterior, rate = bn.Posterior.from_draws(model, {"w": w}), (w[:, None] * x).exp()
    exact = (died * rate.log() - rate * time).numpy()
    pred = posterior.predict(args=args, observed="time")
    assert_allclose(pred.log_prob(time), special.logsumexp(exact, 0) - np.log(2), atol=1e-5)
    scores = posterior.to_arviz(args=args)["log_likelihood"]
    assert_allclose(sum(scores.values())[0], exact, atol=1e-5)
    with pytest.raises(ValueError, match="censors"):  # those who died are no fair sample
        posterior.check(args=args)


def test_a_flat_prior_is_not_drawn_from():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0).mask(False))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    posterior = bn.Posterior.from_draws(model, {"mean": noise(4)})
    with pytest.raises(ValueError, match=r"\['mean'\] have a flat prior"):
        posterior.to_arviz(args=(torch.tensor(1.0),), prior=True)


def test_a_network_learns_from_its_own_derivative():
    posterior, (_, _, grid) = fitted(styles.physics_informed, MAP(steps=1500, lr=0.03))
    pred = posterior.predict(args=(grid, None, grid))
    assert_allclose(pred.mean, (-grid[:, 0]).exp(), atol=0.06)


def test_a_plate_that_subsamples_is_read_whole():
    def model(y):
        mean = normal("mean")
        with pyro.plate("rows", len(y), subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    posterior = fit(model, args=(y := noise(20),), method=EXACT)
    assert_is_regression(posterior.draws["mean"], torch.ones(20), y, 1)


def test_laplace_is_loud_on_a_hierarchy():
    with pytest.raises(ValueError, match=r"no peak.*nuts"):
        bn.fit(styles.schools, args=(ERRORS, EFFECTS), method="laplace", seed=0)
    with pytest.warns(ConvergenceWarning, match=r"far from Gaussian.*nuts"):
        bn.fit(styles.reparameterised()[0], args=(ERRORS, EFFECTS), method="laplace", seed=0)


@pytest.mark.parametrize(
    "method", ["dropout", "swag", bn.infer.SGLD(batch_size=2), Ensemble(bootstrap=True)], ids=str
)
def test_a_method_that_needs_rows_names_those_that_do_not(method):
    for style in (styles.eight_schools, styles.joint_normal):
        with pytest.raises(ValueError, match=r"independent rows.*'nuts'"):
            fitted(style, method)


def test_a_count_cannot_be_summed_out():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("n", dist.Poisson(3.0)), 1.0), obs=y)

    with pytest.raises(ValueError, match=r"\['n'\] have too many values"):
        fit(model, args=(torch.tensor(1.0),), method="nuts")


@pytest.mark.parametrize("style", [styles.two_lengths, styles.mixture])
def test_a_checkpoint_knows_the_arguments(style, tmp_path):
    model, args, _ = style()
    options = {"method": brief("svi"), "checkpoint": tmp_path / "fit.ckpt"}
    first, again = (fit(model, args=args, **options) for _ in range(2))
    assert all(torch.equal(again.draws[name], first.draws[name]) for name in first.draws)
    with pytest.raises(ValueError, match="data"):
        fit(model, args=(args[0].flip(0), *args[1:]), **options)


def test_frames_and_arrays_reach_a_model_that_converts_them_itself():
    def of_frame(frame, y):
        mean = normal("w") * torch.tensor(frame.dose.values)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(y.values))

    def of_arrays(x, y):
        mean = normal("w") * torch.from_numpy(x)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.from_numpy(y))

    x, y = noise(6), noise(6, seed=1)
    frame = pd.DataFrame({"dose": x.numpy(), "y": y.numpy()})
    for model, args in {of_frame: (frame, frame.y), of_arrays: (x.numpy(), y.numpy())}.items():
        assert_is_regression(fit(model, args=args, method=EXACT).draws["w"], x, y, 1)


def test_a_target_out_of_range_is_refused_unless_the_model_says_not_to_check():
    def model(grey, checks):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        with pyro.plate("pixels", len(grey)):
            pyro.sample("y", dist.Bernoulli(chance, validate_args=checks), obs=grey)

    grey, method = torch.tensor([0.2, 0.4]), MAP(steps=200, lr=0.1)
    assert_allclose(fit(model, args=(grey, False), method=method).draws["chance"], 0.3, atol=0.01)
    with pytest.raises(ValueError, match="out of range"):
        fit(model, args=(grey, None), method=method)


def test_replicates_of_counts_and_waits_are_quiet_and_independent():
    def model(trials):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        pyro.sample("hits", dist.Binomial(trials, chance), obs=trials)
        pyro.sample("wait", dist.Gamma(trials, chance), obs=trials)

    posterior = bn.Posterior.from_draws(model, {"chance": torch.full((2000,), 0.5)})
    found = posterior.to_arviz(args=(torch.tensor([4.0, 16.0]),))["posterior_predictive"]
    assert_allclose(found["hits"][0].var("draw"), [1, 4], rtol=0.1)
    assert_allclose(found["wait"][0].var("draw"), [16, 64], rtol=0.15)


def test_censoring_is_found_from_the_targets_that_are_scored_or_else_refused():
    censored, (x, time, died), _ = styles.censored_by_two_sites()
    time = time / 2

    def flags_in_x(x, y=None):
        censored(x["dose"], torch.ones(len(x["dose"])) if y is None else y, x["died"].bool())

    def flags_in_y(x, y=None):
        y = y or {"time": torch.ones(len(x)), "died": torch.ones(len(x))}
        censored(x, y["time"], y["died"].bool())

    inputs, targets = {"dose": x, "died": died}, {"time": time, "died": died}
    posterior = fit(flags_in_x, inputs, time, method=brief("map"))
    rate = (posterior.draws["w"] * x).exp()
    exact = died * rate.log() - rate * time
    assert_allclose(posterior.predict(inputs).log_prob(time), exact, atol=1e-5)
    posterior = fit(flags_in_y, x, targets, method=brief("map"))
    with pytest.raises(ValueError, match=r"predict\(args=\(x, y\)\)"):
        posterior.predict(x, observed="time").log_prob(time)
    pred = posterior.predict(args=(x, targets), observed="time")
    assert_allclose(pred.log_prob(time), exact, atol=1e-5)


def test_a_censored_rows_survival_is_averaged_over_its_frailty():
    def model(time, died):
        rate = styles.positive("rate")
        with pyro.plate("patients", len(time)):
            own = rate * pyro.sample("frailty", dist.Exponential(1.0))
            pyro.sample("time", dist.Exponential(own).mask(died), obs=time)
            pyro.factor("alive", torch.where(died, 0.0, -own * time))

    time, died = torch.tensor([0.5, 1.0, 3.0]), torch.tensor([True, False, False])
    posterior = bn.Posterior.from_draws(model, {"rate": torch.ones(1), "frailty": torch.ones(1, 3)})
    exact = np.where(died, stats.lomax.logpdf(time, 1), stats.lomax.logsf(time, 1))
    assert_allclose(posterior.predict(args=(time, died)).log_prob(time), exact, atol=0.01)


def test_new_rows_do_not_get_the_old_rows_latents_in_silence(tmp_path):
    def model(x, y=None):
        mean = normal("own", len(x)) + normal("shared", 5).sum() * x
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    fit(model, x := noise(5), noise(5, seed=1), method=brief("map")).save(tmp_path / "fit.nc")
    posterior = bn.Posterior.load(tmp_path / "fit.nc", model)
    with warnings.catch_warnings(action="error"):
        posterior.predict(x)
        assert_allclose(posterior.predict(x + 1, redraw="own").std, 2**0.5, rtol=0.02)
    with pytest.warns(UserWarning, match=r"\['own'\] seem to belong to the rows"):
        posterior.predict(x + 1)


def test_a_network_takes_its_derivative_in_inference_mode():
    posterior, args = fitted(styles.physics_informed, brief("map"))
    expected = posterior.predict(args=args).mean
    with torch.inference_mode():
        assert_allclose(posterior.predict(args=args).mean, expected)
        assert "log_likelihood" in posterior.to_arviz(args=args)


def test_double_precision_in_a_closure_compiles():
    offset = torch.ones((1,), dtype=torch.float64)

    def model(x, y=None):
        pyro.sample("y", dist.Normal(normal("w") * x + offset, 1.0).to_event(1), obs=y)

    x, y = noise(6), noise(6, seed=1)
    mode = fit(model, x.double(), y, method="map", engine="compiled").draws["w"]
    assert_allclose(mode, x @ (y - 1) / (1 + x @ x), atol=5e-3)


def test_a_mean_that_reads_its_own_target_is_pointed_out():
    def model(x, y, lag):
        mean = normal("w") * torch.cat([x[:lag], y[: len(y) - lag]])
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    data = noise(6), 5 * noise(6, seed=1)
    with pytest.warns(UserWarning, match="the very targets"):
        fit(partial(model, lag=0), *data, method=brief("map"))
    with warnings.catch_warnings(action="error"):
        fit(partial(model, lag=1), *data, method=brief("map"))


def test_what_needs_rows_names_the_way_for_a_general_model():
    with pytest.raises(ValueError, match=r"to_arviz.*prior=True"):
        bn.prior_predictive(styles.schools, ERRORS)
    posterior = fit(styles.schools, ERRORS, EFFECTS, method=brief("map"))
    with pytest.raises(ValueError, match="predict on each piece"):
        posterior.predict_chunks(ERRORS)


def test_a_file_notices_an_edited_formula_and_holds_no_arguments(tmp_path):
    def model_with(link):
        def model(data, n, *, seen=None, scale=1.0):
            mean = link(normal("w") * data["dose"])[data["group"]]
            with pyro.plate("rows", n):
                pyro.sample("y", dist.Normal(mean, scale).mask(data["counts"]), obs=seen)

        return model

    data = {"dose": noise(3), "group": torch.arange(9) % 3, "counts": noise(9) > -1}
    call = {"args": (data, 9), "kwargs": {"seen": noise(9, seed=1), "scale": 0.731}}
    posterior = fit(model_with(torch.tanh), **call, method=brief("svi"))
    posterior.save(path := tmp_path / "fit.nc")
    loaded = bn.Posterior.load(path, model_with(torch.tanh))
    assert_allclose(loaded.predict(**call).mean, posterior.predict(**call).mean)
    assert b"0.731" not in path.read_bytes()
    with pytest.raises(ValueError, match="differs in the likelihood"):
        bn.Posterior.load(path, model_with(torch.sin))


def test_a_frames_columns_are_arguments():
    model, (y,), _ = styles.autoregression()
    posterior = fit(model, args=(pd.Series(y.double().numpy(), range(5, 20)),), method=EXACT)
    assert_is_regression(posterior.draws["rho"], y[:-1], y[1:], 1)
