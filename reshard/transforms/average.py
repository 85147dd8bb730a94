"""The weighted mean of several checkpoints of one model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DTYPES, Array, DType
from reshard.checkpoint.floats import PART_ELEMENTS, round_into, widened
from reshard.checkpoint.tensor import Alike, Tensor
from reshard.errors import ReshardError, warn
from reshard.sharding.box import Box
from reshard.text import count, some
from reshard.transforms.cast import Rounded
from reshard.transforms.lora.adapter import holds_lora
from reshard.transforms.quantization.claims import encoded_names


class _Mean(Alike, Rounded):
    def __init__(self, name: str, tensors: Sequence[Tensor], weights: Sequence[float]) -> None:
        super().__init__(tensors[-1])
        self.name, self.inputs, self.dtype, self.key = name, tensors, _common_dtype(tensors), weights
        # Dividing by a power of two rounds nothing, and keeps the sum from overflowing.
        self._weights = np.ldexp(weights, -math.frexp(sum(weights))[1])

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        is_narrow = all(tensor.dtype.itemsize == 2 for tensor in (self, *self.inputs))
        wide = np.complex128 if _is_complex(self.dtype) else np.float32 if is_narrow else np.float64
        weights = self._weights.astype(wide)

        def term(number: int, part: Box) -> Array:
            values = widened(inputs[number][part.slices], self.inputs[number].dtype, weights.dtype)
            values *= weights[number]
            return values

        with self.rounding():
            for part in Box.whole(box.lengths).bands(PART_ELEMENTS):
                total = term(0, part)
                for number in range(1, len(inputs)):
                    total += term(number, part)
                total /= weights.sum()
                round_into(out[part.slices], self.dtype, total)


def _is_complex(dtype: DType) -> bool:
    return dtype.name.startswith("complex")


def without_optimizers(checkpoint: Checkpoint) -> Checkpoint:
    """Their moments belong to no mean, and their master weights would undo it at the first step."""
    roles = checkpoint.roles
    owned = {**roles.states, **roles.own_settings, **roles.group_settings}
    keys = {role.optimizer for role in roles.states.values()} | {s.optimizer for s in roles.group_settings.values()}
    names = {name for name in checkpoint.names if name in owned or name.startswith(tuple(keys - {""}))}
    if names:
        warn("Left out the optimizer's state, which has no mean. Go on from the result with a fresh optimizer.")
    return checkpoint.without(names)


def averaged(sources: Sequence[Checkpoint], weights: Sequence[float]) -> Checkpoint:
    """All that is no float comes from the last source. A later cast does not round the mean a second time."""
    last = sources[-1]
    for source in sources:
        _check_plain(source)
    for source in sources[:-1]:
        _check_alike(source, last)
    if holds_lora(last):
        warn(
            "Averaged each LoRA factor on its own, which is not the mean of the adapted models. For that, merge each "
            "adapter with 'reshard export' first."
        )
    counted, shares = list(compress(sources, weights)), list(filter(None, weights))
    terms = {
        name: tuple(source.tensors[name] for source in counted)
        for name, tensor in last.tensors.items()
        if _has_mean(tensor.dtype)
    }
    if kept := [name for name in last.tensors if name not in terms]:
        warn(f"Took {count(len(kept), 'tensor')} of integers from {last.location} unchanged: {some(kept, 3)}.")
    means = {tensors: _Mean(name, tensors, shares) for name, tensors in terms.items()}  # tied tensors share one
    return last.with_values({name: means[tensors] for name, tensors in terms.items()})


def _has_mean(dtype: DType) -> bool:
    return dtype.is_castable or _is_complex(dtype)


def _common_dtype(tensors: Sequence[Tensor]) -> DType:
    dtypes = {tensor.dtype for tensor in tensors}
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    return DTYPES["float32"] if len(dtypes) > 1 and widest.itemsize == 2 else widest


def _check_plain(source: Checkpoint) -> None:
    small = {name for name, t in source.tensors.items() if t.dtype.name.startswith("float") and not _has_mean(t.dtype)}
    if codes := small | encoded_names(source):
        raise ReshardError(
            f"{source.location} is quantised, and codes such as {min(codes)!r} have no mean. Add --dequantize."
        )


def _check_alike(source: Checkpoint, last: Checkpoint) -> None:
    for a, b in ((source, last), (last, source)):
        if only := [name for name in a.tensors if name not in b.tensors]:
            raise ReshardError(
                f"{a.location} has {count(len(only), 'tensor')} that {b.location} lacks: {some(only, 3)}. "
                "Leave them out with --exclude, take a key off with --strip-prefix, or convert the sources first."
            )
    for name, theirs in last.tensors.items():
        own = source.tensors[name]
        kinds = [(t.shape, t.dtype.is_castable, _is_complex(t.dtype)) for t in (own, theirs)]
        if kinds[0] != kinds[1]:
            raise ReshardError(
                f"{name!r} is {own.dtype} {list(own.shape)} in {source.location}, and {theirs.dtype} "
                f"{list(theirs.shape)} in {last.location}. Average checkpoints of one model, or use --exclude."
            )
