"""DTensor always cuts in mesh order, and spells any other order as the split factors of ``StridedShard``.

The two agree wherever sizes divide. Elsewhere (9 rows on dp 4 x tp 2), FSDP2 holds other rows than its placements say.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul

from reshard.errors import InvalidError
from reshard.sharding.mesh_spec import MeshShardingSpec, cut_alike
from reshard.sharding.placements import Cut, Shard, StridedShard
from reshard.sharding.specs import positive_dim


def readings(spec: MeshShardingSpec, shape: Sequence[int]) -> list[MeshShardingSpec]:
    """What a DTensor with these placements may hold: what FSDP2 does, where that differs, and what they say."""
    fsdp2 = as_fsdp2_cuts(spec)
    return [spec] if fsdp2 is None or cut_alike(spec, fsdp2, shape) else [fsdp2, spec]


def as_fsdp2_cuts(spec: MeshShardingSpec) -> MeshShardingSpec | None:
    """What FSDP2 means by a ``StridedShard``: the later mesh dimensions cut first. None for a spec of another form."""
    if not any(isinstance(placement, StridedShard) for placement in spec.placements):
        return None
    mesh, placements = spec.mesh, list(spec.placements)
    orders: dict[int, list[int]] = {}
    for index, placement in reversed(list(enumerate(placements))):
        if isinstance(placement, Cut):
            order = orders.setdefault(placement.dim, [])
            pieces = list(accumulate((mesh.shape[i] for i in order), mul, initial=1))
            factor = placement.split_factor if isinstance(placement, StridedShard) else 1
            if factor not in pieces:
                return None
            order.insert(pieces.index(factor), index)
            placements[index] = Shard(placement.dim) if isinstance(placement, StridedShard) else placement
    return MeshShardingSpec(mesh, placements, [mesh.names[i] for order in orders.values() for i in order])


def with_split_factors(spec: MeshShardingSpec) -> MeshShardingSpec:
    """The reverse of ``as_fsdp2_cuts``: the order written into the placements."""
    placements = list(spec.placements)
    order = [spec.mesh.index(name) for name in spec.order]
    for position, index in enumerate(order):
        if isinstance(cut := spec.placements[index], Cut):
            before = [i for i in order[:position] if i > index and spec.placements[i].is_shard(cut.dim)]
            if (factor := prod(spec.mesh.shape[i] for i in before)) > 1:
                if not isinstance(cut, Shard):
                    raise InvalidError(f"No split factor can say that {cut} cuts in the order {list(spec.order)}.")
                placements[index] = StridedShard(cut.dim, factor)
    return MeshShardingSpec(spec.mesh, placements)


def with_positive_dims(spec: MeshShardingSpec, shape: Sequence[int]) -> MeshShardingSpec:
    placements = [replace(p, dim=positive_dim(p.dim, shape)) if isinstance(p, Cut) else p for p in spec.placements]
    return MeshShardingSpec(spec.mesh, placements, spec.order)
