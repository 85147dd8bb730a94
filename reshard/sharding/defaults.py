"""The layouts that a mesh's dimension names stand for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from math import prod
from typing import Any

from reshard.errors import InvalidError, warn
from reshard.sharding.box import Shape, ceil_div
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.names import Leader, leaders
from reshard.sharding.placements import Placement, Shard
from reshard.sharding.rules import balanced_counts, holder_of
from reshard.sharding.tensor_parallel import EMBEDDINGS, HEADS, TOWER, TensorParallel
from reshard.text import count, some, suggest

DATA_PARALLEL = ("dp", "fsdp", "dp_shard")
KNOWN_DIMENSIONS = (*DATA_PARALLEL, "replicate", "dp_replicate", "ddp", "tp", "ep", "pp")
LARGE_MATRIX = 1 << 20  # elements

_LAYER = re.compile(r"((?:^|.*?\.)(?:layers?|h|blocks?))\.(\d{1,9})\.")
_EXPERT = re.compile(r"((?:^|.*?\.)(?:local_)?experts)\.(\d{1,9})\.")
_STACKED_EXPERTS = re.compile(r"(?:^|\.)experts\.")
_STACKED_LAYERS = re.compile(r"(?:^|\.)decoder\.layers\.(?!\d)")  # Megatron's, with the layer on dim 0
_FIRST_STAGE = EMBEDDINGS | {"wpe", "embed", "embedding", "embed_in", "position_embeddings"}
_LAST_STAGE = HEADS | {"norm", "ln_f", "final_layernorm", "final_layer_norm", "embed_out", "score"}


def check_dimensions(mesh: Mesh) -> None:
    for name in mesh.names:
        if name not in KNOWN_DIMENSIONS:
            raise InvalidError(
                f"The mesh dimension {name!r} has no default layout.{suggest(name, KNOWN_DIMENSIONS)} "
                "Any other name needs rules in a layout file."
            )


class DefaultLayout:
    """The default specs of one checkpoint. ``tied`` has the names that share a tensor with another."""

    def __init__(
        self, mesh: Mesh, shapes: Mapping[str, Shape], config: Mapping[str, Any] | None, tied: Collection[str]
    ) -> None:
        check_dimensions(mesh)
        self._mesh, self._shapes, self._leaders = mesh, shapes, leaders(shapes)
        absent = {leader.name: shapes[name] for name, leader in self._leaders.items() if leader.same_shape}
        parameters = absent | {name: shape for name, shape in shapes.items() if name not in self._leaders}
        self._tp = TensorParallel(mesh.sizes.get("tp", 1), parameters, config)
        self._layers, self._experts = _stacks(_LAYER, parameters), _stacks(_EXPERT, parameters)
        self._layers |= {name: shape[0] for name, shape in parameters.items() if _STACKED_LAYERS.search(name) and shape}
        heads = [name for name in parameters if HEADS & set(name.split(".")[-2:-1]) and not _LAYER.match(name)]
        self._head_is_embedding = all(name in tied for name in heads)
        # A large mixture of experts has a hundred thousand tensors, but only a few hundred specs.
        self._select, self._spec = cache(Mesh.select), cache(_cutting_in_turn)
        self._uncut: list[str] = []
        self._found_experts = False

    def spec(self, name: str, mesh: Mesh) -> MeshShardingSpec:
        """``mesh`` is the part of the whole mesh that the tensor may lie on."""
        shape, (parameter, same_shape) = self._shapes[name], self._leaders.get(name, Leader(name, True))
        placements: dict[str, Placement] = {}
        stacked = bool(_STACKED_LAYERS.search(parameter)) and same_shape and len(shape) > 1
        if stacked and "pp" in mesh.names:
            placements["pp"] = Shard(0)
        elif mesh.sizes.get("pp", 1) > 1:
            mesh = self._select(mesh, "pp", self._stages(parameter, mesh.sizes["pp"]))
        if "ep" in mesh.names and (expert := _EXPERT.match(parameter)):
            # As torch.chunk cuts, so that experts lie alike whether they are stacked or not.
            holder = int(expert[2]) // ceil_div(self._experts[expert[1]], mesh.sizes["ep"])
            mesh = self._select(mesh, "ep", range(holder, holder + 1))
            self._found_experts = True
        elif "ep" in mesh.names and _STACKED_EXPERTS.search(parameter) and len(shape) > 1:
            placements["ep"] = Shard(1 if stacked else 0)
            self._found_experts = True
        if "tp" in mesh.names:
            if same_shape and (cut := self._tp.cut(parameter)):
                placements["tp"] = cut
            elif len(shape) > 1 and prod(shape) >= LARGE_MATRIX and name == parameter:
                self._uncut.append(name)
        placements |= {dim: Shard(0) for dim in mesh.names if dim in DATA_PARALLEL and shape}
        return self._spec(mesh, *placements.items())

    def _stages(self, name: str, stages: int) -> range:
        first, last = range(1), range(stages - 1, stages)
        if TOWER.search(name):
            return first
        if layer := _LAYER.match(name):
            stage = holder_of(int(layer[2]), balanced_counts(self._layers[layer[1]], stages))
            return range(stage, stage + 1)
        modules = set(name.split(".")[:-1])
        if self._head_is_embedding and modules & (EMBEDDINGS | HEADS):
            return range(0, stages, stages - 1)
        return first if modules & _FIRST_STAGE else last if modules & _LAST_STAGE else range(stages)

    def report(self) -> None:
        """Warn of what came out otherwise than the mesh suggests, in the specs made so far."""
        sizes = self._mesh.sizes
        for note in dict.fromkeys(self._tp.notes):
            warn(note)
        if self._uncut and sizes["tp"] > 1:
            warn(
                f"tp does not know {count(len(self._uncut), 'large matrix', 'large matrices')}, and replicates: "
                f"{some(self._uncut, 3)}. To cut them, give them rules in a layout file."
            )
        if sizes.get("ep", 1) > 1 and not self._found_experts:
            warn("ep found no names with 'experts', and replicates everything. Say what to cut in a layout file.")
        if sizes.get("pp", 1) > max(1, layers := max(self._layers.values(), default=0)):
            warn(f"pp={sizes['pp']} found {count(layers, 'numbered layer')}, so some stages get none.")


def _cutting_in_turn(mesh: Mesh, *placements: tuple[str, Placement]) -> MeshShardingSpec:
    return MeshShardingSpec(mesh, dict(placements), order=[name for name, _ in placements])


def _stacks(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, int]:
    """How many numbered modules each list of them has, by the list's name."""
    sizes: dict[str, int] = {}
    for match in filter(None, map(pattern.match, names)):
        sizes[match[1]] = max(sizes.get(match[1], 0), int(match[2]) + 1)
    return sizes
