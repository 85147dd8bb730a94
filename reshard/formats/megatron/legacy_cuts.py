"""How tensor parallelism cuts each parameter. The legacy files do not record it, so only known names are joined."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, crop
from reshard.errors import DamagedError
from reshard.formats.megatron.names import OUTPUT_LAYER
from reshard.formats.unsupported import UnsupportedError
from reshard.models.names import MEGATRON_EMBEDDING
from reshard.sharding.box import replaced

# The first that matches the end of a name gives the dim that is cut, or None for a copy on each rank.
_CUTS = {
    r"(layernorm\.|\.[eh]norm\.|\.layer_norm_)(weight|bias)": None,  # not any norm: TP cuts that of a Mamba mixer
    r"\.(linear_proj|linear_fc2)\.bias\d*": None,
    r"\.router\.(weight|bias|expert_bias|local_tokens_per_expert)|\.gate_weight|position_embeddings\.weight": None,
    r"\.(linear_proj|linear_fc2)\.weight\d*": 1,
    r"\.(linear_qkv|linear_fc1|linear_q_proj|linear_q_up_proj|linear_kv_up_proj|eh_proj)\.(weight|bias)\d*": 0,
    r"(word_embeddings|^output_layer)\.weight": 0,
}
_FC1 = re.compile(r"linear_fc1\.(?:weight|bias)(\d*)$")


class RankTensor(NamedTuple):
    tensor: Tensor
    tensor_rank: int
    rank: int
    file: str


def whole_tensor(name: str, tensors: Mapping[str, Sequence[RankTensor]], ranks: int) -> Tensor:
    """One of the ``tensors`` from its shards on ``ranks`` tensor-parallel ranks, which other ranks may repeat."""
    parts = tensors[name]
    local = parts[0].tensor
    for other in parts:
        if (other.tensor.shape, other.tensor.dtype) != (local.shape, local.dtype):
            raise DamagedError(
                f"Tensor {name!r} is {local.dtype} {list(local.shape)} in {parts[0].file}, but {other.tensor.dtype} "
                f"{list(other.tensor.shape)} in {other.file}. Use the files of one save.",
                other.file,
            )
    if len({part.tensor_rank for part in parts}) < ranks:
        raise DamagedError(
            f"Tensor {name!r} is in {parts[0].file}, but not in the files of all {ranks} tensor-parallel ranks. Use "
            "the files of one save, or leave the tensor out with --exclude."
        )

    dim = _cut_dim(name, local) if ranks > 1 else None
    if (
        dim is not None
        and name == OUTPUT_LAYER
        and tensors.get(MEGATRON_EMBEDDING, parts)[0].tensor.shape != local.shape
    ):
        raise _unknown_cut(name)  # a reward model's head has this name too, and each rank has all of it
    sections = 2 if dim is not None and _is_gated(name, tensors) else 1
    shards = []
    for part in parts:
        for section in range(sections):
            window = box = local.box
            if dim is not None:
                length = local.shape[dim] // sections
                window = box.along(dim, section * length, length)
                box = box.along(dim, (section * ranks + part.tensor_rank) * length, length)
            shards.append(StoredShard(box, f"rank:{part.rank}/cpu", partial(crop, part.tensor, window), part.file))
    shape = local.shape if dim is None else replaced(local.shape, dim, local.shape[dim] * ranks)
    return ShardedTensor(name, shape, local.dtype, shards)


def _cut_dim(name: str, local: Tensor) -> int | None:
    for ending, dim in _CUTS.items():
        if re.search(f"(?:{ending})$", name) and (dim is None or len(local.shape) == (1 if "bias" in name else 2)):
            return dim
    raise _unknown_cut(name)


def _unknown_cut(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Megatron's legacy files do not say how tensor parallelism cut {name!r}, and it is no parameter that reshard "
        "knows. Leave it out with --exclude, or have Megatron-LM save the checkpoint with --ckpt-format torch_dist."
    )


def _is_gated(name: str, tensors: Mapping[str, Sequence[RankTensor]]) -> bool:
    """A gated fc1 gives twice the features that its fc2 takes. Each rank then holds gate rows, and then up rows."""
    if not _FC1.search(name):
        return False
    rows = tensors[name][0].tensor.shape[0]
    fc2 = tensors.get(_FC1.sub(r"linear_fc2.weight\1", name))
    columns = fc2[0].tensor.shape[1:] if fc2 else ()
    if columns not in ((rows,), (rows / 2,)):
        raise UnsupportedError(
            f"{name!r} has no linear_fc2 that fits it, to tell whether it is gated. Leave it out with --exclude."
        )
    return columns != (rows,)
