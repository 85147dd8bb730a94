"""Decoded streams in temporary files, for readers that keep going back, as a transposition does."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from reshard.storage.blob import Bytes
from reshard.storage.posix import Descriptor

FILE_BYTES = 1 << 30


class Place(NamedTuple):
    """Where a stream lies."""

    file: Descriptor
    start: int

    def write(self, blocks: Iterable[Bytes]) -> None:
        position = self.start
        for block in blocks:
            while len(block):
                done = os.pwrite(self.file.fd, block.data, position)
                position, block = position + done, block[done:]

    def read_into(self, offset: int, out: Bytes) -> None:
        while len(out):
            done = os.preadv(self.file.fd, [out.data], self.start + offset)
            if not done:
                raise OSError("it is cut short")
            offset, out = offset + done, out[done:]


class _File:
    """It has no name, so it is gone with its last reference, or with the process."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.handle = Descriptor(os.dup(file.fileno()))
        self.size = 0
        self.places: dict[Hashable, Place] = {}


class Spill:
    """Streams fill one file after another, of which the last two are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: deque[_File] = deque(maxlen=2)
        self._file_bytes = FILE_BYTES
        self._added: set[Hashable] = set()

    def find(self, key: Hashable) -> Place | None:
        with self._lock:
            return next((file.places[key] for file in self._files if key in file.places), None)

    def add(self, key: Hashable, size: int, decode: Callable[[], Iterable[Bytes]]) -> Place:
        """Raises OSError rather than leave less room on the disk than the files take."""
        with self._lock:
            if sum(file.size for file in self._files) + 2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
                self._files.clear()  # so that a smaller tensor may fit
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if key in self._added:  # it was dropped while still wanted, so the reader goes round more than is kept
                self._file_bytes += size
            self._added.add(key)
            if not self._files or self._files[-1].size >= self._file_bytes:
                self._files.append(_File())
            file = self._files[-1]
            place = Place(file.handle, file.size)
            file.size += size
        place.write(decode())
        file.places[key] = place
        return place
