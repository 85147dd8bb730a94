"""Writing a sharded state."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import numpy as np

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.shards import repeated
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import FilePart, Sink, SlotTable
from reshard.errors import ReshardError, warn
from reshard.formats.assets import asset_documents
from reshard.formats.base import warn_of_dropped_objects
from reshard.formats.ranks.write import add_slots
from reshard.formats.safetensors import plan_file
from reshard.formats.vllm.cuts import Sharded, sharded_tensors, translated
from reshard.formats.vllm.format import WRITER, file_name
from reshard.models.declared_cuts import Indivisible
from reshard.models.families.family import Model
from reshard.models.frameworks import vllm
from reshard.sharding.box import replaced
from reshard.sharding.local import LocalTensor, local_tensors
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Shard
from reshard.text import count, some
from reshard.transforms.quantization.coded import coded_weights_of
from reshard.transforms.quantization.settings import settings_of
from reshard.transforms.views import pad

_KERNEL_WIDTH = 128
_MOST_RANKS = 128  # that an error suggests


def write(checkpoint: Checkpoint, mesh: Mesh | None) -> Sink:
    ranks, deals_experts = _parallelism(mesh)
    if CONFIG not in checkpoint.assets:
        raise ReshardError(f"vLLM needs the model's {CONFIG}. Add it and the tokenizer with --assets-from DIR.")
    model = vllm.model_in(checkpoint, vllm.USE_HF)
    wanted = _cut(model, ranks, deals_experts)
    checkpoint = _exactly_the_model(checkpoint, wanted)
    _warn_of_padded_experts(model, 1 if deals_experts else ranks)

    held = {name: _on_ranks(checkpoint.tensors[name], sharded.spec) for name, sharded in wanted.items()}
    one = repeated(np.float32(1).tobytes(), DTYPES["float32"], ())
    held |= dict.fromkeys(vllm.cache_scales(model), _on_ranks(one, MeshShardingSpec(Mesh({"tp": ranks}), {})))
    # The shares are equal, so all ranks have the same header.
    plan = plan_file({name: (locals_[0].shape, tensor.dtype) for name, (tensor, locals_) in held.items()}, WRITER)
    files, slots = [(file_name(rank), plan) for rank in range(ranks)], SlotTable()
    for name in plan.offsets:
        add_slots(slots, name, *held[name], files)
    sizes, headers = {key: plan.size for key, _ in files}, [FilePart(key, 0, plan.header) for key, _ in files]
    return Sink(slots, sizes, headers, documents=partial(asset_documents, checkpoint))


def _parallelism(mesh: Mesh | None) -> tuple[int, bool]:
    sizes = {name: size for name, size in mesh.sizes.items() if size > 1} if mesh else {}
    ranks = sizes.get("tp", 1)
    if mesh is None or sizes not in ({}, {"tp": ranks}, {"tp": ranks, "ep": ranks}):
        raise ReshardError(
            "For vLLM, convert with --mesh tp=N, or with --mesh tp=N,ep=N if the same N ranks deal out the experts."
        )
    return ranks, "ep" in sizes


def _cut(model: Model, ranks: int, deals_experts: bool) -> dict[str, Sharded]:
    if deals_experts and "experts" not in model.axes:
        raise ReshardError("The model has no experts to deal out. Leave ep out of --mesh.")
    try:
        return sharded_tensors(model, ranks, deals_experts=deals_experts)
    except Indivisible as error:
        possible, heads = [], model.axes["heads"].units
        for other in (divisor for divisor in range(1, _MOST_RANKS + 1) if heads % divisor == 0):
            with suppress(Indivisible):
                sharded_tensors(model, other, deals_experts=deals_experts)
                possible.append(other)
        raise ReshardError(f"vLLM cannot run this: {error}. The model takes tp={some(possible, 12)}.") from None


def _warn_of_padded_experts(model: Model, shares: int) -> None:
    """The loader puts a tensor that is too small into a corner of its parameter, with only a line in its log."""
    if (inner := model.axes.get("expert_ffn")) and (width := inner.length // shares) % _KERNEL_WIDTH:
        warn(
            f"A rank's experts are {width} wide. vLLM's FlashInfer TRT-LLM and AITER kernels may pad that to a "
            f"multiple of {_KERNEL_WIDTH}, and would then load them wrongly. On a GPU, use --moe-backend triton."
        )


def _exactly_the_model(checkpoint: Checkpoint, wanted: dict[str, Sharded]) -> Checkpoint:
    """Under vLLM's names. Its loader fails on a tensor too many or too few."""
    warn_of_dropped_objects(checkpoint, "vLLM's folder")
    spare = [name for name in checkpoint.tensors if name in checkpoint.roles.states or name.endswith(".inv_freq")]
    if spare:
        warn(f"Left out {count(len(spare), 'tensor')} that a server has no use for: {some(spare, 3)}.")
    checkpoint = checkpoint.only(checkpoint.tensors.keys() - spare)
    if settings_of(checkpoint) or coded_weights_of(checkpoint.tensors):
        raise ReshardError(
            "How vLLM holds quantised weights depends on its kernels. Add --dequantize, or use --to hf, "
            "which vLLM loads too."
        )

    checkpoint, others = translated(checkpoint, vllm.from_hf)
    if others:
        raise ReshardError(
            f"The model of this {CONFIG} has no place for {count(len(others), 'tensor')}: {some(others)}. Take a "
            "prefix off with --strip-prefix, rename them with --recipe, or leave them out with --exclude."
        )
    if missing := [name for name in wanted if name not in checkpoint.tensors]:
        raise ReshardError(
            f"The source lacks the weights for {count(len(missing), 'tensor')} of vLLM's: {some(missing)}. "
            f"Check that the {CONFIG} is this model's, or add them with --fill-from."
        )
    return checkpoint


def _on_ranks(tensor: Tensor, spec: MeshShardingSpec) -> tuple[Tensor, list[LocalTensor]]:
    if spec.placements[0].is_partial():  # the first rank has the values, and the others zeros
        tensor = pad(tensor, replaced(tensor.shape, 0, tensor.shape[0] * spec.mesh.size))
        spec = MeshShardingSpec(spec.mesh, {"tp": Shard(0)})
    return tensor, local_tensors(spec, tensor.shape)
