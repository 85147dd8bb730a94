"""Compressed streams as blobs, in bounded memory.

A stream can only be decoded from its start. Threads take a tensor's bands in order but arrive in any, so what one
skips is held for the others. A read that comes too late for that starts the stream again: slow, but right.
"""

from __future__ import annotations

import io
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from reshard.errors import damaged
from reshard.storage.blob import Blob, BlobFile, Bytes, Extent, Memory
from reshard.text import format_size

MAX_HELD_BYTES = 64 << 20  # of skipped bytes, for all streams together
MAX_DECODER_BYTES = 192 << 20  # of the streams that are partly read, together
MAX_WINDOW_BYTES = 32 << 20  # zstd's levels up to 20 need no more
_STEP = 1 << 20
_INPUT_STEP = 64 << 10
_DECODER_OVERHEAD = 512 << 10


class Decoder(Protocol):
    memory: int

    def read_into(self, out: Bytes) -> int:
        """Decode the next bytes, and return how many there were. None are left if that is 0."""


class Zstd:
    def __init__(self, source: Extent) -> None:
        import zstandard

        self._source, self._error = source, zstandard.ZstdError
        file = BlobFile(source.blob, source.start, source.size)
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        self._reader = decompressor.stream_reader(io.BufferedReader(file), _INPUT_STEP)
        with self._decoding():
            header = source.blob.read(source.start, min(source.size, 18))
            self.memory = zstandard.get_frame_parameters(header).window_size + _DECODER_OVERHEAD

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            where = f"at byte {self._source.start:,} ({error})"
            raise damaged(self._source.blob.name, f"has a zstd stream that cannot be decoded {where}") from None

    def read_into(self, out: Bytes) -> int:
        with self._decoding():
            return self._reader.readinto(out.data)


class Deflate:
    memory = _DECODER_OVERHEAD

    def __init__(self, source: Extent) -> None:
        self._name, self._file = source.blob.name, BlobFile(source.blob, source.start, source.size)
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)

    def read_into(self, out: Bytes) -> int:
        while not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._file.read(_INPUT_STEP) or b""
            try:
                data = self._inflater.decompress(packed, min(len(out), _STEP))
            except zlib.error as error:
                raise damaged(self._name, f"has a zip entry that cannot be decoded ({error})") from None
            if data or not packed:
                out[: len(data)] = np.frombuffer(data, np.uint8)
                return len(data)
        return 0


Codec = Callable[[Extent], Decoder]


def _fill(decoder: Decoder, out: Bytes) -> int:
    filled = 0
    while filled < len(out) and (count := decoder.read_into(out[filled:])):
        filled += count
    return filled


def decode_start(source: Extent, codec: Codec, size: int) -> bytes:
    """The first bytes of a stream; all of them, if there are fewer."""
    out = np.empty(size, np.uint8)
    return out[: _fill(codec(source), out)].tobytes()


def decode_all(source: Extent, codec: Codec, limit: int) -> Memory:
    decoder, step, data = codec(source), np.empty(_INPUT_STEP, np.uint8), bytearray()
    while count := decoder.read_into(step):
        data += step[:count].data
        if len(data) > limit:
            raise damaged(source.blob.name, f"has a value that unpacks to more than the limit of {format_size(limit)}")
    return Memory(np.frombuffer(data, np.uint8), source.blob.name)


@dataclass
class _Cursor:
    decoder: Decoder
    position: int = 0


@dataclass
class _Skipped:
    data: Bytes
    unread: int

    @property
    def cost(self) -> int:
        """Counting short runs as longer ones keeps their number, and so the search among them, small."""
        return max(len(self.data), _STEP // 16)


class _Shelf:
    """Keeps decoders and skipped bytes between reads. Past its limits, it forgets the ones left longest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cursors: OrderedDict[Decoded, _Cursor] = OrderedDict()
        self._skipped: OrderedDict[tuple[Decoded, int], _Skipped] = OrderedDict()
        self._cursor_bytes = self._skipped_bytes = 0

    def take_cursor(self, stream: Decoded) -> _Cursor | None:
        with self._lock:
            cursor = self._cursors.pop(stream, None)
            self._cursor_bytes -= cursor.decoder.memory if cursor else 0
            return cursor

    def put_cursor(self, stream: Decoded, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors[stream] = cursor
            self._cursor_bytes += cursor.decoder.memory
            while self._cursor_bytes > MAX_DECODER_BYTES:
                self._cursor_bytes -= self._cursors.popitem(last=False)[1].decoder.memory

    def take_skipped(self, stream: Decoded, offset: int, size: int) -> Bytes | None:
        """Up to ``size`` skipped bytes from ``offset`` on, if the first of them is held."""
        with self._lock:
            for (owner, start), run in self._skipped.items():
                if owner is stream and start <= offset < start + len(run.data):
                    data = run.data[offset - start :][:size]
                    run.unread -= len(data)
                    if run.unread <= 0:
                        self._skipped_bytes -= self._skipped.pop((owner, start)).cost
                    return data
            return None

    def put_skipped(self, stream: Decoded, start: int, data: Bytes) -> None:
        with self._lock:
            if replaced := self._skipped.pop((stream, start), None):
                self._skipped_bytes -= replaced.cost
            run = self._skipped[stream, start] = _Skipped(data, len(data))
            self._skipped_bytes += run.cost
            while self._skipped_bytes > MAX_HELD_BYTES:
                self._skipped_bytes -= self._skipped.popitem(last=False)[1].cost


_SHELF = _Shelf()


class Decoded(Blob):
    """``size`` bytes of a stream, from its byte ``skip`` on. No more is ever decoded."""

    def __init__(self, source: Extent, codec: Codec, size: int, skip: int = 0) -> None:
        self.name = source.blob.name
        self._source, self._codec, self._size, self._skip = source, codec, size, skip
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._size

    @property
    def version(self) -> str:
        return self._source.blob.version

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        with self._lock:
            while len(out) and (held := _SHELF.take_skipped(self, offset, len(out))) is not None:
                out[: len(held)] = held
                offset, out = offset + len(held), out[len(held) :]
            if len(out):
                self._decode(offset, out)

    def _decode(self, offset: int, out: Bytes) -> None:
        cursor = _SHELF.take_cursor(self)
        if cursor is None or cursor.position > offset:
            cursor = _Cursor(self._codec(self._source), -self._skip)
            self._advance(cursor, np.empty(self._skip, np.uint8))
        while (start := cursor.position) < offset:
            skipped = np.empty(min(offset - start, _STEP), np.uint8)
            self._advance(cursor, skipped)
            _SHELF.put_skipped(self, start, skipped)
        self._advance(cursor, out)
        if cursor.position < self._size:
            _SHELF.put_cursor(self, cursor)

    def _advance(self, cursor: _Cursor, out: Bytes) -> None:
        if _fill(cursor.decoder, out) < len(out):
            raise damaged(self.name, f"has a compressed stream at byte {self._source.start:,} that ends too early")
        cursor.position += len(out)
