"""The torch modules that a Pyro function calls, borrowed for a run and handed back unchanged."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import get_ident
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from bayesnets.model.frozen import HALVES, Restoring, shared_weights
from bayesnets.model.plain import plain_attributes, plain_calls
from bayesnets.process import LOCK, USERS_DEVICE


class Modules(nn.Module):
    """A Pyro function together with the modules that it calls, wherever it keeps them.

    Attributes
    ----------
    writes_arguments, written
        Whether the function may write into its arguments, and the names of the buffers and weights
        that it writes into. Each run gets copies of those.
    """

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self._call = (function,)  # a tuple, so that a module is not registered twice
        self.module = nn.ModuleList()
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            self.module.append(_initialised(owner))
        self.writes_arguments, self.written = False, set[str]()
        self._is_discovering = False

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

    def placed(self, device: torch.device | None = None) -> Callable[[Tensor], Tensor]:
        """Return what gives a tensor's stand-in on a device, which shares its memory if it can.

        Half precision is widened, except in shared weights: see ``frozen.Widening``.
        """
        shared = set(map(id, shared_weights(self).values()))

        def stand_in(tensor: Tensor) -> Tensor:
            widens = tensor.dtype in HALVES and id(tensor) not in shared
            alias = tensor.detach().to(device or tensor.device, torch.float32 if widens else None)
            is_weight = isinstance(tensor, nn.Parameter)
            return nn.Parameter(alias, tensor.requires_grad) if is_weight else alias

        return stand_in

    def run(self, tensors: Mapping[str, Tensor], *args: Any) -> Any:
        """Call the function with some parameters and buffers replaced."""
        try:
            if self.written:
                tensors = {n: t.clone() if n in self.written else t for n, t in tensors.items()}
            with swapped(self, tensors), self._differentiable(), plain_calls():
                if self._is_discovering:
                    return self._watching(args)
                if self.writes_arguments:
                    return self.forward(*copied(args))
                return self.forward(*(dict(arg) if type(arg) is dict else arg for arg in args))
        except IndexError as error:
            if "out of" not in str(error):  # such as too many indices
                raise
            raise ValueError(
                f"The data hold an index that is out of range for the model: {error}. Count from "
                "0. To predict for a new group, give it a known index and use redraw."
            ) from error
        except RuntimeError as error:
            if "on the same device" not in str(error):
                raise
            raise ValueError(
                "The model holds a tensor or a module on another device than the fit's. Move it "
                f"there, as with tensor.to(x), or pass device='cpu'. Torch says: {error}"
            ) from error

    def set_training(self, paths: Iterable[str]) -> None:
        """Put some modules in training mode, until they are handed back. Or call on a replica."""
        for path in paths:
            vars(self.get_submodule(path))["training"] = True

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Take this thread's turn: modules in evaluation mode, beside an empty parameter store."""
        with LOCK, pyro.get_param_store().scope(), _lent(self.module):
            yield

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Adopt each module that gets called, and undo what the calls do to its tensors."""
        known, thread, undo = set(self.modules()), get_ident(), ExitStack()
        kept: list[tuple[Tensor, Tensor]] = []
        guards: list[Restoring] = []

        def keep(module: nn.Module) -> None:
            with torch._C.DisableTorchFunction():  # bookkeeping, not a use by the model
                shared = {id(weight): weight for weight in shared_weights(module).values()}
                tensors = [
                    t for t in (*module.buffers(), *module.parameters()) if id(t) not in shared
                ]
                kept.extend((t, t.detach().clone()) for t in tensors if not t.is_sparse)
                undo.enter_context(swapped(module, dict(module.named_buffers())))
            if shared:
                guards.append(undo.enter_context(Restoring(shared.values())))

        def adopt(module: nn.Module, args: Any) -> None:
            if module not in known and get_ident() == thread:  # the hook is the whole process's
                known.update(module.modules())
                self.module.append(_initialised(module))
                keep(module)
                undo.enter_context(_lent(module))

        self._is_discovering = True
        try:
            with undo, register_module_forward_pre_hook(adopt):
                if "torch._dynamo" in sys.modules:  # the filters, too, are the whole process's
                    undo.enter_context(warnings.catch_warnings())
                    warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
                keep(self)
                yield
        finally:
            self._is_discovering = False
            changed = {id(t): t.data.copy_(before) for t, before in kept if _differ(t, before)}
            written = set(changed).union(*(guard.written for guard in guards))
            self.written = {name for name, t in self.tensors().items() if id(t) in written}

    def _watching(self, args: tuple) -> Any:
        """Call the function on copies of its arguments, and see whether it writes into them."""
        copies = copied(args)
        pairs = zip(tree_leaves(copies), tree_leaves(args), strict=True)
        result = self.forward(*copies)
        with torch._C.DisableTorchFunction():
            self.writes_arguments = any(
                ours.is_inference() or ours._version > 0 or _differ(ours, theirs)
                for ours, theirs in pairs
                if isinstance(ours, Tensor)
            )
        return result

    def _differentiable(self) -> AbstractContextManager:
        """CuDNN gives a recurrent layer no gradient in evaluation mode."""
        if torch.cuda.is_available() and self.is_recurrent:
            return torch.backends.cudnn.flags(enabled=False)
        return nullcontext()


def _initialised(module: nn.Module) -> nn.Module:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if lazy := [name for name, tensor in tensors if is_lazy(tensor)]:
        raise ValueError(
            f"The weights {lazy} belong to lazy modules, and have no shape yet. Call the network "
            "once on a few rows first, as in net(x[:2])."
        )
    return module


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or not (torch.equal(a, b) or bool(((a == b) | (b != b)).all()))


@contextmanager
def _lent(module: nn.Module) -> Iterator[None]:
    """Give modules their plain attributes, and take back whatever a run then sets on them."""
    tables, flags = [], []
    try:
        for part in module.modules():
            # A script keeps its flag elsewhere, and an autoguide must keep what it sets up.
            if isinstance(part, (torch.jit.ScriptModule, PyroModule)):
                flags.append((part, getattr(part, "training", False)))
                part.training = False
            else:
                tables.append((part, vars(part)))
                object.__setattr__(part, "__dict__", vars(part) | plain_attributes(part))
        yield
    finally:
        for part, table in tables:
            object.__setattr__(part, "__dict__", table)
        for part, flag in flags:
            part.training = flag


@contextmanager
def swapped(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Put tensors in the place of the named parameters and buffers, and of all tied to those."""
    slots: list[tuple[str, Any, str, Tensor]] = [
        (f"{path}.{key}".lstrip("."), table, key, tensor)
        for path, part in (module.named_modules() if tensors else ())
        for table in (part._parameters, part._buffers)
        for key, tensor in table.items()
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
        if isinstance(part, torch.jit.ScriptModule):
            raise TypeError("A replica of a scripted module would share its state.")
        vars(twin).update(
            vars(part),
            _parameters={n: t if t is None else alias(t) for n, t in part._parameters.items()},
            _buffers={n: t if t is None else alias(t) for n, t in part._buffers.items()},
            _modules={n: m if m is None else parts[id(m)][1] for n, m in part._modules.items()},
        )
        vars(twin).update(plain_attributes(twin))
    return parts[id(module)][1]


def duplicate(module: Any, sharing: Iterable[Tensor] = ()) -> Any:
    """Return a deep copy, also of a module that holds a computed weight, as weight norm's does."""
    held = [value for part in module.modules() for value in vars(part).values()]
    computed = {id(t): t.detach() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, computed | {id(tensor): tensor for tensor in sharing})


def copied(tensors: Any) -> Any:
    """Return copies of tensors, in like containers, for a model that may write into them."""
    return (
        tensors.clone() if type(tensors) is Tensor else tree_map_only(Tensor, torch.clone, tensors)
    )


def root_name(own_name: str) -> str:
    """Return the name among ``Modules`` of a tensor that the outermost module holds itself."""
    return f"module.0.{own_name}"


def users_name(name: str) -> str:
    """Return a name among ``Modules`` as the user knows it: within a ``BNN``'s network."""
    name = f"{name}.".removeprefix("module.0.").removeprefix("base.").removeprefix("net.")
    return name[:-1]


def chosen_device(named: torch.device | str | None, tensors: Iterable[Tensor]) -> torch.device:
    """Return the named device, or else the first tensor's, or else the user's default."""
    home = next((tensor.device for tensor in tensors), USERS_DEVICE.get())
    return torch.empty(0, device=named or home).device  # "cuda" gains its index


def on_device(device: torch.device) -> AbstractContextManager:
    """Have a model make its tensors on this device."""
    return nullcontext() if device.type == "cpu" else device
