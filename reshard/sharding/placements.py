"""What one mesh dimension does to a tensor: cut it, copy it, or hold parts of a reduction."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from reshard.errors import InvalidError
from reshard.sharding.box import ceil_div

REDUCE_OPS = ("sum", "avg", "max", "min", "product")


def chunk(indices: range, parts: int, part: int) -> range:
    """The part that ``torch.chunk`` gives: all are equally long, but for the last ones, which may be empty."""
    step = ceil_div(len(indices), parts)
    return indices[part * step : (part + 1) * step]


class Placement:
    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Cut) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


def _check_int(placement: object, label: str, value: object, least: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or (least is not None and value < least):
        bound = "" if least is None else f" of {least} or more"
        raise InvalidError(f"The {label} of {type(placement).__name__} must be a whole number{bound}, not {value!r}.")


@dataclass(frozen=True, repr=False)
class Cut(Placement, ABC):
    """A placement that gives each rank some indices of one tensor dim."""

    dim: int

    def __post_init__(self) -> None:
        _check_int(self, "dim", self.dim)

    @abstractmethod
    def runs(self, length: int, ranks: int, rank: int) -> list[range]:
        """Which of ``length`` indices the ``rank``-th of ``ranks`` holds, in the order in which it holds them."""


@dataclass(frozen=True, repr=False)
class Shard(Cut):
    """Cut ``dim`` as ``torch.chunk`` does."""

    def runs(self, length: int, ranks: int, rank: int) -> list[range]:
        return [chunk(range(length), ranks, rank)]

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True, repr=False)
class StridedShard(Cut):
    """Cut ``dim`` into ``split_factor`` chunks, and give each rank its part of every one of them."""

    split_factor: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_int(self, "split_factor", self.split_factor, 1)

    def runs(self, length: int, ranks: int, rank: int) -> list[range]:
        splits = range(min(self.split_factor, length))
        return [chunk(chunk(range(length), self.split_factor, split), ranks, rank) for split in splits]

    def __repr__(self) -> str:
        return f"StridedShard({self.dim}, {self.split_factor})"


@dataclass(frozen=True, repr=False)
class Fused(Cut):
    """Cut each section of a fused weight (Q, K and V, say) on its own, in whole units (heads).

    A section with fewer units than there are ranks is repeated: neighbouring ranks hold the same unit.
    """

    sizes: Sequence[int]
    unit: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_int(self, "unit", self.unit, 1)
        if not isinstance(self.sizes, Sequence) or not self.sizes:
            raise InvalidError(f"The sizes of Fused must list the length of each section, not {self.sizes!r}.")
        object.__setattr__(self, "sizes", tuple(self.sizes))
        for size in self.sizes:
            _check_int(self, "section size", size, 1)
            if size % self.unit:
                raise InvalidError(f"{self} has a section of {size}, which is not a whole number of units.")

    def runs(self, length: int, ranks: int, rank: int) -> list[range]:
        if sum(self.sizes) != length:
            raise InvalidError(f"The sizes of {self} add up to {sum(self.sizes)}, but the dim has length {length}.")
        runs, start = [], 0
        for size in self.sizes:
            units = size // self.unit
            repeated = rank * units // ranks
            held = range(repeated, repeated + 1) if units < ranks else chunk(range(units), ranks, rank)
            runs.append(range(start + held.start * self.unit, start + held.stop * self.unit))
            start += size
        return runs

    def __repr__(self) -> str:
        return f"Fused({self.dim}, sizes={list(self.sizes)}, unit={self.unit})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank holds a copy."""


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """The value is the reduction of what the ranks hold. Only a source can be partial."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCE_OPS:
            raise InvalidError(f"Partial cannot reduce by {self.reduce_op!r}. Use one of {', '.join(REDUCE_OPS)}.")

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op!r})"


_SPELLINGS: dict[str, type[Placement]] = {
    "shard": Shard,
    "s": Shard,
    "stridedshard": StridedShard,
    "fused": Fused,
    "replicate": Replicate,
    "r": Replicate,
    "partial": Partial,
    "p": Partial,
}


def parse_placement(text: str) -> Placement:
    """Read a placement as this module or torch prints it: ``Shard(0)``, ``S(0)``, ``Partial(sum)``, ``R``."""

    def value(node: ast.expr) -> object:
        return node.id.lower() if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        call = ast.parse(text.strip() if "(" in text else f"{text.strip()}()", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            name = call.func.id.lower()
            kind = StridedShard if name == "_s" else _SPELLINGS[name.replace("_", "")]
            keywords = {"split_factor" if k.arg == "sf" else str(k.arg): value(k.value) for k in call.keywords}
            return kind(*map(value, call.args), **keywords)
    except InvalidError:
        raise
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError):
        pass
    raise InvalidError(
        f"{text!r} is not a placement. Write Shard(0), Replicate(), StridedShard(0, 2), Partial(sum) "
        "or Fused(0, sizes=[512, 128, 128], unit=64)."
    )
