"""Plans torch.save archives of nested values, without torch. The engine then streams the tensors into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.tensor import Tensor, crop
from reshard.engine.sink import FilePart, Frame, Sink, SlotTable, slot_boxes
from reshard.formats.pytorch.pickles.repickle import dump_inert
from reshard.formats.pytorch.saved.tensors import Storage, storage_id, storage_kind, tensor_node
from reshard.formats.pytorch.saved.values import value_node
from reshard.formats.pytorch.saved.zip_layout import ZipLayout
from reshard.sharding.box import Box, Shape
from reshard.sharding.tiling import CoverageError


class TensorPart(NamedTuple):
    """A box of a tensor, to be saved as a tensor. Parts that together cover their tensor read it only once."""

    tensor: Tensor
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.tensor.dtype.itemsize


@dataclass(slots=True)
class _Place:
    box: Box
    key: str
    offset: int
    frame: Frame
    slot: int = -1  # known once all places of its tensor are


class ArchiveWriter:
    """Collects archives in any number of files.

    A value may hold lazy tensors and ``TensorPart``s, the values of object entries, and inert nodes, also ones read
    from another file. A tensor that it holds twice is stored once, and so stays tied. ``RankValues`` become a list.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """``tensors`` gives the names for messages."""
        self._names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
        self.slots, self.sizes = SlotTable(), dict[str, int]()
        self._places: dict[Tensor, list[_Place]] = {}
        self.headers: list[FilePart] = []
        self._directories: list[tuple[str, Callable[[], FilePart]]] = []

    def add(self, key: str, value: object) -> tuple[int, int]:
        """Plan an archive at the end of the file ``key``. Returns its offset and its length."""
        if isinstance(value, TensorPart):
            layout, parts = shard_layout(value.box.lengths, value.tensor.dtype), [value]
        else:
            pickling = _Pickling()
            pickled, parts = dump_inert(value, pickling.translate), pickling.parts
            layout = ZipLayout(pickled, [part.nbytes for part in parts])
        offset = self.sizes.get(key, 0)
        self.sizes[key] = offset + layout.size
        if not any(part.nbytes for part in parts):
            self.headers.append(FilePart(key, offset, layout.filled([b""] * len(parts))))
        elif len(parts) == 1:  # all of it is written along with its elements
            self._place(parts[0], key, offset + layout.storages[0].start, whole_frame(layout))
        else:
            self._add_entries(key, offset, layout, parts)
        return offset, layout.size

    def _add_entries(self, key: str, offset: int, layout: ZipLayout, parts: list[TensorPart]) -> None:
        self.headers.append(FilePart(key, offset, layout.head))
        places: list[_Place | None] = []
        for entry, part in zip(layout.storages, parts, strict=True):
            descriptor = entry.descriptor(0)
            self.headers.append(FilePart(key, offset + entry.offset, entry.header + descriptor * (not entry.size)))
            frame = Frame(tail=(descriptor[:4], descriptor[8:]))
            places.append(self._place(part, key, offset + entry.start, frame) if entry.size else None)

        def directory() -> FilePart:
            crcs = (int(self.slots.crcs[self.slots.first_crc[place.slot]]) if place else 0 for place in places)
            return FilePart(key, offset + layout.directory_offset, layout.directory(crcs))

        self._directories.append((key, directory))

    def _place(self, part: TensorPart, key: str, offset: int, frame: Frame) -> _Place:
        self._places.setdefault(part.tensor, []).append(place := _Place(part.box, key, offset, frame))
        return place

    def sink(self, documents: Callable[[], Iterable[tuple[str, bytes]]] = tuple) -> Sink:
        slots = self.slots
        for tensor, places in self._places.items():
            name = self._names.get(tensor, getattr(tensor, "name", f"for {places[0].key or 'the target'}"))
            for number, place in enumerate(places, slots.count):
                place.slot = number
            try:
                boxes = slot_boxes(tensor.shape, tuple(place.box for place in places))
            except CoverageError:
                for place in places:
                    slots.add_whole(name, crop(tensor, place.box), place.key, place.offset, place.frame)
            else:
                files, frames = [slots.file(p.key) for p in places], [slots.frame(p.frame) for p in places]
                slots.add(name, tensor, boxes, files, [place.offset for place in places], frames)
        return Sink(slots, self.sizes, self.headers, self._directories, documents)


@lru_cache(maxsize=256)
def whole_frame(layout: ZipLayout) -> Frame:
    """All of an archive with one storage, but its elements."""
    return Frame(layout.head + layout.storages[0].header, layout.tail())


def _dense_node(number: int, shape: Shape, dtype: DType) -> object:
    return tensor_node(storage_id(number, *storage_kind(prod(shape), dtype)), shape, dtype)


@lru_cache(maxsize=256)
def shard_layout(shape: Shape, dtype: DType) -> ZipLayout:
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
            content = StoredArray(extent, byte, (extent.size,))
            self.parts.append(TensorPart(content, content.box))
            return storage_id(len(self.parts) - 1, value.kind, value.count)
        return value_node(value)
