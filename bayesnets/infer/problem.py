"""Everything that a method is given, and the starting points that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import biject_to, transform_to

from bayesnets.infer.stopping import Validation
from bayesnets.model.bound import Model
from bayesnets.model.density import Density
from bayesnets.model.distributions import support_of
from bayesnets.posterior.posterior import Posterior
from bayesnets.runtime.data import Batch, Data
from bayesnets.runtime.runner import Runner
from bayesnets.runtime.seeds import Seed


@dataclass
class Problem:
    """A checked model with its data.

    Attributes
    ----------
    function
        The model as the user gave it.
    model
        The inspected model, with any extension that the method asked for.
    previous
        The posterior to warm-start from.
    trained
        Whether the modules' weights are trained already.
    validation
        Held-out rows for early stopping.
    """

    function: Callable
    model: Model
    data: Data
    runner: Runner
    seed: Seed
    previous: Posterior | None
    trained: bool
    validation: Validation | None = None

    @cached_property
    def density(self) -> Density:
        """The density over all sites. A trained batch norm keeps its statistics."""
        return Density(self.model, batch_statistics=not self.trained)

    @cached_property
    def some_rows(self) -> Batch:
        """A few rows to run the model on; all of them, if the model needs that."""
        if not self.model.structure.is_additive:
            return self.data.everything()
        return next(self.data.shuffled(32, self.seed / "rows"))

    @cached_property
    def rows(self) -> Tensor:
        """The data's total weight. A tensor, because a number would be compiled into the step."""
        return self.density.prior_mean.new_tensor(self.data.total_weight)

    def require_latents(self, method: str, least: int = 1) -> None:
        """Refuse a model with too little for the method to be uncertain about."""
        if self.density.latent_size < least:
            raise ValueError(
                f"{method} needs at least {least} latent number(s), and the model has "
                f"{self.density.latent_size}. Give more of its unknowns a prior, or change method."
            )

    def batch_size(self, requested: int | None, usual: int = 128) -> int | None:
        """Return the batch size to use; None stands for all rows."""
        if requested is not None:
            return requested
        return usual if self.model.structure.is_additive and len(self.data) > 2 * usual else None

    def starts(self, count: int) -> list[Tensor]:
        """Return where each member or chain begins. No two begin at one point."""
        seeds = [self.seed / "start" / number for number in range(count)]
        if self.previous is not None:
            known = self._starts_from(self.previous, count)
        elif self.trained:
            known = [self.density.start(seeds[0])]
        else:
            return [self.density.start(seed, fresh=n > 0) for n, seed in enumerate(seeds)]
        return known + [
            self.jittered(known[n % len(known)], seeds[n]) for n in range(len(known), count)
        ]

    def jittered(self, theta: Tensor, seed: Seed) -> Tensor:
        """Move each site by a tenth of its size."""
        sizes = {
            n: v.square().mean().sqrt().clamp(0.01, 1) for n, v in self.density.split(theta).items()
        }
        return theta + 0.1 * self.density.flatten(sizes) * seed.normal(len(theta), like=theta)

    def _starts_from(self, previous: Posterior, count: int) -> list[Tensor]:
        """Take a centre if there is one to take, else each chain's last draw, else any draws."""
        total, chains = previous.draws.count, previous.chains
        if previous._centre:
            points = [previous._centre]
        else:
            last_first = [
                (n % chains + 1) * (total // chains) - 1 - n // chains for n in range(total)
            ]
            numbers = last_first[:count] if previous.stats else range(min(count, total))
            draws = previous.draws.take(numbers)
            points = [{n: v[row] for n, v in draws.items()} for row in range(len(numbers))]
        return [self.flatten(previous.points | point) for point in points]

    @torch.no_grad()
    def flatten(self, values: dict[str, Tensor]) -> Tensor:
        """Return the vector for values as the model sees them. Sites without one begin as usual."""
        sites, theta = self.model.sites, self.density.start(self.seed / "start" / 0)
        values = {
            name: value.to(theta) for name, value in values.items() if name in self.density.sites
        }
        wrong = {n: tuple(v.shape) for n, v in values.items() if v.shape != sites[n].shape}
        if wrong or not values:
            raise ValueError(
                "init is a posterior of another model: "
                + (f"its shapes {wrong} differ." if wrong else "the two share no site.")
            )
        starts = {name: site.start for name, site in sites.items()} | self.density.split(theta)
        free = {name: value for name, value in starts.items() if name not in values}
        latents = self.model.run(values, self.some_rows.x, free=free).latents
        for name, value in values.items():
            if sites[name].is_latent:  # its support may depend on other sites
                free[name] = biject_to(support_of(latents[name].distribution)).inv(value)
            else:
                free[name] = transform_to(sites[name].support).inv(value)
        return self.density.flatten(free)
