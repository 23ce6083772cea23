"""A checkpoint or a saved posterior notices an edited model, and forgives rounding."""

import json

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoNormal

import bayesnets as bn
from bayesnets.io import files
from bayesnets.runtime.extent import extent_of, rows_across

GENERATOR = torch.Generator().manual_seed(0)
X = {"dose": 50 + 50 * torch.rand(60, generator=GENERATOR), "site": torch.arange(60) % 5}
Y = X["dose"] / 50 + torch.randn(60, generator=GENERATOR)


def edited(cap=1e3, last=4, noise=1.0, limit=9.0, scale=1.0, tau=0.01, prior=1.0, detour=False):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, prior).expand([6]).to_event(1))
        pyro.factor("shrink", -tau * w[1] ** 4)
        dose = x["dose"].clamp(max=cap)
        slope = w[5] * 3 / 7 * dose / 150 * 7 if detour else w[5] * dose / 50
        mean = slope + w[x["site"].clamp(max=last)]
        counts = True if y is None else y < limit
        with pyro.plate("rows", len(dose)), pyro.poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(mean, noise).mask(counts), obs=y)

    return model


def fit(model, method=None, **options):
    return bn.fit(model, X, Y, method=method or bn.infer.MAP(steps=2), seed=0, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    fit(edited(), checkpoint=folder / "run.nc").save(folder / "posterior.nc")
    return folder


@pytest.mark.parametrize(
    "edit",
    [{"cap": 95}, {"last": 3}, {"noise": 1.0002}, {"limit": 3}, {"scale": 1.001}, {"tau": 0.0101}],
    ids=str,
)
def test_an_edit_is_noticed(folder, edit):
    with pytest.raises(ValueError, match="another model"):
        bn.Posterior.load(folder / "posterior.nc", edited(**edit))
    with pytest.raises(ValueError, match="other model code"):
        fit(edited(**edit), checkpoint=folder / "run.nc")


def test_another_prior_is_named(folder):
    with pytest.warns(UserWarning, match="the prior of 'w'"):
        bn.Posterior.load(folder / "posterior.nc", edited(prior=1.001))
    with pytest.raises(ValueError, match="other model code"):
        fit(edited(prior=1.001), checkpoint=folder / "run.nc")


def test_other_rounding_is_the_same_model(folder):
    bn.Posterior.load(folder / "posterior.nc", edited(detour=True))
    fit(edited(detour=True), checkpoint=folder / "run.nc")


def test_a_wide_network_may_add_in_another_order(tmp_path):
    class Backwards(torch.nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).flip(-1).cumsum(-1)[..., -1] + self.bias

    def model(layer):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            net = torch.nn.Sequential(layer(3, 2000), torch.nn.Tanh(), layer(2000, 1))
        return bn.BNN(net, bn.nn.Gaussian(0.01))

    x = 100 + torch.randn(40, 3, generator=GENERATOR)
    options = {"method": bn.infer.MAP(steps=1), "seed": 0, "checkpoint": tmp_path / "run.nc"}
    bn.fit(model(torch.nn.Linear), x, x[:, 0] - 100, **options).save(tmp_path / "posterior.nc")
    bn.Posterior.load(tmp_path / "posterior.nc", model(Backwards))
    bn.fit(model(Backwards), x, x[:, 0] - 100, **options)


def by_hand(scale):
    def guide(x, y=None):
        pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(6)), scale).to_event(1))

    return guide


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("guide", [by_hand, lambda scale: AutoNormal(edited(), init_scale=scale)])
def test_another_guide_is_noticed(guide, tmp_path):
    def run(scale):
        fit(edited(), bn.infer.SVI(guide=guide(scale), steps=2, draws=2), checkpoint=tmp_path / "a")

    run(0.1)
    run(0.1)
    with pytest.raises(ValueError, match="the method's options"):
        run(0.2)


def test_other_networks_are_noticed(tmp_path):
    networks, x = [torch.nn.Linear(1, 1) for _ in range(2)], X["dose"][:, None] / 50
    model = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(1.0))
    options = {"method": bn.infer.Ensemble(networks=networks), "checkpoint": tmp_path / "run.nc"}
    bn.fit(model, x, Y, **options)
    bn.fit(model, x, Y, **options)
    networks[1].bias.data += 0.01
    with pytest.raises(ValueError, match="the option 'networks'"):
        bn.fit(model, x, Y, **options)


def test_an_unwritable_checkpoint_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.touch", refuse)
    monkeypatch.setattr(bn.infer.MAP, "__call__", pytest.fail)
    with pytest.raises(PermissionError, match="Cannot write"):
        fit(edited(), checkpoint=tmp_path / "run.nc")


def test_a_file_keeps_only_rounded_ranges(folder):
    contents = files.read(folder / "posterior.nc", "posterior")[0]["bayesnets"].attrs["contents"]
    kept = json.loads(contents)["extent"]["x"]
    assert [(r["low"], r["high"]) for r in kept.values()] == [([48], [104]), ([0], [4])]


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=1), st.lists(st.floats(-1e9, 1e9), min_size=1)
)
def test_invented_indices_stay_in_range_and_fractions_are_covered(whole, numbers):
    fractions = torch.tensor([*numbers, 0.3], dtype=torch.float64)
    extent = extent_of([(torch.tensor(whole), fractions)])
    x, _ = rows_across(extent)
    assert min(whole) <= x.min() <= x.max() <= max(whole)
    assert (
        extent["y"][""]["low"][0]
        <= fractions.min()
        <= fractions.max()
        <= extent["y"][""]["high"][0]
    )


def test_a_checkpoint_knows_a_model_without_rows(tmp_path):
    def run(noise):
        def model(seen):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", len(seen)):
                kind = pyro.sample("kind", dist.Bernoulli(0.5))
                pyro.sample("seen", dist.Normal(mean * kind, noise), obs=seen)
            pyro.sample("total", dist.Normal(mean, 1.0), obs=seen.mean())

        bn.fit(model, args=(Y,), method=bn.infer.MAP(steps=2), checkpoint=tmp_path / "run.nc")

    run(1.0)
    run(1.0)
    with pytest.raises(ValueError, match="other model code"):
        run(1.001)
