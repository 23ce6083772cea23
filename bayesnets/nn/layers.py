"""Layers with a Gaussian for each weight, for a training loop of your own (Blundell et al., 2015).

The loss is the mean negative log-likelihood of a batch, plus ``total_kl(net)`` divided by the
number of training rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

from bayesnets.model.bound import BoundModel
from bayesnets.model.inputs import take_rows
from bayesnets.model.logits import check_logits
from bayesnets.nn.bnn import BNN
from bayesnets.nn.priors import Weight
from bayesnets.options import check_count, check_scales
from bayesnets.posterior.draws import MOST_STORED, Draws, FactoredNormal, FitResult, Mixture
from bayesnets.posterior.posterior import Posterior
from bayesnets.runtime.extent import extent_of
from bayesnets.runtime.seeds import Seed

_FIRST_LOG_VARIANCE = -9.0  # nearly an ordinary layer, so that training starts as usual


class BayesianLayer(nn.Module, ABC):
    """What the layers share. ``weight`` and ``bias`` are the means.

    Inside a ``BNN`` the log variances are set to None, and the layer acts as its plain parent:
    there, the inference method decides how weights vary.
    """

    _log_variances = ("weight_log_variance", "bias_log_variance")
    weight: Tensor
    bias: Any  # a tensor or None, which torch's layers annotate in different ways
    weight_log_variance: Tensor | None
    bias_log_variance: Tensor | None

    def __init__(self, *args: Any, prior_scale: float | None = None, **options: Any) -> None:
        check_scales(prior_scale=prior_scale)
        super().__init__(*args, **options)
        self.prior_scale = prior_scale
        for name, mean in zip(self._log_variances, (self.weight, self.bias), strict=True):
            first = None if mean is None else torch.full_like(mean, _FIRST_LOG_VARIANCE)
            self.register_parameter(name, None if first is None else nn.Parameter(first))

    def forward(self, input: Tensor) -> Tensor:
        """Return a random output.

        In training each output is drawn on its own (Kingma et al., 2015), which steadies the
        gradients. In evaluation one draw of the weights serves the whole batch.
        """
        if self.weight_log_variance is None:
            return self._transform(input, self.weight, self.bias)
        if not self.training:
            drawn = [m + (0.5 * v).exp() * torch.randn_like(m) for _, m, v in _gaussians(self)]
            return self._transform(input, *drawn)
        mean = self._transform(input, self.weight, self.bias)
        variance = self._transform(input.square(), *(v.exp() for *_, v in _gaussians(self)))
        # The root has no gradient at zero, which an input of zeros would give.
        spread = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        return mean + spread * torch.randn_like(mean)

    def kl(self) -> Tensor:
        """Return the KL divergence of the weights' Gaussians from their prior, in nats."""
        total = self.weight.new_zeros(())
        for name, mean, log_variance in _gaussians(self):
            scale = mean.new_tensor(Weight.of(name, mean, self).scale)
            log_ratio = log_variance - 2 * scale.log()
            total = total + 0.5 * (log_ratio.expm1() - log_ratio + (mean / scale).square()).sum()
        return total

    @abstractmethod
    def _transform(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply the plain layer with these weights."""


class BayesianLinear(BayesianLayer, nn.Linear):
    """``torch.nn.Linear`` with random weights. It takes the same arguments, and one more.

    Parameters
    ----------
    prior_scale
        The standard deviation of the Normal prior. None takes that of ``NormalPrior()``.

    Attributes
    ----------
    weight, bias
        The means.
    weight_log_variance, bias_log_variance
        Of the same shapes.

    Examples
    --------
    >>> layer = BayesianLinear(3, 2, prior_scale=1.0)
    >>> x = torch.ones(5, 3)
    >>> torch.equal(layer(x), layer(x)), layer.kl().shape
    (False, torch.Size([]))
    """

    def _transform(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(input, weight, bias)


class BayesianConv2d(BayesianLayer, nn.Conv2d):
    """``torch.nn.Conv2d`` with random weights. ``BayesianLinear`` explains what it adds.

    In training, each position has the right mean and variance, and positions are independent.

    Examples
    --------
    >>> BayesianConv2d(1, 4, 3, padding=1)(torch.ones(5, 1, 8, 8)).shape
    torch.Size([5, 4, 8, 8])
    """

    def _transform(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._conv_forward(input, weight, bias)


def total_kl(net: nn.Module) -> Tensor:
    """Return the sum of ``kl()`` over a network's Bayesian layers, each counted once.

    Examples
    --------
    >>> net = nn.Sequential(BayesianLinear(3, 8), nn.Tanh(), BayesianLinear(8, 1))
    >>> x, y = torch.zeros(32, 3), torch.zeros(32, 1)  # a batch from 1,000 rows
    >>> loss = -torch.distributions.Normal(net(x), 0.1).log_prob(y).mean() + total_kl(net) / 1000
    """
    return torch.stack([layer.kl() for layer in _bayesian_layers(net)]).sum()


@torch.no_grad()
def to_posterior(
    net: nn.Module,
    likelihood: Callable[[Tensor], Distribution],
    x: Any,
    *,
    draws: int = 200,
    seed: int | None = None,
) -> Posterior:
    """Return a trained network of Bayesian layers as a ``Posterior``, which copies its weights.

    Each draw is one whole function. The model is ``BNN(net, likelihood)``, which is what
    ``Posterior.load`` needs.

    Parameters
    ----------
    net
        Its other parameters are taken as they are.
    likelihood
        The one it was trained under, with nothing left to learn: ``Gaussian(scale=0.1)``, say.
    x
        A few rows, which show what inputs look like. Only their rounded range is kept.
    draws, seed
        How many functions to draw, and which.

    Examples
    --------
    >>> import bayesnets as bn
    >>> net = nn.Sequential(BayesianLinear(3, 8), nn.Tanh(), BayesianLinear(8, 2))
    >>> x = torch.ones(4, 3)
    >>> to_posterior(net, bn.nn.Categorical(), x, seed=0).predict(x).probs.shape
    (4, 2)
    """
    check_count(draws, "draws", 2)
    function, parameters = BNN(net, likelihood), dict(net.named_parameters())
    names = {id(value): name for name, value in parameters.items()}
    gaussians = {
        names[id(mean)]: (mean, log_variance)
        for layer in _bayesian_layers(net)
        for _, mean, log_variance in _gaussians(layer)
    }
    model = BoundModel(function, x)
    if frozen := [name for name in gaussians if name not in model.sites]:
        raise ValueError(f"{frozen} are frozen, so they cannot vary. Call requires_grad_(True).")
    if unknown := [name for name in model.sites if name not in parameters]:
        raise ValueError(
            f"The likelihood has the unknowns {unknown}, which the network has not learned. State "
            "the values used in training, as in Gaussian(scale=0.1)."
        )
    rows = model.convert(x)
    check_logits(model, take_rows(rows, slice(min(32, model.rows_per_pass()))))

    places, size = {}, 0
    for name, (mean, _) in gaussians.items():
        places[name], size = (size, tuple(mean.shape)), size + mean.numel()
    means, log_variances = (
        torch.cat([part.flatten() for part in parts])
        for parts in zip(*gaussians.values(), strict=True)
    )
    mixture = Mixture(
        [FactoredNormal(means, (0.5 * log_variances).exp())], int(Seed.of(seed)), places
    )
    is_small = draws * size <= MOST_STORED
    result = FitResult(
        Draws(draws, mixture.sites(range(draws))) if is_small else Draws(draws, {}, mixture),
        {name: parameters[name].clone() for name in model.sites if name not in gaussians},
        method="layers",
        centre={name: mean.clone() for name, (mean, _) in gaussians.items()},
        constants=model.constants,
        schema=model.schema,
        extent=extent_of([(rows, None)]),
    )
    return Posterior(function, result, model)


def _gaussians(layer: BayesianLayer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, mean and log variance of a layer's weight, and of any bias."""
    for name in ("weight", "bias"):
        if (mean := getattr(layer, name)) is not None:
            yield name, mean, getattr(layer, f"{name}_log_variance")


def _bayesian_layers(net: nn.Module) -> list[BayesianLayer]:
    layers = [part for part in net.modules() if isinstance(part, BayesianLayer)]
    if not layers:
        raise ValueError("The network has no BayesianLinear or BayesianConv2d layer.")
    return layers
