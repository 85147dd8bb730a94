"""CRC-32 over bytes that arrive in any order.

The CRCs of two neighbouring ranges combine into the CRC of both. So bands need not line up with checksum blocks,
threads need not take turns, and no byte is read twice, even where one CRC covers gigabytes, as in a zip file.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from reshard.errors import DamagedError
from reshard.storage.blob import Bytes, Extent, split_range

_MAX_FRAGMENTS = 4096  # for one block; scattered reads past this are not kept, and ``settle`` reads over them


class Fragments:
    """The CRCs of some ranges of one block."""

    __slots__ = ("_by_start", "_start_by_stop")

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}  # start: (stop, crc)
        self._start_by_stop: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._by_start)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        return ((start, stop, crc) for start, (stop, crc) in sorted(self._by_start.items()))

    def _pop(self, start: int) -> tuple[int, int]:
        stop, crc = self._by_start.pop(start)
        del self._start_by_stop[stop]
        return stop, crc

    def add(self, start: int, stop: int, crc: int) -> None:
        if (earlier := self._start_by_stop.get(start)) is not None:
            start, crc = earlier, crc32_combine(self._pop(earlier)[1], crc, stop - start)
        if stop in self._by_start:
            later_stop, later_crc = self._pop(stop)
            stop, crc = later_stop, crc32_combine(crc, later_crc, later_stop - stop)
        # Bytes may be read twice. Of two ranges that share an end, keep the longer.
        if self._by_start.get(start, (start,))[0] >= stop or self._start_by_stop.get(stop, stop) <= start:
            return
        if start in self._by_start:
            self._pop(start)
        if stop in self._start_by_stop:
            self._pop(self._start_by_stop[stop])
        self._by_start[start], self._start_by_stop[stop] = (stop, crc), start

    def whole(self, size: int) -> int | None:
        """The CRC of a block of ``size`` bytes, once all of it has been added."""
        stop, crc = self._by_start.get(0, (0, 0))
        return crc if stop == size else None

    def gaps(self, size: int) -> list[range]:
        """The ranges that are still to be added. Drops the fragments that overlap an earlier one."""
        gaps, cursor = [], 0
        for start, stop, _ in list(self):
            if start < cursor:
                self._pop(start)
            else:
                gaps.append(range(cursor, start))
                cursor = stop
        return [gap for gap in (*gaps, range(cursor, size)) if gap]


class ChecksumError(DamagedError):
    def __init__(self, tensor: str, extent: Extent, block: int) -> None:
        super().__init__(f"Tensor {tensor!r} is damaged: {extent.mismatch(block)}", extent.blob.name)
        self.tensor, self.extent, self.block = tensor, extent, block

    def __reduce__(self) -> tuple[type[DamagedError], tuple[str, str | None]]:
        return DamagedError, (str(self), self.file)  # an extent cannot go to another process


OnMismatch = Callable[[ChecksumError], None]


def raise_mismatch(error: ChecksumError) -> None:
    raise error


class Ledger:
    """Checks what a run reads against the source's checksums, block by block, as each block becomes complete."""

    def __init__(self, on_mismatch: OnMismatch = raise_mismatch) -> None:
        self._on_mismatch = on_mismatch
        self._open: dict[tuple[Extent, int], tuple[str, Fragments]] = {}
        self._lock = threading.Lock()

    def record(self, tensor: str, extent: Extent, offset: int, data: Bytes) -> None:
        """Note that ``data`` was read at ``offset`` of the extent."""
        if len(data) == extent.size <= extent.block_size:  # a whole small shard
            if crc32(data.data) != extent.crcs[0]:
                self._on_mismatch(ChecksumError(tensor, extent, 0))
            return
        for number, start, length in split_range(offset, len(data), extent.block_size):
            crc: int | None = crc32(data[:length].data)
            data = data[length:]
            if length < (size := len(extent.block(number))):
                crc = self._add(tensor, extent, number, range(start, start + length), crc or 0, size)
            if crc is not None and crc != extent.crcs[number]:
                self._on_mismatch(ChecksumError(tensor, extent, number))

    def _add(self, tensor: str, extent: Extent, number: int, part: range, crc: int, size: int) -> int | None:
        with self._lock:
            _, fragments = self._open.setdefault((extent, number), (tensor, Fragments()))
            if len(fragments) < _MAX_FRAGMENTS:
                fragments.add(part.start, part.stop, crc)
            if (whole := fragments.whole(size)) is not None:
                del self._open[extent, number]
            return whole

    def open_blocks(self) -> list[OpenBlock]:
        """Hand over the blocks that were read only in part."""
        with self._lock:
            blocks, self._open = self._open, {}
        return [OpenBlock(*key, *value) for key, value in blocks.items()]


class OpenBlock(NamedTuple):
    """A block that was read only in part. Nothing read from it is known to be right until it is settled."""

    extent: Extent
    number: int
    tensor: str
    fragments: Fragments

    @property
    def gaps(self) -> list[range]:
        return self.fragments.gaps(len(self.extent.block(self.number)))

    def settle(self, buffer: Bytes, on_mismatch: OnMismatch = raise_mismatch) -> int:
        """Read the rest of the block and check it. Returns the number of bytes read."""
        block, gaps = self.extent.block(self.number), self.gaps
        for gap in gaps:
            for start in gap[:: len(buffer)]:
                data = buffer[: gap.stop - start]
                self.extent.blob.read_into(self.extent.start + block.start + start, data)
                self.fragments.add(start, start + len(data), crc32(data.data))
        if self.fragments.whole(len(block)) != self.extent.crcs[self.number]:
            on_mismatch(ChecksumError(self.tensor, self.extent, self.number))
        return sum(map(len, gaps))


class Digest:
    """Computes the CRC of each block of a range that is being written."""

    __slots__ = ("_missing", "_open", "block_size", "crcs", "size")
    _lock = threading.Lock()

    def __init__(self, size: int, block_size: int = 0) -> None:
        self.size, self.block_size = size, block_size or max(size, 1)
        self.reset()

    def reset(self) -> None:
        self.crcs = [0] * -(-self.size // self.block_size)
        self._open: dict[int, Fragments] = {}
        self._missing = self.size

    def add(self, start: int, length: int, crc: int) -> bool:
        """Note the CRC of some bytes of one block. True for the one call that completes the range."""
        number, start = divmod(start, self.block_size)
        size = min(self.block_size, self.size - number * self.block_size)
        with self._lock:
            if length == size:
                self.crcs[number] = crc
            else:
                fragments = self._open.setdefault(number, Fragments())
                fragments.add(start, start + length, crc)
                if (whole := fragments.whole(size)) is not None:
                    self.crcs[number] = whole
                    del self._open[number]
            self._missing -= length
            return not self._missing
