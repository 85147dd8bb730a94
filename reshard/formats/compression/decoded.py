"""A compressed stream as a blob of its decoded bytes.

A stream can only be decoded from its start. The engine sweeps a tensor in bands, so it comes back to each stream of a
row for every band, and its threads arrive in any order::

    +-----+-----+-----+
    |#####|#####|#####|  <- a band
    |     |     |     |  <- the next one takes up each of the three decoders where this one leaves it
    +-----+-----+-----+

So decoders and blocks of their output are kept between reads, up to limits that all streams share. A read that comes
too late for them starts its stream again, and one that keeps doing so gets a temporary file.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from reshard.errors import warn
from reshard.formats.compression.decoders import Codec, Decoder, take, undecodable
from reshard.formats.compression.spill import Spill
from reshard.storage.blob import Blob, Bytes, Extent, split_range

DECODER_BYTES = 192 << 20  # of the streams that are partly read
UNREAD_BYTES = 64 << 20  # one thread decodes what others have yet to read
SPENT_BYTES = 8 << 20  # a band of a view may read the same bytes twice
BLOCK_BYTES = 256 << 10  # decoded at a time
_MIN_COST = 1 << 10  # of keeping anything, however small
_MAX_STARTS = 2  # of one stream; a third writes it to a temporary file

T = TypeVar("T")


class _BoundedCache(Generic[T]):
    """Past its limit in bytes, it forgets what was left longest, but never the newest."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._lock = threading.Lock()
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            item, cost = self._items.pop(key, (None, 0))
            self._room += cost
            return item

    def put(self, key: Hashable, item: T, size: int) -> None:
        cost = max(size, _MIN_COST)
        with self._lock:
            self._room += self._items.pop(key, (None, 0))[1] - cost
            self._items[key] = item, cost
            while self._room < 0 and len(self._items) > 1:
                self._room += self._items.popitem(last=False)[1][1]


class _Cursor(NamedTuple):
    decoder: Decoder
    next_block: int


@dataclass(slots=True)
class _Block:
    data: Bytes
    unread: int


class _Caches:
    def __init__(self) -> None:
        self.cursors = _BoundedCache[_Cursor](DECODER_BYTES)
        self.unread = _BoundedCache[_Block](UNREAD_BYTES)
        self.spent = _BoundedCache[_Block](SPENT_BYTES)
        self.spill = Spill()


# One for the process, but only its streams keep it alive: a job that has loaded its checkpoint gets the memory back.
_SHARED: WeakValueDictionary[None, _Caches] = WeakValueDictionary()


class Decoded(Blob):
    """``size`` bytes of a stream, from its byte ``skip`` on. No more is ever decoded."""

    def __init__(self, source: Extent, codec: Codec, size: int, skip: int = 0, decoding: str = "") -> None:
        """``decoding`` says what a codec does, if its name does not."""
        self.name, self._decoding = source.blob.name, decoding
        self._source, self._codec, self._size, self._skip = source, codec, size, skip
        self._cache = _SHARED.get(None) or _SHARED.setdefault(None, _Caches())
        self._key = object()  # not self, or the cache would keep itself alive
        self._lock = threading.Lock()
        self._starts = 0

    @property
    def size(self) -> int:
        return self._size

    @property
    def identity(self) -> str:
        source, decoding = self._source, self._decoding or getattr(self._codec, "__name__", "")
        return f"{self._skip}+{self._size} of {decoding} of {source.start}+{source.size} of {source.blob.identity}"

    @property
    def sources(self) -> tuple[Blob]:
        return (self._source.blob,)

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        cache = self._cache
        with self._lock:
            for number, start, length in split_range(offset, len(out), BLOCK_BYTES):
                key = self._key, number
                block = cache.unread.pop(key) or cache.spent.pop(key) or self._decode_on(number)
                if block is None:
                    if self._starts >= _MAX_STARTS and self._read_spilled(number * BLOCK_BYTES + start, out):
                        return
                    block = self._decode(self._start(), number)
                    self._starts += 1
                out[:length] = block.data[start : start + length]
                out = out[length:]
                block.unread -= length
                (cache.unread if block.unread > 0 else cache.spent).put(key, block, len(block.data))

    def _start(self) -> _Cursor:
        decoder = self._codec(self._source)
        self._take(decoder, self._skip)
        return _Cursor(decoder, 0)

    def _decode_on(self, wanted: int) -> _Block | None:
        """None if the stream has no decoder, or one that is past that block."""
        cursor = self._cache.cursors.pop(self._key)  # so one that raises is not used again
        return self._decode(cursor, wanted) if cursor and cursor.next_block <= wanted else None

    def _decode(self, cursor: _Cursor, wanted: int) -> _Block:
        blocks = self._blocks(cursor)
        for number in range(cursor.next_block, wanted):
            data = next(blocks)
            self._cache.unread.put((self._key, number), _Block(data, len(data)), len(data))
        data = next(blocks)
        if (wanted + 1) * BLOCK_BYTES < self._size:
            self._cache.cursors.put(self._key, _Cursor(cursor.decoder, wanted + 1), cursor.decoder.memory)
        return _Block(data, len(data))

    def _blocks(self, cursor: _Cursor) -> Iterator[Bytes]:
        for start in range(cursor.next_block * BLOCK_BYTES, self._size, BLOCK_BYTES):
            yield self._take(cursor.decoder, min(BLOCK_BYTES, self._size - start))

    def _take(self, decoder: Decoder, size: int) -> Bytes:
        if len(data := take(decoder, size)) < size:
            raise undecodable(self._source, "they end too early")
        return data

    def _read_spilled(self, offset: int, out: Bytes) -> bool:
        """False if there is no temporary file to be had."""
        spill = self._cache.spill
        try:
            place = spill.find(self._key) or spill.add(self._key, self._size, lambda: self._blocks(self._start()))
            place.read_into(offset, out)
        except OSError as error:
            warn(
                "Compressed tensors are read out of order, which is slow without a temporary file "
                f"({error.strerror or error}). Set TMPDIR to a folder with more room."
            )
            self._starts = 0
            return False
        return True
