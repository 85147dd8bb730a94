"""Bytes that can be read at any offset, and the checksums that guard parts of them."""

from __future__ import annotations

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from reshard.errors import DamagedError, damaged

Bytes = NDArray[np.uint8]  # flat and contiguous
MAX_METADATA_BYTES = 2 << 30


class Blob(ABC):
    """A file, an object in a store, memory, or a decoder over one of these. Threads may share it."""

    name: str  # for messages
    remote = False  # each read waits for a network, so it pays to merge reads and to make many at once

    @property
    @abstractmethod
    def size(self) -> int:
        """Raises DamagedError if the blob is missing."""

    @property
    def identity(self) -> str:
        """What it is: the same in every process that sees the same storage, and another for any other content.

        By default that is a hash of the content, so a blob that is costly to read must override this.
        """
        return hashlib.file_digest(BlobFile(self, 0, self.size), "sha256").hexdigest()

    @property
    def sources(self) -> Collection[Blob]:
        """The blobs that its reads have gone to, if it is made of others."""
        return ()

    def check_unchanged(self) -> None:
        """Refuse a blob that was rewritten since it was first looked at, where its reads would not notice."""
        for source in self.sources:
            source.check_unchanged()

    @abstractmethod
    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill all of ``out``, or raise."""

    def read_scattered(self, offset: int, size: int, outs: Sequence[memoryview]) -> None:
        """Fill several buffers, of ``size`` bytes in all, with bytes that follow each other."""
        data = np.empty(size, np.uint8)
        self.read_into(offset, data)
        rest = data.data
        for out in outs:
            out[:], rest = rest[: len(out)], rest[len(out) :]

    def will_need(self, offset: int, size: int) -> None:  # noqa: B027
        """Many short reads of this range are to come, which a disk serves far sooner from one sweep."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """For metadata: tensor data goes through the engine."""
        size = self.size - offset if size is None else size
        self.require(offset, size)
        if size > MAX_METADATA_BYTES:
            raise damaged(self.name, f"has {size:,} bytes of metadata, which is past the limit of 2 GiB")
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out.tobytes()

    def require(self, offset: int, size: int) -> None:
        """Refuse a range that the blob does not hold."""
        if offset < 0 or size < 0:
            raise damaged(self.name, "is described by a negative offset or size")
        if offset + size > self.size:
            raise damaged(self.name, f"is cut short: it has {self.size:,} bytes, but needs {offset + size:,}")


def stored_blobs(blobs: Iterable[Blob]) -> set[Blob]:
    """Those behind these, each once: a thousand compressed streams may lie in one file."""
    return {stored for blob in blobs for stored in stored_blobs(blob.sources) or (blob,)}


class Memory(Blob):
    def __init__(self, buffer: Bytes | bytes, name: str = "memory") -> None:
        self.buffer = np.frombuffer(buffer, np.uint8) if isinstance(buffer, bytes) else buffer
        self.name = name

    @property
    def size(self) -> int:
        return len(self.buffer)

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        out[:] = self.buffer[offset : offset + len(out)]


class Chunked(Blob):
    """Blobs of one size, end to end."""

    def __init__(self, name: str, size: int, chunk_size: int, chunk: Callable[[int], Blob]) -> None:
        self.name, self._size, self._chunk_size, self._chunk = name, size, chunk_size, chunk
        self.remote = chunk(0).remote
        self._read: set[int] = set()

    @property
    def size(self) -> int:
        return self._size

    @property
    def identity(self) -> str:
        chunks = []
        for number, _, _ in split_range(0, self._size, self._chunk_size):
            try:
                chunks.append(self._chunk(number).identity)
            except DamagedError:  # the other chunks may still be wanted
                chunks.append("missing")
        return f"{self._size} bytes in chunks of {self._chunk_size}: {chunks}"

    @property
    def sources(self) -> list[Blob]:
        return [self._chunk(number) for number in self._read.copy()]  # other threads may be reading

    def require(self, offset: int, size: int) -> None:
        super().require(offset, size)
        for number, start, length in split_range(offset, size, self._chunk_size):
            self._chunk(number).require(start, length)

    def read_into(self, offset: int, out: Bytes) -> None:
        for number, start, length in split_range(offset, len(out), self._chunk_size):
            self._read.add(number)
            self._chunk(number).read_into(start, out[:length])
            out = out[length:]


class BlobFile(io.RawIOBase):
    """A range of a blob as a file object, for libraries that parse one."""

    def __init__(self, blob: Blob, start: int, size: int) -> None:
        self._blob, self._start, self._size, self._position = blob, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size - self._position, 0)]
        if len(out):
            self._blob.read_into(self._start + self._position, out)
        self._position += len(out)
        return len(out)


def split_range(offset: int, size: int, block_size: int) -> list[tuple[int, int, int]]:
    """A byte range as (block number, start within the block, length) for each block that it touches."""
    parts = []
    while size > 0:
        number, start = divmod(offset, block_size)
        length = min(size, block_size - start)
        parts.append((number, start, length))
        offset, size = offset + length, size - length
    return parts


class Extent:
    """A range of a blob, with a CRC-32 for each block of it if the format has them. By default it is one block.

    Tensors that share stored bytes must share the extent, so that its checksums are checked once.
    """

    __slots__ = ("blob", "block_size", "crcs", "size", "start")

    def __init__(self, blob: Blob, start: int, size: int, crcs: Sequence[int] = (), block_size: int = 0) -> None:
        blob.require(start, size)
        self.blob, self.start, self.size, self.crcs = blob, start, size, crcs
        self.block_size = block_size or size or 1

    @staticmethod
    def whole(blob: Blob) -> Extent:
        return Extent(blob, 0, blob.size)

    def block(self, number: int) -> range:
        """The bytes of one block, counted from the start of the extent."""
        return range(number * self.block_size, min((number + 1) * self.block_size, self.size))

    def read(self) -> bytes:
        """All the bytes, checked."""
        data = self.blob.read(self.start, self.size)
        self.blob.check_unchanged()
        for number, expected in enumerate(self.crcs):
            block = self.block(number)
            if crc32(memoryview(data)[block.start : block.stop]) != expected:
                raise self.mismatch(number)
        return data

    def mismatch(self, number: int) -> DamagedError:
        block = self.block(number)
        first, last = self.start + block.start, self.start + block.stop
        return damaged(self.blob.name, f"fails its checksum in bytes {first:,} to {last:,}")
