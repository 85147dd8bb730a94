"""The layouts that a mesh's dimension names stand for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.roles import Leader
from reshard.errors import warn
from reshard.models.names import EMBEDDINGS, HEADS, tower_of
from reshard.sharding.box import Shape, ceil_div
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Cut, Shard
from reshard.sharding.rulebook import DATA_PARALLEL
from reshard.sharding.rules import balanced_counts, holder_of
from reshard.text import count

_LAYER = re.compile(r"((?:^|.*?\.)(?:layers?|h|blocks?))\.(\d{1,9})\.")
_EXPERT = re.compile(r"((?:^|.*?\.)(?:local_)?experts)\.(\d{1,9})\.")
_STACKED_EXPERTS = re.compile(r"(?:^|\.)experts\.")
_STACKED_LAYERS = re.compile(r"(?:^|\.)decoder\.layers\.(?!\d)")  # Megatron's, with the layer on dim 0
_FIRST_STAGE = EMBEDDINGS | {"wpe", "embed", "embedding", "embed_in", "position_embeddings"}
_LAST_STAGE = HEADS | {"norm", "ln_f", "final_layernorm", "final_layer_norm", "embed_out", "score"}


class DefaultLayout:
    """The default specs of one checkpoint. ``shapes`` are without padding, and ``ruled`` names have a rule instead."""

    def __init__(
        self,
        mesh: Mesh,
        checkpoint: Checkpoint,
        shapes: Mapping[str, Shape],
        leaders: Mapping[str, Leader],
        ruled: Collection[str],
    ) -> None:
        self._mesh, self._shapes, self._leaders = mesh, shapes, leaders
        absent = {leader.name: shapes[name] for name, leader in self._leaders.items() if leader.same_shape}
        parameters = absent | {name: shape for name, shape in shapes.items() if name not in self._leaders}
        self._tp = None
        if "tp" in mesh.names:
            from reshard.models.tensor_parallel import TensorParallel  # it loads all the families

            self._tp = TensorParallel(mesh.sizes["tp"], checkpoint, parameters, ruled)
        self._layers = _numbered(_LAYER, parameters if "pp" in mesh.names else ())
        self._experts = _numbered(_EXPERT, parameters if "ep" in mesh.names else ())
        self._stacked = {
            name: shape[0]
            for name, shape in parameters.items()
            if "decoder." in name and shape and _STACKED_LAYERS.search(name)
        }
        self._head_is_embedding = "pp" in mesh.names and _lacks_own_head(parameters, checkpoint.aliases)
        self._spec = cache(_cutting_in_turn)
        self._found_experts = False

    def spec(self, name: str, mesh: Mesh) -> MeshShardingSpec:
        """``mesh`` is the part of the whole mesh that the tensor may lie on."""
        shape, (parameter, same_shape) = self._shapes[name], self._leaders.get(name, (name, True))
        sizes, stacked = mesh.sizes, parameter in self._stacked and same_shape and len(shape) > 1
        parts: dict[str, range] = {}
        cuts: dict[str, Cut] = {}
        if stacked and "pp" in sizes:
            cuts["pp"] = Shard(0)
        elif sizes.get("pp", 1) > 1:
            parts["pp"] = self._stages(parameter, sizes["pp"])
        if "ep" in sizes and (expert := self._experts.get(parameter)):
            # As torch.chunk cuts, so that experts lie alike whether they are stacked or not.
            holder = expert.number // ceil_div(expert.total, sizes["ep"])
            parts["ep"] = range(holder, holder + 1)
            self._found_experts = True
        elif "ep" in sizes and _STACKED_EXPERTS.search(parameter) and len(shape) > 1:
            cuts["ep"] = Shard(1 if stacked else 0)
            self._found_experts = True
        if self._tp and same_shape and (cut := self._tp.cut(parameter)):
            cuts["tp"] = cut
        return self._spec(mesh, tuple(parts.items()), tuple(cuts.items()), not shape)

    def _stages(self, name: str, stages: int) -> range:
        first, last = range(1), range(stages - 1, stages)
        if tower_of(name):
            return first
        if layer := self._layers.get(name):
            stage = _stage_of(layer, stages)
            return range(stage, stage + 1)
        modules = set(name.split(".")[:-1])
        if self._head_is_embedding and modules & (EMBEDDINGS | HEADS):
            return range(0, stages, stages - 1)
        return first if modules & _FIRST_STAGE else last if modules & _LAST_STAGE else range(stages)

    def report(self, *, computes: bool) -> None:
        """Warn of what came out otherwise than the mesh suggests, in the specs made so far."""
        sizes = self._mesh.sizes
        if self._tp:
            self._tp.report(computes=computes)
        if sizes.get("ep", 1) > 1 and not self._found_experts:
            warn("ep found no names with 'experts', and replicates everything. Say what to cut in a layout file.")
        layers = max([0, *self._stacked.values(), *(layer.total for layer in self._layers.values())])
        if sizes.get("pp", 1) > max(1, layers):
            warn(
                f"pp={sizes['pp']} found {count(layers, 'numbered layer')}, so some stages get none. "
                "Choose a smaller pp, or place the tensors in a layout file."
            )


def _lacks_own_head(parameters: Iterable[str], aliases: Mapping[str, str]) -> bool:
    heads = (name for name in parameters if name.rpartition(".")[0].rpartition(".")[2] in HEADS)
    tied = {*aliases, *aliases.values()}
    return all(name in tied or _LAYER.match(name) for name in heads)


def _cutting_in_turn(
    mesh: Mesh, parts: Iterable[tuple[str, range]], cuts: Iterable[tuple[str, Cut]], is_scalar: bool
) -> MeshShardingSpec:
    """Data parallelism cuts what the others have left, as FSDP2 does."""
    for name, indices in parts:
        mesh = mesh.select(name, indices)
    placements = dict(cuts) | {name: Shard(0) for name in mesh.names if name in DATA_PARALLEL and not is_scalar}
    return MeshShardingSpec(mesh, placements, order=list(placements))


class _Numbered(NamedTuple):
    """One of a list of numbered modules."""

    number: int
    total: int


def _numbered(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, _Numbered]:
    """The module of each name that has one. The pattern captures the list's name and the number."""
    found = {name: match.groups() for name in names if (match := pattern.match(name))}
    distinct = set(found.values())
    totals = {owner: number + 1 for owner, number in sorted((owner, int(text)) for owner, text in distinct)}
    modules = {(owner, text): _Numbered(int(text), totals[owner]) for owner, text in distinct}
    return {name: modules[owner, text] for name, (owner, text) in found.items()}


@lru_cache(maxsize=1024)
def _stage_of(layer: _Numbered, stages: int) -> int:
    return holder_of(layer.number, balanced_counts(layer.total, stages))
