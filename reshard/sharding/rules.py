"""The parts of a layout. A rule cuts the tensors that it matches, and a deal gives out numbered layers or experts."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from math import lcm, prod

from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape, ceil_div, replaced
from reshard.sharding.globs import glob
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Cut, Fused, Placement, StridedShard
from reshard.sharding.policy import ShardingPolicy
from reshard.sharding.specs import EnumerableShardingSpec, ShardingSpec
from reshard.text import suggest

ANY_LENGTH = -1  # in a rule's shapes


@dataclass(frozen=True, eq=False)
class Rule:
    """The fields are the keys of a ``[[rule]]``. A number given for all dims stands for each dim that is cut."""

    label: str  # for messages
    match: tuple[str, ...]
    placements: Mapping[str, Placement] = field(default_factory=dict)
    order: tuple[str, ...] = ()
    shards: EnumerableShardingSpec | None = None
    at: Mapping[str, Shape] = field(default_factory=dict)
    shape: Shape | None = None
    unpadded_shape: Shape | None = None
    multiple_of: int | Shape = 1
    pad: int | Shape | None = None
    even: bool = False
    optional: bool = False

    def matches(self, name: str) -> bool:
        return any(glob(pattern).fullmatch(name) for pattern in self.match)

    def part_of(self, mesh: Mesh) -> Mesh:
        """The part of the mesh that holds this rule's tensors."""
        for name, given in self.at.items():
            size = mesh.shape[mesh.index(name)]
            if not all(-size <= index < size for index in given):
                raise InvalidError(
                    f"at gives {list(given)} for {name}, which has the indices 0 to {size - 1}. Correct it."
                )
            indices = sorted({index % size for index in given})
            steps = {high - low for low, high in pairwise(indices)}
            if len(steps) > 1:
                raise InvalidError(f"at gives {list(given)} for {name}. Give indices that are evenly spaced.")
            mesh = mesh.select(name, range(indices[0], indices[-1] + 1, min(steps, default=1)))
        return mesh

    def spec(self, mesh: Mesh, shape: Shape) -> ShardingSpec:
        """Only the number of dims in ``shape`` counts. A scalar is replicated, as FSDP does with step counts."""
        if self.shards is not None:
            return self.shards
        placements = {name: p for name, p in self.placements.items() if shape or not isinstance(p, Cut)}
        spec = MeshShardingSpec(mesh, placements, self.order)
        for dim, cuts in enumerate(spec.cuts(shape)):
            names = [mesh.names[index] for index, _ in cuts]
            if len(names) > 1 and not set(names) <= set(self.order):
                likely = sorted(names, key=lambda name: name != "tp")
                raise InvalidError(
                    f"{' and '.join(names)} both cut dim {dim}, so the rule must say which cuts first. "
                    f"Add, for example, order = {likely}.".replace("'", '"')
                )
        return spec

    def unpadded(self, shape: Shape) -> Shape | None:
        """The part of a stored tensor that is not padding, if the rule says."""
        if self.unpadded_shape is None or not shape:
            return None
        unpadded = filled("unpadded_shape", self.unpadded_shape, shape)
        if not Box.whole(unpadded).fits(shape):
            raise InvalidError(f"unpadded_shape is {list(unpadded)}, but the tensor is only {list(shape)}. Correct it.")
        return unpadded

    def padded(self, shape: Shape, spec: ShardingSpec) -> Shape:
        """The least shape that holds ``shape``, is a multiple of ``pad`` and gives equal shards of whole blocks."""
        if not self.pad or not shape or not isinstance(spec, MeshShardingSpec):
            return shape
        blocks, cuts = _per_dim("multiple_of", self.multiple_of, shape), spec.cuts(shape)
        for dim, multiple in enumerate(_per_dim("pad", self.pad, shape)):
            if multiple and (cuts[dim] or not isinstance(self.pad, int)):
                if any(isinstance(cut, Fused) for _, cut in cuts[dim]):
                    raise InvalidError(f"Dim {dim} is fused, and its sections cannot be padded. Leave pad out.")
                parts = prod(_parts(cut, spec.mesh.shape[index]) for index, cut in cuts[dim])
                shape = rounded_up(shape, dim, lcm(multiple, parts * blocks[dim]))
        return shape

    def check(self, shape: Shape, spec: ShardingSpec) -> None:
        """Refuse a spec that does not fit the shape, or that cuts otherwise than the rule demands."""
        tiling = spec.tiling(shape)
        if self.even and isinstance(spec, MeshShardingSpec):
            _check_even(shape, spec)
        if self.multiple_of != 1 and shape:
            blocks = _per_dim("multiple_of", self.multiple_of, shape)
            for box in tiling:
                for dim, (offset, block) in enumerate(zip(box.offsets, blocks, strict=True)):
                    if offset % block:
                        raise InvalidError(
                            f"A cut at index {offset} of dim {dim} would split a block of {block} (multiple_of). "
                            f"Choose a mesh that deals out its {ceil_div(shape[dim], block)} blocks evenly."
                        )


def rounded_up(shape: Shape, dim: int, multiple: int) -> Shape:
    return replaced(shape, dim, ceil_div(shape[dim], multiple) * multiple)


def filled(key: str, stated: Shape, shape: Shape) -> Shape:
    """A rule's shape, with the lengths that it leaves open taken from ``shape``."""
    lengths = zip(_per_dim(key, stated, shape), shape, strict=True)
    return tuple(found if length == ANY_LENGTH else length for length, found in lengths)


def _per_dim(key: str, value: int | Shape, shape: Shape) -> Shape:
    if isinstance(value, int):
        return (value,) * len(shape)
    if len(value) != len(shape):
        raise InvalidError(f"{key} is {list(value)}, but the tensor has {len(shape)} dims. Give one number for each.")
    return value


def _parts(cut: Cut, ranks: int) -> int:
    return ranks * cut.split_factor if isinstance(cut, StridedShard) else ranks


def _check_even(shape: Shape, spec: MeshShardingSpec) -> None:
    for dim, cuts in enumerate(spec.cuts(shape)):
        for index, cut in cuts:
            ranks = spec.mesh.shape[index]
            if not isinstance(cut, Fused):
                ShardingPolicy(_parts(cut, ranks), dim).get_sharded_shape(shape)
            elif any(size // cut.unit % ranks and ranks % (size // cut.unit) for size in cut.sizes):
                raise InvalidError(f"The units of {cut} do not go evenly to {ranks} ranks. Choose another mesh.")
            shape = replaced(shape, dim, sum(map(len, cut.runs(shape[dim], ranks, 0))))


@dataclass(frozen=True)
class Deal:
    """The fields are the keys of a ``[[deal]]``: the modules ``name.0``, ``name.1``, ... go in runs along ``over``."""

    label: str
    name: str
    over: str
    counts: Shape | None = None
    local: bool = False

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(rf"\.{re.escape(self.name)}\.([0-9]{{1,9}})(?=\.|$)")

    def split(self, name: str) -> tuple[str, int, str] | None:
        """A name around its module's number: ``model.layers.``, 3 and ``.weight``."""
        match = self._pattern.search(dotted := f".{name}")
        return match and (dotted[1 : match.start(1)], int(match[1]), dotted[match.end(1) :])

    def numbers(self, names: Collection[str]) -> dict[str, int]:
        """The module's number in each name that has one. Refuses if none has."""
        numbers = {name: parts[1] for name in names if (parts := self.split(name))}
        if not numbers:
            lists = {match[1]: None for name in names for match in re.finditer(r"([^.]+)\.\d+(?=\.)", name)}
            raise InvalidError(f"No name has a number after {self.name!r}.{suggest(self.name, lists)}")
        return numbers

    def counts_for(self, total: int, mesh: Mesh) -> Shape:
        """How many modules each index of ``over`` holds."""
        if self.counts is not None and sum(self.counts) != total:
            raise InvalidError(
                f"The counts add up to {sum(self.counts)}, but there are {total} {self.name}. Correct them, or leave "
                "them out."
            )
        return self.counts or balanced_counts(total, mesh.sizes[self.over])


def balanced_counts(total: int, holders: int) -> Shape:
    """The first holders get one more where the total does not divide."""
    return tuple(total // holders + (holder < total % holders) for holder in range(holders))


def holder_of(number: int, counts: Shape) -> int:
    return bisect_right(list(accumulate(counts)), number)
