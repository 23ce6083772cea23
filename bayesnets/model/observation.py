"""The one place where an observation is scored: in a fit, in every score, and for ArviZ."""

from typing import Any, NamedTuple

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Categorical, Independent

from bayesnets.model.layers import Unchecked
from bayesnets.model.sites import acts_as, elementwise, shape_of
from bayesnets.model.soft_labels import SoftCategorical
from bayesnets.model.walls import log_prob_within


class Observation(NamedTuple):
    """An observed site, whose *elements* are its independent targets.

    Attributes
    ----------
    distribution
        Anything whose ``log_prob(value)`` has one term for each element.
    value
        What was observed.
    weight
        How much each element counts: its masks times its scales. None stands for ones.
    factors
        What ``pyro.factor`` adds to each row. None stands for zeros.
    """

    distribution: Any
    value: Tensor
    weight: Tensor | None = None
    factors: Tensor | None = None

    @classmethod
    def of(cls, distribution: Any, value: Tensor, weight: Tensor | None) -> "Observation":
        """Unwrap ``to_event``, ``expand`` and ``mask``; ``weight`` is over the batch shape."""
        shape = shape_of(distribution)
        while acts_as(distribution, Independent, ExpandedDistribution, MaskedDistribution):
            if isinstance(distribution, MaskedDistribution):
                mask = torch.as_tensor(distribution._mask, device=value.device)
                weight = mask.to(value.dtype) if weight is None else weight * mask
            elif isinstance(distribution, Independent) and weight is not None:
                weight = weight[(..., *(None,) * distribution.reinterpreted_batch_ndims)]
            distribution = distribution.base_dist
        elements = shape[: len(shape) - len(distribution.event_shape)]
        if distribution.batch_shape != elements:
            distribution = distribution.expand(elements)
        return cls(distribution, value, None if weight is None else weight.expand(elements))

    def weighted(self, terms: Tensor) -> Tensor:
        """Weigh a number for each element. What is masked is zero, even if it was NaN."""
        if self.weight is None:
            return terms
        return self.weight * torch.where(self.weight != 0, terms, 0.0)

    def by_row(self, axis: int = 0) -> Tensor:
        """Return each row's log-likelihood: the sum over the axes that follow the row ``axis``."""
        with Unchecked():
            return self.summed(log_prob_within(self.distribution, self.value), axis)

    def summed(self, terms: Tensor, axis: int = 0) -> Tensor:
        """Do the like for some other score of each element."""
        terms = self.weighted(terms)
        terms = terms.flatten(axis + 1).sum(-1) if terms.ndim > axis + 1 else terms
        return terms if self.factors is None else terms + self.factors

    def check_support(self) -> None:
        """Refuse targets that count, and that the distribution cannot give."""
        support = elementwise(self.distribution.support)
        impossible = ~support.check(self.value)
        if self.weight is not None:
            impossible &= self.weight[(..., *(None,) * (impossible.ndim - self.weight.ndim))] != 0
        if not impossible.any():
            return
        value = self.value[impossible][0]
        if isinstance(self.distribution, SoftCategorical):
            raise ValueError(
                "y has the shape of the logits, so it is read as soft labels, which must be "
                f"probabilities that sum to 1. It holds {value.tolist()}."
            )
        if value.isnan().any():
            raise ValueError(
                f"y has NaN, but {type(self.distribution).__name__} scores a row's targets "
                "together, and cannot leave one out. Drop those rows or fill the values in."
            )
        has_labels = isinstance(self.distribution, Categorical)
        raise ValueError(
            f"y holds {value.tolist()}, which is out of range for the likelihood: its support is "
            f"{support}."
            + " Labels count from 0, and each class needs an output." * support.is_discrete
            + " If this marks padding, use bn.nn.Categorical(ignore_index=...)." * has_labels
        )
