"""Refuse the ways in which a value can leave torch unseen, and so be frozen into the tape."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode, redispatch_function

from bayesnets.compiler.tracing.memory import Memory
from bayesnets.compiler.tracing.tape import leaves
from bayesnets.errors import CompilationError

_READERS = {
    Tensor.item: ".item()",
    Tensor.tolist: ".tolist()",
    Tensor.numpy: ".numpy()",
    Tensor.apply_: ".apply_()",
    Tensor.__array__: "NumPy",
    Tensor.__dlpack__: "another array library",
    Tensor.__bool__: "bool(), as `if` and `while` do,",
    Tensor.__float__: "float()",
    Tensor.__complex__: "complex()",
    Tensor.__int__: "int()",
    Tensor.__index__: "int(), as indexing and range() do,",
}
_BUILDERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_STRIDERS = {torch.as_strided, Tensor.as_strided, Tensor.as_strided_}
_SPLITTERS = {torch.tensor_split, Tensor.tensor_split}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_WATCHED = {*_READERS, *_BUILDERS, *_INDEXERS, *_STRIDERS, *_SPLITTERS, _SET_DATA}

# These ask "is it symmetric?" in an `if`, on their way to a verdict that tracing ignores.
_MATRIX_CHECKS = {
    type(constraint).check.__code__
    for constraint in (constraints.positive_definite, constraints.positive_semidefinite)
}

MUTATION = (
    "the model changes a tensor that outlives the call, such as its input, "
    "or a buffer of batch normalisation in training mode"
)


class Guard(TorchFunctionMode):
    """Watch the Python-level calls that read a tensor's numbers without any ATen operation."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory
        self.refusal: CompilationError | None = None

    def refuse(self, reason: str) -> NoReturn:
        """Raise, and remember why: the model may catch the error, and Pyro rewrites it."""
        self.refusal = self.refusal or CompilationError(reason)
        raise CompilationError(reason)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _WATCHED:
            if func is Tensor.__bool__ and self._varies(args) and _is_checking_a_matrix():
                return True
            self._check(func, [*args, *kwargs.values()])
        elif func is torch.autograd.grad:
            with self:  # a mode is off inside the calls it handles, but a custom backward may leak
                return redispatch_function(func, types, args, kwargs)
        elif func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        return func(*args, **kwargs)

    def _varies(self, tree: Any) -> bool:
        with torch._C.DisableTorchFunction():
            plain = map(torch.func.debug_unwrap, leaves(tree, Tensor))  # as inside torch.vmap
            return any(map(self.memory.varies, plain))

    def _check(self, func: Callable[..., Any], args: list[Any]) -> None:
        changing = "a value that changes during the fit"
        if func in _READERS and self._varies(args):
            self.refuse(f"the model calls {_READERS[func]} on {changing}")
        if func in _BUILDERS and self._varies([a for a in args if not isinstance(a, Tensor)]):
            self.refuse(f"the model calls torch.tensor() on a list with {changing}; stack it")
        if func in _INDEXERS:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            if self._varies([part for part in index if not isinstance(part, Tensor)]):
                self.refuse(f"the model indexes by a list with {changing}; stack it")
        if func in _STRIDERS and self._varies(args):
            self.refuse("the model calls as_strided, whose result depends on the memory layout")
        if func in _SPLITTERS and self._varies(args[1:]):
            self.refuse(f"the model splits a tensor at {changing}")
        if func == _SET_DATA and not self.memory.block(args[0]).local:
            self.refuse(MUTATION)


def _is_checking_a_matrix() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _MATRIX_CHECKS:
        frame = frame.f_back
    return frame is not None


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Encode labels with a look-up in place of torch's range check, which reads their values."""
    if num_classes < 0:
        return torch.nn.functional.one_hot(input)
    classes = torch.arange(num_classes, device=input.device)
    labels = classes.index_select(0, input.reshape(-1)).view(*input.shape, 1)
    return (labels == classes).long()
