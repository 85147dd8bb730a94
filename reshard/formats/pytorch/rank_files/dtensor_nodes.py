"""A DTensor as the inert nodes that torch pickles it to."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.tensor import Tensor
from reshard.formats.pytorch.pickles.inert import Global, Inert, Size, fields
from reshard.formats.pytorch.rank_files.distributed import DTensorForm
from reshard.sharding.box import Shape, row_major_strides
from reshard.sharding.mesh import Mesh
from reshard.sharding.placements import Cut, Placement, StridedShard

_SPEC_MODULE = "torch.distributed.tensor._dtensor_spec"
_LAYOUT_MODULE = "torch.distributed._mesh_layout"


def current_form(device: str) -> DTensorForm:
    """The fields of torch 2.13 and 2.16: each ignores those that it lacks. A None is filled in for each rank."""
    layout = Global(_LAYOUT_MODULE, "_MeshLayout").instance({"axes": None})
    names = "_rank_map _mesh_dim_names _root_mesh _flatten_rank_map _thread_id _flatten_mapping _dim_group_names"
    mesh_fields = dict.fromkeys([*names.split(), "_rank", "_coordinate_on_dim", "_hash"])
    mesh = Global("torch.distributed.device_mesh", "DeviceMesh").instance(
        {"_device_type": device.partition(":")[0], "_layout": layout, "_preserve_rank_order": False, **mesh_fields}
    )
    spec_fields = {
        "mesh": mesh,
        "placements": (Global("torch.distributed.tensor.placement_types", "Shard").instance(None),),
        "tensor_meta": Global(_SPEC_MODULE, "TensorMeta").instance(None),
        **dict.fromkeys(["shard_order", "use_strided_shard_as_shard_order", "_hash"]),
    }
    spec = Global(_SPEC_MODULE, "DTensorSpec").instance(spec_fields)
    return DTensorForm(Global("torch.distributed.tensor", "DTensor"), spec)


def _like(model: Inert, values: dict[str, Any]) -> Inert:
    """An object of the same class, with new values in the fields that it has."""
    return Inert(model.maker, (), False, {name: values.get(name, old) for name, old in fields(model).items()})


class DTensorNodes:
    """Spells the DTensors of one rank of a mesh, with the fields that ``form`` has."""

    def __init__(self, form: DTensorForm, mesh: Mesh, rank: int) -> None:
        self._form, self._world, self._rank = form, mesh, rank
        self._spec_fields = fields(form.spec)
        self._meshes: dict[tuple[str, ...], Inert] = {}
        self._specs: dict[tuple[object, ...], Inert] = {}

    def dtensor(self, tensor: Tensor, placements: dict[str, Placement], local: object) -> Inert:
        """``placements`` names the mesh dimensions that the tensor lies on."""
        dtype = Global("torch", tensor.dtype.name)
        strides = row_major_strides([max(length, 1) for length in tensor.shape])
        key = (tensor.shape, dtype, *placements.items())
        if key not in self._specs:
            meta = Inert(self._spec_fields["tensor_meta"].maker, (Size(tensor.shape), strides, dtype), False)
            self._specs[key] = self._spec(placements, meta)
        layout, device = Global("torch.serialization", "_get_layout")("torch.strided"), Global("torch", "device")("cpu")
        return Global("torch._tensor", "_rebuild_from_type_v2")(
            Global("torch._utils", "_rebuild_wrapper_subclass"),
            self._form.kind,
            (self._form.kind, dtype, tensor.shape, strides, 0, layout, device, False),
            (None, {"_local_tensor": local, "_spec": self._specs[key]}),
        )

    def _spec(self, placements: dict[str, Placement], meta: Inert) -> Inert:
        strided = any(isinstance(placement, StridedShard) for placement in placements.values())
        cut_by: dict[int, Shape] = {}
        for mesh_dim, placement in enumerate(placements.values()):
            if isinstance(placement, Cut):
                cut_by[placement.dim] = (*cut_by.get(placement.dim, ()), mesh_dim)
        order = tuple(Inert(Global(_SPEC_MODULE, "ShardOrderEntry"), entry, False) for entry in sorted(cut_by.items()))
        values = {
            "mesh": self._mesh(tuple(placements)),
            "placements": tuple(map(self._placement, placements.values())),
            "tensor_meta": meta,
            "shard_order": None if strided else order,
            "use_strided_shard_as_shard_order": strided,
            "_hash": None,
        }
        return _like(self._form.spec, values)

    def _placement(self, placement: Placement) -> Inert:
        module = self._spec_fields["placements"][0].maker.module
        name = "_StridedShard" if isinstance(placement, StridedShard) else type(placement).__name__
        return Global(module, name).instance(dict(vars(placement)))

    def _mesh(self, names: tuple[str, ...]) -> Inert:
        if names not in self._meshes:
            self._meshes[names] = _like(self._spec_fields["mesh"], self._mesh_values(names))
        return self._meshes[names]

    def _mesh_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        world, own = self._world, self._world.submesh(*names, rank=self._rank)
        dims = [world.index(name) for name in names]
        all_ranks, own_ranks = _ranks(world), _ranks(own)
        groups = [(_group_name(world, self._rank, dim), world.names[dim]) for dim in dims]
        return {
            "_mesh_dim_names": names,
            "mesh_dim_names": names,
            "_coordinate_on_dim": own.coordinate(self._rank),
            "_rank": self._rank,
            "_root_mesh": None if names == world.names else self._mesh(world.names),
            "_layout": self._layout(own.shape, [row_major_strides(world.shape)[dim] for dim in dims]),
            "_rank_map": TensorValue(np.array(all_ranks, np.int32)),
            "_flatten_rank_map": all_ranks,
            "mesh": TensorValue(np.array(own_ranks, np.int32).reshape(own.shape)),
            "_flatten_mesh_list": own_ranks,
            "_dim_group_names": [group for group, _ in groups],
            "_dim_group_infos": [
                ("" if group == "0" else f"ptd:{group}", list(_ranks(world.submesh(name, rank=self._rank))), group)
                for group, name in groups
            ],
            "_flatten_mapping": {},
            "_parent_mesh": None,
            "_thread_id": None,
            "_hash": None,
        }

    def _layout(self, sizes: Shape, strides: Sequence[int]) -> Inert | None:
        model = self._form.mesh_fields.get("_layout")
        if model is None:
            return None
        # An axis of one rank has no modes.
        modes = [((size,), (step,)) if size > 1 else ((), ()) for size, step in zip(sizes, strides, strict=True)]
        axes = (Global(_LAYOUT_MODULE, "_FlatLayout").instance({"shape": n, "stride": step}) for n, step in modes)
        return _like(model, {"axes": tuple(axes), "shape": sizes, "stride": tuple(strides)})


def _ranks(mesh: Mesh) -> Shape:
    return tuple(map(mesh.rank, mesh.coordinates()))


def _group_name(mesh: Mesh, rank: int, dim: int) -> str:
    """torch numbers process groups as they are made. This is a rank's group in the first mesh that a job makes."""
    if mesh.shape[dim] == mesh.size:
        return "0"
    earlier = sum(mesh.size // size for size in mesh.shape[:dim] if size != mesh.size)
    coordinate = mesh.coordinate(rank) or ()
    others = [other for other in range(mesh.ndim) if other != dim]
    position = sum(coordinate[other] * prod(mesh.shape[o] for o in others if o > other) for other in others)
    return str(1 + earlier + position)
