"""Evaluate many draws on many rows, in chunks that fit in memory."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bayesnets.compiler.derivatives import backward_twice
from bayesnets.errors import CompilationError
from bayesnets.limits import check_fits
from bayesnets.model.bound import BoundModel
from bayesnets.model.indices import checked_indices
from bayesnets.model.inputs import Inputs, apply, count_rows, parts, take_rows
from bayesnets.model.provenance import Provenance
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.function import DrawFunction, Outputs
from bayesnets.posterior.kernels import fast_kernels
from bayesnets.predictive.families import Family
from bayesnets.process import numpy_generator_kept
from bayesnets.runtime.seeds import Seed

# Numbers held at once: in draws' values, in one activation of all those draws, in a shared one.
_VALUES, _ACTIVATIONS, _SHARED = 2**26, 2**21, 2**23
_ON_A_GPU = 2**25  # in any activation: a CPU's should stay in its cache, but a card needs work
# Parameters are not held unasked beyond this many numbers in all, and this many for one row.
_HELD, _HELD_FOR_ROW = 2**25, 2**18


class Predictor:
    """Evaluates a result's draws, on rows of one shape.

    Parameters
    ----------
    sites
        Deterministic sites to keep.
    programs
        If given, chunks run on the compiled engine, and their programs are kept here.
    """

    def __init__(
        self,
        model: BoundModel,
        result: FitResult,
        sites: Sequence[str] = (),
        programs: dict | None = None,
    ) -> None:
        if programs is not None and result.linearised_at:
            raise CompilationError("A linearised posterior predicts with engine='eager' only.")
        self._model, self._draws, self._programs = model, result.draws, programs
        self._function = DrawFunction(model, result, sites)
        self._can_vectorise = True
        self._measured: tuple[int, int] | None = None
        if not model.structure.is_repeatable:
            self._loop_over_draws()

    @torch.inference_mode(False)  # which would turn derivatives into zeros
    @torch.no_grad()
    def __call__(
        self, numbers: Sequence[int], x: Inputs, y: Tensor | None = None
    ) -> tuple[Family, Outputs]:
        """Return the family, and NumPy arrays with the given draws first, then rows."""
        # Once it has freed a block this large, glibc reuses smaller ones. Otherwise it returns each
        # activation to the system, and page faults take a third of the time.
        np.empty(31 * 2**20, np.uint8)
        x = apply(lambda part: part.clone() if part.is_inference() else part, x)
        rows = count_rows(x)
        outputs: Outputs = {}
        draws_at_once, rows_at_once = self._chunk_sizes(len(numbers), x)
        for first in range(0, len(numbers), draws_at_once):
            some_draws = slice(first, first + draws_at_once)
            values = self._function.prepared(self._draws.take(numbers[some_draws]))
            for start in range(0, rows, rows_at_once):
                some_rows = slice(start, start + rows_at_once)
                data = take_rows(x, some_rows), *([] if y is None else [y[some_rows]])
                with checked_indices(self._model.device):
                    chunk = self._over_draws(values, numbers[some_draws], data)
                outputs = outputs or self._allocate(chunk, len(numbers), rows)
                for kind, tensors in chunk.items():
                    where = (some_draws,) if kind == "global_sites" else (some_draws, some_rows)
                    for name, tensor in tensors.items():
                        place = outputs[kind][name][where]  # one row may have lost its axis
                        place[...] = tensor.detach().cpu().numpy().reshape(place.shape)
        return self._function.family, outputs

    def outline(self, numbers: Sequence[int], x: Inputs) -> tuple[Family, Outputs] | None:
        """Return stand-ins for the parameters, if these are huge and could be had later as well.

        A direct model is a pure function, whereas a hand-written one may read globals that change.
        """
        model, count, rows = self._model, len(numbers), count_rows(x)

        def is_huge(width: int) -> bool:
            return count * width > max(_HELD_FOR_ROW, _HELD // rows)

        if not (model.is_direct and model.shortcuts.chunks and is_huge(self._rough_width(x))):
            return None
        family, outputs = self(numbers[:1], take_rows(x, slice(1)))
        one = outputs.pop("parameters")
        if any(outputs.values()) or not is_huge(sum(value.size for value in one.values())):
            return None
        return family, {n: np.broadcast_to(v, (count, rows, *v.shape[2:])) for n, v in one.items()}

    def _chunk_sizes(self, count: int, x: Inputs) -> tuple[int, int]:
        """Favour many draws at once, which share the layers below the first site that varies."""
        structure, shortcuts = self._model.structure, self._model.shortcuts
        rows, width = count_rows(x), self._rough_width(x)
        is_cpu = self._model.device.type == "cpu"
        room, shared_room = (_ACTIVATIONS, _SHARED) if is_cpu else (_ON_A_GPU, _ON_A_GPU)
        count = max(1, min(count, _VALUES // max(1, self._draws.numbers_per_draw)))
        is_pooled = shortcuts.pooled_sites & {*self._function.sites, *structure.row_factors}
        if is_pooled or not shortcuts.chunks:
            return max(1, min(count, room // (width * rows))), rows
        shared = width
        if count > 1 and count * rows * width > room:
            shared, width = self._measured = self._measured or self._widths(x)
        rows = min(rows, max(1, shared_room // shared))
        # A few rows at once keep products fast.
        count = max(1, min(count, room // (width * min(rows, 16))))
        return count, min(rows, max(1, room // (width * count)))

    def _rough_width(self, x: Inputs) -> int:
        """Guess the numbers per row in the largest activation: images may outgrow the fit's."""
        if not self._model.has_rows:
            return max(self._model.structure.width, 1)
        fitted = sum(math.prod(field.shape) for field in self._model.schema.fields.values())
        size = sum(part[0].numel() for part in parts(x))
        return max(size, self._model.structure.width * math.ceil(size / max(1, fitted)), 1)

    def _widths(self, x: Inputs) -> tuple[int, int]:
        """Measure that, and the same among the activations that differ between draws."""
        draw = {n: v[0] for n, v in self._function.prepared(self._draws.take([0])).items()}
        values, two = self._function.fixed | draw, take_rows(x, [0, 0])
        provenance = Provenance(values)
        provenance.mark(draw, "draw")
        provenance.mark(two, "x")
        with self._seeded(0), checked_indices(self._model.device):
            self._model.predict(values, two, layers=provenance)
        shared, varying = (
            max([2, *(n for n, sources in provenance.activations if sources >= marks)]) // 2
            for marks in ({"x"}, {"x", "draw"})
        )
        return shared, varying

    def _allocate(self, chunk: Outputs, count: int, rows: int) -> Outputs:
        shapes = {
            (kind, name): (count, *t.shape[1:])
            if kind == "global_sites"
            else (count, rows, *t.shape[2:])
            for kind, tensors in chunk.items()
            for name, t in tensors.items()
        }
        numbers = sum(np.prod(shape, dtype=float) for shape in shapes.values())
        what = f"Predicting {rows:,} rows with {count:,} draws"
        cheaper = "Ask for fewer draws, or summarise the pieces that predict_chunks yields."
        check_fits(numbers * self._model.dtype.itemsize, what, cheaper)
        return {
            kind: {
                name: torch.empty(shapes[kind, name], dtype=t.dtype, device="cpu").numpy()
                for name, t in tensors.items()
            }
            for kind, tensors in chunk.items()
        }

    def _over_draws(
        self, values: dict[str, Tensor], numbers: Sequence[int], data: tuple
    ) -> Outputs:
        if self._programs is not None:
            return self._compiled(self._programs, values, data)
        if self._can_vectorise:
            noise = "error" if self._model.has_rows else "different"  # for redrawn latents
            mapped = torch.vmap(lambda draw: self._function(draw, *data), randomness=noise)
            try:
                with fast_kernels(self._model):
                    return mapped(values)
            except (RuntimeError, ValueError):  # a recurrent layer, or a branch on a value
                self._loop_over_draws()
        results = []
        for row, number in enumerate(numbers):
            with self._seeded(number):
                results.append(self._function({n: v[row] for n, v in values.items()}, *data))
        return tree_map(lambda *tensors: torch.stack(tensors), *results)

    def _compiled(self, programs: dict, values: dict[str, Tensor], data: tuple) -> Outputs:
        with numpy_generator_kept():
            from bayesnets.compiler.xla import CompiledMap

        function = self._function
        key = (*function.sites, *((t.shape, t.dtype) for t in tree_leaves((values, data))))
        if key not in programs:
            program = CompiledMap(lambda draw, data: function(draw, *data), values, data)
            programs[key] = program, function.family
        program, function.family = programs[key]
        return program(values, data)

    def _loop_over_draws(self) -> None:
        self._can_vectorise, self._function.derivative = False, backward_twice

    def _seeded(self, number: int) -> AbstractContextManager:
        """A model that draws random numbers of its own gets the same for each draw, every time."""
        if self._model.structure.is_repeatable:
            return nullcontext()
        return Seed(number).as_default(self._model.device)
