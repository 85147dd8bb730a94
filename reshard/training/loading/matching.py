"""Matching a state with a checkpoint: what each tensor and value will get. Nothing in the state changes yet."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.interop.torch_values import torch_dtype
from reshard.text import some
from reshard.training.live.param_groups import regroup, schedulers_of
from reshard.training.live.state import State
from reshard.training.live.tensors import Describer
from reshard.training.loading.new_tensors import shape_of
from reshard.training.loading.optimizers import OptimizerLoad
from reshard.training.loading.pending import PendingLoad
from reshard.training.loading.tensors import TensorMatching
from reshard.training.loading.tree import CheckpointTree
from reshard.training.loading.values import ValueMatching


class Matching(PendingLoad):
    """``adopt`` follows once all ranks have matched, and ``apply`` once the tensors of ``fills`` are filled."""

    def __init__(
        self, state: State, stored: CheckpointTree, describer: Describer, team: Team, *, strict: bool = True
    ) -> None:
        super().__init__(state, stored, describer, team, strict=strict)
        self._unmoved: list[str] = []  # what may be a schedule for each group, and is not moved with the groups
        tensors = TensorMatching(self)
        others = tensors.match()

        self._optimizers = [
            OptimizerLoad(state, path, stored, self.placer, self.modules, team) for path in state.optimizers
        ]
        replaced = set[int]()  # the identities of the states that are replaced whole
        for optimizer in self._optimizers:
            self.missing += optimizer.missing
            self._fill_targets(optimizer)
            replaced.update(self._follow_groups(optimizer))
        values = ValueMatching(self)
        values.move_loaders(others)
        for name in (*others, *tensors.later):
            if id(state.entries[name].root) not in replaced:
                values.match(name, state.entries[name])

    def _fill_targets(self, optimizer: OptimizerLoad) -> None:
        for name, tensor in optimizer.targets.items():
            self.fill(name, self.stored.tensor(name), tensor)
        optimizer.targets.clear()

    def _follow_groups(self, optimizer: OptimizerLoad) -> list[int]:
        """Have each group's schedule follow its parameters. Returns the identities of the schedulers' holders."""
        if optimizer.origins is None:
            return []
        holders = [self.state.statefuls[path] for path in schedulers_of(self.state, optimizer.optimizer)]
        holders = [holder for holder in holders if self.stored.has(self.objects[id(holder), ""].name)]
        for holder in holders:
            load = self.objects[id(holder), ""]
            saved = self.stored.tree(load.name)
            self._unmoved += regroup(load.name, saved, load.live, optimizer.origins, optimizer.stored_groups)
            load.replace_all(saved)
            self.missing[:] = [name for name in self.missing if not name.startswith(f"{load.name}.")]
        linked = {path for own, _ in self.state.optimizers.values() for path in schedulers_of(self.state, own)}
        for name, entry in self.state.entries.items():
            if name.endswith(("base_lrs", "base_values")) and not any(entry.path[: len(p)] == p for p in linked):
                self._unmoved.append(name)
        return list(map(id, holders))

    def adopt(self, unclaimed: set[str]) -> None:
        """Give objects what is stored under their names and their fresh state lacks. This may add to ``fills``."""
        if not unclaimed:
            return
        for optimizer in self._optimizers:
            optimizer.adopt(unclaimed)
            self._fill_targets(optimizer)
        for load in sorted(self.objects.values(), key=lambda load: -len(load.name)):  # the inner ones first
            spare = (name for name in self.stored.below(load.name) if name in unclaimed)
            load.adopt([name for name in spare if not self.other_stages.includes(name, unclaimed)], self.read)
        for module in self.modules:
            module.offer(self.stored_prefix(module.module.path), unclaimed, self._offered)

    def _offered(self, name: str) -> Any:
        def whole(inner: str, source: Tensor) -> torch.Tensor:
            empty = torch.empty(shape_of(source), dtype=torch_dtype(source.dtype), device="cpu")
            return self.fill(inner, source, empty)

        return self.stored.tree(name, whole)

    def apply(self) -> None:
        """Hand over the values. As in a usual script, modules come first, then optimizers, then all else."""
        for change in self.changes:
            change()
        for load in self.objects.values():
            load.finish(self.containers)
        with ExitStack() as watched:
            for module in self.modules:
                watched.enter_context(module.watching(self.stored_prefix(module.module.path)))
            for restore in self.state.module_restores:
                restore()
        for restore in (*(optimizer.restore for optimizer in self._optimizers), *self.state.object_restores):
            restore()

    def doubts(self) -> list[str]:
        """A sentence for each kind of thing that may not be as it was when saved."""
        placer, left_out = self.placer, [name for load in self.objects.values() for name in load.left_out]
        kinds = {
            "The checkpoint lacks {}, so each one's object was loaded without it.": left_out,
            "Nothing shows how {} should lie on the ranks, so every rank gets all of it. For shards, give the object "
            "such a tensor before loading.": placer.unsure,
            "The ranks cut {} where its class cannot, so it is now a tensor of plain numbers.": [
                assembly.name for assembly in placer.assemblies if assembly.lost_form
            ],
            "This format stores keys as text, and nothing shows what those of {} were. They stay text.": (
                self.containers.unsure
            ),
            "The optimizer's groups are not the saved ones, and {} keeps the saved order. If it has a value for each "
            "group, put the groups in that order.": self._unmoved,
        }
        return [sentence.format(some(dict.fromkeys(names))) for sentence, names in kinds.items() if names]
