"""``_sharding``: the mesh and partition spec of each array. Its chunks do not show them, as replicas divide a shard."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, parsing, warn
from reshard.formats.foreign_zarr.metadata import load_json
from reshard.sharding.box import Shape
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Shard
from reshard.storage.folder import Folder

SHARDING = "_sharding"


def read_specs(folder: Folder) -> dict[str, MeshShardingSpec]:
    """The specs of the arrays that were on a mesh, by array name."""
    if SHARDING not in folder.files:
        return {}
    blob = folder.file(SHARDING)
    try:
        with parsing(blob.name, "a list of JAX shardings"):
            texts = load_json(folder, SHARDING)
            specs = {text: _spec(json.loads(text)) for text in set(texts.values())}
            return {base64.urlsafe_b64decode(key).decode(): spec for key, t in texts.items() if (spec := specs[t])}
    except ReshardError:
        warn(f"{blob.name} is damaged, so each chunk counts as a shard. The values do not depend on this file.")
        return {}


def _spec(sharding: dict[str, Any]) -> MeshShardingSpec | None:
    if sharding["sharding_type"] != "NamedSharding" or not sharding["axis_names"]:
        return None
    ranks = None
    if sharding.get("device_mesh"):
        # Device ids leave gaps between hosts and slices, and ranks do not.
        ids = [device["id"] for device in np.array(sharding["device_mesh"]["mesh"], object).flat]
        ranks = np.argsort(np.argsort(ids)).tolist()
    mesh = Mesh(dict(zip(sharding["axis_names"], sharding["shape"], strict=True)), ranks=ranks)
    placements = {
        axis: Shard(dim)
        for dim, axes in enumerate(sharding["partition_spec"])
        for axis in ([axes] if isinstance(axes, str) else axes or ())
    }
    return MeshShardingSpec(mesh, placements, order=list(placements))


def partition_spec(spec: MeshShardingSpec, shape: Shape) -> list[list[str] | None] | None:
    """The mesh axes that cut each dim, outermost first. None unless JAX can cut so: it takes only even cuts."""
    axes: list[list[str]] = [[] for _ in shape]
    for name in spec.order:
        placement = spec.placements[spec.mesh.index(name)]
        if type(placement) is Shard and -len(shape) <= placement.dim < len(shape):
            axes[placement.dim].append(name)
        elif not placement.is_replicate():
            return None
    sizes = dict(zip(spec.mesh.names, spec.mesh.shape, strict=True))
    even = all(length % prod(sizes[name] for name in names) == 0 for length, names in zip(shape, axes, strict=True))
    return [names or None for names in axes] if even else None


def sharding_documents(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, bytes]]:
    texts = {}
    for name, tensor in tensors.items():
        spec = tensor.spec
        if isinstance(spec, MeshShardingSpec) and (axes := partition_spec(spec, tensor.shape)) is not None:
            sharding = {
                "sharding_type": "NamedSharding",
                "shape": spec.mesh.shape,
                "axis_names": spec.mesh.names,
                "partition_spec": axes,
            }
            texts[base64.urlsafe_b64encode(name.encode()).decode()] = json.dumps(sharding)
    if texts:
        yield SHARDING, json.dumps(texts).encode()
