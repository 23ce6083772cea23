"""Monte Carlo dropout (Gal and Ghahramani, 2016), and concrete dropout (Gal et al., 2017).

Training tosses coins for every row, as usual. A draw is then one set of masks, shared by all rows.
Where the input may change size, a key stands for the mask: see ``model/masks.py``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from bayesnets.errors import warn
from bayesnets.infer import batch_norm, collect
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.optimiser import Objective, Training
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import Tuning
from bayesnets.model.density import Density
from bayesnets.model.inputs import Schema
from bayesnets.model.layers import Layers
from bayesnets.model.masks import KEY, LOGIT, RATE, hard_mask, key_from, relaxed_mask
from bayesnets.model.provenance import Provenance
from bayesnets.model.structure import Mask, masks_of
from bayesnets.options import check_level
from bayesnets.posterior.draws import Draws, FitResult
from bayesnets.process import seeded
from bayesnets.runtime.feed import Tick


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
        coins = [_Coins(mask, _may_resize(mask, problem.model.schema)) for mask in masks]
        tosses = [math.prod(each.shape(rows)) for each in coins]

        def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
            theta, logits = vector.split([density.size, len(vector) - density.size])
            values, penalty = dict[str, Tensor](), theta.new_zeros(())
            for number, (each, noise) in enumerate(
                zip(coins, tick.noise.split(tosses), strict=True)
            ):
                shape = each.shape(len(tick.batch.y))  # a loader's batch may be short
                noise = noise[: math.prod(shape)].view(shape)
                values |= (
                    each.relaxed(noise, logits[number])
                    if self.concrete
                    else each.hard(noise, rates[number])
                )
            if self.concrete:
                penalty = _concrete_penalty(
                    problem.density, density.held | density.split(theta), masks, logits
                )
            return penalty - density.log_joint(theta, tick.batch, values, jacobian=False)

        objective = Objective(density, loss, noise=sum(tosses))
        training = Training.of(self)
        if problem.start.is_trained:
            training = Training.of(self, usual_steps=300, lr=self.lr or 0.1)
        tuning = Tuning.of(problem, objective, training, lambda fresh: torch.cat([fresh, logits]))
        (vector,), history = tuning.minimise([torch.cat([theta, logits])])
        theta, logits = vector.split([density.size, len(logits)])
        rates = logits.sigmoid() if self.concrete else rates
        draws: dict[str, Tensor] = {}
        for each, rate in zip(coins, rates, strict=True):
            noise = (problem.seed / each.mask.name).normal(self.draws, *each.shape(), like=theta)
            draws |= each.hard(noise, rate.repeat(self.draws) if each.is_keyed else rate)
        held = batch_norm.frozen_at(problem, density, theta).holding(density.sites, theta)
        info = {"rates": dict(zip((m.name for m in masks), rates.tolist(), strict=True))}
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


@tunes.register
def _(method: Dropout) -> bool:
    return True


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
        if problem.start.resumes_0_1:
            warn(
                "The checkpoint's fit left off the dropout that only training mode shows, as in "
                "attention, and this one goes on so. Delete the checkpoint to fit with all of it."
            )
            return model.structure.masks, {}
        model.run(values, few.x, few.y, layers=other)
    masks = masks_of(first, values, other.dropouts, (n, len(few.y)))
    return [mask for mask, call in zip(masks, first.dropouts, strict=True) if call.is_on], flags


class _Coins(NamedTuple):
    """How a mask is made from standard normal noise: with a coin for each entry, or by a key."""

    mask: Mask
    is_keyed: bool

    def shape(self, rows: int | None = None) -> list[int]:
        """Return the noise's shape for a batch, or for a draw, whose rows share their coins."""
        mask, shape = self.mask, list(self.mask.shape)
        if self.is_keyed:
            shape = [2 if axis < mask.coin_axes else 1 for axis in range(len(shape))]
        if mask.row_axis is not None:
            shape[mask.row_axis] = (
                1 if rows is None else 2 if self.is_keyed else rows * mask.per_row
            )
        return shape

    def hard(self, noise: Tensor, rate: Tensor) -> dict[str, Tensor]:
        """Return the values that apply the mask."""
        name = self.mask.name
        if self.is_keyed:
            return {name + KEY: key_from(noise), name + RATE: rate}
        return {name: hard_mask(noise > ndtri(rate), rate, self.mask.is_alpha)}

    def relaxed(self, noise: Tensor, logit: Tensor) -> dict[str, Tensor]:
        """Return those that apply its concrete form."""
        name = self.mask.name
        if self.is_keyed:
            return {name + KEY: key_from(noise), name + LOGIT: logit}
        return {name: relaxed_mask(log_ndtr(noise) - log_ndtr(-noise), logit)}


def _may_resize(mask: Mask, schema: Schema) -> bool:
    """Tell whether a mask may run over positions, and not just over features or channels."""
    fields = [field for field in schema.fields.values() if field.shape and not field.is_table]
    sizes = [n for axis, n in enumerate(mask.shape[: mask.coin_axes]) if axis != mask.row_axis]
    has_a_length = any(set(sizes) & set(field.shape) for field in fields)
    return bool(fields) and (len(sizes) > 1 or mask.per_row > 1 or has_a_length)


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
