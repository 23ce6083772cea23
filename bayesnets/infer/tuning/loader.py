"""Tune on a DataLoader too, if it only serves a table in some order."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from bayesnets.infer.copies import fingerprints
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.scope import is_tunable, may_be_tuned, needs_a_trial
from bayesnets.model.inputs import Batch, parts, row_size
from bayesnets.runtime.data import Stream

_MOST_NUMBERS = 2**26


def with_rows_gathered(problem: Problem, method: Method) -> tuple[Problem, Method]:
    """Return the problem with its loader read into a table, and the method with its batch size.

    Both stay as they are if the fit cannot be tuned, or if the loader augments or samples rows.
    """
    loader = problem.data
    may_tune = problem.may_tune and (tunes(method) or method.samples)
    if not (isinstance(loader, Stream) and may_tune and hasattr(method, "batch_size")):
        return problem, method
    if row_size(problem.some_rows.x) * len(loader) > _MOST_NUMBERS or not may_be_tuned(problem):
        return problem, method
    gathered = replace(problem, data=loader.gathered())
    run = gathered, None if method.samples else getattr(method, "steps", None), loader.batch_size
    if not (is_tunable(*run) or (tunes(method) and needs_a_trial(*run))):
        return problem, method
    # In the loader's own order, since a row may depend on those that it is collated with.
    with (problem.seed / "second pass").as_default(torch.device("cpu")):
        again = _contents(loader.sweep(loader.batch_size))
    if not again.equal(_contents([gathered.data.everything()])):
        return problem, method
    gathered.runner.data = gathered.data
    return gathered, replace(method, batch_size=loader.batch_size)  # type: ignore[call-arg]


def _contents(batches: Iterable[Batch]) -> Tensor:
    """Return what tells these rows from others, in whatever order they come."""
    return torch.cat([fingerprints(*parts(rows.x), rows.y) for rows in batches]).sort().values
