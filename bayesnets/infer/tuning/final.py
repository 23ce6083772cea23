"""Train on all the rows, with what the rehearsal found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from bayesnets.infer.optimiser import (
    REACH,
    Loss,
    Objective,
    Pace,
    Trained,
    Training,
    default_lr,
    descend,
    minimise,
)
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import Start
from bayesnets.infer.tuning.columns import optimism
from bayesnets.infer.tuning.decay import decayed
from bayesnets.infer.tuning.head import shift_to
from bayesnets.infer.tuning.path import ARRIVAL, Path, rescored, states_at, step_along
from bayesnets.infer.tuning.plane import INPUT_SPREAD
from bayesnets.infer.tuning.rehearsal import FOLDS, check_replicates, rehearse
from bayesnets.infer.tuning.scope import first_score, has_classes, is_tunable
from bayesnets.infer.tuning.scores import MeanAndNoise, Score
from bayesnets.nn.bnn import BNN
from bayesnets.nn.selection import embeddings_of

_LENGTH = 0.6  # of the run, as a share of an untuned fit's
_EMBEDDINGS_LR = 0.04
# The share of held-out labels that the folds gave less than even odds: at least their error rate.
DOUBTED_LABELS = "held_out_labels_doubted"


@dataclass(frozen=True)
class Tuning:
    """How a method is to train. With no ``score``, that is as the model says.

    ``noise_share`` is the part of the folds' squared error that the noise accounts for, if known.
    The final run raises the ``weight`` again by the factor ``rebound``. ``doubt`` is the score's.
    """

    problem: Problem
    objective: Objective
    training: Training
    score: Score | None = None
    weight: float = 1.0
    noise_share: float = 0.0
    rebound: float = 1.0
    doubt: float | None = None

    @classmethod
    def of(
        cls,
        problem: Problem,
        objective: Objective,
        training: Training,
        begin: Callable[[Tensor], Tensor] = torch.clone,
        lag: float = 0.0,
        covered: float = 0.3,
        is_matched: bool = False,
    ) -> "Tuning":
        """Rehearse, if the table needs that and the user left the prior open.

        Parameters
        ----------
        begin
            Makes the objective's first vector from a fresh one of the problem's density.
        lag
            By how many looks the weights trail further behind the path than a mode's do.
        covered
            The share of the held-out rows' epistemic error that the method's draws will show.
            It is taken as none if some layers have no prior, as those overfit the most.
        is_matched
            Whether they will be made as wide as the ``doubt``, and so show all, if that is known.
        """
        if not is_tunable(problem, training.steps, training.batch_size):
            return cls(problem, objective, training)
        score = first_score(problem)
        # Fresh weights, since those of a warm start have seen the held-out rows.
        start = Start(anchor=problem.start.anchor, stretch=problem.start.stretch)
        fresh = start.vectors(problem.density, None, problem.seed / "rehearsal", FOLDS)
        starts = list(map(begin, fresh))
        pace = _pace_of(problem, objective, starts[0], training)
        if objective.noise:  # or jitter would restrain the folds, unlike a fit whose steps decay
            pace = pace._replace(peak=min(pace.peak, default_lr(problem)))
        weight, averages = rehearse(problem, objective, score, pace, starts, lag)
        problem.settled["data_weight"] = weight
        if has_classes(problem.function):
            doubted = averages.mean((averages.held_out < 0.5).double())
            problem.settled[DOUBTED_LABELS] = float(doubted.mean())
        problem.note(*score.findings(averages), *check_replicates(problem, score, averages))
        if score.has_residuals and (factor := optimism(problem)) > 1:
            held_out, in_sample = factor * averages.held_out, factor * averages.in_sample
            averages = averages._replace(held_out=held_out, in_sample=in_sample)
        # Without a noise of the method's own, or where that is slight, this is Adam's jitter.
        if not objective.noise or INPUT_SPREAD in problem.settled:
            averages = averages._replace(spread=torch.zeros_like(averages.spread))
        has_points = problem.density.names(lambda site: len(site.shape) > 1 and not site.is_latent)
        doubt = None if has_points else score.doubt(averages)
        covered = 0 if has_points else 1 if is_matched and doubt is not None else covered
        score = score.learned_from(averages, covered)
        share, rebound = score.noise_share(averages), score.rebound(weight)
        training = replace(training, arrival=ARRIVAL)
        return cls(problem, objective, training, score, weight, share, rebound, doubt)

    @property
    def final_weight(self) -> float:
        """The weight at which ``minimise`` ends."""
        return self.weight * self.rebound

    def minimise(self, starts: Sequence[Tensor], shares: Tensor | None = None) -> Trained:
        """Train from each start. A member counts each row by its ``shares``, if given."""
        problem, objective, training = self.problem, self.objective, self.training
        if not self.score:
            objective = objective if shares is None else objective.with_shares(shares)
            return minimise(problem, objective, starts, training)
        pace = _pace_of(problem, objective, starts[0], training)
        pace = pace if training.steps else pace._replace(steps=round(_LENGTH * pace.steps))
        # It begins nearly as high as the rehearsal did, or it may miss a detail that the folds
        # found, and still claim their small noise.
        fall = min(max(30, self.score.weights[0] / self.weight), 300)
        if self.rebound > 1:
            problem.settled["final_data_weight"] = self.final_weight
        path = Path.of(
            problem, end=self.weight, fall=fall, first=0, last=0.5, rebound=self.rebound, decay=1
        )
        shares = torch.ones(len(starts), len(problem.data)) if shares is None else shares
        if type(self.score) is MeanAndNoise and problem.start.is_fresh:
            size = problem.density.size
            shift = shift_to(self.score.level, problem, starts[0][:size])
            starts = [start + pad(shift, (0, len(start) - size)) for start in starts]
        step = step_along(path, problem, objective, self.score, pace)
        states = states_at(starts, objective, self.score, shares)
        trained = descend(problem, objective, step, states, pace)
        if INPUT_SPREAD in problem.settled:  # later layers would go on growing, to no effect
            problem.findings.pop(REACH, None)
        return trained

    def rescored(self, loss: Loss, weight: float) -> Loss:
        """Return a loss in which the rows count as in a tuned run at this weight."""
        if not (score := self.score):
            return loss
        fixed = self.problem.rows.new_tensor(weight)
        whole = decayed(loss, self.problem, self.objective.density)
        return lambda theta, tick, own: whole(theta, rescored(tick, score, fixed, []), own)


def _pace_of(problem: Problem, objective: Objective, like: Tensor, training: Training) -> Pace:
    """Embeddings are of size 1, and seldom read. At a matrix's pace they would trail the path."""
    density = objective.density
    pace = Pace.of(problem, density, like, training)
    names = embeddings_of(cast(BNN, problem.function).net) & density.sites.keys()
    if training.lr or not names:
        return pace
    dense = density.size - sum(density.sites[name].start.numel() for name in names)
    boost = torch.ones_like(like) if pace.boost is None else pace.boost
    boost = boost.clamp(min=default_lr(problem, max(dense, 1)) / pace.peak)
    for name in names:
        boost[density.slices[name]] = _EMBEDDINGS_LR / pace.peak
    return pace._replace(boost=boost)
