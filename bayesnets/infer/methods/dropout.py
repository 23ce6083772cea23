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

from bayesnets.errors import warn
from bayesnets.infer import batch_norm, collect
from bayesnets.infer.method import Method
from bayesnets.infer.optimiser import Objective, Training, minimise
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.model.dropouts import alpha_mask
from bayesnets.model.layers import Layers
from bayesnets.model.provenance import Provenance
from bayesnets.model.structure import Mask, masks_of
from bayesnets.options import check_level
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.process import seeded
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
    needs_rows = True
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
        found, flags = _in_training_mode(problem)
        masks, (theta,) = self._checked(found), problem.starts(1)
        density = Density(problem.model, {}, flags, problem.density.batch_statistics)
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
                values = dict(zip(noises, map(_mask, masks, noises.values(), rates), strict=True))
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
                mask, (problem.seed / mask.name).normal(self.draws, *mask.shape, like=theta), rate
            )
            for mask, rate in zip(masks, rates, strict=True)
        }
        held = batch_norm.frozen_at(problem, density, theta).holding(density.sites, theta)
        info = {"rates": dict(zip(draws, rates.tolist(), strict=True))}
        return collect.assemble(problem, held, Draws(self.draws, draws), history, info=info)

    def _checked(self, found: list[Mask]) -> list[Mask]:
        if self.concrete and any(mask.is_alpha for mask in found):
            raise ValueError("Alpha dropout has no concrete form. Use nn.Dropout, or fixed rates.")
        masks = [mask if self.rate is None else mask._replace(rate=self.rate) for mask in found]
        if wrong := [mask.rate for mask in masks if not 0 <= mask.rate < 1]:
            raise ValueError(f"A dropout rate must be in [0, 1), and the network has {wrong[0]}.")
        if not (masks := [mask for mask in masks if mask.rate > 0]):
            raise ValueError(
                "The network has no dropout with a rate above 0, so all draws would be the same. "
                "Add nn.Dropout layers, or use bn.nn.MLP(..., dropout=0.1)."
            )
        return masks


@torch.no_grad()
def _in_training_mode(problem: Problem) -> tuple[list[Mask], dict[str, Tensor]]:
    """Return the network's masks, and the constants, if any are needed, that bring them out."""
    model, rows, (theta,) = problem.model, problem.some_rows, problem.starts(1)
    flags, n = model.training_mode(rows).with_dropout(), len(rows.y)
    few = rows.take(torch.arange(2 if n == 3 else 3) % n) if model.shortcuts.minibatches else rows
    usual, first, other = Layers({}), Provenance(flags), Layers(flags)
    with seeded(0, model.device):
        values = Density(model).replay(theta, rows).values
        model.run(values, rows.x, rows.y, layers=usual)
        model.run(values, rows.x, rows.y, layers=first)
        if first.dropouts == usual.dropouts:
            return model.structure.masks, {}
        if problem.start.hides_dropout:
            warn(
                "The checkpoint's fit left off the dropout that only training mode shows, as in "
                "attention, and this one goes on so. Delete the checkpoint to fit with all of it."
            )
            return model.structure.masks, {}
        model.run(values, few.x, few.y, layers=other)
    masks = masks_of(first, values, other.dropouts, (n, len(few.y)))
    return [mask for mask, call in zip(masks, first.dropouts, strict=True) if call.is_on], flags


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


def _mask(mask: Mask, noise: Tensor, rate: Tensor) -> Tensor:
    kept = (noise > ndtri(rate)).to(noise.dtype)
    return alpha_mask(kept, rate) if mask.is_alpha else kept / (1 - rate)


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
