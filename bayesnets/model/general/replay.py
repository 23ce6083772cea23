"""Replay a model that has any number of observed sites, of any shapes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.distributions.torch_distribution import MaskedDistribution
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import Categorical

from bayesnets.model.discovery import Discovery
from bayesnets.model.flows import modules_in, scored_now
from bayesnets.model.general.sampling import quantile
from bayesnets.model.observation import Observation
from bayesnets.model.replay import Message, Replay, Statement
from bayesnets.model.sites import shape_of
from bayesnets.process import LOCK


@contextmanager
def plates_of(size: Callable[[str, int | None], int | None]) -> Iterator[None]:
    """Let ``size(name, subsample_size)`` say how much of each plate to take; None takes all.

    Pyro refuses a subsample of another size than the plate's, so no handler can do this.
    """
    with LOCK:
        pyros = vars(SubsampleMessenger)["_subsample"]

        def subsample(name: str, full: Any, part: Any, given: Any, *rest: Any) -> Any:
            return pyros(name, full, part if given is not None else size(name, part), given, *rest)

        try:
            setattr(SubsampleMessenger, "_subsample", staticmethod(subsample))  # noqa: B010
            yield
        finally:
            setattr(SubsampleMessenger, "_subsample", pyros)  # noqa: B010


class GeneralReplay(Replay):
    """A replay with Pyro's own broadcasting. A plate is whole, unless ``values`` has its indices.

    Attributes
    ----------
    observed
        Sites that count as observed even if they are given no value.
    redrawn
        Sites for which ``values`` holds levels in (0, 1), at which to take the prior's quantiles.
    given
        The observed sites that were given a value.
    simulates
        Whether observed sites are drawn afresh, whatever they are given.
    replicates
        If not None, this receives a fresh draw of each observed site.
    marginal
        The log density of all that depends on the discrete latents, once those are summed out.
    """

    observed: Collection[str] = ()
    redrawn: Collection[str] = ()
    simulates = False
    replicates: dict[str, Tensor] | None = None
    marginal: Tensor | float = 0.0
    _aligns_columns = True  # (n, 1) beside (n,) is a slip, which would make an n × n density

    def __enter__(self) -> "GeneralReplay":
        self._contexts, self.given = ExitStack(), set[str]()
        self._contexts.enter_context(plates_of(self._part_of_plate))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._contexts:
            super().__exit__(*error)

    def log_likelihood(self, weight: Tensor) -> Tensor:
        """Return the sum over all observed sites. With no rows to tell apart, all weigh alike."""
        terms = [observation.by_row().sum() for observation in self.observations.values()]
        return (weight.mean() * sum(terms, self.marginal)).to(weight.dtype)

    def observe(self, name: str, distribution: Any, value: Tensor | None, weight: Any) -> Tensor:
        """Take note of an observed site, and return its value."""
        shape = shape_of(distribution)
        if self.simulates:
            value = distribution.sample()
        elif value is not None:
            self.given.add(name)
        elif name in self.redrawn:
            value = quantile(distribution, self.values[name])
        else:  # nothing that is wanted depends on it
            value = torch.zeros(shape, dtype=torch.long if _takes_labels(distribution) else None)
        seen = torch.as_tensor(value)
        seen = seen if seen.is_floating_point() else seen.to(self._dtype)
        if {tuple(seen.shape), tuple(shape)} == {(seen.numel(),), (seen.numel(), 1)}:
            seen = seen.reshape(shape) if self._aligns_columns else seen
        batch = seen.shape[: max(0, seen.ndim - len(distribution.event_shape))]
        try:
            batch = torch.broadcast_shapes(
                batch, distribution.batch_shape, getattr(weight, "shape", ())
            )
        except RuntimeError:
            raise ValueError(
                f"The distribution at {name!r} has shape {tuple(shape)}, but what it observes has "
                f"shape {tuple(seen.shape)}. They must agree, or broadcast."
            ) from None
        if batch != distribution.batch_shape:
            distribution = distribution.expand(batch)
        core, _, weight, _ = Observation.of(distribution, seen, weight)
        if self.replicates is not None:
            self.replicates[name] = core.sample()
        core = scored_now(core, seen) if modules_in(core) else core
        self.observations[name] = Observation(core, seen, weight)
        return value

    def _pyro_sample(self, msg: Message) -> None:
        name, distribution = msg["name"], msg["fn"]
        core = (
            distribution.base_dist if isinstance(distribution, MaskedDistribution) else distribution
        )
        if isinstance(core, Delta):  # which is how a reparameterised site gets its value
            msg["stop"] = True
            msg["value"] = self.deterministics[name] = (
                core.v if msg["value"] is None else msg["value"]
            )
            if core is distribution or distribution._mask is not False:
                self.factors[name] = Statement(distribution, msg["value"], self._weight(msg))
        else:
            msg["is_observed"] = msg["is_observed"] or name in self.observed
            super()._pyro_sample(msg)
            if modules_in(distribution):
                msg["fn"] = scored_now(distribution, msg["value"])
                if name in self.latents:
                    self.latents[name] = self.latents[name]._replace(distribution=msg["fn"])

    def _latent(self, msg: Message) -> Tensor:
        if msg["name"] in self.redrawn:
            return quantile(msg["fn"], self.values[msg["name"]])
        return super()._latent(msg)

    def _part_of_plate(self, name: str, size: int | None) -> int | None:
        return len(self.values[name]) if name in self.values else None

    def _plate(self, msg: Message) -> None:
        if msg["value"] is None:
            msg["value"] = self.values.get(msg["name"], torch.arange(msg["fn"].size))


class GeneralDiscovery(GeneralReplay, Discovery):
    """The first run of such a model.

    Attributes
    ----------
    priors
        The distribution at every site, as the model gave it.
    """

    def __init__(
        self,
        function: Callable,
        observed: Collection[str],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.observed, self.priors = observed, dict[str, Any]()
        super().__init__(function, torch.empty(0), None, dtype, device)

    def _pyro_sample(self, msg: Message) -> None:
        self.priors[msg["name"]] = msg["fn"]
        self._note_plates(msg)  # also of a site that turns out to be deterministic
        super()._pyro_sample(msg)

    def _meet_flow(self, name: str) -> None:
        """It is scored as it is met."""

    def observe(self, name: str, distribution: Any, value: Tensor | None, weight: Any) -> Tensor:
        """Refuse a distribution that repeats its targets along an axis that is no plate's."""
        value = super().observe(name, distribution, value, weight)
        seen, core = self.observations[name].value, self.observations[name].distribution
        batch = distribution.batch_shape
        own = seen.shape[: max(0, seen.ndim - len(distribution.event_shape))]
        for axis, size in enumerate(reversed(batch), 1):
            is_repeated = size > 1 and (axis > len(own) or own[-axis] == 1) and own.numel() > 1
            if is_repeated and -axis not in self.plates[name].values():
                raise ValueError(
                    f"The distribution at {name!r} has shape {tuple(shape_of(core))}, but what it "
                    f"observes has shape {tuple(seen.shape)}, so each target would count {size} "
                    "times. Squeeze an output of shape (rows, 1) inside a plate."
                )
        return value


def _takes_labels(distribution: Any) -> bool:
    return isinstance(Observation.of(distribution, torch.zeros(()), None).distribution, Categorical)
