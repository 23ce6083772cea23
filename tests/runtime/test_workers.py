from contextlib import ExitStack

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from distributed import Client

from bayesnets.process import LOCK
from bayesnets.runtime import workers
from tests.problems import brief, fit, wavy

X, Y = wavy(20)


@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading", "sequential", "dask"])
def test_every_backend_gives_the_same_draws_of_a_local_model(backend):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    def draws():
        runs = [("ensemble", "compiled"), ("hmc", "eager")]
        return [fit(model, X, Y, method=brief(name), engine=e).draws["w"] for name, e in runs]

    here = draws()  # JAX has now started, so a forked worker would hang in it
    with ExitStack() as stack:
        if backend == "dask":  # whose workers are threads of this process
            options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
            stack.enter_context(Client(processes=False, n_workers=1, protocol="tcp://", **options))
        stack.enter_context(joblib.parallel_config(backend=backend, n_jobs=2))
        for found, expected in zip(draws(), here, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_waiting_frees_the_lock_however_often_it_was_taken(depth):
    with ExitStack() as stack:
        for _ in range(depth):
            stack.enter_context(LOCK)
        with workers._waiting(), pytest.raises(RuntimeError):
            LOCK.release()
    with pytest.raises(RuntimeError):
        LOCK.release()
