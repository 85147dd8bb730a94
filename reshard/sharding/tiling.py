"""A tiling is a numbered set of boxes that hold each element of a tensor exactly once.

It finds the tiles under a box without looking at the others, which keeps planning linear in the number of shards.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, product
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape, ceil_div, row_major_strides

MAX_TILES = 1 << 22


def check_tile_count(count: int) -> None:
    if count > MAX_TILES:
        raise InvalidError(f"A tensor has {count:,} chunks or shards, and the limit is {MAX_TILES:,}. Use larger ones.")


class CoverageError(InvalidError):
    """Boxes that do not tile a tensor. The message continues a sentence that starts with the tensor."""


class Lattice(NamedTuple):
    """Like tiles that lie side by side under a box, each sharing a like part with it."""

    tiles: NDArray[np.int64]  # their numbers, in row-major order
    counts: Shape  # of tiles along each dim
    tile_shape: Shape
    part: Box  # of each tile, in the tile's coordinates
    offsets: Shape  # of the first part, in the box's coordinates


@dataclass(frozen=True)
class Grid:
    """Tiles between cuts that run through the whole tensor, numbered in row-major order."""

    cuts: tuple[Shape, ...]  # per dim, rising from 0 to the dim's length

    @staticmethod
    @lru_cache(maxsize=256)
    def regular(shape: Shape, tile_shape: Shape) -> Grid:
        check_tile_count(prod(max(ceil_div(size, step), 1) for size, step in zip(shape, tile_shape, strict=True)))
        return Grid(tuple((*range(0, size, step), size) for size, step in zip(shape, tile_shape, strict=True)))

    @staticmethod
    @lru_cache(maxsize=256)
    def whole(shape: Shape) -> Grid:
        return Grid(tuple((0, size) if size else (0,) for size in shape))

    @cached_property
    def counts(self) -> Shape:
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    @cached_property
    def _strides(self) -> Shape:
        return row_major_strides(self.counts)

    @cached_property
    def _hash(self) -> int:
        return hash(self.cuts)

    def __hash__(self) -> int:
        return self._hash

    def __len__(self) -> int:
        return prod(self.counts)

    def position(self, number: int) -> Shape:
        return tuple([number // stride % count for stride, count in zip(self._strides, self.counts, strict=True)])

    def __getitem__(self, number: int) -> Box:
        position = list(zip(self.cuts, self.position(number), strict=True))
        return Box(tuple([cuts[i] for cuts, i in position]), tuple([cuts[i + 1] - cuts[i] for cuts, i in position]))

    def __iter__(self) -> Iterator[Box]:
        return (tile for _, tile in self.under(Box.whole([cuts[-1] for cuts in self.cuts])))

    def under(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The number and box of each tile that shares elements with ``box``."""
        if not self.cuts:
            yield 0, box
        elif box.numel:
            per_dim = [
                [
                    (i * stride, cuts[i], cuts[i + 1] - cuts[i])
                    for i in range(bisect_right(cuts, offset) - 1, bisect_left(cuts, offset + length))
                ]
                for cuts, stride, offset, length in zip(self.cuts, self._strides, *box, strict=True)
            ]
            for ranges in product(*per_dim):
                numbers, offsets, lengths = zip(*ranges, strict=True)
                yield sum(numbers), Box(offsets, lengths)

    def lattices(self, box: Box) -> Iterator[Lattice]:
        """What a box with elements shares with the tiles. However many they are, even cuts give only a few."""
        for rows in product(*map(_rows_under, self.cuts, *box)):
            firsts, counts, tile_shape, corner, lengths, offsets = zip(*rows, strict=True) if rows else [()] * 6
            tiles = np.array([sum(map(mul, firsts, self._strides))], np.int64)
            for count, stride in zip(counts, self._strides, strict=True):
                if count > 1:
                    tiles = np.add.outer(tiles, np.arange(count) * stride).ravel()
            yield Lattice(tiles, counts, tile_shape, Box(corner, lengths), offsets)


def _rows_under(cuts: Shape, offset: int, length: int) -> Iterator[Shape]:
    """One dim of each lattice: its first tile, their count and length, and the corner, length and place of a part."""

    def part(i: int) -> Shape:
        start = max(cuts[i], offset)
        return cuts[i + 1] - cuts[i], start - cuts[i], min(cuts[i + 1], offset + length) - start

    for alike, tiles in groupby(range(bisect_right(cuts, offset) - 1, bisect_left(cuts, offset + length)), part):
        first, *others = tiles
        yield first, 1 + len(others), *alike, max(cuts[first] - offset, 0)


@dataclass(frozen=True)
class Mosaic:
    """Tiles that form no grid, searched through a tree of bounding boxes."""

    tiles: tuple[Box, ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.tiles)

    def __hash__(self) -> int:
        return self._hash

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, number: int) -> Box:
        return self.tiles[number]

    def __iter__(self) -> Iterator[Box]:
        return iter(self.tiles)

    @cached_property
    def _tree(self) -> _Node:
        return _build_tree(list(enumerate(self.tiles)))

    def under(self, box: Box) -> Iterator[tuple[int, Box]]:
        pending = [self._tree] if self.tiles else []
        while pending:
            bounds, content = pending.pop()
            if bounds.intersect(box) is None:
                continue
            if isinstance(content, int):
                yield content, bounds
            else:
                pending += reversed(content)

    def lattices(self, box: Box) -> Iterator[Lattice]:
        for number, tile in self.under(box):
            if part := tile.intersect(box):
                ones = (1,) * len(box.lengths)
                yield Lattice(np.array([number]), ones, tile.lengths, part.within(tile), part.within(box).offsets)

    def check_disjoint(self) -> None:
        for number, box in enumerate(self.tiles):
            for other, other_box in self.under(box):
                if other != number:
                    raise CoverageError(f"has shards {box} and {other_box} that overlap")

    def hole(self, region: Box) -> Box | None:
        """A part of ``region`` that no tile holds. The tiles must be disjoint."""
        covered = [part for _, box in self.under(region) if (part := box.intersect(region))]
        if sum(part.numel for part in covered) == region.numel:
            return None
        if not covered:
            return region
        return next(filter(None, map(self.hole, _around(covered[len(covered) // 2], region))))


Tiling = Grid | Mosaic
_Node = tuple[Box, "int | tuple[_Node, _Node]"]


def _build_tree(tiles: list[tuple[int, Box]]) -> _Node:
    if len(tiles) == 1:
        return tiles[0][1], tiles[0][0]
    starts_per_dim = list(zip(*(box.offsets for _, box in tiles), strict=True))
    dim = max(range(len(starts_per_dim)), key=lambda dim: len(set(starts_per_dim[dim])), default=None)
    if dim is not None:
        tiles.sort(key=lambda tile: tile[1].offsets[dim])
    low, high = _build_tree(tiles[: len(tiles) // 2]), _build_tree(tiles[len(tiles) // 2 :])
    offsets, stops = tuple(map(min, starts_per_dim)), map(max, low[0].stops, high[0].stops)
    return Box(offsets, tuple(stop - start for start, stop in zip(offsets, stops, strict=True))), (low, high)


def _around(inner: Box, outer: Box) -> Iterator[Box]:
    """Boxes that together are ``outer`` without ``inner``."""
    for dim, (start, stop) in enumerate(zip(inner.offsets, inner.stops, strict=True)):
        yield outer.along(dim, outer.offsets[dim], start - outer.offsets[dim])
        yield outer.along(dim, stop, outer.stops[dim] - stop)
        outer = outer.along(dim, start, stop - start)


@lru_cache(maxsize=256)  # most tensors of a model share their shape and cuts with many others
def tile(shape: Shape, boxes: tuple[Box, ...]) -> tuple[Tiling, Sequence[Sequence[int]]]:
    """Prove that ``boxes`` cover ``shape`` exactly. Equal boxes are replicas, and empty ones are passed over.

    Returns the tiling and, for each tile, its positions in ``boxes``.
    """
    holders: dict[Box, list[int]] = {}
    for position, box in enumerate(boxes):
        if len(box.offsets) != len(shape) or (box.numel and not box.fits(shape)):
            raise CoverageError(f"has a shard {box} that lies outside its shape {list(shape)}")
        if box.numel:
            holders.setdefault(box, []).append(position)
    if not prod(shape):
        return Grid.whole(shape), []

    grid = Grid(tuple(tuple(sorted({0, size, *(box.offsets[d] for box in holders)})) for d, size in enumerate(shape)))
    if prod(grid.counts) == len(holders) and all(box in holders for box in grid):
        return grid, [holders[box] for box in grid]

    mosaic = Mosaic(tuple(holders))
    mosaic.check_disjoint()
    if hole := mosaic.hole(Box.whole(shape)):
        raise CoverageError(f"has a hole: no shard holds {hole}")
    return mosaic, list(holders.values())
