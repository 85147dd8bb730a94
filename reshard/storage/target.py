"""What the rest of reshard asks of a place that a checkpoint is written to, and what all such places have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Self

from reshard.errors import DamagedError, ReshardError, warn
from reshard.storage.blob import Bytes


class Staging(ABC):
    """A target that is being written. It becomes visible whole and durable at ``commit``, or not at all.

    The key of a target that is a single file is ``""``.
    """

    token: str  # by which other processes join in
    earlier_notes: Sequence[bytes] = ()  # of the interrupted runs that this one resumes

    @abstractmethod
    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Announce the files that ``write`` will fill. Refuses if they cannot fit."""

    @abstractmethod
    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        """Write a part of a reserved file. Threads may call this at once."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write a whole small file, from any thread. Call it last for the one that makes the target a checkpoint."""

    @abstractmethod
    def note(self, line: bytes) -> None:
        """Add a line to the journal that a resumed run will find. Threads may call this at once."""

    @abstractmethod
    def holds(self, places: Sequence[tuple[str, int, int]], crc: int) -> bool:
        """Whether an earlier run's bytes at these (key, offset, length) are still there. Its journal may be ahead."""

    def drop_unfinished(self) -> None:  # noqa: B027
        """For a sequential target: forget the files that are written in part, so that they can be begun again."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Clear away what was not committed, unless a resumed run could use it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)


class Target(ABC):
    """A place that may become a checkpoint. It can be pickled, and sent to the processes that help to write it."""

    sequential = False  # each file has one writer, who writes it front to back

    @property
    def remote(self) -> bool:
        """Whether each write waits for a network."""
        return True

    @abstractmethod
    def begin(self, plan: str | None = None, *, resume: bool = False, shared: bool = True) -> Staging:
        """Start writing, as the one process that will commit.

        A run with a ``plan`` (its fingerprint) can be resumed by one with the same. ``shared``: others may join.
        """

    @abstractmethod
    def join(self, token: str) -> Staging:
        """Write into what another process has begun. ``commit`` then makes this process's part durable, no more."""

    def max_open_files(self, sizes: Mapping[str, int]) -> int:
        """How many of these files a sequential target can take at a time."""
        return len(sizes)


def already_exists(target: object) -> ReshardError:
    return ReshardError(f"{target} already exists. Choose another target, or replace it with --overwrite.")


def being_written(target: object) -> ReshardError:
    return ReshardError(f"Another process is writing {target}. Wait for it, or choose another target.")


def resumes(target: object, leftovers: object, earlier_plan: str | None, plan: str | None, resume: bool) -> bool:
    """Whether to go on with what an interrupted run has left, rather than to clear it away."""
    if resume and earlier_plan is not None:
        if earlier_plan != plan:
            raise ReshardError(
                f"Cannot resume {target}: the source or the options have changed since it was begun, or another "
                "version of reshard began it. Repeat the first command, or leave out --resume to start afresh."
            )
        return True
    hint = " (--resume would have gone on with it)" if plan is not None and earlier_plan == plan else ""
    warn(f"An interrupted run left {leftovers}. Starting afresh{hint}.")
    return False


def worth_resuming(error: BaseException) -> bool:
    """A damaged source would stop the next run too. Anything else (Ctrl-C, a full disk, a lost network) may pass."""
    return not isinstance(error, DamagedError)


def offer_resume(error: BaseException, leftovers: object) -> None:
    error.add_note(f"The unfinished work is in {leftovers}: go on with --resume, or delete it.")
