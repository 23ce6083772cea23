"""``fit``: check the model and the data, then hand them to a method."""

import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from bayesnets.infer.datasets import checked_stream, checked_table, first_batch
from bayesnets.infer.method import Method, as_method
from bayesnets.infer.problem import Problem
from bayesnets.infer.raw_targets import check_reached
from bayesnets.infer.stopping import Validation
from bayesnets.model.bound import Model
from bayesnets.model.density import Density
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.posterior import Posterior, extended
from bayesnets.process import LOCK
from bayesnets.runtime.checkpoint import Checkpoint, digest
from bayesnets.runtime.runner import ENGINES, Runner
from bayesnets.runtime.seeds import Seed


def fit(
    model: Callable,
    x: Any,
    y: Any = None,
    *,
    method: Method | str,
    init: Posterior | Literal["trained"] | None = None,
    seed: int | None = None,
    engine: Literal["auto", "compiled", "eager"] = "auto",
    device: torch.device | str | None = None,
    progress: bool = True,
    sample_weight: Any = None,
    validation: tuple[Any, Any] | None = None,
    patience: int = 10,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_interval: float = 60.0,
) -> Posterior:
    """Fit a model to data. The model and its modules are left as they were.

    Inside ``joblib.parallel_config``, members and chains go to its processes or its Dask cluster.

    Parameters
    ----------
    model
        A ``BNN``, or any Pyro model ``model(x, y=None)`` with one observed site.
    x, y
        Tensors, arrays or frames, with rows first. ``x`` may be a dict of row-aligned arrays, or a
        DataLoader of ``(x, y)`` pairs with ``y`` left out.
    method
        An instance from ``bayesnets.infer``, or its name for its defaults.
    init
        None trains from the module's weights; further members and chains start afresh.
        ``"trained"`` says that the module is trained already: Laplace and dropout keep its weights,
        and the others continue from them. A ``Posterior`` is a warm start.
    seed
        Repeats the run.
    engine
        ``"auto"`` compiles where that is faster, and warns if the model cannot be compiled.
        ``"compiled"`` raises an error then.
    device
        Where to run; by default, where the model's modules are.
    progress
        Whether runs of more than two seconds show a bar.
    sample_weight
        Shape ``(rows,)``: a row of weight 2 counts as two rows.
    validation, patience
        Held-out ``(x, y)``, scored 50 times in an optimiser's run. Each member keeps its best
        weights, and stops after ``patience`` checks without a new best. Samplers use it to train
        their starting points.
    checkpoint, checkpoint_interval
        A file that is saved atomically, every so many seconds and on Ctrl-C. If it exists, the fit
        resumes from it, and gives the draws of an unbroken run.

    Raises
    ------
    ValueError
        If the data or the model are unfit, before any compiling.
    bayesnets.errors.DivergenceError
        If the fit leaves the finite numbers.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> x = torch.linspace(-1, 1, 50)[:, None]
    >>> model = bn.BNN(bn.nn.MLP(1, (16,), 1), bn.nn.Gaussian())
    >>> posterior = bn.fit(model, x, x.square(), method="svi", seed=0)
    >>> lower, upper = posterior.predict(x).interval(0.9)
    """
    method = as_method(method)
    check_choice(engine, "engine", ENGINES)
    if not (
        init is None or isinstance(init, Posterior) or (isinstance(init, str) and init == "trained")
    ):
        raise ValueError(f"init must be None, 'trained' or a Posterior, not {init!r}.")
    streamed = isinstance(x, DataLoader)
    if streamed and (y is not None or sample_weight is not None):
        raise ValueError("A DataLoader brings its own targets: leave out y and sample_weight.")
    if not streamed and y is None:
        raise ValueError("y is missing. It may be left out only when x is a DataLoader.")
    if validation is not None and (
        not isinstance(validation, tuple | list) or len(validation) != 2
    ):
        raise ValueError("validation must be a pair (x, y).")
    check_count(patience, "patience")
    if validation is not None and not hasattr(method, "steps"):
        raise ValueError(
            f"{method.name!r} does not optimise, so it has no use for validation rows."
        )

    journal = Checkpoint(checkpoint, checkpoint_interval, seed)
    root, extension = Seed.of(journal.seed), method._extension(model)
    previous = init if isinstance(init, Posterior) else None
    with LOCK, (root / "loader").as_default(torch.device("cpu")), torch.inference_mode(False):
        rows = first_batch(x) if streamed else (x, y)
        inspected = Model(
            extended(model, extension), *rows, device, previous._schema if previous else None
        )
        _check_model(inspected, method)
        if previous:  # its weights were fitted on top of these
            inspected.adopt_constants(previous._constants)
        data = (
            checked_stream(inspected, x)
            if streamed
            else checked_table(inspected, x, y, sample_weight)
        )
        runner = Runner(data, root, engine, progress, journal, refitting=previous is not None)
        stopping = (
            None
            if validation is None
            else Validation(checked_table(inspected, *validation), patience)
        )
        problem = Problem(
            model, inspected, data, runner, root, previous, init == "trained", stopping
        )
        identify, device = partial(_identity, problem, method, engine), inspected.device
        with journal.guarding(identify, device), (root / "method").as_default(device):
            posterior = method._fit(problem)
            check_reached(problem, posterior)
    posterior.method, posterior.engine = method.name, runner.engine_used
    posterior._extension = extension
    if not inspected.structure.is_row_wise:
        posterior.info["row_wise"] = False
    return posterior


def _identity(problem: Problem, method: Method, engine: str) -> dict[str, Any]:
    """Describe all that the draws depend on, for a checkpoint to be compared with."""
    model, density, held_out = problem.model, Density(problem.model), problem.validation
    with (problem.seed / "identity").as_default(model.device), torch.no_grad():
        start = problem.starts(1)[0]
        theta = problem.jittered(start, problem.seed / "identity")
        # The density at one point stands for the model's code.
        log_density = float(density.log_joint(theta, next(problem.data.sweep(2**12))))
        data = digest(problem.data.sweep(2**16))
    settings = re.sub(r" at 0x\w+", "", repr(method)), engine, problem.trained
    return {
        "seed": problem.seed.entropy,
        "data": [data, held_out and digest([held_out.rows.rows])],
        "settings": [*settings, held_out and held_out.patience],
        "model code or initial weights": [digest([start, model.constants]), f"{log_density:.5g}"],
    }


def _check_model(model: Model, method: Method) -> None:
    if not model.sites:
        raise ValueError("The model has nothing to fit: no latent site and no trainable weight.")
    if not method._takes_index and any(site.is_index for site in model.sites.values()):
        raise ValueError(
            f"The model has an epistemic index, which {method.name!r} would mistake for an "
            "unknown to infer. Use method='enn'."
        )
    if not model.structure.is_row_wise:
        warnings.warn(
            "This model's output for a row depends on other rows, as with x.mean(0). It cannot be "
            "minibatched or chunked, and its predictions depend on which rows are passed together.",
            stacklevel=3,
        )
