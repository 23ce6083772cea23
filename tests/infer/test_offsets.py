"""Under ``rescale=True``, an input that joins the output with no weight keeps its meaning."""

import numpy as np
import pytest
import torch
from torch import nn

import bayesnets as bn

ROWS = 400
BRIEF = bn.infer.MAP(steps=1)


class Network(nn.Module):
    def __init__(self, formula, inputs=1, outputs=1):
        super().__init__()
        self.layer, self.formula = nn.Linear(inputs, outputs), formula

    def forward(self, x):
        return self.formula(self.layer, x)


def fitted(net, likelihood, x, y, method="map"):
    return bn.fit(bn.BNN(net, likelihood), x, y, method=method, rescale=True, seed=0)


@pytest.mark.parametrize("is_logged_inside", [False, True])
def test_counts_stay_proportional_to_exposure(is_logged_inside):
    def rows(age, exposure):
        if is_logged_inside:
            return {"age": age[:, None], "exposure": exposure}
        return np.c_[age, np.log(exposure)]

    def formula(layer, x):
        if is_logged_inside:
            return layer(x["age"])[:, 0] + x["exposure"].log()
        return layer(x[:, :1])[:, 0] + x[:, 1]

    random = np.random.default_rng(0)
    age, exposure = random.uniform(18, 80, ROWS), random.uniform(0.5, 1, ROWS)
    y = random.poisson(exposure * np.exp(3 - 0.01 * age))
    posterior = fitted(Network(formula), bn.nn.Poisson(), rows(age, exposure), y)
    new = np.array([0.5, 1.0, 4.0])
    mean = posterior.predict(rows(np.full(3, 50.0), new)).mean
    np.testing.assert_allclose(mean, new * np.exp(2.5), rtol=0.04)
    np.testing.assert_allclose(mean / mean[1], new, rtol=1e-4)


@pytest.mark.parametrize("targets", [1, 2])
def test_a_regression_adds_its_baseline_as_it_is(targets):
    random = np.random.default_rng(0)
    z, base = random.normal(50, 10, (ROWS, 1)), random.normal(1000, 20, (ROWS, targets))
    truth = base + z * [8.0, 1.0][:targets]
    net = Network(lambda layer, x: layer(x["z"]) + x["base"], outputs=targets)
    y = truth + random.normal(size=truth.shape)
    posterior = fitted(net, bn.nn.Gaussian(), {"z": z, "base": base}, y)
    mean = posterior.predict({"z": z, "base": base + 100}).mean
    np.testing.assert_allclose(mean.reshape(truth.shape), truth + 100, atol=0.6)


def test_any_other_formula_beside_rescaled_targets_warns():
    x = np.random.default_rng(0).uniform(1, 2, (ROWS, 2))
    net = Network(lambda layer, x: layer(x[:, :1]) + x[:, 1:].square())
    with pytest.warns(UserWarning, match=r"standardises the columns \[1\] of x"):
        fitted(net, bn.nn.Gaussian(), x, x.sum(1), BRIEF)


FROZEN = nn.Linear(2, 1).requires_grad_(False)


@pytest.mark.parametrize(
    ("formula", "likelihood"),
    [
        (lambda layer, x: x[:, 1:] + layer(x), bn.nn.Gaussian()),
        (lambda layer, x: layer(x + x.tanh()), bn.nn.Poisson()),
        (lambda layer, x: layer(x) * x[:, 1:], bn.nn.Poisson()),
        (lambda layer, x: layer(x) + FROZEN(x), bn.nn.Poisson()),
    ],
)
def test_other_inputs_are_standardised(formula, likelihood):
    x = np.random.default_rng(0).normal(100, 20, (ROWS, 2))
    net = Network(formula, inputs=2)
    net.frozen = FROZEN
    torch.nn.init.zeros_(net.layer.weight)
    unit = fitted(net, likelihood, x, np.arange(ROWS) % 3, BRIEF).info["units"]["x"][""]
    np.testing.assert_allclose([unit["shift"], unit["scale"]], [x.mean(0), x.std(0)])
