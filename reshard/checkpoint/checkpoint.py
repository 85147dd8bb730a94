"""A checkpoint, whoever wrote it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.checkpoint.paths import EntryPath, renamed_path
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, ReshardError
from reshard.storage.blob import Extent, Memory

CONFIG = "config.json"


@dataclass(frozen=True)
class Checkpoint:
    """Metadata only. Objects and assets are read when called, so a damaged one stands in nobody else's way."""

    format: str
    location: str
    tensors: Mapping[str, Tensor]  # tied names share one Tensor
    objects: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    paths: Mapping[str, EntryPath] = field(default_factory=dict)  # of nested entries
    assets: Mapping[str, Callable[[], Extent]] = field(default_factory=dict)  # config, tokenizer and the like, by file
    damage: Mapping[str, DamagedError] = field(default_factory=dict)  # entries of which only the name is known
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the stored names behind a changed entry
    audit: Callable[[], Iterable[DamagedError]] = tuple  # finds damage in files that reading has no need of
    id: str | None = None  # the same for its copies and for no other checkpoint, if its format records one

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *self.objects, *self.damage]

    @property
    def aliases(self) -> dict[str, str]:
        """For each tied tensor but the first, the first one's name."""
        owners: dict[Tensor, str] = {}
        return {name: owners[t] for name, t in self.tensors.items() if owners.setdefault(t, name) != name}

    @property
    def distinct_tensors(self) -> dict[str, Tensor]:
        aliases = self.aliases
        return {name: tensor for name, tensor in self.tensors.items() if name not in aliases}

    def path(self, name: str) -> EntryPath:
        return self.paths.get(name, (name,))

    def origin(self, name: str) -> tuple[str, ...]:
        return self.origins.get(name, (name,))

    def config(self) -> dict[str, Any] | None:
        """The model's Hugging Face config, if the checkpoint carries one."""
        if CONFIG not in self.assets:
            return None
        extent = self.assets[CONFIG]()
        try:
            config = json.loads(extent.read())
        except (ValueError, RecursionError) as error:
            raise ReshardError(f"{extent.blob.name} is not valid JSON ({error}). Correct the file.") from None
        if not isinstance(config, dict):
            raise ReshardError(f"{extent.blob.name} must hold a JSON object. Use the model's own {CONFIG}.")
        return config

    def with_config(self, config: Mapping[str, Any]) -> Checkpoint:
        extent = Extent.whole(Memory(f"{json.dumps(config, indent=2)}\n".encode(), CONFIG))
        return replace(self, assets={**self.assets, CONFIG: lambda: extent})

    def map_tensors(self, change: Callable[[str, Tensor], Tensor]) -> Checkpoint:
        """Change each tensor under its first name. Tied tensors stay tied."""
        changed = {tensor: change(name, tensor) for name, tensor in self.distinct_tensors.items()}
        return replace(self, tensors={name: changed[tensor] for name, tensor in self.tensors.items()})

    def renamed(self, new_names: Mapping[str, str]) -> Checkpoint:
        """The entries that ``new_names`` lists, under their new names. Refuses two that would share one."""
        old_names: dict[str, str] = {}
        for old, new in new_names.items():
            if old_names.setdefault(new, old) != old:
                raise ReshardError(
                    f"{old_names[new]!r} and {old!r} would both be called {new!r}. Leave one of them out."
                )

        def moved(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {new_names[name]: entry for name, entry in entries.items() if name in new_names}

        paths = {new: renamed_path(self.paths[old], new) for old, new in new_names.items() if old in self.paths}
        origins = {new: self.origin(old) for old, new in new_names.items() if self.origin(old) != (new,)}
        tensors, objects, damage = moved(self.tensors), moved(self.objects), moved(self.damage)
        return replace(self, tensors=tensors, objects=objects, damage=damage, paths=paths, origins=origins)
