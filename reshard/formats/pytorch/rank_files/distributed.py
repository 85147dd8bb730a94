"""Whole tensors from the DTensors and ShardedTensors that the ranks of a job pickled, one part each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from operator import index
from typing import Any, NamedTuple

from reshard.checkpoint.computed import reduced
from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, check_shape, check_stored_as, crop
from reshard.errors import DamagedError, InvalidError
from reshard.formats.pytorch.pickles.inert import Global, Inert, fields, global_name, state_fields
from reshard.formats.pytorch.saved.tensors import SavedTensor, as_shape, saved_tensor, wrapper_subclass
from reshard.sharding.box import Box, Shape
from reshard.sharding.mesh import MAX_RANKS, Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.nested import product
from reshard.sharding.placements import Partial, Placement, Replicate, Shard, StridedShard
from reshard.sharding.split_factors import readings

_MAX_BOXES = 1 << 16  # of one tensor on one rank


class RankNode(NamedTuple):
    """What one rank has saved under some name."""

    rank: int
    file: str
    node: Any


@dataclass(frozen=True)
class DTensorForm:
    """How a job's torch spells a DTensor. Its private fields change between releases."""

    kind: Global
    spec: Inert

    @property
    def mesh_fields(self) -> dict[str, Any]:
        return fields(fields(self.spec)["mesh"])

    @property
    def mesh_names(self) -> tuple[str, ...]:
        return _mesh_names(self.mesh_fields)


class SavedDTensor(ShardedTensor):
    form: DTensorForm


class _Wrapper(NamedTuple):
    """A pickled tensor subclass, which holds other tensors in its state."""

    kind: Global
    shape: Shape
    dtype: str | None
    state: Any


def _wrapper(name: str, part: RankNode) -> _Wrapper:
    if (found := wrapper_subclass(part.node)) is None:
        raise _disagreement(name, "its kind, shape or dtype")
    _, (kind, dtype, shape, *_), state = found
    return _Wrapper(kind, as_shape(shape), global_name(dtype), state)


def united_tensor(name: str, parts: Sequence[RankNode]) -> ShardedTensor:
    """Call it in ``parsing``. Raises ``DamagedError`` if the parts do not fit, ``InvalidError`` for an unknown kind."""
    wrappers = [_wrapper(name, part) for part in parts]
    if len({(wrapper.kind.name, wrapper.shape, wrapper.dtype) for wrapper in wrappers}) > 1:
        raise _disagreement(name, "its kind, shape or dtype")
    kind, shape, dtype = wrappers[0].kind, wrappers[0].shape, dtype_named(wrappers[0].dtype)
    check_shape(name, shape, dtype)
    states = [wrapper.state for wrapper in wrappers]
    if kind.name == "ShardedTensor":
        shards = [shard for part in zip(parts, states, strict=True) for shard in _listed_shards(*part, dtype)]
        return ShardedTensor(name, shape, dtype, shards)
    attributes = list(map(state_fields, states))
    tensor = _from_dtensors(name, shape, dtype, parts, attributes)
    tensor.form = DTensorForm(kind, attributes[0]["_spec"])
    return tensor


def _disagreement(name: str, subject: str) -> DamagedError:
    return DamagedError(
        f"The ranks disagree on tensor {name!r}: {subject}. Their files may be from different runs, or from pipeline "
        "stages that number their entries alike. Use the files of one save, or leave it out with --exclude."
    )


def _dense(node: object) -> SavedTensor:
    if (local := saved_tensor(node)) is None:
        inner = wrapper_subclass(node)
        raise InvalidError(f"Its shards are of the class {inner[0] if inner else global_name(node)}, not tensors.")
    return local


def _listed_shards(part: RankNode, state: Any, dtype: DType) -> list[StoredShard]:
    """A ShardedTensor lists the box of each of its local shards."""
    shards = []
    for shard in map(fields, state[0]):
        metadata = fields(shard["metadata"])
        box = Box(as_shape(metadata["shard_offsets"]), as_shape(metadata["shard_sizes"]))
        locate = partial(_checked_data, part.file, _dense(shard["tensor"]), box.lengths, dtype)
        shards.append(StoredShard(box, f"rank:{part.rank}/cpu", locate))
    return shards


def _checked_data(file: str, local: SavedTensor, shape: Shape, dtype: DType) -> Tensor:
    check_stored_as(file, (shape, dtype), (local.shape, local.dtype))
    return local.data()


class _Cutting(NamedTuple):
    """What all ranks of a DTensor have in common. The rest is each one's coordinate."""

    names: tuple[str, ...]
    sizes: Shape
    placements: tuple[Placement, ...]
    order: Shape  # of mesh dimensions, where the spec lists one
    maybe_fsdp2: bool


class _Local(NamedTuple):
    part: RankNode
    coordinate: Shape
    tensor: SavedTensor


def _placement(node: Inert) -> Placement:
    match node.name:
        case "Shard":
            return Shard(fields(node)["dim"])
        case "_StridedShard":
            return StridedShard(fields(node)["dim"], fields(node)["split_factor"])
        case "Replicate":
            return Replicate()
        case "Partial" | "_Partial":
            reduce_op = fields(node)["reduce_op"]
            return Partial(reduce_op if isinstance(reduce_op, str) else repr(reduce_op))
    raise InvalidError(f"Its placement {node.name} is not supported.")


def _mesh_names(mesh: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(mesh.get("mesh_dim_names") or mesh.get("_mesh_dim_names") or ())


def _mesh_sizes(mesh: Mapping[str, Any]) -> Shape:
    if (ranks := saved_tensor(mesh.get("mesh"))) is not None:  # up to torch 2.9
        return ranks.shape
    layout = fields(mesh["_layout"])
    sizes = [fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(product(size if isinstance(size, int) else as_shape(size)) for size in sizes)


def _cutting(spec: Mapping[str, Any], mesh: Mapping[str, Any]) -> _Cutting:
    sizes = as_shape(_mesh_sizes(mesh))
    if prod(sizes) > MAX_RANKS:
        raise ValueError("a mesh has more ranks than any cluster")
    names = _mesh_names(mesh) or tuple(f"dim_{i}" for i in range(len(sizes)))
    if len(names) != len(sizes) or len(spec["placements"]) != len(sizes) or not all(type(n) is str for n in names):
        raise ValueError("a mesh has not one name and one placement for each dimension")
    order = as_shape([dim for entry in spec.get("shard_order") or () for dim in as_shape(entry.args[1])])
    placements = tuple(map(_placement, spec["placements"]))
    return _Cutting(names, sizes, placements, order, spec.get("use_strided_shard_as_shard_order") is not False)


@lru_cache(maxsize=256)
def _specs(cutting: _Cutting, ranks: Shape | None, shape: Shape) -> list[MeshShardingSpec]:
    """What the placements may mean. A Partial cuts nothing, so here it counts as a copy."""
    for placement in cutting.placements:
        if isinstance(placement, StridedShard) and placement.split_factor > _MAX_BOXES:
            raise ValueError("a shard has more runs than any real one")
    mesh = Mesh(dict(zip(cutting.names, cutting.sizes, strict=True)), ranks=ranks)
    placements = [Replicate() if placement.is_partial() else placement for placement in cutting.placements]
    spec = MeshShardingSpec(mesh, placements, [cutting.names[dim] for dim in cutting.order])
    return readings(spec, shape) if cutting.maybe_fsdp2 else [spec]


def _from_dtensors(
    name: str, shape: Shape, dtype: DType, parts: Sequence[RankNode], attributes: Sequence[Mapping[str, Any]]
) -> SavedDTensor:
    cuttings, held = set(), []
    for part, own in zip(parts, attributes, strict=True):
        spec_fields = fields(own["_spec"])
        mesh = fields(spec_fields["mesh"])
        cuttings.add(_cutting(spec_fields, mesh))
        if (coordinate := mesh["_coordinate_on_dim"]) is not None:  # a rank outside the mesh holds nothing
            held.append(_Local(part, tuple(map(index, coordinate)), _dense(own["_local_tensor"])))
    if len(cuttings) > 1:
        raise _disagreement(name, "its mesh or placements")
    [cutting] = cuttings

    # Several meshes hold a copy each where a tensor lies on one dimension of a larger mesh.
    by_coordinate = sorted(held, key=lambda local: local.coordinate)
    one_mesh = len(held) == len({local.coordinate for local in held}) == prod(cutting.sizes)
    ranks = tuple(local.part.rank for local in by_coordinate) if one_mesh else None
    spec = _fitting_spec(name, shape, dtype, _specs(cutting, ranks, shape), held)
    shards = _shards(name, shape, spec, cutting.placements, held)
    partial_value = any(placement.is_partial() for placement in cutting.placements)
    return SavedDTensor(name, shape, dtype, shards, spec if one_mesh and not partial_value else None)


@lru_cache(maxsize=4096)
def _holding(spec: MeshShardingSpec, shape: Shape, coordinate: Shape) -> tuple[Shape, list[tuple[Box, Shape]]]:
    """A rank's local shape, and each of its boxes with its offset in the local tensor."""
    if prod(map(len, spec.runs(shape, coordinate))) > _MAX_BOXES:
        raise ValueError("a shard has more runs than any real one")
    boxes = [(shard.box, shard.local_offsets) for shard in spec.local_shards(shape, coordinate)]
    return spec.compute_local_shape(shape, coordinate), boxes


def _fitting_spec(
    name: str, shape: Shape, dtype: DType, specs: Sequence[MeshShardingSpec], held: Sequence[_Local]
) -> MeshShardingSpec:
    """The reading of the placements that gives every rank the shape that it has saved."""
    for spec in specs:
        for local in held:
            expected, found = _holding(spec, shape, local.coordinate)[0], local.tensor
            if found.dtype is not dtype or (expected != found.shape and not (0 in expected and 0 in found.shape)):
                break
        else:
            return spec
    raise DamagedError(
        f"Cannot read tensor {name!r}: {local.part.file} holds its shard as {found.dtype} of shape "
        f"{list(found.shape)}, but its placements {list(spec.placements)} give {dtype} of shape {list(expected)}. "
        "Its place in the tensor cannot be trusted: save the checkpoint again, or leave the tensor out with --exclude.",
        local.part.file,
    )


def _shards(
    name: str, shape: Shape, spec: MeshShardingSpec, placements: Sequence[Placement], held: Sequence[_Local]
) -> list[StoredShard]:
    partials = [(dim, p.reduce_op, spec.mesh.shape[dim]) for dim, p in enumerate(placements) if isinstance(p, Partial)]
    if len({"sum" if op == "avg" else op for _, op, _ in partials}) > 1:
        raise InvalidError(f"Its placements {list(placements)} give another value for each order of reducing.")
    copies: dict[Shape, int] = {}
    groups: dict[tuple[int, Shape], list[_Local]] = {}  # of the ranks whose values are reduced to one
    for local in held:
        copy = copies[local.coordinate] = copies.get(local.coordinate, -1) + 1
        kept = tuple(0 if p.is_partial() else i for i, p in zip(local.coordinate, placements, strict=True))
        groups.setdefault((copy, kept), []).append(local)

    shards = []
    for group in groups.values():
        if len(group) != prod(size for _, _, size in partials):
            raise DamagedError(f"Tensor {name!r} is a Partial, and some rank's part is missing. Restore its file.")
        tensors = [local.tensor for local in sorted(group, key=lambda local: local.coordinate)]
        for box, local_offsets in _holding(spec, shape, group[0].coordinate)[1]:
            locate = partial(_reduced, tensors, partials, Box(local_offsets, box.lengths))
            shards.append(StoredShard(box, f"rank:{group[0].part.rank}/cpu", locate))
    return shards


def _reduced(tensors: Sequence[SavedTensor], partials: Sequence[tuple[int, str, int]], window: Box) -> Tensor:
    """``tensors`` are in mesh order, and are reduced along one mesh dimension after the other."""
    values = [crop(tensor.data(), window) for tensor in tensors]
    for _, reduce_op, size in partials:
        step = len(values) // size
        values = [reduced(values[first::step], reduce_op) for first in range(step)]
    return values[0]
