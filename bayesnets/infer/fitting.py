"""``fit``: check the model and the data, then hand them to a method."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from bayesnets.errors import DivergenceError
from bayesnets.infer.admission import (
    bind_checked,
    check_general,
    check_model,
    outline_of,
    run_every_row,
)
from bayesnets.infer.centring import fine_tunes, with_centres
from bayesnets.infer.choice import Choice
from bayesnets.infer.empirical_bayes import with_points_held
from bayesnets.infer.feasible import advice_on_walls
from bayesnets.infer.gradients import check_gradients
from bayesnets.infer.identity import identity_of
from bayesnets.infer.last_layer import LastLayer
from bayesnets.infer.method import Method, extension_of, stated_method
from bayesnets.infer.precision import advice_on_precision, check_rounding
from bayesnets.infer.problem import Problem
from bayesnets.infer.rescaling import Rescaling, rescaling_of
from bayesnets.infer.start import Start
from bayesnets.infer.stopping import Validation, held_out_pair
from bayesnets.infer.tuning.loader import with_rows_gathered
from bayesnets.infer.tuning.norms import HELD_STATISTICS
from bayesnets.infer.tuning.prior import with_settled_prior
from bayesnets.infer.tuning.trial import after_trial
from bayesnets.infer.tuning.weights import with_unit_weights
from bayesnets.infer.verdict import examined, warn_of_problems
from bayesnets.model.bound import BoundModel
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.logits import check_logits
from bayesnets.model.shortcuts import Point
from bayesnets.nn.bnn import BNN
from bayesnets.options import check_choice, check_count
from bayesnets.posterior.binding import extended
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.posterior import Posterior
from bayesnets.process import own_default_device
from bayesnets.runtime.checkpoint import Checkpoint
from bayesnets.runtime.data import Data, Stream, Table, first_batch
from bayesnets.runtime.extent import extent_of_call
from bayesnets.runtime.loaders import Loader
from bayesnets.runtime.runner import ENGINES, Runner
from bayesnets.runtime.seeds import Seed


@own_default_device()
def fit(
    model: Callable,
    x: Any = None,
    y: Any = None,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    method: Method | str = "auto",
    rescale: bool = False,
    tune: bool = True,
    init: Posterior | Literal["trained"] | None = None,
    seed: int | None = None,
    engine: Literal["auto", "compiled", "eager"] = "auto",
    device: torch.device | str | None = None,
    progress: bool = True,
    sample_weight: Any = None,
    validation: Any = None,
    patience: int = 10,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_interval: float = 60.0,
) -> Posterior:
    """Fit a model to data. The model and its modules are left as they were.

    Inside ``joblib.parallel_config``, members and chains go to its processes or its Dask cluster.

    Parameters
    ----------
    model
        A ``BNN``, or any Pyro model.
    x, y
        Tensors, arrays or frames, with rows first. ``x`` may be a dict of row-aligned arrays, or a
        DataLoader of ``(x, y)`` pairs with ``y`` left out. ``y`` may name a column or a key of
        ``x`` or of its batches, or be a dict for several observed sites.
    args, kwargs
        The model's arguments, in place of ``x`` and ``y``, as for Pyro's ``MCMC.run``.
    method
        An instance from ``bayesnets.infer``, or its name for its defaults. ``"auto"`` takes the
        most faithful one that the model and the data allow, and ``posterior.method`` names it.
    rescale
        Whether to standardise a ``BNN``'s inputs and targets for the fit. The posterior takes and
        gives your own units, as does a stated noise scale. A warm start keeps its posterior's.
    tune
        Whether a ``BNN``'s default prior and a learned noise may be settled by cross-validation:
        on a small table, or on a larger one if a trial overfits. A sampler does that only for a
        small classifier's prior; otherwise the one that ``"auto"`` picks learns the prior's scales.
    init
        None trains from the module's weights; further members and chains start afresh.
        ``"trained"`` says that the module is trained already: Laplace and dropout keep its weights,
        and the others continue from them, with a ``BNN``'s default prior centred there. A
        ``Posterior`` is a warm start, which is implied by its ``as_prior()``.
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
        Shape ``(rows,)``: a row of weight 2 counts as two rows. A fit that is tuned first divides
        large weights by their mean, unless they count observations, as in a frequency table.
    validation, patience
        Held-out ``(x, y)``, or a DataLoader, dict or frame whose target has the name ``y``. It is
        scored 50 times in an optimiser's run. Each member keeps its best weights, and stops after
        ``patience`` checks without a new best. Samplers use it to train their starting points. With
        stated ``steps``, it takes the place of ``tune``.
    checkpoint, checkpoint_interval
        A file that is saved atomically, every so many seconds and on Ctrl-C. If it exists, the fit
        resumes from it, and gives the draws of an unbroken run.

    Raises
    ------
    ValueError
        If the data or the model are unfit, before any compiling.
    bayesnets.errors.DivergenceError
        If the fit leaves the finite numbers.

    Warns
    -----
    bayesnets.errors.ConvergenceWarning
        Once, with every problem that ``Posterior.check`` reports. A gradient that misses a site is
        told apart, before the run.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> x = torch.linspace(-1, 1, 50)[:, None]
    >>> model = bn.BNN(bn.nn.MLP(1, (16,), 1), bn.nn.Gaussian())
    >>> y = x.square() + 0.1 * torch.randn(50, 1)
    >>> posterior = bn.fit(model, x, y, method="svi", seed=0)
    >>> lower, upper = posterior.predict(x).interval(0.9)
    """
    stated = stated_method(method)
    check_choice(engine, "engine", ENGINES)
    if not (
        init is None or isinstance(init, Posterior) or (isinstance(init, str) and init == "trained")
    ):
        raise ValueError(f"init must be None, 'trained' or a Posterior, not {init!r}.")
    streamed = isinstance(x, DataLoader)
    if streamed and (not isinstance(y, str | None) or sample_weight is not None):
        raise ValueError("A DataLoader brings its own targets: leave out y and sample_weight.")
    call = Call.of(x, None if streamed else y, args, kwargs)
    validation = None if validation is None else held_out_pair(validation, y)
    check_count(patience, "patience")
    if validation is not None and stated and not hasattr(stated, "steps"):
        raise ValueError(
            f"{stated.name!r} does not optimise, so it has no use for validation rows."
        )

    journal = Checkpoint(checkpoint, checkpoint_interval, seed)
    root, extension = Seed.of(journal.seed), extension_of(stated, model)
    start, schema = Start(is_trained=init == "trained"), None
    if isinstance(init, Posterior):
        start, schema = Start(previous=init.binding.result), init.binding.schema
    constants = start.constants
    if init is None and isinstance(model, BNN) and model.earlier:
        start = Start(previous=model.earlier.result)  # fresh weights would find another mode
    start = replace(start, resumes_0_1=journal.predates_probes)

    loads = streamed or (validation is not None and isinstance(validation[0], DataLoader))
    loading = (root / "loader").as_default(torch.device("cpu")) if loads else nullcontext()
    with loading, torch.inference_mode(False):
        x = Loader(x, y) if streamed else x
        call = Call(*first_batch(x)) if streamed else call
        plain = Rescaling(model, start, schema)
        units = rescaling_of(rescale, plain, stated, call, x if streamed else None, sample_weight)
        start, call = units.start, units.call(call)
        centred = with_centres(units.model, start, stated)

        def bind(function: Callable, also_at: Sequence[Point] = ()) -> BoundModel:
            function = extended(function, extension)
            return bind_checked(function, call, device, units.schema, constants, streamed, also_at)

        bound = bind(centred)
        rows: tuple[Any, Any] = call.rows(bound.function) or (None, None)
        if not bound.has_rows:
            check_general(stated, sample_weight, validation)
        read = partial(units.batch, bound)
        data: Data = (
            Stream(x, read, may_shuffle=not start.resumes_0_1)
            if streamed
            else Table.of(bound, *rows, sample_weight)
        )
        stated_start = replace(start, previous=None) if init is None else start
        choice = Choice(bound, data, stated_start, engine, validation is not None, tune)
        method = stated or choice.method()
        if not stated and fine_tunes(start, method):
            centred = with_centres(units.model, start, method)
            bound = bind(centred)
        check_model(bound, method, data)
        held_out = None if validation is None else Validation.of(read, validation, patience)
        last = LastLayer.if_useful(bound, method, start, data)
        if bound.has_rows:  # a general model was run as it was bound
            for each in (data, *([held_out.rows] if held_out else [])):
                run_every_row(bound, each, last, may_search=each is data)
        size = min(32, bound.rows_per_pass()) if bound.shortcuts.minibatches else len(data)
        few = next(data.sweep(size))
        check_logits(bound, few.x, few.y)
        units.check(bound, data, size)
        early = check_gradients(bound, method, data, few)
        warn_of_problems(early, is_final=False)  # such a fit may take long, and all in vain
        runner = Runner(data, root, engine, progress, journal, refitting=start.is_warm)
        narrow = last.narrowed if last else None
        problem = Problem(centred, bound, data, runner, root, start, held_out, tune, narrow)
        with journal.guarding(partial(identity_of, problem, method, engine), bound.device):
            problem, method = with_rows_gathered(problem, method)
            problem = with_unit_weights(after_trial(problem, method), method)
            problem = with_settled_prior(problem, method, bind)
            bound, result = problem.model, _solve(problem, method)
            # The shortcuts were tried at points that were chosen blindly. These are what matter.
            if not bound.holds_at(draws := _some_draws(bound, result), *rows):
                bound = bind(problem.function, also_at=draws).holding(bound.held_statistics)
                if problem.model.has_walls:
                    bound.begin_at({name: site.start for name, site in problem.model.sites.items()})
                check_model(bound, method, data)
                result = _solve(replace(problem, model=bound), method)
    info = result.info | problem.settled
    info |= {"row_wise": False} if bound.shortcuts.mixes_rows else {}
    info |= {HELD_STATISTICS: True} if bound.held_statistics else {}
    named: dict[str, Any] = {"engine": runner.engine_used, "info": info}
    named["extent"] = (
        extent_of_call(*bound.arguments)
        if isinstance(bound, GeneralModel)
        else result.schema and data.extent
    )
    named["findings"] = [*check_rounding(bound, call, result), *result.findings]
    named |= {"extension": extension, "outline": outline_of(bound, call)}
    result = units.undone(replace(result, **named), data)
    warn_of_problems(result.findings)
    result = replace(result, findings=[*early, *result.findings])
    return Posterior(model, result, bound if units is plain else bound.device)


def _solve(problem: Problem, method: Method) -> FitResult:
    """Run the method. Only a loader, or a model with noise of its own, borrows the generator."""
    whole, problem = problem, problem.with_only(problem.model.sites)
    model = problem.model
    is_pure = model.structure.is_repeatable and isinstance(problem.data, Table)
    with nullcontext() if is_pure else (problem.seed / "method").as_default(model.device):
        try:
            problem = with_points_held(problem, method)
            return examined(problem, method, method(problem), whole)
        except DivergenceError as error:
            error.args = (f"{error}{advice_on_walls(model)}{advice_on_precision(problem)}",)
            raise


def _some_draws(model: BoundModel, result: FitResult) -> list[dict[str, torch.Tensor]]:
    numbers = {0, result.draws.count // 2, result.draws.count - 1} if model.may_surprise else ()
    return [model.placed(result.values(number)) for number in numbers]
