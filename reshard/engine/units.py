"""A work unit is a share of a run that one worker does, and that a resumed run need not do again.

Units follow from the plan alone, not from the number of workers, so any number can finish what others began.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from reshard.engine.reader import ALIGNMENT
from reshard.engine.sink import Slots, SlotTable, Transfer
from reshard.engine.sweeps import Sweep
from reshard.sharding.box import Box
from reshard.storage.ranges import Column

MIN_UNIT_BYTES = 16 << 20
MAX_UNIT_BYTES = 1 << 30
_WANTED_UNITS = 1024


class Portion(NamedTuple):
    """The box of a sweep that belongs to one unit."""

    sweep: Sweep
    box: Box
    nbytes: int
    slots: Column | None = None  # the only slots that it is written to, if not all that it meets


WorkUnit = list[Portion]


class Band(NamedTuple):
    """A box of one transfer's tensor."""

    transfer: Transfer
    box: Box
    portion: Portion


class Window(NamedTuple):
    """The bands that one thread moves at once."""

    bands: list[Band]
    nbytes: int


def windows(unit: WorkUnit, band_bytes: int, *, in_order: bool) -> Iterator[Window]:
    """``in_order``: each slot must be written front to back."""
    bands, nbytes, room = list[Band](), 0, float(band_bytes)
    for portion in unit:
        sweep = portion.sweep
        for box in sweep.bands(portion.box, band_bytes, in_order=in_order):
            numel = prod(box.lengths)
            weight = max(numel * sweep.buffer_bytes + ALIGNMENT * len(sweep.members), numel * sweep.bookkeeping)
            if weight > room and bands:
                yield Window(bands, nbytes)
                bands, nbytes, room = [], 0, band_bytes
            for member in sweep.members:
                rest = member.tensor.shape[len(sweep.shape) :]
                bands.append(
                    Band(member, Box(box.offsets + (0,) * len(rest), box.lengths + rest) if rest else box, portion)
                )
            nbytes, room = nbytes + numel * sweep.element_bytes, room - weight
    yield Window(bands, nbytes)


def _unit_bytes(sweeps: Iterable[Sweep], least: int) -> int:
    total = sum(prod(sweep.shape) * sweep.element_bytes for sweep in sweeps)
    return min(max(total // _WANTED_UNITS, least), MAX_UNIT_BYTES)


def _bundled(indivisible: Iterable[WorkUnit], unit_bytes: int) -> list[WorkUnit]:
    """Joins neighbours into units of about ``unit_bytes``."""
    units: list[WorkUnit] = []
    room = 0.0
    for portions in indivisible:
        size = 0.0
        for sweep, _, nbytes, _ in portions:
            size += nbytes * max(sweep.bookkeeping / sweep.element_bytes, 1)
        if size > room:
            units.append([])
            room = unit_bytes
        units[-1] += portions
        room -= size
    return units


def even_units(sweeps: Sequence[Sweep]) -> list[WorkUnit]:
    """Units of about one size. Large tensors are cut, and small ones grouped."""
    unit_bytes = _unit_bytes(sweeps, MIN_UNIT_BYTES)

    def portions() -> Iterator[WorkUnit]:
        for sweep in sweeps:
            # Any cut of a scattered source leaves a part of each of its rows for the journal to remember.
            size = MAX_UNIT_BYTES if sweep.is_scattered else unit_bytes
            for box in Box((0,) * len(sweep.shape), sweep.shape).bands(sweep.aligned(size // sweep.element_bytes or 1)):
                yield [Portion(sweep, box, prod(box.lengths) * sweep.element_bytes)]

    return _bundled(portions(), unit_bytes)


def deal(sizes: Mapping[int, int], workers: int) -> list[list[int]]:
    """The units of each worker, balanced by bytes. The largest goes to the first worker."""
    hands: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for number in sorted(sizes, key=lambda number: -sizes[number]):
        load, worker = heapq.heappop(loads)
        hands[worker].append(number)
        heapq.heappush(loads, (load + sizes[number], worker))
    return [sorted(hand) for hand in hands]


class _Placed(NamedTuple):
    offset: int
    slot: int
    file: int
    rows: tuple[int, ...]  # its sweep and its rows: slots with the same lie side by side, and come from the same bands
    member: int
    box: Box


def file_units(sweeps: Sequence[Sweep], table: SlotTable, max_open_files: int | None) -> list[WorkUnit]:
    """Units that each have whole files, and write each of them front to back.

    Files whose slots lie side by side (the column shards of a weight) are written together, so that the source is
    still read once, as far as ``max_open_files`` allows. With None they are spread over as many units as can be.
    """
    by_file: dict[int, list[_Placed]] = {}
    files, offsets = table.columns.file.tolist(), table.columns.offset.tolist()
    for number, sweep in enumerate(sweeps):
        for member, (_, _, into) in enumerate(sweep.members):
            assert isinstance(into, Slots)
            for slot, box in enumerate(into.over.boxes, into.first):
                if box.numel:
                    rows = number, *box.offsets[:1], *box.lengths[:1]
                    by_file.setdefault(files[slot], []).append(
                        _Placed(offsets[slot], slot, files[slot], rows, member, box)
                    )
    together, least = (max_open_files, MIN_UNIT_BYTES) if max_open_files else (1, 0)
    indivisible = (
        list(_portions(sweeps, [by_file[file] for file in group[start : start + together]]))
        for group in _neighbouring_files(by_file)
        for start in range(0, len(group), together)
    )
    return _bundled(indivisible, _unit_bytes(sweeps, least))


def _neighbouring_files(by_file: Mapping[int, list[_Placed]]) -> list[list[int]]:
    leaders = {file: file for file in by_file}

    def leader(file: int) -> int:
        while leaders[file] != file:
            leaders[file] = leaders[leaders[file]]
            file = leaders[file]
        return file

    first_in_rows: dict[tuple[int, ...], _Placed] = {}
    for placed in (placed for slots in by_file.values() for placed in slots):
        first = first_in_rows.setdefault(placed.rows, placed)
        if (first.member, first.box) != (placed.member, placed.box):  # replicas would tie all files together
            leaders[leader(placed.file)] = leader(first.file)
    groups: dict[int, list[int]] = {}
    for file in by_file:
        groups.setdefault(leader(file), []).append(file)
    return list(groups.values())


def _portions(sweeps: Sequence[Sweep], files: list[list[_Placed]]) -> Iterator[Portion]:
    """Always write the next slot of some files: of all whose next slot has the earliest rows."""
    stacks = [sorted(slots, reverse=True) for slots in files]
    while stacks:
        stacks.sort(key=lambda stack: stack[-1].rows)
        _, alike = next(groupby(stacks, key=lambda stack: stack[-1].rows))
        taken = [stack.pop() for stack in list(alike)]
        sweep = sweeps[taken[0].rows[0]].only(sorted({placed.member for placed in taken}))
        offsets = tuple(map(min, zip(*(placed.box.offsets for placed in taken), strict=False)))[: len(sweep.shape)]
        stops = map(max, zip(*(placed.box.stops for placed in taken), strict=False))
        bounds = Box(offsets, tuple(stop - start for start, stop in zip(offsets, stops, strict=False)))
        yield Portion(sweep, bounds, bounds.numel * sweep.element_bytes, np.array([placed.slot for placed in taken]))
        stacks = [stack for stack in stacks if stack]
