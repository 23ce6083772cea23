"""What a simple model makes of a table: a Gaussian process, scored by leaving each row out.

The evidence sets a length for each column (Rasmussen and Williams, 2006, sections 5.1 and 5.4).
The kernel's amplitude is profiled out, and all targets share it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import StudentT

# Where a climb may begin: the root of the rates' sum of squares, and the ridge.
_ALIKE = ((0.05, 1e-7), (0.5, 1e-4), (0.3, 0.03), (1.0, 0.3), (3.0, 0.03), (8.0, 0.1))
_APART, _OF_FEW, _OF_THE_REST, _RIDGE = (1.0, 2.0), (1.5, 4.0), 0.8, 0.5
_LOG_RATES, _LOG_RIDGES = (-6.0, 2.0), (-20.0, 5.0)
_STEPS_ALIKE, _STEPS_APART = 8, 16
_FIRST_STEP, _LONGEST_STEP, _GROWTH = 0.4, 1.5, 1.3
_CHANCE = 5.0  # nats that separate lengths may gain by it, besides one for each column
_LAGS = 5


@dataclass(frozen=True)
class Process:
    """The kernel ``exp(-|rates * (x - x')|² / 2)``, plus a ridge for the noise.

    Attributes
    ----------
    x, y
        Standardised inputs and centred targets: ``(rows, columns)`` and ``(rows, targets)``.
    log_rates
        One for each column, or one for all. A rate is the inverse of a length.
    """

    x: Tensor
    y: Tensor
    log_rates: Tensor
    log_ridge: Tensor

    @classmethod
    def fitted(cls, x: Tensor, y: Tensor) -> "Process":
        """Return the best one found whose columns share a rate."""
        x = x - x[0]  # or the rounding of a constant column's mean would be blown up
        x, y = (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-12), y - y.mean(0)
        starts = x.new_tensor(_ALIKE) / x.new_tensor([math.sqrt(x.shape[1]), 1])
        return _climb([cls(x, y, *start.log().split(1)) for start in starts], _STEPS_ALIKE)

    def by_column(self) -> "Process":
        """Return one with a rate for each column, if that is clearly better; otherwise this one."""
        x, y, log_ridge = self.x, self.y, self.x.new_tensor([_RIDGE]).log()
        if (columns := x.shape[1]) == 1:
            return self
        rates = [x.new_full((columns,), size / math.sqrt(columns)) for size in _APART]
        if (shares := _bends(x, y)).any():  # from those, a fine wiggle would pass for noise
            few = shares / shares.sum()
            rates += [(size**2 * few + _OF_THE_REST**2 / columns).sqrt() for size in _OF_FEW]
        found = _climb([Process(x, y, each.log(), log_ridge) for each in rates], _STEPS_APART)
        return found if found.evidence > self.evidence + _CHANCE + columns else self

    @cached_property
    def evidence(self) -> float:
        """Its logarithm for one target, with a standard Normal prior on how log rates differ."""
        misfit = len(self.y) * self._square.log() / 2 + self._root.diagonal().log().sum()
        return -float(misfit + self._deviations.square().sum() / 2)

    @property
    def left_out_errors(self) -> Tensor:
        """Each target's error when it is predicted from the other rows, ``(rows, targets)``."""
        return self._weights * self.left_out_variances

    @property
    def left_out_variances(self) -> Tensor:
        """Those errors' variances under the process, up to a factor: ``(rows, 1)``."""
        return 1 / self._inverse.diagonal()[:, None]

    def errors_without(self, sizes: list[int]) -> Tensor:
        """Return the errors when whole runs of rows, of these sizes, are left out in turn."""
        runs = torch.arange(len(self.y), device=self.y.device).split(sizes)
        return torch.cat(
            [torch.linalg.solve(self._inverse[r][:, r], self._weights[r]) for r in runs]
        )

    def slopes(self) -> Tensor:
        """Return the evidence's gradient in the log rates, and last in the log ridge."""
        pulls = self._weights @ self._weights.T * (len(self.y) / self._square) - self._inverse
        pairs, z = pulls * self._kernel, self._scaled
        by_column = pairs.sum(1) @ z.square() - (z * (pairs @ z)).sum(0)
        by_rate = -by_column.sum_to_size(self.log_rates.shape) - self._deviations
        return torch.cat([by_rate, pulls.trace() * self.log_ridge.exp() / 2])

    @property
    def _deviations(self) -> Tensor:
        return self.log_rates - self.log_rates.mean()

    @property
    def _scaled(self) -> Tensor:
        return self.x * self.log_rates.exp()

    @cached_property
    def _kernel(self) -> Tensor:
        z = self._scaled
        halves = z.square().sum(1) / 2
        # Far smaller entries would become subnormal in products, which is slow.
        return (z @ z.T).sub_(halves).sub_(halves[:, None]).clamp_(-40, 0).exp_()

    @cached_property
    def _root(self) -> Tensor:
        return torch.linalg.cholesky(self._kernel + self.log_ridge.exp().expand(len(self.x)).diag())

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(self._root)

    @cached_property
    def _weights(self) -> Tensor:
        return torch.cholesky_solve(self.y, self._root)

    @cached_property
    def _square(self) -> Tensor:
        return (self._weights * self.y).sum().clamp(min=1e-300)


def left_out_errors(x: Tensor, y: Tensor) -> Tensor:
    """Return each target's error when it is predicted from the other rows, ``(rows, targets)``.

    ``x`` has shape ``(rows, columns)``. Both are float64.
    """
    return Process.fitted(x, y).by_column().left_out_errors


def gain_from_tails(errors: Tensor) -> Tensor:
    """Return the nats a row by which Student's t of 3 degrees beats a normal, for each target.

    Each is centred on zero, and has the scale that suits ``errors`` best.
    """
    errors = errors / errors.square().mean(0).sqrt()
    scales = torch.linspace(-6, 0, 40).to(errors).exp().view(-1, 1, 1)
    heavy = StudentT(3.0, 0.0, scales).log_prob(errors).mean(1).amax(0)
    return heavy + math.log(2 * math.pi * math.e) / 2


def _climb(starts: list[Process], steps: int) -> Process:
    """Go up from the best start by Rprop (Riedmiller and Braun, 1993), which reads only signs."""
    best = here = max(starts, key=lambda process: process.evidence)
    last = here.x.new_zeros(len(here.log_rates) + 1)
    lengths = torch.full_like(last, _FIRST_STEP)
    for _ in range(steps):
        signs = here.slopes().sign()
        lengths[signs * last > 0] *= _GROWTH
        lengths[signs * last < 0] /= 2
        last, move = signs * (signs * last >= 0), signs * lengths.clamp_(max=_LONGEST_STEP)
        log_rates = (here.log_rates + move[:-1]).clamp(*_LOG_RATES)
        here = Process(here.x, here.y, log_rates, (here.log_ridge + move[-1]).clamp(*_LOG_RIDGES))
        best = max(best, here, key=lambda process: process.evidence)
    return best


def _bends(x: Tensor, y: Tensor) -> Tensor:
    """Return the share of the variance that a curve in each column explains, and a line does not.

    The curve's is the correlation of targets that are neighbours there. What may be chance is 0.
    """
    ordered = y[x.argsort(dim=0, stable=True)]
    products = [(ordered[lag:] * ordered[:-lag]).sum((0, 2)) for lag in range(1, _LAGS + 1)]
    by_lines = (x.T @ y).square().sum(1) / len(x)
    shares = (torch.stack(products).mean(0) - by_lines) / y.square().sum()
    return shares.where(shares > 3 / math.sqrt(_LAGS * len(y)), 0)
