"""Plans torch.save archives of nested values, without torch. The engine then streams the tensors into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.checkpoint.pieces import stored
from reshard.checkpoint.tensor import Tensor, WholeTensor
from reshard.engine.checksums import Digest
from reshard.engine.jobs import Slot, Transfer
from reshard.formats.base import Part, Sink
from reshard.formats.pytorch.pickles.repickle import dump_inert
from reshard.formats.pytorch.saved.tensors import Storage, storage_id, storage_kind, tensor_node
from reshard.formats.pytorch.saved.values import value_node
from reshard.formats.pytorch.saved.zip_layout import Entry, ZipLayout
from reshard.sharding.box import Box, Shape
from reshard.sharding.tiling import CoverageError, tile
from reshard.transforms.views import crop

_INNER = "in an object entry"


class TensorPart(NamedTuple):
    """A box of a tensor, to be saved as a tensor. Parts that together cover their tensor read it only once."""

    tensor: Tensor
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.tensor.dtype.itemsize


class ArchiveWriter:
    """Collects archives in any number of files.

    A value may hold lazy tensors and ``TensorPart``s, the values of object entries, and inert nodes, also ones read
    from another file. A tensor that it holds twice is stored once, and so stays tied. ``RankValues`` become a list.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """``tensors`` gives the names for messages."""
        self._names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
        self._sizes: dict[str, int] = {}
        self._slots: dict[Tensor, list[Slot]] = {}
        self._headers: list[Part] = []
        self._directories: list[Callable[[], Part]] = []

    def add(self, key: str, value: object) -> tuple[int, int]:
        """Plan an archive at the end of the file ``key``. Returns its offset and its length."""
        if isinstance(value, TensorPart):
            layout, parts = _shard_layout(value.box.lengths, value.tensor.dtype), [value]
        else:
            pickling = _Pickling()
            pickled, parts = dump_inert(value, pickling.translate), pickling.parts
            layout = ZipLayout(pickled, [part.nbytes for part in parts])
        offset = self._sizes.get(key, 0)
        self._sizes[key] = offset + layout.size
        if not any(part.nbytes for part in parts):
            self._headers.append(Part(key, offset, layout.filled([b""] * len(parts))))
        elif len(parts) == 1:  # as each of DCP's many items is: all of it is written along with its elements
            [entry] = layout.storages
            self._add_slot(parts[0], key, offset + entry.start, partial(_whole_tail, layout), _whole_head(layout))
        else:
            self._add_entries(key, offset, layout, parts)
        return offset, layout.size

    def _add_entries(self, key: str, offset: int, layout: ZipLayout, parts: list[TensorPart]) -> None:
        self._headers.append(Part(key, offset, layout.head))
        digests: list[Digest | None] = []
        for entry, part in zip(layout.storages, parts, strict=True):
            header = entry.header if entry.size else entry.header + entry.descriptor(0)
            self._headers.append(Part(key, offset + entry.offset, header))
            trailer = partial(_descriptor, entry)
            digests.append(self._add_slot(part, key, offset + entry.start, trailer) if entry.size else None)

        def directory() -> Part:
            crcs = (digest.crcs[0] if digest else 0 for digest in digests)
            return Part(key, offset + layout.directory_offset, layout.directory(crcs))

        self._directories.append(directory)

    def _add_slot(
        self, part: TensorPart, key: str, offset: int, trailer: Callable[[Digest], bytes], header: bytes = b""
    ) -> Digest:
        digest = Digest(part.nbytes)
        self._slots.setdefault(part.tensor, []).append(Slot(part.box, key, offset, digest, trailer, header=header))
        return digest

    def _transfers(self) -> Iterator[Transfer]:
        for tensor, slots in self._slots.items():
            name = self._names.get(tensor, getattr(tensor, "name", f"for {slots[0].key or 'the target'}"))
            try:
                tile(tensor.shape, tuple(slot.box for slot in slots))
            except CoverageError:
                for slot in slots:
                    yield Transfer(name, crop(tensor, slot.box), [replace(slot, box=Box.whole(slot.box.lengths))])
            else:
                yield Transfer(name, tensor, slots)

    def sink(self, documents: Callable[[], Iterable[tuple[str, bytes]]] = tuple) -> Sink:
        def footers() -> Iterator[Part]:
            return (directory() for directory in self._directories)

        return Sink(list(self._transfers()), self._sizes, self._headers, footers, documents)


def _descriptor(entry: Entry, digest: Digest) -> bytes:
    return entry.descriptor(digest.crcs[0])


@lru_cache(maxsize=256)
def _whole_head(layout: ZipLayout) -> bytes:
    return layout.head + layout.storages[0].header


def _whole_tail(layout: ZipLayout, digest: Digest) -> bytes:
    return layout.storages[0].descriptor(digest.crcs[0]) + layout.directory(digest.crcs)


def _dense_node(number: int, shape: Shape, dtype: DType) -> object:
    return tensor_node(storage_id(number, *storage_kind(prod(shape), dtype)), shape, dtype)


@lru_cache(maxsize=256)
def _shard_layout(shape: Shape, dtype: DType) -> ZipLayout:
    return ZipLayout(dump_inert(_dense_node(0, shape, dtype)), [prod(shape) * dtype.itemsize])


class _Pickling:
    """Translates one value for ``dump_inert``, and collects what fills its storages."""

    def __init__(self) -> None:
        self.parts: list[TensorPart] = []
        self._nodes: dict[TensorPart, object] = {}

    def translate(self, value: Any) -> object:
        if isinstance(value, TensorPart):
            if value not in self._nodes:
                self._nodes[value] = _dense_node(len(self.parts), value.box.lengths, value.tensor.dtype)
                self.parts.append(value)
            return self._nodes[value]
        if isinstance(value, Tensor):
            return TensorPart(value, value.box)
        if isinstance(value, Storage):
            extent, byte = value.locate(), DTYPES["uint8"]
            content = WholeTensor(_INNER, (extent.size,), byte, lambda: stored(extent, byte, (extent.size,)))
            self.parts.append(TensorPart(content, content.box))
            return storage_id(len(self.parts) - 1, value.kind, value.count)
        return value_node(value)
