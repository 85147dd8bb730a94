"""Telling a caller how far a run has come."""

import threading
from collections.abc import Callable, Iterable

from reshard.engine.execute import Advance
from reshard.engine.jobs import Job

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def tracker(progress: Progress | None, jobs: Iterable[Job]) -> Advance | None:
    if progress is None:
        return None
    done, total, lock = 0, sum(job.nbytes for job in jobs), threading.Lock()

    def advance(nbytes: int) -> None:
        nonlocal done
        with lock:
            done += nbytes
            progress(done, total)

    advance(0)
    return advance
