"""Run a Pyro model at given values, and keep what it says about them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro.distributions import Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Independent, biject_to

from bayesnets.model.distributions import elementwise, is_unconstrained, shape_of, support_of
from bayesnets.model.layers import DropoutCall, Unchecked

Message = Any  # Pyro's description of one statement


class Statement(NamedTuple):
    """One ``pyro.sample`` or ``pyro.factor``, with the model's own scale and mask."""

    distribution: Distribution
    value: Tensor
    scale: float | Tensor
    mask: bool | Tensor | None

    def weighted(self, terms: Tensor) -> Tensor:
        """Apply the model's scale and mask to terms of the distribution's batch shape."""
        if isinstance(self.scale, Tensor) or self.scale != 1:
            terms = terms * self.scale
        return terms if self.mask is None else torch.where(torch.as_tensor(self.mask), terms, 0.0)

    def log_prob(self) -> Tensor:
        """Return the statement's terms of the log density, in the distribution's batch shape."""
        with Unchecked():
            return self.weighted(self.distribution.log_prob(self.value))

    def by_row(self, rows: int, axis: int = 0) -> Tensor:
        """Return the terms summed within each row, shape ``(rows,)``."""
        return self.log_prob().movedim(axis, 0).reshape(rows, -1).sum(1)

    def check_support(self) -> None:
        """Refuse observations that the distribution cannot give."""
        support = elementwise(self.distribution.support)
        if not (possible := support.check(self.value)).all():
            raise ValueError(
                f"y holds {self.value[~possible][0].tolist()}, which is out of range for the "
                f"likelihood: its support is {support}. Labels count from 0, and each class needs "
                "an output."
            )


class Replay(Messenger):
    """A strict replay: a site that has no value is an error, never a draw from its prior.

    Parameters
    ----------
    values
        Values of sites, as the model sees them.
    free
        Values of further latent sites in unconstrained space. They are mapped to the support
        here, because a support may depend on other sites.
    observed
        Name of the observed site.
    rows
        Number of rows in the input.
    dtype
        The model's floating-point type.
    from_prior
        Whether to draw the latent sites from their priors after all.
    """

    def __init__(
        self,
        values: Mapping[str, Tensor],
        free: Mapping[str, Tensor],
        observed: str | None,
        rows: int,
        dtype: torch.dtype,
        from_prior: bool = False,
    ) -> None:
        super().__init__()
        self._values, self._free, self._observed = values, free, observed
        self.rows, self._dtype, self._from_prior = rows, dtype, from_prior
        self.latents: dict[str, Statement] = {}
        self.factors: dict[str, Statement] = {}
        self.observations: dict[str, Statement] = {}
        self.deterministics: dict[str, Tensor] = {}
        self.log_jacobians: dict[str, Tensor] = {}
        self.dropouts: list[DropoutCall] = []

    @property
    def observation(self) -> Statement:
        """The observed site. Its distribution has the row axis first."""
        (statement,) = self.observations.values()
        return statement

    def _pyro_param(self, msg: Message) -> None:
        msg["value"], msg["stop"] = self._point(msg), True

    def _pyro_sample(self, msg: Message) -> None:
        name, msg["stop"] = msg["name"], True
        if site_is_subsample(msg):
            self._plate(msg)
        elif msg["infer"].get("_deterministic"):
            self.deterministics[name] = msg["value"]
        elif name in self.latents or name in self.factors or name in self.observations:
            raise ValueError(f"The model has two sites named {name!r}. Give each its own name.")
        elif isinstance(msg["fn"], Unit):
            self.factors[name] = self._statement(msg, msg["fn"], msg["value"])
        elif msg["is_observed"] or name == self._observed:
            self.observations[name] = self._observe(msg)
        else:
            msg["value"] = self._latent(msg)
            self.latents[name] = self._statement(msg, msg["fn"], msg["value"])

    def _point(self, msg: Message) -> Tensor:
        if msg["name"] not in self._values:
            raise ValueError(f"There is no value for the model's parameter {msg['name']!r}.")
        return self._values[msg["name"]]

    def _latent(self, msg: Message) -> Tensor:
        name, prior = msg["name"], msg["fn"]
        if name in self._free:
            free = self._free[name]
            if is_unconstrained(support := support_of(prior)):
                value = free
            else:
                transform = biject_to(support)
                value = transform(free)
                self.log_jacobians[name] = transform.log_abs_det_jacobian(free, value).sum()
        elif name in self._values:
            value = self._values[name]
        elif self._from_prior:
            value = prior.sample().to(self._dtype)
        else:
            raise ValueError(
                f"There is no value for the model's latent site {name!r}. The model must visit "
                "the same sites on every call."
            )
        if value.shape != shape_of(prior):
            raise ValueError(
                f"The latent site {name!r} has shape {tuple(shape_of(prior))} on these {self.rows} "
                f"rows, but its value has shape {tuple(value.shape)}. A site inside the data "
                "plate, or sized from the data, cannot carry over to new rows: move it outside the "
                "plate, and give it a fixed size."
            )
        return value

    def _observe(self, msg: Message) -> Statement:
        distribution, value = msg["fn"], msg["value"]
        if self.observations or (value is not None and not value.ndim):
            raise ValueError(
                f"The model needs exactly one pyro.sample(..., obs=y), and {msg['name']!r} is "
                "another. Use pyro.factor for any other term."
            )
        if not shape_of(distribution):
            distribution = distribution.expand((self.rows,))
        if not distribution.batch_shape:  # to_event over the rows, in place of a plate
            if not isinstance(distribution, Independent):
                raise ValueError(
                    f"The distribution at {msg['name']!r} spans all rows as one event. Make rows "
                    "independent given the latent sites."
                )
            inner = distribution.reinterpreted_batch_ndims - 1
            distribution = Independent(distribution.base_dist, inner, validate_args=False)
        shape = shape_of(distribution)
        if value is None:
            # Nothing is sampled: NaN shows up any site that is computed from the observation.
            value = msg["value"] = torch.full((), torch.nan, dtype=self._dtype).expand(shape)
        if shape[0] != self.rows or _squeezed(value.shape) != _squeezed(shape):
            raise ValueError(
                f"The distribution at {msg['name']!r} has shape {self._shown(shape)}, but y has "
                f"shape {self._shown(value.shape)}. They must agree, with rows first. Check the "
                "network's number of outputs, squeeze an output of shape (rows, 1) inside a plate, "
                "and size the plate from x."
            )
        return self._statement(msg, distribution, value.reshape(shape).to(self._dtype))

    def _shown(self, shape: torch.Size) -> tuple[int, ...]:
        """Return a shape as an error message should give it."""
        return tuple(shape)

    def _plate(self, msg: Message) -> None:
        plate = msg["fn"]
        if msg["value"] is None:
            if plate.subsample_size not in (None, plate.size, self.rows):
                raise ValueError(
                    f"The plate {msg['name']!r} subsamples. Leave out subsample_size, and pass "
                    "batch_size to the method."
                )
            msg["value"] = torch.arange(plate.subsample_size or plate.size)

    def _statement(self, msg: Message, distribution: Distribution, value: Tensor) -> Statement:
        scale = msg["scale"]
        for plate in msg["cond_indep_stack"]:  # batches carry their own N / B
            if plate.full_size != plate.size:
                scale = scale * plate.size / plate.full_size
        return Statement(distribution, value, scale, msg["mask"])


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]
