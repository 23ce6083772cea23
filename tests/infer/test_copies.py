import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import bayesnets as bn
from bayesnets.infer.copies import originals_of
from bayesnets.model.inputs import Batch
from tests.problems import seeded


def originals(x, y):
    return originals_of(Batch.of(torch.tensor(x), torch.tensor(y), torch.float64)).numpy()


@given(st.integers(0, 10_000), st.sampled_from(["measured", "rounded", "flags"]))
def test_a_resampled_table_is_traced_to_its_rows(seed, kind):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(50, 30)), rng.integers(2, size=50)
    x = {"measured": x[:, :1], "rounded": x[:, :8].round(1), "flags": np.sign(x)}[kind]
    taken = rng.integers(50, size=120)
    assert adjusted_rand_score(taken, originals(x[taken], y[taken])) == 1


@given(st.integers(0, 10_000), st.integers(1, 5))
def test_equal_answers_to_a_few_questions_are_separate_rows(seed, questions):
    rng = np.random.default_rng(seed)
    x = rng.integers(3, size=(200, questions)).astype(float)
    y = rng.random(200) < 0.2 + 0.3 * x[:, 0]
    assert len(set(originals(x, y))) == 200


def cells(rows, purity):
    """Two factors of four levels, whose cells each favour a class that no smooth rule gives."""
    rng = np.random.default_rng(0)
    levels = rng.integers(4, size=(rows, 2))
    truth = np.where(levels.sum(1) % 2, purity, 1 - purity)
    return np.eye(4)[levels].reshape(rows, 8), (rng.random(rows) < truth).astype(int), truth


@pytest.mark.parametrize("purity", [0.85, 1.0])
def test_a_table_of_factors_is_learned_cell_by_cell(purity):
    x, y, truth = cells(300, purity)
    model = bn.BNN(seeded(bn.nn.MLP, 8, (32, 32), 1), bn.nn.Bernoulli())
    quiet = warnings.catch_warnings(action="error", category=bn.errors.ConvergenceWarning)
    with pytest.warns(match="separable") if purity == 1 else quiet:
        probs = bn.fit(model, x, y, method="ensemble", seed=0).predict(x).probs[:, 1]
    assert np.abs(probs - truth).mean() < 0.13  # a constant is off by 0.35 or more


def test_a_flat_fit_of_a_table_of_factors_is_noticed():
    x, y, _ = cells(300, 0.85)
    net = seeded(bn.nn.MLP, 8, (32, 32), 1)
    model = bn.BNN(net, bn.nn.Bernoulli(), bn.nn.NormalPrior(0.01))
    with pytest.warns(bn.errors.ConvergenceWarning, match="little better than a constant"):
        bn.fit(model, x, y, method="map", seed=0, progress=False)
