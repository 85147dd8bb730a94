"""Who holds which tiles of a job's tensors, and which one holder of each will move it.

A rank's claims name specs, not shards, and ranks with the same names share one schema. So what the ranks exchange
grows with their number plus the number of tensors, not with the product.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, TypeVar

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.paths import EntryPath
from reshard.errors import ReshardError
from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards, ShardingSpec, unsharded
from reshard.sharding.tiling import CoverageError, tile
from reshard.text import some
from reshard.training.live.tensors import Claim, Holding, LiveTensor


class Listing(NamedTuple):
    """What a rank says of one of its tensors."""

    name: str
    path: EntryPath
    dtype: DType
    claim: int  # among the rank's claims
    owner: str  # the first name of the same memory
    first_copy: bool  # whether the first holder's values count, and not those of the others


Schema = tuple[Listing, ...]
Claimants = dict[Claim, list[int]]
Roster = dict[Schema, list[Claimants]]  # for each of a schema's claims, what its ranks claim
S = TypeVar("S")
C = TypeVar("C")
_AnyRoster = dict[S, list[dict[C, list[int]]]]  # its schemas and claims may be encoded


def roster_of(
    rank: int, tensors: Mapping[str, LiveTensor], paths: Mapping[str, EntryPath], first_copies: Collection[str] = ()
) -> Roster:
    """One rank's roster."""
    holdings: dict[Holding, int] = {}
    owners: dict[object, str] = {}
    schema = tuple(
        Listing(
            name,
            paths.get(name, ()),
            live.dtype,
            holdings.setdefault(live.holding, len(holdings)),
            owners.setdefault(live.memory, name),
            name in first_copies,
        )
        for name, live in tensors.items()
    )
    return {schema: [{holding.claim: [rank]} for holding in holdings]}


def _joined(a: dict[C, list[int]], b: dict[C, list[int]]) -> dict[C, list[int]]:
    return a | {claim: a.get(claim, []) + ranks for claim, ranks in b.items()}


def merge_rosters(a: _AnyRoster[S, C], b: _AnyRoster[S, C]) -> _AnyRoster[S, C]:
    return a | {
        schema: list(map(_joined, a[schema], claims)) if schema in a else claims for schema, claims in b.items()
    }


class Spread:
    """The tiles of all tensors that are shaped and held alike, and the ranks that hold each."""

    def __init__(self, name: str, claimants: Claimants, rank: int) -> None:
        self.shape = _shape(name, claimants)
        held = [
            (box, holder) for claim, ranks in claimants.items() for holder in ranks for box in _boxes(claim, holder)
        ]
        try:
            self.tiling, positions = tile(self.shape, tuple(box for box, _ in held))
        except CoverageError as error:
            ranks = sorted(holder for ranks in claimants.values() for holder in ranks)
            raise ReshardError(
                f"Tensor {name!r}, as the ranks {some(ranks)} hold it, {error}. All ranks that hold a part of it "
                "must take part, and under one name they must mean one tensor, cut in one way."
            ) from None
        self.holders = [sorted({held[position][1] for position in tile_positions}) for tile_positions in positions]
        self.own = [(number, self.tiling[number]) for number, holders in enumerate(self.holders) if rank in holders]
        self.copies = max(map(len, self.holders), default=1)

        first = next(iter(claimants))
        self.declared = len(claimants) == 1 and first.spec is not None  # whether one mesh vouches for all copies
        self.spec: ShardingSpec = first.spec or unsharded(self.shape)
        if first.boxes is not None:
            self.spec = ListedShards(ShardMetadata(*box, f"rank:{holder}") for box, holder in held if box.numel)
        for claim, ranks in claimants.items():
            if claim.is_partial and claim.spec and sum(bool(_boxes(claim, r)) for r in ranks) < claim.spec.mesh.size:
                raise ReshardError(f"Tensor {name!r} is Partial, so every rank of its mesh must have it in its state.")
        self._movers: dict[int, tuple[int, ...]] = {}

    def mover(self, number: int, turn: int) -> int:
        return self.holders[number][turn % len(self.holders[number])]

    def movers(self, turn: int) -> tuple[int, ...]:
        if turn not in self._movers:
            self._movers[turn] = tuple(self.mover(number, turn) for number in range(len(self.holders)))
        return self._movers[turn]


def _boxes(claim: Claim, rank: int) -> list[Box]:
    if claim.boxes is not None or claim.shape is None:
        return list(claim.boxes or ())
    return (
        [shard.box for shard in claim.spec.local_shards(claim.shape, rank)] if claim.spec else [Box.whole(claim.shape)]
    )


def _shape(name: str, claimants: Claimants) -> Shape:
    stated = {claim.shape: ranks[0] for claim, ranks in claimants.items() if claim.shape is not None}
    if len(stated) > 1:
        (a, rank_a), (b, rank_b), *_ = stated.items()
        raise ReshardError(
            f"Tensor {name!r} has the shape {list(a)} on rank {rank_a} and {list(b)} on rank {rank_b}. If each rank "
            "has its own, wrap it in PerRank; if they are parts of one tensor, in LocalShard."
        )
    if stated:
        return next(iter(stated))
    return tuple(map(max, zip(*(box.stops for claim in claimants for box in claim.boxes or ()), strict=False)))


@dataclass(eq=False, slots=True)
class Planned:
    """A tensor of the whole job."""

    name: str
    dtype: DType
    spread: Spread
    first_copy: bool
    turn: int = 0  # which of each tile's holders moves it

    @property
    def compared(self) -> bool:
        """Whether its copies are only assumed to be equal."""
        return self.spread.copies > 1 and not self.spread.declared and not self.first_copy

    def mover(self, tile: int) -> int:
        return self.spread.mover(tile, self.turn)

    def holders(self, tile: int) -> list[int]:
        """The ranks whose copy of a tile counts."""
        return self.spread.holders[tile][: 1 if self.first_copy else None]


@dataclass
class Distribution:
    tensors: list[Planned] = field(default_factory=list)  # a tied tensor once
    owners: dict[str, str] = field(default_factory=dict)  # for every name, the one under which its tensor is listed
    paths: dict[str, EntryPath] = field(default_factory=dict)


def distribution_of(roster: Roster, rank: int) -> Distribution:
    """The same on every rank, but for the tiles that it calls its own."""
    schemas = list(roster.values())
    listings: dict[str, list[tuple[int, Listing]]] = {}
    for number, schema in enumerate(roster):
        for listing in schema:
            listings.setdefault(listing.name, []).append((number, listing))

    distribution, spreads = Distribution(), dict[tuple[tuple[int, int], ...], Spread]()
    for name, found in listings.items():
        first = found[0][1]
        if other := next((listing for _, listing in found if listing.dtype is not first.dtype), None):
            raise ReshardError(f"Tensor {name!r} is {first.dtype} on some ranks and {other.dtype} on others. Cast it.")
        distribution.paths[name], distribution.owners[name] = first.path, name
        tied = first.owner != name and all(listing.owner == first.owner for _, listing in found)
        if tied and len(listings[first.owner]) == len(found):
            distribution.owners[name] = distribution.owners[first.owner]
            continue
        key = tuple((number, listing.claim) for number, listing in found)
        if key not in spreads:
            claimants: Claimants = {}
            for number, claim in key:
                claimants = _joined(claimants, schemas[number][claim])
            spreads[key] = Spread(name, claimants, rank)
        distribution.tensors.append(Planned(name, first.dtype, spreads[key], first.first_copy))
    _take_turns(distribution.tensors)
    return distribution


def _take_turns(tensors: list[Planned]) -> None:
    """Deal replicated tensors out among their holders, largest first, each to the one with the least so far."""
    loads: dict[int, list[tuple[int, int]]] = {}
    sizes = {tensor: prod(tensor.spread.shape) * tensor.dtype.itemsize for tensor in tensors}
    for tensor in sorted(tensors, key=lambda tensor: -sizes[tensor]):
        copies = tensor.spread.copies
        if copies > 1 and not tensor.first_copy:
            heap = loads.get(copies) or loads.setdefault(copies, [(0, turn) for turn in range(copies)])
            load, tensor.turn = heap[0]
            heapq.heapreplace(heap, (load + sizes[tensor], tensor.turn))
