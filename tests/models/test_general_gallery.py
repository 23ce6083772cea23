"""The gallery's models that need more than rows find a simulated truth, with no warning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import spatial, stats

import bayesnets as bn
from models.autoencoder import Autoencoder
from models.hierarchical import hierarchical
from models.state_space import state_space
from models.survival import survival
from tests.models.test_gallery import GRID, MCLMC, holds, rms
from tests.problems import seeded

pytestmark = pytest.mark.filterwarnings(
    "error::bayesnets.errors.EagerFallbackWarning", "error::bayesnets.errors.ConvergenceWarning"
)
QUIET = {"seed": 0, "progress": False}


def test_survival_curves_are_found_though_many_lives_are_cut_short():
    def life(x):
        return stats.weibull_min(2, scale=np.exp(0.6 * np.sin(1.5 * x[:, 0])))

    rng = np.random.default_rng(0)
    x, left = rng.uniform(-2, 2, (600, 1)), rng.uniform(0.1, 2.5, 600)
    lives = life(x).rvs(random_state=rng)
    time, died = np.minimum(lives, left), lives < left
    assert died.mean() < 0.65
    posterior = bn.fit(survival, args=(x, time, died), method=MCLMC, **QUIET)
    assert rms(posterior.predict(args=(GRID,)).cdf(1.0) - life(GRID).cdf(1.0)) < 0.05
    assert posterior.draws["shape"].mean() == pytest.approx(2, rel=0.1)
    scores = posterior.predict(args=(x, time, died), draws=50).log_prob(time)
    assert rms(scores - np.where(died, life(x).logpdf(time), life(x).logsf(time))) < 0.2


def test_each_groups_curve_is_found_and_a_new_group_gets_their_scatter():
    rng = np.random.default_rng(0)
    height, level = 1 + 0.4 * rng.normal(size=16), 0.3 * rng.normal(size=16)

    def truth(x):
        return height[x["group"]] * np.tanh(1.5 * x["features"][:, 0]) + level[x["group"]]

    x = {"features": rng.uniform(-2, 2, (320, 1)), "group": np.arange(320) % 16}
    y = truth(x) + 0.2 * rng.normal(size=320)
    posterior = bn.fit(hierarchical(16), x, y, method=MCLMC, **QUIET)
    assert rms(posterior.predict(x).mean - truth(x)) < 0.09
    assert holds(posterior.draws["noise"], 0.2)
    everyone = {"features": np.full((16, 1), 1.5), "group": np.arange(16)}
    new = posterior.predict(everyone, redraw=["own"], draws=100)
    assert_allclose(new.mean, truth(everyone).mean(), atol=0.1)
    assert_allclose(new.std, np.hypot(truth(everyone).std(), 0.2), rtol=0.3)


def test_state_space_model_finds_the_dynamics_and_forecasts():
    rng = np.random.default_rng(0)
    x, level = rng.uniform(-2, 2, (320, 1)), np.zeros(320)
    for t in range(320):
        level[t] = 0.8 * level[t - 1] + 0.5 * np.sin(x[t, 0]) + 0.2 * rng.normal()
    y, seen = level + 0.3 * rng.normal(size=320), np.arange(320) < 300
    posterior = bn.fit(state_space, args=(x[:300], y[:300], seen[:300]), method=MCLMC, **QUIET)
    for name, truth in {"persistence": 0.8, "drift": 0.2, "noise": 0.3}.items():
        assert holds(posterior.draws[name], truth)
        assert posterior.draws[name].std() < 0.05
    pred = posterior.predict(args=(x, np.where(seen, y, 99), seen), sites=["level"], draws=100)
    assert rms((pred.sites["level"].mean(0) - level)[seen]) < 0.23  # the best filter has 0.19
    # Far ahead, the readings have faded, and the level's stationary spread is left.
    assert pred.std[-1] == pytest.approx(np.sqrt(0.2**2 / (1 - 0.8**2) + 0.3**2), rel=0.15)
    assert np.abs((y - pred.mean) / pred.std)[~seen].max() < 3.5


def test_autoencoder_finds_a_curve_and_each_rows_place_on_it():
    def curve(t):
        return np.c_[t, np.sin(t), np.cos(t), np.tanh(2 * t), 0.3 * t**2, -t]

    rng = np.random.default_rng(0)
    place = rng.normal(size=400)
    x = curve(place) + 0.1 * rng.normal(size=(400, 6))
    vae = seeded(Autoencoder, 6, 1)
    posterior = bn.fit(vae.model, args=(x,), method=bn.infer.SVI(guide=vae.guide), **QUIET)
    assert abs(stats.spearmanr(posterior.draws["code"].mean(0)[:, 0], place).statistic) > 0.99
    assert posterior.points["noise"] == pytest.approx(0.1, rel=0.15)
    assert rms(posterior.predict(args=(x,), redraw=()).mean - curve(place)) < 0.06
    invented = posterior.predict(args=(x,), draws=2).sample(seed=0)[0]
    distances = spatial.KDTree(curve(np.linspace(-4, 4, 800))).query(invented)[0]
    assert np.median(distances) < 0.3  # the noise alone gives 0.21
    assert_allclose(invented.std(0), x.std(0), rtol=0.25)
