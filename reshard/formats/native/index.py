"""The index in the root ``zarr.json``: all that a reader needs before it touches a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, groupby, pairwise
from math import prod
from typing import Annotated, Any

import msgspec
from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.notes import Notes, Positive
from reshard.checkpoint.paths import EntryPath
from reshard.errors import ReshardError, damaged, parsing
from reshard.sharding.box import Box, Shape
from reshard.sharding.tiling import Grid, Mosaic, Tiling, check_tile_count, tile
from reshard.storage.blob import Blob

VERSION = 1
ROOT = "zarr.json"
RESERVED = "_reshard"
BLOCK_SIZE = 1 << 20

Count = Annotated[int, msgspec.Meta(ge=0)]
Progression = tuple[int, int, int]  # first, step, count


class TensorRecord(msgspec.Struct, omit_defaults=True):
    name: str
    shape: Shape
    dtype: str
    spec: Count  # in Index.specs
    writers: Count  # in Index.writers
    array: str | None = None  # the zarr array that holds it, in chunks of chunk_shape; or else
    chunk_shape: tuple[Positive, ...] | None = None
    tiling: Count | None = None  # in Index.tilings: the tiles that lie in packs
    unpadded_shape: Shape | None = None

    def check(self) -> None:
        in_array = self.array is not None and self.chunk_shape is not None and len(self.chunk_shape) == len(self.shape)
        in_packs = self.array is None and self.chunk_shape is None
        unpadded = Box.whole(self.shape if self.unpadded_shape is None else self.unpadded_shape)
        if not (in_array if self.tiling is None else in_packs) or not unpadded.fits(self.shape):
            raise ValueError(f"the record of {self.name!r} contradicts itself")


class TilingRecord(msgspec.Struct, omit_defaults=True):
    grid: list[list[tuple[Positive, Positive]]] | None = None  # for each dim, runs of (length, count); or else
    boxes: list[tuple[Shape, Shape]] | None = None

    @staticmethod
    def of(tiling: Tiling) -> TilingRecord:
        if isinstance(tiling, Mosaic):
            return TilingRecord(boxes=[(box.offsets, box.lengths) for box in tiling])
        lengths = ([stop - start for start, stop in pairwise(cuts)] for cuts in tiling.cuts)
        return TilingRecord(grid=[[(length, len(list(run))) for length, run in groupby(dim)] for dim in lengths])

    def tiling(self, shape: Shape) -> Tiling:
        """Refuses tiles that do not cover ``shape`` exactly."""
        if self.grid is None:
            mosaic = Mosaic(tuple(Box(*box) for box in self.boxes or ()))
            if len(tile(shape, mosaic.tiles)[0]) != len(mosaic) or not all(box.fits(shape) for box in mosaic):
                raise ValueError("a tile is empty, or listed twice")
            return mosaic
        check_tile_count(prod(max(sum(count for _, count in dim), 1) for dim in self.grid))
        lengths = ((length for length, count in dim for _ in range(count)) for dim in self.grid)
        grid = Grid(tuple(tuple(accumulate(dim, initial=0)) for dim in lengths))
        if tuple(cuts[-1] for cuts in grid.cuts) != shape:
            raise ValueError("a grid does not fit its tensor")
        return grid


class Span(msgspec.Struct):
    """Some bytes of the ``extras`` array."""

    offset: int
    size: int
    crc32: int


class Index(msgspec.Struct):
    id: str  # random; the writers' tables repeat it, so that files of two checkpoints cannot mix
    block_size: Positive = BLOCK_SIZE
    tensors: list[TensorRecord] = []
    aliases: dict[str, str] = {}
    objects: list[tuple[str, Span]] = []
    assets: dict[str, Span] = {}
    paths: dict[str, EntryPath] = {}
    notes: Notes = msgspec.field(default_factory=Notes)
    # Shared by many tensors, so each is stored once.
    specs: list[dict[str, Any]] = []
    tilings: list[TilingRecord] = []
    writers: list[list[Progression]] = []  # the writer of each tile, in tile order


def progressions(numbers: Iterable[int]) -> list[Progression]:
    """
    >>> progressions([0, 2, 4, 1, 3, 5])
    [(0, 2, 3), (1, 2, 3)]
    """
    runs: list[Progression] = []
    for number in numbers:
        first, step, count = runs[-1] if runs else (0, 0, 0)
        if count == 1 or (count and number == first + step * count):
            runs[-1] = (first, (number - first) // count, count + 1)
        else:
            runs.append((number, 0, 1))
    return runs


def _checksum(index: Any) -> int:
    """Over a canonical form, since zarr libraries rewrite the file when a user adds an attribute."""
    return crc32(msgspec.json.encode(index, order="sorted"))


def encode_root(index: Index) -> bytes:
    plain = msgspec.to_builtins(index, str_keys=True)
    attributes = {"reshard": {"version": VERSION, "crc32": _checksum(plain), "index": plain}}
    return msgspec.json.encode({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def decode_root(blob: Blob) -> Index:
    with parsing(blob.name, "the index of a reshard checkpoint"):
        root = msgspec.json.decode(blob.read())["attributes"]["reshard"]
        if root["version"] > VERSION:
            raise ReshardError(
                f"{blob.name} has format version {root['version']}, and this reshard reads up to {VERSION}. "
                "Upgrade reshard."
            )
        if root["version"] != VERSION or root["crc32"] != _checksum(root["index"]):
            raise damaged(blob.name, "fails its checksum")
        index = msgspec.convert(root["index"], Index, str_keys=True)
        for record in index.tensors:
            record.check()
        return index
