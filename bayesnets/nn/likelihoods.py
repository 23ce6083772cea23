"""Likelihoods: how a network's output becomes a distribution over targets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import softplus

from bayesnets.model.class_axis import axis_cure
from bayesnets.model.replay import sample
from bayesnets.options import check_scales

# A confident logit is several times the size of a standardised target. Under the gain that suits
# regression, the default prior would leave a classifier nearly linear.
_LOGIT_GAIN = 16.0

NOISE = "noise_scale"  # the site of a learned noise


class Likelihood(ABC):
    """Maps an output of shape ``(rows, ...)`` to a distribution with rows first.

    Any function that does so can be given to ``BNN``. It may call ``pyro.sample`` for unknowns of
    its own, such as a noise scale.
    """

    @abstractmethod
    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Normal noise of one size for all rows; one network output per target.

    Parameters
    ----------
    scale
        The noise's standard deviation. None learns one per target, as the site ``noise_scale``,
        under a LogNormal(-1, 2) prior that is broad for standardised targets.

    Examples
    --------
    >>> Gaussian(scale=0.5)(torch.zeros(3, 1)).stddev.flatten()
    tensor([0.5000, 0.5000, 0.5000])
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        check_scales(scale=self.scale)

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        return dist.Normal(output, self.scale or learned_noise(output))


@dataclass(frozen=True)
class HeteroscedasticGaussian(Likelihood):
    """Normal noise whose size depends on the input (Nix and Weigend, 1994).

    The network gives two outputs per target: all means, then all log variances.

    Examples
    --------
    >>> HeteroscedasticGaussian()(torch.tensor([[1.0, 4.0]]).log()).stddev
    tensor([[2.]])
    """

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        return dist.Normal(*_location_and_scale(output))


@dataclass(frozen=True)
class StudentT(Likelihood):
    """Heavy-tailed noise, which outliers pull on less.

    Parameters
    ----------
    df
        Degrees of freedom. None learns them, above 2 so that the variance exists: the site
        ``extra_df`` is ``df - 2``.
    scale
        As in ``Gaussian``.
    heteroscedastic
        Whether the scale depends on the input. The network then gives all locations, followed by
        the logarithms of all squared scales.

    Examples
    --------
    >>> StudentT(df=4, scale=1.0)(torch.zeros(1, 1)).variance
    tensor([[2.]])
    """

    df: float | None = None
    scale: float | None = None
    heteroscedastic: bool = False

    def __post_init__(self) -> None:
        check_scales(df=self.df, scale=self.scale)
        if self.heteroscedastic and self.scale is not None:
            raise ValueError("The scale is either fixed or heteroscedastic: drop one of the two.")

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        scale: Tensor | float
        if self.heteroscedastic:
            output, scale = _location_and_scale(output)
        else:
            scale = self.scale or learned_noise(output)
        df = self.df or 2 + positive_unknown("extra_df", output, 1.5, 1.0, 4.0)
        return dist.StudentT(df, output, scale)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Targets of 0 or 1, or soft labels between them; one logit per target.

    Examples
    --------
    >>> Bernoulli()(torch.zeros(1, 1)).probs
    tensor([[0.5000]])
    """

    _gain = _LOGIT_GAIN

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        return dist.Bernoulli(logits=output)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Labels from 0 upwards; one logit per class.

    A row may have many labels, such as one for each token or pixel. Targets with the shape of the
    logits are soft labels: probabilities, scored by their cross-entropy.

    Parameters
    ----------
    axis
        The axis of the network's output that holds the classes: 1 for ``(rows, classes, height,
        width)``. Predictions always have their classes last.
    ignore_index
        A label that marks padding, such as -100 or 255. A ``BNN`` leaves those targets out of its
        fit and of every score. A hand-written model must mask them itself.

    Examples
    --------
    >>> Categorical()(torch.zeros(1, 4)).probs
    tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    >>> Categorical(axis=1, ignore_index=255)(torch.zeros(8, 3, 32, 32)).probs.shape
    torch.Size([8, 32, 32, 3])
    """

    axis: int = -1
    ignore_index: int | None = None

    _gain = _LOGIT_GAIN

    def __post_init__(self) -> None:
        if not _is_whole(self.axis) or self.axis == 0:
            raise ValueError(
                f"axis must be a whole number, and not 0, which holds the rows; got {self.axis!r}."
            )
        if not (self.ignore_index is None or _is_whole(self.ignore_index)):
            raise ValueError(f"ignore_index must be a whole number, not {self.ignore_index!r}.")

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        if self.axis != -1:
            if not -output.ndim < self.axis < output.ndim:
                raise ValueError(
                    f"The output has shape {tuple(output.shape)}, so its classes cannot lie along "
                    f"axis {self.axis}. Choose an axis that follows the rows."
                )
            output = output.movedim(self.axis, -1)
        elif output.ndim > 2 and output.shape[-1] == 1 < output.shape[1]:
            raise ValueError(f"The output has shape {tuple(output.shape)}. {axis_cure(1)}")
        if output.ndim < 2 or output.shape[-1] < 2:
            raise ValueError(
                "Categorical needs one output per class, and the network gives one in all. "
                "Add outputs, or use Bernoulli for a single logit."
            )
        return dist.Categorical(logits=output)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts whose variance equals their mean; one log rate per target.

    Examples
    --------
    >>> Poisson()(torch.zeros(1, 1)).mean
    tensor([[1.]])
    """

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        # A rate that underflows to zero has no gradient, even for a count of zero.
        return dist.Poisson(output.exp().clamp(min=torch.finfo(output.dtype).tiny))


@dataclass(frozen=True)
class NegativeBinomial(Likelihood):
    """Counts with variance ``mean + mean**2 / concentration``; one log mean per target.

    Parameters
    ----------
    concentration
        None learns one per target, as the site ``concentration``.
    heteroscedastic
        Whether it depends on the input. The network then gives all log means, followed by all
        values of ``concentration ** -0.5``, through a softplus.

    Examples
    --------
    >>> NegativeBinomial(concentration=2.0)(torch.zeros(1, 1)).variance
    tensor([[1.5000]])
    """

    concentration: float | None = None
    heteroscedastic: bool = False

    def __post_init__(self) -> None:
        check_scales(concentration=self.concentration)
        if self.heteroscedastic and self.concentration is not None:
            raise ValueError("The concentration is either fixed or heteroscedastic: drop one.")

    def __call__(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets."""
        count: Tensor | float
        if self.heteroscedastic:
            output, spread = by_target(output, "a log mean", "a spread")
            count = 1 / (softplus(spread - 0.5).square() + 1e-4)  # more is lost to rounding
        else:
            count = self.concentration or positive_unknown("concentration", output, 1.5, 1.5, 3.0)
        count = torch.as_tensor(count, dtype=output.dtype, device=output.device)
        return dist.NegativeBinomial(count, logits=output - count.log())


def learned_noise(output: Tensor, unit: Tensor | None = None) -> Tensor:
    """Sample the noise's scale, for targets of about this size; by default, standardised ones."""
    return positive_unknown(NOISE, output, -1.0, 2.0, 0.5, unit)


def positive_unknown(
    name: str,
    output: Tensor,
    log_median: float,
    spread: float,
    start: float,
    unit: Tensor | None = None,
) -> Tensor:
    """Sample a positive unknown for each target; a single target gets a scalar."""
    shape = output.shape[-1:] if output.ndim > 1 and output.shape[-1] > 1 else ()
    loc, first = torch.tensor([log_median, start], dtype=output.dtype, device=output.device)
    if unit is not None:
        loc, first = loc + unit.log(), first * unit
    prior = dist.LogNormal(loc, spread).expand(shape).to_event(len(shape))
    return sample(name, prior, start=first)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def by_target(output: Tensor, *names: str) -> tuple[Tensor, ...]:
    """Split an output that holds several numbers for each target."""
    if output.ndim < 2 or output.shape[-1] % len(names):
        count = {2: "two", 3: "three"}[len(names)]
        raise ValueError(
            f"This likelihood needs {count} outputs per target, {', '.join(names[:-1])} and "
            f"{names[-1]}, but the network gives {output.shape[-1] if output.ndim > 1 else 1}."
        )
    return output.chunk(len(names), -1)


def _location_and_scale(output: Tensor) -> tuple[Tensor, Tensor]:
    location, log_variance = by_target(output, "a mean", "a log variance")
    # Far from the data a network's output grows without bound, and exp would overflow.
    return location, (0.5 * log_variance.clamp(-60, 60)).exp()
