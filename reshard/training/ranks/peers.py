"""A job's tensors as lazy tensors: each tile is read from this rank's memory, or asked of a rank that holds it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.stored import StoredTensor
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.sharding.specs import ShardingSpec
from reshard.sharding.tiling import Tiling
from reshard.storage.blob import Blob, Bytes, Extent
from reshard.training.live.memory import TileKey
from reshard.training.ranks.distribution import Distribution


class Peers:
    """``blobs`` has the tiles that this rank can give."""

    def __init__(self, team: Team, distribution: Distribution, blobs: Mapping[TileKey, Blob]) -> None:
        self.team, self.distribution, self.blobs = team, distribution, blobs

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.team.ranks)}

    def tensors(self) -> dict[str, Tensor]:
        """Under all their names. Other ranks' tiles can be read only while all ranks are ``serving``."""
        held = {planned.name: _HeldTensor(self, number) for number, planned in enumerate(self.distribution.tensors)}
        return {name: held[owner] for name, owner in self.distribution.owners.items()}

    def fetch(self, rank: int, tile: TileKey, offset: int, out: Bytes) -> None:
        self._ask(self._positions[rank], (*tile, offset), out)

    def _answer(self, question: Sequence[int], out: Bytes) -> None:
        tensor, tile, offset = question
        self.blobs[tensor, tile].read_into(offset, out)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer the other ranks. The block must end with a step of the team, after which nobody asks any more."""
        with self.team.exchanging(self._answer, 3) as self._ask:
            yield


class _PeerBlob(Blob):
    def __init__(self, peers: Peers, rank: int, tile: TileKey, size: int) -> None:
        self._peers, self._rank, self._tile, self._size = peers, rank, tile, size
        self.name = f"the memory of rank {rank}"

    @property
    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, out: Bytes) -> None:
        self._peers.fetch(self._rank, self._tile, offset, out)


class _HeldTensor(StoredTensor):
    def __init__(self, peers: Peers, number: int) -> None:
        self._peers, self._number, self._planned = peers, number, peers.distribution.tensors[number]
        super().__init__(self._planned.name, self._planned.spread.shape, self._planned.dtype)

    @property
    def spec(self) -> ShardingSpec:
        return self._planned.spread.spec

    @property
    def tiling(self) -> Tiling:
        return self._planned.spread.tiling

    def locate(self, number: int) -> Tensor:
        planned, key, box = self._planned, (self._number, number), self.tiling[number]
        blob = self._peers.blobs.get(key) or _PeerBlob(
            self._peers, planned.mover(number), key, box.numel * self.dtype.itemsize
        )
        return StoredArray(Extent.whole(blob), self.dtype, box.lengths)
