"""Collects a checkpoint's entries under the names that torch's ``get_state_dict`` gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import Array, dtype_named
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.pieces import in_memory
from reshard.checkpoint.tensor import Tensor, WholeTensor
from reshard.errors import DamagedError, ReshardError
from reshard.formats.pytorch.entries import as_checkpoint
from reshard.formats.pytorch.tensors import SavedTensor, saved_tensor
from reshard.formats.pytorch.values import entry_value
from reshard.text import brief

FORMAT_NAME = "deepspeed"
LOSS_SCALING = ("loss_scaler", "dynamic_loss_scale", "overflow")

Entry = Tensor | DamagedError | Callable[[], object]


def state_path(parameter: str, key: str) -> EntryPath:
    return "optimizer", "state", parameter, key


def required_tensor(node: object) -> SavedTensor:
    saved = saved_tensor(node)
    if saved is None:
        raise TypeError(f"it has {brief(node)} in place of a tensor")
    return saved


def step_count(node: Any, file: str) -> float | None:
    """torch's optimizers count steps in a tensor, DeepSpeed's own in an integer."""
    value: Any = entry_value(node, file)
    return None if value is None else float(value.array.item() if isinstance(value, TensorValue) else value)


def step_array(step: float) -> Array:
    """As torch keeps it, in float32, unless that would round it."""
    return np.array(step, np.float32 if step <= 1 << 24 else np.float64)


def entries_of(checkpoint: Checkpoint) -> dict[EntryPath, Entry]:
    entries: dict[str, Entry] = {**checkpoint.tensors, **checkpoint.objects, **checkpoint.damage}
    return {checkpoint.path(name): entry for name, entry in entries.items()}


class Entries:
    def __init__(self, location: str) -> None:
        self._location = location
        self._entries: dict[str, Entry] = {}
        self._paths: dict[str, EntryPath] = {}

    def add(self, path: EntryPath, entry: Entry) -> None:
        name = flat_name(path)
        if name in self._entries:
            raise ReshardError(
                f"The client state of {self._location} has an entry {name!r}, and so has its model or optimizer. "
                "Save it under another key."
            )
        self._entries[name], self._paths[name] = entry, path

    def add_step(self, parameter: str, step: float) -> None:
        path, value = state_path(parameter, "step"), step_array(step)
        self.add(path, WholeTensor(flat_name(path), (), dtype_named(value.dtype), lambda: in_memory(value)))

    def add_settings(
        self, groups: Iterable[tuple[Mapping[str, Any], list[str]]], saved: Mapping[str, Any], file: str
    ) -> None:
        """Each param group's settings with its parameters' names, and fp16's loss scale from the ``saved`` state."""
        # FusedAdam leaves a stale step in its groups. The true one is in each parameter's state.
        named = [{**{k: v for k, v in group.items() if k != "step"}, "params": names} for group, names in groups]
        root: dict[str, Any] = {"optimizer": {"param_groups": named}} if named else {}
        if saved.get("dynamic_loss_scale"):
            root |= {key: saved[key] for key in LOSS_SCALING if key in saved}
        for path, entry in entries_of(as_checkpoint(root, FORMAT_NAME, file)).items():
            self.add(path, entry)

    def checkpoint(self) -> Checkpoint:
        entries = self._entries.items()
        return Checkpoint(
            FORMAT_NAME,
            self._location,
            tensors={name: entry for name, entry in entries if isinstance(entry, Tensor)},
            objects={name: entry for name, entry in entries if callable(entry)},
            paths=self._paths,
            damage={name: entry for name, entry in entries if isinstance(entry, DamagedError)},
        )
