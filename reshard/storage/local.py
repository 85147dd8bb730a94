"""Reading from a disk, with pread: mmap would crash on a truncated file and is slow on network file systems."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from pathlib import Path

from reshard.errors import ReshardError, damaged
from reshard.storage import posix
from reshard.storage.blob import Blob, Bytes
from reshard.storage.folder import Folder
from reshard.storage.posix import Descriptor

MAX_OPEN_FILES = 64  # for each checkpoint; macOS allows a process 256 in all
_SMALL_READ = 64 << 10
_READ_AHEAD = 2 << 20

_Opener = Callable[[str, str], Descriptor]


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def _open_unchanged(path: str, version: str) -> Descriptor:
    handle = Descriptor(os.open(path, os.O_RDONLY))
    if _version(os.fstat(handle.fd)) != version:
        raise ReshardError(f"{path} changed while it was being read. Wait until its writer is done, then try again.")
    return handle


def _unreadable(path: object, error: OSError) -> ReshardError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return damaged(path, "is missing")
    return ReshardError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.")


class LocalFile(Blob):
    def __init__(self, path: str, opener: _Opener, remote: bool) -> None:
        self.name, self.remote = path, remote
        self._open = opener
        self._size, self._version = -1, ""
        self._last_header, self._window = -_READ_AHEAD, -1

    def _stat(self) -> None:
        try:
            status = os.stat(self.name)
        except OSError as error:
            raise _unreadable(self.name, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise damaged(self.name, "is not a regular file")
        self._size, self._version = status.st_size, _version(status)

    @property
    def size(self) -> int:
        if not self._version:
            self._stat()
        return self._size

    @property
    def version(self) -> str:
        if not self._version:
            self._stat()
        return self._version

    def check_unchanged(self) -> None:
        try:
            _open_unchanged(self.name, self.version)
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        if size is not None and 0 < size <= _SMALL_READ and 0 <= offset < self.size:  # a header for each of many shards
            try:
                handle = self._open(self.name, self._version)
                if offset // _READ_AHEAD != self._window:
                    self._read_ahead(handle, offset)
                self._last_header = offset
                if len(data := os.pread(handle.fd, size, offset)) == size:
                    return data
            except OSError as error:
                raise _unreadable(self.name, error) from None
        return super().read(offset, size)

    def _read_ahead(self, handle: Descriptor, offset: int) -> None:
        """Headers that lie close together mean small shards, whose file a disk gives far sooner in one sweep."""
        if _SMALL_READ // 16 < abs(offset - self._last_header) < 4 * _SMALL_READ:
            self._window = offset // _READ_AHEAD
            posix.will_need(handle.fd, self._window * _READ_AHEAD, 2 * _READ_AHEAD)

    def read_into(self, offset: int, out: Bytes) -> None:
        try:
            handle = self._open(self.name, self.version)
            while (done := os.preadv(handle.fd, [out.data], offset)) < len(out):
                if not done:
                    raise damaged(self.name, f"is cut short: it ends at byte {offset:,}")
                offset, out = offset + done, out[done:]
        except OSError as error:
            raise _unreadable(self.name, error) from None


class LocalFolder(Folder):
    def __init__(self, path: Path, opener: _Opener | None = None) -> None:
        self.path = path
        self.name = Path(os.path.abspath(path)).name
        self._prefix = str(path / "_")[:-1]  # pathlib takes too long for each of many chunks
        self._open = opener or lru_cache(MAX_OPEN_FILES)(_open_unchanged)
        self._blobs: dict[str, LocalFile] = {}

    @cached_property
    def _remote(self) -> bool:
        return posix.network_file_system(self.path) is not None

    @cached_property
    def _listing(self) -> tuple[dict[str, None], dict[str, None]]:
        try:
            with os.scandir(self.path) as entries:
                found = sorted((entry.name, entry.is_dir()) for entry in entries)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        return {name: None for name, is_dir in found if not is_dir}, {name: None for name, is_dir in found if is_dir}

    @property
    def files(self) -> Collection[str]:
        return self._listing[0].keys()

    @property
    def folders(self) -> Collection[str]:
        return self._listing[1].keys()

    @property
    def parent(self) -> LocalFolder:
        return LocalFolder(Path(os.path.normpath(self.path / "..")), self._open)

    def file(self, key: str) -> LocalFile:
        blob = self._blobs.get(key) if isinstance(key, str) else None
        if blob is None:
            path = self._prefix + self.check_key(key)
            blob = self._blobs.setdefault(key, LocalFile(path, self._open, self._remote))
        return blob

    def folder(self, key: str) -> LocalFolder:
        return LocalFolder(self.path / self.check_key(key), self._open)

    def __str__(self) -> str:
        return str(self.path)
