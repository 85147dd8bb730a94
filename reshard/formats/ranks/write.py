"""Writing one safetensors file for each rank."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from operator import mul

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.tensor import Tensor
from reshard.engine.plan import Plan
from reshard.engine.sink import FilePart, Sink, SlotTable, Transfer, slot_boxes
from reshard.errors import ReshardError
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions
from reshard.formats.entries import encoded_value, nested_paths
from reshard.formats.ranks.index import (
    INDEX,
    OBJECTS,
    Index,
    TensorRecord,
    file_name,
    index_holders,
    label,
    sealed,
)
from reshard.formats.ranks.tensors import LocalView
from reshard.formats.safetensors import FilePlan, plan_file
from reshard.sharding.box import Box, Shape, row_major_strides
from reshard.sharding.local import LocalTensor, local_tensors
from reshard.sharding.mesh import MAX_RANKS
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.specs import ListedShards, ShardingSpec


def write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    """Each name of a tie gets the values, since a rank loads its file with no help from us."""
    specs = {name: _stored_spec(tensor) for name, tensor in checkpoint.tensors.items()}
    locals_of = {name: local_tensors(specs[name], tensor.shape) for name, tensor in checkpoint.tensors.items()}
    world_size = 1 + max((local.rank for held in locals_of.values() for local in held), default=0)
    if world_size > MAX_RANKS:
        raise ReshardError(f"The shards name rank {world_size - 1:,}, which is too many files. Give a --mesh.")

    contents: list[dict[str, tuple[Shape, DType]]] = [{} for _ in range(world_size)]
    for name, held in locals_of.items():
        for local in held:
            if name + local.suffix in contents[local.rank]:
                raise ReshardError(f"A tensor and a shard would both be called {name + local.suffix!r}. Rename one.")
            contents[local.rank][name + local.suffix] = local.shape, checkpoint.tensors[name].dtype

    index = sealed(INDEX, _index(checkpoint, specs, world_size))
    encoded = {name: encoded_value(name, read()) for name, read in checkpoint.objects.items()}
    values = sealed(OBJECTS, encoded) if encoded else {}
    sources = [Transfer(name, tensor, None) for name, tensor in checkpoint.tensors.items()]
    checkpoint_id = options.checkpoint_id or Plan(sources, extras=lambda: (index, values)).fingerprint
    holders = index_holders(len(index[INDEX]), world_size)
    files = []
    for rank, content in enumerate(contents):
        metadata = label(rank, checkpoint_id) | (index if rank in holders else {}) | (values if rank == 0 else {})
        files.append((file_name(rank, world_size), plan_file(content, metadata)))
    # In the order of the files, in which the widest types come first.
    slots = SlotTable()
    for name in sorted(checkpoint.tensors, key=lambda name: -checkpoint.tensors[name].dtype.alignment):
        add_slots(slots, name, checkpoint.tensors[name], locals_of[name], files)
    return Sink(
        slots,
        {key: plan.size for key, plan in files},
        [FilePart(key, 0, plan.header) for key, plan in files],
        documents=partial(asset_documents, checkpoint),
    )


def _stored_spec(tensor: Tensor) -> ShardingSpec:
    spec = tensor.spec
    if isinstance(spec, MeshShardingSpec):
        return spec.reduced()
    return spec.compact(tensor.shape) if isinstance(spec, ListedShards) else spec


def _index(checkpoint: Checkpoint, specs: Mapping[str, ShardingSpec], world_size: int) -> Index:
    numbers = {spec: number for number, spec in enumerate(dict.fromkeys(specs.values()))}
    return Index(
        world_size,
        {
            name: TensorRecord(tensor.shape, tensor.dtype.name, numbers[specs[name]], tensor.unpadded_shape)
            for name, tensor in checkpoint.tensors.items()
        },
        [spec.to_json() for spec in numbers],
        checkpoint.aliases,
        list(checkpoint.objects),
        nested_paths(checkpoint),
    )


def add_slots(
    slots: SlotTable, name: str, tensor: Tensor, held: list[LocalTensor], files: list[tuple[str, FilePlan]]
) -> None:
    def add(source: Tensor, parts: list[tuple[LocalTensor, Box, Shape]]) -> None:
        """Each part is a box of ``source``, and its corner in a local tensor."""
        numbers, offsets = [], []
        for local, _, corner in parts:
            key, plan = files[local.rank]
            within = sum(map(mul, corner, row_major_strides(local.shape, tensor.dtype.itemsize)))
            numbers.append(slots.file(key))
            offsets.append(plan.offsets[name + local.suffix] + within)
        slots.add(name, source, slot_boxes(source.shape, tuple(box for _, box, _ in parts)), numbers, offsets)

    if all(shard.shard_lengths[1:] == local.shape[1:] for local in held for shard in local.shards):
        # Each box is whole rows of its local tensor, and so one run of its file.
        add(tensor, [(local, shard.box, shard.local_offsets) for local in held for shard in local.shards])
        return
    replicas: dict[object, list[LocalTensor]] = {}
    for local in held:
        replicas.setdefault(tuple((shard.box, shard.local_offsets) for shard in local.shards), []).append(local)
    for copies in replicas.values():
        view = LocalView(tensor, copies[0])
        add(view, [(local, view.box, view.box.offsets) for local in copies])
