"""The steps that choose, rename and tie entries, and leave their values as they are."""

from __future__ import annotations

from reshard.checkpoint.computed import agreed
from reshard.errors import InvalidError
from reshard.transforms.moves import Move
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.steps.base import Patterns, Step, check_same_captures, irreversible, matched_names
from reshard.transforms.views import SameShape


class Keep(Step, frozen=True, kw_only=True):
    keep: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        run.account_for(matched_names(run, self.keep, run.checkpoint.names, self.but))

    def inverse(self) -> Step:
        return self


class Drop(Step, frozen=True, kw_only=True):
    drop: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        run.move([Move((name,), ()) for name in matched_names(run, self.drop, run.checkpoint.names, self.but)])


class Select(Step, frozen=True, kw_only=True):
    select: Patterns
    but: Patterns = ""

    def apply(self, run: Run) -> None:
        chosen = matched_names(run, self.select, run.checkpoint.names, self.but)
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
        return self.changed_to(Rename, rename=old_names, into=None)


class Tie(Step, frozen=True, kw_only=True):
    """Stores a tensor once, under its owner's name. Stored copies are compared as they are read."""

    tie: str
    owner: str

    def __post_init__(self) -> None:
        Pattern(self.tie).check_fills(Pattern(self.owner))

    def apply(self, run: Run) -> None:
        def move(sources: tuple[str, ...], owner: str) -> Move:
            if len(sources) == 1:
                return Move(sources, (owner,))
            advice = "If they were trained apart, they must not be tied: correct the config or the recipe."
            # An optimizer may have state under only one of the names.
            return Move(sources, (owner,), lambda tensors: [agreed(tensors, sources[: len(tensors)], advice)])

        owners = Pattern(self.owner)
        tied: dict[str, dict[str, None]] = {}
        for copy, captures in Pattern(self.tie).matches(run.parameters()).items():
            owner = owners.fill(captures)
            tied.setdefault(owner, {owner: None} if owner in run.checkpoint.tensors else {})[copy] = None
        run.move([move(tuple(sources), owner) for owner, sources in tied.items()])
        run.account_for(run.matches(owners, run.parameters()))

    def inverse(self) -> Step:
        check_same_captures(self.tie, self.owner)
        return self.changed_to(Untie, untie=self.tie)


class Untie(Step, frozen=True, kw_only=True):
    """Gives a tied tensor a name and bytes of its own."""

    untie: str
    owner: str

    def __post_init__(self) -> None:
        Pattern(self.owner).check_fills(Pattern(self.untie))

    def apply(self, run: Run) -> None:
        tensors, copies = run.checkpoint.tensors, Pattern(self.untie)
        moves = []
        for owner, captures in run.matches(Pattern(self.owner), run.parameters()).items():
            if (copy := copies.fill(captures)) in tensors:
                moves += [Move((owner,), (owner,)), Move((copy,), (copy,), lambda one: [SameShape(one[0])])]
            else:
                moves.append(Move((owner,), (owner, copy), lambda one: [one[0], SameShape(one[0])]))
        run.move(moves)

    def inverse(self) -> Step:
        check_same_captures(self.owner, self.untie)
        return self.changed_to(Tie, tie=self.untie)
