"""Refuse a request that cannot fit in memory, before anything is allocated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NEGLIGIBLE = 2**24  # bytes that are not worth reading the limits for


def check_fits(size: float, what: str, cheaper: str) -> None:
    """Raise MemoryError if ``size`` bytes are more than half of what this process may use."""
    if size <= _NEGLIGIBLE:
        return
    memory, source = min(_ceilings())
    if size > memory / 2:
        raise MemoryError(
            f"{what} would need {size / 1e9:,.1f} GB, and the limit is half of {source}, "
            f"{memory / 2e9:,.1f} GB. {cheaper}"
        )


def _ceilings() -> Iterator[tuple[int, str]]:
    """Yield each bound on this process's memory, in bytes, with its name."""
    yield psutil.virtual_memory().total, "this machine's memory"
    for file in _cgroup_files():
        with suppress(OSError, ValueError):  # no such group here, or "max"
            yield int(file.read_text()), "this container's memory"
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()  # libraries alone map gigabytes
        for kind, taken in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            if (allowed := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(allowed - taken, 0), "the address space that ulimit leaves this process"


def _cgroup_files() -> Iterator[Path]:
    """Yield where its control groups, and those above them, may state a limit, in v2 and v1."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = PurePosixPath(name.lstrip("/"))
            for folder in (group, *group.parents):  # a container sees its own group as the root
                if not controllers:
                    yield _CGROUPS / folder / "memory.max"
                elif "memory" in controllers.split(","):
                    yield _CGROUPS / controllers / folder / "memory.limit_in_bytes"


def check_float64(device: torch.device | str | None, who: str) -> None:
    """Refuse a device that lacks double precision, as Apple's MPS does."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError:
        raise ValueError(
            f"{who} computes in float64, which the device {str(device)!r} lacks. Pass device='cpu'."
        ) from None
