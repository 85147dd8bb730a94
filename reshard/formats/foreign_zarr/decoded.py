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

from reshard.formats.foreign_zarr.spill import Spill
from reshard.storage.blob import Blob, Bytes, split_range

CACHE_BYTES = 32 << 20
# These are for a row of chunks together.
_UNREAD_BYTES = 64 << 20  # threads reach their bands out of order, so one decodes what others have yet to read
_SPENT_BYTES = 8 << 20  # a band of a view may read the same bytes twice
_BLOCK_BYTES = 1 << 20

_MIN_BLOCK_BYTES = 32 << 10
_DECODER_BYTES = 3 << 20  # zstd's window and buffers, at its usual levels

_MAX_STARTS = 2  # of one chunk's decoder; a third writes to a temporary file
_SPILL_BYTES = 2 << 30
_MAX_SPILLS = 32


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

    def read_into(self, offset: int, out: Bytes) -> bool:
        """False if that would start the chunk once too often."""
        array = self._chunk.array
        with self._lock:
            for number, start, length in split_range(offset, len(out), array.block_size):
                block = self._unread.get(number) or self._spent.get(number) or self._decode(number)
                if block is None:
                    return False
                out[:length] = block.data[start : start + length]
                out = out[length:]
                block.unread -= length
                if block.unread <= 0 and number in self._unread:
                    self._spent[number] = self._unread.pop(number)
                    _trim(self._spent, array.max_spent)
        return True

    def _decode(self, wanted: int) -> _Block | None:
        chunk, array = self._chunk, self._chunk.array
        # Taken out while it runs: a decoder that has raised must not be used again.
        decoder, self._decoder = self._decoder, None
        if decoder is None or wanted < self._position:
            if chunk.starts >= _MAX_STARTS:
                return None
            chunk.starts += 1
            decoder = enumerate(chunk.decode())
        for number, data in decoder:
            block = self._unread[number] = _Block(data, len(data))
            self._unread.move_to_end(number)
            _trim(self._unread, array.max_unread)
            if number == wanted:
                self._position = number + 1
                self._decoder = decoder if self._position * array.block_size < chunk.size else None
                return block
        raise AssertionError(f"The decoder of {chunk.name} stopped early")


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
        self._spills: OrderedDict[EncodedArray, Spill] = OrderedDict()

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
        self._footprint += sign * chunk.array.chunk_footprint
        self._rows += Counter({chunk.array.chunk_footprint * chunk.array.row_length: sign})

    def spill(self, array: EncodedArray) -> Spill:
        with self._lock:
            spills = self._spills
            if array not in spills:
                spills[array] = Spill(array.name, array.chunk_count * array.chunk_size)
                # Two are always kept, as threads pass from one array to the next.
                while len(spills) > (2 if sum(s.size for s in spills.values()) > _SPILL_BYTES else _MAX_SPILLS):
                    spills.popitem(last=False)
            spills.move_to_end(array)
            return spills[array]


@dataclass(eq=False)
class EncodedArray:
    """What the chunks of one array share."""

    name: str
    chunk_size: int
    chunk_count: int
    row_length: int  # how many chunks a sweep in row-major order has begun before it finishes the first
    streams: bool  # whether a decoder can give a chunk in blocks
    cache: ChunkCache

    def __post_init__(self) -> None:
        size, row_length = self.chunk_size, self.row_length
        self.block_size = min(size, max(_BLOCK_BYTES // row_length, _MIN_BLOCK_BYTES)) if self.streams else size
        in_blocks = self.block_size < size
        self.max_unread = max(_UNREAD_BYTES // (row_length * self.block_size), 2)
        self.max_spent = max(_SPENT_BYTES // (row_length * self.block_size), 2 if in_blocks else 0)
        held = (self.max_unread + self.max_spent) * self.block_size
        self.chunk_footprint = min(size, held) + min(size, _DECODER_BYTES) if in_blocks else size


class DecodedChunk(Blob):
    """``decode`` yields all of the chunk in blocks of the array's ``block_size``, or raises."""

    def __init__(self, array: EncodedArray, number: int, file: Blob, decode: Callable[[], Iterator[Bytes]]) -> None:
        self.name, self._file, self._number = file.name, file, number
        self.array, self.decode = array, decode
        self.starts = 0

    @property
    def size(self) -> int:
        return self.array.chunk_size

    @property
    def version(self) -> str:
        return self._file.version

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        cache = self.array.cache
        while not cache.cursor(self).read_into(offset, out):
            if cache.spill(self.array).read_into(self._number * self.size, self.decode, offset, out):
                return
            self.starts = 0
