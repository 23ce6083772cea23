"""Where only a network's last layer varies, run the rest once, and fit on that layer's inputs.

They are kept from the pass in which ``fit`` checks every row. Like any shortcut, they stand in for
the rows only after they have agreed with the model itself.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bayesnets.infer.method import Method
from bayesnets.infer.methods.dropout import Dropout
from bayesnets.infer.methods.ensemble import Ensemble
from bayesnets.infer.methods.laplace import Laplace
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start, jittered
from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import Batch
from bayesnets.model.shortcuts import FAILURES, agree
from bayesnets.nn.bnn import BNN
from bayesnets.nn.calling import INPUT_OF
from bayesnets.nn.selection import LastLinear, last_declared
from bayesnets.runtime.data import Data, Table

_MOST_NUMBERS = 2**26  # rows times the layer's inputs
_ROWS_COMPARED = 4


class LastLayer:
    """Collects a linear layer's inputs: for the training rows, and then for any held-out ones."""

    def __init__(self, path: str, layer: nn.Linear) -> None:
        self._key, self._names = INPUT_OF + path, {f"{path}.weight", f"{path}.bias"}
        self._width = max(layer.in_features, layer.out_features)
        self._seen: dict[int, list[Batch]] = {}  # by the id of the data
        self._first: Batch | None = None
        self._is_by_row = True

    @classmethod
    def if_useful(
        cls, model: BoundModel, method: Method, start: Start, data: Data
    ) -> "LastLayer | None":
        """Return a collector, if this fit may leave all else as it is."""
        function = model.function
        if not isinstance(function, BNN) or _needs_inputs(method) or start.resumes_0_1:
            return None
        if not (model.is_direct and model.shortcuts.minibatches) or model.may_surprise:
            return None
        path = next(iter(last_declared(function.net)), "").rpartition(".")[0]
        layer = dict(function.net.named_modules())[path]  # a script has no get_submodule
        if not path or type(layer) is not nn.Linear:
            return None
        found = cls(path, layer)
        # A loader may augment its rows anew in each epoch, so whatever trains must read it again.
        has_frozen_base = isinstance(data, Table) and found._holds(model, model.sites)
        reads_once = start.is_trained and isinstance(method, Laplace) and not method.steps
        is_small = len(data) * layer.in_features <= _MOST_NUMBERS
        return found if is_small and (has_frozen_base or reads_once) else None

    @contextmanager
    def watching(self, data: Data, batch: Batch) -> Iterator[None]:
        """Note the layer's input while the model runs on a batch of these data."""
        with LastLinear() as last:
            yield
        self._first = self._first or batch.take(slice(_ROWS_COMPARED))
        batches, seen = self._seen.setdefault(id(data), []), last.features
        if seen is None or seen.ndim != 2 or len(seen) != len(batch.y):
            self._is_by_row = False
        elif self._is_by_row:
            batches.append(batch._replace(x={self._key: seen.clone()}))

    @torch.no_grad()
    def narrowed(self, problem: Problem, varying: Collection[str]) -> Problem:
        """Return the problem on the layer's inputs, if that is the same while these sites vary."""
        model, validation = problem.model, problem.validation
        is_fixed = self._holds(model, varying) and not problem.density.batch_statistics
        if not (self._is_by_row and is_fixed):
            return problem
        try:
            data = self._table(problem.data)
            validation = validation and replace(validation, rows=self._table(validation.rows))
            if not self._agrees(problem, data, varying):
                return problem
        except FAILURES:  # the network does more to the layer's output
            return problem
        head = copy.copy(model)
        head.structure = replace(model.structure, masks=[], width=self._width, calls={"linear"})
        problem.runner.data = data
        return replace(problem, model=head, data=data, validation=validation, narrow=None)

    def _holds(self, model: BoundModel, sites: Collection[str]) -> bool:
        return all(name in self._names for name in sites if model.sites[name].is_weight)

    def _table(self, data: Data) -> Table:
        x, y, weight, _ = zip(*self._seen[id(data)], strict=True)
        inputs, targets = torch.cat([each[self._key] for each in x]), torch.cat(y)
        rows = torch.arange(len(targets), device=targets.device)
        return Table(Batch({self._key: inputs}, targets, torch.cat(weight), rows))

    def _agrees(self, problem: Problem, data: Table, varying: Collection[str]) -> bool:
        """Compare the two on the first rows, with the varying sites moved off their start."""
        density, (start,) = problem.density, problem.starts(1)
        moved = density.split(jittered(density, start, problem.seed / "last layer"))
        theta = density.flatten(density.split(start) | {name: moved[name] for name in varying})

        def terms(rows: Batch) -> Tensor:
            return density.replay(theta, rows).observation.by_row()

        assert self._first
        return agree(terms(self._first), terms(data.rows.take(slice(len(self._first.y)))))


def _needs_inputs(method: Method) -> bool:
    """Tell whether a method varies the base or its inputs, or shows those to a user's guide."""
    if isinstance(method, Ensemble):
        return bool(method.adversarial) or method.networks is not None
    return isinstance(method, Dropout) or callable(getattr(method, "guide", None))
