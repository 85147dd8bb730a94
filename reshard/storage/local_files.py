"""The files that one process writes to a disk, and their way to being durable."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from reshard.storage import posix
from reshard.storage.blob import Bytes
from reshard.storage.local import MAX_OPEN_FILES

_MANY_FILES = 256  # from here on, one sync of the file system beats one for each file
_IN_FLIGHT_BYTES = 32 << 20
_WRITEBACK_BYTES = 512 << 10  # small writes gather first, so that the kernel can merge them
_SWEEP_BYTES = 32 << 20


def _create(root: str, flags: int, errors: list[OSError], key: str) -> posix.Descriptor:
    path = f"{root}/{key}" if key else root
    try:
        return posix.Descriptor(os.open(path, flags, 0o666), errors)
    except FileNotFoundError:
        if not key:
            raise
        _make_folder(root, path.rpartition("/")[0])
        return posix.Descriptor(os.open(path, flags, 0o666), errors)


def _make_folder(root: str, path: str) -> None:
    """Makes none above ``root``: if those are gone, the target has been given up."""
    try:
        os.mkdir(path)
    except FileExistsError:
        pass
    except FileNotFoundError:
        if path == root:
            raise
        _make_folder(root, path.rpartition("/")[0])
        _make_folder(root, path)


class LocalFiles:
    """The files below ``root``, or ``root`` itself under the key ``""``. Raises ``OSError``."""

    def __init__(self, root: Path, *, shared: bool) -> None:
        """``shared``: other machines may write to the same files."""
        self.root = root
        self.sizes: dict[str, int] = {}  # of the files to come, as far as they are known
        self.keys: set[str] = set()  # of the files that ``sync`` covers
        self._errors: list[OSError] = []
        network = posix.network_file_system(root)
        self._on_own_disk = network is None
        # Unless a write is synchronous, an NFS client may widen it to whole pages, over another machine's bytes.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_DSYNC if shared and network == "nfs" else 0)
        self._open = lru_cache(MAX_OPEN_FILES)(partial(_create, str(root), flags, self._errors))
        self._in_flight: deque[tuple[posix.Descriptor, int, int]] = deque()
        self._gathered = 0  # bytes that no write-back has been started for
        self._sweeper = ThreadPoolExecutor(1)
        self._sweep: Future[bool] | None = None

    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        handle = self._open(key)
        if key not in self.keys:
            self.keys.add(key)
            if self._on_own_disk and (size := self.sizes.get(key, 0)) >= _WRITEBACK_BYTES:
                posix.preallocate(handle.fd, size)  # one search for free blocks, and not one for each page
        view = memoryview(data)  # type: ignore[arg-type, unused-ignore]
        done = os.pwrite(handle.fd, view, offset)
        while done < len(view):
            done += os.pwrite(handle.fd, view[done:], offset + done)
        if done >= _WRITEBACK_BYTES:
            self._write_behind(handle, offset, done)
        else:
            self._gather(handle, done)

    def truncate(self, key: str, size: int) -> None:
        os.ftruncate(self._open(key).fd, size)

    def _write_behind(self, handle: posix.Descriptor, offset: int, size: int) -> None:
        """Keep the disk busy, and the page cache small: reused pages are cheaper than fresh ones, and evict nothing."""
        posix.start_writeback(handle.fd, offset, size)
        self._in_flight.append((handle, offset, size))
        with suppress(IndexError):  # another thread was quicker
            while len(self._in_flight) > min(_IN_FLIGHT_BYTES // size + 1, MAX_OPEN_FILES):
                earlier, *place = self._in_flight.popleft()
                posix.finish_writeback(earlier.fd, *place)

    def _gather(self, handle: posix.Descriptor, size: int) -> None:
        handle.unflushed += size
        self._gathered += size
        if handle.unflushed >= _WRITEBACK_BYTES:
            self._gathered -= handle.unflushed
            handle.unflushed = 0
            posix.start_writeback(handle.fd)
        elif self._gathered >= _SWEEP_BYTES and (self._sweep is None or self._sweep.done()):
            self._gathered = 0
            self._await_sweep()
            self._sweep = self._sweeper.submit(self._sync_file_system)

    def _await_sweep(self) -> None:
        if self._sweep:
            self._sweep.result()

    def _sync_file_system(self) -> bool:
        folder = posix.Descriptor(os.open(self.root.parent, os.O_RDONLY))
        return posix.sync_file_system(folder.fd)

    def sync(self) -> None:
        """Make the files durable, and their names below ``root``."""
        self.close()
        self._await_sweep()
        if self._errors:
            raise self._errors[0]
        if len(self.keys) >= _MANY_FILES and self._sync_file_system():
            return
        folders = {self.root / parent for key in self.keys for parent in Path(key).parents}
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(posix.sync, [*(self.root / key for key in self.keys), *folders]))

    def close(self) -> None:
        self._in_flight.clear()
        self._open.cache_clear()
        self._sweeper.shutdown()
