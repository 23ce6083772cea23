import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayesnets as bn
from tests.problems import fit

ORIGIN = 1_700_000_000  # in Unix seconds, where singles are 128 apart


def counts(y):
    rate = pyro.sample("rate", dist.Gamma(1.0, 1e-6))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


def observed(mean):
    return np.random.default_rng(0).poisson(mean, 100)


def test_chains_that_rounding_holds_up_name_it():
    with pytest.warns(bn.errors.ConvergenceWarning, match="rounding in single precision"):
        bn.fit(counts, args=(observed(2e4),), seed=0, progress=False)
    with pytest.raises(bn.errors.DivergenceError, match="rounding in single precision"):
        bn.fit(counts, args=(observed(2e6),), seed=0, progress=False)


def test_the_advice_gives_the_conjugate_posterior():
    y, usual = observed(2e6), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        draws = fit(counts, args=(y,)).draws["rate"]
    finally:
        torch.set_default_dtype(usual)
    sd = np.sqrt(y.sum() + 1) / 100
    assert float(draws.mean()) == pytest.approx((y.sum() + 1) / (100 + 1e-6), abs=0.2 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.15)


def tide(t, y=None):
    height = pyro.sample("height", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", len(t)):
        pyro.sample("y", dist.Normal(height * torch.sin((t - ORIGIN) / 200), noise), obs=y)


def tide_in_general(y, *, times):
    tide(times, y)


def drift(t, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", len(t)):
        pyro.sample("y", dist.Normal(slope * (t / 1.0 - ORIGIN) / 1000, noise), obs=y)


def seconds(span):
    rng = np.random.default_rng(0)
    since = rng.integers(span, size=100)
    return since, ORIGIN + since, 0.02 * rng.normal(size=100)


def test_times_that_are_rounded_are_loud_and_the_cure_works():
    since, t, noise = seconds(86_400)
    t, y = t.astype(float), np.sin(since / 200) + noise
    with pytest.warns(bn.errors.ConvergenceWarning, match="rounds away"):
        rounded = bn.fit(tide, t, y, method="laplace", seed=0)
    assert rounded.draws["noise"].mean() > 0.08
    with pytest.warns(bn.errors.ConvergenceWarning, match="rounds away"):
        bn.fit(tide_in_general, args=(y,), kwargs={"times": t}, method="laplace", seed=0)
    torch.set_default_dtype(torch.float64)
    try:
        whole = fit(tide, t, y, method="laplace")
    finally:
        torch.set_default_dtype(torch.float32)
    assert whole.check().ok
    assert float(whole.draws["noise"].mean()) == pytest.approx(0.02, rel=0.2)


def test_whole_seconds_are_loud_only_if_the_model_rounds_them():
    since, t, noise = seconds(3000)
    exact = fit(tide, t, np.sin(since / 200) + noise, method="laplace")
    assert exact.check().ok
    assert float(exact.draws["noise"].mean()) == pytest.approx(0.02, rel=0.2)
    with pytest.warns(bn.errors.ConvergenceWarning, match="rounds away"):
        bn.fit(drift, t, since / 1000 + noise, method="laplace", seed=0)


def test_rounding_that_the_noise_dwarfs_is_quiet():
    since, t, noise = seconds(3000)
    report = fit(drift, t.astype(float), since / 1000 + 30 * noise, method="laplace").check()
    assert report.ok
    assert report.table.value["effect of the data's rounding"] == pytest.approx(0.128 / 0.6, 0.3)


def matched(ids, keys, y):
    levels = pyro.sample("levels", dist.Normal(torch.zeros(3), 10.0).to_event(1))
    pyro.sample("y", dist.Normal((ids[:, None] == keys).float() @ levels, 1.0).to_event(1), obs=y)


def looked_up(ids, keys, y):
    places = {int(key): n for n, key in enumerate(keys)}
    matched(torch.tensor([places[int(key)] for key in ids]), torch.arange(3), y)


@pytest.mark.parametrize("model", [matched, looked_up])
def test_large_identifiers_are_no_measurements(model):
    rng, keys = np.random.default_rng(0), 10**9 + 1001 * np.arange(1, 4)
    args = rng.choice(keys, 30), keys, 5 + rng.normal(size=30)
    assert fit(model, args=args, method="laplace", engine="eager").check().ok


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_binomials_tiny_probability_is_given_as_logits_or_the_fit_is_loud(by_rows):
    strength = np.linspace(0, 12, 40)
    means = 1e7 * np.exp(-11.5 - 0.6 * strength)
    errors = np.random.default_rng(0).poisson(means).astype(float)

    def model(x, y=None, form="probs"):
        logits = pyro.sample("slope", dist.Normal(0.0, 1.0)) * x - 11.5
        given = {form: logits.sigmoid() if form == "probs" else logits}
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Binomial(10**7, **given), obs=y)

    data = {"x": strength, "y": errors} if by_rows else {"args": (strength, errors, "probs")}
    with pytest.warns(bn.errors.ConvergenceWarning, match="Pass logits instead"):
        bn.fit(model, **data, method="laplace", seed=0, progress=False)
    cured = fit(model, args=(strength, errors, "logits"), method="laplace")
    assert float(cured.draws["slope"].mean()) == pytest.approx(-0.6, abs=0.05)


def test_a_fit_that_diverges_on_tiny_data_names_their_precision():
    def model(x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-30.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(0 * x, noise), obs=y)

    with pytest.raises(bn.errors.DivergenceError, match=r"reach 2e-13.*float64"):
        fit(model, [1.0, 2.0], [1e-13, 2e-13], method=bn.infer.MAP(steps=50, lr=1e3))
