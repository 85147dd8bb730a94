"""A thread's small writes wait here, so that those which follow each other in a file go out in one call."""

from collections.abc import Callable

import numpy as np

from reshard.storage.blob import Bytes

Write = Callable[[str, int, Bytes | bytes], None]  # (key, offset, data)

_LARGE_WRITE = 256 << 10  # worth a call of its own, and not worth a copy


class Outbox:
    def __init__(self, capacity: int) -> None:
        self._buffer = np.empty(capacity, np.uint8)  # which takes no memory until it is used
        self.clear()

    def clear(self) -> None:
        self._runs: list[tuple[Write, str, int, int]] = []  # where each goes, and where it starts in the buffer
        self._continuation: tuple[Write, str, int] | None = None  # of the last run
        self._used = 0

    def add(self, write: Write, key: str, offset: int, data: Bytes | bytes) -> None:
        start, stop = self._used, self._used + len(data)
        if len(data) >= _LARGE_WRITE or stop > len(self._buffer):
            self.flush()
            write(key, offset, data)
            return
        if (write, key, offset) != self._continuation:
            self._runs.append((write, key, offset, start))
        self._buffer.data[start:stop] = data  # type: ignore[assignment, unused-ignore]
        self._continuation, self._used = (write, key, offset + len(data)), stop

    def flush(self) -> None:
        stops = [*(start for *_, start in self._runs), self._used][1:]
        for (write, key, offset, start), stop in zip(self._runs, stops, strict=True):
            write(key, offset, self._buffer[start:stop])
        self.clear()
