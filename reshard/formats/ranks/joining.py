"""One whole tensor from the local tensors of ranks that record no placement, by its rule."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from math import prod

from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, InvalidError
from reshard.formats.ranks.tensors import JoinedTensor
from reshard.sharding.box import Shape
from reshard.sharding.local import local_tensors
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Fused
from reshard.sharding.policy import ShardingPolicy
from reshard.sharding.rules import ANY_LENGTH, Rule, filled
from reshard.sharding.specs import ListedShards, ShardingSpec

_ADVICE = (
    "If they are shards, give the tensor's rule a placement that cuts it. If each rank numbers its own layers or "
    "experts from 0, add a [[deal]] with local = true. To take the first copy all the same, use --replicas first."
)


class HoleError(DamagedError):
    def __init__(self, part: str, rank: int, file: str | None) -> None:
        super().__init__(
            f"No file holds {part}: the layout puts it on rank {rank}, but it is not in {file}. If that rank has one "
            "more file, copy it again. If it should not hold this, say so with at or a [[deal]].",
            file,
        )
        self.part = part


def join(name: str, rule: Rule, mesh: Mesh, local: Mapping[int, Tensor], files: Mapping[int, str]) -> Tensor:
    """``local`` and ``files`` are by rank, and ``mesh`` is the part that should hold the tensor."""
    first = next(iter(local.values()))
    spec, shape, unpadded_shape = _whole(rule, mesh, tuple((rank, tensor.shape) for rank, tensor in local.items()))
    expected = local_tensors(spec, shape)
    if any(part.suffix for part in expected):
        raise InvalidError("A rank has several shards here, but one tensor in its file. Give each rank one shard.")
    for rank in sorted(local.keys() - {part.rank for part in expected}):
        raise InvalidError(
            f"It is in {files[rank]}, but the layout puts none of it on rank {rank}. Correct the layout."
        )

    present = [part for part in expected if part.rank in local]
    for part in present:
        found = local[part.rank]
        if (found.shape, found.dtype) != (part.shape, first.dtype) and not (0 in found.shape and 0 in part.shape):
            raise DamagedError(
                f"{files[part.rank]} holds tensor {name!r} as {found.dtype} of shape {list(found.shape)}, but "
                f"{rule.label} gives rank {part.rank} {first.dtype} of shape {list(part.shape)}. Correct the rule, or "
                "leave the tensor out with --exclude.",
                files[part.rank],
            )
    if len(present) < len(expected):
        # A rank may leave out a copy, as pipeline stages do, but not the only one, nor its part of a sum.
        needs_all = any(placement.is_partial() for placement in rule.placements.values())
        boxes = {shard.box for part in present for shard in part.shards}
        for part in expected:
            for shard in part.shards if part.rank not in local else ():
                if shard.box.numel and (needs_all or shard.box not in boxes):
                    raise HoleError(f"{shard.box} of tensor {name!r}", part.rank, files.get(part.rank))
        if not needs_all:
            spec = ListedShards(shard for part in present for shard in part.shards)

    tensor = JoinedTensor(name, shape, first.dtype, spec, lambda part: local[part.rank], _ADVICE)
    tensor.unpadded_shape = None if unpadded_shape == shape else unpadded_shape
    return tensor


@lru_cache(maxsize=256)  # most tensors of a model share their rule and shapes with many others
def _whole(rule: Rule, mesh: Mesh, local: tuple[tuple[int, Shape], ...]) -> tuple[ShardingSpec, Shape, Shape]:
    spec = rule.spec(mesh, local[0][1])
    shape, unpadded_shape = _shapes(rule, spec, dict(local))
    rule.check(shape, spec)
    return spec, shape, unpadded_shape


def _shapes(rule: Rule, spec: ShardingSpec, local: Mapping[int, Shape]) -> tuple[Shape, Shape]:
    """The shape of the whole tensor as it is stored, and without its padding."""
    first = next(iter(local.values()))
    if not first:
        return (), ()
    if rule.pad and rule.shape is None and rule.unpadded_shape is None:
        raise InvalidError("The files do not say how much of it is padding. Add unpadded_shape.")
    stated = rule.shape or (ANY_LENGTH,) * len(first)
    if isinstance(spec, MeshShardingSpec):
        if len(stated) == len(first):
            stated = tuple(_length(spec, dim, local) if n == ANY_LENGTH else n for dim, n in enumerate(stated))
        shape = filled("shape", stated, first)
    else:
        stops = zip(*(shard.box.stops for shard in (rule.shards.shards if rule.shards else ())), strict=True)
        bounds = tuple(map(max, stops))
        shape = filled("shape", rule.shape or bounds, bounds)
    stored = rule.padded(shape, spec)
    return stored, rule.unpadded(stored) or shape


def _length(spec: MeshShardingSpec, dim: int, local: Mapping[int, Shape]) -> int:
    """The whole length of a dim that the rule leaves open. Only an even split tells it."""
    first = next(iter(local.values()))
    cuts = spec.cuts(first)[dim]
    if not cuts:
        return first[dim]
    if isinstance(outermost := cuts[0][1], Fused):
        return sum(outermost.sizes)
    if any(isinstance(cut, Fused) for _, cut in cuts):
        raise InvalidError(f"The length of dim {dim} does not follow from its shards. Add shape.")
    shards = prod(spec.mesh.shape[index] for index, _ in cuts)
    for rank, other in local.items():
        if shards > 1 and len(other) == len(first) and other[dim] != first[dim]:
            raise InvalidError(
                f"It has the shape {list(first)} on rank {min(local)} and {list(other)} on rank {rank}, which is no "
                "even split. If the split is meant to be uneven, give the whole tensor's shape in the rule."
            )
    return ShardingPolicy(shards, dim).get_unsharded_shape([first] * shards)[dim]
