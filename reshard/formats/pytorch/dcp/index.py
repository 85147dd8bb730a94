"""The shards of one DCP metadata file as a shard table.

Where its elements start, and their checksum, only each shard's own archive says. But most archives repeat another up
to their elements, so their first bytes are compared with a template, thousands at once.
"""

from __future__ import annotations

import re
import threading

import numpy as np

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.shards import NO_CRC, UNUSUAL, ShardTable, StoredArray
from reshard.checkpoint.stored import Rows, StoredTensor, listed_shards, tiles_of
from reshard.checkpoint.tensor import Tensor
from reshard.formats.pytorch.dcp.items import ArchiveTemplate, Item, ItemReader
from reshard.formats.pytorch.dcp.metadata import Items, TensorEntry
from reshard.formats.pytorch.saved.zip_layout import DESCRIPTOR_MAGIC
from reshard.sharding.box import Box, Shape
from reshard.sharding.specs import ShardingSpec
from reshard.sharding.tiling import Tiling
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder
from reshard.storage.ranges import Calls, Column, Ranges

DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
_UNKNOWN = -2
_MAX_TEMPLATES = 8  # for one shape, dtype and length: they differ only in their strides
_SMALL_ITEM = 256 << 10
_BETWEEN_ITEMS = 4 << 10  # from one's checksum to the next one's start


class ItemIndex:
    def __init__(self, folder: Folder, items: Items) -> None:
        self._items, self._blobs, self._reader = items, list(map(folder.file, items.files)), ItemReader()
        # DCP records no mesh, but it names each file after the rank that wrote it.
        self._placements = [match and f"rank:{int(match[1])}/cpu" for match in map(DATA_FILE.fullmatch, items.files)]
        self._kinds: dict[tuple[Shape, DType], int] = {}
        self._kind, self._start, self._crc = np.full((3, len(items.file)), _UNKNOWN)
        self._alike: dict[tuple[int, Shape, DType], tuple[Tiling, Column | None, Column]] = {}
        self._lock = threading.Lock()
        self._parsed: dict[int, Tensor] = {}
        self._specs: dict[tuple[int, bytes], ShardingSpec] = {}

    def item(self, row: int) -> Item:
        items = self._items
        transforms = items.transforms[items.transform[row]]
        return Item(self._blobs[items.file[row]], int(items.offset[row]), int(items.length[row]), transforms)

    def placement(self, row: int) -> str | None:
        return self._placements[self._items.file[row]]  # type: ignore[no-any-return, unused-ignore]

    def shard(self, name: str, row: int, box: Box, dtype: DType) -> Tensor:
        if (start := int(self._start[row])) >= 0:
            blob, crc = self._blobs[self._items.file[row]], int(self._crc[row])
            return StoredArray(Extent(blob, start, box.numel * dtype.itemsize, [crc] * (crc >= 0)), dtype, box.lengths)
        return self._parsed.get(row) or self._parsed.setdefault(
            row, self._reader.shard(name, self.item(row), box, dtype)
        )

    def spec(self, entry: TensorEntry) -> ShardingSpec:
        key = id(entry.boxes), self._items.file[entry.first : entry.first + len(entry.boxes)].tobytes()
        if key not in self._specs:
            placed = ((box, self.placement(row)) for row, box in enumerate(entry.boxes, entry.first))
            self._specs[key] = listed_shards(tuple(placed))
        return self._specs[key]

    def enter(self, name: str, entry: TensorEntry) -> tuple[Tiling, Rows]:
        """Make a tensor's rows known. Returns its tiling, and those rows."""
        shape, dtype, boxes, first = entry
        if (key := (id(boxes), shape, dtype)) not in self._alike:
            tiling, holders = tiles_of(name, shape, boxes)
            with self._lock:
                kinds = [self._kinds.setdefault((box.lengths, dtype), len(self._kinds)) for box in boxes]
            order = [held[0] for held in holders]
            positions = None if order == list(range(len(order))) else np.array(order)
            self._alike[key] = tiling, positions, np.array(kinds, np.int64)
        tiling, positions, self._kind[first : first + len(boxes)] = self._alike[key]
        return tiling, Rows(self, first, positions)

    def look_up(self, numbers: Column, sizes: Column) -> ShardTable:
        if (new := self._start[numbers] == _UNKNOWN).any():
            self._examine(numbers[new], sizes[new])
        start = self._start[numbers]
        blob = np.where(start < 0, UNUSUAL, self._items.file[numbers])
        return ShardTable(self._blobs, blob, start, sizes, self._crc[numbers])

    def _examine(self, rows: Column, sizes: Column) -> None:
        items, kinds = self._items, list(self._kinds)
        file, offset, length = items.file[rows], items.offset[rows], items.length[rows]
        whole = ShardTable(self._blobs, np.where((offset | length) >> 60, UNUSUAL, file), offset, length, sizes)
        archives = (whole.present().blob != UNUSUAL) & (items.transform[rows] == 0) & (length > sizes)
        self._start[rows[~archives]] = UNUSUAL
        rows = rows[archives]
        if len(rows) and items.length[rows].mean() < _SMALL_ITEM:
            self._read_ahead(rows)
        rows = rows[np.lexsort((items.length[rows], self._kind[rows]))]
        edges = np.flatnonzero(np.diff(self._kind[rows]) | np.diff(items.length[rows])) + 1
        for alike in np.split(rows, edges) if len(rows) else ():
            # Which rows are usual must not depend on the order of asking, as it goes into the fingerprint.
            left, compared = alike, 0
            while len(left) and compared < _MAX_TEMPLATES:
                if template := self._reader.template(self.item(left[0]), *kinds[self._kind[left[0]]]):
                    left, compared = self._compare(left, template), compared + 1
                else:
                    self._start[left[0]], left = UNUSUAL, left[1:]
            self._start[left] = UNUSUAL

    def _read_ahead(self, rows: Column) -> None:
        items = self._items
        for blob, start, size in Calls(self._ranges(rows, 0, items.length[rows])):
            if size > _SMALL_ITEM:
                blob.will_need(start, size)

    def _ranges(self, rows: Column, start: Column | int, size: Column) -> Ranges:
        return Ranges(self._blobs, self._items.file[rows], self._items.offset[rows] + start, size, _BETWEEN_ITEMS)

    def _compare(self, rows: Column, template: ArchiveTemplate) -> Column:
        """Read the head of each archive, and the descriptor that follows its elements. Returns the rows that differ."""
        head, count = np.frombuffer(template.head + DESCRIPTOR_MAGIC, np.uint8), len(rows)
        size, end = len(template.head), len(template.head) + template.storage_size
        found = np.empty((count, size + 8), np.uint8)
        sizes = np.tile([size, 8], count)
        edges = np.append(0, sizes.cumsum()).tolist()
        views = list(map(found.reshape(-1).data.__getitem__, map(slice, edges, edges[1:])))
        Calls(self._ranges(rows.repeat(2), np.tile([0, end], count), sizes)).read_into(views)
        compared = size + 4 * template.has_checksum
        same = (found[:, :compared] == head[:compared]).all(axis=1)
        self._crc[rows[same]] = found[same, -4:].view("<u4")[:, 0] if template.has_checksum else NO_CRC
        self._start[rows[same]] = self._items.offset[rows[same]] + size if template.is_plain else UNUSUAL
        others: Column = rows[~same]
        return others


class DcpTensor(StoredTensor):
    def __init__(self, name: str, entry: TensorEntry, index: ItemIndex) -> None:
        super().__init__(name, entry.shape, entry.dtype)
        self._entry, self._index = entry, index
        self._tiles: tuple[Tiling, Rows] | None = None

    def _enter(self) -> tuple[Tiling, Rows]:
        self._tiles = self._index.enter(self.name, self._entry)
        return self._tiles

    @property
    def spec(self) -> ShardingSpec:
        return self._index.spec(self._entry)

    @property
    def tiling(self) -> Tiling:
        return (self._tiles or self._enter())[0]

    @property
    def rows(self) -> Rows:
        return (self._tiles or self._enter())[1]

    def locate(self, number: int) -> Tensor:
        position = number if self.rows.positions is None else int(self.rows.positions[number])
        return self._index.shard(self.name, self._entry.first + position, self._entry.boxes[position], self.dtype)
