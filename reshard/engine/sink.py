"""Where tensors go: into the slots of a format's files, into memory, or to a function."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError
from reshard.sharding.box import Box, Shape
from reshard.sharding.tiling import Grid, Mosaic, Tiling, tile
from reshard.storage.blob import split_range
from reshard.storage.ranges import Column

Consumer = Callable[[Box, Array], object]  # threads call it with different boxes at once, and the bits in them


class SlotBoxes(NamedTuple):
    """Boxes that cover a tensor exactly, though some may repeat another, or be empty."""

    boxes: Sequence[Box] | Tiling
    numels: Column
    tiling: Tiling
    holders: Column | None  # a row for each tile: the positions of its boxes, then -1. None if each tile is its box


@lru_cache(maxsize=256)
def slot_boxes(shape: Shape, boxes: tuple[Box, ...] | Tiling) -> SlotBoxes:
    """Raises ``CoverageError``."""
    if isinstance(boxes, Grid):
        numels = reduce(np.multiply.outer, map(np.diff, boxes.cuts), np.ones(1, np.int64)).ravel()
        return SlotBoxes(boxes, numels, boxes, None)
    numels = np.array([box.numel for box in boxes], np.int64)
    if isinstance(boxes, Mosaic):
        return SlotBoxes(boxes, numels, boxes, None)
    tiling, positions = tile(shape, boxes)
    holders = np.full((len(positions), max(map(len, positions), default=1)), -1)
    for row, held in zip(holders, positions, strict=True):
        row[: len(held)] = held
    return SlotBoxes(boxes, numels, tiling, None if np.array_equal(holders.T, [range(len(boxes))]) else holders)


class Slots(NamedTuple):
    """The rows of a slot table from ``first`` on."""

    first: int
    over: SlotBoxes


class Transfer(NamedTuple):
    """One tensor of a plan, and where its elements go."""

    name: str
    tensor: Tensor
    into: Slots | Array | Consumer | None  # an array of its shape, of bits; None if it is only to be read


class Frame(NamedTuple):
    """What stands around a slot's elements. Their CRC-32 goes between each two parts of the tail."""

    head: bytes = b""
    tail: tuple[bytes, ...] = ()

    def ending(self, crc: int) -> bytes:
        return crc.to_bytes(4, "little").join(self.tail)


class SlotColumns(NamedTuple):
    file: Column
    offset: Column
    size: Column
    frame: Column


class SlotTable:
    """A slot holds a box of a tensor, row-major, from some offset of a file. Add them all before asking for any."""

    def __init__(self, block_size: int = 1 << 62) -> None:
        """There is a CRC for each block of each slot."""
        self.block_size = block_size
        self.transfers: list[Transfer] = []
        self.files: dict[str, int] = {}
        self.frames: dict[Frame, int] = {Frame(): 0}
        self.chunk_sizes: dict[str, int] = {}  # of the files that are stored in chunks: key.0, key.1, ...
        self._columns = [bytearray() for _ in SlotColumns._fields]
        self.count = 0

    def file(self, key: str) -> int:
        return self.files.setdefault(key, len(self.files))

    def frame(self, frame: Frame) -> int:
        return self.frames.setdefault(frame, len(self.frames))

    def add(
        self,
        name: str,
        tensor: Tensor,
        boxes: SlotBoxes,
        files: Sequence[int] | Column,
        offsets: Sequence[int] | Column,
        frames: Sequence[int] | Column | None = None,
    ) -> None:
        self.transfers.append(Transfer(name, tensor, Slots(self.count, boxes)))
        sizes = boxes.numels * tensor.dtype.itemsize
        frames = np.zeros_like(sizes) if frames is None else frames
        for column, values in zip(self._columns, (files, offsets, sizes, frames), strict=True):
            column += np.asarray(values, np.int64).tobytes()
        self.count += len(sizes)

    def add_whole(self, name: str, tensor: Tensor, key: str, offset: int, frame: Frame | None = None) -> None:
        boxes = slot_boxes(tensor.shape, (tensor.box,))
        self.add(name, tensor, boxes, [self.file(key)], [offset], frame and [self.frame(frame)])

    def add_files(self, name: str, tensor: Tensor, tiling: Tiling, keys: Sequence[str]) -> None:
        """Each tile as a file of its own."""
        self.add(name, tensor, slot_boxes(tensor.shape, tiling), list(map(self.file, keys)), [0] * len(keys))

    @cached_property
    def columns(self) -> SlotColumns:
        return SlotColumns(*(np.frombuffer(column, np.int64) for column in self._columns))

    @cached_property
    def first_crc(self) -> Column:
        """Of each slot, and of the one that would follow the last."""
        return np.append(0, -(-self.columns.size // self.block_size)).cumsum()

    @cached_property
    def crcs(self) -> np.ndarray:
        """Known once the slots are written."""
        return np.zeros(self.first_crc[-1], "<u4")

    def identity(self) -> bytes:
        """A hash of which box goes where, and in what frame."""
        kinds: dict[int, bytes] = {}
        digest = hashlib.sha256(ascii((self.files, self.frames, self.chunk_sizes, self.block_size)).encode())
        for _, _, into in self.transfers:
            assert isinstance(into, Slots)
            if id(into.over) not in kinds:
                kinds[id(into.over)] = hashlib.sha256(repr(into.over.boxes).encode()).digest()
            digest.update(kinds[id(into.over)])
        for column in self.columns:
            digest.update(column.data)
        return digest.digest()

    def places(self, key: str, offset: int, size: int) -> list[tuple[str, int, int]]:
        """The stored file, the offset and the length of each part of a range."""
        if not (chunk_size := self.chunk_sizes.get(key)):
            return [(key, offset, size)]
        return [(f"{key}.{number}", start, length) for number, start, length in split_range(offset, size, chunk_size)]


class FilePart(NamedTuple):
    """Bytes other than elements, in a file that holds elements."""

    key: str
    offset: int
    data: bytes


@dataclass(frozen=True)
class Sink:
    """Everything that a target will hold. Making one writes nothing.

    ``footers`` and ``documents`` may hold the slots' checksums, so they are written after the elements.
    ``documents`` is also called once before, for their sizes.
    """

    slots: SlotTable
    sizes: Mapping[str, int]  # of the files that slots and parts fill; "" is a target that is one file
    headers: Sequence[FilePart] = ()
    footers: Sequence[tuple[str, Callable[[], FilePart]]] = ()  # each with its file
    documents: Callable[[], Iterable[tuple[str, bytes]]] = tuple  # whole small files; the last completes the target

    def __post_init__(self) -> None:
        for key in self.sizes:
            check_inside(key)


def check_inside(key: str) -> None:
    """A format may name its files after entries, and those names come from the source."""
    if key.startswith("/") or (".." in key and ".." in key.split("/")):
        raise ReshardError(f"The file {key!r} would lie outside the target. Give its entry another name with --rename.")
