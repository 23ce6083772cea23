"""Settings for the tests, and for the examples in docstrings."""

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("Agg")
torch.set_num_threads(1)  # the tests are small, and run side by side
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Give each test the same initial weights, whatever ran before it."""
    torch.manual_seed(0)
