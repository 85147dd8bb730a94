"""Gathering a checkpoint's entries, so that one that cannot be read stands in no other's way."""

from __future__ import annotations

from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError
from reshard.formats.unsupported import UnsupportedError

Entry = Tensor | DamagedError | Callable[[], object]


def entries_of(checkpoint: Checkpoint) -> dict[EntryPath, Entry]:
    entries: dict[str, Entry] = {**checkpoint.tensors, **checkpoint.objects, **checkpoint.damage}
    return {checkpoint.path(name): entry for name, entry in entries.items()}


class Entries:
    def __init__(self, format: str, location: str) -> None:
        self._format, self._location = format, location
        self._entries: dict[str, Entry] = {}
        self._paths: dict[str, EntryPath] = {}

    def add(self, path: EntryPath, entry: Entry) -> None:
        name = flat_name(path)
        if name in self._entries:
            entry = UnsupportedError(
                f"The entries {list(self._paths[name])} and {list(path)} of {self._location} are both called "
                f"{name!r}. Rename one of them, or leave both out with --exclude."
            )
        self._entries[name] = entry
        self._paths.setdefault(name, path)

    def add_tensor(self, path: EntryPath, open_tensor: Callable[[str], Tensor]) -> None:
        """``open_tensor`` is given the entry's name. If it finds damage, that is the entry."""
        name = flat_name(path)
        try:
            self.add(path, open_tensor(name))
        except DamagedError as error:
            self.add(path, type(error)(f"Cannot read tensor {name!r}: {error}", error.file))

    def checkpoint(self) -> Checkpoint:
        entries = self._entries.items()
        return Checkpoint(
            self._format,
            self._location,
            tensors={name: entry for name, entry in entries if isinstance(entry, Tensor)},
            objects={name: entry for name, entry in entries if callable(entry)},
            paths={name: path for name, path in self._paths.items() if path != (name,)},
            damage={name: entry for name, entry in entries if isinstance(entry, DamagedError)},
        )
