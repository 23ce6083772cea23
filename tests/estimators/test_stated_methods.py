"""A regressor that is given one of the fast methods is tuned, as ``bn.fit`` would tune it."""

import numpy as np
import pytest
from scipy import stats

import bayesnets as bn


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("method", ["ensemble", "laplace", "svi"])
def test_the_noise_neither_collapses_nor_takes_over(method, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1120, 6))
    signal = np.sin(x[:, 0]) + 0.5 * x[:, 1]
    y = 100 + 10 * (signal + 0.3 * rng.normal(size=1120))
    regressor = bn.BayesianRegressor(method=method, random_state=0).fit(x[:120], y[:120])
    pred, best = regressor.predict_dist(x[120:]), stats.norm.logpdf(y, 100 + 10 * signal, 3)
    assert pred.log_prob(y[120:]).mean() > best[120:].mean() - 0.3
    assert 0.83 < bn.analysis.interval_coverage(pred, y[120:]) < 0.98

    regressor.save(tmp_path / "regressor.nc")
    loaded = bn.BayesianRegressor.load(tmp_path / "regressor.nc")
    np.testing.assert_allclose(loaded.predict(x[120:]), pred.mean, rtol=1e-6)
