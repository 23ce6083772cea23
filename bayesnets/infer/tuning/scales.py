"""A default prior whose scales are unknowns, which a sampler learns with the weights (Neal, 1996).

Fixed scales favour a smooth function of every column, and take a wiggle for noise. Here

    w = centre + s(t) s(c) (u - centre),    s(z)² = floor² + (1 - floor²) exp(2z),

where u has the default prior, and t and c are standard Normal. A tensor shares t, and in a matrix
that reads the inputs, each column has a c. In this non-centred form, chains move both freely.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from bayesnets.model.density import Density
from bayesnets.model.inputs import Batch
from bayesnets.model.replay import Replay
from bayesnets.model.sites import Layout, Role, Site

# Without floors, a fit becomes certain of whatever its rows have never contradicted.
_TENSOR_FLOOR, _COLUMN_FLOOR = 0.9, 0.3


class ScaledDensity(Density):
    """The density over the vector of ``plain``, followed by t and c."""

    def __init__(self, plain: Density, readers: Collection[str]) -> None:
        super().__init__(plain.model, plain.held, plain.constants, plain.batch_statistics)
        self._plain, self._readers = plain, readers
        self._scaled = plain.names(lambda site: site.is_weight and site.name in plain.gaussian)
        sizes = {f"{name}:t": 1 for name in self._scaled}
        sizes |= {f"{name}:c": plain.sites[name].shape[1] for name in readers}
        scales = [_site(name, plain.prior_mean.new_zeros(size)) for name, size in sizes.items()]
        Layout.__init__(self, [*plain.sites.values(), *scales], plain.dtype, plain.device)
        self.prior_mean = self.extended(plain.prior_mean)
        self.prior_precision = self.extended(plain.prior_precision, fill=1.0)

    def extended(self, theta: Tensor, fill: float = 0.0) -> Tensor:
        """Append t and c to a vector of ``plain``. At zero, they leave its weights as they are."""
        return torch.cat([theta, theta.new_full((self.size - len(theta),), fill)])

    def factors(self, theta: Tensor) -> dict[str, Tensor]:
        """Return s(t) s(c) for each tensor: ``(..., 1)``, or ``(..., columns)``."""
        values = self.split(theta)
        factors = {name: _spread(values[f"{name}:t"], _TENSOR_FLOOR) for name in self._scaled}
        for name in self._readers:
            factors[name] = factors[name] * _spread(values[f"{name}:c"], _COLUMN_FLOOR)
        return factors

    def as_plain(self, theta: Tensor) -> Tensor:
        """Return the vector of ``plain`` that holds w."""
        values, centres = self.split(theta), self.split(self.prior_mean)
        for name, factor in self.factors(theta).items():
            values[name] = centres[name] + factor * (values[name] - centres[name])
        return torch.cat([values[name].flatten() for name in self._plain.sites])

    def replay(self, theta: Tensor, batch: Batch, *args: Any, **options: Any) -> Replay:
        """Run the model at w."""
        return self._plain.replay(self.as_plain(theta), batch, *args, **options)


def _spread(z: Tensor, floor: float) -> Tensor:
    return (floor**2 + (1 - floor**2) * (2 * z).exp()).sqrt()


def _site(name: str, start: Tensor) -> Site:
    return Site(name, Role.GLOBAL, start.shape, start, 0.0, constraints.real, is_weight=False)
