"""``scan``: a loop over time that compiles as one step."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from bayesnets.compiler.rolling import can_roll, rolled
from bayesnets.errors import CompilationError

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Loop over the first axis of ``xs``, as ``jax.lax.scan`` does.

    Under plain Pyro this is a Python loop. The compiled engine traces the step once, so compiling
    takes no longer for a long series than for a short one. A step that makes Pyro statements,
    branches on ``x`` or changes the carry's shape is unrolled, as a Python loop is.

    Parameters
    ----------
    step
        ``step(carry, x) -> (carry, y)``, with no side effects. It may close over sites and data.
        ``y`` may be None.
    carry
        The first state: a tensor, or tuples, lists and dicts of tensors, as are ``xs`` and ``y``.
    xs
        Tensors of shape ``(steps, ...)``, with at least one step.

    Returns
    -------
    carry
        The state after the last step.
    ys
        Each step's ``y``, stacked to ``(steps, ...)``.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> def smooth(level, x):
    ...     level = 0.5 * level + 0.5 * x
    ...     return level, level
    >>> bn.scan(smooth, torch.tensor(0.0), torch.tensor([4.0, 4.0, 0.0]))
    (tensor(1.5000), tensor([2.0000, 3.0000, 1.5000]))
    """
    if _count_steps(xs) == 1 or not can_roll():
        return _unrolled(step, carry, xs)

    # A trial of the first step fills lazy caches too. If it is not used, the tape drops it.
    with _Statements() as statements:
        second, first_y = _unrolled(step, carry, _sliced(xs, slice(1)))
    if not statements.were_made:
        with suppress(CompilationError), _Statements(allowed=False):
            return rolled(step, carry, xs)
    rest, found = _sliced(xs, slice(1, None)), None
    if not statements.were_made:  # the first step may have broadcast the carry, or made it a tensor
        with suppress(CompilationError), _Statements(allowed=False):
            found = rolled(step, second, rest)
    last, ys = found or _unrolled(step, second, rest)
    return last, _joined(torch.cat, [first_y, ys])


def _count_steps(xs: Any) -> int:
    parts = [part for part in tree_leaves(xs) if part is not None]
    if not parts or not all(isinstance(part, Tensor) and part.ndim for part in parts):
        raise TypeError(
            "xs must be a tensor of shape (steps, ...), or tuples, lists or dicts of such tensors. "
            "For a step that needs no input, pass torch.arange(steps)."
        )
    lengths = sorted({len(part) for part in parts})
    if len(lengths) > 1 or not lengths[0]:
        raise ValueError(
            f"The tensors in xs must have one length, of at least one step, and have {lengths}."
        )
    return lengths[0]


def _sliced(xs: Any, steps: slice) -> Any:
    return tree_map_only(Tensor, lambda part: part[steps], xs)


def _unrolled(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    parts, form = tree_flatten(xs)
    steps, ys = _count_steps(xs), []
    for x in zip(*([None] * steps if p is None else p.unbind() for p in parts), strict=True):
        result = step(carry, tree_unflatten(x, form))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("step must return a pair (carry, y). Without a y, return carry, None.")
        carry, y = result
        ys.append(y)
    return carry, _joined(torch.stack, ys)


def _joined(join: Callable, ys: list[Any]) -> Any:
    form = tree_flatten(ys[0])[1]
    joined = [
        None
        if parts[0] is None
        else join([p if torch.is_tensor(p) else torch.tensor(p) for p in parts])
        for parts in zip(*map(form.flatten_up_to, ys), strict=True)
    ]
    return tree_unflatten(joined, form)


class _Statements(Messenger):
    """Notes Pyro statements. If they are not allowed, stops them before another handler hears."""

    def __init__(self, allowed: bool = True) -> None:
        super().__init__()
        self.were_made, self._allowed = False, allowed

    def _process_message(self, msg: Any) -> None:
        self.were_made = True
        if not self._allowed:
            raise CompilationError("the step makes a Pyro statement")
