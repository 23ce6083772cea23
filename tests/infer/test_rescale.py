"""``rescale=True`` against standardising by hand, and against closed forms."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from tests.problems import NAMES, brief, fit, seeded, small_bnn, wavy

Z, T = ((a - a.mean(0)) / a.std(0) for a in wavy(40))  # standardised exactly
SHIFT, SCALE = 5e4, 2e3
X, Y = Z * [0.01, 300] + [1, -2000], SHIFT + SCALE * T
MAP = bn.infer.MAP(steps=20)


def rescaled(model, x=X, y=Y, method=MAP, **options):
    return fit(model, x, y, method=method, rescale=True, **options)


def assert_same_in_other_units(raw, standard, x=X, y=Y, shift=SHIFT, scale=SCALE, t=T):
    ours, theirs = raw.predict(x), standard.predict(Z)
    assert_allclose((ours.mean - shift) / scale, theirs.mean, atol=2e-3)
    assert_allclose(ours.std / scale, theirs.std, rtol=2e-3)
    assert_allclose(ours.log_prob(y) + np.log(scale).sum(), theirs.log_prob(t), 2e-3, 5e-3)


@pytest.mark.parametrize("name", NAMES)
def test_every_method_gives_what_standardising_by_hand_does(name, tmp_path):
    model, method = small_bnn(), brief(name)
    raw, standard = rescaled(model, method=method), fit(model, Z, T, method=method)
    assert_same_in_other_units(raw, standard)
    noises = [{**p.points, **p.draws}["noise_scale"] for p in (raw, standard)]
    assert_allclose(noises[0], SCALE * noises[1], rtol=2e-3)
    if name in ("laplace", "epinet"):
        raw.save(tmp_path / "raw.nc")
        assert_same_in_other_units(bn.Posterior.load(tmp_path / "raw.nc", model), standard)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (bn.nn.Gaussian(), 2),
        (bn.nn.HeteroscedasticGaussian(), 4),
        (bn.nn.StudentT(df=5), 2),
        (bn.nn.StudentT(df=5, heteroscedastic=True), 4),
    ],
)
def test_each_target_has_its_own_unit(likelihood, outputs):
    model, shift, scale = small_bnn(likelihood, outputs), np.array([0, 70]), np.array([1e-3, 50])
    t = np.c_[T, -Z[:, 0]]
    y = shift + scale * t
    raw, standard = rescaled(model, y=y), fit(model, Z, t, method=MAP)
    assert_same_in_other_units(raw, standard, X, y, shift, scale, t)


def test_a_stated_noise_and_the_evidence_are_in_the_users_units():
    model = bn.BNN(seeded(nn.Linear, 2, 1), bn.nn.Gaussian(800.0), bn.nn.NormalPrior(1.0))
    posterior = rescaled(model, method=bn.infer.Laplace(steps=50))
    covariance = SCALE**2 * (Z @ Z.T + 1) + 800**2 * np.eye(len(Z))
    exact = stats.multivariate_normal(np.full(len(Z), SHIFT), covariance).logpdf(Y)
    assert posterior.info["log_evidence"] == pytest.approx(exact, abs=0.01)
    assert_allclose(posterior.predict(X).arrays["scale"], 800, rtol=1e-6)


def test_huge_offsets_lose_no_digits(tmp_path):
    model, x, y = small_bnn(), 1.7e9 + Z, 1e12 + T
    rescaled(model, x, y).save(tmp_path / "far.nc")
    raw = bn.Posterior.load(tmp_path / "far.nc", model)
    assert_same_in_other_units(raw, fit(model, Z, T, method=MAP), x, y, 1e12, 1.0)
    assert model.net.output.weight.dtype == torch.float32


def test_arviz_shows_the_users_units():
    model, method = small_bnn(), brief("svi", draws=200)
    raw = rescaled(model, method=method).to_arviz(X, Y, prior=True)
    standard = fit(model, Z, T, method=method).to_arviz(Z, T, prior=True)
    assert_allclose(raw["observed_data"]["y"], Y)
    assert_allclose(
        raw["log_likelihood"]["y"] + np.log(SCALE), standard["log_likelihood"]["y"], 1e-3, 1e-2
    )
    for group in ("prior_predictive", "posterior_predictive"):
        assert_allclose((raw[group]["y"] - SHIFT) / SCALE, standard[group]["y"], 1e-2, 1e-2)


def test_validation_loaders_and_warm_starts_share_the_units():
    def loader(x, y):
        return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=16)

    model = small_bnn()
    raw = rescaled(model, loader(X, Y), None, validation=(X[:9], Y[:9]))
    standard = fit(model, loader(Z, T), method=MAP, validation=(Z[:9], T[:9]))
    assert_allclose(*(p.history["validation_loss"] for p in (raw, standard)), rtol=1e-3)
    assert_same_in_other_units(raw, standard)

    few = X[:, 0] > 1  # whose own mean and spread are others
    raw = fit(model, X[few], Y[few], method=MAP, init=raw, engine="eager")
    standard = fit(model, Z[few], T[few], method=MAP, init=standard, engine="eager")
    assert_same_in_other_units(raw, standard)


def test_a_weight_counts_as_copies_of_its_row():
    model, weight = small_bnn(), np.arange(len(X)) % 3
    y = np.where(weight, Y, 1e6)
    weighted = rescaled(model, y=y, sample_weight=weight)
    repeated = rescaled(model, X.repeat(weight, 0), y.repeat(weight))
    assert_allclose(weighted.predict(X).mean, repeated.predict(X).mean, atol=2e-3 * SCALE)


def test_a_checkpoint_resumes_in_the_same_units(tmp_path):
    model, options = small_bnn(), {"checkpoint": tmp_path / "fit.nc"}
    first, again = rescaled(model, **options), rescaled(model, **options)
    assert_allclose(first.predict(X).mean, again.predict(X).mean)
    with pytest.raises(ValueError, match="checkpoint"):
        fit(model, X, Y, method=MAP, **options)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [(bn.nn.Categorical(), 3, np.arange(40) % 3), (bn.nn.Poisson(), 1, np.arange(40.0) * 50)],
)
def test_classes_and_counts_are_left_alone(likelihood, outputs, y):
    model = small_bnn(likelihood, outputs)
    raw, standard = rescaled(model, y=y), fit(model, Z, y, method=MAP)
    assert_allclose(raw.predict(X).log_prob(y), standard.predict(Z).log_prob(y), rtol=2e-3)


class Mixed(nn.Module):
    """Reads a category from a dict, or else from the last column of a table."""

    def __init__(self):
        super().__init__()
        self.line, self.table = nn.Linear(2, 1), nn.Embedding(5, 1)

    def forward(self, x):
        numbers, kind = x.values() if isinstance(x, dict) else (x[:, :2], x[:, 2].long())
        return self.line(numbers) + self.table(kind)


@pytest.mark.parametrize("joined", [lambda a, b: {"numbers": a, "kind": b}, lambda *a: np.c_[a]])
def test_indices_are_left_alone(joined):
    model, kind = bn.BNN(seeded(Mixed), bn.nn.Gaussian()), np.arange(40) % 5
    ours = rescaled(model, joined(X, kind)).predict(joined(X, kind))
    theirs = fit(model, joined(Z, kind), T, method=MAP).predict(joined(Z, kind))
    assert_allclose((ours.mean - SHIFT) / SCALE, theirs.mean, atol=2e-3)


def test_whole_measurements_are_rescaled_and_columns_keep_their_names():
    model, frame = small_bnn(), pd.DataFrame({"age": np.arange(20, 60), "pay": Y.astype(int)})
    ours = rescaled(model, frame.assign(y=Y), "y").predict(frame[["pay", "age"]])
    z = (frame - frame.mean()) / frame.std(ddof=0)
    theirs = fit(model, z, T, method=MAP).predict(z)
    assert_allclose((ours.mean - SHIFT) / SCALE, theirs.mean, atol=2e-3)


def test_odd_columns_and_a_wild_target_do_not_set_the_units():
    flag = np.arange(400) == 0
    x, y = np.c_[np.full(400, 0.1 * 3), flag], np.r_[1e9, np.tile(T, 10)[1:]]
    units = rescaled(small_bnn(bn.nn.StudentT()), x, y).info["units"]
    assert_allclose(units["x"][""]["scale"], [0.3, 0.1], rtol=0.01)
    assert units["y"]["scale"] == pytest.approx(1, abs=0.05)


def test_channels_have_units_whatever_the_length():
    net = nn.Sequential(nn.Conv1d(2, 1, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    x = np.random.default_rng(0).normal([[0], [500]], [[1], [20]], (40, 2, 30))
    posterior = rescaled(bn.BNN(net, bn.nn.Gaussian()), x)
    assert_allclose(posterior.info["units"]["x"][""]["scale"], [[1], [20]], rtol=0.1)
    assert np.abs(posterior.predict(x[..., :9]).mean - SHIFT).max() < 3 * SCALE


def test_a_likelihood_of_ones_own_is_told_that_it_sees_raw_targets():
    model = small_bnn(lambda output: dist.Laplace(SHIFT + SCALE * output, 500.0))
    with pytest.warns(UserWarning, match="leaves y as it is"):
        assert_allclose(rescaled(model).predict(X).arrays["scale"], 500)


def by_hand(x, y=None):
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1), obs=y)


@pytest.mark.parametrize("last", [nn.ReLU(), nn.Softplus(), nn.Sigmoid(), nn.Tanh()])
@pytest.mark.parametrize("likelihood", [bn.nn.Gaussian(), bn.nn.StudentT()])
def test_an_output_with_a_floor_could_not_reach_centred_targets(last, likelihood):
    net = seeded(lambda: nn.Sequential(nn.Linear(2, 4), last, nn.Linear(4, 1), last))
    with pytest.raises(ValueError, match="has a floor"):
        rescaled(bn.BNN(net, likelihood))
    assert np.isfinite(rescaled(bn.BNN(net[:-1], likelihood)).predict(X).mean).all()


class Corrected(nn.Module):
    """A baseline from the first column, and a bounded correction to it."""

    def __init__(self):
        super().__init__()
        self.correction = bn.nn.MLP(2, (4,), 1)

    def forward(self, x):
        return x[:, :1] + 0.5 * self.correction(x).tanh()


@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_a_bounded_correction_is_no_floor_even_on_sorted_rows(draw):
    x = getattr(np.random.default_rng(0), draw)(size=(100, 2))
    x = x[np.argsort(-x[:, 0])]
    model, short = bn.BNN(seeded(Corrected), bn.nn.Gaussian()), bn.infer.MAP(steps=90)
    posterior = fit(model, x, x[:, 0], method=short, rescale=True)
    np.testing.assert_allclose(posterior.predict(x).mean, x[:, 0], atol=0.1)


def test_refusals():
    model = small_bnn()
    with pytest.raises(ValueError, match=r"needs a bn\.BNN"):
        rescaled(by_hand)
    for init in ("trained", fit(model, Z, T, method=MAP)):
        with pytest.raises(ValueError, match="trained already"):
            rescaled(model, init=init)
    with pytest.raises(ValueError, match="NaN"):
        rescaled(model, y=np.r_[np.nan, Y[1:]])
