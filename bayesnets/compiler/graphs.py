"""From a function of one draw and one row to a torch graph for all draws and any number of rows.

The tape of one row holds none of the model's Python, so ``len(x)`` and Pyro's plates cannot fix the
number of rows. That tape is mapped over rows and draws, and run on two numbers of rows. The sizes
that differ between those runs are the ones that follow the rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from bayesnets.compiler.rerun import rerun
from bayesnets.compiler.tracing.recorder import pure_form, trace
from bayesnets.compiler.tracing.tape import Node, Slot, Tape, replace
from bayesnets.errors import CompilationError
from bayesnets.process import DispatchMode

aten = torch.ops.aten

_ROWS = 2  # and one more; with a single row, torch would take other paths
_RESHAPES = {aten.view.default, aten._unsafe_view.default}


class Arguments(NamedTuple):
    """Tensors that all draws share, that have draws first, and that have rows first."""

    shared: Sequence[Tensor]
    by_draw: Sequence[Tensor]
    by_row: Sequence[Tensor]


def graph_of(function: Callable[..., Sequence[Tensor]], example: Arguments) -> fx.GraphModule:
    """Return a module of ATen calls alone, which maps a function over draws and rows.

    Parameters
    ----------
    function
        Takes the three lists, with one draw that has lost its axis and one row that has kept it.
        Its outputs have that row first.
    example
        The graph holds for all tensors of these shapes, but for the number of rows.

    Returns
    -------
    GraphModule
        Takes the tensors one after another. Its outputs have draws first, and then rows.

    Raises
    ------
    CompilationError
        If the function cannot be traced.

    Examples
    --------
    >>> example = Arguments([], [torch.tensor([1.0, 10.0])], [torch.zeros(1)])
    >>> graph = graph_of(lambda _, draw, row: [draw[0] * row[0] / len(row[0])], example)
    >>> graph(*example.by_draw, torch.arange(4.0))[0].tolist()
    [[0.0, 1.0, 2.0, 3.0], [0.0, 10.0, 20.0, 30.0]]
    """
    shared, by_draw, by_row = example
    first, last = len(shared), len(shared) + len(by_draw)
    tape = trace(
        lambda *flat: function(flat[:first], flat[first:last], flat[last:]),
        [*shared, *(draws[0] for draws in by_draw), *(rows[:1] for rows in by_row)],
        rolls=False,
    )

    def one(draw: list[Tensor], row: list[Tensor]) -> list[Tensor]:
        inputs = [*shared, *draw, *(part[None] for part in row)]
        return [output[0] for output in rerun(tape, inputs)]

    def mapped(count: int) -> Tape:
        rows = [part[[0] * count] for part in by_row]
        over_rows = torch.vmap(one, (None, 0))
        with _Transcript([*shared, *by_draw, *rows]) as transcript:
            outputs = torch.vmap(over_rows, (0, None))(list(by_draw), rows)
        return transcript.tape(outputs)

    try:
        tapes = mapped(_ROWS), mapped(_ROWS + 1)
    except RuntimeError as error:
        raise CompilationError(f"torch cannot map it over rows and draws ({error})") from error
    return _Merger(*tapes, (*shared, *by_draw)).module()


class _Transcript(DispatchMode):
    """Writes down the calls that ``vmap`` makes for a tape, with each run of reshapes as one."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._nodes: list[Node] = []
        self._constants: dict[Slot, Tensor] = {}
        # The tensors are held, so that their ids stay unique.
        self._slots = {id(tensor): (Slot.like(tensor), tensor) for tensor in inputs}
        self._inputs = [self._slots[id(tensor)][0] for tensor in inputs]
        self._unshaped: dict[Slot, Slot] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands, options = replace([args, kwargs or {}], Tensor, self._read)
        result = op(*args, **kwargs or {})
        tensors = [result] if isinstance(result, Tensor) else result
        slots: list[Any] = [None if tensor is None else Slot.like(tensor) for tensor in tensors]
        op = pure_form(op) or op  # vmap's rules write only into what they have just made
        if _only_reshapes(op, args, result):
            source = self._unshaped.get(operands[0], operands[0])
            op, operands, options = aten.reshape.default, [source, list(result.shape)], {}
            if source.shape == result.shape:
                self._slots[id(result)] = source, result
                return result
            self._unshaped[slots[0]] = source
        self._nodes.append(Node(op, operands, options, slots))
        self._slots |= {id(t): (slot, t) for slot, t in zip(slots, tensors, strict=True) if slot}
        return result

    def tape(self, outputs: Sequence[Tensor]) -> Tape:
        """Return the calls that these outputs need."""
        return Tape(self._nodes, self._constants, self._inputs, list(map(self._read, outputs)))

    def _read(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = (slot := Slot.like(tensor)), tensor
            self._constants[slot] = tensor
        return self._slots[id(tensor)][0]


def _only_reshapes(op: OpOverload, args: Sequence[Any], result: Any) -> bool:
    """Tell whether a call leaves the elements in their order, as a transposed vector does."""
    if op in _RESHAPES or op is aten.clone.default:
        return True
    if not (op.is_view and isinstance(result, Tensor) and result.numel() == args[0].numel()):
        return False
    return (
        result.dtype == args[0].dtype and op(torch.empty(args[0].shape), *args[1:]).is_contiguous()
    )


class _Merger:
    """Builds one graph from the tapes of two runs, of which the second has one more row.

    The graph reads its dtype and device off a weight, so it follows ``Module.to``.
    """

    def __init__(self, tape: Tape, longer: Tape, weights: Sequence[Tensor]) -> None:
        self._tape, self._longer, self._graph = tape, longer, fx.Graph()
        inputs = [self._graph.placeholder(f"input_{n}") for n in range(len(tape.inputs))]
        self._values: dict[Slot, Any] = dict(zip(tape.inputs, map(fx.Proxy, inputs), strict=True))
        widths = [weight.itemsize * weight.is_floating_point() for weight in weights]
        number = widths.index(max(widths))  # frozen weights may have half the model's precision
        self._dtype, self._weight = weights[number].dtype, fx.Proxy(inputs[number])
        self._sizes = {(1, 0): self._values[tape.inputs[-1]].size(0)}

    def module(self) -> fx.GraphModule:
        """Return the graph, with a copy of its constants as buffers."""
        tape, root = self._tape, torch.nn.Module()
        for number, (slot, value) in enumerate(
            zip(tape.constant_slots, tape.constants, strict=True)
        ):
            root.register_buffer(name := f"constant_{number}", value.detach().clone())
            self._values[slot] = fx.Proxy(self._graph.get_attr(name))
        for node, other in zip(tape.nodes, self._longer.nodes, strict=False):
            if node.op != other.op:
                raise CompilationError(f"torch cannot map {node.op} over any number of rows")
            args = self._merged(node.args, other.args)
            kwargs = {key: self._merged(v, other.kwargs[key]) for key, v in node.kwargs.items()}
            nodes = fx.node.map_aggregate((args, kwargs), lambda a: getattr(a, "node", a))
            call = self._graph.call_function(node.op, tuple(nodes[0]), dict(nodes[1]))
            result: Any = fx.Proxy(call)
            is_single = [str(kind.type) for kind in node.op._schema.returns] == ["Tensor"]
            for place, slot in enumerate(node.results):
                self._values[slot] = result if is_single else result[place]
        self._graph.output([self._values[slot].node for slot in tape.outputs])
        return fx.GraphModule(root, self._graph)

    def _merged(self, argument: Any, other: Any) -> Any:
        if isinstance(argument, Slot):
            return self._values[argument]
        if isinstance(argument, list):
            if len(argument) != len(other):
                raise CompilationError("torch takes one of the model's operations row by row")
            return list(map(self._merged, argument, other))
        if isinstance(argument, torch.device):
            return self._weight.device
        if argument is self._dtype:
            return self._weight.dtype
        if type(argument) is not int or argument == other:
            return argument
        slope = other - argument
        key = slope, argument - slope * _ROWS
        if key not in self._sizes:
            self._sizes[key] = self._sizes[1, 0] * slope + key[1]
        return self._sizes[key]
