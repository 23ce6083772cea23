import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as splitters
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from bayesnets.analysis import CrossConformal
from tests.analysis.conformal.cases import inside

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y = X.sum(axis=1) + RNG.normal(size=30)
GROUPS = RNG.permutation(np.arange(30) % 10)


def linear(x, y):
    return LinearRegression().fit(x, y)


class Given:
    def __init__(self, *splits):
        self.splits = splits

    def split(self, x, y=None, groups=None):
        return iter(self.splits)


def by_definition(splits):
    """CV+ at level 0.8 for the first three rows, with each row's first test."""
    ends = {}
    for train, test in splits:
        fitted = linear(X[train], Y[train]).predict(X)
        for row in test:
            ends.setdefault(row, fitted[:3] + np.abs(Y - fitted)[row] * np.array([[-1], [1]]))
    lowers, uppers = np.sort(list(ends.values()), axis=0).swapaxes(0, 1)
    k = math.ceil(4 * (len(ends) + 1) / 5)
    return lowers[-k], uppers[k - 1]


def test_groups_restore_coverage_for_new_subjects():
    rng = np.random.default_rng(0)

    def subjects(count):
        group = np.arange(count).repeat(8)
        x = rng.normal(size=(count, 2))[group] + 0.001 * rng.normal(size=(len(group), 2))
        return x, rng.normal(size=count)[group] + 0.05 * rng.normal(size=len(group)), group

    (x, y, group), (new, truth, _) = subjects(150), subjects(500)
    conformal = CrossConformal(lambda x, y: KNeighborsRegressor(3).fit(x, y), folds=5)
    assert inside(conformal.fit(x, y).predict(new), truth).mean() < 0.3
    assert 0.85 < inside(conformal.fit(x, y, groups=group).predict(new), truth).mean() < 0.96


@pytest.mark.parametrize(("folds", "count"), [(4, 4), ("jackknife", 10)])
def test_a_group_stays_in_one_fold(folds, count):
    names = pd.Series([f"site {n}" for n in GROUPS], index=np.arange(30)[::-1])
    conformal = CrossConformal(linear, 0.8, folds=folds).fit(X, Y, groups=names)
    assert len(set(zip(GROUPS, conformal.folds_, strict=True))) == 10
    assert len(conformal.models_) == count
    splits = splitters.PredefinedSplit(conformal.folds_).split()
    assert_allclose(conformal.predict(X[:3]), by_definition(splits))


@pytest.mark.parametrize(
    ("splitter", "groups"),
    [
        (splitters.KFold(4, shuffle=True, random_state=0), None),
        (splitters.LeaveOneOut(), None),
        (splitters.GroupKFold(3), GROUPS),
        (splitters.LeaveOneGroupOut(), GROUPS),
    ],
)
def test_a_sound_splitter_is_followed_quietly_and_survives_a_file(splitter, groups, tmp_path):
    conformal = CrossConformal(linear, 0.8, folds=splitter).fit(X, Y, groups=groups)
    conformal.save(tmp_path / "cross.nc")
    loaded = CrossConformal.load(tmp_path / "cross.nc", conformal.models_)
    assert_allclose(loaded.predict(X[:3]), by_definition(splitter.split(X, Y, groups)))


def test_splitters_see_the_labels_and_may_keep_groups_whole_unasked():
    labels = np.where(np.arange(30) < 9, "rare", "usual")
    conformal = CrossConformal(
        lambda x, y: LogisticRegression().fit(x, y), folds=splitters.StratifiedKFold(3)
    )
    assert np.bincount(conformal.fit(X, labels).folds_[:9]).tolist() == [3, 3, 3]
    conformal = CrossConformal(linear, folds=splitters.PredefinedSplit(GROUPS % 3))
    assert_array_equal(conformal.fit(X, Y, groups=GROUPS).folds_, GROUPS % 3)


@pytest.mark.parametrize(
    ("splitter", "message"),
    [
        (splitters.TimeSeriesSplit(4), "only on earlier rows.*AdaptiveConformal"),
        (splitters.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0), "more than once"),
        (splitters.ShuffleSplit(3, test_size=0.3, random_state=0), "more than once.*never tests"),
        (splitters.PredefinedSplit(np.arange(30) % 3 - 1), "never tests 10 of the 30"),
        (Given((np.r_[17:30], np.r_[:15]), (np.r_[:13], np.r_[15:30])), "fewer than all"),
    ],
)
def test_a_splitter_that_voids_the_guarantee_says_so(splitter, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        conformal = CrossConformal(linear, 0.8, folds=splitter).fit(X, Y)
    conformal.save(tmp_path / "cross.nc")
    loaded = CrossConformal.load(tmp_path / "cross.nc", conformal.models_)
    assert_allclose(loaded.predict(X[:3]), by_definition(splitter.split(X)))


def test_few_groups_warn():
    with pytest.warns(UserWarning, match="5 groups are too few to back level 0.9"):
        CrossConformal(linear, folds=5).fit(X, Y, groups=GROUPS % 5)


@pytest.mark.parametrize(
    ("folds", "groups", "message"),
    [
        (splitters.KFold(3), GROUPS, "KFold splits group 0"),
        (splitters.GroupKFold(3), None, "groups"),
        (Given((np.r_[:20], np.r_[19:30])), None, "both fits on and tests row 19"),
        (splitters.PredefinedSplit([0] * 30), None, "no rows to fit on"),
        (splitters.PredefinedSplit([-1] * 30), None, "tests no rows"),
        (11, GROUPS, r"10 group\(s\) cannot fill 11 folds"),
        (3, GROUPS[1:], "groups has shape"),
        (splitters.KFold, None, "folds must be"),
    ],
)
def test_unsound_folds_are_refused_before_any_training(folds, groups, message):
    with pytest.raises(ValueError, match=message):
        CrossConformal(pytest.fail, folds=folds).fit(X, Y, groups=groups)
