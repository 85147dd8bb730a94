"""The state that an object is handed: with the keys, lengths and types that it had when saved, not its fresh ones."""

from __future__ import annotations

import copy
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable
from typing import Any

from reshard.checkpoint.notes import CONTAINERS
from reshard.checkpoint.paths import EntryPath, flat_name, joined_name
from reshard.models.names import EXTRA_STATE
from reshard.training.live.state import StateEntry, assign
from reshard.training.live.tensors import is_tensor
from reshard.training.loading.tree import CheckpointTree

_ABSENT = object()
_TEXT_KEYS = ("dcp", "megatron", "orbax")  # the formats that turn every key into text
Read = Callable[[str], Any]


def _copied(value: Any) -> Any:
    """New containers around the same tensors. An object may hand out its own, and clear them before it loads."""
    if not isinstance(value, dict | list | UserDict):
        return value
    value = copy.copy(value)
    for key, inner in enumerate(value) if isinstance(value, list) else value.items():
        if isinstance(inner, dict | list | UserDict):
            value[key] = _copied(inner)
    return value


class Containers:
    """Gives containers that were rebuilt from flat names their types, keys and order back."""

    def __init__(self, stored: CheckpointTree) -> None:
        self._stored = stored
        self.unsure: list[str] = []  # dicts whose keys may have been numbers

    def restored(self, name: str, value: Any, live: Any) -> Any:
        stored = self._stored
        if type(value) is list and (name not in stored or stored.checkpoint.format == "orbax"):
            own = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            items = [self.restored(f"{name}.{n}", v, own.get(n)) for n, v in enumerate(value) if v is not _ABSENT]
            return tuple(items) if type(live) is tuple and stored.checkpoint.format == "orbax" else items
        if not isinstance(value, dict) or (name in stored and value):
            return value
        own = live if isinstance(live, dict) else {}
        keys, noted = self._keys(name, value, own), stored.notes.containers.get(name)
        inner = {
            keys[key]: self.restored(joined_name(name, str(key)), item, own.get(keys[key]))
            for key, item in value.items()
            if item is not _ABSENT
        }
        reorders = isinstance(own, OrderedDict) and (noted or stored.checkpoint.format == "torch")
        if inner.keys() == own.keys() and not reorders:
            order = list(own)
        else:
            order = sorted(inner, key=lambda key: stored.position(joined_name(name, str(key))))
        result = CONTAINERS[noted]() if noted and type(own) is dict else copy.copy(own)
        result.clear()
        for key in order:
            result[key] = inner[key]
        return result

    def _keys(self, name: str, value: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
        known = {str(key): key for key in live}
        keys = {key: known.get(key, key) for key in value}
        new = [key for key in value if type(key) is str and key not in known]
        if not new:
            return keys
        numbers = [key for key in new if key.removeprefix("-").isdecimal() and str(int(key)) == key]
        kinds = set(map(type, live))
        if numbers == new and (kinds == {int} or self._is_state_by_position(name)):
            return keys | {key: int(key) for key in new}
        if str not in kinds and (numbers or kinds) and self._stored.checkpoint.format in _TEXT_KEYS:
            self.unsure.append(name)
        return keys

    def _is_state_by_position(self, name: str) -> bool:
        optimizer, _, key = name.rpartition(".")
        listed = joined_name(optimizer, "param_groups.0.params")
        return key == "state" and self._stored.has(listed) and int in map(type, self._stored.tree(listed))


class ObjectLoad:
    """The state of an object, or a module's extra state, which lies at ``holder[key]``."""

    def __init__(self, name: str, holder: dict[str, Any], key: str, stored: CheckpointTree) -> None:
        self.name, self._holder, self._key, self._stored = name, holder, key, stored
        self.live = holder[key]
        holder[key] = _copied(self.live)
        self._changes: dict[EntryPath, Any] = {}
        self.left_out: list[str] = []  # of its own keys
        self.last_step: Callable[[Any], None] | None = None  # changes the finished state in place

    def leave_out(self, entry: StateEntry, read: Read, *, strict: bool) -> bool:
        """Whether the object may do without an entry that is not stored. Of a model's weights, it may not."""
        stored, place = self._stored, entry.place
        names = ((depth, joined_name(self.name, flat_name(place[1:depth]))) for depth in range(len(place) - 1, 0, -1))
        depth, outer = next(((depth, name) for depth, name in names if stored.has(name)), (0, ""))
        if not depth:
            return False
        if outer in stored:  # as None, or as an empty container
            self._changes[place[:depth]] = read(outer)
            return True
        if place[: depth + 1] in self._changes:
            return True
        of_optimizer = place[depth - 1] == "state" and stored.has(f"{outer.removesuffix('state')}param_groups")
        may_be_weight = type(place[depth]) is not int and not of_optimizer and not self._key.endswith(EXTRA_STATE)
        if not strict or (may_be_weight and is_tensor(entry.value)):
            return False
        self._changes[place[: depth + 1]] = _ABSENT
        if depth == 1 and type(place[1]) is str:
            self.left_out.append(joined_name(self.name, place[1]))
        return True

    def replace(self, place: EntryPath, value: Any) -> None:
        self._changes[place] = value

    def replace_all(self, state: Any) -> None:
        self._changes = {(self._key,): state}

    def adopt(self, names: Iterable[str], read: Read) -> None:
        """Add what the fresh state lacks, such as the items of a dict that grows."""
        stored = self._stored
        for name in names:
            if name not in stored.used:
                place = (self._key, *stored.place(name, self.name))
                if self._has_room(place):
                    self._changes[place] = read(name)

    def _has_room(self, place: EntryPath) -> bool:
        """A module's state dict has none, and neither has an inner object, which looks after itself."""
        inner: Any = self._holder
        for key in place:
            if not isinstance(inner, dict | list | UserDict) or hasattr(inner, "_metadata"):
                return place[: place.index(key)] in self._changes
            if isinstance(inner, list) and type(key) is not int:
                return False
            items = dict(enumerate(inner)) if isinstance(inner, list) else inner
            if (inner := items.get(getattr(key, "key", key))) is None:
                break
        return True

    def finish(self, containers: Containers) -> None:
        for place, value in self._changes.items():
            assign(self._holder, place, value)
        if self._changes or self._stored.notes.containers:
            self._holder[self._key] = containers.restored(self.name, self._holder[self._key], self.live)
        if self.last_step:
            self.last_step(self._holder[self._key])
