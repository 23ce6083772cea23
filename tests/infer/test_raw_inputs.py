"""A network's inputs in their own units, where the user has not asked for them to be rescaled."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

import bayesnets as bn
from tests.problems import fit, seeded

ROWS = 250


def table(column=0, unit=1.0, origin=0.0):
    """Five columns, of which the first three decide the label."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS + 2000, 5))
    y = (rng.random(len(x)) < expit(2 * x[:, 0] - 2 * x[:, 1] + x[:, 2] ** 2 - 1)).astype(int)
    x[:, column] = origin + unit * x[:, column]
    return x, y


def classifier(*first):
    return bn.BNN(nn.Sequential(*first, seeded(bn.nn.MLP, 5, (32, 32), 2)), bn.nn.Categorical())


def loss(x, y, model=None, **options):
    posterior = fit(model or classifier(), x[:ROWS], y[:ROWS], method="laplace", **options)
    return -posterior.predict(x[ROWS:]).log_prob(y[ROWS:]).mean()


@pytest.fixture(scope="module")
def standard_loss():
    x, y = table()
    line = LogisticRegression().fit(x[:ROWS], y[:ROWS]).predict_proba(x[ROWS:])
    found = loss(x, y)
    assert found < 0.95 * log_loss(y[ROWS:], line)
    return found


@pytest.mark.parametrize("column", [0, 4])
def test_a_column_in_larger_units_takes_nothing_from_the_others(column, standard_loss):
    assert loss(*table(column, unit=30)) == pytest.approx(standard_loss, rel=0.03)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"column": 4, "unit": 5000}, r"Column 4 .* about \d.\d+e\+03"),
        ({"column": 2, "origin": 2000}, r"Column 2 .* about 2e\+03"),
        ({"column": 1, "unit": 0.005}, "misses a trend along column 1"),
    ],
)
def test_units_that_a_network_cannot_learn_from_are_named_and_the_cure_works(
    change, said, standard_loss
):
    x, y = table(**change)
    with pytest.warns(bn.errors.ConvergenceWarning, match=said + ".*rescale=True"):
        bn.fit(classifier(), x[:ROWS], y[:ROWS], method="laplace", seed=0, progress=False)
    assert loss(x, y, rescale=True) == pytest.approx(standard_loss, rel=0.03)


def test_a_faint_column_that_is_idle_raises_no_alarm(standard_loss):
    assert loss(*table(4, unit=0.005)) == pytest.approx(standard_loss, rel=0.03)


def test_nor_does_a_network_that_standardises_its_own_inputs(standard_loss):
    class Shrink(nn.Module):
        def forward(self, x):
            return x / 1000

    x, y = table()
    assert loss(1000 * x, y, classifier(Shrink())) == pytest.approx(standard_loss, rel=0.03)
