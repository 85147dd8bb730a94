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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt
from operator import mul

import numpy as np

from reshard.checkpoint.dtypes import Array, bits
from reshard.checkpoint.pieces import leaves
from reshard.checkpoint.tensor import Tensor
from reshard.engine.checksums import Digest
from reshard.engine.reader import Reader, flat_bytes
from reshard.sharding.box import Box, Shape, row_major_strides
from reshard.sharding.tiling import tile
from reshard.storage.blob import Bytes, split_range

Write = Callable[[str, int, Bytes | bytes], None]  # (key, offset, data)


class Job(ABC):
    def __init__(self, name: str, tensor: Tensor, box: Box | None = None) -> None:
        self.name, self.tensor = name, tensor
        self.box = tensor.box if box is None else box

    @property
    def itemsize(self) -> int:
        """Bytes for each element of a band."""
        return self.tensor.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.itemsize

    def bands(self, max_numel: int) -> Iterator[Box]:
        """Row-major bands; but squarish tiles for a source stored transposed, which each band would read whole."""
        box = self.box
        if box.numel <= max_numel:
            return box.bands(max_numel)
        first = next(box.bands(max_numel))
        strides = next(leaves(next(self.tensor.pieces(first)).data)).strides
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
        reader.read_into(self.tensor, band, self.out[band.within(self.box).slices])


@dataclass(eq=False, slots=True)
class Slot:
    """Where a box is stored: row-major, from ``offset`` of the file ``key``."""

    box: Box
    key: str
    offset: int
    digest: Digest | None = None
    trailer: Callable[[Digest], bytes] | None = None  # what follows the elements and depends on their checksum
    chunk_size: int = 0  # if set, the bytes run on through files of this size: key/0, key/1, ...


@dataclass(frozen=True)
class Transfer:
    """A tensor and the slots that store it. They cover it exactly, though some may repeat a box."""

    name: str
    tensor: Tensor
    slots: Sequence[Slot]


class WriteJob(Job):
    def __init__(self, transfer: Transfer, write: Write) -> None:
        super().__init__(transfer.name, transfer.tensor)
        self._slots, self._write = transfer.slots, write
        self._tiling, self._holders = tile(self.tensor.shape, tuple(slot.box for slot in transfer.slots))

    def run(self, band: Box, reader: Reader) -> None:
        with reader.band(self.tensor, band) as elements:
            for number, box in self._tiling.under(band):
                part = box.intersect(band)
                assert part is not None
                source = elements[part.within(band).slices]
                if source.flags.c_contiguous:
                    self._store(number, part.within(box), flat_bytes(source))
                else:
                    with reader.scratch(part.lengths, self.tensor.dtype) as packed:
                        np.copyto(bits(packed), bits(source))
                        self._store(number, part.within(box), flat_bytes(packed))

    def _store(self, number: int, part: Box, data: Bytes) -> None:
        slots = [self._slots[position] for position in self._holders[number]]
        for start, run in _runs(part, slots[0].box.lengths, self.itemsize, data):
            for slot in slots:
                self._write_at(slot, start, run)
                if slot.digest and slot.digest.record(start, run) and slot.trailer:
                    self._write_at(slot, slot.digest.size, slot.trailer(slot.digest))

    def _write_at(self, slot: Slot, start: int, data: Bytes | bytes) -> None:
        if not slot.chunk_size:
            self._write(slot.key, slot.offset + start, data)
            return
        for chunk, offset, length in split_range(slot.offset + start, len(data), slot.chunk_size):
            self._write(f"{slot.key}/{chunk}", offset, data[:length])
            data = data[length:]


def _runs(part: Box, shape: Shape, itemsize: int, data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Where the bytes of ``part`` go in a row-major array. That is one place for a band, and many for a tile."""
    numel = 1
    for length, size in zip(reversed(part.lengths), reversed(shape), strict=True):
        numel *= length
        if length < size:
            break
    strides = row_major_strides(shape, itemsize)
    for run, run_data in zip(part.bands(numel), data.reshape(-1, numel * itemsize), strict=True):
        yield sum(map(mul, run.offsets, strides)), run_data
