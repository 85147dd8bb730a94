"""The workers that share a run. They each derive the same plan, and exchange no tensor data."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from reshard.engine.execute import Advance

T = TypeVar("T")
Progress = Callable[[int, int], None]  # bytes done, bytes in all


class Team:
    """A worker on its own. ``reshard.ops.launched`` has the team of a torchrun or Slurm job."""

    rank = 0
    size = 1
    cores: int | None = None  # this worker's share of its host
    restarted = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order. Raises the error of any worker that has failed."""
        return [value]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error inside stops the others, and leaves only when they have stopped."""
        yield

    @contextmanager
    def tracking(self, progress: Progress | None, done: int, total: int) -> Iterator[Advance]:
        """Sums up the workers' progress for the leader's ``progress``."""
        lock = threading.Lock()

        def advance(nbytes: int) -> None:
            nonlocal done
            with lock:
                done += nbytes
                if progress:
                    progress(min(done, total), total)  # a parcel may be begun twice

        advance(0)
        yield advance

    def leave(self) -> None:
        """Called once, when the results have been shown."""


current_team: ContextVar[Team] = ContextVar("team", default=Team())  # noqa: B039 (a lone Team has no state)
