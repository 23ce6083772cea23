"""Cross-validate a method's own training, along a path from a weak prior to a strong one.

Each fold trains once, while the weight of the data against the prior falls by four orders of
magnitude, and the score picks a weight by how well the held-out rows were predicted. The path
cannot run the other way, since a unit that a strong prior has switched off stays off.
"""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bayesnets.infer.copies import excess_over_replicates, places_of
from bayesnets.infer.optimiser import AdamState, Objective, Pace
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.path import Path, states_at, step_along
from bayesnets.infer.tuning.scores import Anchored, Averages, Score, scarcity
from bayesnets.posterior.checks.report import Finding
from bayesnets.runtime.loop import Callback

FOLDS, _LOOKS = 4, 20
_IDLE_LOOKS = 4  # spent at the first weight, in learning what there is to learn
_HASTY_LOOKS = 2  # of those that may be chosen, the first so many may be too soon to overfit
_LENGTH = 0.35  # of each fold's run, as a share of an untuned fit's


def rehearse(
    problem: Problem,
    objective: Objective,
    score: Score,
    pace: Pace,
    starts: list[Tensor],
    lag: float,
) -> tuple[float, Averages]:
    """Return the data's best weight, and how the held-out rows were predicted there.

    Each fold has one of the ``starts``. ``Tuning.of`` explains ``lag``.
    """
    folds, (most, least) = _folds(problem, score), score.weights
    shares = 1 - one_hot(folds, FOLDS).T
    idle = _IDLE_LOOKS / _LOOKS
    path = Path.of(problem, end=least, fall=most / least, first=idle, last=1, rebound=1, decay=0)
    every = round(_LENGTH * pace.steps / _LOOKS)
    outcome = problem.runner.loop(
        objective.density,
        step_along(path, problem, objective, score, pace),
        states_at(starts, objective, score, shares),
        steps=every * _LOOKS,
        batch_size=pace.batch_size,
        noise=objective.noise,
        label="tuning",
        callback=Callback(range(every, every * _LOOKS + 1, every), _keep_sums),
    )
    sums = (
        torch.stack(look)[:, : len(folds)].cpu().double()
        for look in zip(*outcome.memories, strict=True)
    )
    windows = islice(_latest(sums), _IDLE_LOOKS - 1, None)
    # A table that takes several looks to go through is seen as it was half that time ago.
    lag += max(0, len(folds) / (every * (pace.batch_size or len(folds))) - 1) / 2
    averages = [_averages(window, folds, score.counts.cpu().double()) for window in windows]
    errors = _without_early_stopping(score, averages)
    looks = _IDLE_LOOKS + torch.arange(len(errors)) - score.lag - lag
    log_weights = (least * path.excess(looks.to(path.end) / _LOOKS)).log().to(errors)
    belief = score.belief(errors, log_weights)
    return float((belief @ log_weights).exp()), averages[belief.argmax()]


def check_replicates(problem: Problem, score: Score, averages: Averages) -> list[Finding]:
    """See whether it matters that the folds answered for new inputs, and not for the old ones."""
    rows, residuals = problem.data.everything(), averages.held_out * (averages.counts != 0)
    if not (score.has_residuals and (excess := excess_over_replicates(rows, residuals))):
        return []
    trouble = (
        f"Many rows share their inputs, and the fit errs {excess:.1f} times as much at new inputs "
        "as those rows differ. Its intervals are for new inputs, and too wide for the old ones. To "
        "predict only at those, give each an indicator column; for both, use method='mclmc'."
    )
    return [Finding.at_most("error over the replicates' scatter", excess, 2.5, trouble)]


def _without_early_stopping(score: Score, averages: list[Averages]) -> Tensor:
    """Return each look's held-out error, less any luck that a longer run would not have.

    On many rows, the folds go on learning them by heart until the prior stops that. A weaker prior
    only seemed better than that one because its look came sooner. On few rows only a regression's
    first looks are doubted, since doubting later ones blurs nearly exact targets.
    """
    own = [score.error(each._replace(held_out=each.in_sample)) for each in averages]
    errors = averages[0].held_out.new_tensor([score.error(each) for each in averages])
    learned = own.index(min(own))
    settled = torch.cat([errors[:learned].clamp(min=errors[learned]), errors[learned:]])
    trust = torch.full_like(errors, scarcity(len(score.counts)))
    if score.has_residuals:
        trust[:_HASTY_LOOKS] = 0
    return settled.lerp(errors, trust)


def _folds(problem: Problem, score: Score) -> Tensor:
    """Deal the rows into folds. Replicates stay together, or they would predict each other."""
    rows = problem.data.everything()
    which = places_of(rows)
    order = torch.randperm(int(which.max()) + 1, generator=(problem.seed / "folds").generator())
    if isinstance(score, Anchored):  # class by class, or a fold might hold all of a rare one
        labels = rows.y.cpu().reshape(len(which), -1).nan_to_num()
        _, classes = labels.unique(dim=0, return_inverse=True)
        of_places = torch.empty_like(order).scatter(0, which, classes)
        order = order[of_places[order].argsort(stable=True)].argsort()
    return order[which] % FOLDS


def _keep_sums(memory: list[Tensor] | None, state: AdamState) -> list[Tensor]:
    return [*(memory or []), state.member.sums]


def _latest(sums: Iterator[Tensor]) -> Iterator[Tensor]:
    """Yield what each look added to the sums. A row that it did not visit keeps what it had."""
    yield (window := next(sums))
    for before, after in pairwise(chain([window], sums)):
        added = after - before
        yield (window := torch.where(added[:, :, :1] > 0, added, window))


def _averages(sums: Tensor, folds: Tensor, counts: Tensor) -> Averages:
    """Read sums of shape ``(folds, rows, 3, ...)``."""
    visits, first, second = sums.unbind(2)
    mean, own = first / visits.clamp(min=1), (folds, torch.arange(len(folds)))
    spread = (second / visits.clamp(min=1) - mean.square())[own]
    in_sample = (mean.sum(0) - mean[own]) / (FOLDS - 1)
    return Averages(mean[own], spread, in_sample, counts * (visits[own] > 0))
