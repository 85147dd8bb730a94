"""What tensor names say: glob patterns, and which optimizer state belongs to which parameter."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

from reshard.sharding.box import Shape


@lru_cache(maxsize=1024)
def glob(pattern: str) -> re.Pattern[str]:
    """A pattern for ``fullmatch`` in which ``*`` crosses dots and is captured, and all else is literal."""
    return re.compile("(.*?)".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)


class OptimizerState(NamedTuple):
    """A name such as ``optimizer.state.`` + ``embed.weight`` + ``.exp_avg``."""

    prefix: str
    stem: str  # the optimizer's name for the parameter
    suffix: str
    parameter: str | None  # the parameter's own entry, such as ``model.embed.weight``, if there is one


# Megatron-Core puts the kind of state before the parameter's name, torch after it.
_STATE_NAMES = (
    re.compile(r"((?:.*\.)?optimizer\.state\.(?:param|fp32_param|exp_avg|exp_avg_sq|momentum_buffer)\.)(.+)()"),
    re.compile(r"((?:(?:.*?\.)?[^.]*optim[^.]*\.(?:[^.]+\.)?)?state\.)(.+)(\.[^.]+)"),
)
_NOT_STATE = (".weight", ".bias")


def optimizer_states(names: Iterable[str]) -> dict[str, OptimizerState]:
    """The names that are per-parameter optimizer state. Such state follows its parameter if it has the same shape."""
    matches: dict[str, re.Match[str]] = {}
    others = []
    for name in names:
        match = next(filter(None, (p.fullmatch(name) for p in _STATE_NAMES)), None) if "state." in name else None
        if match and match[3] not in _NOT_STATE:
            matches[name] = match
        else:
            others.append(name)

    # A stem lacks the model's prefix. Of several models (an EMA copy, say), the one called "model" is being trained.
    by_ending: dict[str, str] = {}
    for name in sorted(others if matches else (), key=lambda name: ("model" not in name.split("."), name.count("."))):
        parts = name.split(".")
        for skipped in range(len(parts)):
            by_ending.setdefault(".".join(parts[skipped:]), name)
    exact = set(others)

    def parameter(stem: str) -> str | None:
        return next((name for name in (f"model.{stem}", stem) if name in exact), by_ending.get(stem))

    return {name: OptimizerState(match[1], match[2], match[3], parameter(match[2])) for name, match in matches.items()}


class Leader(NamedTuple):
    """The parameter that a layout looks at to place some optimizer state."""

    name: str
    same_shape: bool  # if not, the state lies on the parameter's ranks but is not cut like it


def leaders(shapes: Mapping[str, Shape]) -> dict[str, Leader]:
    """The leader of each optimizer state. An absent parameter is taken to be as large as its largest state."""
    states = optimizer_states(shapes)
    largest: dict[str, Shape] = {}
    for name, state in states.items():
        largest[state.stem] = max(
            largest.get(state.stem, ()), shapes[name], key=lambda shape: (len(shape), prod(shape))
        )
    return {
        name: Leader(parameter or stem, shapes[name] == (shapes[parameter] if parameter else largest[stem]))
        for name, (_, stem, _, parameter) in states.items()
    }
