"""What every compiled run needs: a cache of programs, lanes to run them in, and a backstop."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bayesnets.compiler.lowering import to_jax, to_torch
from bayesnets.errors import CompilationError

_PROGRAMS: dict[Hashable, Any] = {}
_MOST_PROGRAMS = 64


def cached(key: Hashable, build: Callable[[], Any]) -> Any:
    """Return the program for a key. Keys are tapes' signatures, which hold shapes but no data."""
    _PROGRAMS[key] = _PROGRAMS.pop(key) if key in _PROGRAMS else build()
    if len(_PROGRAMS) > _MOST_PROGRAMS:
        del _PROGRAMS[next(iter(_PROGRAMS))]  # the one unused for longest
    return _PROGRAMS[key]


def check_device(device: torch.device) -> None:
    """Refuse a device that JAX cannot reach."""
    if device.type != "cpu" and (device.type != "cuda" or jax.default_backend() != "gpu"):
        cure = "; pip install 'jax[cuda13]' adds it" if device.type == "cuda" else ""
        raise CompilationError(f"JAX has no support for the device {device.type!r}{cure}")


def lend(tensor: Tensor) -> Any:
    """Hand over a tensor that nothing changes while it is in use. On a CPU, that needs no copy."""
    return tensor.detach().numpy() if tensor.is_cpu else to_jax(tensor)


def lane_width(chains: int, device: torch.device) -> int:
    """A CPU does best with a chain per call and a thread per core; a GPU with all in one call."""
    return 1 if device.type == "cpu" else chains


class Lanes:
    """Groups of chains that advance together, under ``vmap``.

    Lanes run ``in_turn`` if they read a DataLoader, which draws on the default generator.
    """

    def __init__(self, chains: int, device: torch.device, in_turn: bool = False) -> None:
        self.width = lane_width(chains, device)
        self.groups = [range(first, first + self.width) for first in range(0, chains, self.width)]
        self._threads = 1 if in_turn else min(len(self.groups), cpu_count())

    def vectorised(self, function: Callable, in_axes: tuple) -> Callable:
        """Return the function of one chain as a function of one lane."""
        return function if self.width == 1 else jax.vmap(function, in_axes)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return one tensor for each chain of a lane as the lane's own."""
        return tensors[0] if self.width == 1 else torch.stack(list(tensors))

    def part(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return one tensor for each lane as one for each chain."""
        return list(tensors) if self.width == 1 else [row for lane in tensors for row in lane]

    def to_lane(self, trees: Sequence[Any], convert: Callable = to_jax) -> list[jax.Array]:
        """Return a tree of tensors for each chain of a lane as the lane's arrays."""
        return [convert(self.join(leaves)) for leaves in zip(*map(tree_leaves, trees), strict=True)]

    def to_lanes(self, trees: Sequence[Any]) -> list[list[jax.Array]]:
        """Return a tree of tensors for each chain as each lane's arrays."""
        return [self.to_lane([trees[chain] for chain in group]) for group in self.groups]

    def to_chains(self, lanes: Sequence[Sequence[jax.Array]]) -> list[Any]:
        """Return each lane's arrays as each chain's tensors."""
        by_leaf = [self.part(list(map(to_torch, leaf))) for leaf in zip(*lanes, strict=True)]
        return list(map(list, zip(*by_leaf, strict=True)))

    def map(self, function: Callable[[int], Any]) -> list[Any]:
        """Call a function on each lane's number, with 64-bit types available."""

        def call(lane: int) -> Any:
            with jax.enable_x64(True):
                return function(lane)

        if self._threads == 1:
            return [call(lane) for lane in range(len(self.groups))]
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(call, range(len(self.groups))))


def displaced(tensor: Tensor) -> Tensor:
    """Return a second point, with the same signs, at which to compare the engines."""
    if not tensor.is_floating_point():
        return tensor
    wave = torch.arange(1, 1 + tensor.numel(), device=tensor.device).to(tensor.dtype).sin()
    return tensor * (1 + 0.1 * wave.reshape(tensor.shape))


def check_agreement(compiled: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """The backstop: a trace that baked in a value, or a wrong rule, shows up here."""
    for ours, theirs in zip(compiled, eager, strict=True):
        tolerance = 1e-7 if theirs.dtype == torch.float64 else 2e-3
        finite = theirs.isfinite()
        ours, theirs = ours[finite].double(), theirs[finite].double()
        if not (ours - theirs).norm() <= tolerance * (theirs.norm() + 0.01):
            raise CompilationError("compiled and eager results differ at a second point")
