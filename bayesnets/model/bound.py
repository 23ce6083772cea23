"""A user's Pyro model, inspected once so that every later run can be trusted."""

from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transform_to

from bayesnets.model.discovery import Survey
from bayesnets.model.distributions import has_bounds
from bayesnets.model.inputs import Inputs, Schema, as_targets, count_rows, parts, take_rows
from bayesnets.model.modules import Networks
from bayesnets.model.program import Program
from bayesnets.model.replay import Replay
from bayesnets.model.shortcuts import TRIAL_ROWS, find_structure
from bayesnets.process import LOCK
from bayesnets.runtime.seeds import Seed

_NOTHING_OBSERVED = "The model has no observed site: add pyro.sample('y', ..., obs=y)."


class Model:
    """A Pyro function ``model(x, y=None)`` with one observed site.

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

    Attributes
    ----------
    sites, constants, networks
        As in ``Program``.
    observed
        Name of the observed site.
    structure
        What the model does with its rows.
    running_statistics
        Names, among the constants, of the mean and variance of each unfrozen batch norm.
    """

    def __init__(
        self,
        function: Callable,
        x: Any,
        y: Any = None,
        device: torch.device | str | None = None,
        schema: Schema | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"model must be a BNN or a Pyro model(x, y=None), not {function!r}.")
        self.function = function
        owned: list[Tensor] = list(Networks(function).parameters())
        given = [
            t for t in (x.values() if isinstance(x, Mapping) else [x]) if isinstance(t, Tensor)
        ]
        home = next((tensor.device for tensor in owned + given), "cpu")
        self.device = torch.empty(0, device=device or home).device  # "cuda" gains its index
        with LOCK, Seed(0).as_default(self.device), torch.enable_grad():
            survey, trial_x, y = self._find_reading(x, y, schema, _dtypes_to_try(owned, given))
            self.sites, self.constants = self._program.sites, self._program.constants
            self.observed = _observed_site(survey, y)
            self.structure = find_structure(self.run, survey, trial_x, y, self.convert(x))
        self.networks = self._program.networks
        self.running_statistics = self.networks.running_statistics()

    def convert(self, x: Any) -> Inputs:
        """Return a user's input as checked tensors."""
        return self.schema.convert(x, self.dtype, self.device)

    def run(
        self,
        values: Mapping[str, Tensor],
        x: Inputs,
        y: Tensor | None = None,
        *,
        free: Mapping[str, Tensor] | None = None,
        from_prior: bool = False,
        **layers: Any,
    ) -> Replay:
        """Replay the model.

        ``values`` holds sites as the model sees them, masks, and any constants to override.
        ``free`` holds further sites in unconstrained space. ``from_prior`` draws the latent sites
        that have no value. Other options go to ``Layers``.
        """
        free = free or {}
        points = {
            name: transform_to(self.sites[name].support)(value)
            for name, value in free.items()
            if not self.sites[name].is_latent
        }
        values = {**self.constants, **values, **points}
        replay = Replay(values, free, self.observed, count_rows(x), self.dtype, from_prior)
        try:
            self._program.call(replay, values, x, y, **layers)
        except IndexError as error:
            raise ValueError(
                f"x holds an index that is out of range for the model: {error}"
            ) from error
        if skipped := [n for n, s in self.sites.items() if s.is_latent and n not in replay.latents]:
            raise ValueError(f"The model no longer visits its latent sites {skipped}.")
        if not replay.observations:
            raise ValueError(f"The model must visit the site {self.observed!r} when y is None too.")
        return replay

    def placed(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return values on the model's device, with floats in its dtype."""
        return {
            n: v.to(self.device, self.dtype if v.is_floating_point() else None)
            for n, v in values.items()
        }

    def adopt_constants(self, constants: Mapping[str, Tensor]) -> None:
        """Use an earlier fit's frozen weights and buffers, wherever name and shape agree."""
        for name, own in self.constants.items():
            if name in constants and constants[name].shape == own.shape:
                self.constants[name] = constants[name].to(own)

    def row_terms(self, replay: Replay) -> Tensor:
        """Return each row's log-likelihood plus its factors, shape ``(rows,)``."""
        terms = replay.observation.by_row(replay.rows)
        for name, axis in self.structure.row_factors.items():
            terms = terms + replay.factors[name].by_row(replay.rows, axis)
        return terms

    def has_moving_support(self, name: str) -> bool:
        """Tell whether a latent site's range may depend on other sites, and so on the draw."""
        site = self.sites[name]
        is_fixed = name in self.structure.fixed_priors
        return site.is_latent and not is_fixed and has_bounds(site.support)

    def rows_per_pass(self, numbers: int = 2**22) -> int:
        """Return how many rows keep the largest activation within that many numbers."""
        return max(1, numbers // self.structure.width) if self.structure.is_row_wise else 2**62

    def _find_reading(
        self, x: Any, y: Any, schema: Schema | None, dtypes: list[torch.dtype]
    ) -> tuple[Survey, Inputs, Tensor]:
        """Survey the model with the first reading of ``x``, and dtype, that it accepts."""
        failures = []
        for reading, dtype in product([schema] if schema else Schema.of(x).readings(), dtypes):
            self.schema, self.dtype = reading, dtype
            inputs = self.convert(x)
            n = count_rows(inputs)
            rows = torch.linspace(0, n - 1, TRIAL_ROWS, dtype=torch.float64).long()
            targets = None if y is None else as_targets(y, n, dtype, self.device)[rows]
            inputs, survey = take_rows(inputs, rows), Survey(TRIAL_ROWS, n, dtype)
            try:
                targets = self._imagine_targets(inputs, n) if targets is None else targets
                self._program = Program(self.function, survey, self.device, inputs, targets)
            except (RuntimeError, IndexError, TypeError) as failure:
                failures.append(failure)
                continue
            used = [site.start.dtype for site in survey.sites.values()] or [dtype]
            if dtype in (reduce(torch.promote_types, used), dtypes[-1]):
                return survey, inputs, targets
        shapes = ", ".join(str((n, *part.shape[1:])) for part in parts(inputs))
        raise ValueError(
            f"model(x, y) fails on {TRIAL_ROWS} rows of x, whose shape is {shapes}: {failures[0]}. "
            "It must accept any number of rows of this form; a plain network needs bn.BNN."
        ) from failures[0]

    def _imagine_targets(self, x: Inputs, n: int) -> Tensor:
        survey = Survey(TRIAL_ROWS, n, self.dtype)
        Program(self.function, survey, self.device, x, None)
        if not survey.latents:
            raise ValueError(_NOTHING_OBSERVED)
        value = next(reversed(survey.latents.values())).value.detach()
        return value if value.ndim else value.expand(TRIAL_ROWS)


def _dtypes_to_try(owned: list[Tensor], given: list[Tensor]) -> list[torch.dtype]:
    """A module settles the dtype; a bare function reveals its own only by running."""
    if floats := [tensor.dtype for tensor in owned if tensor.is_floating_point()]:
        return floats[:1]
    offered = [tensor.dtype for tensor in given if tensor.dtype == torch.float64]
    return list(dict.fromkeys([*offered, torch.get_default_dtype(), torch.float64, torch.float32]))


def _observed_site(survey: Survey, y: Tensor) -> str:
    """Return the name of the observed site, after checking the kinds of site that the model has."""
    if not survey.observations:
        raise ValueError(_NOTHING_OBSERVED)
    ((name, statement),) = survey.observations.items()
    seen = statement.value.flatten()
    if len(seen) != y.numel() or not torch.allclose(seen, y.flatten().to(seen)):
        raise ValueError(
            f"The site {name!r} observes something other than y, so predictions would not be about "
            "y. Transform y before fitting, or use a distribution such as LogNormal."
        )
    statement.check_support()
    if survey.discrete:
        raise ValueError(
            f"The latent sites {survey.discrete} are discrete, and every method here follows "
            "gradients. Sum them out, for example with MixtureSameFamily."
        )
    return name
