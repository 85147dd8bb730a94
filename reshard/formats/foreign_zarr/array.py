"""One zarr array as a lazy tensor. Its tiles are its chunks or, if it is sharded, the chunks inside its shards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from operator import floordiv
from typing import Literal

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.shards import StoredArray, repeated
from reshard.checkpoint.stored import StoredTensor
from reshard.checkpoint.tensor import Tensor, check_shape
from reshard.errors import DamagedError, damaged
from reshard.formats.compression.decoded import Decoded
from reshard.formats.foreign_zarr.codecs import WholeChunk, ZstdChunk, fill_value
from reshard.formats.foreign_zarr.metadata import ArrayMetadata, ChunkTable
from reshard.formats.unsupported import UnsupportedError
from reshard.sharding.box import Shape, ceil_div, row_major_strides
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards, ShardingSpec, unsharded
from reshard.sharding.tiling import MAX_TILES, Grid
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder

_ABSENT = (1 << 64) - 1  # as both offset and size in a shard's index
_FILL_ADVICE = (
    "If its writer left out chunks that hold only the fill value, as zarr does by default, add --missing-chunks fill. "
    "Otherwise, copy it again from where the checkpoint was saved."
)


@dataclass(frozen=True)
class Store:
    """Where some arrays are kept."""

    name: str
    get: Callable[[str], Extent | None]  # the value of a key; None only if the store has no such key
    missing_chunks: Literal["error", "fill", "lost"]  # lost: its writer stores them all, so the user has no say


def file_in(folder: Folder, key: str) -> Extent | None:
    """``Store.get`` for a store that is a folder."""
    blob = folder.file(key)
    try:
        return Extent.whole(blob)
    except DamagedError:
        return None


class ZarrTensor(StoredTensor):
    def __init__(
        self, name: str, metadata: ArrayMetadata, store: Store, prefix: str, spec: ShardingSpec | None = None
    ) -> None:
        """``prefix`` starts the array's keys. Without a ``spec``, each of its files counts as a shard."""
        super().__init__(name, metadata.shape, metadata.dtype)
        check_shape(name, metadata.file_shape, metadata.dtype)
        self._metadata, self._store, self._prefix, self._spec = metadata, store, prefix, spec
        self._indexes: dict[tuple[str, int, int], Array] = {}
        counts = tuple(map(ceil_div, metadata.shape, metadata.chunk_shape))
        if prod(filter(None, counts)) > MAX_TILES:
            raise UnsupportedError(
                f"Tensor {name!r} in {store.name} has more than {MAX_TILES:,} chunks. Leave it out with --exclude."
            )
        self.storage = ", ".join(("sharded", *metadata.codecs) if metadata.sharding else metadata.codecs) or None

    @cached_property
    def tiling(self) -> Grid:
        return Grid.regular(self.shape, self._metadata.chunk_shape)

    @property
    def spec(self) -> ShardingSpec:
        if self._spec is None:
            shards = [ShardMetadata(*box) for box in Grid.regular(self.shape, self._metadata.file_shape)]
            self._spec = ListedShards(shards) if shards else unsharded(self.shape)
        return self._spec

    def locate(self, number: int) -> Tensor:
        metadata, corner = self._metadata, self.tiling[number].offsets
        key = self._prefix + metadata.key(tuple(map(floordiv, corner, metadata.file_shape)))
        if (encoded := self._store.get(key)) is None:
            return self._missing(key, "is missing")
        shard_shape = metadata.file_shape
        for shard in metadata.sharding:
            inner = shard.inner_shape
            if (place := (key, encoded.start, encoded.size)) not in self._indexes:
                counts = tuple(shard_shape[dim] // inner[dim] for dim in shard.order)
                self._indexes[place] = _read_index(encoded, shard, counts)
            position = tuple(corner[dim] % shard_shape[dim] // inner[dim] for dim in shard.order)
            offset, size = self._indexes[place][position].tolist()
            if offset == size == _ABSENT:
                return self._missing(key, f"lacks its inner chunk {list(position)}")
            if offset + size > encoded.size:
                raise damaged(encoded.blob.name, "is cut short: its index lists a chunk that lies outside it")
            encoded, shard_shape = Extent(encoded.blob, encoded.start + offset, size), inner
        return StoredArray(self._decoded(encoded), self.dtype, metadata.chunk_shape, strides=self._strides)

    @cached_property
    def _strides(self) -> Shape:
        order = self._metadata.order
        strides = row_major_strides([self._metadata.chunk_shape[dim] for dim in order], self.dtype.itemsize)
        return tuple(stride for _, stride in sorted(zip(order, strides, strict=True)))

    def _decoded(self, encoded: Extent) -> Extent:
        metadata, size = self._metadata, self._metadata.chunk_size
        if not metadata.codecs:
            if encoded.size != size:
                raise damaged(encoded.blob.name, f"has {encoded.size:,} bytes, but a chunk of its array has {size:,}")
            return encoded
        decoder = ZstdChunk if metadata.codecs == ("zstd",) else WholeChunk
        return Extent.whole(Decoded(encoded, partial(decoder, metadata), size, decoding=self._decoding))

    @cached_property
    def _decoding(self) -> str:
        return ascii((self._metadata.encoding, self._metadata.chunk_shape, self._metadata.order))

    def _missing(self, key: str, problem: str) -> Tensor:
        file = f"{self._store.name}/{key}"
        if self._store.missing_chunks == "lost":
            raise damaged(file, f"{problem}, and its writer says that every chunk was stored")
        if self._store.missing_chunks == "error":
            raise DamagedError(f"{file} {problem}. {_FILL_ADVICE}", file)
        return self._fill

    @cached_property
    def _fill(self) -> Tensor:
        value = fill_value(self._metadata, f"{self._store.name}/{self._prefix}")
        return repeated(value.tobytes(), self.dtype, self._metadata.chunk_shape)


def _read_index(shard: Extent, index: ChunkTable, counts: Shape) -> Array:
    """The offset and size of each inner chunk."""
    table_size = 16 * prod(counts)
    index_size = table_size + 4 * index.has_crc
    if shard.size < index_size:
        raise damaged(shard.blob.name, "is cut short: it has no room for its shard index")
    data = shard.blob.read(shard.start + (shard.size - index_size if index.at_end else 0), index_size)
    if index.has_crc:
        import google_crc32c

        if google_crc32c.value(data[:table_size]) != int.from_bytes(data[table_size:], "little"):
            raise damaged(shard.blob.name, "fails the checksum of its shard index")
    return np.frombuffer(data, index.dtype, table_size // 8).reshape(*counts, 2)
