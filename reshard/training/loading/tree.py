"""A checkpoint as ``load`` looks at it: by name, or by all that lies below a name."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any

import torch

from reshard.checkpoint.checkpoint import Checkpoint, Entry, constant
from reshard.checkpoint.notes import Composite, Form, Notes
from reshard.checkpoint.objects import Opaque, RankValues
from reshard.checkpoint.paths import EntryPath, flat_name, flatten, joined_name
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError
from reshard.interop.torch_values import torch_tensor
from reshard.sharding.box import Box
from reshard.training.live.composites import Assembly, has_parts, rebuilt
from reshard.training.live.state import assign
from reshard.training.live.values import live_value, saved_per_rank


def read_whole(name: str, tensor: Tensor) -> Any:
    return torch_tensor(read_array(name, tensor))


def _assembled_whole(assembly: Assembly) -> Any:
    assembly.check()
    return assembly.share(Box.whole(assembly.shape))


class CheckpointTree:
    """``used`` has the names of the entries that have been asked for."""

    def __init__(self, checkpoint: Checkpoint, *, allow_pickle: bool) -> None:
        self.checkpoint, self.allow_pickle = checkpoint, allow_pickle
        self.used: set[str] = set()
        self.notes = checkpoint.notes
        if self.notes.composites:
            self._join_pieces()

    def unused(self) -> list[str]:
        """A tied tensor is used under all its names."""
        tensors = self.checkpoint.tensors
        used = {tensors[name] for name in self.used if name in tensors}
        return [name for name in self.checkpoint.entries if name not in self.used and tensors.get(name) not in used]

    def _join_pieces(self) -> None:
        """Make one entry of those that a tensor subclass is stored as."""
        pieces, entries = (
            CheckpointTree(replace(self.checkpoint, stored_notes=Notes()), allow_pickle=self.allow_pickle),
            {},
        )
        inner: set[str] = set()
        for name, composite in self.notes.composites.items():
            if below := pieces.below(name):
                path = pieces.checkpoint.path(below[0])
                path = path[: len(path) - len(pieces.place(below[0], name))]
                entries[name] = Entry(
                    path if flat_name(path) == name else (), partial(pieces._assembly, name, composite)
                )
                inner.update(below)
        self.checkpoint = replace(self.checkpoint, entries={**self.checkpoint.without(inner).entries, **entries})

    def _assembly(self, name: str, composite: Composite) -> Assembly:
        def read(inner: str) -> Any:
            if inner not in self:
                raise ReshardError(f"{self.checkpoint.location} lacks {inner!r}. Load all parts of {name!r}, or none.")
            return self.tree(inner)

        def reader(key: str, form: Form | None) -> Callable[[Any], Any]:
            return partial(rebuilt, joined_name(name, key), form, read, self.allow_pickle)

        pieces = [
            (Box(piece.offsets, piece.lengths), reader(key, piece.form)) for key, piece in composite.pieces.items()
        ]
        return Assembly(name, composite.shape, pieces)

    def assembly(self, name: str) -> Assembly | None:
        """The entry ``name``, if it is a tensor subclass."""
        value = self.raw(name) if name in self.checkpoint.objects else None
        if isinstance(value, Opaque) and value.type_name.startswith("torch._"):  # a function that rebuilds tensors
            value = live_value(name, value, allow_pickle=self.allow_pickle)
            return Assembly.of(name, value) if isinstance(value, torch.Tensor) else None
        return value if isinstance(value, Assembly) else None

    def can_give(self, name: str) -> bool:
        """Whether ``tree`` takes the entry."""
        value = self.checkpoint.objects[name]() if name in self.checkpoint.objects else None
        return not isinstance(value, RankValues) and (self.allow_pickle or not isinstance(value, Opaque))

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.checkpoint.names)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.checkpoint.entries)}

    def position(self, name: str) -> int:
        """Where the first entry at or below ``name`` comes in the checkpoint."""
        names = [name] if name in self else self.below(name)
        return min(map(self._positions.__getitem__, names), default=len(self._positions))

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint.entries

    def below(self, prefix: str) -> list[str]:
        names = self._sorted_names
        if not prefix:
            return names
        return names[bisect_left(names, f"{prefix}.") : bisect_left(names, f"{prefix}/")]  # "/" follows "."

    def has(self, name: str) -> bool:
        """Whether there is an entry at or below ``name``."""
        return name in self or bool(self.below(name)) or (self._open_around(name) and self.has(name))

    def _open_around(self, name: str) -> bool:
        """Open a dict that is stored as one value, as torch 2.3 stores those without tensors, if ``name`` is in one."""
        checkpoint = self.checkpoint
        while (name := name.rpartition(".")[0]) and name not in checkpoint.objects:
            pass
        if not name or isinstance(value := checkpoint.objects[name](), Opaque | Assembly):
            return False
        if isinstance(value, RankValues):
            raise saved_per_rank(name)
        inner = {(*checkpoint.path(name), *path[1:]): item for path, item in flatten({name: value}, lambda _: False)}
        opened = {flat_name(path): Entry(path, constant(item)) for path, item in inner.items()}
        if name in opened:
            return False
        self.checkpoint = replace(checkpoint, entries={**checkpoint.without({name}).entries, **opened})
        vars(self).pop("_sorted_names", None)
        vars(self).pop("_positions", None)
        return True

    def tensor(self, name: str) -> Tensor:
        self.used.add(name)
        return self.checkpoint.tensors[name]

    def raw(self, name: str) -> object:
        self.used.add(name)
        return self.checkpoint.objects[name]()

    def tree(
        self,
        name: str,
        make_tensor: Callable[[str, Tensor], Any] = read_whole,
        assemble: Callable[[Assembly], Any] = _assembled_whole,
        skip: Callable[[str], bool] | None = None,
    ) -> Any:
        """The entry ``name``, or the nested containers of all entries below it."""
        if name in self.checkpoint.tensors:
            return make_tensor(name, self.tensor(name))
        if name in self.checkpoint.objects:
            if isinstance(value := self.raw(name), Assembly):
                return assemble(value)
            value = live_value(name, value, allow_pickle=self.allow_pickle)
            return assemble(Assembly.of(name, value)) if has_parts(value) else value
        holder: dict[str, Any] = {}
        for inner in filterfalse(skip, self.below(name)) if skip else self.below(name):
            assign(holder, ("", *self.place(inner, name)), self.tree(inner, make_tensor, assemble))
        return holder.get("", {})

    def place(self, name: str, prefix: str) -> EntryPath:
        """The keys that lead from ``prefix`` to the entry ``name``."""
        path, rest = self.checkpoint.path(name), name.removeprefix(f"{prefix}.")
        if path[-1] == rest:
            return (rest,)
        for start in reversed(range(len(path))):
            if flat_name(path[start:]) == rest:
                return path[start:]
        return tuple(rest.split("."))
