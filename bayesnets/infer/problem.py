"""Everything that a method is given."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from bayesnets.infer.feasible import drawn_in
from bayesnets.infer.start import Start
from bayesnets.infer.stopping import Validation
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, row_size
from bayesnets.posterior.checks.report import Finding
from bayesnets.runtime.data import Data, Stream, Table
from bayesnets.runtime.runner import Runner
from bayesnets.runtime.seeds import Seed

_MOST_AT_ONCE = 2**22  # numbers in a pass over all rows


@dataclass
class Problem:
    """A checked model with its data.

    Attributes
    ----------
    function
        The model as the user gave it.
    model
        The inspected model, with any extension that the method asked for.
    validation
        Held-out rows for early stopping.
    may_tune
        Whether a method may settle from the data what the user left open.
    narrow
        Gives a cheaper problem that is the same while only some sites vary; see ``with_only``.
    held
        Unconstrained values of point estimates that were found beforehand.
    settled
        What a method did settle, for ``Posterior.info``.
    overfits
        Whether a trial has shown that a larger table needs tuning.
    findings
        What has been measured of the fit's soundness, by the name of the check.
    """

    function: Callable
    model: BoundModel
    data: Data
    runner: Runner
    seed: Seed
    start: Start
    validation: Validation | None = None
    may_tune: bool = True
    narrow: Callable[["Problem", Collection[str]], "Problem"] | None = None
    held: Mapping[str, Tensor] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    overfits: bool = False

    @cached_property
    def density(self) -> Density:
        """The density over all other sites. A trained batch norm keeps its statistics."""
        return Density(self.model, self.held, batch_statistics=not self.start.is_trained)

    @cached_property
    def some_rows(self) -> Batch:
        """A few rows to run the model on; all of them, if the model needs that."""
        if not self.model.shortcuts.minibatches:
            return self.data.everything()
        return next(self.data.shuffled(32, self.seed / "rows"))

    @property
    def has_many_rows(self) -> bool:
        """Whether a pass over all rows is dear beside a minibatch, where there may be any."""
        return self.model.shortcuts.minibatches and self.numbers_read > _MOST_AT_ONCE

    @cached_property
    def gathered(self) -> Data:
        """The data as a table, unless a loader's rows are many, or differ in shape."""
        if isinstance(self.data, Stream) and not self.has_many_rows:
            return self.data.gathered()
        return self.data

    @cached_property
    def rows(self) -> Tensor:
        """The data's total weight. A tensor, because a number would be compiled into the step."""
        return self.density.prior_mean.new_tensor(self.data.total_weight)

    @property
    def activations(self) -> int:
        """Numbers in the model's largest tensor, on all the rows."""
        return self.model.activations(len(self.data))

    @property
    def numbers_read(self) -> int:
        """The same, plus the inputs: roughly the cost of a model that has no hidden layer."""
        row = row_size(self.some_rows.x) if self.model.has_rows else 0
        return self.activations + len(self.data) * row

    def with_only(self, varying: Collection[str]) -> "Problem":
        """Return the problem to go on with, if all other sites will stay at their start."""
        return self.narrow(self, varying) if self.narrow else self

    def note(self, *findings: Finding) -> None:
        """Add to the fit's report. A check that is made again replaces its earlier finding."""
        self.findings.update({finding.check: finding for finding in findings})

    def require_latents(self, method: str, least: int = 1) -> None:
        """Refuse a model with too little for the method to be uncertain about."""
        if self.density.latent_size < least:
            raise ValueError(
                f"{method} needs at least {least} latent number(s), and the model has "
                f"{self.density.latent_size}. Give more of its unknowns a prior, or change method."
            )

    def batch_size(self, requested: int | None, usual: int = 128) -> int | None:
        """Return the batch size to use; None stands for all rows."""
        if not self.model.shortcuts.minibatches:
            return None
        return requested or (usual if len(self.data) > 2 * usual else None)

    def starts(self, count: int) -> list[Tensor]:
        """Return where each member or chain begins."""
        rows = self.some_rows if self.start.is_warm else None
        starts = self.start.vectors(self.density, rows, self.seed / "start", count)
        if not self.model.has_walls:
            return starts
        data = self.data if isinstance(self.data, Table) else Table(self.some_rows)
        return [drawn_in(self.density, data, start) for start in starts]
