"""Spread a loop's chains over joblib's workers: processes, or a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from bayesnets.process import LOCK
from bayesnets.runtime.loop import Callback, Progress, Stepper, joined, run_round


def count_workers() -> int:
    """Return how many workers ``joblib.parallel_config`` offers; threads count as one."""
    from joblib import effective_n_jobs
    from joblib.parallel import get_active_backend

    return (
        1
        if getattr(get_active_backend()[0], "supports_sharedmem", False)
        else effective_n_jobs(None)
    )


def spread_round(
    make_stepper: Callable[[Sequence[int]], Stepper],
    callback: Callback,
    progress: Progress,
    end: int,
) -> Progress:
    """Advance each chain in a task of its own."""
    from joblib import Parallel, delayed
    from joblib.parallel import MultiprocessingBackend, get_active_backend

    def task(chain: int) -> Callable[[], Progress]:
        alone = Progress(progress.step, [progress.states[chain]], [progress.memories[chain]], [])
        # A closure, since Dask moves large arguments to one worker, and loses them with it.
        return lambda: run_round(make_stepper([chain]), callback, alone, end)

    # That backend cannot pickle a local model, and forks, after which JAX and OpenMP hang.
    forks = isinstance(get_active_backend()[0], MultiprocessingBackend)
    parallel = Parallel(count_workers(), backend="loky") if forks else Parallel()
    with _waiting():
        done = parallel(delayed(task(chain))() for chain in range(len(progress.states)))
    return Progress(
        end,
        [chain.states[0] for chain in done],
        [chain.memories[0] for chain in done],
        [*progress.pieces, joined([chain.records for chain in done], axis=0)],
    )


@contextmanager
def _waiting() -> Iterator[None]:
    """Let go of the lock, if this thread has it: a Dask worker may be another of its threads."""
    depth = 0
    with suppress(RuntimeError):  # no longer held
        while True:
            LOCK.release()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            LOCK.acquire()
