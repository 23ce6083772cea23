"""Scores for counts.

A dispersion that is learned is parted from the mean as in ``MeanAndNoise``, and for the same
reason: large counts can be interpolated, and would then seem to vary no more than a Poisson's do.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import NegativeBinomial, Poisson

from bayesnets.infer.optimiser import padded
from bayesnets.infer.tuning.scores import Averages, Score, TemperedDiscrete
from bayesnets.model.observation import Observation
from bayesnets.posterior.checks.report import Finding

_CONCENTRATIONS = torch.logspace(-2, 4, 49, dtype=torch.float64)
_FARTHEST = 30.0  # log mean, beyond which a held-out row is as wrong as can be
_LASTING = 0.55  # share of a fold's spread that is left once the step size has fallen
_MOST_LOSS = 0.65  # nats a row; beyond, new rows were seen to lose half a nat and up to twenty


@dataclass(frozen=True)
class Rates(TemperedDiscrete):
    """For Poisson counts, whose noise cannot widen to cover the network's own error."""

    targets: Tensor

    def doubt(self, averages: Averages) -> None:
        """The likelihoods do not tell that of a rate."""

    def findings(self, averages: Averages) -> list[Finding]:
        """Compare with the true rates, which lose about half a nat to the counts themselves."""
        y = torch.where(self.counts != 0, self.targets, 0.0).to(averages.counts)
        best = Poisson(y, validate_args=False).log_prob(y) - 0.5
        loss = averages.mean(best - averages.held_out.clamp(min=1e-6).log()).mean()
        trouble = (
            "Rows that were held out missed their rates by more than a Poisson's noise allows, so "
            "the intervals are likely too narrow. Use the likelihood NegativeBinomial(), which "
            "learns the excess."
        )
        return [Finding.at_most("held-out loss to the true rates", loss, _MOST_LOSS, trouble)]


@dataclass(frozen=True)
class MeanAndDispersion(Score):
    """The mean answers to the targets, and the dispersion to their scatter about held-out means.

    Attributes
    ----------
    concentration
        Of each target about a constant. The mean is fitted as if that were the rows' own.
    log_means
        What the dispersion is fitted around, by row.
    """

    weights, has_residuals = (3000, 0.3), False
    targets: Tensor
    concentration: Tensor
    log_means: Tensor

    @classmethod
    def of(cls, observation: Observation, counts: Tensor) -> "MeanAndDispersion":
        """Return the score for a rehearsal, in which the dispersion is that about a constant."""
        targets = torch.where(counts != 0, observation.value, 0.0)
        y = targets.cpu().double()
        averages = Averages(y, y, y, counts.cpu().double())
        level = averages.mean(y).clamp(min=1e-6).log().expand_as(y)
        concentration = _likeliest(averages._replace(held_out=level), targets)[1]
        return cls(counts, targets, concentration.to(counts), padded(level).to(counts))

    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Return the mean's score times the weight, plus the dispersion's."""
        y, learned = observation.value, observation.distribution.total_count
        of_mean = _log_prob(y, self.statistic(observation), self.concentration)
        return observation.summed(weight * of_mean + _log_prob(y, self.log_means[row], learned))

    def statistic(self, observation: Observation) -> Tensor:
        """Return the logarithm of the mean."""
        return observation.distribution.logits + observation.distribution.total_count.log()

    def error(self, averages: Averages) -> float:
        """Return the log-loss at the concentration that suits these means."""
        return float(_likeliest(averages, self.targets)[0].mean())

    def doubt(self, averages: Averages) -> None:
        """The statistic is no residual."""

    def learned_from(self, averages: Averages, covered: float) -> "MeanAndDispersion":
        """Keep the held-out means, moved towards the targets by what the draws will stand for."""
        y, concentration = self.targets.to(averages.counts), _likeliest(averages, self.targets)[1]
        mean, seen = _bounded(averages.held_out).exp(), _bounded(averages.in_sample).exp()
        sd = (mean + mean.square() / concentration).sqrt()
        spread = _LASTING * averages.spread * (mean / sd).square()
        pearson = Averages((y - mean) / sd, spread, (y - seen) / sd, averages.counts)
        moved = y.lerp(mean, pearson.unshown(covered).sqrt())
        return replace(self, log_means=padded(moved.log()).to(self.log_means))


def _likeliest(averages: Averages, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's least loss about the held-out log means, and its concentration."""
    y, log_means = y.to(averages.counts), _bounded(averages.held_out)
    losses = [-averages.mean(_log_prob(y, log_means, each)) for each in _CONCENTRATIONS]
    least, which = torch.stack(losses).min(0)
    return least, _CONCENTRATIONS[which]


def _bounded(log_means: Tensor) -> Tensor:
    return log_means.clamp(-_FARTHEST, _FARTHEST)


def _log_prob(y: Tensor, log_mean: Tensor, concentration: Tensor) -> Tensor:
    logits = log_mean - concentration.log()
    return NegativeBinomial(concentration, logits=logits, validate_args=False).log_prob(y)
