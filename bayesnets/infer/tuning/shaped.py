"""Scores for a noise whose shape is learned: its skew, its tails or its correlations.

They part the mean from the noise as ``MeanAndNoise`` does. The noise is scored at a target that
moves with the mean, so its term does not pull on that.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnets.infer.optimiser import padded
from bayesnets.infer.tuning.scores import Averages, MeanAndNoise, pooled_share
from bayesnets.model.observation import Observation
from bayesnets.runtime.seeds import Seed

_BLURS = 4  # for each residual; a mixture of three spikes could still meet fewer


@dataclass(frozen=True)
class _Shaped(MeanAndNoise):
    """Each residual is also moved by every ``blur``, of shape ``(_BLURS, rows, ...)``.

    A head would otherwise learn each one's size, and the mixture shrink to spikes.
    """

    blur: Tensor

    @classmethod
    def around(cls, score: MeanAndNoise, residuals: Tensor) -> "_Shaped":
        """Return the score with these residuals, blurred as much as a normal's are pooled."""
        draws = Seed(0).normal(_BLURS, *residuals.shape, like=residuals)
        blur = pooled_share(len(score.counts)) ** 0.5 * score.level * draws
        counts, variance, emphasis = score.counts, score.variance, score.emphasis
        return cls(
            counts, variance, residuals, False, score.is_raw, emphasis, score.restraint, blur
        )

    def learned_from(self, averages: Averages, covered: float) -> MeanAndNoise:
        score = super().learned_from(averages, covered)
        return self.around(score, score.residuals)


class AddedNoise(_Shaped):
    """For a noise that is added to the mean."""

    @classmethod
    def of(cls, observation: Observation, counts: Tensor, is_raw: bool) -> MeanAndNoise:
        """Return the score for a rehearsal."""
        if observation.distribution.event_shape:
            counts = counts[..., None] * observation.value.isfinite()
        score = MeanAndNoise.of(observation, counts, is_raw)
        return cls.around(
            score, score.residuals * Seed(1).normal(*score.residuals.shape, like=counts)
        )

    def statistic(self, observation: Observation) -> Tensor:
        """Return the residual, which is zero for a missing target."""
        value, mean = observation.value, observation.distribution.mean
        return (value.nan_to_num() - mean) * value.isfinite()

    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Return the mean's score times the weight, plus the noise's."""
        noise = observation.distribution
        misfit = self.emphasis * self.statistic(observation).square() / (2 * self.variance)
        target = noise.mean + self.residuals[row]
        if noise.event_shape:  # it has no head, and a blur would dilute its correlations
            target = target.masked_fill(observation.value.isnan(), torch.nan)
            return observation.summed(noise.log_prob(target) - weight * misfit.sum(-1))
        terms = noise.log_prob(target + self.blur[:, row]).mean(0)
        return observation.summed(self.restraint(weight) * terms - weight * misfit)


class RelativeNoise(_Shaped):
    """For positive amounts whose noise multiplies the mean. Residuals are shares of that."""

    @classmethod
    def of(cls, observation: Observation, counts: Tensor, is_raw: bool) -> MeanAndNoise:
        """Return the score for a rehearsal, whose noise is that around a constant."""
        targets = torch.where(counts != 0, observation.value, 0.0)
        ratios = targets * counts.sum(0) / (counts * targets).sum(0).clamp(min=1e-30)
        score = MeanAndNoise.of(observation._replace(value=ratios), counts, is_raw=False)
        return cls.around(score, padded(ratios - 1))

    def statistic(self, observation: Observation) -> Tensor:
        """Return the residual."""
        return observation.value / observation.distribution.mean - 1

    def doubt(self, averages: Averages) -> None:
        """Shares of the mean do not tell it."""

    def by_row(self, observation: Observation, row: Tensor, weight: Tensor) -> Tensor:
        """Score the mean by a Gamma's quasi-likelihood, which suits any such noise."""
        noise, mean = observation.distribution, observation.distribution.mean
        misfit = (self.statistic(observation) + mean.log()) / self.variance
        ratios = (1 + self.residuals[row]).clamp(min=1e-6) * (1 + self.blur[:, row].tanh())
        terms = noise.log_prob(mean * ratios).mean(0) + mean.log()
        return observation.summed(self.restraint(weight) * terms - weight * misfit)
