"""Take a distributed training checkpoint in any layout and give it back in any other.

Start with ``open``, ``convert`` and ``diff``. Each name is imported on first use, so torch and zarr load only
for the calls that need them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reshard.errors import ReshardError as ReshardError
    from reshard.errors import ReshardWarning as ReshardWarning
    from reshard.formats.native.zarr_dtypes import register_zarr_dtypes as register_zarr_dtypes
    from reshard.ops.convert import convert as convert
    from reshard.ops.diff import diff as diff
    from reshard.ops.open import open as open
    from reshard.ops.verify import verify as verify
    from reshard.sharding.mesh import Mesh as Mesh
    from reshard.sharding.mesh_spec import MeshShardingSpec as MeshShardingSpec
    from reshard.sharding.metadata import DevicePlacementSpec as DevicePlacementSpec
    from reshard.sharding.metadata import LocalShard as LocalShard
    from reshard.sharding.metadata import ShardMetadata as ShardMetadata
    from reshard.sharding.placements import Fused as Fused
    from reshard.sharding.placements import Partial as Partial
    from reshard.sharding.placements import Replicate as Replicate
    from reshard.sharding.placements import Shard as Shard
    from reshard.sharding.placements import StridedShard as StridedShard
    from reshard.sharding.specs import ChunkShardingSpec as ChunkShardingSpec
    from reshard.sharding.specs import EnumerableShardingSpec as EnumerableShardingSpec

_EXPORTS = {
    "errors": "ReshardError ReshardWarning",
    "formats.native.zarr_dtypes": "register_zarr_dtypes",
    "ops.convert": "convert",
    "ops.diff": "diff",
    "ops.redistribute": "redistribute",
    "ops.verify": "verify",
    "ops.zarr_store": "zarr_store",
    "sharding.layout": "Layout",
    "sharding.policy": "ShardingPolicy",
    "transforms.recipes.recipe": "Recipe",
    "training.save": "save async_save",
    "training.load": "load",
    "training.per_rank": "PerRank",
    "training.plugins": "StorageReader StorageWriter",
    "training.runs": "latest_checkpoint prune_checkpoints",
    "ops.open": "open",
    "sharding.mesh": "Mesh",
    "sharding.mesh_spec": "MeshShardingSpec",
    "sharding.metadata": "DevicePlacementSpec LocalShard ShardMetadata",
    "sharding.placements": "Fused Partial Replicate Shard StridedShard",
    "sharding.specs": "ChunkShardingSpec EnumerableShardingSpec",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'reshard' has no attribute {name!r}")
    return getattr(import_module(f"reshard.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
