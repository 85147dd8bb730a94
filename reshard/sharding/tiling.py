"""A tiling is a numbered set of boxes that hold each element of a tensor exactly once.

It finds the tiles under a box without looking at the others, which keeps planning linear in the number of shards.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, product
from math import prod
from typing import NamedTuple

from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape, ceil_div, row_major_strides

MAX_TILES = 1 << 22
_REMEMBERED_OVERLAPS = 1 << 14  # in all; about 6 MB


def check_tile_count(count: int) -> None:
    if count > MAX_TILES:
        raise InvalidError(f"A tensor has {count:,} chunks or shards, and the limit is {MAX_TILES:,}.")


class CoverageError(InvalidError):
    """Boxes that do not tile a tensor. The message continues a sentence that starts with the tensor."""


class Overlap(NamedTuple):
    """What a box shares with one tile."""

    number: int  # of the tile
    part: Box  # in the tensor's coordinates
    corner: Shape  # of the part, in the tile's coordinates


class _Tiles(ABC):
    @abstractmethod
    def under(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The number and box of each tile that shares elements with ``box``."""

    def overlaps(self, box: Box) -> Iterable[Overlap]:
        """Like tensors share a tiling and are asked for the same boxes, so the latest answers are kept."""
        if known := _answers.get((id(self), box)):
            return known[1]
        parts = ((number, tile, tile.intersect(box)) for number, tile in self.under(box))
        overlaps = (Overlap(number, part, part.within(tile).offsets) for number, tile, part in parts if part)
        found = list(islice(overlaps, _REMEMBERED_OVERLAPS))
        if len(found) == _REMEMBERED_OVERLAPS:
            return chain(found, overlaps)
        _answers.keep(self, box, found)
        return found


class _Answers(dict[tuple[int, Box], tuple[_Tiles, list[Overlap]]]):
    """By a tiling's identity, as its hash takes time. Each answer holds its tiling, so that no other gets its id."""

    _size = 0

    def keep(self, tiling: _Tiles, box: Box, overlaps: list[Overlap]) -> None:
        self._size += len(overlaps) + 1
        if self._size > _REMEMBERED_OVERLAPS:
            self.clear()
            self._size = len(overlaps) + 1
        self[id(tiling), box] = tiling, overlaps


_answers = _Answers()


@dataclass(frozen=True)
class Grid(_Tiles):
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


@dataclass(frozen=True)
class Mosaic(_Tiles):
    """Tiles that form no grid, searched through a tree of bounding boxes."""

    tiles: tuple[Box, ...]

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
