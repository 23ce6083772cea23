import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.feature_selection import RFE
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from bayesnets.analysis import CrossConformal
from bayesnets.io import files
from tests.analysis.conformal.cases import gaussian
from tests.estimators.cases import regressor

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y = 10 + X.sum(axis=1) + RNG.normal(size=30)
NEW = 5 * X[:4]


def fitted(estimator, score="normalized", y=Y):
    return CrossConformal(lambda x, y: clone(estimator).fit(x, y), 0.8, score, folds=3).fit(X, y)


def by_hand(train, score="normalized"):
    return CrossConformal(train, 0.8, score, folds=3).fit(X, Y).predict(NEW)


def ridge(x, y):
    model = BayesianRidge().fit(x, y)
    return lambda new: gaussian(*model.predict(new, return_std=True))


@pytest.mark.parametrize("score", [None, "quantile"])
@pytest.mark.parametrize(
    "estimator",
    [
        BayesianRidge(),
        make_pipeline("passthrough", FunctionTransformer(np.negative), BayesianRidge()),
        GridSearchCV(make_pipeline(BayesianRidge()), {}, cv=2),
        RFE(BayesianRidge(), n_features_to_select=2),
        TransformedTargetRegressor(BayesianRidge(), func=np.negative, inverse_func=np.negative),
    ],
)
def test_a_spread_is_found_through_wrappers(estimator, score):
    assert_allclose(fitted(estimator, score).predict(NEW), by_hand(ridge, score))


def test_a_pipeline_hands_on_the_whole_predictive():
    def train(x, y):
        model = regressor(likelihood=None).fit(-x, y)
        return lambda new: model.predict_dist(-new)

    pipeline = make_pipeline(FunctionTransformer(np.negative), regressor(likelihood=None))
    assert_allclose(fitted(pipeline, "quantile").predict(NEW), by_hand(train, "quantile"))


def test_a_spread_of_logarithms_comes_back_in_the_target_s_units():
    def train(x, y):
        logs = ridge(x, np.log(y))
        return lambda new: gaussian(m := np.exp(logs(new).mean), m * np.sinh(logs(new).std))

    estimator = TransformedTargetRegressor(BayesianRidge(), func=np.log, inverse_func=np.exp)
    assert_allclose(fitted(estimator).predict(NEW), by_hand(train))


def test_each_output_gets_its_own_spread():
    bounds = fitted(MultiOutputRegressor(BayesianRidge()), y=np.c_[Y**2, Y]).predict(NEW)
    assert_allclose(np.array(bounds)[..., 1], by_hand(ridge))


def test_a_gaussian_process_answers_at_its_training_rows_and_widens_away_from_them():
    conformal = fitted(GaussianProcessRegressor(alpha=0, normalize_y=True, optimizer=None))
    with pytest.warns(UserWarning, match="variances smaller than 0"):
        near = np.diff(conformal.predict(X), axis=0)
    assert np.diff(conformal.predict(X + 50), axis=0).min() > near.max()


def test_a_wrapper_that_hands_on_options_is_asked():
    stack = StackingRegressor([("ridge", Ridge())], BayesianRidge(), cv=2)
    assert not np.allclose(fitted(stack).scores_, fitted(stack, "absolute").scores_)


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), Ridge()),
        TransformedTargetRegressor(Ridge()),
        StackingRegressor([("ridge", Ridge())], Ridge(), cv=2),
        VotingRegressor([("ridge", BayesianRidge())]),
    ],
)
def test_a_model_without_a_spread_says_so(estimator):
    with pytest.warns(UserWarning, match=f"this {type(estimator).__name__} has none"):
        assert_allclose(fitted(estimator).scores_, fitted(estimator, "absolute").scores_)


def test_a_file_is_read_in_the_units_of_its_scores(tmp_path):
    path, conformal = tmp_path / "cross.nc", fitted(BayesianRidge(), None)
    conformal.save(path)
    assert_allclose(CrossConformal.load(path, conformal.models_).predict(NEW), by_hand(ridge))

    # The first release scored such a model by its absolute error, under the default score.
    conformal = fitted(BayesianRidge(), "absolute")
    conformal.save(path)
    groups, header = files.read(path, "cross-conformal")
    del header["seeks_spread"]
    header["options"] |= {"score": None, "folds": 3}
    files.write(path, "cross-conformal", groups, header)
    loaded = CrossConformal.load(path, conformal.models_)
    assert_allclose(loaded.predict(NEW), conformal.predict(NEW))
