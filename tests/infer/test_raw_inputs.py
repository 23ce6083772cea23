"""A network's inputs in their own units, where the user has not asked for them to be rescaled."""

import numpy as np
import pytest
import torch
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


class WithLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels, self.rest = nn.Embedding(4, 2), bn.nn.MLP(7, (32,), 2)

    def forward(self, x):
        return self.rest(torch.cat([x["numbers"], self.levels(x["level"])], 1))


@pytest.mark.parametrize(("unit", "said"), [(5000, "Column 1 of"), (0.005, "along column 1")])
def test_numbers_beside_an_embedding_are_judged_too(unit, said):
    numbers, y = (values[:ROWS] for values in table(1, unit))
    x = {"numbers": numbers, "level": np.arange(ROWS) % 4}
    model = bn.BNN(seeded(WithLevels), bn.nn.Categorical())
    with pytest.warns(bn.errors.ConvergenceWarning, match=said):
        bn.fit(model, x, y, method="swag", seed=0, progress=False)
    fit(model, x, y, method="swag", rescale=True)


def test_so_are_those_that_a_convolution_reads():
    x, y = (values[:ROWS] for values in table(3, origin=1000))
    layers = seeded(lambda: (nn.Conv1d(1, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)))
    model = bn.BNN(nn.Sequential(*layers), bn.nn.Categorical())
    with pytest.warns(bn.errors.ConvergenceWarning, match="Column 3 of"):
        bn.fit(model, x[:, None], y, method=bn.infer.MAP(steps=300), seed=0, progress=False)


class StepsFirst(nn.Module):
    """An LSTM in torch's default layout, beside an embedding."""

    def __init__(self):
        super().__init__()
        self.cell, self.group, self.head = nn.LSTM(1, 4), nn.Embedding(3, 2), nn.Linear(6, 1)

    def forward(self, x):
        states, _ = self.cell(x["window"].transpose(0, 1))
        return self.head(torch.cat([states[-1], self.group(x["group"])], 1))


@pytest.mark.parametrize(("unit", "said"), [(1e4, "values of about"), (0.01, "along column 31")])
def test_a_recurrent_layer_may_have_its_steps_first(unit, said):
    rng = np.random.default_rng(0)
    window = rng.normal(size=(100, 32, 1))  # as many steps as the rows that are probed
    x = {"window": unit * window, "group": rng.integers(3, size=100)}
    model, y = bn.BNN(seeded(StepsFirst), bn.nn.Gaussian()), window[:, -1, 0]
    with pytest.raises(bn.errors.ConvergenceWarning, match=said):
        fit(model, x, y, method=bn.infer.MAP(steps=300))


class OfItems(nn.Module):
    """Its first layer reads 32 items' features, or sparse rows."""

    def __init__(self, is_sparse):
        super().__init__()
        self.is_sparse, self.net = is_sparse, bn.nn.MLP(4, (8,), 1)
        self.register_buffer("features", 0.15 * torch.randn(32, 4))

    def forward(self, item):
        if self.is_sparse:
            return self.net(self.features[item].to_sparse())
        return self.net(self.features)[item]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_layers_that_read_no_dense_rows_are_passed_over(is_sparse):
    rng = np.random.default_rng(0)
    item, y = rng.integers(32, size=100), 1 + rng.normal(size=100)
    model = bn.BNN(seeded(OfItems, is_sparse), bn.nn.Gaussian())
    posterior = fit(model, item, y, method=bn.infer.MAP(steps=300), engine="eager")
    assert posterior.predict(item).mean.mean() == pytest.approx(y.mean(), abs=0.1)
