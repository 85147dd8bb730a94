"""How vLLM cuts each tensor: as the family declares, but only into equal shares."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.models.declared_cuts import Indivisible, cut_of
from reshard.models.families.family import Model
from reshard.models.frameworks import vllm
from reshard.models.naming import PackedTensor, packed_tensors
from reshard.sharding.box import Shape
from reshard.sharding.local import local_tensors
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.placements import Partial, Placement, Replicate, Shard
from reshard.sharding.specs import ListedShards, ShardingSpec
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Scope
from reshard.transforms.views import Placed


class Sharded(NamedTuple):
    role: str  # of its first weight
    shape: Shape
    spec: MeshShardingSpec


def sharded_tensors(model: Model, ranks: int, *, deals_experts: bool) -> dict[str, Sharded]:
    """Every weight of the model by vLLM's name. Raises ``Indivisible``."""
    mesh = Mesh({"tp": ranks})

    @cache
    def sharded(role: str, shape: Shape, placement: Placement) -> Sharded:
        spec = MeshShardingSpec(mesh, {"tp": placement})
        if len({local.shape for local in local_tensors(spec, shape)}) > 1:
            raise Indivisible(f"tp={ranks} gives no equal shares of {role} {list(shape)}")
        return Sharded(role, shape, spec)

    if model.has("sinks") and ranks > (heads := model.axes["kv_heads"].units):
        raise Indivisible(f"tp={ranks} exceeds {heads} KV heads, which vLLM does not repeat for this family")
    if "experts" in model.axes and ranks > (experts := model.axes["experts"].units):
        raise Indivisible(f"tp={ranks} exceeds {experts} experts")
    return {
        name: sharded(stored.weights[0].role, stored.shape, _placement(model, stored, ranks, deals_experts))
        for name, stored in packed_tensors(model, vllm.naming(model)).items()
    }


def _placement(model: Model, stored: PackedTensor, ranks: int, deals_experts: bool) -> Placement:
    if stored.expert_dim is not None and deals_experts:
        return Shard(stored.expert_dim)
    if stored.expert_dim is not None and stored.tp is None:  # every rank adds this bias before their outputs are summed
        return Partial()
    return cut_of(model, stored, ranks) or Replicate()


def with_stored_cuts(checkpoint: Checkpoint, model: Model, ranks: int, *, deals_experts: bool) -> Checkpoint:
    """Hugging Face's tensors are parts of vLLM's fused and padded ones, and so have lost the record of their shards."""
    mesh, shapes = Mesh({"tp": ranks}), {name: tensor.shape for name, tensor in checkpoint.distinct_tensors.items()}
    in_vllm = sharded_tensors(model, ranks, deals_experts=deals_experts).values()
    vocabularies = {each.role: each for each in in_vllm if each.role in ("embedding", "head")}
    specs: dict[Tensor, ShardingSpec] = {}
    for name, stored in packed_tensors(model, model.hf, shapes).items():
        tensor, role = checkpoint.tensors[name], stored.weights[0].role
        if (padded := vocabularies.get(role)) and padded.shape != tensor.shape:
            boxes = ((shard.box.intersect(tensor.box), shard.placement) for shard in padded.spec.split(padded.shape))
            specs[tensor] = ListedShards(ShardMetadata(*box, placement) for box, placement in boxes if box)
        elif not (deals_experts and role.startswith("expert_")):  # an expert that was dealt is whole on its rank
            with suppress(Indivisible):
                if cut := cut_of(model, stored, ranks):
                    specs[tensor] = MeshShardingSpec(mesh, {"tp": cut})
    placed = {tensor: Placed(tensor, spec) for tensor, spec in specs.items() if spec != tensor.spec}
    return checkpoint.with_values({name: placed[t] for name, t in checkpoint.tensors.items() if t in placed})


def translated(checkpoint: Checkpoint, direction: Callable[[Run], None]) -> tuple[Checkpoint, list[str]]:
    """With the names of the tensors that the model has no place for."""
    run = Run(checkpoint, Scope({}, {}, checkpoint, reverse=direction is vllm.from_hf), lambda _: vllm)
    direction(run)
    return run.checkpoint, [name for name in run.checkpoint.tensors if name not in run.accounted]
