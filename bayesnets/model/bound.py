"""A user's Pyro function bound to data, and inspected once so that later runs can be trusted."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import transform_to

from bayesnets.compiler.derivatives import plain_kernels
from bayesnets.model.bags import PlainBags
from bayesnets.model.discovery import Discovery
from bayesnets.model.frozen import HALVES
from bayesnets.model.indices import checked_indices
from bayesnets.model.inputs import Batch, Inputs, Schema, count_rows
from bayesnets.model.layers import Layers, running_statistics
from bayesnets.model.program import Program
from bayesnets.model.provenance import Provenance
from bayesnets.model.reading import NOTHING_OBSERVED, NUMBERS_AT_ONCE, Reading
from bayesnets.model.replay import NotByRowsError, Replay
from bayesnets.model.shortcuts import FAILURES, Derandomised, Point, Shortcuts, agree, spread_points
from bayesnets.model.sites import Role, bounds_of
from bayesnets.model.soft_labels import SoftCategorical
from bayesnets.model.structure import Structure
from bayesnets.model.targets import TargetFormat, format_of, targets_for
from bayesnets.model.training import TrainingMode
from bayesnets.model.walls import margin_of
from bayesnets.process import seeded


class BoundModel:
    """A Pyro function ``model(x, y=None)`` with one observed site, whose rows are independent.

    Any other model is refused, and is bound by ``general.GeneralModel`` instead.

    Parameters
    ----------
    function
        The model.
    x, y
        Rows to inspect it on, as the user gave them. Without ``y``, the last site is the observed.
    device
        Where to run; by default, where the model's modules are, or else where ``x`` is.
    schema
        How to read ``x``, if that is known already.
    constants
        An earlier fit's frozen weights and buffers, to use wherever name and shape agree.
    also_at
        Values of the sites at which the shortcuts must hold too.

    Attributes
    ----------
    sites, constants, modules
        As in ``Program``.
    observed
        Name of the observed site.
    plates
        The size of each plate around each site, outermost first.
    structure, shortcuts
        What the model is made of, and what may stand in for it.
    rows_checked
        On how many rows the shortcuts were compared with the definition.
    may_surprise
        Whether the model is hand-written or branches, so that a shortcut may fail at other points.
    target_format
        How a ``BNN`` reads padding, gaps and soft labels; None for any other model.
    terms_read_y
        Whether a mask, a scale or a row's factor depends on the targets, beyond that format.
    is_direct
        Whether ``predict`` passes by Pyro's stack and the user's modules, and so needs no lock.
    running_statistics
        Names, among the constants, of the mean and variance of each unfrozen batch norm.
    held_statistics
        What ``holding`` has frozen them at.
    has_walls
        Whether some values of the sites make the data impossible.
    """

    has_rows = True
    held_statistics: Point = MappingProxyType({})

    def __init__(
        self,
        function: Callable,
        x: Any,
        y: Any = None,
        device: torch.device | str | None = None,
        schema: Schema | None = None,
        constants: Mapping[str, Tensor] | None = None,
        also_at: Iterable[Point] = (),
    ) -> None:
        self.function, self._reading = function, Reading(function, x, y, device, schema)
        self.schema, self.dtype = self._reading.schema, self._reading.dtype
        self.device, self.target_format = self._reading.device, format_of(function)
        inputs = self.convert(x)
        targets = None if y is None else self._targets(y, inputs)
        with seeded(0, self.device), checked_indices(self.device):
            some = self._reading.largest_batch(inputs, targets)
            self._inspect(inputs, targets, some, constants or {}, also_at)
            if not self.shortcuts.minibatches and len(some) < count_rows(inputs):
                self._inspect(inputs, targets, slice(None), constants or {}, also_at)
        self.running_statistics = running_statistics(self.modules)
        if targets is not None:
            self.training_mode(Batch.of(inputs, targets, self.dtype).take(some)).warn()

    def holding(self, statistics: Point) -> "BoundModel":
        """Return the model with every batch norm frozen at these statistics, if there are any."""
        if not statistics:
            return self
        held = copy.copy(self)
        held.constants, held.held_statistics = self.constants | dict(statistics), statistics
        held.running_statistics = []
        return held

    def begin_at(self, starts: Point) -> None:
        """Move the sites' starts to these unconstrained values, as the data rule out their own."""
        self.sites.update({n: replace(self.sites[n], start=start) for n, start in starts.items()})
        self.has_walls = True

    def convert(self, x: Any) -> Inputs:
        """Return a user's input as checked tensors."""
        return self.schema.convert(x, self.dtype, self.device)

    def batch(self, x: Any, y: Any) -> Batch:
        """Return a user's rows as checked tensors."""
        inputs = self.convert(x)
        return Batch.of(inputs, self._targets(y, inputs), self.dtype)

    def placed(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return values on the model's device, with floats in its dtype, as it keeps them."""
        halves = {name: own.dtype for name, own in self.constants.items() if own.dtype in HALVES}
        return {
            n: v.to(self.device, self.dtype)
            if v.is_floating_point() and v.dtype != halves.get(n)
            else v.to(self.device)
            for n, v in values.items()
        }

    def run(
        self,
        values: Point,
        x: Inputs,
        y: Tensor | None = None,
        *,
        free: Point | None = None,
        from_prior: bool = False,
        layers: Layers | None = None,
    ) -> Replay:
        """Replay the model as Pyro runs it.

        ``values`` holds sites as the model sees them, masks, and any constants to override.
        ``free`` holds further sites in unconstrained space. ``from_prior`` draws the latent sites
        that have no value.
        """
        replay = self._replay(values, x, free or {}, from_prior)
        self._call(self._program.call, replay, layers, x, y)
        if skipped := [n for n, s in self.sites.items() if s.is_latent and n not in replay.latents]:
            raise ValueError(f"The model no longer visits its latent sites {skipped}.")
        return replay

    def predict(
        self, values: Point, x: Inputs, y: Tensor | None = None, layers: Layers | None = None
    ) -> Replay:
        """Return the observed and deterministic sites: a pure, differentiable function."""
        if not self.is_direct:
            return self.run(values, x, y, layers=layers)
        return self._call(self._program.call_directly, self._replay(values, x, {}), layers, x, y)

    def holds_at(self, points: Sequence[Point], x: Any, y: Any) -> bool:
        """Tell whether the shortcuts agree with the definition at these values of the sites too."""
        if not points:
            return True
        rows = self.batch(x, y)
        if self.shortcuts.minibatches:
            rows = rows.take(self._reading.largest_batch(rows.x, rows.y))
        with seeded(0, self.device), self.comparable():
            found = self.shortcuts.checked(self._run_at, self.structure, rows, points)
        kept = [(s.chunks, s.minibatches, [*s.fixed_priors]) for s in (found, self.shortcuts)]
        return kept[0] == kept[1]

    @contextmanager
    def comparable(self) -> Iterator[None]:
        """Make trial runs repeat despite a model's own random numbers, and fail as on a CPU."""
        with ExitStack() as modes:
            modes.enter_context(checked_indices(self.device))
            if not self.structure.is_repeatable:
                modes.enter_context(seeded(0, self.device))
                modes.enter_context(Derandomised())
            yield

    def training_mode(self, rows: Batch) -> TrainingMode:
        """Return a trial of the modules in training mode, on these rows and near the start."""
        with seeded(0, self.device):
            near = next(spread_points(self.sites, branches=False))

        def run(constants: Point, layers: Layers) -> Replay:
            return self.run(constants, rows.x, rows.y, free=near, layers=layers)

        return TrainingMode(self.modules, self.constants, run, self.device)

    def has_moving_support(self, name: str) -> bool:
        """Tell whether a latent site's range may depend on other sites, and so on the draw."""
        site = self.sites[name]
        has_bounds = any(isinstance(v, Tensor) for v in bounds_of(site.support))
        is_fixed = not site.is_latent or name in self.shortcuts.fixed_priors
        return not is_fixed and (has_bounds or name in self._after_branch)

    def activations(self, rows: int) -> int:
        """Return the numbers in the largest activation. A general model's has all its rows."""
        return self.structure.width * (rows if self.has_rows else 1)

    def rows_per_pass(self, numbers: int = NUMBERS_AT_ONCE) -> int:
        """Return how many rows keep the largest activation within that many numbers."""
        return max(1, numbers // self.structure.width) if self.shortcuts.chunks else 2**62

    @contextmanager
    def with_every_derivative(self) -> Iterator[None]:
        """Avoid the fused kernels that cannot be differentiated twice, if the model has any."""
        is_recurrent = self.modules.is_recurrent
        with ExitStack() as stack:
            if is_recurrent or self.structure.attends:
                stack.enter_context(plain_kernels(is_recurrent))
            if "embedding_bag" in self.structure.calls:
                stack.enter_context(PlainBags())
            yield

    def _targets(self, y: Any, inputs: Inputs) -> Tensor:
        return targets_for(self.function, y, count_rows(inputs), self.dtype, self.device)

    def _adopt(self, first: Discovery, constants: Point) -> None:
        """Take over what the first run revealed."""
        self._program, self.modules = Program(first), first.modules
        self.sites, self.constants = self._program.sites, self._program.constants
        self._after_branch = first.after_branch
        self.plates = {
            site: {name: first.plate_sizes[name] for name, axis in plates.items() if axis}
            for site, plates in first.plates.items()
            if any(plates.values())
        }
        for name, own in self.constants.items():
            if name in constants and constants[name].shape == own.shape:
                self.constants[name] = constants[name].to(own)

    def _values(self, values: Point, free: Point) -> Point:
        points = {
            name: transform_to(self.sites[name].support)(value)
            for name, value in free.items()
            if not self.sites[name].is_latent
        }
        return {**self.constants, **values, **points}

    def _replay(self, values: Point, x: Inputs, free: Point, from_prior: bool = False) -> Replay:
        values, rows = self._values(values, free), count_rows(x)
        return Replay(values, free, rows, self.dtype, self.observed, self._row_factors, from_prior)

    def _call(self, call: Callable, replay: Replay, layers: Layers | None, *args: Any) -> Replay:
        call(replay, layers or Layers(replay.values), *args)
        if not replay.observations:
            raise ValueError(f"The model must visit the site {self.observed!r} when y is None too.")
        return replay

    def _run_at(self, values: Point, rows: Batch) -> Replay:
        return self.run(values, rows.x, rows.y)

    def _run_freely(self, free: Point, rows: Batch) -> Replay:
        return self.run({}, rows.x, rows.y, free=free)

    def _inspect(
        self, x: Inputs, y: Tensor | None, some: Any, constants: Point, also_at: Iterable[Point]
    ) -> None:
        first, rows = self._reading.discover(x, y, some)
        self._adopt(first, constants)
        self.observed = _observed_site(first, rows.y, self.target_format)
        self._row_factors: Mapping[str, int] = {}
        self.has_walls = self._walls_move(first, rows)
        if not self.has_walls:  # or else another start may hold the targets
            first.observations[self.observed].check_support()
        self.rows_checked, self.target = first.rows, rows.y[:0]
        few = self._find_structure(first, rows)
        near, *far = spread_points(self.sites, branches=bool(first.after_branch))
        self.may_surprise = bool(far)
        with self.comparable():
            shortcuts = Shortcuts.allowed_by(first, self.structure)
            shortcuts = shortcuts.checked(self._run_freely, self.structure, rows, [near, *far])
            self.shortcuts = shortcuts.checked(self._run_at, self.structure, rows, also_at)
            seen = self._run_freely(near, few)
            self.terms_read_y = self._terms_read_y(first, seen, few)
        self.is_direct = self._runs_directly(seen, few)

    @torch.no_grad()
    def _walls_move(self, first: Discovery, rows: Batch) -> bool:
        """Tell whether the ends of a likelihood's support lie elsewhere at another point."""
        margins = {n: margin_of(o.distribution, o.value) for n, o in first.observations.items()}
        if not (known := {name: m for name, m in margins.items() if m is not None}):
            return False
        sites = [site for site in first.sites.values() if site.role is not Role.SUMMED_OUT]
        free = {site.name: site.start + 0.37 for site in sites}
        discrete = {name: first.values[name] for name in first.sites.keys() - free.keys()}
        try:
            seen = self.run(discrete, rows.x, rows.y, free=free).observations
        except FAILURES:  # the model is not defined here
            return False
        moved = {n: margin_of(o.distribution, o.value) for n, o in seen.items()}
        return any((m := moved.get(n)) is not None and not agree(m, known[n]) for n in known)

    @torch.no_grad()
    def _find_structure(self, first: Discovery, rows: Batch) -> Batch:
        """Run the model on another number of rows, and return the fewest that it accepts."""
        few, layers = rows.take(torch.arange(2 if first.rows == 3 else 3) % first.rows), Layers({})
        generators = generator_states(self.device)
        try:
            other = self.run(first.values, few.x, few.y, layers=layers)
        except FAILURES:
            few, layers = rows, Layers({})
            other = self.run(first.values, few.x, few.y, layers=layers)
        is_repeatable = generators == generator_states(self.device)
        self.structure = Structure.of(first, other, layers.dropouts, is_repeatable)
        self._row_factors = self.structure.row_factors
        for name, site in self.sites.items():
            in_plate = first.plates.get(name, {}).keys() & first.plates[self.observed].keys()
            is_sized = few is rows and first.rows in site.shape
            if site.role is Role.SUMMED_OUT or (site.is_latent and (in_plate or is_sized)):
                raise NotByRowsError(f"The latent site {name!r} is discrete, or a row's own.")
        return few

    @torch.no_grad()
    def _terms_read_y(self, first: Discovery, seen: Replay, rows: Batch) -> bool:
        """Compare a run with its like without targets, which must not change the prediction."""
        if self.target_format and not (first.is_weighed_by_handlers or self._row_factors):
            return False  # a likelihood never sees y
        ours, blind = seen.observation, self.run(seen.values, rows.x).observation
        plain = ours._replace(weight=None, factors=None)
        if not agree(plain.by_row(), plain._replace(distribution=blind.distribution).by_row()):
            raise NotByRowsError("The observed site's distribution depends on y.")
        with first.provenance as provenance:
            first.row_factors = self._row_factors
            sources = provenance.sources(first.observation.weight, first.observation.factors)
        pairs = [(ours.weight, blind.weight), (ours.factors, blind.factors)]
        pairs = [(a, b) for a, b in pairs if a is not None or b is not None]
        return bool(pairs) and (
            "y" in sources | provenance.escaped
            or not all(a is not None and b is not None and agree(a, b) for a, b in pairs)
        )

    @torch.no_grad()
    def _runs_directly(self, seen: Replay, rows: Batch) -> bool:
        """Tell whether a replica gives the same, without Pyro and without the user's tensors."""
        if not (self.modules.is_a_module and self.structure.is_repeatable):
            return False
        provenance, expected = Provenance({}), seen.observation
        provenance.mark(seen.values, "site")
        try:
            with _NoStatements():
                replay = self._replay(seen.values, rows.x, {})
                self._call(self._program.call_directly, replay, provenance, rows.x, rows.y)
        except Exception:  # whatever a module makes of being replicated
            return False
        return (
            set(map(id, self.modules.tensors().values())).isdisjoint(map(id, provenance.reads))
            and ("site" not in provenance.escaped or bool(self._after_branch))
            and (expected.weight is None) == (replay.observation.weight is None)
            and agree(expected.by_row(), replay.observation.by_row())
        )


class _NoStatements(Messenger):
    def _process_message(self, msg: Any) -> None:
        raise RuntimeError("The model makes Pyro statements of its own.")


def generator_states(device: torch.device) -> list[bytes]:
    """Return what changes if a model draws random numbers."""
    cards = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *cards)]


def _observed_site(first: Discovery, y: Tensor, target_format: TargetFormat | None) -> str:
    if not first.observations:
        raise NotByRowsError(NOTHING_OBSERVED)
    ((name, observation),) = first.observations.items()
    if target_format and isinstance(observation.distribution, SoftCategorical):
        y = y.movedim(target_format.class_axis, -1)
    seen, y = observation.value.flatten(), y.flatten().to(observation.value)
    if target_format and observation.weight is not None and observation.weight.numel() == len(y):
        y = torch.where(observation.weight.flatten() != 0, y, seen)  # the rest have stand-ins
    if len(seen) != len(y) or not torch.allclose(seen, y, equal_nan=True):
        raise NotByRowsError(f"The site {name!r} observes something other than y.")
    return name
