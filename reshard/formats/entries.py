"""A checkpoint's entries, as readers gather them and as writers store them."""

from __future__ import annotations

from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint, Entry, Value
from reshard.checkpoint.notes import Notes
from reshard.checkpoint.objects import encode
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, InvalidError, ReshardError
from reshard.formats.unsupported import UnsupportedError


def entries_of(checkpoint: Checkpoint) -> dict[EntryPath, Value]:
    return {checkpoint.path(name): checkpoint.entries[name].value for name in checkpoint.names}


class Entries:
    """One that cannot be read is kept as its error, and stands in no other's way."""

    def __init__(self, format: str, location: str) -> None:
        self._format, self._location = format, location
        self._entries: dict[str, Entry] = {}
        self.notes = Notes()

    def add(self, path: EntryPath, value: Value) -> None:
        name = flat_name(path)
        if other := self._entries.get(name):
            value = UnsupportedError(
                f"The entries {list(other.path or (name,))} and {list(path)} of {self._location} are both called "
                f"{name!r}. Rename one of them, or leave both out with --exclude."
            )
        self._entries[name] = Entry(() if path == (name,) else path, value)

    def add_tensor(self, path: EntryPath, open_tensor: Callable[[str], Tensor]) -> None:
        """``open_tensor`` is given the entry's name. If it finds damage, that is the entry."""
        name = flat_name(path)
        try:
            self.add(path, open_tensor(name))
        except DamagedError as error:
            self.add(path, type(error)(f"Cannot read tensor {name!r}: {error}", error.file))

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._format, self._location, self._entries, stored_notes=self.notes)


def nested_paths(checkpoint: Checkpoint) -> dict[str, EntryPath]:
    """The paths that are more than their entry's name."""
    return {name: path for name in checkpoint.names if (path := checkpoint.path(name)) != (name,)}


def encoded_value(name: str, value: object) -> object:
    """An object entry as reshard's own formats store it, in tagged JSON."""
    try:
        return encode(value)
    except InvalidError as error:
        raise ReshardError(f"Cannot store the entry {name!r}. {error} Leave it out.") from None
