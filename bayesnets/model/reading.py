"""Find how a model reads its input: in what form and dtype, where, and how many rows at once."""

import re
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bayesnets.model.discovery import Discovery
from bayesnets.model.inputs import Batch, Inputs, Schema, count_rows, parts, take_rows
from bayesnets.model.modules import Modules, chosen_device
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.structure import width_of
from bayesnets.model.targets import targets_for
from bayesnets.process import seeded

NOTHING_OBSERVED = "The model has no observed site: add pyro.sample('y', ..., obs=y)."
NUMBERS_AT_ONCE = 2**22  # in one activation
_WORK_AT_ONCE = 2**30  # weights times rows
_PILOT_ROWS = 8
_ABOUT_A_DTYPE = re.compile("dtype|scalar type|LongTensor|must be long")
_SEED = 2968811710  # of the starting values, by which a checkpoint knows its model
_REACHES = (1.0, 1e-7)  # a random slope, times a column in raw units, may overflow a link


class Reading:
    """The first form of ``x``, and dtype, that a model accepts.

    A pilot run on a few rows finds them, and decides nothing else about the model. A model that
    takes only all of its rows is run on those.
    """

    def __init__(
        self,
        function: Callable,
        x: Any,
        y: Any,
        device: torch.device | str | None,
        schema: Schema | None,
    ) -> None:
        self._function = function
        owned: list[Tensor] = list(Modules(function).parameters())
        given = [part for part in parts(x) if isinstance(part, Tensor)]
        self.device = chosen_device(device, owned + given)
        dtypes, schemas = _dtypes(owned, given), [schema] if schema else Schema.of(x).readings(x)
        failures: dict[int, list[Exception]] = {}
        trials = product(_REACHES, (True, False), schemas, dtypes)
        for self._reach, is_pilot, self.schema, self.dtype in trials:
            inputs = self.schema.convert(x, self.dtype, self.device)
            n = count_rows(inputs)
            targets = None if y is None else targets_for(function, y, n, self.dtype, self.device)
            if not is_pilot and sum(map(Tensor.numel, parts(inputs))) > NUMBERS_AT_ONCE:
                continue
            some = torch.arange(n)[:: -(-n // _PILOT_ROWS) if is_pilot else 1]
            try:
                run, _ = self.discover(inputs, targets, some, validate=True)
            except FAILURES as failure:
                failures.setdefault(len(some), []).append(failure)
                continue
            used = [s.start.dtype for s in run.sites.values() if s.start.is_floating_point()]
            if self.dtype in (reduce(torch.promote_types, used or [self.dtype]), dtypes[-1]):
                weights = sum({id(read): read.numel() for read in run.provenance.reads}.values())
                most = min(NUMBERS_AT_ONCE // width_of(run), _WORK_AT_ONCE // max(1, weights))
                self._most_rows = max(most, _PILOT_ROWS) if is_pilot else n
                return
        tried, errors = max(failures.items())
        # A complaint about a dtype may only be about the wrong guess at one.
        error = min(errors, key=lambda error: bool(_ABOUT_A_DTYPE.search(str(error))))
        if tried == n and isinstance(error, ValueError):
            raise error
        shapes = ", ".join(str(tuple(part.shape)) for part in parts(inputs))
        raise ValueError(
            f"model(x, y) fails on {'' if tried == n else 'a few rows of '}x, whose shape is "
            f"{shapes}: {error}. It must accept x in this form; a plain network needs bn.BNN."
        ) from error

    def largest_batch(self, x: Inputs, y: Tensor | None) -> Tensor:
        """Return as many rows as fit in one run: the first, and those that hold extreme values."""
        n = count_rows(x)
        if n <= self._most_rows:
            return torch.arange(n)
        extremes = []
        for part in [*parts(x), *([] if y is None else [y])]:
            table = part.reshape(n, -1)
            columns = torch.column_stack([table[:, :32], table.amax(1), table.amin(1)]).float()
            extremes += [columns.argmax(0).cpu(), columns.argmin(0).cpu()]
        chosen = torch.cat(extremes).unique()[: self._most_rows // 2]
        return torch.cat([torch.arange(self._most_rows - len(chosen)), chosen]).unique()

    @torch.enable_grad()
    def discover(
        self, x: Inputs, y: Tensor | None, some: Tensor | slice, validate: bool = False
    ) -> tuple[Discovery, Batch]:
        """Make a first run on some rows. Without ``y``, a draw of the last site stands for it."""
        x, y = take_rows(x, some), None if y is None else y[some]
        first_run = partial(Discovery, self._function, x, reach=self._reach)
        with seeded(_SEED, self.device):
            if y is None:
                run = first_run(None, self.dtype, self.device)
                if not run.latents:
                    raise ValueError(NOTHING_OBSERVED)
                y = next(reversed(run.latents.values())).value.detach()
                y = y if y.shape[:1] == (run.rows,) else y.expand(run.rows, *y.shape)
            run = first_run(y, self.dtype, self.device, validate)
        return run, Batch.of(x, y, self.dtype)


def _dtypes(owned: list[Tensor], given: list[Tensor]) -> list[torch.dtype]:
    """A module decides the dtype; a bare function reveals its own only by running."""
    if floats := [tensor.dtype for tensor in owned if tensor.is_floating_point()]:
        return [torch.promote_types(floats[0], torch.float32)]  # half precision is widened
    offered = [tensor.dtype for tensor in given if tensor.dtype == torch.float64]
    return list(dict.fromkeys([*offered, torch.get_default_dtype(), torch.float64, torch.float32]))
