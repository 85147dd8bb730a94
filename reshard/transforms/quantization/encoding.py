"""From numbers to codes: a scale for each block's largest magnitude, and the nearest code for each value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from reshard.checkpoint.dtypes import DTYPES, Array, DType
from reshard.checkpoint.floats import round_into, widened
from reshard.checkpoint.tensor import Computed, Summary, Tensor
from reshard.errors import ReshardError
from reshard.sharding.box import Box, Shape, ceil_div, replaced
from reshard.transforms.quantization.blocks import by_blocks, grid_of, strips

_SINGLE = np.dtype(np.float32)
_SHORT_BLOCKS = (16, 32)


class NumberFormat(Protocol):
    """The numbers that codes stand for, as a ``Minifloat`` has them."""

    @property
    def bits(self) -> int: ...
    @property
    def largest(self) -> float: ...
    @property
    def dtype(self) -> DType: ...

    def encode(self, values: Array) -> Array:
        """The nearest codes of some rows of float32, as bytes."""


# From a weight, the peaks of some of its blocks, and its further inputs, a rule gives the scales twice: as they are
# stored, and as the factors that a reader gets. Its name enters the fingerprint that --resume compares.
Rule = Callable[..., tuple[Array, Array]]


def _linear_rule(weight: Encoding, peaks: Array) -> tuple[Array, Array]:
    """The peak becomes the largest code."""
    dtype = weight.scale_dtype
    stored = np.empty(peaks.shape, dtype.bits)
    round_into(stored, dtype, np.where(peaks > 0, peaks / np.float32(weight.format.largest), np.float32(1)))
    np.maximum(stored, 1, out=stored)  # a tiny peak must not make it zero
    return stored, widened(stored, dtype, _SINGLE)


class Encoding(NamedTuple):
    """One weight, and how it is to be quantised."""

    name: str
    source: Tensor
    format: NumberFormat
    matrix_block: Shape
    scale_dtype: DType
    rule: Rule = _linear_rule
    further: tuple[Tensor, ...] = ()  # of one float32 each

    @property
    def block(self) -> Shape:
        return (1,) * (len(self.source.shape) - 2) + self.matrix_block

    def scales(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """Of whole blocks of the source."""
        elements, *further = inputs
        peaks = np.zeros(grid_of(elements.shape, self.block), elements.dtype)
        for strip, index in strips(Box.whole(elements.shape)):
            _raise_peaks(peaks[index[:-1]], _magnitudes(elements[index]), strip.offsets[-2], self.matrix_block)
        with np.errstate(all="ignore"):
            values = widened(peaks, self.source.dtype, _SINGLE)
            if np.isfinite(values).all():
                stored, factors = self.rule(self, values, *(array.view(np.float32) for array in further))
                if np.isfinite(factors).all():
                    return stored, factors
        raise ReshardError(
            f"Cannot quantise {self.name!r}: it holds values that are NaN or infinite. Use another checkpoint, or "
            "leave it as it is with --keep-dtype."
        )


def _magnitudes(elements: Array) -> Array:
    """As bits, which have the order of their numbers, with NaN above all."""
    return elements & np.iinfo(elements.dtype).max >> 1


def _raise_peaks(peaks: Array, rows: Array, first_row: int, block: Shape) -> None:
    height, width = block
    if height > 1:
        for number in range(first_row // height, ceil_div(first_row + len(rows), height)):
            columns = rows[max(number * height - first_row, 0) : (number + 1) * height - first_row].max(axis=0)
            np.maximum(peaks[number], np.maximum.reduceat(columns, range(0, len(columns), width)), out=peaks[number])
    elif width in _SHORT_BLOCKS and rows.shape[1] % width == 0:
        # NumPy is slow to reduce short rows, and fast at comparing an array with itself shifted.
        window, shift = rows.reshape(-1), width
        while shift := shift // 2:
            window = np.maximum(window[:-shift], window[shift:])
        peaks[first_row : first_row + len(rows)] = window[::width].reshape(len(rows), -1)
    else:
        peaks[first_row : first_row + len(rows)] = np.maximum.reduceat(rows, range(0, rows.shape[1], width), axis=1)


class _OfWeight(Computed):
    """Each element is for ``span`` elements of the weight."""

    def __init__(self, weight: Encoding, dtype: DType, span: Shape) -> None:
        self._weight, self._span, self.inputs = weight, span, (weight.source, *weight.further)
        self.shape, self.dtype = grid_of(weight.source.shape, span), dtype
        self.key = weight.format.bits, weight.block, weight.rule.__name__
        self.block, self.fan_in = grid_of(weight.block, span), prod(map(min, span, weight.source.shape))

    def needs(self, box: Box) -> list[Box]:
        source, *further = self.inputs
        under = Box(*(tuple(n * span for n, span in zip(values, self._span, strict=True)) for values in box))
        return [source.box.intersect(under) or under, *(tensor.box for tensor in further)]


class Scales(_OfWeight):
    def __init__(self, weight: Encoding) -> None:
        super().__init__(weight, weight.scale_dtype, weight.block)

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        np.copyto(out, self._weight.scales(inputs)[0].view(out.dtype))


class Codes(_OfWeight):
    def __init__(self, weight: Encoding) -> None:
        ones = (1,) * len(weight.block)
        super().__init__(weight, weight.format.dtype, replaced(ones, len(ones) - 1, 8 // weight.format.bits))

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        weight, whole = self._weight, Box.whole(inputs[0].shape)
        _, factors = weight.scales(inputs)
        for strip, index in strips(whole):
            values = widened(inputs[0][index], weight.source.dtype, _SINGLE)
            by_blocks(np.divide, values, strip, factors, whole.offsets, weight.block)
            out[index] = weight.format.encode(values)


class GlobalScale(Summary):
    """``target`` divided by the largest magnitude in all inputs, or 1 where that is no ordinary number."""

    def __init__(self, inputs: Sequence[Tensor], target: float) -> None:
        self.inputs, self.shape, self.dtype, self.key = inputs, (1,), DTYPES["float32"], target
        self._target = np.float32(target)

    def of_part(self, source: Tensor, elements: Array) -> float:
        return float(widened(_magnitudes(elements).max(keepdims=True), source.dtype, _SINGLE).item())

    def of_all(self, parts: Sequence[float]) -> Array:
        with np.errstate(all="ignore"):
            scale = self._target / np.max(parts, keepdims=True).astype(np.float32)
        return np.where(np.isfinite(scale) & (scale > 0), scale, np.float32(1))
