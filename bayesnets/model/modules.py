"""The torch modules that a Pyro function calls, borrowed for a run and handed back unchanged."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook


class Networks(nn.Module):
    """A Pyro function together with the modules that it calls, wherever it keeps them."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self._call = (function,)  # a tuple, so that a module is not registered twice
        self.module = nn.ModuleList()
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            self.module.append(owner)

    def forward(self, *args: Any) -> Any:
        """Call the function."""
        return self._call[0](*args)

    def run(self, tensors: Mapping[str, Tensor], *args: Any) -> Any:
        """Call the function with some parameters and buffers replaced."""
        with self.borrowed():
            return functional_call(self, dict(tensors), args) if tensors else self.forward(*args)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put the modules in evaluation mode, beside an empty parameter store."""
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                vars(module)["training"] = False
            with pyro.get_param_store().scope(), self._differentiable():
                yield
        finally:
            for module in training:
                vars(module)["training"] = True

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Adopt each module that gets called, and undo what the calls do to its buffers."""
        known = set(self.modules())
        training: list[nn.Module] = []
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]

        def adopt(module: nn.Module, args: Any) -> None:
            if module not in known:
                known.update(module.modules())
                self.module.append(module)
                with torch._C.DisableTorchFunction():  # bookkeeping, not a use by the model
                    buffers.extend((buffer, buffer.clone()) for buffer in module.buffers())
                training.extend(part for part in module.modules() if part.training)
                for part in training:
                    vars(part)["training"] = False

        try:
            with register_module_forward_pre_hook(adopt):
                yield
        finally:
            for part in training:
                vars(part)["training"] = True
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)

    def _differentiable(self) -> AbstractContextManager:
        """CuDNN gives a recurrent layer no gradient in evaluation mode."""
        if torch.cuda.is_available() and any(isinstance(m, nn.RNNBase) for m in self.modules()):
            return torch.backends.cudnn.flags(enabled=False)
        return nullcontext()

    def tensors(self) -> dict[str, Tensor]:
        """Return every parameter and buffer by name."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    def running_statistics(self) -> list[tuple[str, str]]:
        """Return the names of the mean and variance of each batch norm that is not frozen."""
        return [
            (f"{name}.running_mean", f"{name}.running_var")
            for name, layer in self.named_modules()
            if isinstance(layer, _BatchNorm)
            and layer.track_running_stats
            and (layer.weight is None or layer.weight.requires_grad)
        ]
