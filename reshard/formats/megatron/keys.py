"""From the names of a model's ``state_dict`` to the keys and objects that Megatron's distributed loader asks for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.formats.megatron.names import (
    EXPERT_NUMBER,
    FUSED_NORMS,
    LAYER_NUMBER,
    LAYERS,
    SHARDED_OBJECT,
    STATE,
    sharded_object_name,
    stacked_dims,
)
from reshard.models.names import EXTRA_STATE
from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards
from reshard.transforms.reshape import reshape
from reshard.transforms.views import Placed, concat

_NUMBERED_EXPERT = re.compile(r"\.experts\.(?:local_experts\.\d+\.)?(.+?)\d*$")
_UNSTACKING = ("heterogeneous_layers_config_path", "hybrid_override_pattern", "hetereogenous_dist_checkpoint")


def with_distributed_keys(
    tensors: Mapping[str, Tensor], objects: Mapping[str, object], args: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, object]]:
    """``objects`` are the sharded ones and the extra states. Keys that Megatron itself made stay as they are."""
    if any(EXTRA_STATE in name and SHARDED_OBJECT.fullmatch(name) for name in objects):
        return dict(tensors), _extra_states(tensors, transformer_engine=False) | dict(objects)

    stack_layers = _layers_are_alike(tensors, args)
    stacks: dict[str, dict[Shape, str]] = defaultdict(dict)
    for name in [*tensors, *(name for name in objects if not SHARDED_OBJECT.fullmatch(name))]:
        key, index = _key(name, tensors, stack_layers=stack_layers)
        if (other := stacks[key].setdefault(index, name)) != name:
            raise ReshardError(f"{other!r} and {name!r} would both be Megatron's {key!r}. Leave one of them out.")

    keyed: dict[str, Tensor] = {}
    sharded = {name: value for name, value in objects.items() if SHARDED_OBJECT.fullmatch(name)}
    for key, names in stacks.items():
        grid = _grid(key, names)
        if all(name in tensors for name in names.values()):
            keyed[key] = _stacked(key, grid, [tensors[names[index]] for index in sorted(names)])
        else:
            sharded |= {sharded_object_name(key, index, grid): [objects[name]] for index, name in names.items()}
    return keyed, _extra_states(keyed, transformer_engine=True) | sharded


def _layers_are_alike(tensors: Mapping[str, Tensor], args: Mapping[str, Any]) -> bool:
    """Megatron stacks its layers, unless they differ or its settings allow them to."""
    if any(args.get(pattern) not in (None, 1) for pattern in ("moe_layer_freq", "linear_attention_freq")):
        return False
    if any(args.get(key) for key in _UNSTACKING):
        return False
    layers: dict[str, set[str]] = defaultdict(set)
    for name in tensors:
        if name.startswith(LAYERS) and (number := LAYER_NUMBER.search(name)):
            layers[number[0]].add(name[number.end() :])
    return len(set(map(frozenset, layers.values()))) == 1


def _key(name: str, tensors: Collection[str], *, stack_layers: bool) -> tuple[str, Shape]:
    """A name's key, and its index in the key's stacked dims."""
    index: Shape = ()
    if expert := EXPERT_NUMBER.search(name):
        name, index = _NUMBERED_EXPERT.sub(r".experts.experts.\1", name), (int(expert[0]),)
    if number := LAYER_NUMBER.search(name):
        before, inner = name[: number.start()], name[number.end() + 1 :]
        layer = f"{before}{number[0]}."
        # Only the local layers have an input norm of their own before linear_qkv, and only they rename their norms.
        if f"{layer}input_layernorm.weight" in tensors and f"{layer}self_attention.linear_qkv.weight" in tensors:
            for own, fused in FUSED_NORMS.items():
                inner = fused + inner.removeprefix(own) if inner.startswith(own) and EXTRA_STATE not in inner else inner
        name, index = (before + inner, (int(number[0]), *index)) if stack_layers else (layer + inner, index)
    return name, index


def _grid(key: str, indices: Collection[Shape]) -> Shape:
    if len(set(map(len, indices))) > 1:
        raise ReshardError(f"{key!r} is there both stacked and layer by layer. Leave one of the two out.")
    grid = tuple(max(column) + 1 for column in zip(*indices, strict=True))
    if prod(grid) != len(indices):
        missing = next(index for index in product(*map(range, grid)) if index not in indices)
        raise ReshardError(
            f"Megatron stacks every layer and expert in {key!r}, but the one at {list(missing)} is missing. Include it."
        )
    return grid


def _stacked(key: str, grid: Shape, parts: list[Tensor]) -> Tensor:
    if not grid:
        return parts[0]
    try:
        stack = concat([reshape(part, (1, *part.shape)) for part in parts], 0)
    except InvalidError as error:
        raise ReshardError(f"Megatron stacks every layer and expert in {key!r}, but they differ: {error}") from None
    shards = [
        ShardMetadata((*index, *shard.shard_offsets), (*(1 for _ in index), *shard.shard_lengths), shard.placement)
        for index, part in zip(product(*map(range, grid)), parts, strict=True)
        for shard in part.spec.split(part.shape)
    ]
    return Placed(reshape(stack, (*grid, *parts[0].shape)), ListedShards(shards))


def _extra_states(tensors: Mapping[str, Tensor], *, transformer_engine: bool) -> dict[str, object]:
    """An empty extra state for each module that has one. The loader fails on a missing one, not on a spare one."""
    objects: dict[str, object] = {}
    for key, tensor in tensors.items():
        if key.endswith((".weight", "in_proj.weight.query")) and not STATE.fullmatch(key):
            grid = tensor.shape[: stacked_dims(key)]
            for module in _stateful_modules(key.rpartition(".weight")[0], transformer_engine=transformer_engine):
                for index in product(*map(range, grid)):
                    objects[sharded_object_name(f"{module}.{EXTRA_STATE}", index, grid)] = [None]
    return objects


def _stateful_modules(module: str, *, transformer_engine: bool) -> Iterator[str]:
    parent, _, name = module.rpartition(".")
    if (
        name.startswith("linear_")
        or name in ("eh_proj", "in_proj", "out_proj")
        or (transformer_engine and name.endswith("norm"))
    ):
        yield module
    if name == "final_norm":  # a HybridModel's, which unlike a GPTModel asks for that of its output layer
        yield f"{parent.removesuffix('decoder')}output_layer"
    if transformer_engine and name == "linear_proj":
        yield f"{parent}.core_attention"


def cut_by_layer(key: str, tensor: Tensor) -> Tensor:
    """The loader reads a whole chunk for each part of it that it wants, so no chunk may span layers or experts."""
    dims = min(stacked_dims(key), len(tensor.shape))
    if not dims or not tensor.nbytes:
        return tensor
    shards = []
    for shard in tensor.spec.split(tensor.shape):
        box: Box = shard.box
        for index in product(*map(range, box.offsets[:dims], box.stops[:dims])):
            shards.append(
                ShardMetadata((*index, *box.offsets[dims:]), (1,) * dims + box.lengths[dims:], shard.placement)
            )
    return Placed(tensor, ListedShards(shards))
