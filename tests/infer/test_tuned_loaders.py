import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.utils.data import DataLoader, TensorDataset, default_collate

import bayesnets as bn
from tests.problems import fit, seeded


def rows_of(x, y):
    return TensorDataset(torch.tensor(x).float(), torch.tensor(y).float())


def model(columns, likelihood):
    return bn.BNN(seeded(bn.nn.MLP, columns, (50,), 1, activation="relu"), likelihood)


def regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1150, 5))
    signal = np.tanh(x[:, 0] + x[:, 1]) + 0.3 * x[:, 2]
    return x, signal + 0.4 * rng.normal(size=1150), signal


@pytest.mark.parametrize("name", ["ensemble", "svi", "auto"])
def test_a_shuffled_loader_of_few_rows_keeps_its_noise(name):
    x, y, signal = regression()
    loader = DataLoader(rows_of(x[:150], y[:150]), batch_size=32, shuffle=True)
    posterior = fit(model(5, bn.nn.Gaussian()), loader, method=name)
    score = posterior.predict(x[150:]).log_prob(y[150:]).mean()
    assert score > stats.norm.logpdf(y, signal, 0.4).mean() - 0.25
    assert "data_weight" in posterior.info


def test_a_langevin_chain_takes_such_a_loader_as_it_takes_its_rows():
    x, y, _ = (part[:150] for part in regression())
    rows, chains = rows_of(x, y), bn.infer.SGHMC(batch_size=32)
    theirs = fit(model(5, bn.nn.Gaussian()), *rows.tensors, method=chains)
    ours = fit(model(5, bn.nn.Gaussian()), DataLoader(rows, batch_size=32), method="sghmc")
    np.testing.assert_allclose(ours.predict(x).mean, theirs.predict(x).mean, atol=1e-3)


def test_a_loader_of_few_labels_is_as_good_as_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3200, 8))
    y = rng.random(3200) < stats.logistic.cdf(x[:, 0] + 0.7 * x[:, 1] - 1.5)
    loader = DataLoader(rows_of(x[:200], y[:200]), batch_size=32, shuffle=True)
    pred = fit(model(8, bn.nn.Bernoulli()), loader).predict(x[200:])
    peer = LogisticRegression(C=0.3).fit(x[:200], y[:200])
    assert -pred.log_prob(y[200:]).mean() < 1.05 * log_loss(y[200:], peer.predict_proba(x[200:]))


@pytest.mark.parametrize(
    "noise",
    [torch.randn_like, lambda like: torch.tensor(np.random.normal(size=like.shape)).float()],  # noqa: NPY002
)
def test_a_loader_that_augments_is_read_in_every_epoch(noise):
    x, y, _ = regression()
    served = []

    def jittered(rows):
        inputs, targets = default_collate(rows)
        served.append(len(targets))
        return inputs + 0.3 * noise(inputs), targets

    loader = DataLoader(rows_of(x[:100], y[:100]), batch_size=50, collate_fn=jittered)
    posterior = fit(model(5, bn.nn.Gaussian()), loader, method=bn.infer.Laplace(steps=600))
    assert "data_weight" not in posterior.info
    assert len(served) > 600


def test_rows_that_depend_on_their_batch_are_not_frozen_in_sorted_batches():
    x, y, signal = regression()
    order = np.argsort(x[:512, 0])

    def centred(rows):
        inputs, targets = default_collate(rows)
        return inputs - inputs.mean(0), targets

    loader = DataLoader(rows_of(x[order], y[order]), 128, shuffle=True, collate_fn=centred)
    short = bn.infer.Laplace(steps=600)
    posterior = fit(model(5, bn.nn.Gaussian()), loader, method=short)
    assert np.std(posterior.predict(x[512:]).mean - signal[512:]) < 0.25
