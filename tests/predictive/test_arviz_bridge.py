import numpy as np
import pytest
import xarray as xr
from scipy import signal, special, stats

from bayesnets import analysis
from bayesnets.analysis.inputs import as_predictive, held_out
from bayesnets.io import files
from bayesnets.io.arviz_bridge import arviz, assemble, groups_of
from bayesnets.predictive.groups import predictive_groups
from bayesnets.predictive.predictive import Predictive
from tests.predictive.simulated import normal

pytestmark = pytest.mark.arviz
Y = normal(30, seed=1)


@pytest.fixture
def fitted():
    """The exact posterior of a mean under a flat prior, on its training rows."""
    loc = Y.mean() + normal(1000, 1) / np.sqrt(30) + np.zeros(30)
    return Predictive.from_gaussian(loc, 1.0)._replace(chains=2, training=True)


def test_loo_matches_exact_leave_one_out(fitted):
    others = (Y.sum() - Y) / 29
    exact = stats.norm(others, np.sqrt(1 + 1 / 29)).logpdf(Y).sum()
    posterior = xr.Dataset({"mu": (("chain", "draw"), fitted.draw_means[:, 0].reshape(2, -1))})
    groups = {"posterior": posterior, **predictive_groups(fitted, Y)}
    loo = arviz().loo(assemble(groups))
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.2)


def test_simulated_targets_never_depend_on_the_observed_ones(fitted):
    groups = [predictive_groups(fitted, y) for y in (None, Y, Y + 100)]
    simulated = [group["posterior_predictive"]["y"] for group in groups]
    assert simulated[0].dims == ("chain", "draw", "obs")
    assert simulated[0].equals(simulated[1]) & simulated[0].equals(simulated[2])
    assert "log_likelihood" not in predictive_groups(fitted, Y, log_likelihood=False)


def test_training_rows_stay_marked_and_new_rows_come_first(fitted):
    with pytest.raises(ValueError, match="training rows"):
        held_out(fitted.to_arviz(Y))
    new = fitted[:3]._replace(training=False)
    both = assemble(predictive_groups(fitted, Y) | predictive_groups(new))
    assert "predictions" in groups_of(both)
    assert len(held_out(both)) == 3


@pytest.mark.parametrize(
    "labels", [["é", "a/b"], [True, False], [7, 3], np.array(["x", 1], object)]
)
def test_everything_survives_a_file_that_arviz_opens(labels, tmp_path):
    pred = Predictive.from_logits(normal(4, 5, 2), labels=labels)._replace(
        chains=2, sites={"net/h": normal(4, 5, 3)}, global_sites={"logits": normal(4)}
    )
    y = pred.sample(seed=0)[0]
    files.write(tmp_path / "p.nc", "predictions", predictive_groups(pred, y), {})
    idata = arviz().from_netcdf(tmp_path / "p.nc")
    back = Predictive.from_arviz(idata)
    assert (back.chains, repr(back.labels)) == (2, repr(pred.labels))
    np.testing.assert_equal(back[1:].sites, pred[1:].sites)
    assert analysis.evaluate(idata, y).equals(analysis.evaluate(pred, y))


def test_a_selection_made_in_arviz_is_honoured(fitted):
    second_chain = as_predictive(fitted.to_arviz().isel(chain=[1]))
    np.testing.assert_array_equal(second_chain.draw_means, fitted.draw_means[500:])


def test_other_libraries_objects_give_samples():
    group = xr.Dataset({"price": (("chain", "draw", "house"), normal(2, 50, 3))})
    pred = as_predictive(assemble({"predictions": group}))
    np.testing.assert_allclose(pred.mean, normal(2, 50, 3).mean((0, 1)))
    with pytest.raises(ValueError, match="holds no predictions"):
        as_predictive(assemble({"posterior": group}))
    with pytest.raises(TypeError, match="from_probs"):
        as_predictive(np.ones((3, 2)))


def test_diagnostics_see_stuck_and_sticky_chains():
    loc = normal(4000, 3)
    loc[2000:, 1] += 3
    loc[:, 2] = signal.lfilter([1], [1, -0.8], loc[:, 2])
    pred = Predictive.from_gaussian(loc, 1.0)
    table = pred._replace(chains=2).diagnostics()
    assert table.r_hat[0] < 1.01 < 1.5 < table.r_hat[1]
    np.testing.assert_allclose(table.ess_bulk[[0, 2]], [4000, 4000 / 9], rtol=0.25)
    assert set(pred.diagnostics()) == {"ess_bulk", "ess_tail"}
    classes = Predictive.from_logits(loc[:, None], labels=list("abc"))._replace(chains=2)
    assert classes.diagnostics().r_hat.sel({"class": "b"}) > 1.2


@pytest.mark.parametrize(
    ("site", "stored"),
    [(name, name) for name in ("obs", "output", "class", "logits", "obs_dim", "log_likelihood")]
    + [("chain", "%63hain"), ("draw", "%64raw"), ("net/y%", "net%2Fy%25")],
)
def test_a_site_may_have_any_name(site, stored, tmp_path):
    logits, y = 0.1 * normal(200, 5, 2, 3), np.arange(10).reshape(5, 2) % 3
    sites = dict.fromkeys([site, f"{site}_dim_0"], logits[..., 0])
    pred = Predictive.from_logits(logits)._replace(sites=sites, chains=2, training=True)
    groups = predictive_groups(pred, y, name=site)
    for group in ("posterior_predictive", "observed_data", "log_likelihood"):
        assert list(groups[group].data_vars) == [stored]
    groups["posterior"] = xr.Dataset({"w": (("chain", "draw"), normal(2, 100))})
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "named.nc", engine="h5netcdf")
    idata = assemble(groups)
    by_draw = np.take_along_axis(special.log_softmax(logits, -1), y[None, ..., None], -1).sum(
        (2, 3)
    )
    harmonic = -special.logsumexp(-by_draw, 0, b=1 / 200).sum()
    found = arviz().loo(idata)
    assert (found.elpd if hasattr(found, "elpd") else found.elpd_loo) == pytest.approx(
        harmonic, 1e-3
    )
    restored = Predictive.from_arviz(idata)
    np.testing.assert_allclose(restored.log_likelihood(y), by_draw)
    np.testing.assert_equal(restored.sites, sites)
