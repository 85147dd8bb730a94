"""What a plan will read, and its hash. The real reader works both out, with its last step, the read, left out."""

from __future__ import annotations

import hashlib
import mmap
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

import msgspec
import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.tensor import Summary, Tensor
from reshard.engine.checksums import BlockKey, ChecksumVerifier, Fragment, Reads
from reshard.engine.cuts import MAX_RUNS, Cuts
from reshard.engine.reader import Arena, Reader, Request
from reshard.engine.summaries import Summaries, parts_of
from reshard.engine.units import WorkUnit, windows
from reshard.sharding.box import Box
from reshard.storage.blob import Blob, Bytes, Extent
from reshard.storage.ranges import Column

_BAND_BYTES = 256 << 20  # the same for every budget


@cache
def _untouched() -> Bytes:
    """Addresses with no memory behind them."""
    return np.frombuffer(mmap.mmap(-1, 2 * _BAND_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)


class _DryArena(Arena):
    @cached_property
    def memory(self) -> Bytes:
        return _untouched()


class _DryVerifier(ChecksumVerifier):
    def __init__(self) -> None:
        super().__init__()
        self.divided: dict[BlockKey, Extent] = {}

    def add(self, tensor: str, extent: Extent, number: int, fragments: Iterable[Fragment]) -> int | None:
        self.divided.setdefault((extent.blob, extent.start, number), extent)
        return super().add(tensor, extent, number, fragments)


class _DryReader(Reader):
    """Looks up every shard, and hashes the steps by which each element would be read."""

    _arena, at_once = _DryArena, False

    def __init__(self) -> None:
        super().__init__(_BAND_BYTES, Cuts(), Summaries())
        self._summarized: set[Summary] = set()
        self.digest, self._steps = hashlib.sha256(), list[Any]()
        self._stored: dict[Tensor, int] = {}

    def _number(self, blob: Blob) -> int:
        return self.bytes_read.blobs.setdefault(blob, len(self.bytes_read.blobs))

    def fill(self, tensor: Tensor, box: Box, out: Array) -> None:
        # What is staged already is not read again, so the ranges alone would not tell whose it is.
        whose = None if tensor.inputs else self._stored.setdefault(tensor, len(self._stored))
        self._steps.append((type(tensor).__name__, whose, tensor.key, tensor.shape, tensor.dtype.name, box))
        super().fill(tensor, box, out)

    def _copy(self, source: StoredArray, array: Array, out: Array) -> None:
        self._steps.append((self._number(source.extent.blob), source.extent.start))

    def _summarize(self, summary: Summary, box: Box, out: Array) -> None:
        if summary not in self._summarized:
            self._summarized.add(summary)
            for tensor, part in parts_of(summary, _BAND_BYTES):
                self.fill(tensor, part, np.ndarray(part.lengths, tensor.dtype.bits, _untouched()))

    def _views(self, requests: list[Request]) -> list[memoryview]:
        return []

    def _read(self, reads: Reads, blob: Column, start: Column, views: list[memoryview]) -> None:
        numbers = np.zeros(len(reads.table.blobs), np.int64)
        for number in dict.fromkeys(blob.tolist()):
            numbers[number] = self._number(reads.table.blobs[number])
        self.digest.update(np.array([numbers[blob], start, reads.size]).data)
        self.verifier.check(reads, None)

    def end_window(self) -> None:
        """No window finds what another has staged. But with no buffers to wait for, many can share a look-up."""
        self._bands.used = self.scratch.used = 0
        self._staged, self._later = {}, []
        if len(self._steps) > MAX_RUNS:
            self.flush()

    def _finish(self, steps: list[Callable[[], object]]) -> None:
        self.digest.update(msgspec.msgpack.encode(self._steps))
        self._steps.clear()


class SourceStats:
    """Making it proves that all tensors are covered, and that their shards are present and shaped as declared."""

    def __init__(self, units: Iterable[WorkUnit], *, in_order: bool = False) -> None:
        reader, verifier = _DryReader(), _DryVerifier()
        reader.begin(verifier)
        for unit in units:
            for window in windows(unit, _BAND_BYTES, in_order=in_order):
                for transfer, box, portion in window.bands:
                    reader.name, reader.max_gap = transfer.name, portion.sweep.max_gap
                    reader.lend(transfer.tensor, box)
                reader.end_window()
        reader.flush()
        unread = sum(block.unread for block in verifier.open_blocks())  # and yet read, for their checksums
        self.nbytes, self.checksummed_bytes = reader.bytes_read.total + unread, reader.bytes_read.checksummed + unread
        self.blobs = list(reader.bytes_read.blobs)
        self.divided_blocks = verifier.divided  # that several units may read parts of, in one order on all workers
        self._steps_digest = reader.digest.digest()

    def identity(self) -> bytes:
        """A hash of where every element comes from. Other workers and a resumed run get the same."""
        return hashlib.sha256(self._steps_digest + ascii([blob.identity for blob in self.blobs]).encode()).digest()
