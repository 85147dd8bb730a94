"""Gathering the entries of a tree, so that one that cannot be read stands in no other's way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError


class Entries:
    def __init__(self, format: str, location: str) -> None:
        self._empty = Checkpoint(format, location, {})
        self._tensors: dict[str, Tensor] = {}
        self._objects: dict[str, Callable[[], object]] = {}
        self._damage: dict[str, DamagedError] = {}
        self._paths: dict[str, EntryPath] = {}

    def add_tensor(self, path: EntryPath, open_tensor: Callable[[str], Tensor]) -> None:
        """``open_tensor`` is given the entry's name."""
        if (name := self._claim(path)) is not None:
            try:
                self._tensors[name] = open_tensor(name)
            except DamagedError as error:
                self._damage[name] = DamagedError(f"Cannot read tensor {name!r}: {error}", error.file)

    def add_object(self, path: EntryPath, value: Callable[[], object]) -> None:
        if (name := self._claim(path)) is not None:
            self._objects[name] = value

    def add_damage(self, path: EntryPath, error: DamagedError) -> None:
        if (name := self._claim(path)) is not None:
            self._damage[name] = error

    def _claim(self, path: EntryPath) -> str | None:
        name = flat_name(path)
        if name not in self._paths:
            self._paths[name] = path
            return name
        self._tensors.pop(name, None)
        self._objects.pop(name, None)
        self._damage[name] = DamagedError(
            f"The entries {list(self._paths[name])} and {list(path)} of {self._empty.location} are both called "
            f"{name!r}. Rename one of them, or leave both out with --exclude."
        )
        return None

    def checkpoint(self) -> Checkpoint:
        paths = {name: path for name, path in self._paths.items() if path != (name,)}
        return replace(self._empty, tensors=self._tensors, objects=self._objects, damage=self._damage, paths=paths)
