"""Parameter groups, and the lists in which schedulers keep one value for each, when their order or number differs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from reshard.checkpoint.objects import map_values
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.errors import ReshardError
from reshard.text import brief
from reshard.training.live.state import State

MEMBERS = ("params", "param_names")  # the keys of a group that list its parameters
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
_PER_PHASE = ("_milestones", "_schedule_phases")


def text_of(value: object) -> str:
    """The same for equal settings, on whichever device."""
    return repr(map_values(value, lambda item: item.tolist() if isinstance(item, torch.Tensor) else item))


def own_copy(value: Any, like: object = None) -> Any:
    """Schedulers change a rate that is a tensor in place, so no two groups may share one."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(like.device if isinstance(like, torch.Tensor) else "cpu", copy=True)


def schedulers_of(state: State, optimizer: torch.optim.Optimizer) -> Iterator[EntryPath]:
    for path, owner in state.objects.items():
        driven = getattr(getattr(owner, "scheduler", owner), "optimizer", None)  # accelerate wraps a scheduler
        if getattr(driven, "param_groups", None) is optimizer.param_groups:
            yield path


def _lists(state: Any, path: EntryPath = ()) -> Iterator[tuple[EntryPath, list[Any]]]:
    """The lists in a scheduler's state, and in those of the schedulers that it chains."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if key == "_schedulers" and isinstance(value, list):
            for position, inner in enumerate(value):
                yield from _lists(inner, (*path, key, position))
        elif isinstance(value, list) and key not in _PER_PHASE:
            yield (*path, key), value


def regroup(name: str, saved: Any, live: Any, origins: Sequence[Sequence[int]], groups: int) -> list[str]:
    """Give each group the schedule of the stored groups that its parameters were in, of which there are ``groups``.

    Returns the names of the lists that may be for each group too, and stay as they are.
    """
    own, unsure = dict(_lists(live)), []
    for path, values in _lists(saved):
        if path[-1] not in _PER_GROUP:
            if len(values) == groups and (len(origins) != groups or len(set(map(text_of, values))) > 1):
                unsure.append(f"{name}.{flat_name(path)}")
            continue
        moved = []
        for position, origin in enumerate(origins):
            fresh = own.get(path, [])[position : position + 1]
            found = [values[number] for number in origin if number < len(values)] or fresh
            if len(set(map(text_of, found))) > 1:
                raise ReshardError(
                    f"The optimizer's group {position} joins groups whose {name}.{flat_name(path)} were "
                    f"{brief(found)}. Group the parameters as they were then."
                )
            moved += [own_copy(value, *fresh) for value in found[:1]]
        values[:] = moved
    return unsure


class Group(NamedTuple):
    settings: dict[str, Any]
    schedule: dict[EntryPath, Any]  # its value in each list of the schedulers
    members: dict[str, str | None]  # each parameter's name, and the one that the optimizer was told


Groups = dict[str, Group]  # by the text of the settings and the schedule


class OwnGroups:
    """One rank's groups of an optimizer whose parameters have names."""

    def __init__(self, state: State, path: EntryPath, groups: Sequence[Mapping[str, Any]]) -> None:
        self._path, self._groups = path, groups
        lists = {
            place: values
            for scheduler in schedulers_of(state, state.optimizers[path][0])
            for place, values in _lists(state.statefuls[scheduler][""], scheduler)
            if place[-1] in _PER_GROUP and len(values) == len(groups)
        }
        self._settings = [
            ({key: value for key, value in group.items() if key not in MEMBERS}, {p: v[n] for p, v in lists.items()})
            for n, group in enumerate(groups)
        ]
        self.outline = tuple(map(text_of, self._settings))

    def listed(self) -> Groups:
        listed: Groups = {}
        for text, settings, group in zip(self.outline, self._settings, self._groups, strict=True):
            members = dict(zip(group["params"], group.get("param_names") or [None] * len(group["params"]), strict=True))
            options, schedule = map_values(settings, own_copy)
            listed = united(listed, {text: Group(options, schedule, members)})
        return listed

    def entries(self, groups: Groups) -> dict[EntryPath, Any]:
        """What all ranks save in place of their own. Nothing if they do not just divide the parameters among them."""
        every = list(groups.values())
        names = [name for group in every for name in group.members]
        if len(set(names)) < len(names) or any(group.schedule.keys() != every[0].schedule.keys() for group in every):
            return {}
        listed = []
        for settings, _, members in every:
            told = {"param_names": list(members.values())} if members and all(members.values()) else {}
            listed.append(settings | {"params": list(members)} | told)
        lists = {path: [group.schedule[path] for group in every] for path in every[0].schedule}
        return {(*self._path, "param_groups"): listed} | lists


def united(a: Groups, b: Groups) -> Groups:
    return a | {
        text: group._replace(members=a[text].members | group.members) if text in a else group
        for text, group in b.items()
    }
