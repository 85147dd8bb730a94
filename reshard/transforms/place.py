"""Giving a checkpoint's tensors the shards of a target."""

from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.sharding.defaults import default_specs
from reshard.sharding.mesh import Mesh
from reshard.storage.places import PathLike
from reshard.transforms.views import Placed

MeshLike = Mesh | Mapping[str, int] | str
LayoutLike = PathLike


def as_mesh(mesh: MeshLike) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    return Mesh.parse(mesh) if isinstance(mesh, str) else Mesh(mesh)


def place(checkpoint: Checkpoint, mesh: MeshLike | None, layout: LayoutLike | None) -> Checkpoint:
    if mesh is None or layout is not None:
        raise ReshardError("--layout is not implemented.")
    specs = default_specs(as_mesh(mesh), {name: tensor.shape for name, tensor in checkpoint.tensors.items()})
    return checkpoint.map_tensors(lambda name, tensor: Placed(tensor, specs[name]))
