"""Checkpoints that lack the keys under which a state has their tensors, as a Hugging Face folder does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.training.live.state import State
from reshard.training.loading.tree import CheckpointTree


def bare_prefix(state: State, stored: CheckpointTree, hooked: Sequence[EntryPath]) -> str:
    """What to take off the state's names, if that is plain. The modules at ``hooked`` may know other names."""
    absent = [entry for name, entry in state.entries.items() if name not in stored]

    def unstored(paths: Iterable[EntryPath]) -> list[str]:
        prefixes = {f"{flat_name(path)}." for path in paths}
        return [p for p in prefixes if not any(name.startswith(p) and name in stored for name in state.entries)]

    def is_free(name: str) -> bool:
        """What is stored for one entry, such as the model, must not pass for another, such as its average."""
        return name in stored and name not in state.entries

    for depth in range(1, max((len(entry.path) for entry in absent), default=0)):
        paths = {entry.path[:depth] for entry in absent if is_free(flat_name(entry.path[depth:]))}
        if prefixes := unstored(paths):
            return prefixes[0] if len(prefixes) == 1 else ""
    if len(absent) < len(state.entries):
        return ""
    unknown = {path for path in hooked if path and not stored.has(str(path[0]))}
    return f"{flat_name(unknown.pop())}." if len(unknown) == 1 else ""
