"""Run a function once and write down the ATen operations that depend on its inputs.

Two of torch's modes watch the run. ``Guard`` sees Python's calls, and refuses the ways in which a
value can leave torch unseen, and so be frozen into the tape. ``Recorder`` sees ATen's.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode, redispatch_function

from bayesnets.compiler.derivatives import plain_kernels
from bayesnets.compiler.tracing.memory import Memory
from bayesnets.compiler.tracing.tape import Node, Slot, Tape, leaves, replace
from bayesnets.errors import CompilationError
from bayesnets.process import DispatchMode

aten = torch.ops.aten

_UNINITIALISED = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_SHAPE_READERS = _UNINITIALISED | {
    aten.full_like,
    aten.ones_like,
    aten.zeros_like,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
    aten.is_same_size,
}
_BATCH_NORMS = {aten.native_batch_norm, aten._native_batch_norm_legit}
_MASKS = (torch.bool, torch.uint8)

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

_MUTATION = (
    "the model changes a tensor that outlives the call, such as its input, "
    "or a buffer of batch normalisation in training mode"
)


def trace(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], rolls: bool = True
) -> Tape:
    """Record ``function(*inputs)``, with the backward passes that it runs.

    Distributions do not validate values that depend on the inputs, so validate eagerly first.

    Parameters
    ----------
    function : callable
        A pure function from tensors to a flat sequence of tensors.
    inputs : sequence of Tensor
        Examples. The tape holds for all tensors of the same shapes and dtypes.
    rolls : bool
        Whether a ``bn.scan`` becomes one ``Loop``. If not, each of its steps is recorded.

    Raises
    ------
    CompilationError
        If the function reads a value that depends on the inputs, draws random numbers, has
        shapes that depend on values, or changes a tensor that it did not make.

    Examples
    --------
    >>> weights = torch.ones(3)
    >>> tape = trace(lambda x: [x @ (2 * weights)], [torch.zeros(3)])
    >>> [str(node.op) for node in tape.nodes], tape.constants
    (['aten.dot.default'], [tensor([2., 2., 2.])])
    """
    memory = Memory()
    examples = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
    input_slots = [memory.define(x, local=False) for x in examples]
    with plain_kernels(), recording(memory) as recorder:
        recorder.rolls = rolls
        outputs = list(function(*examples))
    output_slots = [memory.read(output) for output in outputs]
    tape = Tape(memory.nodes, memory.constants, input_slots, output_slots)
    # Torch lets scalars on the CPU join tensors on a GPU. XLA wants them all in one place.
    for device in {x.device for x in examples if not x.is_cpu}:
        tape.constants = [constant.to(device) for constant in tape.constants]
    return tape


@contextmanager
def recording(memory: Memory) -> Iterator["Recorder"]:
    """Write the calls that are made meanwhile into a memory."""
    guard = Guard(memory)
    try:
        with guard, Recorder(memory, guard) as recorder:
            yield recorder
    finally:
        if guard.refusal is not None:
            raise guard.refusal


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
            self.refuse(_MUTATION)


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


class Recorder(DispatchMode):
    """Run each ATen call. Those on constants alone leave nothing but their result."""

    def __init__(self, memory: Memory, guard: Guard) -> None:
        super().__init__()
        self.memory, self.rolls = memory, True
        self.refuse = guard.refuse
        self._views: dict[int, Tensor] = {}  # the function may reshape its own views in place

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._call(op, args, kwargs or {})

    def _call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        family = op.overloadpacket
        if family is aten.lift_fresh:  # torch.tensor() made it, unless the memory is NumPy's
            self.memory.block(args[0], local=args[0].untyped_storage().resizable())
            return args[0]
        if family is aten._efficientzerotensor:  # these zeros would have no storage
            return self._call(aten.zeros.default, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.refuse(f"the model draws random numbers outside pyro.sample ({family})")
        if family in _BATCH_NORMS and any(arg is True for arg in args):
            self.refuse("the model has batch normalisation in training mode; call .eval() on it")

        targets = self._targets(op, args, kwargs)
        blocks = [self.memory.block(t) for t in leaves([args, *kwargs.values()], Tensor)]
        if family in _SHAPE_READERS or all(block.whole is None for block in blocks):
            result = self._fold(op, args, kwargs, targets)
        elif family is aten._is_all_true:  # how torch.distributions asks if a value is valid
            return args[0].new_ones(())
        else:
            result = self._record(op, args, kwargs, targets)
        if op.is_view:
            self._views.update((id(view), view) for view in leaves([result], Tensor))
        return result

    def _targets(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the tensors whose elements the call will overwrite, if it is allowed to."""
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _writes(op)]
        targets = list(leaves(written, Tensor))
        reshapes = bool(targets) and torch.Tag.inplace_view in op.tags
        for target in targets:
            if not (self.memory.block(target).local or (reshapes and id(target) in self._views)):
                self.refuse(f"{_MUTATION} ({op.overloadpacket})")
        return [] if reshapes else targets

    def _fold(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Any:
        result = op(*args, **kwargs)
        if op.overloadpacket in _UNINITIALISED:
            result.zero_()
        for target in targets:
            self.memory.block(target).views.clear()
        for tensor in leaves([result], Tensor):
            self.memory.block(tensor, local=True)
        return result

    def _record(
        self, op: OpOverload, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Any:
        pure = pure_form(op)
        if pure is None or len(targets) > 1:
            self.refuse(f"no rule for the in-place operation {op}")
        operands = args
        if pure in (aten.index.Tensor, aten.index_put.default):
            operands = [args[0], self._integer_indices(args[1]), *args[2:]]
        if torch.Tag.dynamic_output_shape in op.tags and not _has_known_shape(op, operands):
            self.refuse(
                f"the model makes a tensor whose shape depends on values ({op.overloadpacket}); "
                "in place of a boolean index, use torch.where or poutine.mask"
            )
        options = {name: arg for name, arg in kwargs.items() if not any(arg is t for t in targets)}
        slots, options = replace([operands, options], Tensor, self.memory.read)

        result = op(*args, **kwargs)
        if list(leaves([result], Number)):
            self.refuse(
                "the model uses a value that changes during the fit as a Python number, "
                f"such as an index, a size or a condition ({op.overloadpacket})"
            )
        results: list[Slot | None]
        if targets:
            results = [value := Slot.like(targets[0])]
            self.memory.nodes.append(Node(pure, slots, options, results))
            self.memory.write(targets[0], value)
        elif pure is not aten.as_strided.default:  # autograd's own; `Memory.read` works it out
            tensors = result if isinstance(result, list | tuple) else [result]
            results = [None if t is None else self.memory.define(t) for t in tensors]
            self.memory.nodes.append(Node(pure, slots, options, results))
        return result

    def _integer_indices(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Replace each constant mask by the positions that it selects."""
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in _MASKS and not self.memory.varies(index):
                expanded.extend(index.nonzero().unbind(1))
            else:
                expanded.append(index)
        return expanded


def _has_known_shape(op: OpOverload, args: Any) -> bool:
    return op is aten.index.Tensor and all(i.dtype not in _MASKS for i in leaves(args[1], Tensor))


@cache
def _writes(op: OpOverload) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operation changes."""
    return [(i, arg.name) for i, arg in enumerate(op._schema.arguments) if arg.is_write]


@cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """Return the overload that gives as its result what ``op`` writes in place."""
    if not _writes(op):
        return op

    def parameters(overload: OpOverload) -> list[str]:
        return [str(arg.type) for arg in overload._schema.arguments if not arg.is_out]

    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten" or name in ("set", "resize", "resize_as") or not hasattr(aten, name):
        return None
    family = getattr(aten, name)
    overloads = (getattr(family, overload) for overload in family.overloads())
    return next((o for o in overloads if not _writes(o) and parameters(o) == parameters(op)), None)
