"""The default network and noise, whose scales are unknowns that the data settle (Neal, 1996)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import pad, softplus

from bayesnets.infer.tuning.scope import adds_noise
from bayesnets.model.mixtures import NormalMixture
from bayesnets.nn.likelihoods import Likelihood, NegativeBinomial, by_target, positive_unknown
from bayesnets.nn.priors import NormalPrior


class RelevanceNet(nn.Module):
    """A SiLU network beside a linear model, with a learned scale for each feature, layer and head.

    A scale is the exponential of a parameter, which ``prior`` makes standard Normal. The
    posterior can therefore switch off an idle feature, the whole network in favour of the line, or
    the dependence of the noise on the input. It is meant for sampling: an optimiser would inflate
    the scales to escape the weights' prior.

    With ``sharpens``, each layer also learns the β of silu(βh) / β, which is a ReLU in the limit.
    So one network suits both smooth targets and kinked ones.
    """

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, sharpens: bool = False
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.hidden = nn.ModuleList(map(nn.Linear, widths[:-1], widths[1:]))
        self.output = nn.Linear(widths[-1], outputs)
        self.line = nn.Linear(inputs, outputs, bias=False)
        self.feature_scale = nn.Parameter(torch.zeros(inputs))
        self.hidden_scale = nn.Parameter(torch.zeros(len(hidden)))
        self.output_scale = nn.Parameter(torch.zeros(outputs))
        self.line_scale = nn.Parameter(torch.zeros(outputs))
        self.sharpness = nn.Parameter(torch.zeros(len(hidden))) if sharpens else None
        nn.init.zeros_(self.output.bias)

    @staticmethod
    def prior(name: str, value: Tensor) -> NormalPrior:
        """Return a parameter's prior, which is the same under every likelihood."""
        return NormalPrior(math.sqrt(2 / value.shape[1]) if value.ndim == 2 else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(rows, inputs)`` to ``(rows, outputs)``."""
        # With rows last, narrow layers fill a processor's vectors: a gradient takes 40% less time.
        h = x = x.T
        relevance, gains = self.feature_scale.exp(), (0.5 * self.hidden_scale).exp()
        layers: list[Any] = list(self.hidden)
        for depth, (layer, gain) in enumerate(zip(layers, gains, strict=True)):
            weight = layer.weight * (gain if depth else gain * relevance)
            beta = 1 if self.sharpness is None else (0.5 + self.sharpness[depth]).exp()
            h = weight @ h + layer.bias[:, None]
            h = h * (beta * h).sigmoid()
        curve = self.output.weight * (0.7 * self.output_scale.exp())[:, None]
        if not self.hidden:
            curve = curve * relevance
        line = self.line.weight * relevance * (0.6 * self.line_scale.exp())[:, None]
        return (curve @ h + line @ x + 3 * self.output.bias[:, None]).T


@adds_noise
@dataclass(frozen=True)
class FlooredStudentT(Likelihood):
    """Student-t noise with learned tails, and a scale that depends on the input.

    The network gives all locations, then all scales. A softplus lets a scale shrink by factors, and
    grow only linearly away from the data.

    Attributes
    ----------
    floor
        The least scale of each target. Without one, tied targets would give an infinite density.
    """

    floor: tuple[float, ...]

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        location, spread = output.unflatten(-1, (2, len(self.floor))).unbind(-2)
        scale = (softplus(spread - 0.5).square() + output.new_tensor(self.floor).square()).sqrt()
        return dist.StudentT(
            2 + positive_unknown("extra_df", location, 2.0, 1.0, 4.0), location, scale
        )


@dataclass(frozen=True)
class BentNegativeBinomial(NegativeBinomial):
    """Counts whose mean grows only linearly with its output above ``linear_from``.

    Under a plain log link, one draw that strays between the rows would swamp the others' moments.
    """

    heteroscedastic: bool = True
    linear_from: float = 1.0

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        level, spread = by_target(output, "a log mean", "a spread")
        bend = math.log(self.linear_from)
        level = bend + softplus((level - bend).clamp(min=-60)).log()
        return super().__call__(torch.cat([level, spread], -1))


@dataclass(frozen=True)
class TiedValues(Likelihood):
    """One target with many equal values, as are ratings, or marks with a ceiling.

    A noise of one shape would put its peak on the commonest value, and drag the mean along. So each
    tied value gets a component of its own. The outputs are the mean and spread of a Gaussian for
    any other values, which follows their mean whatever their shape, and then a logit for each tie.

    Attributes
    ----------
    floor
        The scale of a tied value's component, and the least of the other's.
    values, shares
        The tied values, standardised, and the share of the rows that each has.
    """

    floor: float
    values: tuple[float, ...]
    shares: tuple[float, ...]

    def __call__(self, output: Tensor) -> NormalMixture:
        """Return the distribution of the target."""
        mean, spread, tied = output[..., None, :].split([1, 1, len(self.values)], -1)
        values = output.new_tensor(self.values)
        usual = output.new_tensor([*self.shares, 1 - sum(self.shares)]).log()
        # Where the mean is higher, so are the odds of high values. Few rows can then teach both.
        logits = usual + pad(tied + mean * values, (0, 1))
        scale = pad(softplus(spread - 0.5), (len(values), 0))
        return NormalMixture(
            logits=logits,
            loc=torch.cat([values.expand_as(tied), mean], -1),
            scale=(scale.square() + self.floor**2).sqrt(),
        )


def least_noise(y: Tensor) -> float:
    """Return the noise that a standardised target has from its rounding alone, or else 0.001."""
    values = y.unique()
    step = float(values.diff().min()) if 1 < len(values) < len(y) else 0.0
    return max(step / math.sqrt(12), 1e-3)
