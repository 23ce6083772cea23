"""Both engines' statistics, against what they must be for a standard normal target."""

import numpy as np
import pytest
import torch

from bayesnets.runtime.hamiltonian import Kernel, NumPyroStepper, PyroStepper
from bayesnets.runtime.loop import joined
from bayesnets.runtime.seeds import Seed

NAMES = ["theta", "lp", "energy", "step_size", "n_steps", "acceptance_rate", "diverging"]
SIZE, WARMUP = 4, 40


def sample(stepper, draws, **settings):
    kernel = Kernel(WARMUP, 0.7, False, **settings)
    start = torch.ones(SIZE, dtype=torch.float64)
    chains = stepper(lambda theta: theta.square().sum() / 2, [start], kernel, [Seed(0)])
    records = chains.advance(0, WARMUP + draws, [])[0]
    assert sorted(records) == sorted(NAMES)
    return {name: record[0, WARMUP:].numpy() for name, record in records.items()}


@pytest.mark.parametrize("stepper", [PyroStepper, NumPyroStepper])
@pytest.mark.parametrize("settings", [{"leapfrogs": 1}, {"max_tree_depth": 1}])
def test_one_leapfrog_step_has_the_energy_and_acceptance_of_its_closed_form(stepper, settings):
    """Warm-up is too short here to learn a mass, so two positions give both momenta."""
    kernel, start = Kernel(10, 0.7, False, **settings), torch.ones(SIZE, dtype=torch.float64)
    chains = stepper(lambda theta: theta.square().sum() / 2, [start], kernel, [Seed(0)])
    found = {n: r[0, 10:].numpy() for n, r in chains.advance(0, 60, [])[0].items()}
    before, after, step = found["theta"][:-1], found["theta"][1:], found["step_size"][1:, None]
    moved, halfway = (before != after).any(1), (after - before) / step
    first = (before**2 + (halfway + step * before / 2) ** 2).sum(1) / 2
    last = (after**2 + (halfway - step * after / 2) ** 2).sum(1) / 2
    assert 10 < moved.sum() < 49
    np.testing.assert_allclose(found["energy"][1:][moved], last[moved], rtol=1e-6)
    acceptance = np.exp(first - last).clip(max=1)
    np.testing.assert_allclose(found["acceptance_rate"][1:][moved], acceptance[moved], rtol=1e-6)
    np.testing.assert_allclose(found["lp"], -(found["theta"] ** 2).sum(1) / 2)
    assert (found["n_steps"] == 1).all()


@pytest.mark.parametrize("stepper", [PyroStepper, NumPyroStepper])
def test_whole_trees_have_the_kinetic_energy_of_a_standard_normal(stepper):
    found = sample(stepper, 300, max_tree_depth=3)
    kinetic = found["energy"] + found["lp"]
    assert kinetic.min() > 0
    assert (kinetic.mean(), kinetic.var()) == pytest.approx((SIZE / 2, SIZE / 2), rel=0.3)
    assert 0.6 < found["acceptance_rate"].mean() < 0.97
    assert len(set(found["step_size"])) == 1
    assert set(found["n_steps"]) <= set(range(1, 8))
    assert not found["diverging"].any()


def test_steps_from_a_checkpoint_without_energies_have_none():
    old, new = {"lp": torch.zeros(1, 2)}, {"lp": torch.zeros(1, 1), "energy": torch.ones(1, 1)}
    np.testing.assert_equal(joined([old, new])["energy"].numpy(), [[np.nan, np.nan, 1]])
