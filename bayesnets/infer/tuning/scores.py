"""How a row counts in a tuned fit, and how well a held-out row was predicted."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributions import StudentT
from torch.nn.functional import one_hot

from bayesnets.infer.optimiser import padded
from bayesnets.infer.tuning.head import Restraint
from bayesnets.model.observation import Observation
from bayesnets.posterior.checks.report import Finding

# Nats by which each look is preferred to the one before it. An early look gains from stopping
# early, which the final fit will not do.
_LEAN = 0.012
# The least that is put down to noise: as a share of the held-out error, and of its own estimate.
_LEAST_NOISE, _LEAST_OF_ESTIMATE = 0.1, 0.8
# The largest rebound, and the share of a likelihood's own weight at which it stops.
_MOST_REBOUND, _REBOUND_TO = 30.0, 0.25
_LEAST_SD = 0.05  # of targets that are not rescaled
_POOLED_ROWS = 25  # that a constant noise counts for, against the table's own
# A classifier's best weight where the signal is faint, the factor by which tables differ from that,
# and how much a held-out row counts against it.
_USUAL_WEIGHT, _DOUBT, _TRUST = 1.0, 3.0, 0.15
_STEEPENING = 1.5  # classes that lie far apart need steep slopes: this power of a constant's excess
_UNSEEN_ERRORS = 3.0  # the rule of three: n rows with no error still allow a rate of 3 / n


class Averages(NamedTuple):
    """Of each target's statistic over some steps; all have the shape of the targets.

    ``held_out`` and ``spread`` are its mean and variance in the fold that left the row out, and
    ``in_sample`` is its mean in the others. ``counts`` is how much each target counts.
    """

    held_out: Tensor
    spread: Tensor
    in_sample: Tensor
    counts: Tensor

    def mean(self, terms: Tensor) -> Tensor:
        """Average over the rows."""
        return (self.counts * terms).sum(0) / self.counts.sum(0).clamp(min=1e-30)

    def unshown(self, covered: float) -> Tensor:
        """Return the share of squared residuals that the draws' own spread will not stand for.

        For a linear smoother, the mean of in-sample times held-out residuals is the noise's
        variance, and the rest of the held-out error is epistemic. Few methods find all of that.
        Nor may the folds' spread stand for much more, since half of it can be Adam's jitter.
        """
        error = self.mean(self.held_out.square()).clamp(min=1e-30)
        noise = self.mean(self.held_out * self.in_sample)
        shown = torch.maximum(covered * (error - noise), self.mean(self.spread))
        left = torch.maximum(error - shown, _LEAST_OF_ESTIMATE * noise)
        return (left / error).clamp(_LEAST_NOISE, 1)

    @property
    def doubt(self) -> float:
        """The part of the squared residuals that is epistemic; see ``unshown``."""
        return max(0.0, float(self.mean(self.held_out * (self.held_out - self.in_sample)).mean()))

    def share_of_error(self, level: Tensor) -> float:
        """Return how much of the held-out squared error a noise of this sd accounts for."""
        error = self.mean(self.held_out.square()).clamp(min=1e-30)
        return float((level.cpu().square() / error).clamp(max=1).mean())


@dataclass(frozen=True)
class Score(ABC):
    """Stands in for the rows' log-likelihood.

    Attributes
    ----------
    weights
        The largest and the least weight of the data against the prior that are tried.
    lag
        By how many looks a mode trails behind the path.
    has_residuals
        Whether the ``statistic`` is one.
    counts
        How much each target counts, shape ``(rows, ...)``.
    """

    weights: ClassVar[tuple[float, float]]
    lag: ClassVar[float] = 1.0
    has_residuals: ClassVar[bool] = True
    counts: Tensor

    @abstractmethod
    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Return each row's score at this weight of the data, shape ``(rows,)``."""

    def statistic(self, observation: Observation) -> Tensor:
        """Return a number for each target, whose mean over draws tells how it was predicted."""
        return observation.value - observation.distribution.loc

    def error(self, averages: Averages) -> float:
        """Return the held-out loss, in about nats: here the log of the root mean squared error."""
        return float(averages.mean(averages.held_out.square()).clamp(min=1e-30).log().mean() / 2)

    def belief(self, errors: Tensor, log_weights: Tensor) -> Tensor:
        """Return how likely each look's weight is to be the best, given its held-out error."""
        lean = _LEAN * scarcity(len(self.counts)) * torch.arange(len(errors))
        return one_hot((errors - lean).argmin(), len(errors)).to(errors)

    def findings(self, averages: Averages) -> list[Finding]:
        """Return what the held-out rows say against the fit."""
        return []

    def learned_from(self, averages: Averages, covered: float) -> "Score":
        """Return the score for the final fit. ``Tuning.of`` explains ``covered``."""
        return self

    def doubt(self, averages: Averages) -> float | None:
        """Return the epistemic variance of a row's mean, or None if the folds do not tell it."""
        return averages.doubt

    def noise_share(self, averages: Averages) -> float:
        """Return the share of the held-out squared error that is noise, or 0 if it is unknown."""
        return 0.0

    def rebound(self, weight: float) -> float:
        """Return the factor by which the final fit raises this weight again."""
        return 1.0

    @property
    def noise(self) -> float:
        """The noise's standard deviation as a share of the targets', or 1 if that is unknown."""
        return 1.0


class Tempered(Score):
    """The likelihood to the power of the weight."""

    weights = 300, 0.03

    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Return the weighted log-likelihood."""
        return weight * observation.by_row()


@dataclass(frozen=True)
class StatedNoise(Tempered):
    """For a noise of known ``level``, by target. It is judged by its residuals."""

    level: Tensor

    def noise_share(self, averages: Averages) -> float:
        """Compare the level with the error."""
        return averages.share_of_error(self.level)


class TemperedDiscrete(Tempered):
    """For classes and counts, which are judged by their probabilities."""

    weights = 40, 0.04  # beyond, rows that happen to be separable would reward any confidence
    has_residuals = False

    def statistic(self, observation: Observation) -> Tensor:
        """Return the likelihood."""
        return observation.distribution.log_prob(observation.value).exp()

    def error(self, averages: Averages) -> float:
        """Return the averaged prediction's log-loss, on a log scale below one nat."""
        loss = float(averages.mean(-averages.held_out.clamp(1e-6, 1 - 1e-6).log()).mean())
        return math.log(loss) if loss < 1 else loss - 1

    def doubt(self, averages: Averages) -> float | None:
        """A label's residual is the probability of the other classes."""
        held_out, in_sample = 1 - averages.held_out, 1 - averages.in_sample
        return averages._replace(held_out=held_out, in_sample=in_sample).doubt


class Anchored(TemperedDiscrete):
    """For classes under an anchored prior, which never switches the network off.

    A label says little, so the folds' best weight is often a fluke, while the truly best is much
    alike from table to table. The folds therefore only update a log-normal belief about it.
    """

    weights, lag = (125, 0.0125), 0.5

    def belief(self, errors: Tensor, log_weights: Tensor) -> Tensor:
        """Weigh the looks by Bayes' rule. The last is all but a constant prediction."""
        expected = math.log(_USUAL_WEIGHT) + _STEEPENING * (errors[-1] - errors.min())
        surprise = (log_weights - expected) / math.log(_DOUBT)
        return (-_TRUST * len(self.counts) * errors - surprise.square() / 2).softmax(0)

    def findings(self, averages: Averages) -> list[Finding]:
        """See whether any label was in doubt. If none was, nothing measures the confidence."""
        labels = int(averages.counts.count_nonzero())  # whatever the unit of their weights
        nats = -labels * averages.mean(averages.held_out.clamp(min=1e-6).log()).mean()
        trouble = (
            "The classes are separable: every row that was held out was predicted almost for "
            "certain. So the prior, not the data, sets how near 0 and 1 the probabilities come, "
            f"and 1 new label in {labels / _UNSEEN_ERRORS:.0f} could still be an exception. See "
            "that no column gives the label away; then add rows near the boundary, or state a "
            "prior."
        )
        return [Finding.at_least("loss of all held-out rows", nats, _UNSEEN_ERRORS, trouble)]


@dataclass(frozen=True)
class MeanAndNoise(Score):
    """The location answers to the targets, and the noise's scale to held-out residuals.

    Learned together, either can ruin the other: a network that interpolates its rows takes the
    noise to zero, and a noise that explains the signal leaves the network flat.

    Attributes
    ----------
    variance
        Of each target over the rows. The location is fitted as if that were the noise's.
    residuals
        What the noise is fitted to, by row.
    is_normal
        Whether the noise is. Student's residuals are not pooled, as that would hide its tails.
    is_raw
        Whether the network's outputs are in the targets' own units.
    emphasis
        A factor on each target's weight.
    restraint
        Gives the weight of the noise's term.
    """

    weights = 1e4, 0.3
    variance: Tensor
    residuals: Tensor
    is_normal: bool
    is_raw: bool
    emphasis: Tensor
    restraint: Restraint

    @classmethod
    def of(cls, observation: Observation, counts: Tensor, is_raw: bool) -> "MeanAndNoise":
        """Return the score for a rehearsal, in which the noise stays at half the targets' sd."""
        targets = torch.where(counts != 0, observation.value, 0.0)
        mean = Averages(targets, targets, targets, counts).mean
        variance = mean((targets - mean(targets)).square())
        variance = torch.where(variance > 0, variance, 1.0)
        residuals = (variance.sqrt() / 2).expand_as(padded(counts)).contiguous()
        is_normal = not isinstance(observation.distribution, StudentT)
        emphasis, restraint = torch.ones_like(variance), Restraint.none(variance)
        return cls(counts, variance, residuals, is_normal, is_raw, emphasis, restraint)

    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Return the location's score times the weight, plus the noise's."""
        # As in β-NLL with β = 1 (Seitzer et al., 2022), noisy rows are not excused from the fit.
        noise, square = observation.distribution, self.statistic(observation).square()
        if not self.is_normal:  # outliers are
            df, scale = noise.df.detach(), noise.scale.detach()
            square = (df + 1) * scale**2 * (square / (df * scale**2)).log1p()
        centred = copy.copy(noise)
        centred.loc = torch.zeros_like(noise.loc)
        misfit = self.emphasis * square / (2 * self.variance)
        terms = self.restraint(weight) * centred.log_prob(self.residuals[row])
        return observation.summed(terms - weight * misfit)

    def findings(self, averages: Averages) -> list[Finding]:
        """See whether targets are so small that the optimiser's jitter passes for uncertainty."""
        sd = float(self.variance.min().sqrt())
        trouble = (
            f"A target's standard deviation is only {sd:.2g}, and the defaults suit about 1, so "
            "the intervals may be far too narrow. Pass rescale=True, or standardise y."
        )
        return [Finding.at_least("sd of the targets", sd, _LEAST_SD, trouble)] * self.is_raw

    def learned_from(self, averages: Averages, covered: float) -> "MeanAndNoise":
        """Keep the held-out residuals, less the part that the draws' own spread will stand for."""
        residuals = averages.held_out
        if self.is_normal:  # or a head for the noise would fit the chance in a few residuals
            error = averages.mean(residuals.square()).clamp(min=1e-30)
            residuals = residuals.square().lerp(error, pooled_share(len(residuals))).sqrt()
        residuals = residuals * averages.unshown(covered).sqrt()
        return replace(self, residuals=padded(residuals).to(self.residuals))

    def noise_share(self, averages: Averages) -> float:
        """Compare the learned level with the error."""
        return averages.share_of_error(self.level)

    def rebound(self, weight: float) -> float:
        """Ease the prior again where there is little noise, as a relaxed lasso does.

        The folds want it strong, to switch needless units off. Those stay off, and the others
        need no longer bend the function at the edge of the rows (Meinshausen, 2007).
        """
        return min(max(1.0, _REBOUND_TO / (weight * self.noise**2 + 1e-30)), _MOST_REBOUND)

    @property
    def level(self) -> Tensor:
        """Each target's noise, as a standard deviation."""
        return self.residuals[: len(self.counts)].square().mean(0).sqrt()

    @property
    def noise(self) -> float:
        """The noise's standard deviation as a share of the targets'."""
        return float((self.level.square() / self.variance).mean().sqrt())


def scarcity(rows: int) -> float:
    """Return a factor on the safeguards against chance, which many rows need less."""
    return min(1, 300 / rows) ** 2


def pooled_share(rows: int) -> float:
    """Return the share of each row's squared residual that is taken from all the rows."""
    return scarcity(rows) * _POOLED_ROWS / (_POOLED_ROWS + rows)
