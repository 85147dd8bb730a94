"""A rank's local tensor: its boxes of one tensor, laid side by side."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ShardingSpec
from reshard.sharding.tiling import CoverageError, tile


class LocalTensor(NamedTuple):
    rank: int
    shape: Shape
    shards: tuple[ShardMetadata, ...]  # their local_offsets are in this tensor
    suffix: str = ""  # tells apart the boxes of a rank that form no one tensor, and so are one each


@lru_cache(maxsize=64)  # most tensors of a model share their shape and spec with many others
def local_tensors(spec: ShardingSpec, shape: Shape) -> list[LocalTensor]:
    """In rank order. A shard whose placement names no rank belongs to the rank of its position in the spec."""
    by_rank: dict[int, list[ShardMetadata]] = {}
    for position, shard in enumerate(spec.split(shape)):
        by_rank.setdefault(position if shard.rank is None else shard.rank, []).append(shard)
    return [local for rank in sorted(by_rank) for local in _arranged(rank, by_rank[rank])]


def _arranged(rank: int, shards: list[ShardMetadata]) -> list[LocalTensor]:
    shards = list({shard.box: shard for shard in shards if shard.box.numel}.values()) or shards[:1]
    if len(shards) == 1:
        return [_alone(rank, shards[0], "")]
    boxes = tuple(Box(shard.local_offsets, shard.shard_lengths) for shard in shards)
    shape = tuple(map(max, *(box.stops for box in boxes)))
    try:
        if len(tile(shape, boxes)[0]) == len(boxes):
            return [LocalTensor(rank, shape, tuple(shards))]
    except CoverageError:
        pass
    return [_alone(rank, shard, str(shard.box)) for shard in shards]


def _alone(rank: int, shard: ShardMetadata, suffix: str) -> LocalTensor:
    if any(shard.local_offsets):
        shard = ShardMetadata(*shard.box, shard.placement)
    return LocalTensor(rank, shard.shard_lengths, (shard,), suffix)
