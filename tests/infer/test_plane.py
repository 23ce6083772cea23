import numpy as np
import pytest
from scipy import stats

import bayesnets as bn
from tests.problems import fit, method, seeded


def plane(rows, columns, noise, bend=0.0):
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(rows, columns)), rng.normal(size=columns)
    signal = x @ slopes / np.linalg.norm(slopes) + bend * x[:, 0] * x[:, -1]
    return x, signal + noise * rng.normal(size=rows)


def model(columns, outputs=1, likelihood=None):
    return bn.BNN(seeded(bn.nn.MLP, columns, (32, 32), outputs), likelihood or bn.nn.Gaussian())


def least_squares_score(x, y, rows):
    """The held-out log-likelihood of Student's predictive distribution under a flat prior."""
    design = np.column_stack([x, np.ones(len(x))])
    old, new = design[:rows], design[rows:]
    slopes, (squares,), rank, _ = np.linalg.lstsq(old, y[:rows])
    leverage = np.einsum("ij,jk,ik->i", new, np.linalg.inv(old.T @ old), new)
    scale = np.sqrt(squares / (rows - rank) * (1 + leverage))
    return stats.t.logpdf(y[rows:], rows - rank, new @ slopes, scale).mean()


@pytest.mark.parametrize("name", ["ensemble", "laplace", "swag", "svi", "ivon"])
def test_a_plane_in_many_columns_is_predicted_as_well_as_by_least_squares(name):
    x, y = plane(1120, 16, 0.04)
    posterior = fit(model(16), x[:120], y[:120], method=name)
    score = posterior.predict(x[120:]).log_prob(y[120:]).mean()
    assert score > least_squares_score(x, y, 120) - 0.2
    assert posterior.info["input_spread"] <= 0.1


def test_a_head_for_the_noise_raises_no_alarm_on_a_plane():
    x, y = plane(1120, 16, 0.04)
    network = model(16, 2, bn.nn.HeteroscedasticGaussian())
    pred = fit(network, x[:120], y[:120], method="laplace").predict(x[120:])
    assert pred.log_prob(y[120:]).mean() > least_squares_score(x, y, 120) - 0.2


def test_a_slight_bend_is_still_learned():
    x, y = plane(1200, 10, 0.03, bend=0.15)
    pred = fit(model(10), x[:200], y[:200], method="laplace").predict(x[200:])
    assert np.std(pred.mean - y[200:]) < 0.06  # a plane errs by 0.15


@pytest.mark.parametrize(
    ("rows", "columns", "noise"), [(100, 2, 0.1), (100, 8, 0.6), (400, 5, 0.1)]
)
def test_other_tables_keep_the_usual_prior(rows, columns, noise):
    posterior = fit(model(columns), *plane(rows, columns, noise), method="laplace")
    assert "input_spread" not in posterior.info


def test_a_flattened_fit_is_saved_whole_and_goes_on_under_another_method(tmp_path):
    x, y = plane(1000, 8, 0.1)
    network = model(8)
    first = fit(network, x[:100], y[:100], method="laplace")
    first.save(tmp_path / "plane.nc")
    loaded = bn.Posterior.load(tmp_path / "plane.nc", network)
    np.testing.assert_allclose(loaded.predict(x).mean, first.predict(x).mean, atol=1e-5)
    for name, steps in [("svi", None), ("laplace", 200)]:
        later = fit(network, x[:200], y[:200], method=method(name, steps=steps), init=loaded)
        score = later.predict(x[200:]).log_prob(y[200:]).mean()
        assert score > least_squares_score(x, y, 200) - 0.2


def test_a_warm_start_takes_the_spread_that_it_reports():
    x, y = plane(100, 8, 0.1)
    network = model(8)
    later = fit(network, x, y, method="svi", init=fit(network, x, y, method="laplace"))
    spread = later.binding.result.prior_centres["hidden.0.weight.spread"]
    assert float(spread) == pytest.approx(later.info["input_spread"])


def test_a_warm_start_from_a_plane_learns_the_bend_that_new_rows_show():
    x, y = plane(1300, 6, 0.1)
    network, bent = model(6), plane(1300, 6, 0.3)[1] + np.sin(3 * x[:, 0])
    first = fit(network, x[:80], y[:80], method="svi")
    warm, cold = (
        fit(network, x[:300], bent[:300], method="svi", init=init).predict(x[300:])
        for init in (first, None)
    )
    assert warm.log_prob(bent[300:]).mean() > cold.log_prob(bent[300:]).mean() - 0.1
