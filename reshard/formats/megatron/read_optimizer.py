"""Brings each layout of the optimizer to one form: ``optimizer.state.<kind>.<key>``, in the shape of ``<key>``."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import EntryPath, IntKey, flatten
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, crop
from reshard.errors import DamagedError, damaged, parsing, warn
from reshard.formats.megatron.args import read_args
from reshard.formats.megatron.buckets import BUCKET, UnnamedError, name_buckets, rounds_to
from reshard.formats.megatron.common import with_objects, without
from reshard.formats.megatron.names import EXPERTS, OUTPUT_LAYER, PER_RANK, STATE, state_name
from reshard.formats.unsupported import UnsupportedError
from reshard.models.names import MEGATRON_EMBEDDING
from reshard.sharding.box import Box, Shape
from reshard.sharding.tiling import Grid
from reshard.transforms.reshape import reshape

_SAVE_AGAIN = "To carry it over, resume in Megatron-LM and save with --dist-ckpt-optim-fully-reshardable."


def with_named_optimizer(checkpoint: Checkpoint, true_shapes: Mapping[str, Shape]) -> Checkpoint:
    """``true_shapes`` are those of the tensors that are stored flattened."""
    checkpoint = checkpoint.map_tensors(
        lambda name, t: _unflattened(name, t, true_shapes[name]) if name in true_shapes else t
    )
    _warn_of_shifted_embedding(checkpoint)
    checkpoint = _unchained(_with_named_buckets(_without_gathered_state(checkpoint)))
    return _refuse_rearranged_experts(checkpoint, flattened=bool(true_shapes))


def _unflattened(name: str, stored: Tensor, shape: Shape) -> Tensor:
    """``fully_sharded_model_space`` stores a tensor as (number of shards along each dim..., elements of a shard)."""
    counts = stored.shape[:-1]
    fits = len(counts) == len(shape) and 0 not in stored.shape and prod(shape) == prod(stored.shape)
    if not fits or any(size % count for size, count in zip(shape, counts, strict=True)):
        raise damaged(
            f"The metadata of {name!r}", f"gives {list(stored.shape)} the impossible true shape {list(shape)}"
        )
    lengths = tuple(size // count for size, count in zip(shape, counts, strict=True))
    grid = Grid.regular(shape, lengths)
    placements = {shard.shard_offsets[:-1]: shard.placement for shard in reversed(stored.spec.split(stored.shape))}

    def shard(position: Shape) -> Tensor:
        return reshape(crop(stored, Box((*position, 0), (*(1,) * len(shape), stored.shape[-1]))), lengths)

    positions = map(grid.position, range(len(grid)))
    shards = [
        StoredShard(box, placements.get(p), partial(shard, p), name) for box, p in zip(grid, positions, strict=True)
    ]
    return ShardedTensor(name, shape, stored.dtype, shards)


def _without_gathered_state(checkpoint: Checkpoint) -> Checkpoint:
    if not any(
        (match := PER_RANK.fullmatch(name)) and match["rest"].startswith("param_state/") for name in checkpoint.objects
    ):
        return checkpoint
    warn(
        f"Left out the optimizer of {checkpoint.location}: its layout, dp_zero_gather_scatter, pickles flat buffers "
        f"that name no parameter. The model is complete. {_SAVE_AGAIN}"
    )
    return without(checkpoint, lambda name: PER_RANK.fullmatch(name) or name.startswith("optimizer."))


def _with_named_buckets(checkpoint: Checkpoint) -> Checkpoint:
    buckets = {name: tensor for name, tensor in checkpoint.tensors.items() if BUCKET.fullmatch(name)}
    if not buckets:
        return checkpoint
    try:
        states = name_buckets({n: t for n, t in checkpoint.tensors.items() if n not in buckets}, buckets)
    except UnnamedError as reason:
        warn(
            f"The optimizer's master weights and moments in {checkpoint.location} lack parameter names, as {reason}. "
            f"They stay flat buckets, of use only to Megatron at the same TP, PP and EP. The model is complete. "
            f"{_SAVE_AGAIN}"
        )
        return checkpoint

    # Each rank repeats the optimizer's settings. The sizes of its buckets mean nothing once these are gone.
    per_rank = [match for name in checkpoint.objects if (match := PER_RANK.fullmatch(name))]
    named = without(checkpoint.with_values(states), PER_RANK.fullmatch)
    for match in per_rank:
        if match["rank"] == "0" and not match["rest"].startswith("per_bucket_numel"):
            owner: EntryPath = ("optimizer", IntKey(int(match["optimizer"]))) if match["optimizer"] else ("optimizer",)
            try:
                with parsing(checkpoint.location, "a checkpoint with the settings of an optimizer"):
                    stored: Any = checkpoint.objects[match[0]]()
                    settings = flatten({match["rest"].partition("/")[0]: stored[0]}, lambda _: False)
                    named = with_objects(named, {(*owner, *path): partial(copy, value) for path, value in settings})
            except DamagedError as error:
                named = named.with_values({match[0]: error})
    return named


def _unchained(checkpoint: Checkpoint) -> Checkpoint:
    """Under expert parallelism, the names may start with ``chained_1.`` for experts and ``chained_0.`` for the rest."""
    states = [match for name in checkpoint.tensors if (match := STATE.fullmatch(name))]
    if not states or any(match["optimizer"] != str(int(EXPERTS in match["key"])) for match in states):
        return checkpoint
    short = {match[0]: state_name(match["kind"], match["key"]) for match in states}
    return replace(checkpoint, entries={short.get(name, name): entry for name, entry in checkpoint.entries.items()})


def _refuse_rearranged_experts(checkpoint: Checkpoint, *, flattened: bool) -> Checkpoint:
    """Two kinds of experts save their weights in the usual order, but their optimizer state as it lies in memory."""
    states = [name for name in checkpoint.tensors if STATE.fullmatch(name) and "experts." in name]
    args = read_args(checkpoint) if states else {}
    causes = {}
    for name in states:
        if flattened and EXPERTS in name and args.get("moe_grouped_gemm") and args.get("moe_use_legacy_grouped_gemm"):
            causes[name] = "transposed by the legacy grouped GEMM"
        elif f"{EXPERTS}linear_fc1." in name and args.get("moe_mlp_glu_interleave_size"):
            causes[name] = "interleaved by --moe-mlp-glu-interleave-size"
        elif "shared_experts.linear_fc1." in name and args.get("moe_shared_expert_glu_interleave_size"):
            causes[name] = "interleaved by --moe-shared-expert-glu-interleave-size"
    advice = "which is not supported. Convert the model alone, with --exclude 'optimizer.*'."
    refused = {name: UnsupportedError(f"{name!r} was saved {cause}, {advice}") for name, cause in causes.items()}
    return checkpoint.with_values(refused)


def _warn_of_shifted_embedding(checkpoint: Checkpoint) -> None:
    """Megatron-Core 0.16 can save a tied embedding's state from the wrong place in its buffer."""
    weight, master = (
        checkpoint.tensors.get(name) for name in (MEGATRON_EMBEDDING, state_name("param", MEGATRON_EMBEDDING))
    )
    if weight is None or master is None or OUTPUT_LAYER in checkpoint.tensors or master.dtype.name != "float32":
        return
    try:
        if master.shape != weight.shape or rounds_to(master, weight):
            return
    except DamagedError:
        return  # it is reported when the tensor is read
    warn(
        f"The master weights of {MEGATRON_EMBEDDING} in {checkpoint.location} do not round to the model's. "
        "Megatron-Core 0.16 saves them and their moments wrongly for some tied embeddings under pipeline parallelism. "
        "The model is unharmed: to take it alone, add --exclude 'optimizer.*'."
    )
