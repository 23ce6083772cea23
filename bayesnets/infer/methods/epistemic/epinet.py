"""The epinet (Osband et al., 2023): joint predictions for little more than one network's cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from bayesnets.infer.method import extension_of, tunes
from bayesnets.infer.methods.epistemic.enn import IndexedMethod, start_of_extension
from bayesnets.infer.problem import Problem
from bayesnets.nn.epinet import LEARNED
from bayesnets.options import check_count, check_positive
from bayesnets.posterior.draws import FitResult


@dataclass(frozen=True, kw_only=True)
class Epinet(IndexedMethod):
    """Add a small learned network, and a frozen one, to a ``BNN``'s output. A draw is an index.

    The frozen one makes draws disagree, and the learned one cancels it where there are data. Both
    train with the base network. With ``init="trained"`` the base stays as it is, also in later
    warm starts. The base runs once for all indices.

    Parameters
    ----------
    index_size
        The length of the index.
    hidden
        Widths of the learned network's hidden layers.
    prior_scale
        The frozen network's standard deviation on standardised inputs, in the output's units: how
        much draws disagree before any data.
    weight_scale
        The standard deviation of the Normal prior on the learned network's weights. None takes
        0.5, and lets a fit be tuned, which narrows it for classes.
    inputs
        Whether the epinet reads ``x`` too, where that is a table of floats. Otherwise it reads only
        the input of the base's last linear layer.
    indices, bootstrap
        See ``ENN``. Here None perturbs classes too, which keeps some doubt where labels are noisy.
    steps, batch_size, lr, draws
        See ``Method``. The default is 2,000 steps.

    Examples
    --------
    >>> Epinet(prior_scale=3.0, draws=1000).index_size
    8
    """

    name = "epinet"
    index_size: int = 8
    hidden: Sequence[int] = (32, 32)
    prior_scale: float = 1.0
    weight_scale: float | None = None
    inputs: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.index_size, "index_size")
        check_positive(self.prior_scale, "prior_scale", or_zero=True)
        if self.weight_scale is not None:
            check_positive(self.weight_scale, "weight_scale")
        widths = self.hidden if isinstance(self.hidden, Sequence) else ()
        if not widths or not all(isinstance(w, Integral) and w >= 1 for w in widths):
            raise ValueError(f"hidden must be widths such as (15, 15), not {self.hidden!r}.")

    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        earlier, sites = problem.start.previous, problem.density.sites
        if earlier is not None and earlier.info.get("frozen_base"):
            problem = replace(problem, start=replace(problem.start, is_trained=True))
        spreads = {
            name: 1 / math.sqrt(3 * site.shape[1])  # as torch starts a linear layer
            for name, site in sites.items()
            if name.startswith(LEARNED) and len(site.shape) == 2
        }
        drawn, held = start_of_extension(problem, spreads)
        if problem.start.is_trained:
            held += [name for name, site in sites.items() if site.is_weight]
        result = self._fit_as_it_stands(
            problem, drawn, held, shares_statistics=True, classes_too=not problem.start.resumes_0_1
        )
        return replace(result, info={"frozen_base": problem.start.is_trained})


@tunes.register
def _(method: Epinet) -> bool:
    return method.weight_scale is None


@extension_of.register
def _(method: Epinet, model: Callable) -> dict[str, Any] | None:
    return {
        "kind": "epinet",
        "index_size": int(method.index_size),
        "hidden": list(map(int, method.hidden)),
        "prior_scale": float(method.prior_scale),
        "weight_scale": float(method.weight_scale or 0.5),
        "inputs": bool(method.inputs),
    }
