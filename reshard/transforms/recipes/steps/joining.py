"""The steps that make several tensors of one, and one of several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from reshard.checkpoint.tensor import Tensor
from reshard.documents import blaming
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.specs import positive_dim
from reshard.transforms.padding import unpadded
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes import geometry
from reshard.transforms.recipes.geometry import check_length
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Size
from reshard.transforms.recipes.steps.base import Step, check_same_captures, patterns_of


class _Parts(Step, frozen=True, kw_only=True):
    sizes: list[Size] | None = None  # by default, all the same
    dim: int = 0
    groups: Size = 1

    def check_parts(self, parts: list[str]) -> None:
        if len(parts) < 2 or (self.sizes is not None and len(self.sizes) != len(parts)):
            raise InvalidError("It needs two or more parts, and as many sizes if it has any.")

    def expressions(self) -> Iterable[Any]:
        return self.sizes, self.groups


class Split(_Parts, frozen=True, kw_only=True):
    split: str
    into: list[str]

    def __post_init__(self) -> None:
        self.check_parts(self.into)
        for part in patterns_of(self.into):
            Pattern(self.split).check_fills(part)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            whole, number = tensors[0], len(self.into)
            dim = positive_dim(self.dim, whole.shape)
            sizes = [run.scope.size(size) for size in self.sizes or ()] or [whole.shape[dim] // number] * number
            return geometry.split(whole, dim, sizes, run.scope.size(self.groups))

        parts, found = patterns_of(self.into), run.matches(Pattern(self.split), run.parameters())
        run.reshape({(name,): tuple(part.fill(found[name]) for part in parts) for name in found}, change)

    def inverse(self) -> Step:
        for part in self.into:
            check_same_captures(self.split, part)
        return self.changed_to(Fuse, fuse=self.into, into=self.split)


class Fuse(_Parts, frozen=True, kw_only=True):
    fuse: list[str]
    into: str

    def __post_init__(self) -> None:
        self.check_parts(self.fuse)
        for part in patterns_of(self.fuse):
            for other in patterns_of([self.into, *self.fuse]):
                part.check_fills(other)

    def apply(self, run: Run) -> None:
        def change(parts: Sequence[Tensor]) -> list[Tensor]:
            dim = positive_dim(self.dim, parts[0].shape)
            fused = geometry.fuse(parts, dim, run.scope.size(self.groups))
            for number, part in enumerate(parts):
                if self.sizes:
                    check_length(part, dim, run.scope.size(self.sizes[number]), str(self.sizes[number]))
                else:
                    check_length(part, dim, parts[0].shape[dim], "without sizes, all parts are as long as the first")
            return [fused]

        parts, whole, names = patterns_of(self.fuse), Pattern(self.into), run.parameters()
        fused: dict[tuple[str, ...], tuple[str, ...]] = {}
        for part in parts:
            for name, captures in run.matches(part, names).items():
                sources = tuple([other.fill(captures) for other in parts])
                for source in sources:
                    if source not in run.checkpoint.tensors:
                        raise ReshardError(
                            f"{name!r} is fused with {source!r}, which is missing. Take both or neither."
                        )
                fused[sources] = (whole.fill(captures),)
        run.reshape(fused, change)

    def inverse(self) -> Step:
        check_same_captures(self.fuse[0], self.into)
        return self.changed_to(Split, split=self.into, into=self.fuse)


class _Stacking(Step, frozen=True, kw_only=True):
    into: str
    dim: int = 0
    count: Size | None = None

    def expressions(self) -> Iterable[Any]:
        return [self.count]

    def check_count(self, run: Run, found: int) -> None:
        if self.count is not None and found != (expected := run.scope.size(self.count)):
            raise InvalidError(f"The stack has {found} tensors, but {self.count} is {expected}.")


def _index_hole(stacked: str, single: str) -> str:
    """The capture that numbers the tensors of a stack."""
    extra = Pattern(single).holes - Pattern(stacked).holes
    if len(extra) != 1 or not (hole := min(extra)).startswith("{") or "," in hole:
        raise InvalidError(f"{single!r} must have the captures of {stacked!r} and one number more, such as {{layer}}.")
    Pattern(single).check_fills(Pattern(stacked))
    return hole


class Unstack(_Stacking, frozen=True, kw_only=True):
    unstack: str

    def __post_init__(self) -> None:
        _index_hole(self.unstack, self.into)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            return geometry.unstack(tensors[0], positive_dim(self.dim, tensors[0].shape))

        single, hole = Pattern(self.into), _index_hole(self.unstack, self.into)
        unstacked: dict[tuple[str, ...], tuple[str, ...]] = {}
        for name, captures in run.matches(Pattern(self.unstack), run.parameters()).items():
            if single.match(name) is None:  # "layers.*" also matches what is unstacked already
                shape = unpadded(run.checkpoint.tensors[name]).shape
                with blaming(repr(name)):
                    self.check_count(run, length := shape[positive_dim(self.dim, shape)])
                unstacked[name,] = tuple(single.fill({**captures, hole: str(i)}) for i in range(length))
        run.reshape(unstacked, change)

    def inverse(self) -> Step:
        return self.changed_to(Stack, stack=self.into, into=self.unstack)


class Stack(_Stacking, frozen=True, kw_only=True):
    stack: str

    def __post_init__(self) -> None:
        _index_hole(self.into, self.stack)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            self.check_count(run, len(tensors))
            return [geometry.stack(tensors, self.dim)]

        stacked, hole = Pattern(self.into), _index_hole(self.into, self.stack)
        stacks: dict[str, list[tuple[int, str]]] = {}
        for name, captures in run.matches(Pattern(self.stack), run.parameters()).items():
            stacks.setdefault(stacked.fill(captures), []).append((int(captures[hole]), name))
        for target, members in stacks.items():
            members.sort()
            for position, (number, name) in enumerate(members):
                if number != position:
                    raise ReshardError(
                        f"{target!r} needs one tensor numbered {position} before {name!r}. "
                        "A stack takes each number from 0 up, once."
                    )
        run.reshape({tuple(name for _, name in members): (target,) for target, members in stacks.items()}, change)

    def inverse(self) -> Step:
        return self.changed_to(Unstack, unstack=self.into, into=self.stack)
