"""A tensor whose shards are themselves lazy tensors: halves of a rank's tensor, or ranges of a flat buffer."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.pieces import Piece
from reshard.checkpoint.tensor import Tensor, check_shape
from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards, ShardingSpec
from reshard.sharding.tiling import Tiling, tile
from reshard.transforms.views import Agreed

_ADVICE = "To take the first copy all the same, use --replicas first."


class ShardView(NamedTuple):
    box: Box
    placement: str | None
    holder: str  # for messages
    view: Callable[[], Tensor]  # called when the shard is first needed


class Assembled(Tensor):
    """Shards with the same box are replicas, and are compared as they are read."""

    def __init__(self, name: str, shape: Shape, dtype: DType, shards: Sequence[ShardView]) -> None:
        check_shape(name, shape, dtype)
        self.shape, self.dtype, self._shards = shape, dtype, shards
        self._views: dict[int, Tensor] = {}

    @cached_property
    def spec(self) -> ShardingSpec:
        return ListedShards(ShardMetadata(*shard.box, shard.placement) for shard in self._shards)

    @cached_property
    def _tiles(self) -> tuple[Tiling, Sequence[Sequence[int]]]:
        return tile(self.shape, tuple(shard.box for shard in self._shards))

    def _view(self, number: int) -> Tensor:
        if number not in self._views:
            first, *others = (self._shards[position] for position in self._tiles[1][number])
            view = first.view()
            for other in others:
                view = Agreed(view, other.view(), (first.holder, other.holder), _ADVICE)
            self._views.setdefault(number, view)
        return self._views[number]

    def pieces(self, box: Box) -> Iterator[Piece]:
        for number, tile_box in self._tiles[0].under(box):
            if part := tile_box.intersect(box):
                for piece in self._view(number).pieces(part.within(tile_box)):
                    yield Piece(piece.box.shifted(tile_box.offsets), piece.data)
