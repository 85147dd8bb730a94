"""One process's writes into a target: the elements of windows, with their checksums, and then all that is not."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.dtypes import Array
from reshard.engine.checksums import Fragments, crcs_of
from reshard.engine.cuts import Cut, are_few_and_long, flat_bytes
from reshard.engine.reader import Reader
from reshard.engine.sink import Sink, Slots, check_inside
from reshard.engine.units import Band, WorkUnit
from reshard.sharding.box import Box
from reshard.sharding.tiling import Tiling
from reshard.storage.blob import split_range
from reshard.storage.ranges import Column
from reshard.storage.target import Staging, Target
from reshard.storage.threads import REQUESTS_AT_ONCE, share

_LARGE_WRITE = 256 << 10  # worth a call of its own, and not worth a copy
_LARGE_JOIN = 1 << 20
_CHECKED_AT_ONCE = 1 << 20

Written = list[list[int]]  # four columns: for each range, its slot, start, length and CRC
Write = tuple[int, int, Sequence[bytes | memoryview]]  # a file, an offset, and the bytes that follow each other there


class Tally:
    """The CRCs of what has been written of some slots."""

    def __init__(self) -> None:
        self.blocks = array("q")  # that are whole, each as a row of ``Written``
        self.open: dict[tuple[int, int], Fragments] = {}  # by slot, and the start of the block in it
        self.lock = threading.Lock()

    def written(self, *, only_open: bool = False) -> Written:
        rows = array("q") if only_open else self.blocks[:]
        for (slot, block), fragments in self.open.items():
            for start, stop, crc in fragments:
                rows.extend((slot, block + start, stop - start, crc))
        return [rows[column::4].tolist() for column in range(4)]


class _Runs(NamedTuple):
    """What a cut gives the slots of its transfer."""

    first: int
    positions: Column  # of each run's slot, from the first
    starts: Column
    size: int
    views: list[memoryview]


def _runs_of(cut: Cut, elements: Array, slots: Slots, only: Column | None, reader: Reader) -> _Runs:
    memory = flat_bytes(elements) if cut.direct else reader.scratch.take(cut.nbytes)
    if not cut.direct:
        part, staged = cut.paired(elements, memory)
        np.copyto(staged, part)
    runs = _Runs(slots.first, cut.tile_of_run, cut.starts, cut.size, list(cut.views(memory)))
    holders = slots.over.holders
    if holders is None and only is None:
        return runs
    held = runs.positions[:, None] if holders is None else holders[runs.positions]
    taken = held >= 0 if only is None else (held >= 0) & np.isin(slots.first + held, only)
    run = taken.nonzero()[0]
    return _Runs(slots.first, held[taken], runs.starts[run], cut.size, list(map(runs.views.__getitem__, run.tolist())))


def _in_turn(cuts: list[Cut], tiling: Tiling, box: Box, elements: Array, reader: Reader) -> list[tuple[Cut, Array]]:
    """The cuts of each tile on its own where they must be staged, so that all can use the same memory."""
    if all(cut.direct for cut in cuts):
        return [(cut, elements) for cut in cuts]
    parts = [
        (part, elements[part.within(box).slices]) for _, tile in tiling.under(box) if (part := tile.intersect(box))
    ]
    return [(cut, array) for part, array in parts for cut in reader.cuts.of(tiling, part, array)]


class SinkWriter:
    def __init__(self, sink: Sink, target: Target, staging: Staging) -> None:
        self._sink, self._target, self.staging = sink, target, staging
        self._table, self._columns, self._crcs = sink.slots, sink.slots.columns, sink.slots.crcs
        self._keys, self._frames = list(sink.slots.files), list(sink.slots.frames)
        self._head_sizes, self._tail_sizes = np.array([(len(f.head), len(f.ending(0))) for f in self._frames]).T
        self._adopted = Tally()

    def prepare(self, bands: Iterable[tuple[Band, Array]], reader: Reader, tally: Tally) -> list[Write]:
        """Write long runs, and return the writes for the others. The reader lends its scratch memory to those."""
        runs: list[_Runs] = []
        for band, elements in bands:
            slots = band.transfer.into
            assert isinstance(slots, Slots)
            cuts = reader.cuts.of(slots.over.tiling, band.box, elements)
            if not are_few_and_long(cuts):
                runs += (_runs_of(cut, elements, slots, band.portion.slots, reader) for cut in cuts)
                continue
            used = reader.scratch.used
            for cut, part in _in_turn(cuts, slots.over.tiling, band.box, elements, reader):
                self._write_long(_runs_of(cut, part, slots, band.portion.slots, reader), tally)
                reader.scratch.used = used
        return self._writes(runs, tally) if any(len(each.views) for each in runs) else []

    def _write_long(self, runs: _Runs, tally: Tally) -> None:
        columns, slots = self._columns, runs.first + runs.positions
        for slot, start, data in zip(slots.tolist(), runs.starts.tolist(), runs.views, strict=True):
            head = b"" if start else self._frames[columns.frame[slot]].head
            offset, tails = int(columns.offset[slot]) + start - len(head), self._note_bytes(tally, slot, start, data)
            self.write([(columns.file[slot], offset, [head, data, b""] if head else [data]), *tails])

    def _writes(self, runs: list[_Runs], tally: Tally) -> list[Write]:
        counts, firsts, sizes = np.array([(len(each.views), each.first, each.size) for each in runs], np.int64).T
        slot = np.concatenate([each.positions for each in runs]) + firsts.repeat(counts)
        start, size = np.concatenate([each.starts for each in runs]), sizes.repeat(counts)
        views = list(chain.from_iterable([each.views for each in runs]))
        columns, tails = self._columns, list[Write]()
        whole = (size == columns.size[slot]) & (size <= self._table.block_size)
        crc = np.zeros(len(slot), np.int64)
        crc[whole] = self._crcs[self._table.first_crc[slot[whole]]] = crcs_of(compress(views, whole.tolist()))
        with tally.lock:
            tally.blocks.frombytes(np.array([slot, start, size, crc]).T[whole].tobytes())
        for run in np.flatnonzero(~whole).tolist():
            tails += self._note_bytes(tally, int(slot[run]), int(start[run]), views[run])

        # A head goes with the first element of its slot, and a tail with the write that completes it.
        head, tail = columns.frame[slot] * (start == 0), columns.frame[slot] * whole
        file, offset = columns.file[slot], columns.offset[slot] + start
        order = np.lexsort((offset, file))
        file, begin, end = file[order], (offset - self._head_sizes[head])[order], (offset + size)[order]
        end += self._tail_sizes[tail[order]]
        pieces: list[bytes | memoryview] = list(map(views.__getitem__, order.tolist()))
        if framed := len(self._frames) > 1:
            frames = self._frames
            heads = [frames[number].head for number in head[order].tolist()]
            endings = [frames[n].ending(c) for n, c in zip(tail[order].tolist(), crc[order].tolist(), strict=True)]
            pieces = list(chain.from_iterable(zip(heads, pieces, endings, strict=True)))
        small = end - begin < _LARGE_WRITE
        joins = (file[1:] == file[:-1]) & (begin[1:] == end[:-1]) & small[1:] & small[:-1]
        joins &= np.diff((end - begin).cumsum() // _LARGE_JOIN) == 0
        first = np.flatnonzero(np.append(True, ~joins))
        edges = (np.append(first, len(order)) * (3 if framed else 1)).tolist()
        groups = map(pieces.__getitem__, map(slice, edges, edges[1:]))
        return [*zip(file[first].tolist(), begin[first].tolist(), groups, strict=True), *tails]

    def _note_bytes(self, tally: Tally, slot: int, start: int, data: memoryview) -> list[Write]:
        tails = []
        for _, _, length in split_range(start, len(data), self._table.block_size):
            tails += self._note(tally, slot, start, length, crc32(data[:length]))
            start, data = start + length, data[length:]
        return tails

    def _note(self, tally: Tally, slot: int, start: int, length: int, crc: int) -> list[Write]:
        """Add the CRC of some bytes of one block. Returns the slot's tail, if they complete it."""
        block, within = divmod(start, self._table.block_size)
        start -= within
        size = min(self._table.block_size, int(self._columns.size[slot]) - start)
        with tally.lock:
            if length < size:
                fragments = tally.open.get((slot, start)) or tally.open.setdefault((slot, start), Fragments())
                fragments.add(within, within + length, crc)
                if (whole := fragments.whole(size)) is None:
                    return []
                del tally.open[slot, start]
                crc = whole
            tally.blocks.extend((slot, start, size, crc))
        self._crcs[self._table.first_crc[slot] + block] = crc
        if not (frame := self._columns.frame[slot]):
            return []
        return [(self._columns.file[slot], int(self._columns.offset[slot]) + size, [self._frames[frame].ending(crc)])]

    def write(self, writes: Iterable[Write]) -> None:
        for file, offset, pieces in writes:
            apart = len(pieces) == 1 or (len(pieces) == 3 and len(pieces[1]) >= _LARGE_WRITE)
            for piece in filter(len, pieces) if apart else [b"".join(pieces)]:
                data = np.frombuffer(piece, np.uint8)
                for key, start, length in self._table.places(self._keys[file], offset, len(data)):
                    self.staging.write(key, start, data[:length])
                    data, offset = data[length:], offset + length

    def holds(self, written: Written) -> bool:
        """Whether the bytes that an earlier run wrote are really there."""
        for slot, start, length, crc in zip(*written, strict=True):
            key, offset = self._keys[self._columns.file[slot]], int(self._columns.offset[slot]) + start
            steps = range(0, length, _CHECKED_AT_ONCE)
            places = [p for at in steps for p in self._table.places(key, offset + at, min(length - at, steps.step))]
            if not self.staging.holds(places, crc):
                return False
        return True

    def adopt(self, written: Written, *, resumed: bool = False) -> None:
        """Take in the CRCs of a unit, and complete the slots that it shares with others.

        A crash may have lost the frames of a ``resumed`` one, unless its files could only appear whole.
        """
        slot, start, length, crc = np.array(written, np.int64).reshape(4, -1)
        block, within = np.divmod(start, self._table.block_size)
        whole = (within == 0) & (length == np.minimum(self._columns.size[slot] - start, self._table.block_size))
        self._crcs[self._table.first_crc[slot[whole]] + block[whole]] = crc[whole]
        if resumed and not self._target.sequential:
            framed = self._columns.frame[slot] > 0
            whole &= ~framed
            for number in slot[framed & (start == 0)].tolist():
                file, offset, _, frame = (int(column[number]) for column in self._columns)
                self.write([(file, offset - len(self._frames[frame].head), [self._frames[frame].head])])
        for row in np.array([slot, start, length, crc])[:, ~whole].T.tolist():
            self.write(self._note(self._adopted, *row))

    def files_of(self, units: Iterable[WorkUnit]) -> set[str]:
        """The files that these units write whole. Those of ``even_units`` have none."""
        slots = [portion.slots for unit in units for portion in unit if portion.slots is not None]
        rows = (
            zip(*(column[np.concatenate(slots)].tolist() for column in self._columns[:3]), strict=True) if slots else ()
        )
        return {key for file, *place in rows for key, _, _ in self._table.places(self._keys[file], *place)}

    def write_headers(self, files: Collection[str]) -> None:
        for part in self._sink.headers if files else ():
            if part.key in files:
                self.staging.write(*part)

    def write_footers(self, files: Collection[str]) -> None:
        for key, footer in self._sink.footers if files else ():
            if key in files:
                self.staging.write(*footer())

    def write_rest(self, units: Iterable[WorkUnit]) -> None:
        """Once all units are written or adopted: all that none of them had to write itself."""
        sink = self._sink
        self.write_headers(files := sink.sizes.keys() - self.files_of(units))
        self.write_footers(files)
        last: list[tuple[str, bytes]] = []

        def all_but_last() -> Iterator[tuple[str, bytes]]:
            for document in sink.documents():
                check_inside(document[0])
                yield from last
                last[:] = [document]

        threads = REQUESTS_AT_ONCE if self._target.remote else 1
        share(all_but_last(), [lambda document: self.staging.put(*document)] * threads)
        for key, data in last:  # which completes the target
            self.staging.put(key, data)
