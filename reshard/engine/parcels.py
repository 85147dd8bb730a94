"""A parcel is a share of a run that one worker does, and that a resumed run need not do again.

Parcels follow from the plan alone, not from the number of workers, so any number can finish what others began.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from reshard.checkpoint.tensor import Tensor
from reshard.engine.jobs import Slot, Transfer
from reshard.sharding.box import Box

MIN_PARCEL_BYTES = 16 << 20
MAX_PARCEL_BYTES = 1 << 30
_WANTED_PARCELS = 1024


class Portion(NamedTuple):
    """A box of one of the run's tensors."""

    tensor: int
    box: Box
    slots: frozenset[int] | None = None  # if only these of the transfer's slots take it


Parcel = list[Portion]


def _parcel_bytes(tensors: Iterable[Tensor]) -> int:
    return min(max(sum(tensor.nbytes for tensor in tensors) // _WANTED_PARCELS, MIN_PARCEL_BYTES), MAX_PARCEL_BYTES)


def parcel_size(parcel: Parcel, tensors: Sequence[Tensor]) -> int:
    return sum(portion.box.numel * tensors[portion.tensor].dtype.itemsize for portion in parcel)


def _bundled(units: Iterable[Parcel], tensors: Sequence[Tensor]) -> list[Parcel]:
    parcels: list[Parcel] = []
    room, wanted = 0, _parcel_bytes(tensors)
    for unit in units:
        size = parcel_size(unit, tensors)
        if size > room:
            parcels.append([])
            room = wanted
        parcels[-1] += unit
        room -= size
    return parcels


def even_parcels(tensors: Sequence[Tensor], boxes: Iterable[Portion] | None = None) -> list[Parcel]:
    """Parcels of about one size, of the whole tensors or of some boxes. Large ones are cut, small ones grouped."""
    size = _parcel_bytes(tensors)
    portions = (Portion(number, tensor.box) for number, tensor in enumerate(tensors)) if boxes is None else boxes
    bands = ([Portion(n, band)] for n, box, _ in portions for band in box.bands(size // tensors[n].dtype.itemsize))
    return _bundled(bands, tensors)


def deal(sizes: Mapping[int, int], workers: int) -> list[list[int]]:
    """The parcels of each worker, balanced by bytes. The largest goes to the first worker."""
    hands: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for number in sorted(sizes, key=lambda number: -sizes[number]):
        load, worker = heapq.heappop(loads)
        hands[worker].append(number)
        heapq.heappush(loads, (load + sizes[number], worker))
    return [sorted(hand) for hand in hands]


class _Placed(NamedTuple):
    transfer: int
    position: int
    slot: Slot

    @property
    def rows(self) -> tuple[int, ...]:
        """Slots with the same rows lie side by side, and so are filled from the same bands."""
        return self.transfer, *self.slot.box.offsets[:1], *self.slot.box.lengths[:1]


def file_parcels(transfers: Sequence[Transfer], max_open_files: int) -> list[Parcel]:
    """Parcels for an object store: each has whole files, and writes each of them front to back.

    Files whose slots lie side by side (the column shards of a weight) are written together, so that the source is
    still read once, as far as ``max_open_files`` allows.
    """
    by_file: dict[str, list[_Placed]] = {}
    for number, transfer in enumerate(transfers):
        for position, slot in enumerate(transfer.slots):
            if slot.box.numel:
                by_file.setdefault(slot.key, []).append(_Placed(number, position, slot))

    units = []
    for group in _neighbouring_files(by_file):
        for start in range(0, len(group), max_open_files):
            units.append(_portions([by_file[key] for key in group[start : start + max_open_files]]))
    return _bundled(units, [transfer.tensor for transfer in transfers])


def _neighbouring_files(by_file: Mapping[str, list[_Placed]]) -> list[list[str]]:
    leaders = {key: key for key in by_file}

    def leader(key: str) -> str:
        while leaders[key] != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    first_in_rows: dict[tuple[int, ...], Slot] = {}
    for placed in (placed for slots in by_file.values() for placed in slots):
        first = first_in_rows.setdefault(placed.rows, placed.slot)
        if first.box != placed.slot.box:  # replicas of small tensors would tie all files together
            leaders[leader(placed.slot.key)] = leader(first.key)
    groups: dict[str, list[str]] = {}
    for key in by_file:
        groups.setdefault(leader(key), []).append(key)
    return list(groups.values())


def _portions(files: list[list[_Placed]]) -> Parcel:
    """Always write the next slot of some files: of all whose next slot has the earliest rows."""
    stacks = [sorted(slots, key=lambda placed: -placed.slot.offset) for slots in files]
    portions = []
    while stacks:
        stacks.sort(key=lambda stack: stack[-1].rows)
        _, alike = next(groupby(stacks, key=lambda stack: stack[-1].rows))
        taken = [stack.pop() for stack in list(alike)]
        boxes = [placed.slot.box for placed in taken]
        offsets = tuple(map(min, zip(*(box.offsets for box in boxes), strict=True)))
        stops = tuple(map(max, zip(*(box.stops for box in boxes), strict=True)))
        bounds = Box(offsets, tuple(stop - start for start, stop in zip(offsets, stops, strict=True)))
        portions.append(Portion(taken[0].transfer, bounds, frozenset(placed.position for placed in taken)))
        stacks = [stack for stack in stacks if stack]
    return portions
