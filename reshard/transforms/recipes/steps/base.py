"""What all steps share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import msgspec

from reshard.errors import ReshardError
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes.run import Run

Patterns = str | list[str]
S = TypeVar("S", bound="Step")


class Step(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step's fields are the keys of its table in a recipe file. The one that names its class says what it matches."""

    when: str | bool = True
    only: Literal["forward", "reverse"] | None = None  # such a step runs as it is written, and needs no inverse
    optional: bool | None = None
    intermediate: bool = False

    @property
    def verb(self) -> str:
        return type(self).__name__.lower()

    def apply(self, run: Run) -> None:
        raise NotImplementedError

    def inverse(self) -> Step:
        raise irreversible("what it takes away is gone")

    def expressions(self) -> Iterable[Any]:
        """All that will be evaluated beside ``when``, so that a slip is found before a rare case reaches it."""
        return ()

    def changed_to(self, kind: type[S], **changed: Any) -> S:
        """A step of that kind. It keeps this one's values for the keys that both have, unless they are ``changed``."""
        kept = {key: getattr(self, key) for key in kind.__struct_fields__ if key in self.__struct_fields__}
        return kind(**kept | changed)


def irreversible(reason: str, fix: str = 'mark it only = "forward"') -> ReshardError:
    return ReshardError(f"It cannot be reversed, as {reason}. To run the recipe in reverse, {fix}.")


def check_same_captures(source: str, target: str) -> None:
    if lost := Pattern(source).holes - Pattern(target).holes:
        raise irreversible(f"{target!r} loses the {min(lost).rstrip('0123456789')} of {source!r}")


def patterns_of(patterns: Patterns) -> list[Pattern]:
    return [Pattern(text) for text in ([patterns] if isinstance(patterns, str) else patterns)]


def matched_names(run: Run, patterns: Patterns, names: list[str], but: Patterns = "") -> list[str]:
    found = dict.fromkeys(name for pattern in patterns_of(patterns) for name in run.matches(pattern, names))
    exceptions = {name for pattern in patterns_of(but) for name in pattern.matches(found)}
    return [name for name in found if name not in exceptions]
