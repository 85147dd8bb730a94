"""What the rest of reshard asks of a place where checkpoints are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from types import TracebackType
from typing import Self

from reshard.errors import DamagedError
from reshard.storage.blob import Blob, Bytes


class Folder(ABC):
    """A folder to read from. A key is a relative path with forward slashes."""

    name: str

    @property
    @abstractmethod
    def files(self) -> Collection[str]:
        """The names of the files directly inside, sorted."""

    @property
    @abstractmethod
    def folders(self) -> Collection[str]:
        """The names of the folders directly inside, sorted."""

    @property
    @abstractmethod
    def parent(self) -> Folder: ...

    @abstractmethod
    def file(self, key: str) -> Blob:
        """A file that need not exist: it is first looked at when it is used."""

    @abstractmethod
    def folder(self, key: str) -> Folder: ...

    def check_key(self, key: object) -> str:
        """Keys come from a checkpoint's own metadata, which must not lead us to files outside it."""
        parts = key.replace("\\", "/").split("/") if isinstance(key, str) and "\0" not in key else [""]
        if not parts[0] or ".." in parts:
            raise DamagedError(
                f"The checkpoint in {self} names the file {key!r}, which is not inside it. "
                "Its metadata is damaged or was tampered with: use another copy."
            )
        return str(key)


class Staging(ABC):
    """A target that is being written. It becomes visible whole and durable at ``commit``, or not at all.

    The key of a target that is a single file is ``""``.
    """

    token: str  # by which other processes join in

    @abstractmethod
    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Announce the files that ``write`` will fill. Refuses if they cannot fit."""

    @abstractmethod
    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        """Write a part of a reserved file. Threads may call this at once; no byte is written twice."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write a whole small file. Call it last for the file that makes the target a checkpoint."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Clear away what was not committed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)


class Target(ABC):
    """A place that may become a checkpoint. It can be pickled, and sent to the processes that help to write it."""

    @abstractmethod
    def begin(self) -> Staging:
        """Start writing, as the one process that will commit."""

    @abstractmethod
    def join(self, token: str) -> Staging:
        """Write into what another process has begun. ``commit`` then makes this process's part durable, no more."""
