"""A mesh gives each rank a coordinate along named dimensions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise, product
from math import prod
from typing import Any, NamedTuple

from reshard.errors import InvalidError
from reshard.sharding.box import Shape, replaced, row_major_strides
from reshard.sharding.metadata import placement_text
from reshard.sharding.nested import crd2idx, idx2crd, leaves, shape_div
from reshard.text import some, suggest

MAX_RANKS = 1 << 20  # of a mesh that a checkpoint is cut on


class _Dim(NamedTuple):
    """One dimension as shape:stride. It has several entries when it was flattened from dimensions that lie apart."""

    name: str
    shape: Shape
    stride: Shape

    @staticmethod
    def coalesced(name: str, modes: Iterable[tuple[int, int]]) -> _Dim:
        """The shortest spelling of some (size, stride) pairs, so that equal dimensions compare equal."""
        merged: list[tuple[int, int]] = []
        for size, stride in modes:
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        return _Dim(name, tuple(size for size, _ in merged), tuple(stride for _, stride in merged))

    @property
    def modes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.stride, strict=True))


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """``Mesh({"dp": 2, "tp": 4})``: dimensions outermost first, so ranks 0 to 3 are the first tp group.

    ``rank_order`` lists the dimensions from slowest to fastest, where ranks are numbered in another order than the
    dimensions are listed. ``ranks`` renumbers them: the rank that would be ``i`` is ``ranks[i]``.
    A mesh stores strides, not a table, so its size costs nothing.
    """

    _dims: tuple[_Dim, ...]
    _offset: int
    _permutation: Shape | None = field(hash=False)  # hashing it would cost each tensor a pass over all ranks
    device: str

    def __init__(
        self,
        sizes: Mapping[str, int],
        *,
        rank_order: Sequence[str] | None = None,
        ranks: Iterable[int] | None = None,
        device: str = "cpu",
    ) -> None:
        _check_sizes(sizes)
        order = list(sizes if rank_order is None else rank_order)
        if sorted(order) != sorted(sizes):
            raise InvalidError(f"rank_order {order} must name each of the mesh dimensions {list(sizes)} once.")
        strides = dict(zip(order, row_major_strides([sizes[name] for name in order]), strict=True))
        dims = [_Dim.coalesced(name, [(size, strides[name])]) for name, size in sizes.items()]
        if "/" in (device := placement_text(device)):
            raise InvalidError(f"The device of a mesh is one for all ranks, like 'cpu' or 'cuda', not {device!r}.")
        self._set(dims, 0, None, device)
        if ranks is not None:
            permutation = tuple(ranks)
            size = prod(sizes.values())
            if {len(permutation), len(set(permutation))} != {size} or not all(_is_count(r, 0) for r in permutation):
                raise InvalidError(f"ranks must list {size} different ranks, one for each place in the mesh.")
            self._renumber(permutation)

    def _renumber(self, permutation: Shape) -> None:
        """Keep the table only if strides cannot say the same."""
        first = permutation[0]
        dims = [
            _Dim.coalesced(dim.name, [(size, permutation[stride] - first) for size, stride in dim.modes])
            for dim in self._dims
        ]
        modes = sorted((stride, size) for dim in dims for size, stride in dim.modes)
        rising = all(stride > 0 for stride, _ in modes)
        if rising and all(high % (low * size) == 0 for (low, size), (high, _) in pairwise(modes)):
            strided = object.__new__(Mesh)._set(dims, first, None, self.device)
            if all(strided.rank(at) == permutation[self.rank(at)] for at in self.coordinates()):
                self._set(dims, first, None, self.device)
                return
        self._set(self._dims, 0, permutation, self.device)

    def _set(self, dims: Iterable[_Dim], offset: int, permutation: Shape | None, device: str) -> Mesh:
        vars(self).update(_dims=tuple(dims), _offset=offset, _permutation=permutation, device=device)
        if len(set(self.names)) < len(self.names):
            raise InvalidError(f"The mesh dimensions {list(self.names)} must have different names.")
        return self

    def _with(self, dims: Iterable[_Dim], offset: int = 0) -> Mesh:
        return object.__new__(Mesh)._set(dims, self._offset + offset, self._permutation, self.device)

    @staticmethod
    def parse(text: str) -> Mesh:
        """Read ``dp=2,tp=4``."""
        sizes: dict[str, int] = {}
        for part in text.strip().removesuffix(",").split(","):
            match = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=\s*(\d{1,10})\s*", part)
            if match is None:
                raise InvalidError(f"Cannot read {part.strip()!r} in the mesh {text!r}. Write a mesh like dp=2,tp=4.")
            if (name := match[1].lower()) in sizes:
                raise InvalidError(f"The mesh {text!r} names {name} twice. Give each dimension once.")
            sizes[name] = int(match[2])
        return Mesh(sizes)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dim.name for dim in self._dims)

    @cached_property
    def shape(self) -> Shape:
        return tuple(prod(dim.shape) for dim in self._dims)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape, strict=True))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self._dims)

    def index(self, name: str) -> int:
        if name not in self.names:
            raise InvalidError(f"The mesh has no dimension {name!r}.{suggest(name, self.names)}")
        return self.names.index(name)

    def coordinates(self) -> Iterator[Shape]:
        return product(*map(range, self.shape))

    def rank(self, coordinate: Sequence[int]) -> int:
        check_coordinate(self, coordinate)
        place = self._offset + sum(crd2idx(i, *dim[1:]) for i, dim in zip(coordinate, self._dims, strict=True))
        return place if self._permutation is None else self._permutation[place]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {rank: place for place, rank in enumerate(self._permutation or ())}

    def coordinate(self, rank: int) -> Shape | None:
        """Where ``rank`` is; None if it is outside the mesh."""
        place = (rank if self._permutation is None else self._places.get(rank, -1)) - self._offset
        # Largest stride first: in a part of a mesh, a stride need not divide the next larger one.
        digits = {}
        for stride, size in sorted(((stride, size) for dim in self._dims for size, stride in dim.modes), reverse=True):
            digits[stride], place = idx2crd(place, size, stride), place % stride
        coordinate = tuple(crd2idx(tuple(digits[stride] for stride in dim.stride), dim.shape) for dim in self._dims)
        return coordinate if self.rank(coordinate) == rank else None

    def submesh(self, *names: str, rank: int | None = None) -> Mesh:
        """The mesh along ``names`` that holds ``rank`` (by default, the first one)."""
        coordinate = (0,) * self.ndim if rank is None else self.coordinate(rank)
        if coordinate is None:
            raise InvalidError(f"Rank {rank} is not in the mesh {self}.")
        offset = sum(
            crd2idx(i, *dim[1:]) for i, dim in zip(coordinate, self._dims, strict=True) if dim.name not in names
        )
        return self._with([self._dims[self.index(name)] for name in names], offset)

    def select(self, name: str, indices: range) -> Mesh:
        """The part of the mesh at some indices of one dimension, such as one pipeline stage."""
        position = self.index(name)
        _, shape, stride = self._dims[position]
        if not indices or indices.step < 0 or indices[0] < 0 or indices[-1] >= prod(shape):
            raise InvalidError(f"{name} has the indices 0 to {prod(shape) - 1}, so it has no part {list(indices)}.")
        if len(indices) == prod(shape):
            return self
        if len(indices) > 1 and len(shape) > 1:
            raise InvalidError(f"{name} is flattened from dimensions that lie apart. Select one index of it.")
        part = _Dim.coalesced(name, [(len(indices), indices.step * stride[0])])
        return self._with(replaced(self._dims, position, part), crd2idx(indices[0], shape, stride))

    def flatten(self, names: Sequence[str], into: str) -> Mesh:
        """Make one dimension of several, such as dp and cp. It takes the place of the first."""
        if not names:
            raise InvalidError(f"Name the dimensions of the mesh {self} that {into} should be made of.")
        joined = _Dim.coalesced(into, [mode for dim in self.submesh(*names)._dims for mode in dim.modes])
        return self._with(joined if dim.name == names[0] else dim for dim in self._dims if dim.name not in names[1:])

    def split(self, name: str, into: Mapping[str, int]) -> Mesh:
        """Make several dimensions of one, outermost first."""
        _check_sizes(into)
        position = self.index(name)
        _, shape, stride = self._dims[position]
        if prod(into.values()) != prod(shape):
            raise InvalidError(f"The sizes {dict(into)} must multiply to the size of {name}, {prod(shape)}.")
        parts = []
        for part, size in into.items():
            try:
                rest = leaves(shape_div(shape, size))
            except InvalidError:
                raise InvalidError(f"{name} is made of the sizes {shape}, so {dict(into)} cannot split it.") from None
            modes = [(whole // left, left * step) for whole, left, step in zip(shape, rest, stride, strict=True)]
            parts.append(_Dim.coalesced(part, modes))
            shape = rest
        return self._with(replaced(self._dims, position, *parts))

    def to_json(self) -> dict[str, Any]:
        dims = [{"name": name, "shape": list(shape), "stride": list(stride)} for name, shape, stride in self._dims]
        ranks = self._permutation and list(self._permutation)
        return {"dims": dims, "offset": self._offset, "ranks": ranks, "device": self.device}

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> Mesh:
        """Raises what ``parsing`` catches, if the document is not one that ``to_json`` gives."""
        dims = [_Dim.coalesced(d["name"], zip(d["shape"], d["stride"], strict=True)) for d in document["dims"]]
        offset, permutation = document["offset"], None if document["ranks"] is None else tuple(document["ranks"])
        numbers = [offset, *(permutation or ()), *(n for dim in dims for n in (*dim.shape, *dim.stride))]
        if not all(_is_count(number, 0) for number in numbers) or not all(isinstance(dim.name, str) for dim in dims):
            raise ValueError("a mesh has a name that is no text, or a number that is no count")
        mesh = object.__new__(Mesh)._set(dims, offset, permutation, placement_text(document["device"]))
        if mesh.size > MAX_RANKS:
            raise InvalidError(f"A mesh has more ranks than the limit of {MAX_RANKS:,}.")
        mesh.rank([size - 1 for size in mesh.shape])  # the permutation must reach that far
        return mesh

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def __repr__(self) -> str:
        if not self._dims or self == Mesh(self.sizes):
            return f"Mesh({self.sizes})"
        ranks = some(map(self.rank, islice(self.coordinates(), 16)), 16) + ", ..." * (self.size > 16)
        return f"Mesh({self.sizes}, ranks=[{ranks}], device={self.device!r})"


def check_coordinate(mesh: Mesh, coordinate: Sequence[int]) -> None:
    if len(coordinate) != mesh.ndim or not all(0 <= i < n for i, n in zip(coordinate, mesh.shape, strict=True)):
        raise InvalidError(f"{tuple(coordinate)} is not a coordinate of the mesh {mesh}.")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _check_sizes(sizes: Mapping[str, int]) -> None:
    if not isinstance(sizes, Mapping) or not sizes:
        raise InvalidError(f'A mesh needs named dimensions, like {{"dp": 2, "tp": 4}}, not {sizes!r}.')
    for name, size in sizes.items():
        if not isinstance(name, str) or not name:
            raise InvalidError(f"A mesh dimension needs a name like 'dp', not {name!r}.")
        if not _is_count(size, 1):
            raise InvalidError(f"The mesh dimension {name} must have a whole size of 1 or more, not {size!r}.")
