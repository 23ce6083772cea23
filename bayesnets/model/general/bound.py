"""Any Pyro function bound to one call. Every run is the whole of it."""

import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from bayesnets.model.bound import BoundModel, generator_states
from bayesnets.model.flows import modules_in
from bayesnets.model.general.arguments import Call, Closure
from bayesnets.model.general.enumeration import RecoveringReplay, SummingReplay, recovered
from bayesnets.model.general.replay import GeneralDiscovery, GeneralReplay
from bayesnets.model.indices import checked_indices
from bayesnets.model.inputs import Batch, Inputs
from bayesnets.model.layers import Layers, running_statistics
from bayesnets.model.modules import Modules, chosen_device
from bayesnets.model.replay import NotByRowsError, Replay, TargetShapeError
from bayesnets.model.shortcuts import FAILURES, Point, Shortcuts, agree, spread_points
from bayesnets.model.sites import Role
from bayesnets.model.structure import Structure
from bayesnets.process import seeded

_FAILURES = (*FAILURES, AttributeError)  # as when a frame or an array has become a tensor


class GeneralModel(BoundModel):
    """A model with no rows to cut it by. Cached priors are its only shortcut.

    The runtime still feeds it batches, of placeholders that number its targets.

    Parameters
    ----------
    observed
        Sites that count as observed even if the call gives them no value.
    also_at
        As in ``BoundModel``. None caches no prior, and so saves comparing them.

    Attributes
    ----------
    arguments
        The call's ``(args, kwargs)``, with arrays as tensors.
    first
        The first run.
    summed_out
        The discrete latent sites, which are not among ``sites``.
    """

    has_rows = False

    @torch.inference_mode(False)  # for a model that takes derivatives
    def __init__(
        self,
        function: Callable,
        call: Call,
        device: torch.device | str | None = None,
        constants: Point | None = None,
        also_at: Iterable[Point] | None = (),
        observed: Collection[str] = (),
    ) -> None:
        self.function = function
        first = self.first = self._discover(call, device, observed)
        self._adopt(first, constants or {})
        self._assign_roles()
        self.running_statistics = running_statistics(self.modules)
        self.is_direct = self.terms_read_y = False
        self._row_factors = {}
        self.shortcuts = Shortcuts(False, False, frozenset(), {})
        with seeded(0, self.device), checked_indices(self.device), torch.no_grad():
            before, layers = generator_states(self.device), Layers({})
            self.replay(GeneralReplay, first.values, layers=layers)
            is_repeatable = before == generator_states(self.device)
            width = max([1, *(size for size, _ in first.provenance.activations)])
            self.structure = Structure({}, set(), [], width, is_repeatable, first.provenance.calls)
            self.has_walls = self._walls_move(first, self.batch())
            self.may_surprise = also_at is not None
            if also_at is not None:
                self._cache_priors(also_at)

    def batch(self, x: Any = None, y: Any = None) -> Batch:
        """Return a placeholder for each target."""
        count = sum(observation.value.numel() for observation in self.first.observations.values())
        zeros = torch.zeros(max(1, count), dtype=self.dtype, device=self.device)
        return Batch.of(zeros, zeros, self.dtype)

    def run(
        self,
        values: Point,
        x: Inputs | None = None,
        y: Tensor | None = None,
        *,
        free: Point | None = None,
        from_prior: bool = False,
        layers: Layers | None = None,
    ) -> Replay:
        """Replay the model, with its discrete latents summed out unless they have values."""
        if summed_out := self.summed_out.keys() - values.keys():
            options = {"summed_out": summed_out, "nesting": self._nesting}
            return self.replay(SummingReplay, values, free, from_prior, layers, **options)
        return self.replay(GeneralReplay, values, free, from_prior, layers)

    def replay(
        self,
        kind: type[GeneralReplay],
        values: Point,
        free: Point | None = None,
        from_prior: bool = False,
        layers: Layers | None = None,
        **options: Any,
    ) -> Any:
        """Run the model under a replay of this kind, with some of its attributes set."""
        free = free or {}
        replay = kind(self._values(values, free), free, 0, self.dtype, from_prior=from_prior)
        vars(replay).update(observed=self.first.observed, **options)
        self._program.call(replay, layers or Layers(replay.values))
        return replay

    def recover(self, values: Point) -> dict[str, Tensor]:
        """Draw the discrete latents from their posterior, given the other sites' values."""

        def run() -> None:
            self.replay(RecoveringReplay, values, summed_out=self.summed_out)

        found = recovered(run, self.summed_out, self._nesting)
        return {name: found[name].reshape(site.shape) for name, site in self.summed_out.items()}

    def beside(self, name: str) -> list[str]:
        """Return the statements that lie in the very plates of a site, if it is in any."""
        plates = self.first.plates
        is_vectorised = bool(plates[name]) and None not in plates[name].values()
        return [n for n in plates if is_vectorised and n != name and plates[n] == plates[name]]

    def makes_up_for(self, name: str) -> bool:
        """Tell whether another term stands in for a site's masked rows, as under censoring."""
        observations, others = self.first.observations, self.beside(name)
        if (own := observations[name].weight) is None:
            return False
        masks = (observations[other].weight for other in others if other in observations)
        return any(other in self.first.factors for other in others) or any(
            mask is not None and mask.shape == own.shape and (mask != 0).equal(own == 0)
            for mask in masks
        )

    def digests(self) -> list[int]:
        """Return a checksum of each array among the arguments."""
        arrays = [a for a in tree_leaves(self.arguments) if isinstance(a, Tensor) and a.ndim]
        dense = (array.detach().cpu().to_dense().float() for array in arrays)
        return [zlib.crc32(array.numpy().tobytes()) for array in dense]

    def sized_by(self, rows: int) -> list[str]:
        """Return the latents that grow if the rows are given twice, or else have that length."""

        def twice(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:1] == (rows,):
                return torch.cat([value, value])
            return 2 * rows if isinstance(value, int) and value == rows > 1 else value

        args, kwargs = tree_map(twice, self.arguments)
        own = {name: site.shape for name, site in self.sites.items() if site.is_latent}
        try:
            with seeded(0, self.device):
                closure = Closure(self.function, args, kwargs)
                sites = GeneralDiscovery(
                    closure, self.first.observed, self.dtype, self.device
                ).sites
        except (*_FAILURES, AssertionError):
            return [name for name, shape in own.items() if rows in shape and rows > 1]
        return [name for name, shape in own.items() if name in sites and sites[name].shape != shape]

    def reads_own_target(self, name: str) -> bool:
        """Tell whether the last row of ``y`` moves its own distribution, as no forecast's does."""
        x, y = self.arguments[0]
        if y.ndim == 0 or torch.equal(y[0], y[-1]) or not self.structure.is_repeatable:
            return False
        if modules_in(self.first.priors[name]):  # a flow scores only the value that it was given
            return False
        try:
            call, values = Call(x, torch.cat([y[:-1], y[:1]])), self.first.values
            changed = GeneralModel(self.function, call, self.device, self.constants, also_at=None)
            with torch.no_grad():
                ours, theirs = (
                    model.replay(GeneralReplay, values).observations[name]._replace(weight=None)
                    for model in (self, changed)
                )
                return not agree(ours.by_row()[-1], theirs._replace(value=ours.value).by_row()[-1])
        except (*_FAILURES, IndexError, KeyError):  # the model's form depends on y
            return False

    def _discover(self, call: Call, device: Any, observed: Collection[str]) -> GeneralDiscovery:
        """Run the model on its arguments as they are, or else with floats of another precision."""
        owned = [p for p in Modules(self.function).parameters() if p.is_floating_point()]
        given = [leaf for leaf in tree_leaves(tuple(call)) if isinstance(leaf, Tensor)]
        self.device, errors = chosen_device(device, [*owned, *given]), []
        usual = owned[0].dtype if owned else torch.get_default_dtype()
        for dtype, cast in [
            (usual, np.ndarray),
            (usual, (np.ndarray, Tensor)),
            (torch.float64, (np.ndarray, Tensor)),
            (usual, ()),  # for a model that converts its arrays itself
        ]:
            self.arguments = call.arguments(self.function, self.device, dtype, cast)
            try:
                with seeded(0, self.device):
                    closure = Closure(self.function, *self.arguments)
                    first = GeneralDiscovery(closure, observed, dtype, self.device)
            except _FAILURES as error:
                errors.append(error)
                continue
            used = [s.start.dtype for s in first.sites.values() if s.start.is_floating_point()]
            self.dtype = reduce(torch.promote_types, used or [dtype])
            return first
        if isinstance(errors[0], ValueError):
            raise errors[0]
        raise ValueError(f"The model fails on these arguments: {errors[0]}") from errors[0]

    def _assign_roles(self) -> None:
        first, self.summed_out = self.first, {}
        rows = {plate for name in first.observations for plate in first.plates[name]}
        for name, site in list(self.sites.items()):
            if site.role is Role.SUMMED_OUT:
                self.summed_out[name] = self.sites.pop(name)
            elif site.role is Role.GLOBAL and rows & first.plates[name].keys():
                self.sites[name] = replace(site, role=Role.PER_ROW)
        axes = [-axis for plates in first.plates.values() for axis in plates.values() if axis]
        batches = [first.priors[name].batch_shape for name in [*first.latents, *first.observations]]
        self._nesting = max([0, *axes, *map(len, batches)])

    def _cache_priors(self, also_at: Iterable[Point]) -> None:
        if endless := [
            n for n in self.summed_out if not self.first.priors[n].has_enumerate_support
        ]:
            raise ValueError(
                f"The discrete latent sites {endless} have too many values to be summed out, and "
                "every method here follows gradients. Give each a Categorical or Bernoulli prior, "
                "with independent entries in a plate, or a continuous one."
            )
        allowed = Shortcuts.allowed_by(self.first, self.structure).fixed_priors
        fixed = {name: prior for name, prior in allowed.items() if name in self.sites}
        shortcuts, rows = replace(self.shortcuts, fixed_priors=fixed), self.batch()
        # The data never change here, so only Python that reads a site can mislead the provenance.
        points = list(spread_points(self.sites, branches=True))
        with self.comparable():
            points = points if self.first.provenance.escaped else points[:2]
            shortcuts = shortcuts.checked(self._run_freely, self.structure, rows, points)
            self.shortcuts = shortcuts.checked(self._run_at, self.structure, rows, also_at)


def bind(
    function: Callable,
    call: Call,
    by_rows: Callable[[Any, Any], BoundModel],
    in_general: Callable[[], GeneralModel],
) -> BoundModel:
    """Bind a model by its rows, which allows every method and shortcut, or else in general."""
    if not callable(function):
        raise TypeError(f"model must be a BNN or a Pyro model, not {function!r}.")
    if (rows := call.rows(function)) is None:
        return in_general()
    try:
        return by_rows(*rows)
    except _FAILURES as error:
        if isinstance(error, TargetShapeError) and call.x is not None:
            raise
        try:
            return in_general()
        except FAILURES:
            if isinstance(error, NotByRowsError) or call.x is None:
                raise
        raise  # what was wrong with x and y says more
