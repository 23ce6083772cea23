"""Where each site lies in a flat vector."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from bayesnets.model.discovery import Site
from bayesnets.model.distributions import is_unconstrained
from bayesnets.runtime.seeds import Seed


class Layout:
    """Sites laid end to end in unconstrained space, latent sites first.

    Attributes
    ----------
    sites, slices
        Each site, and its place in the vector, by name.
    size, latent_size
        Length of the vector, and of the part that holds latent sites.
    """

    def __init__(self, sites: Iterable[Site], dtype: torch.dtype, device: torch.device) -> None:
        self.sites = {site.name: site for site in sites}
        self.dtype, self.device = dtype, device
        self.slices, self.size = {}, 0
        for name, site in self.sites.items():
            self.slices[name] = slice(self.size, self.size + site.start.numel())
            self.size += site.start.numel()
        self.latent_size = sum(s.start.numel() for s in self.sites.values() if s.is_latent)

    def names(self, wanted: Callable[[Site], bool]) -> list[str]:
        """Return the names of the sites that pass a test."""
        return [name for name, site in self.sites.items() if wanted(site)]

    def split(self, theta: Tensor) -> dict[str, Tensor]:
        """Cut vectors of shape ``(..., size)`` into sites."""
        if not self.sites:
            return {}
        pieces = theta.split([site.start.numel() for site in self.sites.values()], -1)
        return {
            name: piece.reshape(theta.shape[:-1] + site.start.shape)
            for (name, site), piece in zip(self.sites.items(), pieces, strict=True)
        }

    def flatten(self, values: Mapping[str, Tensor | float]) -> Tensor:
        """Join sites into one vector. Values broadcast, and a missing site is zero."""
        theta = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        for name, piece in self.split(theta).items():
            piece.copy_(torch.as_tensor(values.get(name, 0.0), dtype=self.dtype).detach())
        return theta

    def start(self, seed: Seed, fresh: bool = False) -> Tensor:
        """Return a starting point: the modules' own weights, or ``fresh`` ones.

        Fresh weights are the module's own, shuffled within each tensor. If its entries were drawn
        independently, that is a new draw from the user's own initialisation.
        """
        generator = (seed / "shuffle").generator()
        centres, spreads = {}, {}
        for name, site in self.sites.items():
            centres[name], spreads[name] = site.start, site.spread
            is_matrix = site.start.ndim > 1 and is_unconstrained(site.support)
            if fresh and (site.is_weight or (is_matrix and not site.is_latent)):
                order = torch.randperm(site.start.numel(), generator=generator)
                centres[name] = site.start.flatten()[order].reshape(site.start.shape)
                # A handful of numbers has too few orders to tell members apart.
                spreads[name] = 0.1 if len(order) < 5 else 0.0
            elif fresh:
                spreads[name] = max(site.spread, 0.1)
        centre = self.flatten(centres)
        return centre + self.flatten(spreads) * seed.normal(self.size, like=centre)
