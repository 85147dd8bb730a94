"""Cutting a quantised weight among ranks, so that each has the codes and scales of the same elements."""

from collections.abc import Mapping
from enum import Enum, auto
from fractions import Fraction
from functools import cache, lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InvalidError, warn
from reshard.sharding.box import Shape
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Cut, Fused, Shard, StridedShard
from reshard.sharding.rulebook import DATA_PARALLEL
from reshard.text import some
from reshard.transforms.quantization.survey import survey
from reshard.transforms.quantization.weight import Axes, QuantizedWeight, WeightPart


def cut_of_part(weight: QuantizedWeight, part: WeightPart, cut: Cut | None, ranks: int) -> Cut | None:
    """What a cut of the plain weight means for its codes or a side tensor. None if each rank needs all of it."""
    for dim, axis in enumerate(part.axes):
        if cut and axis and axis.dim == cut.dim and (count := part.tensor.shape[dim]) > 1:
            if found := _in_spans(cut, weight.plain.shape[cut.dim], Fraction(axis.span), dim, ranks):
                return found
            raise InvalidError(
                f"tp={ranks} would split a block of {weight.name!r} {list(weight.plain.shape)}: {part.name!r} has "
                f"one element for each {axis.span} indices of dim {cut.dim}. Choose a tp that deals out its "
                f"{count} blocks evenly, or add --dequantize."
            )
    return None


@lru_cache(maxsize=256)
def _in_spans(cut: Cut, length: int, span: Fraction, dim: int, ranks: int) -> Cut | None:
    """The same cut, counted in spans and along ``dim``. None if a rank would get a part of one."""
    scaled: Cut = StridedShard(dim, cut.split_factor) if isinstance(cut, StridedShard) else Shard(dim)
    if isinstance(cut, Fused):
        if any(size % span for size in cut.sizes[:-1]):
            return None
        scaled = Fused(dim, [ceil(size / span) for size in cut.sizes], 1 if cut.unit % span else cut.unit // span)
    for rank in range(ranks):
        held = [run for run in cut.runs(length, ranks, rank) if run]
        if any(edge % span and edge != length for run in held for edge in (run.start, run.stop)):
            return None
        spans = [range(run.start // span, ceil(run.stop / span)) for run in held]
        if spans != [run for run in scaled.runs(ceil(length / span), ranks, rank) if run]:
            return None
    return scaled


def check_cuts(placed: Checkpoint) -> None:
    """For a target whose ranks each compute with their own file, whatever layout has cut it."""
    uncut: list[str] = []
    compare = cache(_compare)
    for weight in survey(placed).weights:
        codes, *sides = weight.parts.values()
        for side in sides:
            if not ((ours := _cutting(placed, codes)) and (theirs := _cutting(placed, side))):
                continue
            fit = compare(ours, theirs, weight.plain.shape)
            if fit is _Fit.UNCUT:
                uncut.append(side.name)
            elif fit is not _Fit.ALIKE:
                raise InvalidError(
                    f"The layout would {fit.value} of {weight.name!r} {list(weight.plain.shape)}, so that ranks could "
                    f"not use {codes.name!r} {list(codes.tensor.shape)} with {side.name!r} {list(side.tensor.shape)}. "
                    "Cut both alike and between blocks, or add --dequantize."
                )
    if uncut:
        warn(f"The layout cuts quantised weights, but gives each rank all their scales: {some(uncut, 3)}. Add a rule.")


class _Fit(Enum):
    """How a side tensor is cut beside its codes. A fault has the words for it as its value."""

    ALIKE = auto()
    UNCUT = auto()  # each rank has the whole side tensor
    SPLIT = "split a block"
    APART = "part the codes and the scales"


_Stretches = list[tuple[int | Fraction, int | Fraction]]


class _Cutting(NamedTuple):
    """How a layout cuts one stored tensor of a weight."""

    spec: MeshShardingSpec
    shape: Shape
    axes: Axes

    def held(self, place: Mapping[str, int], plain: Shape) -> dict[int, _Stretches]:
        """What one place in the mesh has, for each dim of the plain weight that this tensor runs along."""
        coordinate = [place.get(name, 0) % size for name, size in self.spec.mesh.sizes.items()]
        held: dict[int, _Stretches] = {}
        for axis, count, runs in zip(self.axes, self.shape, self.spec.runs(self.shape, coordinate), strict=True):
            if axis and count > 1:
                stretches = held[axis.dim] = []
                for run in runs:
                    start, stop = (min(edge * axis.span, plain[axis.dim]) for edge in (run.start, run.stop))
                    stretches.append((stretches.pop()[0] if stretches and stretches[-1][1] == start else start, stop))
        return held


def _cutting(placed: Checkpoint, part: WeightPart) -> _Cutting | None:
    """Without the cuts of data-parallel ranks, which gather a weight before they use it."""
    tensor = placed.tensors[part.name]
    if not isinstance(spec := tensor.spec, MeshShardingSpec):
        return None
    kept = {name: cut for name, cut in zip(spec.mesh.names, spec.placements, strict=True) if name not in DATA_PARALLEL}
    return _Cutting(MeshShardingSpec(spec.mesh, kept, spec.order), tensor.shape, part.axes)


def _compare(codes: _Cutting, side: _Cutting, plain: Shape) -> _Fit:
    fit, spans = _Fit.ALIKE, {axis.dim: axis.span for axis in side.axes if axis}
    sizes = {name: size for name, size in codes.spec.mesh.sizes.items() if name not in DATA_PARALLEL}
    for coordinate in product(*map(range, sizes.values())):
        place = dict(zip(sizes, coordinate, strict=True))
        of_codes = codes.held(place, plain)
        for dim, stretches in side.held(place, plain).items():
            whole: _Stretches = [(0, plain[dim])]
            wanted = of_codes.get(dim, whole)
            if any(edge % spans[dim] and edge != plain[dim] for stretch in wanted for edge in stretch):
                return _Fit.SPLIT
            if stretches not in (wanted, whole):
                return _Fit.APART
            fit = fit if stretches == wanted else _Fit.UNCUT
    return fit
