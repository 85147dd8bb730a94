"""Turns boxes of lazy tensors into elements. This is the only place where tensor data is read.

``fill`` reads long runs at once. The others it only notes for ``flush``, where one look-up and few calls serve many
small shards. All arrays hold plain bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.shards import NO_CRC, UNUSUAL, ShardIndex, ShardTable, StoredArray
from reshard.checkpoint.stored import Rows, StoredTensor
from reshard.checkpoint.tensor import Computed, Summary, Tensor, View
from reshard.engine.checksums import ChecksumVerifier, Reads
from reshard.engine.cuts import MAX_RUNS, Cut, Cuts, are_few_and_long, copy_across, flat_bytes
from reshard.engine.summaries import Summaries
from reshard.sharding.box import Box, Shape, ceil_div
from reshard.sharding.tiling import Grid, Tiling
from reshard.storage.blob import Blob, Bytes
from reshard.storage.ranges import CHEAP_GAP, Calls, Column, Ranges

ALIGNMENT = 16


class Arena:
    """Memory that is handed out front to back, and taken back all at once."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    @cached_property
    def memory(self) -> Bytes:
        return np.empty(self.size, np.uint8)

    def take(self, nbytes: int) -> Bytes:
        start = self.used
        if start + nbytes > self.size:  # for what is too large, and cannot be divided
            return np.empty(nbytes, np.uint8)
        self.used += nbytes + -nbytes % ALIGNMENT
        return self.memory[start : start + nbytes]

    def array(self, tensor: Tensor, box: Box) -> Array:
        return np.ndarray(box.lengths, tensor.dtype.bits, self.take(prod(box.lengths) * tensor.dtype.itemsize))


class BytesRead:
    def __init__(self) -> None:
        self.total = self.checksummed = 0
        self.blobs: dict[Blob, int] = {}  # numbered as they were first met


class Request(NamedTuple):
    """A cut that ``fill`` has noted, and that ``flush`` will read into ``memory``."""

    name: str
    source: StoredTensor | StoredArray
    first: int  # a tensor's first number in its index, or an array's offset in its extent
    positions: Column  # of the cut's tiles, from there
    cut: Cut
    memory: Bytes
    max_gap: int


class Reader:
    """One thread's buffers, and the reads that it has noted."""

    _arena = Arena
    at_once = True  # whether long runs are read without waiting for ``flush``

    def __init__(self, band_bytes: int, cuts: Cuts, summaries: Summaries) -> None:
        self.cuts, self._summaries, self.bytes_read = cuts, summaries, BytesRead()
        self._bands, self.scratch = self._arena(band_bytes), self._arena(2 * band_bytes)
        self.name, self.max_gap = "", CHEAP_GAP  # set for each tensor
        self._spare: Reader | None = None
        self.begin(ChecksumVerifier())

    def begin(self, verifier: ChecksumVerifier) -> None:
        """Take back all that was lent, and forget what a failure has left."""
        self.verifier = verifier
        self._loan: Array | None = None
        self._bands.used = self.scratch.used = self._kept = self._runs = 0
        self._requests: dict[ShardIndex | None, list[Request]] = {}
        self._later: list[Callable[[], object]] = []
        self._staged: dict[object, Array] = {}

    @property
    def _limit(self) -> int:
        """Half of the scratch memory that is not kept: the inputs of a computed tensor may need some themselves."""
        return (self.scratch.size + self._kept) // 2

    def lend(self, tensor: Tensor, box: Box) -> Array:
        """The elements of a box, from the next ``flush`` on. Those that are in memory already are not copied."""
        self._loan = self._bands.array(tensor, box)
        self.fill(tensor, box, self._loan)
        loan, self._loan = self._loan, None
        return loan

    def fill(self, tensor: Tensor, box: Box, out: Array) -> None:
        """Have ``out``, which may have any strides, filled with a box that has elements."""
        if isinstance(tensor, StoredArray):
            if (array := tensor.in_place()) is not None:
                self._copy(tensor, array[box.slices], out)
            else:
                self._request(tensor, Grid.whole(tensor.shape), None, box, out)
        elif isinstance(tensor, StoredTensor) and (rows := tensor.rows):
            self._request(tensor, tensor.tiling, rows, box, out)
        elif isinstance(tensor, View):
            filled = 0
            for source, part, memory in tensor.parts(box, out, self.max_gap):
                filled += memory.size
                self.fill(source, part, memory)
            if filled != out.size:  # buffers are reused, so another tensor's bytes would stand in for a lost part
                raise AssertionError(f"The parts of {self.name!r} do not cover {box}")
        elif isinstance(tensor, Summary):
            self._summarize(tensor, box, out)
        else:
            assert isinstance(tensor, Computed)
            self._compute(tensor if tensor.whole_blocks(box) == box else _FromWholeBlocks(tensor), box, out)

    def _copy(self, source: StoredArray, array: Array, out: Array) -> None:
        loan = self._loan
        is_loan = loan is not None and out.base is self._bands.memory and out.nbytes == loan.nbytes
        if loan is not None and is_loan and array.flags.c_contiguous and out.flags.c_contiguous:
            self._loan = array.reshape(loan.shape)
        else:
            copy_across(out, array)

    def _request(
        self, source: StoredTensor | StoredArray, tiling: Tiling, rows: Rows | None, box: Box, out: Array
    ) -> None:
        array = source if isinstance(source, StoredArray) else None
        index, first, _ = rows or (None, array.offset if array else 0, None)
        strides = array.strides if array and not array.is_row_major else None
        for cut in self.cuts.of(tiling, box, out, self.max_gap, strides):
            memory = None if cut.direct else self._staged.get((source, cut.key))
            if memory is None:
                too_large = cut.runs > MAX_RUNS or (not cut.direct and cut.nbytes > self._limit - self._kept)
                if too_large and (halves := _halves(cut.region, cut.strides)):
                    for half in halves:
                        self.fill(source, half.shifted(box.offsets), out[half.slices])
                    continue
                if self._runs > MAX_RUNS or (not cut.direct and self.scratch.used + cut.nbytes > self._limit):
                    self.flush()
                if cut.direct:
                    memory = flat_bytes(out)
                else:
                    memory = self._staged[source, cut.key] = self.scratch.take(cut.nbytes)
                if not (self.at_once and are_few_and_long([cut]) and self._read_at_once(source, cut, memory)):
                    tiles = rows.of(cut.tiles) if rows else cut.tiles
                    request = Request(self.name, source, first, tiles, cut, memory, self.max_gap)
                    self._requests.setdefault(index, []).append(request)
                    self._runs += cut.runs
            if not cut.direct:
                self._later.append(partial(copy_across, *cut.paired(out, memory)))

    def _read_at_once(self, source: StoredTensor | StoredArray, cut: Cut, memory: Bytes) -> bool:
        """False if a tile is unusual, or lies across a network."""
        arrays = []
        for array in [source] if isinstance(source, StoredArray) else map(source.tile, cut.tiles.tolist()):
            if not isinstance(array, StoredArray) or array.extent.blob.remote:
                return False
            if array is not source and not array.is_row_major:  # as the cut takes it to be
                return False
            arrays += [array] * cut.runs_per_tile
        for array, start, view in zip(arrays, cut.starts.tolist(), cut.views(memory), strict=True):
            extent = array.extent
            self.bytes_read.blobs[extent.blob] = 0
            extent.blob.read_into(extent.start + array.offset + start, np.frombuffer(view, np.uint8))
            if extent.crcs:
                self.verifier.record(self.name, extent, array.offset + start, cut.size, view)
        self.bytes_read.total += cut.nbytes
        return True

    def _compute(self, tensor: Computed, box: Box, out: Array) -> None:
        scratch, limit = self.scratch, self._limit
        needs = list(zip(tensor.inputs, tensor.needs(box), strict=True))
        halves = _halves(box, block=tensor.block) if _size(needs) > limit - self._kept else []
        if halves and _size(list(zip(tensor.inputs, tensor.needs(halves[0]), strict=True))) < _size(needs):
            for half in halves:
                self.fill(tensor, half, out[half.within(box).slices])
            return
        if scratch.used + _size([need for need in needs if need not in self._staged]) > limit:
            self.flush()
        known = [self._staged.get(need) for need in needs]
        inputs = [scratch.array(*need) if array is None else array for need, array in zip(needs, known, strict=True)]
        kept, self._kept = self._kept, scratch.used
        for need, array, earlier in zip(needs, inputs, known, strict=True):
            if earlier is None and array.size:
                self.fill(*need, array)
                self._staged[need] = array
        self._kept = kept
        self._later.append(partial(tensor.compute, box, inputs, out))

    def _summarize(self, summary: Summary, box: Box, out: Array) -> None:
        """With a verifier of its own: which unit reads which part is chance, and no journal could account for it."""
        spare = self._spare_reader()

        def read(tensor: Tensor, part: Box) -> Array:
            spare.begin(verifier)
            elements = spare.lend(tensor, part)
            spare.flush()
            return elements

        verifier, spare.name = ChecksumVerifier(), self.name
        np.copyto(out, self._summaries.value(summary, self._bands.size, read).view(out.dtype)[box.slices])

    def flush(self) -> None:
        """Do all that ``fill`` has noted."""
        requests, later = self._requests, self._later
        self._requests, self._later, self._staged, self._runs = {}, [], {}, 0
        for index, alike in requests.items():
            self._serve(index, alike)
        self._finish(later)
        self.scratch.used = self._kept

    def _finish(self, steps: list[Callable[[], object]]) -> None:
        for step in steps:
            step()

    def _serve(self, index: ShardIndex | None, requests: list[Request]) -> None:
        cuts = [request.cut for request in requests]
        numbers = [(r.first, len(r.cut.tiles), r.cut.runs_per_tile, r.cut.size, r.cut.tile_bytes) for r in requests]
        first, tile_count, runs_per_tile, size, tile_bytes = np.array(numbers, np.int64).T
        request = np.arange(len(requests)).repeat(tile_count)  # of each row of the table
        row = np.arange(len(request)).repeat(runs_per_tile[request])  # of each run
        start = np.concatenate([cut.starts for cut in cuts])
        if index is None:
            table = ShardTable.of([r.source.extent for r in requests if isinstance(r.source, StoredArray)])
            start += first[row]
        else:
            tiles = np.concatenate([r.positions for r in requests])
            table = index.look_up(first[request] + tiles, tile_bytes[request]).present()

        views = self._views(requests)
        if len(unusual := np.flatnonzero(table.blob == UNUSUAL)):
            positions = unusual - (tile_count.cumsum() - tile_count)[request[unusual]]
            self._serve_one_by_one([(requests[r], p) for r, p in zip(request[unusual], positions, strict=True)])
            usual = np.flatnonzero(table.blob[row] != UNUSUAL)
            row, start, views = row[usual], start[usual], views and [views[run] for run in usual.tolist()]
        if len(row):
            reads = Reads(table, row, start, size[request[row]], lambda row: requests[request[row]].name)
            self.bytes_read.total += int(reads.size.sum())
            self.bytes_read.checksummed += int(reads.size[table.crc[row] != NO_CRC].sum())
            self._read(reads, table.blob[row], table.start[row] + start, views)

    def _views(self, requests: list[Request]) -> list[memoryview]:
        return list(chain.from_iterable([request.cut.views(request.memory) for request in requests]))

    def _read(self, reads: Reads, blob: Column, start: Column, views: list[memoryview]) -> None:
        calls = Calls(Ranges(reads.table.blobs, blob, start, reads.size, gap=reads.size // 16))
        self.bytes_read.blobs |= dict.fromkeys(calls.blobs.values(), 0)
        calls.read_into(views)
        self.verifier.check(reads, views)

    def _spare_reader(self) -> Reader:
        """With memory of its own, as this reader's may be full."""
        if self._spare is None:
            self._spare = copy(self)
            self._spare._bands, self._spare.scratch = self._arena(self._bands.size), self._arena(self.scratch.size)
        return self._spare

    def _serve_one_by_one(self, tiles: list[tuple[Request, int]]) -> None:
        spare = self._spare_reader()
        spare.begin(self.verifier)
        for (spare.name, source, _, _, cut, memory, spare.max_gap), position in tiles:
            assert isinstance(source, StoredTensor)
            spare.fill(source.tile(int(cut.tiles[position])), cut.part, cut.array(memory, source.dtype.bits, position))
        spare.flush()


def _size(needs: Sequence[tuple[Tensor, Box]]) -> int:
    return sum(box.numel * tensor.dtype.itemsize for tensor, box in needs)


def _halves(box: Box, strides: Shape | None = None, block: Shape | None = None) -> list[Box]:
    """Along the outermost dim that has more than one block. Empty if there is no such dim."""
    block = block or (1,) * len(box.lengths)
    dims = [dim for dim, length in enumerate(box.lengths) if length > block[dim]]
    if not dims:
        return []
    dim = max(dims, key=strides.__getitem__) if strides else dims[0]
    offset, length = box.offsets[dim], box.lengths[dim]
    half = ceil_div(length, block[dim]) // 2 * block[dim]
    return [box.along(dim, offset, half), box.along(dim, offset + half, length - half)]


class _FromWholeBlocks(Computed):
    """Any box of a tensor that is computed in blocks."""

    def __init__(self, source: Computed) -> None:
        self._source, self.inputs, self.shape, self.dtype = source, (source,), source.shape, source.dtype

    def needs(self, box: Box) -> list[Box]:
        return [self._source.whole_blocks(box)]

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        np.copyto(out, inputs[0][box.within(self._source.whole_blocks(box)).slices])
