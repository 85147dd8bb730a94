"""Writes ``torch_dist``: a DCP checkpoint of the sharded entries, and ``common.pt`` with all others."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.engine.sink import Sink
from reshard.errors import parsing, warn
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions
from reshard.formats.megatron.args import ARGS, namespace, read_args
from reshard.formats.megatron.common import with_objects, without
from reshard.formats.megatron.files import BACKEND_FILE, COMMON_FILE
from reshard.formats.megatron.keys import cut_by_layer, with_distributed_keys
from reshard.formats.megatron.names import SHARDED_OBJECT, is_megatron_model
from reshard.formats.megatron.write_optimizer import from_torch_optimizer, in_reshardable_layout
from reshard.formats.pytorch.dcp.write import write_entries
from reshard.formats.pytorch.for_torch import values_for_all_ranks
from reshard.formats.pytorch.saved.entries import nested
from reshard.formats.pytorch.saved.values import saved_bytes
from reshard.models.names import EXTRA_STATE, MEGATRON_EMBEDDING
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.text import some

_BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
# Megatron-LM takes a checkpoint without a version for a very old one.
_DEFAULTS = {"iteration": 0, "checkpoint_version": 3.0}


def write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    checkpoint = _with_whole_objects(checkpoint)
    if is_megatron_model(checkpoint.tensors):
        tensors, sharded, common = _for_megatron(checkpoint)
    else:
        warn(
            f"The tensors keep their names ({some(checkpoint.tensors, 2)}), but a Megatron GPTModel asks for others, "
            f"such as {MEGATRON_EMBEDDING}. To give it those, use --recipe hf-to-megatron, --strip-prefix or --rename."
        )
        tensors, (sharded, common) = dict(checkpoint.tensors), _split_objects(checkpoint, extra_states=False)

    shards = write_entries({**{key: cut_by_layer(key, tensor) for key, tensor in tensors.items()}, **sharded})
    documents = [(COMMON_FILE, saved_bytes(common)), (BACKEND_FILE, json.dumps(_BACKEND).encode())]
    return replace(shards, documents=lambda: (*asset_documents(checkpoint), *shards.documents(), *documents))


def _with_whole_objects(checkpoint: Checkpoint) -> Checkpoint:
    """DCP and torch.save files open a sharded object, such as a rank's random state, into many entries."""
    paths = {name: checkpoint.path(name) for name in (*checkpoint.tensors, *checkpoint.objects)}
    opened = {name: path for name, path in paths.items() if len(path) > 1 and SHARDED_OBJECT.fullmatch(str(path[0]))}
    parts: dict[str, dict[EntryPath, object]] = {}
    for name, path in opened.items():
        tensor = checkpoint.tensors.get(name)
        value = checkpoint.objects[name]() if tensor is None else TensorValue(read_array(name, tensor))
        parts.setdefault(str(path[0]), {})[path[1:]] = value
    rest = without(checkpoint, lambda name: name in opened)
    return with_objects(rest, {(name,): partial(nested, entries) for name, entries in parts.items()})


def _split_objects(checkpoint: Checkpoint, *, extra_states: bool) -> tuple[dict[str, object], dict[str, Any]]:
    """The object entries that the loader asks for one by one, and the nested dict of the others."""
    sharded, common = {}, {}
    for name, value in values_for_all_ranks(checkpoint, "Megatron").items():
        if SHARDED_OBJECT.fullmatch(name) or (extra_states and name.endswith(EXTRA_STATE)):
            sharded[name] = value
        else:
            first, *others = checkpoint.path(name)
            common[str(first), *others] = value
    return sharded, nested(common)


def _for_megatron(checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, object], dict[str, Any]]:
    args, expert_parallel = read_args(checkpoint), _mesh_has_expert_parallelism(checkpoint)
    with parsing(checkpoint.location, "a checkpoint whose optimizer settings make sense"):
        checkpoint, settings = from_torch_optimizer(checkpoint, args)
        sharded, common = _split_objects(checkpoint, extra_states=True)
        if settings is not None:
            common["optimizer"] = {**common.get("optimizer", {}), **settings}
        tensors, sharded = with_distributed_keys(checkpoint.tensors, sharded, args)
        tensors, common = in_reshardable_layout(tensors, common, expert_parallel=expert_parallel)
    if isinstance(common.get(ARGS), Mapping):
        has_rng = any(name.startswith("rng_state/") for name in sharded)
        common[ARGS] = namespace(
            {"no_save_rng": not has_rng, "no_save_optim": "optimizer" not in common} | common[ARGS]
        )
    return tensors, sharded, common | {key: value for key, value in _DEFAULTS.items() if key not in common}


def _mesh_has_expert_parallelism(checkpoint: Checkpoint) -> bool | None:
    """None unless the target's mesh names ``ep``."""
    for tensor in checkpoint.tensors.values():
        if isinstance(spec := tensor.spec, MeshShardingSpec) and "ep" in spec.mesh.names:
            return spec.mesh.shape[spec.mesh.index("ep")] > 1
    return None
