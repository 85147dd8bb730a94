"""What the rest of reshard asks of a place that checkpoints are read from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection

from reshard.errors import DamagedError
from reshard.storage.blob import Blob


class Folder(ABC):
    """A folder to read from. A key is a relative path with forward slashes."""

    name: str

    @property
    @abstractmethod
    def _listing(self) -> tuple[Collection[str], Collection[str]]:
        """The names of the files and of the folders directly inside, each sorted."""

    @property
    def files(self) -> Collection[str]:
        return self._listing[0]

    @property
    def folders(self) -> Collection[str]:
        return self._listing[1]

    def place(self, key: str = "") -> str:
        """Where it, or a file in it, is really read from: links and branches may have moved on since."""
        return f"{self}/{key}".rstrip("/")

    @property
    def unfinished(self) -> bool:
        """Whether a writer has begun this folder and not committed it. On a disk such a folder has another name."""
        return False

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
