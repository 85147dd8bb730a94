"""The layouts that a mesh's dimension names stand for."""

from collections.abc import Mapping

from reshard.errors import InvalidError
from reshard.sharding.box import Shape
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.names import optimizer_states
from reshard.sharding.placements import Placement, Shard
from reshard.text import suggest

DATA_PARALLEL = ("dp", "fsdp", "dp_shard")
KNOWN_DIMENSIONS = (*DATA_PARALLEL, "replicate", "dp_replicate", "tp")

_COLUMN_PARALLEL = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "wq", "wk", "wv", "w1", "w3"}
_VOCABULARY_PARALLEL = {"embed_tokens", "lm_head", "tok_embeddings", "output"}
_ROW_PARALLEL = {"o_proj", "down_proj", "wo", "w2"}


def check_dimensions(mesh: Mesh) -> None:
    for name in mesh.names:
        if name not in KNOWN_DIMENSIONS:
            raise InvalidError(f"The mesh dimension {name!r} has no default layout.{suggest(name, KNOWN_DIMENSIONS)}")


def _tensor_parallel_dim(name: str, shape: Shape) -> int | None:
    module = name.split(".")[-2:][0]
    if shape and module in _COLUMN_PARALLEL | _VOCABULARY_PARALLEL:
        return 0
    return 1 if module in _ROW_PARALLEL and len(shape) == 2 else None


def default_specs(mesh: Mesh, shapes: Mapping[str, Shape]) -> dict[str, MeshShardingSpec]:
    check_dimensions(mesh)
    states = optimizer_states(shapes)
    specs = {}
    for name, shape in shapes.items():
        placements: dict[str, Placement] = {dim: Shard(0) for dim in mesh.names if dim in DATA_PARALLEL and shape}
        tp_dim = _tensor_parallel_dim(states[name].stem if name in states else name, shape)
        if "tp" in mesh.names and tp_dim is not None:
            placements = {"tp": Shard(tp_dim), **placements}
        specs[name] = MeshShardingSpec(mesh, placements, order=list(placements))
    return specs
