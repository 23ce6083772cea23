"""Weight decay for the weights that have no prior, such as the layers below a Bayesian last one.

They would learn the rows by heart however strong the others' prior was. So in a tuned fit they pay
what the default prior would charge, and the folds settle how much that counts.
"""

from typing import Any, cast

from torch import Tensor

from bayesnets.infer.optimiser import Loss
from bayesnets.infer.problem import Problem
from bayesnets.model.density import Density
from bayesnets.nn.bnn import BNN, default_of
from bayesnets.runtime.feed import Tick


def decayed(loss: Loss, problem: Problem, density: Density) -> Loss:
    """Return a loss over the density's vector, plus that charge."""
    model = cast(BNN, problem.function)
    points = [n for n, prior in model.priors.items() if prior is None and n in density.sites]
    if not points:
        return loss
    weights = [default_of(model, name, density.sites[name].start) for name in points]
    centre = density.flatten({weight.name: weight.centre for weight in weights})
    precision = density.flatten({weight.name: weight.scale**-2 for weight in weights})

    def with_decay(vector: Tensor, tick: Tick, member: Any) -> Tensor:
        charge = (precision * (vector[: density.size] - centre).square()).sum() / 2
        return loss(vector, tick, member) + charge

    return with_decay
