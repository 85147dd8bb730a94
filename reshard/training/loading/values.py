"""What each entry of a state that is no tensor gets: plain values, those of each rank, and loaders' positions."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard.checkpoint.objects import RankValues
from reshard.checkpoint.paths import flat_name
from reshard.errors import ReshardError
from reshard.text import count
from reshard.training.live import data_loaders
from reshard.training.live.state import StateEntry, hand_to, is_stateful
from reshard.training.live.values import live_value
from reshard.training.loading.pending import PendingLoad
from reshard.training.per_rank import PerRank


class ValueMatching:
    def __init__(self, load: PendingLoad) -> None:
        self._load, self._stored, self._entries = load, load.stored, load.state.entries

    def match(self, name: str, entry: StateEntry) -> None:
        stored, old, owner, name = self._stored, entry.value, self._load.owner(entry), self._load.stored_name(name)
        if not stored.has(name):
            if isinstance(old, Mapping) and not old:  # DCP stores nothing for an empty dict
                self._load.left_empty.append(flat_name(entry.path))
            else:
                self._load.lacks(flat_name(entry.path), entry)
        elif isinstance(old, PerRank):
            self._match_per_rank(name, old)
        elif not owner and self._is_sharded_optimizer_state(entry, name):
            raise ReshardError(
                f"The optimizer has no state yet, so nothing shows how to shard {name}. Put the optimizer itself in "
                "the state, not its state_dict()."
            )
        else:
            value = self._load.read(name)
            as_number = isinstance(old, int | float) and not (owner and self._load.has_numbers)
            if owner and not (as_number and isinstance(value, torch.Tensor)):
                owner.replace(entry.place, value)
            else:
                self._load.changes.append(partial(self._assign, name, entry, value, as_number))

    def _assign(self, name: str, entry: StateEntry, value: Any, as_number: bool) -> None:
        if as_number and isinstance(value, torch.Tensor) and not value.ndim:
            value = value.item()
        value = self._load.containers.restored(name, value, entry.value)
        if isinstance(entry.value, dict) and not entry.value and type(value) is type(entry.value):
            entry.value.update(value)  # the job may hold on to it
            value = entry.value
        entry.assign(value)

    def _is_sharded_optimizer_state(self, entry: StateEntry, name: str) -> bool:
        entries, stored = self._entries, self._stored
        if entry.path[-1] != "state" or flat_name((*entry.path[:-1], "param_groups", 0, "params")) not in entries:
            return False
        has_tensors = any(inner in stored.checkpoint.tensors for inner in stored.below(name))
        return has_tensors and any(isinstance(other.value, DTensor) for other in entries.values())

    def _match_per_rank(self, name: str, target: PerRank) -> None:
        stored, team, policy, own = self._stored, self._load.team, target.on_resize, target.value
        saved = stored.raw(name) if name in stored.checkpoint.objects else None
        size = len(saved.values) if isinstance(saved, RankValues) else 1

        def value_of(position: int) -> Any:
            if isinstance(saved, RankValues):
                return live_value(name, saved.values[position], allow_pickle=stored.allow_pickle)
            return stored.tree(name)

        if size == team.size:
            value = value_of(team.position)
        elif policy == "error":
            raise ReshardError(
                f"{name!r} was saved by {count(size, 'rank')}, and this job has {team.size}. Say what each rank "
                "should get: PerRank(..., on_resize='keep'), 'cycle', or a function."
            )
        else:
            done = {"keep": "each keeps its own", "cycle": f"rank r gets that of rank r % {size}"}.get(str(policy))
            change = f"saved by {count(size, 'rank')}, loaded by {team.size}"
            self._load.resized[name] = f"{change}: {done or 'as on_resize says'}"
            if policy == "keep":
                stored.used.update(stored.below(name), [name])
                return
            if callable(policy):
                value = policy(list(map(value_of, range(size))), team.position, team.size)
            else:
                value = value_of(team.position % size)
                if name in stored.notes.loaders:
                    self._resize(name, own, value)
        give = partial(hand_to, name, own) if is_stateful(own) else partial(setattr, target, "value")
        self._load.changes.append(partial(give, value))

    def move_loaders(self, values: list[str]) -> None:
        """Have each data loader's position follow the number of ranks."""
        known = set()
        for path, owner in self._load.state.objects.items():
            load = self._load.objects[id(self._load.state.statefuls[path]), ""]
            if data_loaders.is_loader(owner, load.live) and self._stored.has(load.name):
                load.last_step = partial(self._resize, load.name, owner)
                known.add(load.name)
        for name in data_loaders.known_by_state(map(self._load.stored_name, values), known):
            if self._stored.has(name):
                self._resize(name, None, None)

    def _resize(self, name: str, loader: object, state: Any) -> None:
        data_loaders.forget_state_dict_call(loader)
        if outcome := data_loaders.resize(loader, state, self._stored.notes.loaders.get(name), self._load.team.size):
            self._load.resized[name] = outcome
