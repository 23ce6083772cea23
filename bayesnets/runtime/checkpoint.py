"""Keep a fit's progress on disk, so that it can go on after being stopped.

A fit is a function of its seed, and nearly all of its time goes to loops. So resuming is fitting
again, with each loop picking up where the file says that it was.
"""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure, tree_unflatten

from bayesnets.errors import warn
from bayesnets.runtime.loop import Progress
from bayesnets.runtime.probes import differing

MODEL = "model code or initial weights"


class Checkpoint:
    """The journal of a fit.

    Parameters
    ----------
    path
        The file, which is read if it exists. Without one, progress is written only on Ctrl-C.
    interval
        Seconds between saves.
    seed
        The user's seed. If None, a resumed fit takes the file's.
    """

    def __init__(self, path: str | os.PathLike | None, interval: float, seed: int | None) -> None:
        if not interval >= 0:
            raise ValueError(f"checkpoint_interval is in seconds, and cannot be {interval}.")
        self._path = None if path is None else Path(path).expanduser()
        self._interval, self._saved_at = interval, time.monotonic()
        self._loops: dict[int, Progress] = {}
        self._identity: dict[str, Any] = {}
        self.seed, self._has_warned = seed, False
        if self._path and not self._path.parent.is_dir():
            raise FileNotFoundError(f"The checkpoint's folder {self._path.parent} does not exist.")
        if self._path and self._path.exists():
            from bayesnets.io import files, packing

            groups, self._identity = files.read(self._path, "checkpoint")
            loops = packing.unpack(groups["loops"])
            self._loops = {int(number): Progress(*saved) for number, saved in loops.items()}
            self.seed = self._identity["seed"] if seed is None else seed
        self.predates_probes = bool(self._identity) and "probes" not in self._identity

    @contextmanager
    def guarding(
        self, identify: Callable[[], dict[str, Any]], device: torch.device
    ) -> Iterator[None]:
        """Refuse a file from another fit, and save when this one ends or is interrupted."""
        self._device = device
        if self._path:
            from bayesnets.io import files

            files.check_writable(self._path)
            earlier, self._identity = self._identity, identify()
            if changed := earlier and _changes(earlier, self._identity):
                raise ValueError(
                    f"The checkpoint {self._path} is from another fit, with other "
                    f"{' and '.join(changed)}. Delete it, or choose another path."
                )
            self._identity = earlier if self.predates_probes else self._identity
        try:
            yield
        except KeyboardInterrupt as interruption:
            if self._loops and not self._path:
                with suppress(OSError):
                    self._path = Path(tempfile.mkdtemp(prefix="bayesnets-")) / "checkpoint.nc"
                    self._identity = identify()
            if self._loops and self._path and (self._save() or self._path.exists()):
                interruption.add_note(
                    f"To go on, repeat the fit with checkpoint={str(self._path)!r}."
                )
            raise
        if self._path:
            self._save()

    def recall(self, loop: int, fresh: Progress) -> Progress:
        """Return where an earlier run of this loop got to, or else ``fresh``."""
        if loop not in self._loops:
            return fresh
        step, leaves, memories, pieces = tree_map_only(
            Tensor, lambda t: t.to(self._device), self._loops[loop]
        )
        states = tree_unflatten(leaves, tree_structure(fresh.states))
        return Progress(step, states, memories, pieces)

    def note(self, loop: int, progress: Progress) -> None:
        """Take note that a loop has got this far, and save if it is time to."""
        self._loops[loop] = progress._replace(states=tree_leaves(progress.states))
        if self._path and time.monotonic() - self._saved_at >= self._interval:
            self._save()

    def _save(self) -> bool:
        """Try to write the file. A failure must not cost the fit that it was to protect."""
        from bayesnets.io import files, packing

        assert self._path is not None
        loops = {str(n): loop._replace(pieces=[loop.records]) for n, loop in self._loops.items()}
        try:
            files.write(self._path, "checkpoint", {"loops": packing.pack(loops)}, self._identity)
        except (OSError, MemoryError) as error:
            if not self._has_warned:
                message = f"The checkpoint was not saved, and later saves may fail too. {error}"
                warn(f"{message} The fit is not affected.")
            self._has_warned = True
            return False
        finally:
            self._saved_at = time.monotonic()
        return True


def _changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Name what differs between the identities of two fits."""
    changed = [key for key in ("seed", "data", "settings") if then[key] != now[key]]
    for python, options in now["code"].items():
        if then.get("code", {}).get(python, options) != options:
            changed.append("code or values in the method's options")
    if "probes" not in then:  # it knows the model by a hash, and by five digits of one density
        (weights, density), (ours, own) = then[MODEL], now[MODEL]
        is_close = density == own or math.isclose(float(density), float(own), rel_tol=1.1e-4)
        return changed if weights == ours and is_close else [*changed, MODEL]
    terms = [] if changed else differing(then["probes"], now["probes"])
    return [f"{MODEL}: see {', '.join(terms[:3])}"] if terms else changed


def digest(trees: Iterable[Any]) -> str:
    """Return a hash of the tensors in some trees."""
    summary = hashlib.sha256()
    for tree in trees:
        for leaf in tree_leaves(tree):
            if isinstance(leaf, Tensor):
                summary.update(f"{leaf.dtype}{leaf.shape}".encode())
                summary.update(
                    leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
                )
    return summary.hexdigest()
