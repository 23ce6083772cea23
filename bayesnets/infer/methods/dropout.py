"""Monte Carlo dropout (Gal and Ghahramani, 2016), and concrete dropout (Gal et al., 2017).

Training tosses coins for every row, as usual. A draw is then one set of masks, shared by all rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from bayesnets.infer import batch_norm, collect
from bayesnets.infer.method import Method
from bayesnets.infer.optimiser import Objective, Training, minimise
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.structure import Mask
from bayesnets.options import check_level
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.runtime.feed import Tick

_TEMPERATURE = 0.1  # of the concrete relaxation, as in the paper


@dataclass(frozen=True, kw_only=True)
class Dropout(Method):
    """Keep the network's own dropout switched on at prediction.

    With fixed rates, the spread comes from the rates, and does not shrink with more data.

    Parameters
    ----------
    rate
        Replaces the rate of every dropout in the network.
    concrete
        Whether to learn the rates. They are then in ``posterior.info["rates"]``.
    steps, batch_size, lr, draws
        See ``Method``. With ``init="trained"`` only the noise and any learned rates are fitted.

    Examples
    --------
    >>> Dropout(concrete=True, draws=50).rate is None
    True
    """

    name = "dropout"
    rate: float | None = None
    concrete: bool = False
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate not in (None, 0):
            check_level(self.rate, "rate")

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        masks, density, (theta,) = self._masks(problem), problem.density, problem.starts(1)
        if problem.start.is_trained:
            density = density.holding(density.names(lambda site: site.is_weight), theta)
            theta = density.flatten(problem.density.split(theta))
        rates = theta.new_tensor([mask.rate for mask in masks])
        earlier = problem.start.previous.info.get("rates", {}) if problem.start.previous else {}
        logits = theta.new_tensor(
            [earlier.get(m.name, m.rate) for m in masks if self.concrete]
        ).logit()
        rows = problem.runner.batch_rows(density, problem.batch_size(self.batch_size))

        def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
            theta, logits = vector.split([density.size, len(vector) - density.size])
            noises = _noise_by_mask(masks, tick.noise, rows, len(tick.batch.y))
            if self.concrete:
                values = dict(zip(noises, map(_relaxed_mask, noises.values(), logits), strict=True))
                penalty = _concrete_penalty(
                    problem.density, density.held | density.split(theta), masks, logits
                )
            else:
                values = dict(zip(noises, map(_mask, noises.values(), rates), strict=True))
                penalty = theta.new_zeros(())
            return penalty - density.log_joint(theta, tick.batch, values, jacobian=False)

        objective = Objective(density, loss, noise=sum(_tosses(mask, rows) for mask in masks))
        training = Training.of(self)
        if problem.start.is_trained:
            training = Training.of(self, usual_steps=300, lr=self.lr or 0.1)
        (vector,), history = minimise(problem, objective, [torch.cat([theta, logits])], training)
        theta, logits = vector.split([density.size, len(logits)])
        rates = logits.sigmoid() if self.concrete else rates
        draws = {
            mask.name: _mask(
                (problem.seed / mask.name).normal(self.draws, *mask.shape, like=theta), rate
            )
            for mask, rate in zip(masks, rates, strict=True)
        }
        held = batch_norm.frozen_at(problem, density, theta).holding(density.sites, theta)
        info = {"rates": dict(zip(draws, rates.tolist(), strict=True))}
        return collect.assemble(problem, held, Draws(self.draws, draws), history, info=info)

    def _masks(self, problem: Problem) -> list[Mask]:
        found = problem.model.structure.masks
        if any(not mask.shape for mask in found):
            raise ValueError("Alpha dropout is not a mask that multiplies. Use nn.Dropout instead.")
        masks = [mask if self.rate is None else mask._replace(rate=self.rate) for mask in found]
        if wrong := [mask.rate for mask in masks if not 0 <= mask.rate < 1]:
            raise ValueError(f"A dropout rate must be in [0, 1), and the network has {wrong[0]}.")
        if not (masks := [mask for mask in masks if mask.rate > 0]):
            raise ValueError(
                "The network has no dropout with a rate above 0, so all draws would be the same. "
                "Add nn.Dropout layers, or use bn.nn.MLP(..., dropout=0.1)."
            )
        return masks


def _tosses(mask: Mask, rows: int) -> int:
    return math.prod(mask.shape) * (1 if mask.row_axis is None else rows * mask.per_row)


def _noise_by_mask(
    masks: Sequence[Mask], noise: Tensor, capacity: int, rows: int
) -> dict[str, Tensor]:
    """Cut noise made for ``capacity`` rows into each mask's shape for ``rows`` rows."""
    pieces = noise.split([_tosses(mask, capacity) for mask in masks])
    return {
        mask.name: piece[: _tosses(mask, rows)].view(
            [-1 if axis == mask.row_axis else size for axis, size in enumerate(mask.shape)]
        )
        for mask, piece in zip(masks, pieces, strict=True)
    }


def _mask(noise: Tensor, rate: Tensor) -> Tensor:
    return (noise > ndtri(rate)).to(noise.dtype) / (1 - rate)


def _relaxed_mask(noise: Tensor, logit: Tensor) -> Tensor:
    logistic = log_ndtr(noise) - log_ndtr(-noise)
    return ((logistic - logit) / _TEMPERATURE).sigmoid() / (-logit).sigmoid()


def _concrete_penalty(
    whole: Density, values: dict[str, Tensor], masks: Sequence[Mask], logits: Tensor
) -> Tensor:
    """The part of the KL that depends on the rates (equations 3 and 4).

    Dividing by 1 - p raises the next weight's mean square by p / (1 - p), which its prior charges
    for, and each coin has an entropy to gain.
    """
    precisions, penalty = whole.split(whole.prior_precision), logits.new_zeros(())
    for mask, logit in zip(masks, logits, strict=True):
        entropy = torch.nn.functional.softplus(logit) - logit * logit.sigmoid()
        penalty = penalty - math.prod(mask.shape) * entropy
        if mask.feeds in whole.gaussian:
            penalty = (
                penalty
                + 0.5 * logit.exp() * (precisions[mask.feeds] * values[mask.feeds] ** 2).sum()
            )
    return penalty
