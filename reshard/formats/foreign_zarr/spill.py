"""The decoded chunks of one array in a temporary file, for readers that keep going back, as a transposition does."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from reshard.errors import warn
from reshard.storage.blob import Bytes
from reshard.storage.posix import Descriptor
from reshard.text import format_size


class Spill:
    """The file has no name, so it is gone with this object, or with the process."""

    def __init__(self, name: str, size: int) -> None:
        self.size, self._name = size, name
        self._lock = threading.Lock()
        self._held: set[int] = set()
        self._file: Descriptor | None = None
        with suppress(OSError):
            if 2 * size <= shutil.disk_usage(tempfile.gettempdir()).free:
                with tempfile.TemporaryFile() as file:
                    self._file = Descriptor(os.dup(file.fileno()))
        if self._file is None:
            self._give_up()

    def read_into(self, start: int, decode: Callable[[], Iterator[Bytes]], offset: int, out: Bytes) -> bool:
        """Read from the chunk whose place in the file is ``start``. False if the file is of no use."""
        if (file := self._file) is None:
            return False
        try:
            if start not in self._held:
                self._hold(file, start, decode)
            while len(out):
                done = os.preadv(file.fd, [out.data], start + offset)
                if not done:
                    raise OSError("the temporary file is cut short")
                offset, out = offset + done, out[done:]
        except OSError:
            self._give_up()
            return False
        return True

    def _hold(self, file: Descriptor, start: int, decode: Callable[[], Iterator[Bytes]]) -> None:
        with self._lock:
            if start in self._held:
                return
            position = start
            for block in decode():
                while len(block):
                    done = os.pwrite(file.fd, block.data, position)
                    position, block = position + done, block[done:]
            self._held.add(start)

    def _give_up(self) -> None:
        self._file = None
        warn(
            f"Tensor {self._name!r} is compressed and is read out of order, which is slow without a temporary file. "
            f"Set TMPDIR to a folder with {format_size(2 * self.size)} free."
        )
