"""State that belongs to the whole process, borrowed by one thread at a time and handed back.

Pyro's handlers and store, and torch's default generators and kernel flags, are shared by every
thread. Whatever changes one of them holds ``LOCK`` for just that long.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

USERS_DEVICE = ContextVar("default device", default=torch.device("cpu"))  # noqa: B039
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # or another thread might hold it for ever in a forked child
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


class DispatchMode(TorchDispatchMode):
    """Torch's, without its import of ``torch._dynamo``, which takes longer than a small fit."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the default generators for code that takes none: priors, loaders, Pyro's kernels."""
    cards = [device] if device is not None and device.type == "cuda" else []
    with LOCK, torch.random.fork_rng(devices=cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card.index].manual_seed(seed)
        yield


@contextmanager
def numpy_generator_kept() -> Iterator[None]:
    """Hand back NumPy's global generator after an import of JAX, which draws from it."""
    with ExitStack() as undo:
        if "jax" not in sys.modules:  # later, it could only undo another thread's draws
            undo.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        yield


@contextmanager
def own_default_device() -> Iterator[None]:
    """Keep the library's indices, noise and tables on the CPU, whatever torch's default device.

    A model still makes its tensors on its own device; see ``model.modules.on_device``. Autocast
    is suspended too, since curvature and summaries need all their digits.
    """
    with ExitStack() as undo:
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                undo.callback(torch.set_autocast_enabled, kind, True)
                torch.set_autocast_enabled(kind, False)
        if (users := torch.get_default_device()).type != "cpu":
            undo.callback(USERS_DEVICE.reset, USERS_DEVICE.set(users))
            undo.enter_context(torch.device("cpu"))
        yield
