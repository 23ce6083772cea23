"""Feed a step its batch, its noise and its number; and the eager engine, which just calls it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bayesnets.model.inputs import Batch
from bayesnets.runtime.data import Data, Stream, Table
from bayesnets.runtime.loop import Segment, stacked
from bayesnets.runtime.seeds import Seed

_BLOCK_NUMBERS, _BLOCK_STEPS = 2**20, 128
_BLOCK_NUMBERS_ON_A_GPU = 2**24  # where handing a block to XLA takes longer than a large step


class Tick(NamedTuple):
    """The inputs of one step.

    ``noise`` is a standard normal vector. ``step`` counts from 0, and ``fraction`` is the
    share of the run that is done; both are floating-point scalars.
    """

    batch: Batch
    noise: Tensor
    step: Tensor
    fraction: Tensor


# An algorithm: from a state (a named tuple of tensors) to the next one and scalars to record.
Step = Callable[[Any, Tick], tuple[Any, dict[str, Tensor]]]


class Feed:
    """Makes ticks in blocks. Both engines read the same ones, so they give the same draws.

    Parameters
    ----------
    data
        The training rows.
    rows
        Rows in a batch. With ``full_batch``, the data are padded to this many.
    full_batch
        Whether every step sees all the data. They are then a constant, and not part of a block.
    noise
        Length of the noise vector.
    steps
        Length of the run.
    like
        Gives the dtype and device.
    chains
        The numbers of the chains to feed, which the methods below index from 0.
    """

    def __init__(
        self,
        data: Data,
        rows: int,
        full_batch: bool,
        noise: int,
        steps: int,
        seed: Seed,
        like: Tensor,
        chains: Sequence[int],
    ) -> None:
        self._data, self._rows, self._noise = data, rows, noise
        self.steps, self._like, self.seeds = steps, like, [seed / chain for chain in chains]
        self._constant = data.everything().padded(rows) if full_batch else None
        self._sources: dict[int, Callable] = {}
        self._latest: dict[int, tuple[int, Tick]] = {}
        if isinstance(data, Stream):
            self.length = 1
        else:
            per_row = sum(part[0].numel() for part in tree_leaves(data.rows))
            per_step = 1 + noise + (0 if full_batch else rows * per_row)
            numbers = _BLOCK_NUMBERS if like.is_cpu else _BLOCK_NUMBERS_ON_A_GPU
            self.length = min(_BLOCK_STEPS, max(1, numbers // per_step))

    @property
    def is_streamed(self) -> bool:
        """Whether batches come from a DataLoader, and so may be short."""
        return not isinstance(self._data, Table)

    def block(self, chain: int, number: int) -> Tick:
        """Return a chain's n-th block of ticks, stacked on a first axis."""
        if self._latest.get(chain, (None,))[0] != number:
            first, seed = number * self.length, self.seeds[chain]
            batch: Any = ()
            if self._constant is None:
                if chain not in self._sources:
                    self._sources[chain] = self._data.minibatches(self._rows, seed / "order")
                batch = self._sources[chain](first, self.length)
            noise = (seed / number).normal(self.length, self._noise, like=self._like)
            index = torch.arange(first, first + self.length).to(self._like)
            self._latest[chain] = number, Tick(batch, noise, index, index / self.steps)
        return self._latest[chain][1]

    def tick(self, chain: int, step: int) -> Tick:
        """Return one tick, without the constant batch."""
        block = self.block(chain, step // self.length)
        return tree_map_only(Tensor, lambda part: part[step % self.length], block)

    def completed(self, tick: Tick) -> Tick:
        """Return the tick as an algorithm receives it."""
        return tick if self._constant is None else tick._replace(batch=self._constant)

    def padded(self, chain: int, number: int) -> Tick:
        """Return a block whose batches all have the full size, as compiled code needs."""
        block = self.block(chain, number)
        if not self.is_streamed:
            return block
        batch = self.tick(chain, number).batch.padded(self._rows)
        return block._replace(batch=tree_map_only(Tensor, lambda part: part[None], batch))


class EagerStepper:
    """Advances chains with plain torch, which runs anything that Pyro does."""

    def __init__(self, step: Step, states: list[Any], feed: Feed) -> None:
        self._step, self._feed, self.states = step, feed, states

    @torch.no_grad()
    def advance(self, start: int, stop: int, looks: Sequence[int]) -> Segment:
        """Take steps in each chain."""
        states, seen = list(self.states), []
        records: list[list] = [[] for _ in states]
        for index in range(start, stop):
            for chain, state in enumerate(states):
                tick = self._feed.completed(self._feed.tick(chain, index))
                # For a model or a guide that draws random numbers of its own.
                with (self._feed.seeds[chain] / "own" / index).as_default(tick.noise.device):
                    states[chain], record = self._step(state, tick)
                records[chain].append(record)
            if index + 1 in looks:
                seen.append(list(states))
        self.states = states
        return stacked(records), seen
