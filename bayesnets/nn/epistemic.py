"""The epistemic index: the one random input that turns a network into a family of functions."""

import pyro.distributions as dist
import torch
from torch import Tensor

from bayesnets.model.replay import param, sample
from bayesnets.options import check_count

# Sites with this prefix make up a prior function: drawn once for a fit, and never trained.
FROZEN = "prior_function."


def epistemic_index(size: int, *, name: str = "index", like: Tensor | None = None) -> Tensor:
    """Declare the ``z`` of an epistemic neural network ``f(x, z)`` (Osband et al., 2023).

    ``z`` is standard normal, before and after training, and the same for all rows. The network
    learns to ignore it where the data settle the answer. Call this in a Pyro model, or in the
    ``forward`` of a ``BNN``'s network, and fit with ``method="enn"``.

    Parameters
    ----------
    size
        The length of ``z``.
    name
        The name of the site.
    like
        Gives the dtype and device, if they are not torch's defaults.

    Examples
    --------
    >>> class Fan(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.mean, self.spread = torch.nn.Linear(1, 1), torch.nn.Linear(1, 4)
    ...
    ...     def forward(self, x):
    ...         return self.mean(x) + self.spread(x) @ epistemic_index(4, like=x)[:, None]
    >>> import bayesnets as bn
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> posterior = bn.fit(bn.BNN(Fan(), bn.nn.Gaussian(0.1)), x, x, method="enn", seed=0)
    >>> posterior.draws
    Draws(100 of {'index': (4,)})
    """
    check_count(size, "An index's size")
    zeros = torch.zeros(size) if like is None else like.new_zeros(size)
    prior = dist.Normal(zeros, 1.0).to_event(1)
    return sample(name, prior, index=True, start=zeros)


def frozen(name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Declare standard normal numbers that belong to a prior function."""
    return param(FROZEN + name, lambda: torch.randn(shape, dtype=like.dtype, device=like.device))


def learned(name: str, shape: tuple[int, ...], scale: Tensor | float, like: Tensor) -> Tensor:
    """Declare weights that an extension adds, under a Normal prior. The method starts them."""
    zero = like.new_zeros(())
    prior = dist.Normal(zero, scale).expand(shape).to_event(len(shape))
    return sample(name, prior, start=zero)
