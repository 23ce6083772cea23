"""The torch modules that a Pyro function calls, borrowed for a run and handed back unchanged."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bayesnets.process import LOCK


class Modules(nn.Module):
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
        return self.module[0](*args) if self.is_a_module else self._call[0](*args)

    @property
    def is_a_module(self) -> bool:
        """Whether the function is itself a module, and so can be replicated."""
        return isinstance(self._call[0], nn.Module)

    @property
    def is_recurrent(self) -> bool:
        """Whether there is a recurrent layer, whose fast kernels lack some derivatives."""
        return any(isinstance(module, nn.RNNBase) for module in self.modules())

    def tensors(self) -> dict[str, Tensor]:
        """Return every parameter and buffer by name."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    def run(self, tensors: Mapping[str, Tensor], *args: Any) -> Any:
        """Call the function with some parameters and buffers replaced."""
        try:
            with swapped(self, tensors), self._differentiable():
                return self.forward(*args)
        except IndexError as error:
            if "out of" not in str(error):  # such as too many indices
                raise
            raise ValueError(
                f"x holds an index that is out of range for the model: {error}"
            ) from error

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Take this thread's turn: modules in evaluation mode, beside an empty parameter store."""
        with LOCK, pyro.get_param_store().scope():
            training = [module for module in self.modules() if module.training]
            try:
                for module in training:
                    vars(module)["training"] = False
                yield
            finally:
                for module in training:
                    vars(module)["training"] = True

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Adopt each module that gets called, and undo what the calls do to its buffers."""
        known, thread = set(self.modules()), get_ident()
        training: list[nn.Module] = []
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]

        def adopt(module: nn.Module, args: Any) -> None:
            if module not in known and get_ident() == thread:  # the hook is the whole process's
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
        if torch.cuda.is_available() and self.is_recurrent:
            return torch.backends.cudnn.flags(enabled=False)
        return nullcontext()


@contextmanager
def swapped(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Put tensors in the place of the named parameters and buffers, and of all tied to those."""
    slots: list[tuple[str, Any, str, Tensor]] = [
        (f"{path}.{key}".lstrip("."), table, key, tensor)
        for path, part in (module.named_modules() if tensors else ())
        for table in (part._parameters, part._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]
    replacements = {id(tensor): tensors[name] for name, *_, tensor in slots if name in tensors}
    try:
        for _, table, key, tensor in slots:
            table[key] = replacements.get(id(tensor), tensor)
        yield
    finally:
        for _, table, key, tensor in slots:
            table[key] = tensor


def replica(module: Any, alias: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Return a module's structure anew, in evaluation mode, around aliases of its tensors."""
    parts = {id(part): (part, object.__new__(type(part))) for part in module.modules()}
    for part, twin in parts.values():
        vars(twin).update(
            vars(part),
            training=False,
            _parameters={n: t if t is None else alias(t) for n, t in part._parameters.items()},
            _buffers={n: t if t is None else alias(t) for n, t in part._buffers.items()},
            _modules={n: m if m is None else parts[id(m)][1] for n, m in part._modules.items()},
        )
    return parts[id(module)][1]


def on_device(device: torch.device) -> AbstractContextManager:
    """Have a model make its tensors on this device."""
    return nullcontext() if device.type == "cpu" else device


def copy_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Return a new tensor object; on the same device, it shares the memory."""
    copy = tensor.detach().to(device)
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
