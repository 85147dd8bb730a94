"""``--rename OLD=NEW``."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.roles import OptimizerState
from reshard.errors import InvalidError, ReshardError
from reshard.pause import without_gc
from reshard.text import brief, suggest
from reshard.transforms.moves import Move, apply_moves, new_stem, parameter_to_follow
from reshard.transforms.patterns import Pattern

Renames = str | Sequence[str] | Mapping[str, str]


@without_gc()
def rename(checkpoint: Checkpoint, rules: Renames) -> Checkpoint:
    """Apply the rules one after another. A rule that matches nothing is a mistake."""
    pending = deque(_pairs(rules))
    while pending:
        states = checkpoint.roles.followers
        if not (new_names := _whole_names(pending, set(checkpoint.names), states)):
            new_names = _new_names(checkpoint.names, *pending.popleft())
        new_names |= _followed(states, new_names)
        checkpoint = apply_moves(checkpoint, [Move((name,), (target,)) for name, target in new_names.items()])
    return checkpoint


def _whole_names(pending: deque[tuple[str, str]], names: set[str], states: Collection[str]) -> dict[str, str]:
    """Take the next rules that each give one entry an unused name. A script may have one for every tensor.

    They cannot see each other's results, so making them at once is the same as making them in turn.
    """
    new_names: dict[str, str] = {}
    while pending:
        old, new = pending[0]
        if old not in names or old in new_names or old in states or new in names:
            break
        new_names[old] = pending.popleft()[1]
    return new_names


def _pairs(rules: Renames) -> Iterator[tuple[str, str]]:
    if isinstance(rules, Mapping):
        for old, new in rules.items():
            if not (isinstance(old, str) and isinstance(new, str) and old):
                raise InvalidError(f"rename maps {brief(old)} to {brief(new)}. Give a name or pattern on each side.")
            yield old, new
        return
    for rule in [rules] if isinstance(rules, str) else rules:
        sides = [side.strip() for side in str(rule).split("=")]
        if len(sides) != 2 or not sides[0]:
            raise InvalidError(f"--rename {rule!r} is not OLD=NEW. Write it like 'layers.*=blocks.*', with one =.")
        yield sides[0], sides[1]


def _new_names(names: Sequence[str], old: str, new: str) -> dict[str, str]:
    """``old`` is the first of these that applies: a whole name, a pattern, a prefix with its dot, or parts of names."""
    if old in names:
        return {old: new}
    if not (new_names := _matched(names, old, new)):
        raise ReshardError(
            f"--rename {old!r} matches nothing: without a *, it must be whole parts of a name, between dots."
            f"{suggest(old, names)}"
        )
    return new_names


def _matched(names: Sequence[str], old: str, new: str) -> dict[str, str]:
    source, target = Pattern(old), Pattern(new)
    source.check_fills(target)
    if source.holes:
        return {name: target.fill(found) for name, found in source.matches(names).items()}

    old_parts, new_parts = old.strip("."), new.strip(".")
    only_prefix = old.endswith(".") and any(name.startswith(old) for name in names)
    # With a dot put before each name, every part starts with one, and taking a part away leaves no dot too many.
    parts = re.compile(rf"{'^' if only_prefix else ''}\.{re.escape(old_parts)}(?=\.|$)")
    replacement = f".{new_parts}" if new_parts else ""
    return {name: parts.sub(lambda _: replacement, f".{name}")[1:] for name in names if parts.search(f".{name}")}


def _followed(states: Mapping[str, OptimizerState], new_names: Mapping[str, str]) -> dict[str, str]:
    """New names for the state of renamed parameters. The rule itself may still rename the optimizer."""
    followed = {}
    moves = {name: Move((name,), (target,)) for name, target in new_names.items()}
    for name, state in states.items():
        prefix, stem, suffix, parameter = state.prefix, state.stem, state.suffix, parameter_to_follow(state, moves)
        if parameter is not None and parameter in new_names:
            ending = f"{prefix.split('.')[-2]}.{stem}{suffix}"  # from "state." on
            if (direct := new_names.get(name, name)).endswith(ending):
                prefix = direct.removesuffix(stem + suffix)
            followed[name] = prefix + new_stem(stem, parameter, new_names[parameter]) + suffix
    return followed
