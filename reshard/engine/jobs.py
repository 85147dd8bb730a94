"""A job takes one box of a tensor somewhere, a band at a time.

::

    source shards      band       target slots
    +-----------+                 +-----+-----+
    |           |                 |     |     |
    +-----------+  +-----------+  |#####|#####|    Each shard gives the band one run of its bytes,
    |###########|  |###########|  |#####|#####|    and each slot takes one run from it. So every byte
    |           |  +-----------+  |     |     |    is read once, whichever way the two sides are cut.
    +-----------+                 +-----+-----+
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import isqrt
from operator import mul

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.pieces import leaves
from reshard.checkpoint.tensor import Tensor
from reshard.engine.checksums import Digest
from reshard.engine.outbox import Write
from reshard.engine.reader import Reader, flat_bytes, part_of
from reshard.sharding.box import Box, row_major_strides
from reshard.sharding.tiling import Tiling, tile
from reshard.storage.blob import Bytes, split_range

Written = list[tuple[int, int, int, int]]  # for each block: the position of its slot, its start, length and CRC
_JOINED_BYTES = 1 << 20  # a resumed run reads each block whole


class Job(ABC):
    def __init__(self, name: str, tensor: Tensor, box: Box | None = None) -> None:
        self.name, self.tensor = name, tensor
        self.box = tensor.box if box is None else box

    @property
    def itemsize(self) -> int:
        """Bytes for each element of a band."""
        return self.tensor.dtype.itemsize

    @property
    def sources(self) -> Sequence[Tensor]:
        """The tensors of which ``run`` reads a band."""
        return (self.tensor,)

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.itemsize

    def bands(self, max_numel: int) -> Iterator[Box]:
        """Row-major bands; but squarish tiles for a source stored transposed, which each band would read whole."""
        box = self.box
        if box.numel <= max_numel:
            return box.bands(max_numel)
        first = next(box.bands(max_numel))
        strides = leaves(next(self.tensor.pieces(first)).data)[0].strides
        inner = min(range(len(strides)), key=lambda d: (box.lengths[d] == 1 or not strides[d], strides[d], -d))
        side = min(box.lengths[inner], isqrt(max_numel))
        if first.lengths[inner] >= side:
            return box.bands(max_numel)
        return (
            band.along(inner, start, min(side, box.stops[inner] - start))
            for start in range(box.offsets[inner], box.stops[inner], side)
            for band in box.along(inner, start, 1).bands(max_numel // side)
        )

    @abstractmethod
    def run(self, band: Box, reader: Reader) -> None:
        """Handle one band of the box. Threads run different bands at once."""


class FillJob(Job):
    """Fills an array, straight from the source where both are contiguous."""

    def __init__(self, name: str, tensor: Tensor, box: Box, out: Array) -> None:
        super().__init__(name, tensor, box)
        self.out = out

    def run(self, band: Box, reader: Reader) -> None:
        reader.read_into(self.tensor, band, part_of(self.out, self.box, band))


@dataclass(eq=False, slots=True)
class Slot:
    """Where a box is stored: row-major, from ``offset`` of the file ``key``."""

    box: Box
    key: str
    offset: int
    digest: Digest | None = None
    trailer: Callable[[Digest], bytes] | None = None  # what follows the elements and depends on their checksum
    chunk_size: int = 0  # if set, the bytes run on through files of this size: key.0, key.1, ...
    header: bytes = b""  # what comes just before the elements

    def places(self, start: int, size: int) -> list[tuple[str, int, int]]:
        """The file, offset and length of each part of some of the slot's bytes."""
        if not self.chunk_size:
            return [(self.key, self.offset + start, size)]
        parts = split_range(self.offset + start, size, self.chunk_size)
        return [(f"{self.key}.{number}", offset, length) for number, offset, length in parts]

    def write(self, write: Write, start: int, data: Bytes | bytes) -> None:
        if not self.chunk_size:
            write(self.key, self.offset + start, data)
            return
        for key, offset, length in self.places(start, len(data)):
            write(key, offset, data[:length])
            data = data[length:]

    def begin(self, write: Write, start: int) -> None:
        """Whoever writes the first element writes the header."""
        if self.header and not start:
            self.write(write, -len(self.header), self.header)

    def note_written(self, write: Write, start: int, length: int, crc: int) -> None:
        """Add written bytes to the digest, and write the trailer once it is complete."""
        if self.digest and self.digest.add(start, length, crc) and self.trailer:
            self.write(write, self.digest.size, self.trailer(self.digest))


@dataclass(frozen=True)
class Transfer:
    """A tensor and the slots that store it. They cover it exactly, though some may repeat a box."""

    name: str
    tensor: Tensor
    slots: Sequence[Slot]

    @cached_property
    def tiles(self) -> tuple[Tiling, Sequence[Sequence[int]]]:
        """The slots' tiling, and for each tile the positions of its slots."""
        return tile(self.tensor.shape, tuple([slot.box for slot in self.slots]))


class WriteJob(Job):
    """Writes a box of a transfer to its slots, or only to those at the positions ``only``."""

    def __init__(
        self, transfer: Transfer, write: Write, box: Box | None = None, only: Container[int] | None = None
    ) -> None:
        super().__init__(transfer.name, transfer.tensor, box)
        self._slots, self._write, self._only = transfer.slots, write, only
        self._tiling, self._holders = transfer.tiles
        self._written: Written = []

    def bands(self, max_numel: int) -> Iterator[Box]:
        # Slots are singled out for files that must be written front to back, which rules out tiles.
        return super().bands(max_numel) if self._only is None else self.box.bands(max_numel)

    def run(self, band: Box, reader: Reader) -> None:
        write = partial(reader.outbox.add, self._write)
        with reader.band(self.tensor, band) as elements:
            for number, part, _ in self._tiling.overlaps(band):
                positions = self._holders[number]
                if self._only is not None and not (positions := [p for p in positions if p in self._only]):
                    continue
                source = part_of(elements, band, part)
                if source.flags.c_contiguous:
                    self._store(write, positions, part, flat_bytes(source))
                else:
                    with reader.scratch(part.lengths, self.tensor.dtype) as packed:
                        np.copyto(packed, source)
                        self._store(write, positions, part, flat_bytes(packed))

    def take_written(self) -> Written:
        """What the job has written, with neighbours joined: a tile writes a little of each of many rows."""
        written, self._written = self._written, []
        joined: Written = []
        for position, start, length, crc in sorted(written):
            digest = self._slots[position].digest
            block = digest.block_size if digest else _JOINED_BYTES
            earlier, first, size, first_crc = joined[-1] if joined else (-1, 0, 0, 0)
            fits = first // block == (start + length - 1) // block and size + length <= _JOINED_BYTES
            if fits and (earlier, first + size) == (position, start):
                joined[-1] = position, first, size + length, crc32_combine(first_crc, crc, length)
            else:
                joined.append((position, start, length, crc))
        return joined

    def _store(self, write: Write, positions: Sequence[int], part: Box, data: Bytes) -> None:
        first = self._slots[positions[0]]
        for start, run in _runs(part, first.box, self.itemsize, data):
            crcs = _block_crcs(start, run, first.digest)
            for position in positions:
                slot = self._slots[position]
                slot.begin(write, start)
                slot.write(write, start, run)
                for block in crcs:
                    slot.note_written(write, *block)
                    self._written.append((position, *block))


def _block_crcs(start: int, data: Bytes, digest: Digest | None) -> list[tuple[int, int, int]]:
    """Also for a format without checksums: a resumed run checks by them what the interrupted one wrote."""
    if digest is None or digest.size <= digest.block_size:
        return [(start, len(data), crc32(data.data))]
    crcs = []
    for _, _, length in split_range(start, len(data), digest.block_size):
        crcs.append((start, length, crc32(data[:length].data)))
        start, data = start + length, data[length:]
    return crcs


def _runs(part: Box, box: Box, itemsize: int, data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Where the bytes of ``part`` go in a row-major ``box``. That is one place for a band, and many for a tile."""
    if part == box:
        yield 0, data
        return
    numel = 1
    for length, size in zip(reversed(part.lengths), reversed(box.lengths), strict=True):
        numel *= length
        if length < size:
            break
    strides = row_major_strides(box.lengths, itemsize)
    for run, run_data in zip(part.within(box).bands(numel), data.reshape(-1, numel * itemsize), strict=True):
        yield sum(map(mul, run.offsets, strides)), run_data
