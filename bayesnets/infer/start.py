"""Where a fit begins: afresh, at a trained network, or at an earlier posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import biject_to, transform_to

from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.modules import root_name
from bayesnets.model.sites import Layout, is_unconstrained, support_of
from bayesnets.posterior.draws import CENTRES, FitResult
from bayesnets.runtime.seeds import Seed


@dataclass(frozen=True)
class Start:
    """What ``fit``'s ``init`` says.

    Attributes
    ----------
    is_trained
        Whether the modules' weights are trained already.
    previous
        The result to warm-start from.
    resumes_0_1
        Whether it resumes a checkpoint of version 0.1, and so keeps to that version's defaults.
    anchor
        Values, by site, around which fresh weights begin. An optimiser might never get there.
    stretch
        Factors, by site, on fresh weights, for the same reason.
    """

    is_trained: bool = False
    previous: FitResult | None = None
    resumes_0_1: bool = False
    anchor: Mapping[str, Tensor] = field(default_factory=dict)
    stretch: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def is_warm(self) -> bool:
        """Whether the fit goes on from an earlier one."""
        return self.previous is not None

    @property
    def is_fresh(self) -> bool:
        """Whether nothing has been learned yet."""
        return not (self.is_trained or self.is_warm)

    @property
    def constants(self) -> dict[str, Tensor] | None:
        """What the earlier weights were fitted on top of, but for scales that each fit sets."""
        if not (earlier := self.previous):
            return None
        stated = [root_name("scale"), root_name("prior_scale")] if earlier.extension else []
        stated += [n for n in earlier.constants if f".{CENTRES}." in n and n.endswith(":spread")]
        return {name: value for name, value in earlier.constants.items() if name not in stated}

    def recall(self, name: str, fresh: Tensor) -> Tensor:
        """Return what the earlier fit kept under a name, if it has the shape of ``fresh``."""
        kept = self.previous.state.get(name) if self.previous else None
        return kept.to(fresh) if kept is not None and kept.shape == fresh.shape else fresh

    def vectors(self, density: Density, rows: Batch | None, seed: Seed, count: int) -> list[Tensor]:
        """Return where each member or chain begins. No two begin at one point.

        A warm start needs some ``rows`` to run the model on.
        """
        seeds = [seed / number for number in range(count)]
        if self.is_fresh:
            fresh = [initial(density, seed, shuffled=n > 0) for n, seed in enumerate(seeds)]
            return [self._anchored(density, theta) for theta in fresh]
        known = [initial(density, seeds[0])]
        if self.previous and rows:
            points = _last_points(self.previous, count)
            known = [flattened(density, point, rows, known[0]) for point in points]
        return known + [
            jittered(density, known[n % len(known)], seeds[n]) for n in range(len(known), count)
        ]

    def _anchored(self, layout: Layout, theta: Tensor) -> Tensor:
        values = layout.split(theta)
        for name in values.keys() & self.anchor.keys():
            values[name] = values[name] - values[name].mean() + self.anchor[name].to(theta)
        for name in values.keys() & self.stretch.keys():
            values[name] = values[name] * self.stretch[name]
        return layout.flatten(values)


def initial(layout: Layout, seed: Seed, shuffled: bool = False) -> Tensor:
    """Return a vector with the modules' own weights, or with those ``shuffled`` in each tensor.

    If a tensor's entries were drawn independently, that is a new draw from its initialisation.
    """
    generator = (seed / "shuffle").generator()
    centres, spreads = {}, {}
    for name, site in layout.sites.items():
        centres[name], spreads[name] = site.start, site.spread
        is_matrix = site.start.ndim > 1 and is_unconstrained(site.support)
        if shuffled and (site.is_weight or (is_matrix and not site.is_latent)):
            order = torch.randperm(site.start.numel(), generator=generator)
            centres[name] = site.start.flatten()[order].reshape(site.start.shape)
            # A handful of numbers has too few orders to tell members apart.
            spreads[name] = 0.1 if len(order) < 5 else 0.0
        elif shuffled:
            spreads[name] = max(site.spread, 0.1)
    centre = layout.flatten(centres)
    return centre + layout.flatten(spreads) * seed.normal(layout.size, like=centre)


def jittered(layout: Layout, theta: Tensor, seed: Seed) -> Tensor:
    """Move each site by a tenth of its size."""
    sizes = {n: v.square().mean().sqrt().clamp(0.01, 1) for n, v in layout.split(theta).items()}
    return theta + 0.1 * layout.flatten(sizes) * seed.normal(len(theta), like=theta)


@torch.no_grad()
def flattened(density: Density, values: dict[str, Tensor], rows: Batch, others: Tensor) -> Tensor:
    """Return the vector for values as the model sees them; sites without one are as ``others``."""
    sites = density.model.sites
    values = {name: value.to(others) for name, value in values.items() if name in density.sites}
    wrong = {n: tuple(v.shape) for n, v in values.items() if not sites[n].takes(v.shape)}
    if wrong or not values:
        raise ValueError(
            "init is a posterior of another model: "
            + (f"its shapes {wrong} differ." if wrong else "the two share no site.")
        )
    values = {name: value.reshape(sites[name].shape) for name, value in values.items()}
    starts = {name: site.start for name, site in sites.items()} | density.split(others)
    free = {name: value for name, value in starts.items() if name not in values}
    latents = density.model.run(values, rows.x, rows.y, free=free).latents
    for name, value in values.items():
        if sites[name].is_latent:  # its support may depend on other sites
            free[name] = biject_to(support_of(latents[name].distribution)).inv(value)
        else:
            free[name] = transform_to(sites[name].support).inv(value)
    return density.flatten(free)


def _last_points(previous: FitResult, count: int) -> list[dict[str, Tensor]]:
    """Take a centre if there is one to take, else each chain's last draw, else any draws."""
    if previous.centre:
        return [previous.points | previous.centre]
    total, chains = previous.draws.count, previous.chains
    last_first = [(n % chains + 1) * (total // chains) - 1 - n // chains for n in range(total)]
    return list(
        map(previous.values, last_first[:count] if previous.stats else range(total)[:count])
    )
