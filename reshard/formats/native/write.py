"""The two roles in writing the native format: writers, who each store some tiles, and the one catalogue of them all.

A conversion plays all roles in one process. In a training job each rank is a writer.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import FilePart, SlotTable, slot_boxes
from reshard.formats.entries import encoded_value, nested_paths
from reshard.formats.native import arrays
from reshard.formats.native.index import (
    RESERVED,
    ROOT,
    Index,
    Span,
    TensorRecord,
    TilingRecord,
    encode_root,
    progressions,
)
from reshard.formats.native.table import TILE_BITS, encode_table
from reshard.sharding.box import Shape
from reshard.sharding.specs import ListedShards, ShardingSpec
from reshard.sharding.tiling import Grid, Tiling

T = TypeVar("T")
MAX_PACK_CHUNK = 256 << 20
_MAX_LISTED_SHARDS = 256  # in an array's attributes


def new_checkpoint_id() -> str:
    return uuid.uuid4().hex


class TileWriter:
    """One writer's chunks, pack and table. Add its tiles in rising order and with none between, then ``seal`` it."""

    def __init__(self, number: int, slots: SlotTable) -> None:
        self.number, self._slots, self._first = number, slots, slots.count
        self.sizes: dict[str, int] = {}
        self._keys: list[tuple[int, int]] = []  # the first and the count, for each run of tiles
        self._pack_key = f"{arrays.pack_name(number)}/c"
        self._pack_size = self._pack_chunk_size = 0

    def add_chunks(self, name: str, tensor: Tensor, first: tuple[int, int], grid: Grid, keys: Sequence[str]) -> None:
        """Whole chunks of an array, from the ``first`` tensor number and tile on. ``tensor`` is padded to them."""
        self._slots.add_files(name, tensor, grid, keys)
        self.sizes |= dict.fromkeys(keys, tensor.nbytes // max(len(keys), 1))
        self._keys.append((first[0] << TILE_BITS | first[1], len(keys)))

    def add_packed(self, name: str, tensor: Tensor, first: tuple[int, int], tiling: Tiling) -> None:
        """Likewise, at the end of the pack."""
        boxes = slot_boxes(tensor.shape, tiling)
        offsets = self._pack_size + (boxes.numels.cumsum() - boxes.numels) * tensor.dtype.itemsize
        self._slots.add(name, tensor, boxes, [self._slots.file(self._pack_key)] * len(offsets), offsets)
        self._pack_size += tensor.nbytes
        self._keys.append((first[0] << TILE_BITS | first[1], len(offsets)))

    def seal(self) -> list[FilePart]:
        """Cut the pack into chunks. Returns the padding of the last one."""
        if not self._pack_size:
            return []
        chunk_size = self._pack_chunk_size = arrays.even_chunk_size(self._pack_size, MAX_PACK_CHUNK)
        self._slots.chunk_sizes[self._pack_key] = chunk_size
        keys = [key for key, _, _ in self._slots.places(self._pack_key, 0, self._pack_size)]
        self.sizes |= dict.fromkeys(keys, chunk_size)
        padding = -self._pack_size % chunk_size
        return [FilePart(keys[-1], chunk_size - padding, bytes(padding))] if padding else []

    def documents(self, checkpoint_id: str) -> Iterator[tuple[str, bytes]]:
        """The table, and the pack's ``zarr.json``: to be written after the elements."""
        slots, (firsts, counts) = self._slots, np.array(self._keys, np.int64).reshape(-1, 2).T
        if count := int(counts.sum()):
            keys = np.arange(count) + (firsts - counts.cumsum() + counts).repeat(counts)
            edges = slots.first_crc[self._first : self._first + count + 1]
            rows = keys, slots.columns.offset[self._first : self._first + count], edges[1:] - edges[0]
            pack = self._pack_size, self._pack_chunk_size
            table = encode_table(checkpoint_id, self.number, rows, slots.crcs[edges[0] : edges[-1]], pack)
            yield from arrays.byte_array(arrays.table_name(self.number), table)
        if self._pack_size:
            yield arrays.byte_array_document(arrays.pack_name(self.number), self._pack_size, self._pack_chunk_size)


class Catalogue:
    """Builds the index, and the ``zarr.json`` of each tensor's array."""

    def __init__(self, names: Iterable[str]) -> None:
        self.array_names = arrays.array_names(names)
        self._index = Index(id="")
        self._positions: dict[tuple[int, bytes], int] = {}
        self._described: dict[tuple[ShardingSpec, Shape], tuple[int, dict[str, Any]]] = {}
        # Both have a number for each tile, and most tensors repeat them.
        self._writers: dict[tuple[int, ...], int] = {}
        self._tilings: dict[Tiling, int] = {}

    def _shared(self, known: list[T], item: T) -> int:
        position = self._positions.setdefault((id(known), msgspec.json.encode(item)), len(known))
        if position == len(known):
            known.append(item)
        return position

    def _describe(self, spec: ShardingSpec, shape: Shape) -> tuple[int, dict[str, Any]]:
        """The spec's position in the index, and what an array's attributes say of it."""
        if (spec, shape) not in self._described:
            document = (spec.compact(shape) if isinstance(spec, ListedShards) else spec).to_json()
            listed = spec.shard_count(shape) <= _MAX_LISTED_SHARDS
            attributes = {"shards": [shard.to_json() for shard in spec.split(shape)]} if listed else {"spec": document}
            self._described[spec, shape] = self._shared(self._index.specs, document), attributes
        return self._described[spec, shape]

    def add(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        spec: ShardingSpec,
        *,
        tiles: Shape | Tiling,
        writers: Iterable[int],
        unpadded_shape: Shape | None = None,
    ) -> int:
        """Record a tensor, and return its number.

        ``tiles`` is the chunk shape of its array, or the tiling in which it is packed. ``writers`` has each tile's.
        """
        index, writers = self._index, tuple(writers)
        if writers not in self._writers:
            self._writers[writers] = self._shared(index.writers, progressions(writers))
        spec_number, writers_number = self._describe(spec, shape)[0], self._writers[writers]
        record = TensorRecord(name, shape, dtype, spec_number, writers_number, unpadded_shape=unpadded_shape)
        if isinstance(tiles, tuple):
            record.array, record.chunk_shape = self.array_names[name], tiles
        else:
            if tiles not in self._tilings:
                self._tilings[tiles] = self._shared(index.tilings, TilingRecord.of(tiles))
            record.tiling = self._tilings[tiles]
        index.tensors.append(record)
        return len(index.tensors) - 1

    def documents(self, checkpoint_id: str, checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
        """All files but the writers', the root last. ``checkpoint`` gives aliases, paths, objects and assets."""
        attributes = {(number, shape): value for (_, shape), (number, value) in self._described.items()}
        for record in self._index.tensors:
            if record.chunk_shape is not None:
                described = {"name": record.name, **attributes[record.spec, record.shape]}
                document = arrays.array_document(record.shape, record.chunk_shape, dtype_named(record.dtype), described)
                yield f"{record.array}/{ROOT}", document

        extras = bytearray()

        def span(data: bytes) -> Span:
            extras.extend(data + b"\n")
            return Span(len(extras) - len(data) - 1, len(data), crc32(data))

        values = ((name, encoded_value(name, read())) for name, read in checkpoint.objects.items())
        index = msgspec.structs.replace(
            self._index,
            id=checkpoint_id,
            aliases=checkpoint.aliases,
            objects=[(name, span(msgspec.json.encode(value))) for name, value in values],
            assets={key: span(extent().read()) for key, extent in checkpoint.assets.items()},
            paths=nested_paths(checkpoint),
            notes=checkpoint.notes,
        )
        yield from arrays.byte_array(arrays.EXTRAS, bytes(extras))
        yield f"{RESERVED}/{ROOT}", arrays.GROUP
        yield ROOT, encode_root(index)
