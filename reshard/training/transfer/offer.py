"""What a sender tells its receivers: its tensors after the reading options, and whom to ask for which part."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.paths import EntryPath
from reshard.checkpoint.tensor import Alike, Tensor, View
from reshard.engine.lookup import inputs_under, trail
from reshard.sharding.box import Box, Shape, replaced
from reshard.sharding.tiling import Grid
from reshard.training.ranks.distribution import Planned
from reshard.transforms.cast import before_cast

Tiles = list[tuple[Box, tuple[int, ...]]]  # that cover a tensor, each with the positions of the ranks that can send it
_Tile = tuple[Planned, int]  # of a live tensor


class Offered(NamedTuple):
    shape: Shape
    dtype: str
    tiles: int  # in the offer's list


class Offer(NamedTuple):
    names: list[tuple[str, EntryPath, int]]  # each with the number of its tensor, which tied ones share
    tensors: list[Offered]
    tiles: list[Tiles]
    config: bytes | None
    delta: bool
    is_live_model: bool  # whether the config is that of a model whose names in memory these are


def offer_of(
    checkpoint: Checkpoint,
    held: Mapping[Tensor, Planned],
    ranks: Shape,
    *,
    delta: bool = False,
    translated: bool = False,
) -> Offer:
    """``held`` has the live tensors that the checkpoint is made of, and ``ranks`` are those of the job."""
    holders, tensors = _Holders(held, ranks), list(checkpoint.distinct_tensors.values())
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    return Offer(
        [(name, checkpoint.entries[name].path, numbers[tensor]) for name, tensor in checkpoint.tensors.items()],
        [Offered(tensor.shape, tensor.dtype.name, holders.number_of(tensor)) for tensor in tensors],
        holders.tiles,
        checkpoint.assets[CONFIG]().read() if CONFIG in checkpoint.assets else None,
        delta,
        CONFIG in checkpoint.assets and not translated,
    )


class _Holders:
    """Finds where a tensor passes from one rank's memory to another's, whatever views and functions lie between.

    It looks only along the edges, and so may miss a border. That costs only time: a rank that is asked for what it
    lacks fetches it from the others.
    """

    def __init__(self, held: Mapping[Tensor, Planned], ranks: Shape) -> None:
        self._held, self._positions = held, {rank: position for position, rank in enumerate(ranks)}
        self._numbers: dict[Hashable, int] = {}
        self.tiles: list[Tiles] = []

    def number_of(self, tensor: Tensor) -> int:
        while isinstance(tensor, Alike) and tensor.shape == tensor.source.shape:
            tensor = tensor.source
        plain = tensor in self._held or 0 in tensor.shape
        kind = self._kind(tensor), plain or self._origin(tensor, tensor.box.offsets)[1]
        if (number := self._numbers.setdefault(kind, len(self.tiles))) == len(self.tiles):
            self.tiles.append([(box, self._holders(tensor, box.offsets)) for box in self._tiling(tensor)])
        return number

    def _kind(self, tensor: Tensor) -> Hashable:
        """The same for tensors that are made alike, as those of a model's layers are."""
        if planned := self._held.get(tensor):
            return planned.spread, planned.first_copy
        return type(tensor).__name__, repr(tensor.key), tensor.shape, *map(self._kind, tensor.inputs)

    def _tiling(self, tensor: Tensor) -> Iterator[Box]:
        if planned := self._held.get(tensor):
            return iter(planned.spread.tiling)
        if 0 in tensor.shape:
            return iter(())
        corners = tensor.box.offsets, tuple(length - 1 for length in tensor.shape)
        cuts = [
            {0, length, *(cut for corner in corners for cut in self._borders(tensor, corner, dim))}
            for dim, length in enumerate(tensor.shape)
        ]
        return iter(Grid(tuple(tuple(sorted(along)) for along in cuts)))

    def _borders(self, tensor: Tensor, corner: Shape, dim: int) -> Iterator[int]:
        """Along one edge, by bisection."""

        def probe(index: int) -> tuple[int, _Tile | None]:
            return index, self._tile(tensor, replaced(corner, dim, index))

        element = Box(corner, (1,) * len(corner))
        spans = [(probe(0), probe(tensor.shape[dim] - 1))]
        while spans:
            (start, first), (stop, last) = low, high = spans.pop()
            between = self._tiles_under(tensor, element.along(dim, start, stop - start))
            if stop - start > 1 and (first != last or any(tile != first for tile in between)):
                middle = probe((start + stop) // 2)
                spans += [(low, middle), (middle, high)]
            elif (first and Planned.holders(*first)) != (last and Planned.holders(*last)):
                yield stop

    def _tiles_under(self, tensor: Tensor, box: Box) -> Iterator[_Tile]:
        """As far as views and casts lead to them."""
        if planned := self._held.get(tensor):
            yield from ((planned, number) for number, _ in planned.spread.tiling.under(box))
        elif isinstance(tensor, View):
            for source, part in inputs_under(tensor, box, max_gap=-1):
                yield from self._tiles_under(source, part)
        elif (source := before_cast(tensor)) is not tensor:
            yield from self._tiles_under(source, box)

    def _origin(self, tensor: Tensor, index: Shape) -> tuple[Planned | None, Shape]:
        """The live tensor that an element comes from, and its index there. Padding comes from none."""
        return next(((self._held[t], place) for t, place in trail(tensor, index) if t in self._held), (None, ()))

    def _tile(self, tensor: Tensor, index: Shape) -> _Tile | None:
        planned, place = self._origin(tensor, index)
        return (planned, next(planned.spread.tiling.under(Box(place, (1,) * len(place))))[0]) if planned else None

    def _holders(self, tensor: Tensor, index: Shape) -> tuple[int, ...]:
        tile = self._tile(tensor, index)
        return tuple(map(self._positions.__getitem__, Planned.holders(*tile) if tile else self._positions))
