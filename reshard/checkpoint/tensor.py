"""A lazy tensor maps any box of itself to the pieces that hold it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.pieces import Data, Piece, Replicas, advanced
from reshard.errors import DamagedError
from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards, ShardingSpec, unsharded
from reshard.sharding.tiling import CoverageError, Grid, Tiling, tile

MAX_DIMS = 32
MAX_BYTES = 1 << 50


class Tensor(ABC):
    shape: Shape
    dtype: DType
    unpadded_shape: Shape | None = None  # where a layout has padded the tensor, the part that means something
    storage: str | None = None  # how it is stored, where its format has a choice

    @abstractmethod
    def pieces(self, box: Box) -> Iterator[Piece]:
        """Pieces that hold each element of ``box`` exactly once, and no other. Reads metadata only."""

    @property
    def spec(self) -> ShardingSpec:
        """How the tensor is cut among ranks."""
        return unsharded(self.shape)

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def check_coverage(self) -> None:  # noqa: B027
        """Refuse a tensor whose shards have holes or overlaps, without opening any of them."""


def check_shape(name: str, shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise DamagedError(
            f"Tensor {name!r} claims the shape {list(shape[: MAX_DIMS + 1])}, which is negative or past the limits of "
            f"{MAX_DIMS} dims and 1 PiB. The checkpoint's metadata is damaged: use another copy."
        )


class TiledTensor(Tensor):
    """A tensor stored as tiles. Each is looked up when first needed, so a rank pays only for the ones it reads."""

    def __init__(self, name: str, shape: Shape, dtype: DType) -> None:
        check_shape(name, shape, dtype)
        self.name, self.shape, self.dtype = name, shape, dtype
        self._located: dict[int, Data] = {}
        self._latest: tuple[Box | None, Sequence[Piece]] = None, ()

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @abstractmethod
    def locate(self, number: int) -> Data:
        """Where a tile's elements are. Refuses a tile whose stored shape or dtype is not the declared one."""

    def check_coverage(self) -> None:
        _ = self.tiling

    def pieces(self, box: Box) -> Iterator[Piece]:
        latest, pieces = self._latest  # each stage of a run asks a small tensor for the same box
        if box != latest:
            overlaps = self.tiling.overlaps(box)
            pieces = [Piece(part, advanced(self._data(number), corner)) for number, part, corner in overlaps]
            self._latest = box, pieces
        return iter(pieces)

    def _data(self, number: int) -> Data:
        try:
            return self._located.get(number) or self._located.setdefault(number, self.locate(number))
        except DamagedError as error:
            tile = self.tiling[number]
            raise DamagedError(f"Cannot read {tile} of tensor {self.name!r}: {error}", error.file) from None


class WholeTensor(TiledTensor):
    """A tensor stored in one piece."""

    def __init__(self, name: str, shape: Shape, dtype: DType, locate: Callable[[], Data]) -> None:
        super().__init__(name, shape, dtype)
        self._locate = locate

    @property
    def tiling(self) -> Tiling:
        return Grid.whole(self.shape)

    def locate(self, number: int) -> Data:
        return self._locate()


class StoredShard(NamedTuple):
    box: Box
    placement: str | None
    locate: Callable[[], Data]


class ShardedTensor(TiledTensor):
    """A tensor stored as the shards that its ranks held. Shards with the same box are replicas."""

    def __init__(
        self, name: str, shape: Shape, dtype: DType, shards: Sequence[StoredShard], spec: ShardingSpec | None = None
    ) -> None:
        super().__init__(name, shape, dtype)
        self._shards, self._spec = shards, spec
        self._tiles: tuple[Tiling, Sequence[Sequence[int]]] | None = None

    @property
    def spec(self) -> ShardingSpec:
        if self._spec is None:
            self._spec = _listed(tuple([shard[:2] for shard in self._shards]))
        return self._spec

    def _tiled(self) -> tuple[Tiling, Sequence[Sequence[int]]]:
        if self._tiles is None:
            try:
                self._tiles = tile(self.shape, tuple([shard.box for shard in self._shards]))
            except CoverageError as error:
                raise DamagedError(
                    f"Tensor {self.name!r} {error}. A file is missing, or its writer recorded false offsets: "
                    "restore the file, or leave the tensor out with --exclude."
                ) from None
        return self._tiles

    @property
    def tiling(self) -> Tiling:
        return self._tiled()[0]

    def locate(self, number: int) -> Data:
        positions = self._tiled()[1][number]
        if len(positions) == 1:
            return self._shards[positions[0]].locate()
        copies = [self._shards[position] for position in positions]
        holders = tuple(copy.placement or f"copy {i}" for i, copy in enumerate(copies))
        return Replicas(tuple(copy.locate() for copy in copies), holders, self.dtype)


@lru_cache(maxsize=256)
def _listed(shards: tuple[tuple[Box, str | None], ...]) -> ListedShards:
    return ListedShards(ShardMetadata(*box, placement) for box, placement in shards)


def check_stored_as(file: str, declared: tuple[Shape, DType], found: tuple[Shape, DType]) -> None:
    """Refuse a shard that is not what the metadata says, even if its element count is."""
    if declared != found:
        raise DamagedError(
            f"{file} holds it as {found[1]} of shape {list(found[0])}, but the metadata says {declared[1]} of shape "
            f"{list(declared[0])}. Its place in the tensor cannot be trusted: save the checkpoint again, or leave the "
            "tensor out with --exclude.",
            file,
        )
