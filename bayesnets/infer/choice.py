"""``method="auto"``: the most faithful method that the model allows, at a bearable cost.

Cost is judged from sizes, never from a clock, so that a seed always picks the same method.
"""

from dataclasses import dataclass
from functools import cached_property

import torch

from bayesnets.compiler.tracing import trace
from bayesnets.infer.copies import are_repeated
from bayesnets.infer.method import METHODS, Method
from bayesnets.infer.methods.ensemble import Ensemble
from bayesnets.infer.methods.epistemic.enn import ENN
from bayesnets.infer.methods.hmc import NUTS
from bayesnets.infer.methods.laplace import Laplace
from bayesnets.infer.methods.laplace.anatomy import Anatomy
from bayesnets.infer.methods.map import MAP
from bayesnets.infer.methods.mclmc import MCLMC
from bayesnets.infer.methods.scaled_mclmc import ScaledMCLMC
from bayesnets.infer.methods.svi.method import SVI
from bayesnets.infer.methods.swag import SWAG
from bayesnets.infer.start import Start, initial
from bayesnets.infer.tallies import spelled_out
from bayesnets.infer.tuning.scope import is_open, is_tunable_classifier
from bayesnets.limits import check_float64
from bayesnets.model.bound import BoundModel
from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch, row_size
from bayesnets.model.shortcuts import FAILURES
from bayesnets.model.sites import Role, Site, is_unconstrained
from bayesnets.model.symmetry import has_group_effects, is_deep, is_network
from bayesnets.process import seeded
from bayesnets.runtime.data import Data, Table
from bayesnets.runtime.seeds import Seed

_READ_MINIBATCHES = ("svi", "laplace", "ensemble", "swag", "dropout", "sgld", "sghmc")
_MOST_FOR_NUTS = 5000  # latent numbers; it keeps every step's position
_MOST_TIED = 2048  # latent numbers in one dense block of Laplace's
_MANY_NUMBERS = 2e6  # in the data: NUTS then takes minutes, and few unknowns are nearly Gaussian
_MANY_ROWS = 2000
# Weights times rows in one gradient. On one core, long chains take about half a minute at the first
# budget, and short ones at the second.
_WORK_FOR_LONG_CHAINS, _MOST_WORK = 2e6, 2e7


@dataclass(frozen=True)
class Choice:
    """What ``fit`` knows before it has a method."""

    model: BoundModel
    data: Data
    start: Start
    engine: str
    has_validation: bool
    may_tune: bool

    def method(self) -> Method:
        """Return the method to run. ``docs/methods.md`` has these rules as a table."""
        sites, previous = self.model.sites.values(), self.start.previous
        if any(site.role is Role.INDEX for site in sites):
            return ENN()
        if previous and previous.method in _READ_MINIBATCHES and not previous.extension:
            kept = METHODS[previous.method]()  # these go on serving however the data grow
            if self.model.has_rows or not kept.needs_rows:
                return kept
        has_weights = any(site.is_weight for site in sites)
        if not any(site.is_latent and not _may_be_noise(site) for site in sites):
            if has_weights:  # with no prior on them, only separate runs can disagree
                return Ensemble()
            if not self._density.latent_size:
                return MAP()
        if {Role.PER_ROW, Role.POINT} <= {site.role for site in sites}:
            return SVI()  # a sampler would hold a VAE's decoder at the joint mode, which overfits
        if self.start.is_trained and has_weights:
            return Laplace() if self._suits_laplace() else SWAG() if self.model.has_rows else SVI()
        return self._for_a_network() if is_network(self.model) else self._for_a_statistical_model()

    def _for_a_statistical_model(self) -> Method:
        size = self._density.latent_size
        row = row_size(self._rows.x) if self.model.has_rows else 0
        inputs = len(self.data) * row
        if self._can_sample() and size <= _MOST_FOR_NUTS and not self.has_validation:
            is_large = inputs + self.model.activations(len(self.data)) > _MANY_NUMBERS
            return Laplace() if is_large and self._suits_laplace() else NUTS()
        # Each row reads few latents, unless the data hold a matrix to multiply them by.
        if self._affords_chains(self._work(0) + inputs):
            return MCLMC()
        return Laplace() if self._suits_laplace() else SVI()

    def _for_a_network(self) -> Method:
        situation = self.model.function, self._density, self.data, self.start
        if self.may_tune and is_tunable_classifier(*situation):
            return Ensemble()  # on few labels it is mostly as good as a sampler, and quicker
        # At a joint mode, the scale of group effects is zero or without limit.
        has_groups = has_group_effects(self.model)
        if has_groups and self._has_points:
            return self._for_groups()
        if self._affords_chains(work := self._work(len(self.data))):
            is_tuned = self.may_tune and is_open(*situation)
            if is_tuned and self._would_lose_the_noise():
                return Ensemble()
            kind, is_quick = ScaledMCLMC if is_tuned else MCLMC, work <= _WORK_FOR_LONG_CHAINS
            return kind() if is_quick else kind(chains=4, warmup=1000, thin=10)
        if has_groups:
            return self._for_groups()
        if not self.model.has_rows:
            return SVI()
        has_one_mode = not is_deep(self.model)  # where all members would meet
        may_expand = has_one_mode or len(self.data) <= _MANY_ROWS
        return Laplace() if may_expand and self._suits_laplace() else Ensemble()

    def _for_groups(self) -> Method:
        """Between its visits a group feels only its prior, and Adam then misjudges their scale."""
        is_free = isinstance(self.data, Table) and self.model.shortcuts.minibatches
        rows = min(len(self.data) // 8, int(_MOST_WORK // self._density.size))
        is_wanted = is_free and rows > 128 and not self.model.structure.convolves
        return SVI(batch_size=rows if is_wanted else None)

    def _would_lose_the_noise(self) -> bool:
        """Chains do if rows repeat, or if point estimates have learned the rows before them."""
        return self._has_points or are_repeated(spelled_out(self.data.everything()))

    def _work(self, uses: int) -> int:
        """Estimate the cost of a gradient that uses each weight so often."""
        constants = sum(tensor.numel() for tensor in self.model.constants.values())
        # Tokens use each weight many times, which only the activations show.
        activations = self.model.activations(len(self.data))
        return max(uses, 256) * (self._density.size + constants) + 32 * activations

    def _affords_chains(self, work: int) -> bool:
        """Tell whether tens of thousands of gradients over all rows compile, and are cheap."""
        model, density = self.model, self._density
        if work > _MOST_WORK or density.latent_size < 2 or not self._can_sample():
            return False
        if self.engine != "auto" or model.structure.convolves or model.running_statistics:
            return self.engine == "compiled"
        try:
            with torch.no_grad():
                tape = trace(lambda theta: [density.log_joint(theta, self._rows)], [self._theta])
        except FAILURES:
            return False
        return sum(tensor.numel() for tensor in tape.constants) <= _MOST_WORK  # data in a closure

    def _can_sample(self) -> bool:
        return isinstance(self.data, Table) and self.model.structure.is_repeatable

    @torch.enable_grad()
    def _suits_laplace(self) -> bool:
        """Tell whether the model has a curvature to measure, and no scale for a mode to shrink."""
        if not (self.model.has_rows and self.model.structure.is_repeatable):
            return False
        density = self._density.holding_points(self._theta)
        try:
            check_float64(self.model.device, "Laplace")
            with seeded(0, self.model.device):
                anatomy = Anatomy(density, self._theta[: density.size], self._rows)
                anatomy.fisher.probes(1)
        except FAILURES:
            return False
        return not anatomy.parents and anatomy.count(anatomy.coupled) <= _MOST_TIED

    @property
    def _has_points(self) -> bool:
        return self._density.latent_size < self._density.size

    @cached_property
    def _density(self) -> Density:
        return Density(self.model)

    @cached_property
    def _theta(self) -> torch.Tensor:
        return initial(self._density, Seed(0))

    @cached_property
    def _rows(self) -> Batch:
        return next(self.data.sweep(2 if self.model.shortcuts.minibatches else len(self.data)))


def _may_be_noise(site: Site) -> bool:
    return not is_unconstrained(site.support) and (site.is_builtin or site.start.numel() <= 10)
