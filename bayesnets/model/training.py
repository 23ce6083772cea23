"""Find what modules would do in training mode, in which they are not otherwise run."""

import random
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cache
from inspect import unwrap
from types import CodeType

import torch
from torch import Tensor, nn

from bayesnets.model.layers import TRAINING, Layers
from bayesnets.model.modules import Modules, users_name
from bayesnets.model.replay import Replay
from bayesnets.model.shortcuts import agree
from bayesnets.process import seeded

Run = Callable[[Mapping[str, Tensor], Layers], Replay]  # at these constants

# In training mode, these only drop out.
_DROPPING = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RNNBase)
_HIDDEN_IN_SCRIPT = ("Dropout", "BatchNorm", "InstanceNorm", "RReLU")


class TrainingMode:
    """Tries modules in training mode, with all dropout switched off.

    Parameters
    ----------
    run
        Runs the model on fixed rows and at fixed sites.
    """

    def __init__(
        self, modules: Modules, constants: Mapping[str, Tensor], run: Run, device: torch.device
    ) -> None:
        self._constants, self._run, self._device = constants, run, device
        self._modules = dict(modules.named_modules())
        self._asking = [path for path, m in self._modules.items() if _reads_flag(type(m))]

    def warn(self) -> None:
        """Name the modules that are in training mode, and that a fit will not treat as such."""
        training = [path for path, module in self._modules.items() if module.training]
        paths = self._different([path for path in self._asking if path in training])
        if paths := paths + self._scripted(training, _HIDDEN_IN_SCRIPT):
            warnings.warn(
                f"These modules act differently in training mode, but are fitted in evaluation "
                f"mode: {self._names(paths)}. To accept that, call .eval() on them. Or train the "
                "network in torch, call .eval(), and pass init='trained'. In place of a scripted "
                "module, pass the original.",
                stacklevel=5,
            )

    def with_dropout(self) -> dict[str, Tensor]:
        """Return the constants that put in training mode all modules which then only drop out."""
        different = self._different(self._asking)
        paths = [
            path
            for path, module in self._modules.items()
            if isinstance(module, _DROPPING) or (path in self._asking and path not in different)
        ]
        usual = self._trial(paths)[0] if different else None
        hiding = [path for path in different if self._trial([*paths, path])[0] != usual]
        if hiding := hiding + self._scripted(self._modules, ["Dropout"]):
            warnings.warn(
                f"The dropout in {self._names(hiding)} stays off, because such a module is "
                "scripted, or does more than drop out in training mode. Use nn.Dropout in a module "
                "that is not scripted, outside any `if self.training`.",
                stacklevel=6,
            )
        return self._flags(paths)

    def _different(self, paths: list[str]) -> list[str]:
        """Return those in which training mode changes the answer, or draws other random numbers."""

        def differ(some: list[str]) -> bool:
            _, terms, generators = self._trial(some)
            return generators != usual_generators or not agree(terms, usual_terms)

        if not paths:
            return []
        _, usual_terms, usual_generators = self._trial([])
        return ([path for path in paths if differ([path])] or paths) if differ(paths) else []

    @torch.no_grad()
    def _trial(self, paths: list[str]) -> tuple[list[float], Tensor, list]:
        """Return the rates of dropout, the rows' log-likelihoods, and the generators' states."""
        values = {name: value.clone() for name, value in self._constants.items()}
        values |= self._flags(paths)
        layers, cards = Layers(values), [self._device] if self._device.type == "cuda" else []
        with seeded(0, self._device):
            before = random.getstate()  # stochastic depth is often written with Python's coins
            try:
                terms = self._run(values, layers).observation.by_row()
            except Exception:  # such as a second output, which only training asks for
                terms = torch.empty(0)
            states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards)]
            generators = [random.getstate() == before, *(s.numpy().tobytes() for s in states)]
            if not generators[0]:
                random.setstate(before)
        return [call.rate for call in layers.dropouts if call.is_on], terms, generators

    def _flags(self, paths: list[str]) -> dict[str, Tensor]:
        return {TRAINING + path: torch.ones((), device=self._device) for path in ["", *paths]}

    def _scripted(self, paths: Collection[str], kinds: Collection[str]) -> list[str]:
        return [
            path
            for path in paths
            if isinstance(module := self._modules[path], torch.jit.ScriptModule)
            and any(kind in _kind(module) for kind in kinds)
        ]

    def _names(self, paths: list[str]) -> str:
        return ", ".join(f"{users_name(p)!r} ({_kind(self._modules[p])})" for p in paths)


def _kind(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)


@cache
def _reads_flag(kind: type) -> bool:
    """Tell whether a class mentions ``training``. Of torch's own, only RReLU is not seen to."""
    owners = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    members = [getattr(m, "fget", m) for base in owners for m in vars(base).values()]
    codes = [getattr(unwrap(m), "__code__", None) for m in members if callable(m)]
    return issubclass(kind, nn.RReLU) or any(map(_mentions_flag, codes))


def _mentions_flag(code: object) -> bool:
    return isinstance(code, CodeType) and (
        "training" in code.co_names or any(map(_mentions_flag, code.co_consts))
    )
