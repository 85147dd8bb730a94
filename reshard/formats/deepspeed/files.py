"""The files of one DeepSpeed checkpoint (a tag folder), and the variants that their names give away."""

from __future__ import annotations

import re

from reshard.errors import ReshardError
from reshard.storage.folder import Folder

FORMAT_NAME = "deepspeed"
MODEL_FILE = "mp_rank_00_model_states.pt"
UNIVERSAL_POINTER = "latest_universal"
UNIVERSAL_FOLDER = "zero"
UNIVERSAL_OPTIMIZER_FILE = "optimizer_state.pt"
MASTER = "fp32"  # what a universal checkpoint calls a parameter's own values, beside exp_avg and the rest

# Despite "pp", the first number is the data-parallel rank.
RANK_FILE = re.compile(r"(?P<prefix>\w+_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_\d+_(?P<kind>model|optim)_states\.pt")
_ANY_FILE = re.compile(r"(.*_)?mp_rank_(?P<mp_rank>\d+)_(model|optim)_states\.pt")
_EXPERT_FILE = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_.*")
_LAYER_FILE = re.compile(r"layer_\d+-model(_\d+-model)?_states\.pt")


def rank_model_file(rank: int) -> str:
    """Stage 3 saves a model file for each rank."""
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def optimizer_file(prefix: str, rank: int) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def is_universal(folder: Folder) -> bool:
    return UNIVERSAL_FOLDER in folder.folders


def is_tag_folder(folder: Folder) -> bool:
    if any(_ANY_FILE.fullmatch(name) or _LAYER_FILE.fullmatch(name) for name in folder.files):
        return True
    return is_universal(folder) and UNIVERSAL_OPTIMIZER_FILE in folder.folder(UNIVERSAL_FOLDER).files


def refusal(where: object, variant: str, advice: str = "") -> ReshardError:
    advice = advice or "Load it in the job that saved it, save the whole state dict there, and convert that."
    return ReshardError(f"{where} is a DeepSpeed checkpoint {variant}, which is not supported. {advice}")


def refuse_unsupported_files(folder: Folder) -> None:
    if any(map(_EXPERT_FILE.fullmatch, folder.files)):
        raise refusal(folder, "with expert parallelism (MoE)")
    if any(map(_LAYER_FILE.fullmatch, folder.files)):
        raise refusal(folder, "with pipeline parallelism")
    if any(int(match["mp_rank"]) for match in map(_ANY_FILE.fullmatch, folder.files) if match):
        raise refusal(folder, "with tensor parallelism (it has files of mp_rank_01 or above)")
    if "offloaded_tensors" in folder.folders:
        raise refusal(folder, "with NVMe offload")
