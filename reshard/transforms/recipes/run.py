"""The state of a recipe while its steps are applied."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError
from reshard.storage.blob import Extent, Memory
from reshard.text import count, some, suggest
from reshard.transforms.moves import WITHOUT_OPTIMIZER, Change, Move, apply_moves, with_followers
from reshard.transforms.padding import unpadded
from reshard.transforms.patterns import Captures, Pattern
from reshard.transforms.recipes.scope import Configs, Scope


class Framework(Protocol):
    """A module that knows what one framework calls the weights of the declared families."""

    def to_hf(self, run: Run) -> None: ...

    def from_hf(self, run: Run) -> None: ...

    def recognises(self, checkpoint: Checkpoint, configs: Configs) -> bool: ...


@dataclass
class Run:
    checkpoint: Checkpoint
    scope: Scope
    frameworks: Callable[[str], Framework]
    strict: bool = False  # whether a doubt about the run's own settings is a refusal, and not only a warning
    optional: bool = False  # of the step being applied: whether its patterns may match nothing
    intermediate: bool = False  # and whether what it matches still needs another step
    accounted: set[str] = field(default_factory=set)  # by their present names
    followed: set[str] = field(default_factory=set)  # optimizer state that is done, whatever became of its parameter
    reshaped: bool = False
    written: dict[str, dict[str, Any]] = field(default_factory=dict)  # the values that write steps have set

    def parameters(self, *, with_objects: bool = False) -> list[str]:
        """The entries that steps change directly. The optimizer's state only follows them."""
        following = self.checkpoint.roles.followers
        names = self.checkpoint.names if with_objects else self.checkpoint.tensors
        return [name for name in names if name not in following and name not in self.followed]

    def matches(self, pattern: Pattern, names: Sequence[str]) -> dict[str, Captures]:
        found = pattern.matches(names)
        if not found and not self.optional:
            raise ReshardError(
                f"{pattern} matches nothing. Correct it, or mark the step optional.{suggest(pattern.text, names)}"
            )
        return found

    def account_for(self, names: Iterable[str]) -> None:
        if not self.intermediate:
            self.accounted.update(names)

    def reshape(self, targets: Mapping[tuple[str, ...], tuple[str, ...]], change: Change) -> None:
        """Change each group of sources into its targets, without a layout's padding, of which no recipe knows."""

        def change_unpadded(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return change([unpadded(tensor) for tensor in tensors])

        self.move([Move(sources, made, change_unpadded) for sources, made in targets.items()])

    def move(self, moves: Sequence[Move], *, follow: bool = True) -> None:
        if not moves:
            return
        done = [move for move in moves if not self.intermediate or self.accounted.issuperset(move.sources)]
        self.accounted.difference_update(name for move in moves for name in move.sources)
        self.accounted.update(name for move in done for name in move.targets)
        if follow:
            self.reshaped |= any(move.change for move in moves)
            moves = with_followers(self.checkpoint, moves)
        self.checkpoint = apply_moves(self.checkpoint, moves)

    def has(self, name: str) -> bool:
        """Whether the checkpoint has such a file beside its weights, or such an object entry."""
        return name in self.checkpoint.assets or any(n.partition(".")[0] == name for n in self.checkpoint.objects)

    def write(self, name: str, values: dict[str, Any]) -> None:
        """Make a JSON file beside the weights, or else an object entry."""
        if not name.endswith(".json"):
            self.checkpoint = self.checkpoint.with_values({name: values.copy})
            return
        try:
            text = f"{json.dumps(values, indent=2)}\n"
        except TypeError as error:
            raise ReshardError(f"Cannot write {name}: {error}. Use numbers, strings, lists and tables.") from None
        extent = partial(Extent.whole, Memory(text.encode(), name))
        self.checkpoint = replace(self.checkpoint, assets={**self.checkpoint.assets, name: extent})

    def check_complete(self) -> None:
        """Refuse a result with a tensor that the recipe has not thought of."""
        checkpoint, parameters = self.checkpoint, self.parameters()
        if self.reshaped and (orphans := checkpoint.roles.states.keys() & parameters):
            raise ReshardError(
                f"{min(orphans)!r} names no parameter of the checkpoint, so it cannot follow one through a change of "
                f"shape. {WITHOUT_OPTIMIZER}"
            )
        if left := [name for name in parameters if name not in self.accounted]:
            stored = list(dict.fromkeys(origin for name in left for origin in checkpoint.origin(name)))
            raise ReshardError(
                f"No step matches {count(len(stored), 'tensor')}: {some(map(repr, stored))}. Leave them out with "
                "--exclude, take a prefix off with --strip-prefix, or keep or drop them in a recipe of your own."
            )
