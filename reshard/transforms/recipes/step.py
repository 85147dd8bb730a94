"""What all steps share, and the steps that leave tensors as they are."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from re import sub
from typing import Any, Literal, TypeVar

import msgspec

from reshard.errors import InvalidError, ReshardError, warn
from reshard.storage.blob import Extent, Memory
from reshard.transforms.moves import Move
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Size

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

    def recast(self, kind: type[S], **fields: Any) -> S:
        """Another kind of step, with this one's conditions."""
        return kind(**{name: getattr(self, name) for name in Step.__struct_fields__}, **fields)


def irreversible(reason: str, fix: str = 'mark it only = "forward"') -> ReshardError:
    return ReshardError(f"It cannot be reversed, as {reason}. To run the recipe in reverse, {fix}.")


def check_same_captures(source: str, target: str) -> None:
    if lost := Pattern(source).holes - Pattern(target).holes:
        raise irreversible(f"{target!r} loses the {min(lost).rstrip('0123456789')} of {source!r}")


def listed(patterns: Patterns) -> list[Pattern]:
    return [Pattern(text) for text in ([patterns] if isinstance(patterns, str) else patterns)]


def matching(run: Run, patterns: Patterns, names: list[str], but: Patterns = "") -> list[str]:
    found = dict.fromkeys(name for pattern in listed(patterns) for name in run.matches(pattern, names))
    exceptions = listed(but)
    return [name for name in found if all(pattern.match(name) is None for pattern in exceptions)]


class Keep(Step, frozen=True, kw_only=True):
    keep: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        run.account_for(matching(run, self.keep, run.checkpoint.names, self.but))

    def inverse(self) -> Step:
        return self


class Drop(Step, frozen=True, kw_only=True):
    drop: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        run.move([Move((name,), ()) for name in matching(run, self.drop, run.checkpoint.names, self.but)])


class Select(Step, frozen=True, kw_only=True):
    select: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        chosen = matching(run, self.select, run.checkpoint.names, self.but)
        run.move([Move((name,), ()) for name in set(run.checkpoint.names).difference(chosen)], follow=False)
        run.account_for(chosen)


class Rename(Step, frozen=True, kw_only=True):
    rename: str | dict[str, str]
    into: str | None = None
    beside: str | None = None  # rename only where this name is there too

    def __post_init__(self) -> None:
        if isinstance(self.rename, str) == (self.into is None):
            raise InvalidError('Write rename = "OLD" with into = "NEW", or a table of "OLD" = "NEW" with no into.')
        for old, new in self.pairs.items():
            Pattern(old).check_fills(Pattern(new))
            Pattern(old).check_fills(Pattern(self.beside or ""))

    @property
    def pairs(self) -> dict[str, str]:
        return {self.rename: self.into or ""} if isinstance(self.rename, str) else self.rename

    def apply(self, run: Run) -> None:
        names, beside = run.parameters(with_objects=True), Pattern(self.beside or "")
        new_names: dict[str, str] = {}
        for old, new in self.pairs.items():
            target = Pattern(new)
            for name, captures in run.matches(Pattern(old), names).items():
                if not self.beside or beside.fill(captures) in run.checkpoint.tensors:
                    new_names.setdefault(name, target.fill(captures))
        run.move([Move((name,), (new_name,)) for name, new_name in new_names.items()])

    def inverse(self) -> Step:
        old_names: dict[str, str] = {}
        for old, new in self.pairs.items():
            check_same_captures(old, new)
            if old_names.setdefault(new, old) != old:
                raise irreversible(f"both {old_names[new]!r} and {old!r} become {new!r}")
        return self.recast(Rename, rename=old_names, beside=self.beside)


class Check(Step, frozen=True, kw_only=True):
    """Refuses a tensor of another shape than the config implies. -1 allows any length."""

    check: dict[str, list[Size]]

    def apply(self, run: Run) -> None:
        for pattern, lengths in self.check.items():
            names = run.matches(Pattern(pattern), list(run.checkpoint.tensors))
            expected = [run.scope.size(length, -1) for length in lengths] if names else []
            for name in names:
                tensor = run.checkpoint.tensors[name]
                shape = list(tensor.unpadded_shape or tensor.shape)
                if len(shape) != len(expected) or any(e not in (-1, n) for e, n in zip(expected, shape, strict=True)):
                    wanted = ", ".join(map(str, lengths))
                    raise InvalidError(f"{name!r} has the shape {shape}, but [{wanted}] is {expected}.")

    def inverse(self) -> Step:
        return self

    def expressions(self) -> Iterable[Any]:
        return self.check.values()


class Require(Step, frozen=True, kw_only=True):
    require: str
    message: str  # {name} shows a value
    warn: bool = False

    def apply(self, run: Run) -> None:
        if not run.scope.value(self.require):
            message = sub(r"\{(\w+)\}", lambda match: str(run.scope.value(match[1])), self.message)
            if not self.warn:
                raise ReshardError(message)
            warn(message)

    def inverse(self) -> Step:
        return self

    def expressions(self) -> Iterator[Any]:
        yield self.require


class Write(Step, frozen=True, kw_only=True):
    """Makes a JSON file beside the weights, or an object entry. One that the source has stands, unless ``update``."""

    write: str
    values: dict[str, Any]
    update: bool = False

    def __post_init__(self) -> None:
        if self.only is None:
            raise InvalidError('A write step describes one side. Add only = "forward" or only = "reverse".')
        if not self.write.removesuffix(".json").isidentifier():
            raise InvalidError(f"Cannot write {self.write!r}. Give a plain name, such as config.json or args.")
        if self.update and self.write != "config.json":
            raise InvalidError("Only config.json can be updated. Leave update out.")

    def apply(self, run: Run) -> None:
        checkpoint, name = run.checkpoint, self.write
        if name not in run.written:
            if not self.update and (name in checkpoint.assets or name in {n.split(".")[0] for n in checkpoint.objects}):
                return
            run.written[name] = (checkpoint.config() or {}) if self.update else {}
        values = run.written[name] = run.written[name] | run.scope.value(self.values)
        if not name.endswith(".json"):
            run.checkpoint = replace(checkpoint, objects={**checkpoint.objects, name: values.copy})
            return
        try:
            text = f"{json.dumps(values, indent=2)}\n"
        except TypeError as error:
            raise ReshardError(f"Cannot write {name}: {error}. Use numbers, strings, lists and tables.") from None
        extent = partial(Extent.whole, Memory(text.encode(), name))
        run.checkpoint = replace(checkpoint, assets={**checkpoint.assets, name: extent})

    def expressions(self) -> Iterator[Any]:
        yield self.values
