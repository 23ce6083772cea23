"""Spread a loop's chains over joblib's workers: processes, or a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
    make_stepper: Callable[[Sequence[int]], Stepper], watch: Callback, progress: Progress, end: int
) -> Progress:
    """Advance each chain in a task of its own."""
    from joblib import Parallel, delayed

    def task(chain: int) -> Callable[[], Progress]:
        own = Progress(progress.step, [progress.states[chain]], [progress.memories[chain]], [])
        # A closure, since Dask moves large arguments to one worker, and loses them with it.
        return lambda: _work(make_stepper, chain, watch, own, end)

    with _waiting():
        done = Parallel()(delayed(task(chain))() for chain in range(len(progress.states)))
    return Progress(
        end,
        [chain.states[0] for chain in done],
        [chain.memories[0] for chain in done],
        [*progress.pieces, joined([chain.records for chain in done], axis=0)],
    )


def _work(
    make_stepper: Callable, chain: int, watch: Callback, progress: Progress, end: int
) -> Progress:
    with LOCK:
        return run_round(make_stepper([chain]), watch, progress, end)


@contextmanager
def _waiting() -> Iterator[None]:
    """Give up the fit's turn, as a Dask worker may be a thread of this very process."""
    LOCK.release()
    try:
        yield
    finally:
        LOCK.acquire()
