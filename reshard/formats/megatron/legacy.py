"""The legacy format: one torch.save file for each model-parallel rank, ``mp_rank_<tp>[_<pp>][_<ep>]/``.

Each stage numbers its layers from 0, and each expert-parallel rank its experts.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from operator import index
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import DamagedError, ReshardError, damaged, parsing, warn
from reshard.formats.entries import Entries
from reshard.formats.megatron.args import ARGS, args_fields
from reshard.formats.megatron.common import node_entries, with_objects
from reshard.formats.megatron.files import LEGACY_FILE, RANK_FOLDER
from reshard.formats.megatron.legacy_cuts import RankTensor, whole_tensor
from reshard.formats.megatron.names import EXPERT_NUMBER, LAYER_NUMBER, OUTPUT_LAYER, sharded_object_name
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.tensors import lazy_tensor
from reshard.formats.pytorch.saved.values import entry_value
from reshard.models.names import EXTRA_STATE, MEGATRON_EMBEDDING
from reshard.storage.folder import Folder
from reshard.text import some

_MODEL = re.compile(r"model\d*")
_RNG = "rng_state"
_SAVE_AGAIN = "Have Megatron-LM save it again with --ckpt-format torch_dist."


class _Place(NamedTuple):
    """A rank's coordinates, or the parallel sizes."""

    pipeline: int
    expert: int
    tensor: int


@dataclass(frozen=True)
class _RankFile:
    name: str
    place: _Place
    state: Mapping[str, Any]

    @property
    def stages(self) -> list[Mapping[str, Any]]:
        """The state dict of each virtual stage."""
        count = sum(1 for key in self.state if _MODEL.fullmatch(key))
        return [self.state["model"]] if "model" in self.state else [self.state[f"model{i}"] for i in range(count)]


def read_legacy(folder: Folder, format_name: str) -> Checkpoint:
    with parsing(folder, "a checkpoint in Megatron's legacy format"):
        files, sizes = _open_files(folder)
        first = files[0]
        args = args_fields(first.state[ARGS])
        for file in files:  # the first stage may have no experts
            _refuse_variants(file, args, sizes)
        parts, objects = _model_entries(files, sizes, args)

        entries = Entries(format_name, str(folder))
        for name in parts:
            entries.add_tensor((name,), partial(whole_tensor, tensors=parts, ranks=sizes.tensor))
        for name, value in objects.items():
            entries.add((name,), value)
        for file in files:
            if _RNG in file.state:
                entries.add((_rng_name(file.place, sizes),), cache(partial(entry_value, [file.state[_RNG]], file.name)))
        if first.state.get("optimizer"):
            warn(
                f"Left out the optimizer of {folder}: Megatron's legacy format keeps its state by position, without "
                f"parameter names. The model is complete. To carry the optimizer over, have Megatron-LM save it again "
                "with --ckpt-format torch_dist."
            )
        common = {k: v for k, v in first.state.items() if k not in (_RNG, "optimizer") and not _MODEL.fullmatch(k)}
        return with_objects(entries.checkpoint(), node_entries(common, first.name))


def _open_files(folder: Folder) -> tuple[list[_RankFile], _Place]:
    """Only ``args`` tells how many files there must be, and whether a second number is a stage or an expert rank."""
    present = [name for name in folder.folders if RANK_FOLDER.fullmatch(name)]

    @cache
    def load(name: str) -> Any:
        return load_saved(folder.file(f"{name}/{LEGACY_FILE}"))

    args = args_fields(load(present[0]).get(ARGS))
    if "tensor_model_parallel_size" not in args:
        raise ReshardError(
            f"{folder}/{present[0]}/{LEGACY_FILE} has no args with the parallel sizes, as in checkpoints from before "
            f"Megatron-LM's version 3.0. These are not supported. {_SAVE_AGAIN}"
        )
    sizes = _Place(*(index(args.get(f"{axis}_model_parallel_size") or 1) for axis in _Place._fields))
    expert_cut = args.get("expert_tensor_parallel_size") or sizes.tensor
    if args.get("num_experts") and (expert_cut != sizes.tensor or args.get("moe_extended_tp")):
        raise ReshardError(
            f"{folder} cuts its experts among other ranks than its other layers (expert tensor parallelism), which "
            f"is not supported in the legacy format. {_SAVE_AGAIN}"
        )

    files = {}
    for place in map(_Place._make, _coordinates(sizes)):
        name = f"mp_rank_{place.tensor:02d}" + "".join(f"_{place[i]:03d}" for i in (0, 1) if sizes[i] > 1)
        files[name] = _RankFile(folder.file(f"{name}/{LEGACY_FILE}").name, place, load(name))
    if strays := [name for name in present if name not in files]:
        raise DamagedError(
            f"{folder} has {some(strays)}, but its args say TP {sizes.tensor}, PP {sizes.pipeline} and EP "
            f"{sizes.expert}. It mixes two saves: keep the files of one."
        )
    first, *others = files.values()
    for other in others:
        if other.state.get("iteration") != first.state.get("iteration"):
            raise damaged(other.name, f"is from another iteration than {first.name}")
    return [first, *others], sizes


def _coordinates(sizes: _Place) -> Iterator[tuple[int, int, int]]:
    """Lazily, unlike ``product``, so that absurd sizes end at the first missing file."""
    if min(sizes) < 1:
        raise ValueError(f"parallel sizes of {list(sizes)}")
    return ((p, e, t) for p in range(sizes.pipeline) for e in range(sizes.expert) for t in range(sizes.tensor))


def _refuse_variants(file: _RankFile, args: Mapping[str, Any], sizes: _Place) -> None:
    if not file.stages:
        raise damaged(file.name, "holds no model")
    names = [name for stage in file.stages for name in stage]
    variants = {
        "a model from before Megatron-Core (--use-legacy-models)": any(n.startswith("language_model") for n in names),
        "experts of the legacy grouped GEMM": any(name.endswith(".experts.weight1") for name in names),
        "experts with interleaved gate and up rows": args.get("moe_mlp_glu_interleave_size")
        or args.get("moe_shared_expert_glu_interleave_size"),
        "an encoder with its own parallel sizes": args.get("encoder_pipeline_model_parallel_size")
        or args.get("encoder_tensor_model_parallel_size"),
        "a pipeline of other layers than decoder.layers": sizes.pipeline > 1
        and any(re.search(r"layers\.\d", name) and not name.startswith(("decoder.", "mtp.")) for name in names),
    }
    for variant, found in variants.items():
        if found:
            raise ReshardError(
                f"{file.name} holds {variant}, which is not supported in the legacy format. {_SAVE_AGAIN}"
            )


def _model_entries(
    files: list[_RankFile], sizes: _Place, args: Mapping[str, Any]
) -> tuple[dict[str, list[RankTensor]], dict[str, Callable[[], object]]]:
    """The ranks' tensors and extra states, under names that number the layers and experts of the whole model."""
    parts: dict[str, list[RankTensor]] = defaultdict(list)
    objects: dict[str, Callable[[], object]] = {}
    tied = args.get("untie_embeddings_and_output_weights") is False
    local_experts = index(args.get("num_experts") or 0) // sizes.expert
    stages = [file.stages for file in files]
    first_layer = 0
    for virtual_stage, pipeline_rank in product(range(len(stages[0])), range(sizes.pipeline)):
        ranks = [rank for rank, file in enumerate(files) if file.place.pipeline == pipeline_rank]
        for rank in ranks:
            file = files[rank]
            for local_name, node in stages[rank][virtual_stage].items():
                name = _shifted(LAYER_NUMBER, local_name, first_layer)
                name = _shifted(EXPERT_NUMBER, name, file.place.expert * local_experts)
                tensor = None if EXTRA_STATE in name else lazy_tensor(node, name)
                if tensor is not None:
                    # The last stage's tied output layer is a copy of the embedding.
                    name = MEGATRON_EMBEDDING if tied and name == OUTPUT_LAYER else name
                    parts[name].append(RankTensor(tensor, file.place.tensor, rank, file.name))
                elif node is not None or EXTRA_STATE in name:
                    objects.setdefault(name, cache(partial(entry_value, node, file.name)))
        first_layer += _layer_count(stages[ranks[0]][virtual_stage])
    if sizes.pipeline > 1 and first_layer != (args.get("num_layers") or first_layer):
        raise damaged(
            files[0].name, f"says that there are {args['num_layers']} layers, but the stages hold {first_layer}"
        )
    return dict(parts), objects


def _shifted(number: re.Pattern[str], name: str, by: int) -> str:
    return number.sub(lambda match: str(int(match[0]) + by), name, count=1)


def _layer_count(names: Iterable[str]) -> int:
    return max((int(match[0]) + 1 for name in names if (match := LAYER_NUMBER.search(name))), default=0)


def _rng_name(place: _Place, sizes: _Place) -> str:
    """As a distributed checkpoint names it, by stage and tensor rank."""
    axes = (0, 2, 1) if sizes.expert > 1 else (0, 2)
    return sharded_object_name(_RNG, [place[axis] for axis in axes], [sizes[axis] for axis in axes])
