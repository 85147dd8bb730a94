"""Giving a checkpoint's tensors the shards and the padding of a target."""

from collections.abc import Mapping
from dataclasses import replace

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, warn
from reshard.sharding.box import Box, Shape
from reshard.sharding.layout import Assignment, Layout
from reshard.sharding.layout import MeshLike as MeshLike
from reshard.sharding.mesh import Mesh
from reshard.sharding.names import leaders
from reshard.storage.places import PathLike
from reshard.text import brief, count, some
from reshard.transforms.views import Placed, crop, pad

LayoutLike = Layout | PathLike


def as_mesh(mesh: MeshLike) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    return Mesh.parse(mesh) if isinstance(mesh, str) else Mesh(mesh)


def as_layout(layout: LayoutLike | None, mesh: MeshLike | None = None) -> Layout:
    """Without a layout, the default one of the mesh."""
    mesh = None if mesh is None else as_mesh(mesh)
    if layout is None:
        return Layout(mesh, defaults=True)
    if isinstance(layout, Layout):
        return layout if mesh is None else layout.on(mesh)
    if not isinstance(layout, str) and not hasattr(layout, "__fspath__"):
        raise InvalidError(f"A layout is a reshard.Layout or the path of a file, not {brief(layout)}.")
    return Layout.load(layout, mesh)


def place(checkpoint: Checkpoint, mesh: MeshLike | None, layout: LayoutLike | None) -> Checkpoint:
    layout = as_layout(layout, mesh)
    if not (layout.rules or layout.deals or layout.defaults):
        warn(f"{layout.source} has no rules, so all is replicated. For the mesh's default layout, add defaults = true.")
    if layout.files or any(deal.local for deal in layout.deals):
        warn(
            f"{layout.source}: files and local describe a source. A target has its own file names and whole numbering."
        )
    aliases = checkpoint.aliases
    assigned = layout.assign(
        {name: tensor.shape for name, tensor in checkpoint.tensors.items()},
        checkpoint.config() if layout.defaults and "tp" in layout.mesh.names else None,
        unpadded_shapes=_unpadded_shapes(checkpoint.tensors),
        tied={*aliases, *aliases.values()},
    )

    # Tied names stay one tensor, placed by the name that the layout knows, unless it wants them placed differently.
    ties: dict[Tensor, Assignment] = {}
    for name in sorted(assigned, key=lambda name: not assigned[name].named):
        ties.setdefault(checkpoint.tensors[name], assigned[name])
    placed = {tensor: _placed(tensor, assignment) for tensor, assignment in ties.items()}
    tensors = {name: placed[tensor] for name, tensor in checkpoint.tensors.items()}
    apart = [name for name, own in assigned.items() if own.named and own != ties[checkpoint.tensors[name]]]
    if apart:
        warn(f"The layout places tied tensors differently, so these become copies of their own: {some(apart)}.")
        tensors |= {name: _placed(checkpoint.tensors[name], assigned[name]) for name in apart}
    _warn_of_trimmed(checkpoint.tensors, tensors)
    return replace(checkpoint, tensors=tensors)


def trim_padding(checkpoint: Checkpoint) -> Checkpoint:
    """Without the padding that a layout once added: for a target that has no shards, and so no use for it."""
    unpadded = {checkpoint.tensors[name]: shape for name, shape in _unpadded_shapes(checkpoint.tensors).items()}
    trimmed = checkpoint.map_tensors(lambda _, tensor: crop(tensor, Box.whole(unpadded.get(tensor, tensor.shape))))
    _warn_of_trimmed(checkpoint.tensors, trimmed.tensors)
    return trimmed


def _unpadded_shapes(tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
    """Optimizer state is padded like its parameter."""
    shapes = {name: tensor.unpadded_shape for name, tensor in tensors.items() if tensor.unpadded_shape is not None}
    for name, leader in leaders({name: tensor.shape for name, tensor in tensors.items()} if shapes else {}).items():
        if leader.same_shape and leader.name in shapes:
            shapes.setdefault(name, shapes[leader.name])
    return shapes


def _placed(tensor: Tensor, assignment: Assignment) -> Tensor:
    spec, shape, unpadded_shape, _ = assignment
    if shape != tensor.shape:
        tensor = pad(crop(tensor, Box.whole(unpadded_shape)), shape)
    placed = Placed(tensor, spec)
    placed.unpadded_shape = None if unpadded_shape == shape else unpadded_shape
    return placed


def _warn_of_trimmed(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    changes = [
        f"{name} {list(old.shape)} to {list(new.shape)}"
        for name, old in before.items()
        if (new := after[name]).shape != old.shape and (new.unpadded_shape or new.shape) != old.shape
    ]
    if changes:
        warn(f"Left out the source's padding of {count(len(changes), 'tensor')}: {some(changes, 3)}.")
