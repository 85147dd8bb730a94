"""A thread's small writes wait here, so that neighbours in a file go out in one call."""

from collections.abc import Callable

import numpy as np

from reshard.storage.blob import Bytes

Write = Callable[[str, int, Bytes | bytes], None]  # (key, offset, data)

_LARGE_WRITE = 256 << 10  # worth a call of its own, and not worth a copy


class Outbox:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._nbytes = capacity, 0
        self._runs: dict[tuple[Write, str, int], bytearray] = {}  # by where each ends

    def add(self, write: Write, key: str, offset: int, data: Bytes | bytes) -> None:
        size = len(data)
        if size >= _LARGE_WRITE or self._nbytes + size > self._capacity:
            self.flush()
            write(key, offset, data)
            return
        run = self._runs.pop((write, key, offset), None) or bytearray()
        run += memoryview(data)  # type: ignore[arg-type, unused-ignore]
        self._runs[write, key, offset + size] = run
        self._nbytes += size

    def flush(self) -> None:
        for (write, key, stop), run in self._runs.items():
            write(key, stop - len(run), np.frombuffer(run, np.uint8))
        self.clear()

    def clear(self) -> None:
        self._runs, self._nbytes = {}, 0
