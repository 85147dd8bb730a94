"""An encoded chunk as a blob of its decoded bytes, and the cache that bounds how much of them is in memory.

The engine sweeps an array in bands, so it needs a whole row of chunks at once, and comes back to each for every band::

    +-----+-----+-----+
    |#####|#####|#####|  <- a band
    |     |     |     |  <- the next one takes up each of the three decoders where this one leaves it
    +-----+-----+-----+
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from reshard.storage.blob import Blob, Bytes, Extent, split_range

CACHE_BYTES = 32 << 20
# These are for a row of chunks together.
_UNREAD_BYTES = 64 << 20  # threads reach their bands out of order, so one decodes what others have yet to read
_SPENT_BYTES = 8 << 20  # a band of a view may read the same bytes twice
_BLOCK_BYTES = 1 << 20

_MIN_BLOCK_BYTES = 32 << 10
_DECODER_BYTES = 3 << 20  # zstd's window and buffers, at its usual levels


def block_size_for(row_length: int) -> int:
    """How many bytes a decoder that streams should give at a time."""
    return max(_BLOCK_BYTES // row_length, _MIN_BLOCK_BYTES)


@dataclass(slots=True)
class _Block:
    data: Bytes
    unread: int


class _Cursor:
    """A running decoder and the blocks that it gave last. Going back past those starts it again."""

    def __init__(self, chunk: DecodedChunk) -> None:
        self._chunk = chunk
        self._lock = threading.Lock()
        self._decoder: Iterator[tuple[int, Bytes]] | None = None
        self._position = 0
        self._unread: OrderedDict[int, _Block] = OrderedDict()
        self._spent: OrderedDict[int, _Block] = OrderedDict()

    def read_into(self, offset: int, out: Bytes) -> None:
        with self._lock:
            for number, start, length in split_range(offset, len(out), self._chunk.block_size):
                block = self._unread.get(number) or self._spent.get(number) or self._decode(number)
                out[:length] = block.data[start : start + length]
                out = out[length:]
                block.unread -= length
                if block.unread <= 0 and number in self._unread:
                    self._spent[number] = self._unread.pop(number)
                    _trim(self._spent, self._chunk.max_spent)

    def _decode(self, wanted: int) -> _Block:
        # Taken out while it runs: a decoder that has raised must not be used again.
        decoder, self._decoder = self._decoder, None
        if decoder is None or wanted < self._position:
            decoder = enumerate(self._chunk.decode())
        for number, data in decoder:
            block = self._unread[number] = _Block(data, len(data))
            self._unread.move_to_end(number)
            _trim(self._unread, self._chunk.max_unread)
            if number == wanted:
                self._position = number + 1
                self._decoder = decoder if self._position * self._chunk.block_size < self._chunk.size else None
                return block
        raise AssertionError(f"The decoder of {self._chunk.name} stopped early")


def _trim(blocks: OrderedDict[int, _Block], limit: int) -> None:
    while len(blocks) > limit:
        blocks.popitem(last=False)


class ChunkCache:
    """The chunks of one checkpoint that were used last: ``CACHE_BYTES`` of them, or two rows if that is more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cursors: OrderedDict[DecodedChunk, _Cursor] = OrderedDict()
        self._footprint = 0
        self._rows: Counter[int] = Counter()  # the chunks, counted by the footprint of a row of them

    def cursor(self, chunk: DecodedChunk) -> _Cursor:
        with self._lock:
            if chunk in self._cursors:
                self._cursors.move_to_end(chunk)
                return self._cursors[chunk]
            cursor = self._cursors[chunk] = _Cursor(chunk)
            self._count(chunk, +1)
            while self._footprint > max(CACHE_BYTES, 2 * max(self._rows)):
                self._count(self._cursors.popitem(last=False)[0], -1)
            return cursor

    def _count(self, chunk: DecodedChunk, sign: int) -> None:
        self._footprint += sign * chunk.footprint
        self._rows += Counter({chunk.footprint * chunk.row_length: sign})


class DecodedChunk(Blob):
    """``decode`` yields all ``size`` bytes in blocks of ``block_size``, or raises."""

    def __init__(
        self,
        encoded: Extent,
        size: int,
        decode: Callable[[], Iterator[Bytes]],
        *,
        block_size: int,
        row_length: int,
        cache: ChunkCache,
    ) -> None:
        self.name, self._file, self._size, self._cache = encoded.blob.name, encoded.blob, size, cache
        self.decode, self.block_size, self.row_length = decode, block_size, row_length
        streams = size > block_size
        self.max_unread = max(_UNREAD_BYTES // (row_length * block_size), 2)
        self.max_spent = max(_SPENT_BYTES // (row_length * block_size), 2 if streams else 0)
        blocks = (self.max_unread + self.max_spent) * block_size
        self.footprint = min(size, blocks) + min(size, _DECODER_BYTES) if streams else size

    @property
    def size(self) -> int:
        return self._size

    @property
    def version(self) -> str:
        return self._file.version

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        self._cache.cursor(self).read_into(offset, out)
