"""Keeping codes and their side tensors together while entries are chosen, renamed or put through a recipe.

A recipe knows plain weights. So it is given a stand-in for each quantised one, and what it does to that is then done
to the codes and to each side tensor, counted in their own units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.computed import agreed
from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Part, Tensor, View, crop
from reshard.errors import InvalidError, ReshardError
from reshard.sharding.box import Box, Shape, row_major_strides
from reshard.text import some
from reshard.transforms.moves import apply_moves
from reshard.transforms.quantization.coded import coded_weights_of
from reshard.transforms.quantization.guards import parted_codes
from reshard.transforms.quantization.projections import has_known_name
from reshard.transforms.quantization.survey import survey
from reshard.transforms.quantization.weight import CODES, Axes, Axis, QuantizedWeight, WeightPart
from reshard.transforms.reshape import reshape
from reshard.transforms.views import SameShape

_ADVICE = "Add --dequantize and, if the result should be quantised, --quantize."


def through_recipe(checkpoint: Checkpoint, recipe: Callable[[Checkpoint], Checkpoint]) -> Checkpoint:
    """A recipe may also have steps of its own for the stored tensors. Those count where ours cannot do the job."""
    weights, unread = survey(checkpoint)
    if not weights:
        return _checked(checkpoint, recipe(checkpoint)) if unread else recipe(checkpoint)
    as_stored = None
    with suppress(ReshardError):
        as_stored = _checked(checkpoint, recipe(checkpoint))
        if {checkpoint.tensors[p.name] for w in weights for p in w.parts.values()} <= set(as_stored.tensors.values()):
            return as_stored
    moves = [weight.replaced_by(_StandIn(weight)) for weight in weights]
    try:
        return _with_codes_again(recipe(apply_moves(checkpoint, moves)), own_names=as_stored is not None)
    except ReshardError as error:
        if as_stored is None or isinstance(error, _SplitBlockError):
            raise
        return as_stored


class _SplitBlockError(InvalidError):
    """No step for the scales could make this right."""


def _checked(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """Refuse a recipe that has changed codes, and has dropped a side tensor or left it as it was."""
    tensors, same = before.tensors, set(after.tensors.values())
    made_of = {origin for name in after.tensors for origin in after.origin(name)}
    left_behind = (
        (codes, side)
        for _, codes, sides in coded_weights_of(tensors)
        if tensors[codes] not in same and made_of.issuperset(before.origin(codes))
        for side in sides.values()
        if tensors[side] in same and prod(tensors[side].shape) > 1
    )
    for codes, side in chain(parted_codes(before, after), left_behind):
        raise ReshardError(f"The recipe changes {codes!r}, and {side!r} does not go with it. {_ADVICE}")
    return after


class _StandIn(Tensor):
    """It has the plain weight's shape, and no values."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight, self.shape = weight, weight.plain.shape
        self.dtype = weight.parts[CODES].tensor.dtype  # which no step casts


def _has_stand_in(tensor: Tensor) -> bool:
    return isinstance(tensor, _StandIn) or any(map(_has_stand_in, tensor.inputs))


def _with_codes_again(made: Checkpoint, *, own_names: bool) -> Checkpoint:
    entries = {}
    for name, entry in made.entries.items():
        if not (isinstance(entry.value, Tensor) and _has_stand_in(entry.value)):
            entries[name] = entry
            continue
        try:
            if not (own_names or has_known_name(name)):
                raise InvalidError("no loader is known to look for scales beside that name")
            entries |= {part: Entry((), t, entry.origin) for part, t in _stored_form(name, entry.value).items()}
        except InvalidError as error:
            sources = some(map(repr, made.origin(name)), 1)
            raise type(error)(
                f"The recipe cannot make {name!r} of the quantised {sources}: {error}. {_ADVICE}"
            ) from None
    return replace(made, entries=entries)


class _Patch(NamedTuple):
    """A box of a quantised weight, and where the recipe has put it."""

    weight: QuantizedWeight
    source: Box
    target: Box


def _patches(tensor: Tensor) -> Iterator[_Patch]:
    """Views say which part of an array each input fills. Given one with no memory, its addresses tell the places."""
    strides = row_major_strides(tensor.shape)
    nowhere = as_strided(np.zeros(1, np.uint8), tensor.shape, strides)

    def under(part: Tensor, box: Box, out: Array) -> Iterator[_Patch]:
        if isinstance(part, View):
            for piece in part.parts(box, out, -1):
                yield from under(*piece)
            return
        if not isinstance(part, _StandIn):
            raise InvalidError("it is computed, padded, or joined with a weight that is not quantised")
        corner = tuple(map(int, np.unravel_index(out.ctypes.data - nowhere.ctypes.data, tensor.shape)))
        target = Box(corner, ((1,) * len(corner) + box.lengths)[-len(corner) :])
        steps = zip(box.lengths[::-1], out.strides[::-1], strides[::-1], strict=False)
        is_upright = all(length == 1 or step == usual for length, step, usual in steps)
        if not (is_upright and len(corner) > 1 and target.numel == box.numel and target.fits(tensor.shape)):
            raise InvalidError("its rows or columns change their order")
        yield _Patch(part.weight, box, target)

    return under(tensor, tensor.box, nowhere)


def _stored_form(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The codes and side tensors, by name, of what a recipe has made of stand-ins."""
    patches = list(_patches(tensor))
    first = patches[0].weight
    if len({tuple((role, p.tensor.dtype) for role, p in patch.weight.parts.items()) for patch in patches}) > 1:
        raise InvalidError("they are quantised in different ways")
    is_whole = len(patches) == 1 and patches[0].source.lengths == tensor.shape == first.plain.shape
    made = {}
    for role, part in first.parts.items():
        if part.name.startswith(first.name):
            renamed = name + part.name.removeprefix(first.name)
        elif name.endswith(".weight"):
            renamed = name.removesuffix("weight") + part.name.rpartition(".")[2]
        else:
            raise InvalidError(f"it leaves no name for {part.name!r}")
        if is_whole:
            made[renamed] = part.tensor
        elif role == "shape":
            made[renamed] = in_memory(
                np.array(tensor.shape, np.int32 if part.tensor.dtype.name == "int32" else np.int64)
            )
        else:
            made[renamed] = _rearranged(role, patches, tensor.shape)
    return made


def _rearranged(role: str, patches: Sequence[_Patch], shape: Shape) -> Tensor:
    """Patches that come to the same place, as those of a scale for a whole row do, must have the same values."""
    places: dict[Box, dict[tuple[str, Box], Tensor]] = {}
    layouts = set()
    for weight, source, target in patches:
        part = weight.parts[role]
        axes = _moved_axes(part, weight.plain.shape, shape)
        taken = _in_units(part, part.axes, source, weight.plain.shape)
        place = _in_units(part, axes, target, shape)
        layouts.add(_in_units(part, axes, Box.whole(shape), shape).lengths)
        if place.numel != taken.numel or len(layouts) > 1:
            raise InvalidError(f"the blocks of {part.name!r} would not line up with the others")
        places.setdefault(place, {})[part.name, taken] = reshape(crop(part.tensor, taken), place.lengths)
    advice = f"The recipe joins their weights. {_ADVICE}"
    pieces = [(place, agreed([*same.values()], [name for name, _ in same], advice)) for place, same in places.items()]
    if sum(place.numel for place in places) != prod(whole := layouts.pop()):
        raise InvalidError(f"the blocks of {part.name!r} would not line up with the others")
    return SameShape(pieces[0][1]) if len(pieces) == 1 else _Patchwork(whole, pieces)


def _moved_axes(part: WeightPart, before: Shape, after: Shape) -> Axes:
    """A stack of matrices has one more dim in front, and so have its codes and scales."""
    if not (more := len(after) - len(before)):
        return part.axes
    if [axis and axis.dim for axis in part.axes] != list(range(len(before))):
        raise InvalidError(f"{part.name!r} has no form for a stack of matrices")
    matrix = (Axis(axis.dim + more, axis.span) for axis in part.axes[-2:] if axis)
    return (*map(Axis, range(len(after) - 2)), *matrix)


def _in_units(part: WeightPart, axes: Axes, box: Box, shape: Shape) -> Box:
    """The elements of a stored tensor that are for a box of a weight of this shape."""
    offsets, lengths = [], []
    for position, axis in enumerate(axes, -len(axes)):
        start, stop = Fraction(0), Fraction(0 if axis else part.tensor.shape[position])
        if axis:
            start, stop = (Fraction(edge[axis.dim]) / axis.span for edge in (box.offsets, box.stops))
            if start % 1 or (stop % 1 and box.stops[axis.dim] != shape[axis.dim]):
                raise _SplitBlockError(f"that would split a block: {part.name!r} has one element for each {axis.span}")
        offsets.append(int(start))
        lengths.append(ceil(stop) - int(start))
    return Box(tuple(offsets), tuple(lengths))


class _Patchwork(View):
    def __init__(self, shape: Shape, pieces: Sequence[tuple[Box, Tensor]]) -> None:
        self._places, self.inputs = zip(*pieces, strict=True)
        self.shape, self.dtype, self.key = shape, self.inputs[0].dtype, self._places

    def parts(self, box: Box, out: Array, max_gap: int) -> Iterable[Part]:
        for place, tensor in zip(self._places, self.inputs, strict=True):
            if shared := place.intersect(box):
                yield tensor, shared.within(place), out[shared.within(box).slices]
