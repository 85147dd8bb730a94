"""A checkpoint's entries, under the names that torch's ``get_state_dict`` gives them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.stored import WholeTensor
from reshard.formats.deepspeed.files import FORMAT_NAME
from reshard.formats.entries import Entries, entries_of
from reshard.formats.pytorch.saved.entries import as_checkpoint
from reshard.formats.pytorch.saved.tensors import SavedTensor, saved_tensor
from reshard.formats.pytorch.saved.values import entry_value
from reshard.formats.step_counts import step_array
from reshard.text import brief

LOSS_SCALING = ("loss_scaler", "dynamic_loss_scale", "overflow")


def state_path(parameter: str, key: str) -> EntryPath:
    return "optimizer", "state", parameter, key


def required_tensor(node: object) -> SavedTensor:
    saved = saved_tensor(node)
    if saved is None:
        raise TypeError(f"it has {brief(node)} in place of a tensor")
    return saved


def saved_step(node: Any, file: str) -> float | None:
    """torch's optimizers count steps in a tensor, DeepSpeed's own in an integer."""
    value: Any = entry_value(node, file)
    return None if value is None else float(value.array.item() if isinstance(value, TensorValue) else value)


def add_step(entries: Entries, parameter: str, step: float) -> None:
    path, value = state_path(parameter, "step"), step_array(step)
    entries.add(path, WholeTensor(flat_name(path), (), dtype_named(value.dtype), lambda: in_memory(value)))


def add_settings(
    entries: Entries, groups: Iterable[tuple[Mapping[str, Any], list[str]]], saved: Mapping[str, Any], file: str
) -> None:
    """Each param group's settings with its parameters' names, and fp16's loss scale from the ``saved`` state."""
    # FusedAdam leaves a stale step in its groups. The true one is in each parameter's state.
    named = [{**{k: v for k, v in group.items() if k != "step"}, "params": names} for group, names in groups]
    root: dict[str, Any] = {"optimizer": {"param_groups": named}} if named else {}
    if saved.get("dynamic_loss_scale"):
        root |= {key: saved[key] for key in LOSS_SCALING if key in saved}
    for path, entry in entries_of(as_checkpoint(root, FORMAT_NAME, file)).items():
        entries.add(path, entry)
