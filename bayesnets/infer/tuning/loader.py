"""Tune on a small DataLoader too, if it only serves a table in some order."""

from dataclasses import replace

import torch
from torch import Tensor

from bayesnets.infer.method import Method, tunes
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.scope import is_tunable, may_be_tuned
from bayesnets.model.inputs import parts, row_size
from bayesnets.runtime.data import Data, Stream

_MOST_NUMBERS = 2**22


def with_rows_gathered(problem: Problem, method: Method) -> tuple[Problem, Method]:
    """Return the problem with its loader read into a table, and the method with its batch size.

    Both stay as they are if the fit would not be tuned, or if the loader augments or samples rows.
    """
    loader = problem.data
    may_tune = problem.may_tune and (tunes(method) or method.samples)
    if not (isinstance(loader, Stream) and may_tune and hasattr(method, "batch_size")):
        return problem, method
    some = problem.some_rows
    if row_size(some.x) * len(loader) > _MOST_NUMBERS:
        return problem, method
    if not may_be_tuned(problem.function, problem.density, some, len(loader), problem.start):
        return problem, method
    gathered = replace(problem, data=loader.gathered())
    steps = None if method.samples else getattr(method, "steps", None)
    if not is_tunable(gathered, steps, loader.batch_size):
        return problem, method
    with (problem.seed / "second pass").as_default(torch.device("cpu")):
        if not _are_alike(gathered.data, loader.gathered()):
            return problem, method
    gathered.runner.data = gathered.data
    return gathered, replace(method, batch_size=loader.batch_size)  # type: ignore[call-arg]


def _are_alike(first: Data, second: Data) -> bool:
    """Tell whether two passes gave every column the same values, in whatever order."""

    def ordered(data: Data) -> list[Tensor]:
        x, y, *_ = data.everything()
        return [part.cpu().double().nan_to_num().sort(0).values for part in (*parts(x), y)]

    return not isinstance(second, Stream) and all(map(torch.equal, ordered(first), ordered(second)))
