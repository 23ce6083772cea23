"""Training in which the data's weight against the prior falls along a path.

The rehearsal and the final fit take the same step, and differ only in its tensors, so one compiled
program serves both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnets.infer.optimiser import AdamState, Objective, Pace, adam, cosine, padded, ramp
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning.decay import decayed
from bayesnets.infer.tuning.scores import Score
from bayesnets.model.density import RescoredBatch
from bayesnets.model.observation import Observation
from bayesnets.runtime.feed import Step, Tick

_REBOUND_AFTER, _REBOUND_FOR = 0.6, 0.1  # shares of a run
ARRIVAL = _REBOUND_AFTER + _REBOUND_FOR  # of a final run at its weight


class Path(NamedTuple):
    """The data's weight falls to ``end`` from ``fall`` times that, between two shares of a run.

    Later it grows again by the factor ``rebound``. ``decay`` is 1 if the step size falls to zero,
    and 0 if it stays.
    """

    end: Tensor
    fall: Tensor
    first: Tensor
    last: Tensor
    rebound: Tensor
    decay: Tensor

    @classmethod
    def of(cls, problem: Problem, **numbers: float) -> "Path":
        """Return the path with these numbers, as tensors."""
        return cls(**{name: problem.rows.new_tensor(number) for name, number in numbers.items()})

    def excess(self, fraction: Tensor) -> Tensor:
        """Return the weight after this share of the run, over ``end``."""
        to_fall = ((self.last - fraction) / (self.last - self.first)).clamp(0, 1)
        risen = ((fraction - _REBOUND_AFTER) / _REBOUND_FOR).clamp(0, 1)
        return self.fall**to_fall * self.rebound**risen


class Member(NamedTuple):
    """A member's own tensors, how much it counts each row, and running sums for every target."""

    own: Any
    shares: Tensor
    sums: Tensor  # of 1, the score's statistic and its square, on the second axis


def states_at(
    starts: Sequence[Tensor], objective: Objective, score: Score, shares: Tensor
) -> list[AdamState]:
    """Return each member's first state, given its share of each row: ``(members, rows)``."""
    own = objective.members or [()]
    shares, counts = padded(shares.T).T.to(starts[0]), padded(score.counts).to(starts[0])
    sums = torch.stack([torch.zeros_like(counts)] * 3, 1)
    return [
        AdamState.at(start, Member(own[n % len(own)], shares[n].contiguous(), sums))
        for n, start in enumerate(starts)
    ]


def step_along(
    path: Path, problem: Problem, objective: Objective, score: Score, pace: Pace
) -> Step:
    """Return Adam's step on the objective with its rows rescored, which adds to the sums."""
    whole = decayed(objective.loss, problem, objective.density)

    def schedule(tick: Tick) -> Tensor:
        return pace.peak * ramp(tick) * (1 - path.decay * (1 - cosine(tick)))

    def step(state: AdamState, tick: Tick) -> tuple[AdamState, dict[str, Tensor]]:
        seen: list[Tensor] = []
        member, row, is_real = state.member, tick.batch.row, tick.batch.weight > 0

        def loss(theta: Tensor, tick: Tick, member: Member) -> Tensor:
            # Adam would stall on a gradient that kept shrinking, so it is the prior that grows.
            excess = path.excess(tick.fraction)
            batch = tick.batch._replace(weight=tick.batch.weight * member.shares[row])
            tick = rescored(tick._replace(batch=batch), score, path.end * excess, seen)
            return whole(theta, tick, member.own) / excess

        state, records = adam(loss, problem.rows, schedule, pace.boost)(state, tick)
        powers = torch.stack([torch.ones_like(seen[0]), seen[0], seen[0].square()], 1)
        powers = powers * is_real.view(-1, *[1] * seen[0].ndim)
        member = member._replace(sums=member.sums.index_add(0, row, powers.to(member.sums)))
        return state._replace(member=member), records

    return step


def rescored(tick: Tick, score: Score, weight: Tensor, seen: list[Tensor]) -> Tick:
    """Return the tick with a batch that scores itself, and leaves its statistic in ``seen``."""

    def by_row(observation: Observation) -> Tensor:
        seen.append(score.statistic(observation).detach())
        return score.by_row(observation, tick.batch.row, weight)

    return tick._replace(batch=RescoredBatch(*tick.batch, by_row))  # type: ignore[arg-type]
