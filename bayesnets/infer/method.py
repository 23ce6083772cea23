"""What all inference methods share: a name, and the meaning of their common options."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, ClassVar

from bayesnets.infer.problem import Problem
from bayesnets.options import check_count, check_scales
from bayesnets.posterior.draws import FitResult

METHODS: dict[str, type["Method"]] = {}

_LEAST = {
    "steps": 0,
    "warmup": 0,
    "cycles": 0,
    "batch_size": 1,
    "chains": 1,
    "members": 1,
    "thin": 1,
    "rank": 1,
    "draws": 2,
}


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """An inference method. An option has the same name and meaning in every method that has it.

    Attributes
    ----------
    steps
        Optimiser steps. None takes a number that suits the method, and more for large data.
    batch_size
        Rows in a step. None takes all of a small table, and a minibatch of a larger one. A
        DataLoader keeps its own.
    lr
        The step size. For optimisers it is Adam's, which decays to zero; None takes 0.01, and less
        for large or already trained networks. With None, a small model that has no hidden layer
        begins at its mode, whatever its units.
    draws
        Draws to keep, for each chain if there are chains.
    warmup
        Steps in which a chain tunes itself, and which are discarded.
    thin
        Steps between kept draws.
    chains, members
        Independent runs: Markov chains, or optimised networks.

    Examples
    --------
    >>> import dataclasses, bayesnets as bn
    >>> method = dataclasses.replace(bn.infer.SVI(steps=1000), batch_size=64)
    >>> isinstance(method, Method), method.name, method.steps
    (True, 'svi', 1000)
    """

    name: ClassVar[str]
    needs_float64: ClassVar[bool] = False  # on the model's device
    needs_rows: ClassVar[bool] = False  # whether it serves only a model of independent rows
    takes_index: ClassVar[bool] = False  # whether it can train a model with an epistemic index
    samples: ClassVar[bool] = False  # whether it runs Markov chains

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            taken = METHODS.get(cls.name)
            if taken and taken.__module__.startswith("bayesnets."):
                raise ValueError(
                    f"The name {cls.name!r} is that of bn.infer.{taken.__name__}. Give "
                    f"{cls.__name__} a name of its own."
                )
            METHODS[cls.name] = cls

    def __post_init__(self) -> None:
        for option, least in _LEAST.items():
            if (value := getattr(self, option, None)) is not None:
                check_count(value, option, least)
        check_scales(lr=getattr(self, "lr", None))

    @abstractmethod
    def __call__(self, problem: Problem) -> FitResult:
        """Run the method. This is for ``fit``."""


@singledispatch
def extension_of(method: Method | None, model: Callable) -> dict[str, Any] | None:
    """Return what a method adds to the model: a ``kind`` from ``nn.extensions``, and options."""
    return None


@singledispatch
def tunes(method: Method) -> bool:
    """Tell whether its options let a method weigh the data against the default prior."""
    return False


def as_method(method: Method | str) -> Method:
    """Return a method, given either it or its name."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    raise ValueError(
        f"Unknown method {method!r}. Choose 'auto' or one of {sorted(METHODS)}, or pass an "
        "instance such as bn.infer.SVI(steps=5000)."
    )


def stated_method(method: Method | str) -> Method | None:
    """Return the method that a user asked for, or None if they left the choice to ``fit``."""
    return None if isinstance(method, str) and method == "auto" else as_method(method)
