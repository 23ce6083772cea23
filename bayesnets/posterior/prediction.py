"""Replay a model over draws and rows, in chunks, and gather its observed distribution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from bayesnets.compiler.derivatives import backward_twice, forward_mode, plain_kernels
from bayesnets.errors import CompilationError
from bayesnets.limits import check_fits
from bayesnets.model.bound import Model
from bayesnets.model.distributions import is_unconstrained
from bayesnets.model.inputs import Inputs, apply, count_rows, parts, take_rows
from bayesnets.model.provenance import Watcher
from bayesnets.posterior.draws import Draws
from bayesnets.predictive.families import Family, describe
from bayesnets.runtime.seeds import Seed

# Numbers held at once: in draws' values, in one activation of all those draws, in a shared one.
_VALUES, _ACTIVATIONS, _SHARED = 2**26, 2**21, 2**23
# A linearised scale or rate stays within e³⁰ of its value at the centre, and so stays finite.
_FARTHEST = 30.0

Outputs = dict[str, dict[str, Any]]  # under "parameters", "sites" and "global_sites"


@dataclass
class Predictor:
    """Evaluates draws as whole functions.

    Attributes
    ----------
    model
        The inspected model.
    fixed
        Values that all draws share.
    linearised_at
        Sites in which the output is expanded to first order, and the point of expansion.
    sites
        Deterministic sites to keep.
    programs
        If given, chunks run on the compiled engine, and their programs are kept here.
    """

    model: Model
    fixed: Mapping[str, Tensor]
    linearised_at: Mapping[str, Tensor]
    sites: Sequence[str]
    programs: dict | None = None

    @torch.inference_mode(False)
    def __post_init__(self) -> None:
        self.fixed = self.model.placed(self.fixed)
        self._links = {n: biject_to(self.model.sites[n].support) for n in self.linearised_at}
        self._centre = {
            name: self._links[name].inv(value).clone()  # a view would have its offsets copied
            for name, value in self.model.placed(self.linearised_at).items()
        }
        self._can_vectorise = self.model.structure.is_repeatable
        self.family: Family

    @torch.inference_mode(False)  # which would turn derivatives into zeros
    @torch.no_grad()
    def __call__(self, draws: Draws, numbers: Sequence[int], x: Inputs) -> Outputs:
        """Return NumPy arrays with the given draws first, then rows."""
        # Once it has freed a block this large, glibc reuses smaller ones. Otherwise it returns each
        # activation to the system, and page faults take a third of the time.
        np.empty(31 * 2**20, np.uint8)
        x = apply(lambda part: part.clone() if part.is_inference() else part, x)
        rows = count_rows(x)
        outputs: Outputs = {}
        draws_at_once, rows_at_once = self._chunk_sizes(draws, len(numbers), x)
        for first in range(0, len(numbers), draws_at_once):
            some_draws = slice(first, first + draws_at_once)
            values = self.model.placed(draws.take(numbers[some_draws]))
            values |= {n: self._links[n].inv(values[n]) - at for n, at in self._centre.items()}
            for start in range(0, rows, rows_at_once):
                some_rows = slice(start, start + rows_at_once)
                chunk = self._over_draws(values, numbers[some_draws], take_rows(x, some_rows))
                outputs = outputs or self._allocate(chunk, len(numbers), rows)
                for kind, tensors in chunk.items():
                    where = (some_draws,) if kind == "global_sites" else (some_draws, some_rows)
                    for name, tensor in tensors.items():
                        place = outputs[kind][name][
                            where
                        ]  # squeeze() may have dropped one row's axis
                        place[...] = tensor.cpu().numpy().reshape(place.shape)
        return outputs

    def _chunk_sizes(self, draws: Draws, count: int, x: Inputs) -> tuple[int, int]:
        """Favour many draws at once, which share the layers below the first site that varies."""
        structure = self.model.structure
        rows, width = min(count_rows(x), self.model.rows_per_pass(_SHARED)), structure.width
        count = max(1, min(count, _VALUES // max(1, draws.numbers_per_draw)))
        if not structure.is_row_wise or structure.pooled_sites & set(self.sites):
            return max(1, min(count, _ACTIVATIONS // (width * count_rows(x)))), count_rows(x)
        if count > 1 and count * rows * width > _ACTIVATIONS:
            width = self._varying_width(draws, x)
        # A few rows at once keep products fast.
        count = max(1, min(count, _ACTIVATIONS // (width * min(rows, 16))))
        return count, min(rows, max(1, _ACTIVATIONS // (width * count)))

    @torch.enable_grad()
    def _varying_width(self, draws: Draws, x: Inputs) -> int:
        """Return the numbers per row in the largest activation that differs between draws."""
        widest = self.model.structure.width
        if not self.fixed or any(name in self.model.constants for name in draws):
            return widest
        first = self.model.placed(draws.take([0]))
        draw = {n: v[0].clone().requires_grad_(v.is_floating_point()) for n, v in first.items()}
        sizes = []
        for rows in (2, 3):
            few = take_rows(x, torch.zeros(rows, dtype=torch.long))
            with Seed(0).as_default(self.model.device), Watcher() as watcher:
                self.model.run({**self.fixed, **draw}, few)
            sizes.append(watcher.activations)
        if len(sizes[0]) != len(sizes[1]):  # a loop over the rows
            return widest
        return max([1, *(b - a for (a, varies), (b, _) in zip(*sizes, strict=True) if varies)])

    def _allocate(self, chunk: Outputs, count: int, rows: int) -> Outputs:
        shapes = {
            (kind, name): (count, *t.shape[1:])
            if kind == "global_sites"
            else (count, rows, *t.shape[2:])
            for kind, tensors in chunk.items()
            for name, t in tensors.items()
        }
        size = (
            sum(np.prod(shape, dtype=float) for shape in shapes.values())
            * self.model.dtype.itemsize
        )
        cheaper = "Ask for fewer draws, or summarise the pieces that predict_chunks yields."
        check_fits(size, f"Predicting {rows:,} rows with {count:,} draws", cheaper)
        return {
            kind: {
                n: torch.empty(shapes[kind, n], dtype=t.dtype).numpy() for n, t in tensors.items()
            }
            for kind, tensors in chunk.items()
        }

    def _over_draws(self, values: dict[str, Tensor], numbers: Sequence[int], x: Inputs) -> Outputs:
        one_draw: Callable = self._linearised if self._centre else self._evaluate
        if self.programs is not None:
            return self._compiled(self.programs, values, x)
        if self._can_vectorise:
            try:
                return torch.vmap(lambda draw: one_draw(draw, x))(values)
            except (RuntimeError, ValueError):  # a recurrent layer, or a branch on a value
                self._can_vectorise = False
        results = []
        for row, number in enumerate(numbers):
            with Seed(number).as_default(self.model.device):
                results.append(one_draw({name: v[row] for name, v in values.items()}, x))
        return {
            kind: {name: torch.stack([r[kind][name] for r in results]) for name in tensors}
            for kind, tensors in results[0].items()
        }

    def _compiled(self, programs: dict, values: dict[str, Tensor], x: Inputs) -> Outputs:
        from bayesnets.compiler.xla import CompiledMap

        if self._centre:
            raise CompilationError("A linearised posterior predicts with engine='eager' only.")
        key = (tuple(self.sites), *(part.shape for part in parts(x)))
        if key not in programs:
            programs[key] = CompiledMap(self._evaluate, values, x), self.family
        program, self.family = programs[key]
        return program(values, x)

    def _evaluate(self, draw: dict[str, Tensor], x: Inputs) -> Outputs:
        replay = self.model.run({**self.fixed, **draw}, x)
        self.family, parameters = describe(replay.observation.distribution, replay.rows)
        if unknown := [name for name in self.sites if name not in replay.deterministics]:
            raise ValueError(
                f"{unknown} are not among the model's deterministic sites, "
                f"{list(replay.deterministics)}."
            )
        by_row = self.model.structure.row_sites
        return {
            "parameters": parameters,
            "sites": {n: replay.deterministics[n] for n in self.sites if n in by_row},
            "global_sites": {n: replay.deterministics[n] for n in self.sites if n not in by_row},
        }

    def _linearised(self, draw: dict[str, Tensor], x: Inputs) -> Outputs:
        """f(centre) + J offset, on scales where sites and parameters are unconstrained.

        For the sites that have a centre, ``draw`` holds the offsets.
        """
        counts: Outputs = {}

        def unconstrained(free: dict[str, Tensor]) -> Outputs:
            outputs = self._evaluate(draw | {n: self._links[n](v) for n, v in free.items()}, x)
            for name, value in outputs["parameters"].items():
                if value.is_floating_point() and (link := self._link(name)):
                    outputs["parameters"][name] = link.inv(value)
            for kind, tensors in outputs.items():  # only floats have derivatives
                counts[kind] = {n: t.dtype for n, t in tensors.items() if not t.is_floating_point()}
                tensors |= {name: tensors[name].double() for name in counts[kind]}
            return outputs

        derivative = forward_mode if self._can_vectorise else backward_twice
        offsets = {name: draw[name] for name in self._centre}
        with plain_kernels(self.model.networks):
            outputs, changes = derivative(unconstrained, self._centre, offsets)
        for kind, tensors in outputs.items():
            for name, value in tensors.items():
                change = changes[kind][name]
                if name in counts[kind]:
                    tensors[name] = value.to(counts[kind][name])
                elif kind == "parameters" and (link := self._link(name)):
                    # At the edge of its range, such as a rate of 0, a parameter stays put.
                    tensors[name] = link(value + change.nan_to_num().clamp(-_FARTHEST, _FARTHEST))
                else:
                    tensors[name] = value + change
        return outputs

    def _link(self, name: str) -> Transform | None:
        """Return the map from the real line to a parameter's range, if it needs one."""
        allowed = self.family.constraint(name)
        if constraints.is_dependent(allowed) or allowed.is_discrete or is_unconstrained(allowed):
            return None
        return transform_to(allowed)
