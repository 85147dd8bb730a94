"""The steps that change tensors. Each stands beside its inverse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from reshard.checkpoint.dtypes import parse_float_dtype
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.specs import positive_dim
from reshard.transforms.cast import cast
from reshard.transforms.moves import Move, agreed
from reshard.transforms.patterns import Pattern
from reshard.transforms.recipes import geometry
from reshard.transforms.recipes.geometry import check_length, unpadded
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Size
from reshard.transforms.recipes.step import Patterns, Step, check_same_captures, irreversible, listed, matching
from reshard.transforms.reshape import reshape
from reshard.transforms.views import SameShape, permute


def _change_each(run: Run, patterns: Patterns, change: Callable[[Tensor], Tensor]) -> None:
    def change_one(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [change(unpadded(tensors[0]))]

    run.move([Move((name,), (name,), change_one) for name in matching(run, patterns, run.parameters())])


def _no_original(what: str) -> ReshardError:
    return irreversible(f"it does not say which {what} to go back to", "give that as original")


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
        for part in listed(self.into):
            Pattern(self.split).check_fills(part)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            whole, number = unpadded(tensors[0]), len(self.into)
            dim = positive_dim(self.dim, whole.shape)
            sizes = [run.scope.size(size) for size in self.sizes or ()] or [whole.shape[dim] // number] * number
            return geometry.split(whole, dim, sizes, run.scope.size(self.groups))

        parts, found = listed(self.into), run.matches(Pattern(self.split), run.parameters())
        run.move([Move((name,), tuple(part.fill(found[name]) for part in parts), change) for name in found])

    def inverse(self) -> Step:
        for part in self.into:
            check_same_captures(self.split, part)
        return self.recast(Fuse, fuse=self.into, into=self.split, sizes=self.sizes, dim=self.dim, groups=self.groups)


class Fuse(_Parts, frozen=True, kw_only=True):
    fuse: list[str]
    into: str

    def __post_init__(self) -> None:
        self.check_parts(self.fuse)
        for part in listed(self.fuse):
            for other in listed([self.into, *self.fuse]):
                part.check_fills(other)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            parts = [unpadded(tensor) for tensor in tensors]
            dim = positive_dim(self.dim, parts[0].shape)
            fused = geometry.fuse(parts, dim, run.scope.size(self.groups))
            for number, part in enumerate(parts):
                if self.sizes:
                    check_length(part, dim, run.scope.size(self.sizes[number]), str(self.sizes[number]))
                else:
                    check_length(part, dim, parts[0].shape[dim], "without sizes, all parts are as long as the first")
            return [fused]

        parts, whole, names = listed(self.fuse), Pattern(self.into), run.parameters()
        moves = {}
        for part in parts:
            for name, captures in run.matches(part, names).items():
                sources = tuple(other.fill(captures) for other in parts)
                for source in sources:
                    if source not in run.checkpoint.tensors:
                        raise ReshardError(
                            f"{name!r} is fused with {source!r}, which is missing. Take both or neither."
                        )
                moves[sources] = Move(sources, (whole.fill(captures),), change)
        run.move(list(moves.values()))

    def inverse(self) -> Step:
        check_same_captures(self.fuse[0], self.into)
        return self.recast(Split, split=self.into, into=self.fuse, sizes=self.sizes, dim=self.dim, groups=self.groups)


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
        moves = []
        for name, captures in run.matches(Pattern(self.unstack), run.parameters()).items():
            if single.match(name) is None:  # "layers.*" also matches what is unstacked already
                shape = unpadded(run.checkpoint.tensors[name]).shape
                try:
                    self.check_count(run, length := shape[positive_dim(self.dim, shape)])
                except InvalidError as error:
                    raise InvalidError(f"{name!r}: {error}") from None
                targets = tuple(single.fill({**captures, hole: str(i)}) for i in range(length))
                moves.append(Move((name,), targets, change))
        run.move(moves)

    def inverse(self) -> Step:
        return self.recast(Stack, stack=self.into, into=self.unstack, dim=self.dim, count=self.count)


class Stack(_Stacking, frozen=True, kw_only=True):
    stack: str

    def __post_init__(self) -> None:
        _index_hole(self.into, self.stack)

    def apply(self, run: Run) -> None:
        def change(tensors: Sequence[Tensor]) -> list[Tensor]:
            self.check_count(run, len(tensors))
            return [geometry.stack([unpadded(tensor) for tensor in tensors], self.dim)]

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
        run.move([Move(tuple(name for _, name in members), (target,), change) for target, members in stacks.items()])

    def inverse(self) -> Step:
        return self.recast(Unstack, unstack=self.into, into=self.stack, dim=self.dim, count=self.count)


class Transpose(Step, frozen=True, kw_only=True):
    transpose: Patterns
    dims: list[int] | None = None  # the new order of all dims; by default, the last two change places

    def __post_init__(self) -> None:
        if self.dims is not None and sorted(self.dims) != list(range(len(self.dims))):
            raise InvalidError(f"dims = {self.dims} must list each dim once, counted from 0, such as [0, 2, 1].")

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            dims = list(range(len(tensor.shape)))
            if self.dims is None and len(dims) < 2:
                raise InvalidError(f"The shape {list(tensor.shape)} has no two dims to swap.")
            return permute(tensor, self.dims or [*dims[:-2], *dims[:-3:-1]])

        _change_each(run, self.transpose, change)

    def inverse(self) -> Step:
        dims = self.dims and [self.dims.index(dim) for dim in range(len(self.dims))]
        return self.recast(Transpose, transpose=self.transpose, dims=dims)


class Reshape(Step, frozen=True, kw_only=True):
    reshape: Patterns
    shape: list[Size]
    original: list[Size] | None = None

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            def resolved(lengths: list[Size]) -> tuple[int, ...]:
                return geometry.resolved([run.scope.size(length, -1) for length in lengths], tensor)

            if self.original is not None and (original := resolved(self.original)) != tensor.shape:
                raise InvalidError(f"The shape {list(tensor.shape)} is not the original, {list(original)}.")
            return reshape(tensor, resolved(self.shape))

        _change_each(run, self.reshape, change)

    def inverse(self) -> Step:
        if self.original is None:
            raise _no_original("shape")
        return self.recast(Reshape, reshape=self.reshape, shape=self.original, original=self.shape)

    def expressions(self) -> Iterable[Any]:
        return self.shape, self.original


class Rotary(Step, frozen=True, kw_only=True):
    rotary: Patterns
    heads: Size
    head_dim: Size | None = None
    order: Literal["halves", "pairs"] = "halves"  # of the result
    dim: int = 0

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            dim, heads = positive_dim(self.dim, tensor.shape), run.scope.size(self.heads)
            if self.head_dim is not None:
                head_dim = run.scope.size(self.head_dim)
                check_length(tensor, dim, heads * head_dim, f"{heads} heads of {head_dim}")
            return geometry.reorder_rotary(tensor, dim, heads, to_halves=self.order == "halves")

        _change_each(run, self.rotary, change)

    def inverse(self) -> Step:
        order = "pairs" if self.order == "halves" else "halves"
        return self.recast(
            Rotary, rotary=self.rotary, heads=self.heads, head_dim=self.head_dim, order=order, dim=self.dim
        )

    def expressions(self) -> Iterable[Any]:
        return self.heads, self.head_dim


class _Resizing(Step, frozen=True, kw_only=True):
    length: Size
    original: Size | None = None
    dim: int = 0

    def expressions(self) -> Iterable[Any]:
        return self.length, self.original


class Pad(_Resizing, frozen=True, kw_only=True):
    pad: Patterns

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            dim = positive_dim(self.dim, tensor.shape)
            if self.original is not None:  # or the reverse would cut off values
                check_length(tensor, dim, run.scope.size(self.original), str(self.original))
            return geometry.pad_to(tensor, dim, run.scope.size(self.length))

        _change_each(run, self.pad, change)

    def inverse(self) -> Step:
        if self.original is None:
            raise _no_original("length")
        return self.recast(Trim, trim=self.pad, length=self.original, original=self.length, dim=self.dim)


class Trim(_Resizing, frozen=True, kw_only=True):
    trim: Patterns

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            return geometry.trim_to(tensor, positive_dim(self.dim, tensor.shape), run.scope.size(self.length))

        _change_each(run, self.trim, change)

    def inverse(self) -> Step:
        if self.original is None:
            raise _no_original("length")
        return self.recast(Pad, pad=self.trim, length=self.original, original=self.length, dim=self.dim)


class Cast(Step, frozen=True, kw_only=True):
    """Casts just what it matches: the moments of a parameter keep their precision unless they match too."""

    cast: Patterns
    dtype: str
    original: str | None = None
    but: Patterns = ""

    def __post_init__(self) -> None:
        parse_float_dtype(self.dtype), parse_float_dtype(self.original or self.dtype)

    def apply(self, run: Run) -> None:
        tensors, dtype = run.checkpoint.tensors, parse_float_dtype(self.dtype)
        names = matching(run, self.cast, list(tensors), self.but)
        run.account_for(names)
        floats = [name for name in names if tensors[name].dtype.is_castable]
        for name in floats:
            if self.original is not None and tensors[name].dtype is not parse_float_dtype(self.original):
                raise ReshardError(
                    f"{name!r} is {tensors[name].dtype}, not {self.original}. Give it a step of its own."
                )
        results = {tensors[name]: cast(tensors[name], dtype, name) for name in floats}

        def change(sources: Sequence[Tensor]) -> list[Tensor]:
            return [results[sources[0]]]

        run.move([Move((name,), (name,), change) for name in floats], follow=False)

    def inverse(self) -> Step:
        if self.original is None:
            raise _no_original("dtype")
        return self.recast(Cast, cast=self.cast, dtype=self.original, original=self.dtype, but=self.but)


class Tie(Step, frozen=True, kw_only=True):
    """Stores a tensor once, under its owner's name. Where both are stored, they are compared as they are read."""

    tie: str
    owner: str

    def __post_init__(self) -> None:
        Pattern(self.tie).check_fills(Pattern(self.owner))

    def apply(self, run: Run) -> None:
        def move(copy: str, owner: str) -> Move:
            if owner not in run.checkpoint.tensors:
                return Move((copy,), (owner,))
            advice = "If they were trained apart, they must not be tied: correct the config or the recipe."
            return Move((owner, copy), (owner,), lambda both: [agreed(both, (owner, copy)[: len(both)], advice)])

        copies, owners, names = Pattern(self.tie), Pattern(self.owner), run.parameters()
        found = {name: captures for name in names if (captures := copies.match(name)) is not None}
        run.move([move(name, owners.fill(captures)) for name, captures in found.items()])
        run.account_for(run.matches(owners, run.parameters()))

    def inverse(self) -> Step:
        check_same_captures(self.tie, self.owner)
        return self.recast(Untie, untie=self.tie, owner=self.owner)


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
        return self.recast(Tie, tie=self.untie, owner=self.owner)
