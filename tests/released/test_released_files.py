"""Files that a release saved open whole, and answer as they did then."""

import json
from pathlib import Path

import numpy as np
import pytest

import bayesnets as bn
from bayesnets.infer.method import METHODS
from tests.problems import small_bnn
from tests.released.catalogue import ENTRIES, X, answer_of

FIRST = Path(__file__).parent / "v1"
ANSWERS = json.loads((FIRST / "answers.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_a_file_of_format_1_answers_as_it_did(name):
    found = answer_of(name, ENTRIES[name].read(FIRST / f"{name}.nc"))
    np.testing.assert_allclose(found, ANSWERS[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["nuts", "compact-laplace", "dropout"])
def test_a_trained_posterior_of_format_1_gives_its_intervals(name):
    posterior = bn.Posterior.load(FIRST / f"{name}-v1.nc", small_bnn())
    expected = np.loadtxt(FIRST / f"{name}-v1.txt")
    np.testing.assert_allclose(posterior.predict(X[:3]).interval(0.9), expected, atol=1e-4)


def test_the_catalogue_has_every_method():
    kinds = ("posterior", "checkpoint")
    assert {f"{kind}-{name}" for kind in kinds for name in METHODS} <= set(ENTRIES)
