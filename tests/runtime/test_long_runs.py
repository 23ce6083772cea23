"""Checkpoints, interruptions, early stopping and workers."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster, WorkerPlugin
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.infer import MAP, SGHMC, Ensemble
from bayesnets.runtime import runner
from bayesnets.runtime.checkpoint import Checkpoint
from tests.problems import NAMES, brief, fit, seeded, small_bnn, wavy

X, Y = wavy(40)


def outcome(posterior):
    return posterior.predict(X).draw_means, posterior.history["loss"]


@pytest.fixture
def interrupt(monkeypatch):
    """Arrange for Ctrl-C in the middle of the n-th round from now, with rounds of one step."""
    monkeypatch.setattr(runner, "_ROUND_HERE", 0)
    monkeypatch.setattr("bayesnets.runtime.loop._ROUND_PER_OVERHEAD", 0)
    run_round, left = runner.run_round, [None]

    def counted(*args):
        progress = run_round(*args)
        left[0] = left[0] and left[0] - 1
        if left[0] == 0:
            left[0] = None
            raise KeyboardInterrupt
        return progress

    monkeypatch.setattr(runner, "run_round", counted)
    return lambda rounds: left.__setitem__(0, rounds)


CASES = [(name, "eager") for name in NAMES] + [("nuts", "compiled"), ("sghmc", "compiled")]


@pytest.mark.parametrize(("name", "engine"), CASES)
def test_a_run_interrupted_again_and_again_gives_the_unbroken_draws(
    name, engine, interrupt, tmp_path
):
    warmup = 22 if name == "nuts" else 4  # long enough to learn a mass matrix
    options = {"method": brief(name, batch_size=16, warmup=warmup), "engine": engine}
    unbroken, interruptions = fit(small_bnn(), X, Y, **options), 0
    while True:
        interrupt(11 if name == "nuts" else 5)
        try:
            resumed = fit(small_bnn(), X, Y, checkpoint=tmp_path / "run.nc", **options)
            break
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions
    np.testing.assert_equal(outcome(resumed), outcome(unbroken))


def test_ctrl_c_keeps_the_work_with_no_checkpoint_no_seed_and_a_loader(interrupt):
    loader = DataLoader(
        TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=16, shuffle=True
    )
    interrupt(5)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(small_bnn(), loader, method=MAP(steps=8), seed=None)
    path = re.search("checkpoint='(.*)'", caught.value.__notes__[0])[1]
    seed = Checkpoint(path, 1, None).seed
    interrupt(5)  # which would strike if the first four steps were taken again
    resumed = fit(small_bnn(), loader, method=MAP(steps=8), seed=None, checkpoint=path)
    interrupt(None)
    np.testing.assert_equal(
        outcome(resumed), outcome(fit(small_bnn(), loader, method=MAP(steps=8), seed=seed))
    )
    shutil.rmtree(os.path.dirname(path))


def test_a_killed_process_resumes_to_the_same_draws(tmp_path):
    path, method = tmp_path / "run.nc", SGHMC(chains=2, steps=600, warmup=500, draws=40, thin=600)
    script = f"""
import signal
from bayesnets.infer import SGHMC
from bayesnets.runtime import loop, runner
from tests.problems import fit, small_bnn, wavy

def fatal_round(stepper, callback, progress, end):
    if progress.step == 5000:  # which, of the fit's loops, only the sampler's reaches
        signal.raise_signal(signal.SIGKILL)
    return loop.run_round(stepper, callback, progress, min(end, 5000))

runner.run_round = fatal_round
fit(small_bnn(), *wavy(40), method={method!r}, checkpoint={str(path)!r}, checkpoint_interval=0)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert max(loop.step for loop in Checkpoint(path, 1, 0)._loops.values()) == 5000
    resumed = fit(small_bnn(), X, Y, method=method, checkpoint=path)
    np.testing.assert_equal(outcome(resumed), outcome(fit(small_bnn(), X, Y, method=method)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": -Y}, "other data"),
        ({"method": MAP(steps=4)}, "other settings"),
        ({"seed": 1}, "other seed"),
        ({"model": small_bnn(seed=1)}, "other model"),
        ({"model": small_bnn(prior=bn.nn.NormalPrior(3.0))}, "other model"),
    ],
)
def test_a_checkpoint_from_another_fit_is_refused_and_kept(change, message, tmp_path):
    options = {
        "model": small_bnn(),
        "x": X,
        "y": Y,
        "method": MAP(steps=3),
        "checkpoint": tmp_path / "run.nc",
    }
    fit(**options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**options | change)
    assert options["checkpoint"].read_bytes() == before


def test_a_full_disk_costs_neither_the_fit_nor_the_file(interrupt, tmp_path, monkeypatch):
    options = {"method": MAP(steps=8), "checkpoint": tmp_path / "run.nc", "checkpoint_interval": 0}
    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        fit(small_bnn(), X, Y, **options)
    before = options["checkpoint"].read_bytes()

    def full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.warns(UserWarning, match="not saved.*No space") as heard:
            unsaved = fit(small_bnn(), X, Y, **options)
    assert len(heard) == 1
    np.testing.assert_equal(outcome(unsaved), outcome(fit(small_bnn(), X, Y, method=MAP(steps=8))))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    np.testing.assert_equal(
        outcome(fit(small_bnn(), X, Y, **options)),
        outcome(fit(small_bnn(), X, Y, method=MAP(steps=8))),
    )


def test_early_stopping_keeps_each_members_best_weights():
    model = bn.BNN(seeded(bn.nn.MLP, 2, (64,), 1), bn.nn.Gaussian(), bn.nn.NormalPrior(10.0))
    (x, y), held_out, test = wavy(25, noise=0.5), wavy(60, 1, 0.5), wavy(500, 2, 0.5)
    method = Ensemble(members=2, steps=2000)
    stopped = fit(model, x, y, method=method, validation=held_out, patience=3)
    with pytest.warns(bn.errors.ConvergenceWarning, match="Pass validation rows"):
        overfitted = bn.fit(model, x, y, method=method, seed=0, progress=False)
    assert stopped.history["loss"].shape[1] < 600
    best = -stopped.predict(held_out[0]).log_likelihood(held_out[1]).mean(1)
    np.testing.assert_allclose(np.nanmin(stopped.history["validation_loss"], 1), best, atol=1e-4)
    assert (
        bn.analysis.nll(stopped.predict(test[0]), test[1])
        < 1.3
        < bn.analysis.nll(overfitted.predict(test[0]), test[1])
    )
    lines = bn.plots.training_history(stopped).lines
    assert min(line.get_ydata().min() for line in lines[2:]) == pytest.approx(best.min(), abs=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("nuts", "hmc")])
def test_every_optimiser_takes_validation_rows(name):
    posterior = fit(small_bnn(), X, Y, method=brief(name, batch_size=16), validation=wavy(21, 1))
    if name not in ("sgld", "sghmc", "mclmc"):  # whose history is the chains' own
        losses = posterior.history["validation_loss"][:, :6]
        assert ((losses > 0.3) & (losses < 5)).all()


class DieOnce(WorkerPlugin):
    """Ends the first worker that begins a task."""

    def __init__(self, marker):
        self.marker = marker

    def transition(self, key, start, finish, **kwargs):
        if finish == "executing":
            try:
                self.marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os._exit(1)


def test_a_dask_cluster_gives_the_same_results_even_if_a_worker_dies(tmp_path):
    def results():
        methods = {
            brief("ensemble", members=3, batch_size=16): "eager",
            brief("sghmc"): "compiled",
            brief("nuts"): "eager",
        }
        fits = [
            fit(small_bnn(), X, Y, method=method, engine=engine)
            for method, engine in methods.items()
        ]

        def train(x, y):
            slope = np.linalg.lstsq(x, y)[0]
            return lambda x: bn.Predictive.from_gaussian(x @ slope, 1.0)

        folds = bn.analysis.CrossConformal(train, 0.8, folds=4, seed=0).fit(X, Y)
        return [*(outcome(posterior)[0] for posterior in fits), folds.predict(X)]

    here = results()
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, processes=True, **options) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        whole = results()
        tasks = cluster.scheduler.n_tasks
        client.register_plugin(DieOnce(tmp_path / "died"))
        bereft = results()
    assert tasks > 10
    assert (tmp_path / "died").exists()
    for expected, *found in zip(here, whole, bereft, strict=True):
        np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)
