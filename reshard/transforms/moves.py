"""Replacing some entries by others, with the optimizer's state following its parameters.

::

    qkv.weight                          ->  q.weight, k.weight, v.weight                the move that was asked for
    optimizer.state.qkv.weight.exp_avg  ->  optimizer.state.q.weight.exp_avg, ...       cut in the same way
    optimizer.state.qkv.weight.step     ->  optimizer.state.q.weight.step, ...          repeated
    optimizer.param_groups.0.params         lists q, k and v where it listed qkv
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple, TypeGuard

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.computed import agreed
from reshard.checkpoint.objects import same_value
from reshard.checkpoint.paths import renamed_path
from reshard.checkpoint.roles import OptimizerState, group_settings
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.text import some
from reshard.transforms.views import SameShape

WITHOUT_OPTIMIZER = "Leave the optimizer out with --exclude."

Change = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Move(NamedTuple):
    """Entries that make way for others. With no ``change``, one entry takes another name, or none and is dropped."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    change: Change | None = None


def parameter_to_follow(state: OptimizerState, moves_by_source: Mapping[str, Move]) -> str | None:
    """Of several models that the state could belong to, any will do only if the moves treat them all alike."""
    if not state.rivals:
        return state.parameter
    outcomes = set()
    for rival in state.rivals:
        move = moves_by_source.get(rival) or Move((rival,), (rival,))
        outcomes.add((move.change, *(new_stem(state.stem, rival, target) for target in move.targets)))
    if len(outcomes) > 1:
        raise state.ambiguity()
    return state.rivals[0]


def new_stem(stem: str, parameter: str, target: str) -> str:
    """The optimizer's name for ``target``. It lacks the model's own key, as ``stem`` lacks that of ``parameter``."""
    model_key = parameter.removesuffix(stem)
    if target.startswith(model_key):
        return target.removeprefix(model_key)
    return stem if f".{target}".endswith(f".{stem}") else target


def with_followers(checkpoint: Checkpoint, moves: Sequence[Move]) -> list[Move]:
    """The moves, and those that they imply for each optimizer entry that has no move of its own."""
    states = checkpoint.roles.followers
    moved = _by_source(moves)
    # For each parameter, its state's names by their kind: what stands before and after the parameter's own name.
    owned: dict[str | None, dict[tuple[str, str], str]] = {}
    for name, state in states.items():
        if name not in moved:
            owned.setdefault(parameter_to_follow(state, moved), {})[state.prefix, state.suffix] = name

    implied = []
    for move in moves if owned else ():
        for kind in dict.fromkeys(kind for source in move.sources for kind in owned.get(source, ())):
            holders = [source for source in move.sources if kind in owned.get(source, ())]
            names = tuple(owned[holder][kind] for holder in holders)
            # The target of a tie is one of its sources, and an optimizer may know tied weights by one name only.
            if len(holders) < len(move.sources) and move.targets[0] not in move.sources:
                lacking = next(source for source in move.sources if source not in holders)
                raise ReshardError(
                    f"{names[0]!r} has no counterpart for {lacking!r}, with which its parameter is joined. "
                    f"{WITHOUT_OPTIMIZER}"
                )
            (prefix, suffix), stem = kind, states[names[0]].stem
            targets = tuple(prefix + new_stem(stem, holders[0], target) + suffix for target in move.targets)
            implied.append(Move(names, targets, _change_for_state(checkpoint, move, holders, names)))
    return [*moves, *implied]


def _change_for_state(checkpoint: Checkpoint, move: Move, holders: list[str], names: tuple[str, ...]) -> Change | None:
    tensors = checkpoint.tensors
    if move.change is None or names[0] not in tensors:
        return None
    if all(tensors[name].shape == tensors[holder].shape for name, holder in zip(names, holders, strict=True)):
        return move.change
    if all(prod(tensors[name].shape) == 1 for name in names):
        advice = f"Their parameters are joined, and can have only one. {WITHOUT_OPTIMIZER}"
        return lambda counts: _copies(agreed(counts, names, advice), len(move.targets))
    raise ReshardError(
        f"{names[0]!r} has shape {list(tensors[names[0]].shape)} and its parameter {list(tensors[holders[0]].shape)}, "
        f"so it cannot follow the parameter's change of shape. {WITHOUT_OPTIMIZER}"
    )


def _copies(tensor: Tensor, number: int) -> list[Tensor]:
    """Not the same object, or they would count as tied, and a loaded optimizer would count each step several times."""
    return [tensor, *(SameShape(tensor) for _ in range(number - 1))]


def apply_moves(checkpoint: Checkpoint, moves: Sequence[Move]) -> Checkpoint:
    """Make all the moves at once, and have the optimizer's groups list the new names."""
    moves_by_source = _by_source(moves)
    moved = _moved(checkpoint, moves_by_source)
    if not moved.objects or all(move.sources == move.targets for move in moves):
        return moved
    return moved.with_values(_relisted(moved.objects, checkpoint, moves_by_source))


def renamed(checkpoint: Checkpoint, new_names: Mapping[str, str]) -> Checkpoint:
    """Nothing follows these names, which suits a change of the model's key: optimizers do not use that."""
    return _moved(checkpoint, {old: Move((old,), (new,)) for old, new in new_names.items()})


def _moved(checkpoint: Checkpoint, moves_by_source: Mapping[str, Move]) -> Checkpoint:
    """Targets take the place of their first source."""
    before = checkpoint.entries
    _check_targets(moves_by_source, before)
    change = cache(operator.call)  # so that tied tensors stay tied
    entries = {}
    for name, entry in before.items():
        if (move := moves_by_source.get(name)) is None:
            entries[name] = entry
        elif name == move.sources[0]:
            values: tuple[Any, ...] = tuple(before[source].value for source in move.sources)
            try:
                made = change(move.change, values) if move.change else _unchanged(move, values)
            except InvalidError as error:
                raise InvalidError(f"{some(map(repr, move.sources), 3)}: {error}") from None
            origin = tuple(dict.fromkeys(chain.from_iterable(map(checkpoint.origin, move.sources))))
            for target, value in zip(move.targets, made, strict=True):
                path = renamed_path(entry.path, target) if entry.path and target != name else entry.path
                entries[target] = Entry(path, value, () if origin == (target,) else origin)
    return replace(checkpoint, entries=entries)


def _by_source(moves: Iterable[Move]) -> dict[str, Move]:
    found: dict[str, Move] = {}
    for move in moves:
        for name in move.sources:
            if (other := found.setdefault(name, move)) is not move:
                raise ReshardError(
                    f"{name!r} would go into both {some(map(repr, other.targets), 3)} and "
                    f"{some(map(repr, move.targets), 3)}. Use patterns that take it once."
                )
    return found


def _check_targets(moves_by_source: Mapping[str, Move], names: Collection[str]) -> None:
    staying = set(names).difference(moves_by_source)
    made_from: dict[str, str] = {}
    for source, move in moves_by_source.items():
        for target in move.targets if source == move.sources[0] else ():
            if not target:
                raise ReshardError(f"{source!r} would be left with no name. Give it one.")
            if target in made_from or target in staying:
                first, second = (source, target) if target in staying else (made_from[target], source)
                raise ReshardError(
                    f"{first!r} and {second!r} would both be called {target!r}. "
                    "Give them different names, or leave one out."
                )
            made_from[target] = source


def _unchanged(move: Move, sources: Sequence[Any]) -> list[Any]:
    """Only object entries come several at a time: the step counts or settings of parameters that are joined."""
    if len(sources) > 1 and not all(same_value(sources[0](), other()) for other in sources[1:]):
        raise ReshardError(
            f"{some(map(repr, move.sources), 3)} differ, but their parameters are joined. {WITHOUT_OPTIMIZER}"
        )
    return [sources[0]] * len(move.targets)


def _relisted(
    objects: Mapping[str, Callable[[], object]], checkpoint: Checkpoint, moves_by_source: Mapping[str, Move]
) -> dict[str, Callable[[], object]]:
    """Each parameter group's list of names, after the moves. ``checkpoint`` is the one before them."""
    groups = group_settings(objects)
    lists = {name: objects[name] for name, setting in groups.items() if setting.key in ("params", "param_names")}

    @cache
    def owners() -> dict[tuple[str, str], OptimizerState]:
        """For all groups at once: it takes a pass over all names, and there may be a group for each parameter."""
        listed: dict[str, list[str]] = {}
        for name, read in lists.items():
            if _lists_names(stems := read()):
                listed.setdefault(groups[name].optimizer, []).extend(stems)
        return checkpoint.roles.listed(listed)

    def relist(name: str) -> object:
        if not _lists_names(stems := lists[name]()):
            return stems
        optimizer = groups[name].optimizer
        parameters = {stem: parameter_to_follow(owners()[optimizer, stem], moves_by_source) for stem in stems}
        return _new_stems(parameters, moves_by_source)

    return {name: partial(relist, name) for name in lists}


def _lists_names(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _new_stems(parameters: Mapping[str, str | None], moves_by_source: Mapping[str, Move]) -> list[str]:
    """What one group lists after the moves. ``parameters`` has what each name in it stands for."""
    members, done = set(parameters.values()), set[str | None]()
    listed = []
    for stem, parameter in parameters.items():
        if parameter is None or (move := moves_by_source.get(parameter)) is None:
            listed.append(stem)
        elif parameter not in done:
            if not members.issuperset(move.sources) and move.targets[0] not in move.sources:
                raise ReshardError(
                    f"{move.targets[0]!r} is made of parameters that are not all in one of the optimizer's groups. "
                    f"{WITHOUT_OPTIMIZER}"
                )
            done.update(move.sources)
            listed += [new_stem(stem, parameter, target) for target in move.targets]
    return list(dict.fromkeys(listed))
