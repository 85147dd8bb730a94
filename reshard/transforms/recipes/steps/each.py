"""The steps that change each tensor on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from reshard.checkpoint.dtypes import parse_float_dtype
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.specs import positive_dim
from reshard.transforms.cast import cast
from reshard.transforms.moves import Move
from reshard.transforms.recipes import geometry
from reshard.transforms.recipes.geometry import check_length
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Size
from reshard.transforms.recipes.steps.base import Patterns, Step, irreversible, matched_names
from reshard.transforms.reshape import reshape
from reshard.transforms.views import permute


def _change_each(run: Run, patterns: Patterns, change: Callable[[Tensor], Tensor]) -> None:
    names = matched_names(run, patterns, run.parameters())
    run.reshape({(name,): (name,) for name in names}, lambda tensors: [change(tensors[0])])


def _no_original(what: str) -> ReshardError:
    return irreversible(f"it does not say which {what} to go back to", "give that as original")


class Transpose(Step, frozen=True, kw_only=True):
    transpose: Patterns
    dims: list[int] | None = None  # the new order of all dims; by default, the last two change places

    def __post_init__(self) -> None:
        if self.dims is not None and sorted(self.dims) != list(range(len(self.dims))):
            raise InvalidError(f"dims = {self.dims} must list each dim once, counted from 0, such as [0, 2, 1].")

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            if self.dims is not None:
                return permute(tensor, self.dims)
            if (last := len(tensor.shape) - 1) < 1:
                raise InvalidError(f"The shape {list(tensor.shape)} has no two dims to swap.")
            return permute(tensor, [*range(last - 1), last, last - 1])

        _change_each(run, self.transpose, change)

    def inverse(self) -> Step:
        dims = self.dims and [self.dims.index(dim) for dim in range(len(self.dims))]
        return self.changed_to(Transpose, dims=dims)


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
        return self.changed_to(Reshape, shape=self.original, original=self.shape)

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
        return self.changed_to(Rotary, order="pairs" if self.order == "halves" else "halves")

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
        return self.changed_to(Trim, trim=self.pad, length=self.original, original=self.length)


class Trim(_Resizing, frozen=True, kw_only=True):
    trim: Patterns

    def apply(self, run: Run) -> None:
        def change(tensor: Tensor) -> Tensor:
            return geometry.trim_to(tensor, positive_dim(self.dim, tensor.shape), run.scope.size(self.length))

        _change_each(run, self.trim, change)

    def inverse(self) -> Step:
        if self.original is None:
            raise _no_original("length")
        return self.changed_to(Pad, pad=self.trim, length=self.original, original=self.length)


class Cast(Step, frozen=True, kw_only=True):
    """Casts just what it matches: the moments of a parameter keep their precision unless they match too."""

    cast: Patterns
    dtype: str
    original: str | None = None
    but: Patterns = ""

    def __post_init__(self) -> None:
        parse_float_dtype(self.dtype)
        parse_float_dtype(self.original or self.dtype)

    def apply(self, run: Run) -> None:
        tensors, dtype = run.checkpoint.tensors, parse_float_dtype(self.dtype)
        names = matched_names(run, self.cast, list(tensors), self.but)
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
        return self.changed_to(Cast, dtype=self.original, original=self.dtype)
