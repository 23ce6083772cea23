import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import inspection

import bayesnets as bn
from bayesnets.plots import partial_dependence

AWKWARD = r"_$\cost$"  # as mathtext this cannot be drawn
RNG = np.random.default_rng(0)
X = RNG.normal(1, 2, (60, 3))
WEIGHTS = RNG.normal(size=(100, 3, 3))
BRIEF = bn.infer.Ensemble(members=2, steps=20)


@pytest.fixture(autouse=True)
def drawn():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def linear(weights, likelihood=None):
    net = torch.nn.Linear(*weights.shape[:0:-1], bias=False)
    model = bn.BNN(net, likelihood or bn.nn.Gaussian(scale=7.0))
    return bn.Posterior.from_draws(model, {"weight": weights})


def band_of(ax):
    """Give the lower and upper edges of the first band, or of the first whiskers."""
    corners = np.concatenate([path.vertices for path in ax.collections[0].get_paths()])
    return pd.Series(corners[:, 1]).groupby(corners[:, 0]).agg(["min", "max"]).to_numpy().T


def texts(artists):
    return [text.get_text() for text in artists]


def test_a_linear_model_has_the_band_of_its_gaussian_posterior():
    mean, covariance = np.array([1.0, -2.0, 0.5]), 0.1 * np.eye(3) + 0.05
    weights = stats.qmc.MultivariateNormalQMC(mean, covariance, seed=0).random(2048)
    ax = partial_dependence(linear(weights[:, None]), X, 1, grid=5, level=0.8, draws=2048)
    grid, curve = ax.lines[0].get_data()
    assert_allclose(grid, np.linspace(*np.quantile(X[:, 1], [0.025, 0.975]), 5))
    typical = np.where([False, True, False], grid[:, None], X.mean(0))
    spread = np.sqrt(np.einsum("gi,ij,gj->g", typical, covariance, typical))
    assert_allclose(curve, typical @ mean, atol=0.01)
    assert_allclose((band_of(ax) - curve) / spread, [[-1.2816] * 5, [1.2816] * 5], atol=0.04)


@pytest.mark.parametrize(
    ("form", "column", "name"),
    [
        (np.ndarray.tolist, -1, "x[2]"),
        (torch.tensor, 2, "x[2]"),
        (lambda x: pd.DataFrame(x, 7 - np.arange(60), ["a", "b", AWKWARD]), AWKWARD, AWKWARD),
        (lambda x: pd.DataFrame(x, columns=[2, 1, 0]), 0, "0"),
        (lambda x: pl.DataFrame(x, ["a", "b", "c"]), 2, "c"),
    ],
)
def test_whole_numbers_in_any_container_can_be_set_to_a_fraction(form, column, name):
    whole, w = X.round().astype(int), WEIGHTS[:, 0].mean(0)
    ax = partial_dependence(linear(WEIGHTS[:, :1]), x := form(whole), column, grid=[1.5, 0.25])
    expected = whole.mean(0)[:2] @ w[:2] + w[2] * np.array([0.25, 1.5])
    assert_allclose(ax.lines[0].get_ydata(), expected, atol=1e-5)
    assert ax.get_xlabel() == name
    assert (np.asarray(x) == X.round()).all()


def test_an_ensembles_band_is_students():
    slopes = WEIGHTS[:5, 0, 0]
    ax = partial_dependence(linear(WEIGHTS[:5, :1]), 0 * X, 0, grid=[0, 1])
    expected = stats.t.interval(0.9, 4, slopes.mean(), slopes.std(ddof=1) * np.sqrt(1.2))
    assert_allclose(band_of(ax)[:, 1], expected, atol=1e-5)


def test_a_dict_gives_its_tables_columns_and_its_groups():
    def model(x, y=None):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        mean = effect[x["group"]] * x["features"][:, 1]
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    effect, x = WEIGHTS[:, 0], {"features": X, "group": np.arange(60) % 3}
    posterior = bn.Posterior.from_draws(model, {"effect": effect})
    ax = partial_dependence(posterior, x, "group")
    assert ax.lines[0].get_linestyle() == "None"
    assert texts(ax.get_xticklabels()) == ["0", "1", "2"]
    assert_allclose(band_of(ax), np.quantile(effect * X[:, 1].mean(), [0.05, 0.95], 0), atol=1e-5)
    ax = partial_dependence(posterior, x, ("features", 1), grid=[0, 2])
    assert_allclose(ax.lines[0].get_ydata(), [0, 2 * effect.mean()], atol=1e-5)
    with pytest.raises(ValueError, match=r"column=\('features', 0\)"):
        partial_dependence(posterior, x, "features")


def test_classes_and_outputs_are_drawn_together_or_chosen():
    logits = np.einsum("dci,ri->drc", WEIGHTS, np.where([True, False, False], 2.0, X))
    for likelihood, kind, values in [
        (bn.nn.Categorical(), "class", special.softmax(logits, -1)),
        (bn.nn.Bernoulli(), "output", special.expit(logits)),
        (None, "output", logits),
    ]:
        posterior = linear(WEIGHTS, likelihood)
        ax = partial_dependence(posterior, X, 0, grid=[0, 2])
        assert_allclose([line.get_ydata()[1] for line in ax.lines], values.mean((0, 1)), atol=1e-5)
        ax = partial_dependence(posterior, X, 0, grid=[0, 2], output=2)
        assert texts(ax.get_legend().get_texts())[0] == f"{kind} 2"
        assert_allclose(band_of(ax)[1, 1], np.quantile(values[..., 2].mean(1), 0.95), atol=1e-5)


@pytest.fixture(scope="module")
def table():
    towns = np.array([AWKWARD, "hill", "port"])[np.arange(60) % 3]
    days = pd.date_range("2020-01-01", periods=60)
    return pd.DataFrame({"size": X[:, 0], "town": towns, "day": days, "let": X[:, 1] > 1})


@pytest.mark.filterwarnings("ignore::bayesnets.errors.ConvergenceWarning")
@pytest.mark.parametrize("estimator", [bn.BayesianRegressor, bn.BayesianClassifier])
def test_an_estimators_curves_are_scikit_learns(estimator, table):
    y = 100 + 10 * X[:, 0] + 20 * (table["town"] == "port")
    y = np.where(y > 115, "yes", "no") if estimator is bn.BayesianClassifier else y
    fitted = estimator(BRIEF, network=(4,), engine="eager", random_state=0).fit(table, y)
    for column in ("size", "town"):
        options = {"grid_resolution": 4, "percentiles": (0, 1), "categorical_features": [1, 3]}
        theirs = inspection.partial_dependence(fitted, table, [column], **options)
        grid = theirs["grid_values"][0] if column == "size" else 25
        ax = partial_dependence(fitted, table, column, grid=grid)
        assert_allclose(ax.lines[0].get_ydata(), theirs["average"][0], rtol=1e-6)
    assert texts(ax.get_xticklabels()) == [AWKWARD, "hill", "port"]

    # scikit-learn 1.6 mistakes a grid of two points for two classes, so the flag is averaged here.
    predict = getattr(fitted, "predict_proba", fitted.predict)
    outputs = [predict(table.assign(let=flag)).reshape(len(y), -1) for flag in (False, True)]
    means = [output[:, -1].mean() for output in outputs]
    assert_allclose(partial_dependence(fitted, table, "let").lines[0].get_ydata(), means, rtol=1e-6)

    declared = table.astype({"town": pd.CategoricalDtype(["port", "hill", "unused", AWKWARD])})
    again = partial_dependence(fitted, declared, "town").lines[0].get_ydata()
    assert_allclose(again, theirs["average"][0][::-1], rtol=1e-6)
    polars = pl.DataFrame({name: column.tolist() for name, column in table.items()})
    for frame in (table, polars, polars.cast({"day": pl.Date})):
        days, curve = partial_dependence(fitted, frame, "day", grid=3).lines[0].get_data()
        found = fitted.predict_dist(table.assign(day=days[1]))
        assert curve[1] == pytest.approx(
            found.mean.mean() if found.labels is None else found.probs[:, 1].mean()
        )


def test_the_work_is_bounded_and_the_axis_says_so(monkeypatch):
    predict, sizes = bn.Posterior.predict, []

    def counted(self, x, **options):
        sizes.append((pred := predict(self, x, **options)).draw_means.shape)
        return pred

    monkeypatch.setattr(bn.Posterior, "predict", counted)
    ax = partial_dependence(linear(WEIGHTS[:, :1]), X, 0, grid=3, rows=20, draws=10)
    assert sizes == [(10, 20)] * 3
    assert ax.get_ylabel().endswith("20 of 60 rows")


def test_whole_numbers_stay_among_those_that_were_seen():
    x = X.round().astype(int)
    x[:, 0] = np.arange(60) // 2 * 7
    grid = partial_dependence(linear(WEIGHTS[:, :1]), x, 0, grid=4).lines[0].get_xdata()
    assert grid.tolist() == [0, 70, 133, 203]


def test_one_draw_has_no_band():
    assert not partial_dependence(linear(WEIGHTS[:1, :1]), X, 0, grid=2).collections


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "age"}, "no column 'age'"),
        ({"column": 3}, "no column 3"),
        ({"output": 5}, r"one output.*\[0, 1, 2\], not 5"),
        ({"grid": [0.0, np.nan]}, "grid must"),
        ({"grid": 1}, "grid"),
        ({"level": 90}, "level"),
        ({"x": X[:0]}, "at least one row"),
        ({"x": X[..., None]}, "table"),
        ({"fitted": bn.BayesianRegressor()}, "a fitted BayesianRegressor"),
    ],
)
def test_bad_input_is_named_before_a_figure_opens(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        partial_dependence(**{"fitted": linear(WEIGHTS), "x": X, "column": 0} | options)
    assert not plt.get_fignums()
