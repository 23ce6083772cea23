"""Have torch compute a module plainly: from the tensors that it holds now, in this thread.

Checkpointing computes again in the backward pass, when a module has its own weights back.
``torch.compile`` and ``DataParallel`` hide a module's calls. Spectral norm counts on vectors that
trail the weights, while a draw has no past. None of these is meant to change what is computed.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

_SQUARINGS = 12  # worth 4,096 power iterations
_NOT_REENTRANT = "_checkpoint_without_reentrant_generator"
_IS_PLAIN = ContextVar("plain run", default=False)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes to override, for a plain run in evaluation mode."""
    own: dict[str, Any] = vars(module)
    attributes: dict[str, Any] = {"training": False, "_compiled_call_impl": None}
    if "dynamo_ctx" in own:
        attributes["forward"] = own["_modules"]["_orig_mod"]
    elif isinstance(module, nn.DataParallel):
        attributes["device_ids"] = []
    elif (own["_forward_pre_hooks"] or type(module) is _SpectralNorm) and spectral_norms(module):
        attributes["_forward_pre_hooks"] = {-1: _find_singular_vectors} | own["_forward_pre_hooks"]
        attributes["_buffers"] = dict(own["_buffers"])
    return attributes


def trailing_vectors(modules: nn.Module) -> list[Tensor]:
    """Return the left singular vectors that spectral norm keeps for trainable weights."""
    vectors = []
    for path, module in (named := dict(modules.named_modules())).items():
        for norm, left, _ in spectral_norms(module):
            owner = named[path.rpartition(".")[0]] if norm is module else module
            if any(weight.requires_grad for weight in owner.parameters()):
                vectors.append(getattr(module, left))
    return vectors


def spectral_norms(module: nn.Module) -> list[tuple[Any, str, str]]:
    """Return each norm, in either of torch's forms, with the names of its two vectors."""
    if isinstance(module, _SpectralNorm):
        return [(module, "_u", "_v")] if "_u" in module._buffers else []
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [(hook, f"{hook.name}_u", f"{hook.name}_v") for hook in hooks]


def _find_singular_vectors(module: Any, args: tuple) -> None:
    """Where the left vector is zero, put in those of the present weight. Stored ones are kept."""
    for norm, left, right in spectral_norms(module):
        weight = args[0] if norm is module else getattr(module, f"{norm.name}_orig")
        matrix = weight.detach().movedim(norm.dim, 0).flatten(1)
        is_stored = module._buffers[left].abs().sum() > 0
        for name, found in zip((left, right), _leading_vectors(matrix), strict=True):
            module._buffers[name] = torch.where(is_stored, module._buffers[name], found)


def _leading_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike an SVD, products compile, and pass a sampler's stray NaN on without an error."""
    if len(matrix) > matrix.shape[1]:
        return _leading_vectors(matrix.T)[::-1]
    power = matrix @ matrix.T
    for _ in range(_SQUARINGS):
        power = power / power.abs().amax()
        power = power @ power
    anywhere = torch.arange(len(power), device=power.device).to(power.dtype).cos()
    left = F.normalize(power @ anywhere, dim=0)
    return left, F.normalize(left @ matrix, dim=0)


class _PlainCalls:
    """Torch has only process-wide switches for these, which are set while any run is under way.

    Runs do not wait for each other, and other threads' checkpoints work as usual.
    """

    def __init__(self) -> None:
        self._guard, self._runs, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._guard:
            if not self._runs:
                self._switch()
            self._runs += 1
        token = _IS_PLAIN.set(True)
        try:
            yield
        finally:
            _IS_PLAIN.reset(token)
            with self._guard:
                self._runs -= 1
                if not self._runs:
                    self._undo.close()

    def _switch(self) -> None:
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and it is slow to import
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        # Models import checkpoint() by name, so it is what that looks up that must be replaced.
        names = vars(torch.utils.checkpoint)
        usual = {n: names[n] for n in ("CheckpointFunction", _NOT_REENTRANT)}
        reentrant = _if_plain(lambda run, _, *args: run(*args), usual["CheckpointFunction"].apply)
        names["CheckpointFunction"] = SimpleNamespace(apply=reentrant)
        names[_NOT_REENTRANT] = _if_plain(lambda *_, **__: (_ for _ in [0]), usual[_NOT_REENTRANT])
        self._undo.callback(names.update, usual)


def _if_plain(ours: Callable, usual: Callable) -> Callable:
    return lambda *args, **kwargs: (ours if _IS_PLAIN.get() else usual)(*args, **kwargs)


plain_calls = _PlainCalls()
