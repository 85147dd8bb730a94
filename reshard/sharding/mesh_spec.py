"""The spec of a DTensor: one placement for each dimension of a mesh."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import Any

from reshard.errors import InvalidError
from reshard.sharding.box import Shape, replaced
from reshard.sharding.mesh import Mesh, check_coordinate
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.placements import Cut, Fused, Placement, Replicate, parse_placement
from reshard.sharding.specs import ChunkShardingSpec, ListedShards, ShardingSpec, positive_dim
from reshard.sharding.tiling import Grid

Where = int | Sequence[int] | None  # a rank, a mesh coordinate, or None for a rank outside the mesh
_Cuts = tuple[tuple[int, Cut], ...]  # of one tensor dim, each with the index of its mesh dimension


@dataclass(frozen=True, init=False)
class MeshShardingSpec(ShardingSpec):
    """``MeshShardingSpec(Mesh({"dp": 2, "tp": 2}), [Shard(0), Shard(1)])``, or with a dict of placements by name.

    The mesh dimensions cut one after the other, each what the ones before have left, in mesh order as DTensor does.
    ``order`` names the ones that cut first: FSDP2 over tensor parallelism is ``order=["tp", "dp"]``.
    """

    mesh: Mesh
    placements: tuple[Placement, ...]
    order: tuple[str, ...]

    def __init__(
        self, mesh: Mesh, placements: Iterable[Placement] | Mapping[str, Placement], order: Sequence[str] | None = None
    ) -> None:
        if isinstance(placements, Mapping):
            by_index = {mesh.index(name): placement for name, placement in placements.items()}
            placements = [by_index.get(index, Replicate()) for index in range(mesh.ndim)]
        placements = tuple(placements)
        if len(placements) != mesh.ndim or not all(isinstance(placement, Placement) for placement in placements):
            raise InvalidError(f"The mesh {mesh} needs one placement for each dimension, not {list(placements)}.")
        first = [mesh.index(name) for name in order or ()]
        if len(set(first)) < len(first):
            raise InvalidError(f"The order {list(order or ())} names a mesh dimension twice.")
        indices = _plainest_order(list(dict.fromkeys([*first, *range(mesh.ndim)])), placements)
        vars(self).update(mesh=mesh, placements=placements, order=tuple(mesh.names[index] for index in indices))

    def cuts(self, shape: Sequence[int]) -> list[list[tuple[int, Cut]]]:
        """For each tensor dim, the mesh dimensions that cut it, in cutting order."""
        cuts: list[list[tuple[int, Cut]]] = [[] for _ in shape]
        for index in map(self.mesh.index, self.order):
            if isinstance(placement := self.placements[index], Cut):
                cuts[positive_dim(placement.dim, shape)].append((index, placement))
        return cuts

    def _coordinate(self, where: Where) -> Sequence[int] | None:
        if where is None:
            return None
        if not isinstance(where, Iterable):
            return self.mesh.coordinate(int(where))
        check_coordinate(self.mesh, coordinate := tuple(where))
        return coordinate

    def runs(self, shape: Sequence[int], where: Where) -> list[list[range]]:
        """For each tensor dim, the runs of indices that one rank holds, in the order of its local tensor."""
        coordinate = self._coordinate(where)
        if coordinate is None:
            return [[] for _ in shape]
        per_dim = []
        for length, cuts in zip(shape, self.cuts(shape), strict=True):
            runs = [range(length)] if length else []
            for index, cut in cuts:
                runs = _cut(runs, cut, self.mesh.shape[index], coordinate[index])
            if any(isinstance(cut, Fused) for _, cut in cuts):
                # A repeated head must be the same box on each rank that holds it, whatever lies next to it there.
                runs = _split_at(runs, _edges(length, self.mesh.shape, tuple(cuts)))
            per_dim.append(runs)
        return per_dim

    def compute_local_shape(self, shape: Sequence[int], where: Where) -> Shape:
        """The shape of the local tensor of a rank or mesh coordinate. Outside the mesh, nothing is held."""
        if not shape and self._coordinate(where) is None:
            return (0,)
        return tuple(sum(map(len, runs)) for runs in self.runs(shape, where))

    def compute_local_offset(self, shape: Sequence[int], where: Where) -> Shape:
        """The global index of the local tensor's first element; in a dim where it is empty, the dim's length."""
        return tuple(runs[0].start if runs else size for runs, size in zip(self.runs(shape, where), shape, strict=True))

    def local_shards(self, shape: Sequence[int], where: Where) -> list[ShardMetadata]:
        """The boxes of one rank or mesh coordinate."""
        coordinate = self._coordinate(where)
        if coordinate is None:
            return []
        placement = f"rank:{self.mesh.rank(coordinate)}/{self.mesh.device}"
        per_dim = self.runs(shape, coordinate)
        if not all(per_dim):
            offsets = self.compute_local_offset(shape, coordinate)
            return [ShardMetadata(offsets, self.compute_local_shape(shape, coordinate), placement)]
        placed = [zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in per_dim]
        return [
            ShardMetadata(
                [run.start for run, _ in box],
                [len(run) for run, _ in box],
                placement,
                local_offsets=[local_offset for _, local_offset in box],
            )
            for box in product(*placed)
        ]

    def split(self, shape: Sequence[int]) -> list[ShardMetadata]:
        coordinates = sorted(self.mesh.coordinates(), key=self.mesh.rank)
        return [shard for coordinate in coordinates for shard in self.local_shards(shape, coordinate)]

    def shard_count(self, shape: Shape) -> int:
        return self.mesh.size

    def tiling(self, shape: Shape) -> Grid:
        per_dim = zip(shape, self.cuts(shape), strict=True)
        return Grid(tuple(_edges(size, self.mesh.shape, tuple(cuts)) for size, cuts in per_dim))

    def reduced(self) -> MeshShardingSpec:
        """The spec of the value once its partial parts are reduced: they become copies."""
        if not any(placement.is_partial() for placement in self.placements):
            return self
        return MeshShardingSpec(self.mesh, [Replicate() if p.is_partial() else p for p in self.placements], self.order)

    def to_json(self) -> dict[str, Any]:
        placements = [repr(placement) for placement in self.placements]
        return {"kind": "mesh", "mesh": self.mesh.to_json(), "placements": placements, "order": list(self.order)}


def cut_alike(a: MeshShardingSpec, b: MeshShardingSpec, shape: Sequence[int]) -> bool:
    """Whether two specs on one mesh give each rank the same elements of a tensor of this shape."""
    return 0 in shape or all(
        _same_holdings(length, a.mesh.shape, tuple(mine), tuple(theirs))
        for length, mine, theirs in zip(shape, a.cuts(shape), b.cuts(shape), strict=True)
    )


def _plainest_order(order: list[int], placements: Sequence[Placement]) -> list[int]:
    """Mesh order wherever it makes no difference, so that specs which cut alike are equal."""
    cuts = {index: cut.dim for index, cut in enumerate(placements) if isinstance(cut, Cut)}
    if len({dim < 0 for dim in cuts.values()}) > 1:  # 1 and -1 may be one dim
        cuts = dict.fromkeys(cuts, 0)
    turns = {dim: iter([index for index in order if cuts.get(index) == dim]) for dim in cuts.values()}
    return [next(turns[cuts[index]]) if index in cuts else index for index in range(len(order))]


def _cut(runs: list[range], cut: Cut, ranks: int, rank: int) -> list[range]:
    """What is left of ``runs``, taken as one sequence of indices, after one more cut."""
    starts = list(accumulate(map(len, runs), initial=0))
    kept: list[range] = []
    for wanted in cut.runs(starts[-1], ranks, rank):
        for run, start in zip(runs, starts, strict=False):
            part = run[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]
            if part and kept and kept[-1].stop == part.start:
                kept[-1] = range(kept[-1].start, part.stop)
            elif part:
                kept.append(part)
    return kept


def _split_at(runs: list[range], edges: Shape) -> list[range]:
    spans = (edges[bisect_left(edges, run.start) : bisect_left(edges, run.stop) + 1] for run in runs)
    return [range(start, stop) for span in spans for start, stop in pairwise(span)]


def _holdings(length: int, mesh_shape: Shape, cuts: _Cuts) -> dict[Shape, list[range]]:
    """The runs of one tensor dim, by coordinate. A mesh dimension that does not cut it stays at 0."""
    holdings = {(0,) * len(mesh_shape): [range(length)]}
    for index, cut in cuts:
        holdings = {
            replaced(coordinate, index, rank): _cut(runs, cut, mesh_shape[index], rank)
            for coordinate, runs in holdings.items()
            for rank in range(mesh_shape[index])
        }
    return holdings


@lru_cache(maxsize=256)
def _same_holdings(length: int, mesh_shape: Shape, a: _Cuts, b: _Cuts) -> bool:
    return a == b or _holdings(length, mesh_shape, a) == _holdings(length, mesh_shape, b)


@lru_cache(maxsize=256)
def _edges(length: int, mesh_shape: Shape, cuts: _Cuts) -> Shape:
    """Every index at which some rank's run starts or stops."""
    holdings = _holdings(length, mesh_shape, cuts).values()
    return tuple(sorted({0, length, *(edge for runs in holdings for run in runs for edge in (run.start, run.stop))}))


def spec_from_json(document: Mapping[str, Any]) -> ShardingSpec:
    """The reverse of any spec's ``to_json``."""
    if document["kind"] == "chunk":
        return ChunkShardingSpec(document["dim"], document["placements"])
    if document["kind"] == "listed":
        return ListedShards(ShardMetadata(**shard) for shard in document["shards"])
    placements = map(parse_placement, document["placements"])
    return MeshShardingSpec(Mesh.from_json(document["mesh"]), placements, document["order"])
