"""Replacing some entries by others, with the optimizer's state following its parameters.

::

    qkv.weight                          ->  q.weight, k.weight, v.weight                the move that was asked for
    optimizer.state.qkv.weight.exp_avg  ->  optimizer.state.q.weight.exp_avg, ...       cut in the same way
    optimizer.state.qkv.weight.step     ->  optimizer.state.q.weight.step, ...          repeated
    optimizer.param_groups.0.params         lists q, k and v where it listed qkv
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import same_value
from reshard.checkpoint.paths import renamed_path
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.names import OptimizerState, optimizer_states
from reshard.text import some
from reshard.transforms.views import Agreed, SameShape

Change = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_PARAMETER_LIST = re.compile(r"(.*\.)?param_groups\.\d+\.(params|param_names)")
_SETTING = re.compile(r"((?:.*\.)?param_groups\.)(?!\d+\.)(.+)(\.[^.]+)")  # torchtitan has a group for each parameter


class Move(NamedTuple):
    """Entries that make way for others. With no ``change``, one entry takes another name, or none and is dropped."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    change: Change | None = None


def _parameters_of(listed: Iterable[tuple[str, str]], checkpoint: Checkpoint) -> list[OptimizerState]:
    """For each entry of ``param_groups`` and a name that it has for a parameter, what that name stands for."""
    probes = [f"{entry.partition('param_groups.')[0]}state.{stem}.exp_avg" for entry, stem in listed]
    states = optimizer_states([*checkpoint.tensors, *probes]) if probes else {}
    return [states.get(probe, OptimizerState("", "", "", None)) for probe in probes]


def followers(checkpoint: Checkpoint) -> dict[str, OptimizerState]:
    """The entries that belong to a parameter of the checkpoint, even if it is not clear to which."""
    states = optimizer_states(checkpoint.names)
    settings = [match for name in checkpoint.objects if (match := _SETTING.fullmatch(name))]
    owners = _parameters_of(((match[1], match[2]) for match in settings), checkpoint)
    for match, owner in zip(settings, owners, strict=True):
        states[match[0]] = owner._replace(prefix=match[1], stem=match[2], suffix=match[3])
    return {
        name: state
        for name, state in states.items()
        if any(parameter in checkpoint.tensors for parameter in (state.parameter, *state.rivals))
    }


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


def agreed(tensors: Sequence[Tensor], names: Sequence[str], advice: str) -> Tensor:
    """Tensors that must be equal, as one. Halving keeps the views shallow for hundreds of experts."""
    if all(tensor is tensors[0] for tensor in tensors):
        return tensors[0]
    half = len(tensors) // 2
    first, second = agreed(tensors[:half], names[:half], advice), agreed(tensors[half:], names[half:], advice)
    return Agreed(first, second, (names[0], names[half]), advice)


def with_followers(checkpoint: Checkpoint, moves: Sequence[Move], states: Mapping[str, OptimizerState]) -> list[Move]:
    """The moves, and those that they imply for each of ``states`` that has no move of its own."""
    moved = {name: move for move in moves for name in move.sources}
    owned: dict[str | None, dict[tuple[str, str], str]] = {}
    for name, state in states.items():
        if name not in moved:
            owned.setdefault(parameter_to_follow(state, moved), {})[state.prefix, state.suffix] = name

    implied = []
    for move in moves:
        for kind in dict.fromkeys(kind for source in move.sources for kind in owned.get(source, ())):
            holders = [source for source in move.sources if kind in owned.get(source, ())]
            names = tuple(owned[holder][kind] for holder in holders)
            # The target of a tie is one of its sources, and an optimizer may know tied weights by one name only.
            if len(holders) < len(move.sources) and move.targets[0] not in move.sources:
                lacking = next(source for source in move.sources if source not in holders)
                raise ReshardError(
                    f"{names[0]!r} has no counterpart for {lacking!r}, with which its parameter is joined. "
                    "Leave the optimizer out with --exclude."
                )
            stem = states[names[0]].stem
            targets = tuple(kind[0] + new_stem(stem, holders[0], target) + kind[1] for target in move.targets)
            implied.append(Move(names, targets, _change_for_state(checkpoint, move, holders, names)))
    return [*moves, *implied]


def _change_for_state(checkpoint: Checkpoint, move: Move, holders: list[str], names: tuple[str, ...]) -> Change | None:
    tensors = checkpoint.tensors
    if move.change is None or names[0] not in tensors:
        return None
    if all(tensors[name].shape == tensors[holder].shape for name, holder in zip(names, holders, strict=True)):
        return move.change
    if all(prod(tensors[name].shape) == 1 for name in names):
        advice = "Their parameters are joined, and can have only one. Leave the optimizer out with --exclude."
        return lambda counts: _copies(agreed(counts, names, advice), len(move.targets))
    raise ReshardError(
        f"{names[0]!r} has shape {list(tensors[names[0]].shape)} and its parameter {list(tensors[holders[0]].shape)}, "
        "so it cannot follow the parameter's change of shape. Leave the optimizer out with --exclude."
    )


def _copies(tensor: Tensor, number: int) -> list[Tensor]:
    """Not the same object, or they would count as tied, and a loaded optimizer would count each step several times."""
    return [tensor, *(SameShape(tensor) for _ in range(number - 1))]


def apply_moves(checkpoint: Checkpoint, moves: Sequence[Move]) -> Checkpoint:
    """Make all the moves at once. Targets take the place of their first source; two with one name are refused."""
    if not moves:
        return checkpoint
    moves_by_source = {name: move for move in moves for name in move.sources}
    made_from: dict[str, tuple[str, ...]] = {}
    results: dict[tuple[Change, tuple[Tensor, ...]], Sequence[Tensor]] = {}  # so that tied tensors stay tied

    def changed(move: Move, entries: Mapping[str, Any]) -> Sequence[Any]:
        sources = tuple(entries[name] for name in move.sources)
        if move.change is None:
            if not all(same_value(sources[0](), other()) for other in sources[1:]):
                raise ReshardError(
                    f"{some(map(repr, move.sources), 3)} differ, but their parameters are joined. "
                    "Leave the optimizer out with --exclude."
                )
            return [sources[0]] * len(move.targets)
        if (move.change, sources) not in results:
            try:
                results[move.change, sources] = move.change(sources)
            except InvalidError as error:
                raise InvalidError(f"{some(map(repr, move.sources), 3)}: {error}") from None
        return results[move.change, sources]

    def moved(entries: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name in entries:
            move = moves_by_source.get(name) or Move((name,), (name,))
            if name == move.sources[0]:
                for target, entry in zip(move.targets, changed(move, entries), strict=True):
                    _claim(made_from, target, move.sources)
                    yield target, entry

    tensors, objects, damage = (dict(moved(e)) for e in (checkpoint.tensors, checkpoint.objects, checkpoint.damage))
    if any(move.sources != move.targets for move in moves):
        for name in filter(_PARAMETER_LIST.fullmatch, objects):
            objects[name] = partial(_relisted, name, objects[name], checkpoint, moves_by_source)

    paths, origins = {}, {}
    for name, sources in made_from.items():
        if path := checkpoint.paths.get(sources[0]):
            paths[name] = path if name == sources[0] else renamed_path(path, name)
        if (origin := tuple(dict.fromkeys(o for source in sources for o in checkpoint.origin(source)))) != (name,):
            origins[name] = origin
    return replace(checkpoint, tensors=tensors, objects=objects, damage=damage, paths=paths, origins=origins)


def _claim(made_from: dict[str, tuple[str, ...]], target: str, sources: tuple[str, ...]) -> None:
    if not target:
        raise ReshardError(f"{sources[0]!r} would be left with no name. Give it one.")
    if target in made_from:
        raise ReshardError(
            f"{made_from[target][0]!r} and {sources[0]!r} would both be called {target!r}. "
            "Give them different names, or leave one out."
        )
    made_from[target] = sources


def _relisted(
    name: str, read: Callable[[], object], checkpoint: Checkpoint, moves_by_source: Mapping[str, Move]
) -> object:
    """A parameter group's list of names, after the moves."""
    stems = read()
    if not isinstance(stems, list) or not all(isinstance(stem, str) for stem in stems):
        return stems
    owners = _parameters_of(((name, stem) for stem in stems), checkpoint)
    parameters = {stem: parameter_to_follow(owner, moves_by_source) for stem, owner in zip(stems, owners, strict=True)}
    members = set(parameters.values())
    listed = []
    for stem, parameter in parameters.items():
        if parameter is None or (move := moves_by_source.get(parameter)) is None:
            listed.append(stem)
            continue
        if not members.issuperset(move.sources) and move.targets[0] not in move.sources:
            raise ReshardError(
                f"{move.targets[0]!r} is made of parameters that are not all in one of the optimizer's groups. "
                "Leave the optimizer out with --exclude."
            )
        listed += [new_stem(stem, parameter, target) for target in move.targets]
    return list(dict.fromkeys(listed))
