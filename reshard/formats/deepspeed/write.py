"""Writes a universal checkpoint that every ZeRO stage loads, at any number of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import TensorValue, TorchValue
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import Sink
from reshard.errors import ReshardError, warn
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions
from reshard.formats.deepspeed.entries import LOSS_SCALING
from reshard.formats.deepspeed.files import (
    MASTER,
    MODEL_FILE,
    UNIVERSAL_FOLDER,
    UNIVERSAL_OPTIMIZER_FILE,
    UNIVERSAL_POINTER,
    rank_model_file,
)
from reshard.formats.deepspeed.model_files import LAYOUT_KEYS
from reshard.formats.deepspeed.run_state import RunState, run_state, same_setting
from reshard.formats.pytorch.saved.archive_writer import ArchiveWriter
from reshard.formats.pytorch.saved.entries import nested
from reshard.formats.step_counts import step_array, step_count
from reshard.text import count, some

_DS_VERSION = "0.16.0"  # stage 1 refuses a checkpoint that names no release, or an early one
_MAX_FILE_NAME_BYTES = 255


def write_universal(checkpoint: Checkpoint, options: WriteOptions, *, in_trainer: bool = False) -> Sink:
    """``in_trainer``: the job is transformers' Trainer, so no code of the user's runs after the load."""
    run = run_state(checkpoint)
    if not run.module:
        raise ReshardError(f"Found no model's weights in {checkpoint.location}. Choose them with --strip-prefix.")
    steps = _steps(run)
    model_file, loss_scaling = _model_file(run, steps)
    tag = f"global_step{model_file['global_steps']}_universal"
    zero = f"{tag}/{UNIVERSAL_FOLDER}"

    writer = ArchiveWriter(checkpoint.tensors)
    for name, files in (run.trained or _all_weights(run)).items():
        for key, tensor in files.items():
            writer.add(f"{zero}/{_file_name(name)}/{_file_name(f'{key}.pt')}", {"param": tensor})
        if name in steps:
            writer.add(f"{zero}/{name}/step.pt", _step_value(steps[name], run))
    if run.trained:
        writer.add(f"{zero}/{UNIVERSAL_OPTIMIZER_FILE}", _optimizer_file(run, steps, in_trainer) | loss_scaling)
    # Stages 1 and 2 look for the first name, stage 3 for the second.
    for file in (MODEL_FILE, rank_model_file(0)):
        writer.add(f"{tag}/{file}", model_file)

    def documents() -> Iterator[tuple[str, bytes]]:
        yield from asset_documents(checkpoint)
        yield UNIVERSAL_POINTER, tag.encode()

    return writer.sink(documents)


def _file_name(name: str) -> str:
    too_long = len(name.encode(errors="replace")) > _MAX_FILE_NAME_BYTES
    if too_long or name in ("", ".", "..", UNIVERSAL_OPTIMIZER_FILE) or any(char in name for char in "/\\\0"):
        raise ReshardError(f"DeepSpeed names files after parameters, and {name!r} is no file name. Use --rename.")
    return name


def _all_weights(run: RunState) -> dict[str, dict[str, Tensor]]:
    """Without optimizer state, nothing tells parameters from buffers, or which of two tied names comes first."""
    warn("The source has no optimizer state. In DeepSpeed, call load_checkpoint with load_optimizer_states=False.")
    return {name: {MASTER: tensor} for name, tensor in run.module.items() if _could_be_parameter(tensor)}


def _could_be_parameter(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_castable


def _members(run: RunState) -> list[list[str]]:
    """The trained parameters of each param group, as far as the source names them."""
    if len(run.groups) == 1:
        return [list(run.trained)]
    listed = [group.get("params") for group in run.groups]
    return [
        [n for n in names if type(n) is str and n in run.trained] if type(names) is list else [] for names in listed
    ]


def _steps(run: RunState) -> dict[str, int]:
    """DeepSpeed counts steps for a param group, where torch counts them for each parameter."""
    if not run.steps:
        counts = {step_count("step", group["step"]) for group in run.groups if group.get("step") is not None}
        if len(counts) == 1:
            return dict.fromkeys(run.trained, counts.pop())
        if any("exp_avg" in files for files in run.trained.values()):
            raise ReshardError(
                "The source has Adam's moments, but not the step count that corrects their bias. "
                "Include the optimizer's steps, or leave the optimizer out with --exclude."
            )
        return {}
    steps = dict.fromkeys(run.trained, max(run.steps.values()))
    for names in _members(run):
        if counts := {run.steps[name] for name in names if name in run.steps}:
            steps |= dict.fromkeys(names, max(counts))
    if changed := [name for name in steps if steps[name] != run.steps.get(name)]:
        warn(f"DeepSpeed has one step count for each param group. Gave its highest also to {some(changed, 3)}.")
    return steps


def _step_value(step: int, run: RunState) -> object:
    """DeepSpeed's own optimizers, known by a setting that torch's lack, count in an integer. torch's need a tensor."""
    if any("bias_correction" in group for group in run.groups):
        return step
    return TensorValue(step_array(step))


def _optimizer_file(run: RunState, steps: dict[str, int], in_trainer: bool) -> dict[str, Any]:
    if not run.groups:
        raise ReshardError(
            "The source has optimizer state but no param groups, without which DeepSpeed would skip that state. "
            "Include the optimizer's param_groups, or leave the optimizer out with --exclude."
        )
    groups = [group | {"params": names} for group, names in zip(run.groups, _members(run), strict=True)]
    # Stage 3 gives all groups the settings of the first. Show it only those that are right for all.
    common = {
        key: value for key, value in groups[0].items() if all(same_setting(value, g.get(key)) for g in groups[1:])
    }
    known = (*common, "params", *(["weight_decay"] if in_trainer else []))  # the Trainer sets that as it did before
    if differing := list(dict.fromkeys(key for group in groups for key in group if key not in known)):
        warn(
            f"The param groups differ in {some(differing)}. ZeRO stages 1 and 2 restore that; "
            "stage 3 cannot, and will keep the values that the new job starts with."
        )
    state = {0: {"step": _step_value(max(steps.values()), run)}} if steps else {}
    if in_trainer and steps and "fused" in common:
        # Stage 3 gives all its flat groups this one tensor, and each would count it up. For a fused optimizer it
        # casts the step to float32 first, which makes a copy for each if there is something to cast.
        state, common = {0: {"step": TensorValue(np.array(max(steps.values()), np.float64))}}, common | {"fused": True}
    return {
        "ds_version": _DS_VERSION,
        "param_groups": groups,
        "optimizer_state_dict": {"state": state, "param_groups": [common | {"params": []}]},
    }


def _model_file(run: RunState, steps: dict[str, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model file's content, and the loss scale, which belongs in the optimizer's file."""
    others = nested(run.others)
    if taken := [key for key in others if key in LAYOUT_KEYS]:
        raise ReshardError(
            f"DeepSpeed keeps the name {taken[0]!r} for itself. Use --rename or --exclude on that entry."
        )
    loss_scaling = {key: others.pop(key) for key in LOSS_SCALING if key in others} if _scales_loss(run) else {}
    if "scheduler" in others and "lr_scheduler" not in others:
        others["lr_scheduler"] = others.pop("scheduler")
    others["global_steps"] = step_count("global_steps", others.get("global_steps", max(steps.values(), default=0)))

    owners = {run.module[name]: name for name in run.trained}
    shared = {
        n: owners[v] for n, v in run.module.items() if n not in run.trained and isinstance(v, Tensor) and v in owners
    }
    module = {name: value for name, value in run.module.items() if name not in run.trained and name not in shared}
    if run.trained and (untrained := [name for name, value in module.items() if _could_be_parameter(value)]):
        warn(
            f"Put {count(len(untrained), 'tensor')} without optimizer state into {MODEL_FILE}: {some(untrained, 3)}. "
            "DeepSpeed restores buffers from there, but the new job must load frozen parameters itself."
        )
    shapes = {name: TorchValue("size", files[MASTER].shape) for name, files in run.trained.items()}
    layout = {
        "module": module,
        "param_shapes": [shapes] if shapes else None,
        "shared_params": shared,
        "dp_world_size": 1,
        "mp_world_size": 1,
    }
    return {"skipped_steps": 0} | others | layout, loss_scaling


def _scales_loss(run: RunState) -> bool:
    return bool(run.trained) and run.others.get(("dynamic_loss_scale",)) is True
