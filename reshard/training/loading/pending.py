"""What a load will do to a state, and the steps that matching its tensors and its values have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.training.live.state import State, StateEntry
from reshard.training.live.tensors import Describer
from reshard.training.loading.bare_names import bare_prefix
from reshard.training.loading.fit import Fill, fitted
from reshard.training.loading.modules import ModuleLoad
from reshard.training.loading.new_tensors import OtherStages, Placer
from reshard.training.loading.objects import Containers, ObjectLoad
from reshard.training.loading.tree import CheckpointTree


class PendingLoad:
    """Nothing in the state changes until the ``fills`` are read and the ``changes`` are called."""

    def __init__(self, state: State, stored: CheckpointTree, describer: Describer, team: Team, *, strict: bool) -> None:
        self.state, self.stored, self.describer, self.team, self.strict = state, stored, describer, team, strict
        self.fills: dict[str, Fill] = {}  # by the name in the state; tied tensors once
        self.missing: list[str] = []
        self.left_empty: list[str] = []  # empty dicts that nothing is stored for
        self.resized: dict[str, str] = {}
        self.changes: list[Callable[[], object]] = []
        self.placer, self.containers = Placer(self.fills, state.modules, describer, team.size), Containers(stored)
        self.modules = [ModuleLoad(module, stored, describer) for module in state.modules]
        self._module_states = {id(module.state) for module in state.modules}
        self._bare = bare_prefix(state, stored, [load.module.path for load in self.modules if load.copied])
        # An object may well replace a number by a tensor, or the reverse. Other formats are no sign of that.
        self.has_numbers = stored.checkpoint.format in ("zarr", "dcp", "torch")
        staged = {self.stored_prefix(module.path): module for module in state.modules if team.size > 1}
        self.other_stages = OtherStages(stored, staged)
        self.objects = {(id(holder), ""): self._object(path, holder, "") for path, holder in state.statefuls.items()}
        for module in state.modules:
            for key in module.extra_keys():
                self.objects[id(module.state), key] = self._object((*module.path, key), module.state, key)

    def _object(self, path: EntryPath, holder: dict[str, Any], key: str) -> ObjectLoad:
        return ObjectLoad(self.stored_prefix(path), holder, key, self.stored)

    def owner(self, entry: StateEntry) -> ObjectLoad | None:
        return self.objects.get((id(entry.root), entry.place[0]))  # type: ignore[arg-type]

    def is_of_module(self, entry: StateEntry) -> bool:
        return id(entry.root) in self._module_states

    def stored_name(self, name: str) -> str:
        return name.removeprefix(self._bare)

    def stored_prefix(self, path: EntryPath) -> str:
        return self.stored_name(f"{flat_name(path)}.").removesuffix(".")

    def fill(self, name: str, source: Tensor, tensor: torch.Tensor) -> torch.Tensor:
        target = self.describer.describe(name, tensor)
        self.fills[name] = Fill(fitted(name, source, target), target)
        return tensor

    def read(self, name: str) -> Any:
        """What is stored at or below a name, with tensors that are yet to be filled."""
        return self.stored.tree(
            name,
            lambda inner, source: self.fill(inner, source, self.placer.empty(inner, source)),
            self.placer.assembled,
            self.other_stages.includes,
        )

    def lacks(self, name: str, entry: StateEntry) -> None:
        owner = self.owner(entry)
        if owner and owner.leave_out(entry, self.read, strict=self.strict):
            return
        for load in self.modules:
            decides = (
                entry.root is load.module.state and flat_name((*load.module.path, entry.place[0])) in load.deciding
            )
            if decides and not (owner and self.stored.has(owner.name)):
                load.leave_out(str(entry.place[0]))
                return
        self.missing.append(name)
