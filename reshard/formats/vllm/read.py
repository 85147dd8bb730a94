"""Reading a sharded state as a Hugging Face model. The files record no cuts, so all is checked against the config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, as_entries
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, damaged, warn
from reshard.formats import safetensors
from reshard.formats.assets import find_assets
from reshard.formats.base import Source
from reshard.formats.downloads import finished_file
from reshard.formats.ranks.tensors import JoinedTensor
from reshard.formats.vllm.cuts import Sharded, sharded_tensors, translated, with_stored_cuts
from reshard.formats.vllm.format import FILE_NAME, FORMAT, WRITER, file_name
from reshard.models.declared_cuts import Indivisible
from reshard.models.families.family import Model
from reshard.models.frameworks import vllm
from reshard.sharding.local import local_tensors
from reshard.storage.folder import Folder
from reshard.text import some
from reshard.transforms.quantization.settings import settings_of


class _Rank(NamedTuple):
    tensors: dict[str, Tensor]
    files: dict[str, str]  # of each tensor
    next_file: str  # where a tensor would be if the last part were lost
    metadata: dict[str, str]


def read(folder: Folder) -> Checkpoint:
    empty = Checkpoint(FORMAT.name, str(folder), {}, find_assets(folder))
    matches = list(filter(None, map(FILE_NAME.fullmatch, folder.files)))
    try:
        model = _model(empty)
    except ReshardError:
        if len(matches) > 1:
            raise
        warn(f"Reading {matches[0][0]} as it is, with vLLM's names, as no config tells of a model that reshard knows.")
        return safetensors.FORMAT.read(Source(folder, matches[0][0]))
    parts: dict[int, dict[int, str]] = {}
    for match in matches:
        parts.setdefault(int(match["rank"]), {})[int(match["part"])] = match[0]
    ranks = [_read_rank(folder, rank, parts.get(rank, {})) for rank in range(max(parts) + 1)]

    expected, deals_experts = _expected(folder, model, ranks)
    known = {*expected, *vllm.cache_scales(model)}
    if others := sorted({name for rank in ranks for name in rank.tensors} - known):
        raise ReshardError(
            f"{folder} has tensors that vLLM {vllm.VERSION} does not load into this model: {some(others, 3)}. It may "
            f"be of another version. {vllm.USE_LAYOUT}"
        )
    tensors = {name: _joined(name, sharded, ranks) for name, sharded in expected.items()}
    if "experts" in model.axes and not WRITER.items() <= ranks[0].metadata.items():
        warn(
            f"{folder} does not say which kernels vLLM ran when it saved, and some reorder the experts' w13_weight and "
            "w2_weight. They are read as Triton's hold them, which is right if the server had --moe-backend triton."
        )
    checkpoint, _ = translated(replace(empty, entries=as_entries(tensors)), vllm.to_hf)
    return with_stored_cuts(checkpoint, model, len(ranks), deals_experts=deals_experts) if ranks[1:] else checkpoint


def _model(checkpoint: Checkpoint) -> Model:
    folder = checkpoint.location
    if CONFIG not in checkpoint.assets:
        raise ReshardError(f"{folder} has vLLM's files, but no {CONFIG} to tell their cuts. Copy the model's there.")
    if settings_of(checkpoint):
        raise ReshardError(f"{folder} is quantised, and so laid out for the kernels that saved it. {vllm.USE_LAYOUT}")
    return vllm.model_in(checkpoint, vllm.USE_LAYOUT)


def _read_rank(folder: Folder, rank: int, parts: Mapping[int, str]) -> _Rank:
    read = _Rank({}, {}, folder.file(file_name(rank, len(parts))).name, {})
    for part in range(len(parts) or 1):
        if part not in parts:
            raise damaged(folder.file(file_name(rank, part)).name, "is missing")
        blob = finished_file(folder, parts[part])
        file = safetensors.read_whole_tensors(blob)
        if file.unsupported:
            raise ReshardError(f"{blob.name} has {some(file.unsupported, 3)} in an unknown dtype. {vllm.USE_LAYOUT}")
        read.metadata.update(file.metadata)
        for name, tensor in file.tensors.items():
            if read.files.setdefault(name, blob.name) != blob.name:
                raise ReshardError(f"{read.files[name]} and {blob.name} both hold {name!r}. Remove the older save's.")
            read.tensors[name] = tensor
    return read


def _expected(folder: Folder, model: Model, ranks: list[_Rank]) -> tuple[dict[str, Sharded], bool]:
    """The first rank's share of the vocabulary tells how many ranks saved. Also gives whether experts were dealt."""
    whole, first = sharded_tensors(model, 1, deals_experts=False), ranks[0].tensors

    def shares(role: str) -> float:
        held = (name for name in first if name in whole and whole[name].role == role and any(first[name].shape[:1]))
        return next((whole[name].shape[0] / first[name].shape[0] for name in held), 0.0)

    if (saved := shares("embedding")) > len(ranks) and saved.is_integer():
        raise damaged(folder.file(file_name(len(ranks))).name, f"is missing: the other files are of tp={saved:.0f}")
    deals_experts = shares("expert_down") > 1
    try:
        return sharded_tensors(model, len(ranks), deals_experts=deals_experts), deals_experts
    except Indivisible as error:
        raise ReshardError(
            f"{folder} has files of {len(ranks)} ranks, but {error}. Check that no rank is lost or from another save."
        ) from None


def _joined(name: str, sharded: Sharded, ranks: list[_Rank]) -> Tensor:
    for local, rank in zip(local_tensors(sharded.spec, sharded.shape), ranks, strict=True):
        if (found := rank.tensors.get(name)) is None:
            raise damaged(rank.next_file, f"is missing, or the parts before it lack tensor {name!r}")
        if (found.shape, found.dtype) != (local.shape, dtype := ranks[0].tensors[name].dtype):
            raise ReshardError(
                f"{rank.files[name]} holds {name!r} as {found.dtype} {list(found.shape)}, but the {CONFIG} makes it "
                f"{dtype} {list(local.shape)} at tp={len(ranks)}. Check that all the files are of one save."
            )
    return JoinedTensor(name, sharded.shape, dtype, sharded.spec, lambda local: ranks[local.rank].tensors[name])
