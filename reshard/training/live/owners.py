"""Optimizer state that lives on one rank, though its parameter lives on several, as in data-parallel Muon."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from reshard.checkpoint.notes import Owners
from reshard.checkpoint.paths import flatten
from reshard.distributed.team import Team

Mark = list[Callable[[Any], bool]]
# Where a load cannot know the owners, every rank gets the state. The ranks that never touch it hold a stale copy.
_as_loaded: weakref.WeakKeyDictionary[Optimizer, dict[int, Mark]] = weakref.WeakKeyDictionary()


def is_builtin(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def owners_of(
    optimizer: Optimizer, parameters: Sequence[torch.Tensor], has: Sequence[bool], team: Team
) -> Owners | None:
    without = [n for n, p in enumerate(parameters) if not has[n] and p.requires_grad and not isinstance(p, DTensor)]
    if not without:
        return None
    owners = Owners(type(optimizer).__name__, team.size)
    if len(without) <= sum(has):
        owners.without[team.position] = without
    else:
        owners.only[team.position] = [n for n, present in enumerate(has) if present]
    return owners


def of_others(owners: Owners | None, optimizer: Optimizer, parameters: Sequence[torch.Tensor], team: Team) -> set[int]:
    """The positions of the parameters whose state this rank had not when it saved, or else has not now."""
    state = getattr(optimizer, "state", {})  # a wrapper may have none
    if owners is not None and (owners.optimizer, owners.ranks) == (type(optimizer).__name__, team.size):
        others = set(owners.without.get(team.position, ()))
        if team.position in owners.only:
            others = set(range(len(parameters))).difference(owners.only[team.position])
    elif not is_builtin(optimizer) and any(map(state.get, parameters)):
        others = {n for n, parameter in enumerate(parameters) if not state.get(parameter)}
    else:
        return set()
    return {n for n in others if n < len(parameters) and not isinstance(parameters[n], DTensor)}


def _leaves(state: Any) -> list[Any]:
    return [value for _, value in flatten({"": state}, torch.is_tensor)]


def _is_sharded(state: Any) -> bool:
    values = state.values() if isinstance(state, dict) else ()
    return DTensor in map(type, values) or DTensor in map(type, _leaves(state))  # the first is the quick one


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _recogniser(value: Any) -> Callable[[Any], bool]:
    if not isinstance(value, torch.Tensor):
        text = repr(value)
        return lambda other: repr(other) == text
    same, version = weakref.ref(value), _version(value)
    return lambda other: other is same() and _version(other) == version


def watch(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> None:
    """Remember the state that a load has just given to this rank."""
    state = getattr(optimizer, "state", {})  # a wrapper may have none
    whole = (p for p in parameters if p in state and not _is_sharded(state[p]))
    _as_loaded[optimizer] = {id(p): list(map(_recogniser, _leaves(state[p]))) for p in whole}


def touched(optimizer: Optimizer, parameters: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, bool]]:
    """For each of these whose state is watched, whether that has changed since the load."""
    marks = _as_loaded.get(optimizer, {})
    for name, parameter in parameters.items():
        if (mark := marks.get(id(parameter))) is not None:
            leaves = _leaves(optimizer.state.get(parameter))
            yield name, len(leaves) != len(mark) or not all(same(leaf) for same, leaf in zip(mark, leaves, strict=True))


def is_watched(optimizer: Optimizer) -> bool:
    return optimizer in _as_loaded
