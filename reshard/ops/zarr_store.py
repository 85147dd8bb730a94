"""``reshard.zarr_store``: any checkpoint as a read-only zarr group of whole arrays."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from math import prod
from operator import mul
from typing import Any, NamedTuple, Unpack

import numpy as np
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from reshard.checkpoint.tensor import Tensor, crop
from reshard.endpoints.reading import ReadOptions, anchored_reading, read_checkpoint
from reshard.engine.arrays import read_unchecked
from reshard.engine.budget import Budget
from reshard.engine.checksums import BlockKey
from reshard.engine.cuts import flat_bytes
from reshard.engine.plan import Plan
from reshard.engine.sink import Transfer
from reshard.engine.workers import Workers
from reshard.errors import DamagedError, changed
from reshard.formats.native import arrays
from reshard.formats.native.index import ROOT
from reshard.formats.native.zarr_dtypes import register_zarr_dtypes
from reshard.sharding.box import Box, Shape, ceil_div
from reshard.storage.blob import Bytes
from reshard.storage.places import PathLike, anchored

MAX_CHUNK_BYTES = 4 << 20


class _Array(NamedTuple):
    name: str
    tensor: Tensor
    chunk_shape: Shape

    @staticmethod
    def of(name: str, tensor: Tensor) -> _Array:
        """A chunk is a band: one run of bytes in each of the shards under it."""
        shape = tuple(max(length, 1) for length in tensor.shape)
        band = next(Box.whole(shape).bands(MAX_CHUNK_BYTES // tensor.dtype.itemsize))
        return _Array(name, tensor, tuple(map(arrays.even_chunk_size, shape, band.lengths)))

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.tensor.shape, self.chunk_shape))

    def document(self) -> bytes:
        return arrays.array_document(self.tensor.shape, self.chunk_shape, self.tensor.dtype, {"name": self.name}, "/")

    def chunk(self, key: str) -> Box | None:
        """The box of the chunk with a key such as ``c/3/0``, if there is one."""
        first, *numbers = key.split("/")
        if first != "c" or len(numbers) != len(self.chunk_shape) or not all(map(str.isdecimal, numbers)):
            return None
        offsets = tuple(map(mul, map(int, numbers), self.chunk_shape))
        return Box(offsets, self.chunk_shape).intersect(self.tensor.box)


class CheckpointStore(Store):
    supports_writes = False
    supports_partial_writes = False  # zarr 3.1.0 asks for this and for set_partial_values
    supports_deletes = False
    supports_listing = True

    def __init__(self, path: PathLike, reading: ReadOptions, identity: str | None = None) -> None:
        super().__init__(read_only=True)
        register_zarr_dtypes()
        checkpoint = read_checkpoint(path, reading)
        self._path, self._reading = anchored(path), anchored_reading(reading)
        tensors, self._id = checkpoint.tensors, checkpoint.id
        self._arrays = {array: _Array.of(name, tensors[name]) for name, array in arrays.array_names(tensors).items()}
        self._checked: set[BlockKey] = set()
        self._checking = threading.Lock()
        if identity and identity != self._identity:
            raise changed(path)

    @cached_property
    def _identity(self) -> str:
        """A few elements tell which version of the checkpoint this is, and cost little however many shards it has."""
        tensors = [array.tensor for array in self._arrays.values() if array.tensor.box.numel]
        samples = []
        for tensor in [] if self._id else tensors[:: len(tensors) // 8 + 1]:
            with suppress(DamagedError):  # that is for whoever reads it to hear
                samples.append(Plan([Transfer("", crop(tensor, next(tensor.box.bands(1))), None)]).fingerprint)
        return f"{self._id} {samples}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointStore) and (self._path, self._reading) == (other._path, other._reading)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process opens the checkpoint for itself, and must find the same one."""
        return CheckpointStore, (self._path, self._reading, self._identity)

    def __repr__(self) -> str:
        return f"reshard.zarr_store({str(self._path)!r})"

    def _find(self, key: str) -> bytes | tuple[_Array, Box] | None:
        """A document, or the chunk to read."""
        if key == ROOT:
            return arrays.GROUP
        name, _, rest = key.partition("/")
        if (array := self._arrays.get(name)) is None:
            return None
        if rest == ROOT:
            return array.document()
        box = array.chunk(rest)
        return None if box is None else (array, box)

    def _read(self, array: _Array, box: Box) -> Bytes:
        chunk = np.zeros(array.chunk_shape, array.tensor.dtype.numpy)
        workers = Workers(Budget(threads=1, band_bytes=MAX_CHUNK_BYTES))  # zarr asks for many chunks at once
        blocks = read_unchecked(array.name, crop(array.tensor, box), chunk[box.within(box).slices], workers)
        # One checksum may cover a whole shard. The first chunk to touch it reads the rest, and the others need not.
        for block in blocks:
            with self._checking:
                if block.key not in self._checked:
                    workers.settle([block])
                    self._checked.add(block.key)
        return flat_bytes(chunk)

    async def _read_in_thread(self, array: _Array, box: Box) -> Bytes:
        # Not in the event loop's own pool: where zarr has to decode the source, it needs a free thread there.
        pool = ThreadPoolExecutor(1)
        try:
            return await asyncio.wrap_future(pool.submit(self._read, array, box))
        finally:
            pool.shutdown(wait=False)

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if (found := self._find(key)) is None:
            return None
        data = np.frombuffer(found, np.uint8) if isinstance(found, bytes) else await self._read_in_thread(*found)
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data[_part(byte_range, len(data))].data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._find(key) is not None

    async def getsize(self, key: str) -> int:
        if (found := self._find(key)) is None:
            raise FileNotFoundError(key)
        return len(found) if isinstance(found, bytes) else prod(found[0].chunk_shape) * found[0].tensor.dtype.itemsize

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def set_partial_values(self, key_start_values: object) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def _keys(self, prefix: str) -> Iterator[str]:
        if ROOT.startswith(prefix):
            yield ROOT
        first, slash, _ = prefix.partition("/")
        names = [first] if slash else [name for name in self._arrays if name.startswith(first)]
        for name in filter(self._arrays.__contains__, names):
            chunks = map(
                partial(arrays.chunk_key, name, separator="/"), product(*map(range, self._arrays[name].counts))
            )
            yield from (key for key in (f"{name}/{ROOT}", *chunks) if key.startswith(prefix))

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._keys(prefix):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        if folder := prefix.strip("/"):
            names = dict.fromkeys(key[len(folder) + 1 :].partition("/")[0] for key in self._keys(f"{folder}/"))
        else:
            names = dict.fromkeys((ROOT, *self._arrays))
        for name in names:
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _part(request: ByteRequest | None, size: int) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(request.offset if isinstance(request, OffsetByteRequest) else max(size - request.suffix, 0), None)


def zarr_store(path: PathLike, **reading: Unpack[ReadOptions]) -> Store:
    """A checkpoint of any format, for ``zarr.open_group(reshard.zarr_store(path), mode="r")``.

    Each tensor is one array, in chunks of at most 4 MiB that are read and checked when zarr asks for them.
    """
    return CheckpointStore(path, reading)
