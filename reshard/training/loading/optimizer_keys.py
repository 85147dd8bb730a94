"""Which stored optimizer state is each parameter's, where the two do not simply have the same name."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from reshard.training.loading.modules import ModuleLoad


def _listed_names(groups: list[dict[str, Any]]) -> dict[Any, str]:
    """By each parameter's key, the name that its group gives it: the key itself, or what ``named_parameters`` gave."""
    names: dict[Any, str] = {}
    for group in groups:
        keys = group.get("params", ())
        names |= dict(zip(keys, group.get("param_names", ()), strict=False))
        names |= {key: key for key in keys if isinstance(key, str)}
    return names


def paired_by_name(
    own: list[dict[str, Any]], names: dict[int, list[str]], stored: list[dict[str, Any]]
) -> dict[int, str] | None:
    """The stored key for each of an optimizer's numbers, if both sides list the same names, in whatever order."""
    listed, theirs = _listed_names(own), _listed_names(stored)
    keys = {name: str(key) for key, name in theirs.items()}
    paired = {}
    for number in (number for group in own for number in group["params"]):
        known = [name for name in (listed.get(number), *names.get(number, ())) if name in keys]
        if not known:
            return None
        paired[number] = keys[known[0]]
    return paired if len(set(paired.values())) == len(paired) == len(theirs) else None


def former_names(
    keys: dict[int, str], own: list[list[int]], stored: list[list[str]], modules: Sequence[ModuleLoad]
) -> dict[int, str]:
    """A module's hook upgrades the names of its parameters, but not of their state. That stays in its position."""
    if list(map(len, own)) != list(map(len, stored)):
        return {}
    pairs = zip(chain.from_iterable(own), chain.from_iterable(stored), strict=True)
    former = {number: old for number, old in pairs if old != keys[number]}
    renamed = set(former.values()).isdisjoint(keys.values()) and all(
        any(module.may_rename(old, keys[number]) for module in modules) for number, old in former.items()
    )
    return former if renamed else {}
