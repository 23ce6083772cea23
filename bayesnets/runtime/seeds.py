"""Random streams that follow from one seed and leave the user's generators alone."""

import zlib
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch

from bayesnets.process import seeded


@dataclass(frozen=True)
class Seed:
    """A node in a tree of independent random streams.

    ``seed / "noise" / chain`` names a child. A stream depends on its name alone, never on what was
    drawn before, so a chain's draws do not depend on how many others run, or in what order.
    """

    entropy: int
    path: tuple[int, ...] = ()

    @classmethod
    def of(cls, seed: int | None) -> "Seed":
        """Return the root of the tree; ``None`` takes fresh entropy from the system."""
        if seed is None:
            return cls(int(np.random.SeedSequence().generate_state(1)[0]))
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a non-negative integer or None, not {seed!r}.")
        return cls(int(seed))

    def __truediv__(self, name: str | int) -> "Seed":
        key = zlib.crc32(name.encode()) if isinstance(name, str) else name
        return Seed(self.entropy, (*self.path, key))

    def __int__(self) -> int:
        return int(np.random.SeedSequence(self.entropy, spawn_key=self.path).generate_state(1)[0])

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        """Return a new generator at the start of this stream."""
        return torch.Generator(device).manual_seed(int(self))

    def normal(self, *shape: int, like: torch.Tensor) -> torch.Tensor:
        """Return standard normal noise with the dtype and device of ``like``."""
        generator = self.generator(like.device)
        return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)

    def as_default(self, device: torch.device) -> AbstractContextManager:
        """Lend this stream to code that takes no generator."""
        return seeded(int(self), device)
