"""Turns pieces into elements. This is the only place where tensor data is read.

The arrays that it lends hold plain bits: view them as ``dtype.numpy`` to compute with them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from reshard.checkpoint.dtypes import Array, DType, bits
from reshard.checkpoint.pieces import Data, Mapped, Piece, Rearranged, Reduced, Replicas, Strided, advanced
from reshard.checkpoint.tensor import Tensor
from reshard.engine.checksums import Ledger
from reshard.engine.prefetch import Prefetched
from reshard.errors import DamagedError
from reshard.sharding.box import Box, Shape, flat_boxes, row_major_strides
from reshard.storage.blob import Bytes, Memory

_MAX_GAP = 32 << 10  # reading over a gap this long costs about as much as one more call
_REDUCERS = {"sum": np.add, "avg": np.add, "max": np.maximum, "min": np.minimum, "product": np.multiply}


def flat_bytes(array: Array) -> Bytes:
    """The memory of a row-major array."""
    return array.reshape(-1).view(np.uint8)


class Reader:
    """One thread's buffers, and its way to read."""

    def __init__(self, band_bytes: int, ledger: Ledger) -> None:
        self.band_bytes = band_bytes
        self.bytes_read = 0
        self.name = ""  # of the tensor being read, for messages
        self.ledger = ledger
        self.prefetched = Prefetched()
        self._free: list[Bytes] = []

    @contextmanager
    def buffer(self) -> Iterator[Bytes]:
        buffer = self._free.pop() if self._free else np.empty(self.band_bytes, np.uint8)
        try:
            yield buffer
        finally:
            self._free.append(buffer)

    @contextmanager
    def scratch(self, shape: Shape, dtype: DType) -> Iterator[Array]:
        """A row-major array of at most one band."""
        with self.buffer() as buffer:
            yield np.ndarray(shape, dtype.bits, buffer)

    @contextmanager
    def band(self, tensor: Tensor, box: Box) -> Iterator[Array]:
        """Lend the elements of a box of at most one band. Those that are in memory already are not copied."""
        pieces = list(tensor.pieces(box))
        data = pieces[0].data
        if len(pieces) == 1 and isinstance(data, Strided) and (view := _in_place(data, box.lengths)) is not None:
            yield view
        else:
            with self.scratch(box.lengths, tensor.dtype) as out:
                self._assemble(pieces, box, out)
                yield out

    def read_into(self, tensor: Tensor, box: Box, out: Array) -> None:
        """Fill ``out``, which may have any size and strides, with a box of a tensor."""
        self._assemble(list(tensor.pieces(box)), box, out)

    def _assemble(self, pieces: list[Piece], box: Box, out: Array) -> None:
        # Buffers are reused: a piece that a faulty view had lost would leave another tensor's bytes in its place.
        if sum(piece.box.numel for piece in pieces) != box.numel:
            raise AssertionError(f"The pieces of {self.name!r} do not cover {box}")
        strides = row_major_strides(box.lengths, out.itemsize)
        flat = flat_bytes(out) if strides and out.flags.c_contiguous else None
        for part, data in pieces:
            whole_rows = part.lengths[1:] == box.lengths[1:]
            if flat is not None and whole_rows and isinstance(data, Strided) and data.strides == strides:
                # The usual case, which needs no array arithmetic: one run of bytes on both sides.
                start = (part.offsets[0] - box.offsets[0]) * data.strides[0]
                self._read_bytes(data, flat[start : start + part.lengths[0] * data.strides[0]])
            else:
                self._fill(data, part.offsets, out[part.within(box).slices])

    def _fill(self, data: Data, origin: Shape, out: Array) -> None:
        if isinstance(data, Strided):
            self._read_strided(data, out)
            return
        source_dtype = data.source.dtype if isinstance(data, Mapped) else data.dtype
        for part in Box.whole(out.shape).bands(self.band_bytes // source_dtype.itemsize):
            rest, corner, target = advanced(data, part.offsets), part.shifted(origin).offsets, out[part.slices]
            with self.scratch(part.lengths, source_dtype) as other:
                if isinstance(rest, Mapped):
                    self._fill(rest.source, corner, other)
                    rest.apply(other.view(source_dtype.numpy), target.view(rest.dtype.numpy))
                elif isinstance(rest, Replicas):
                    self._compare(rest, corner, target, other)
                elif isinstance(rest, Reduced):
                    self._reduce(rest, corner, target.view(rest.dtype.numpy), other.view(rest.dtype.numpy))

    def _compare(self, replicas: Replicas, origin: Shape, out: Array, other: Array) -> None:
        self._fill(replicas.sources[0], origin, out)
        for source, holder in zip(replicas.sources[1:], replicas.holders[1:], strict=True):
            self._fill(source, origin, other)
            if (differs := bits(out) != bits(other)).any():
                index = np.add(np.unravel_index(differs.argmax(), out.shape), origin).astype(int).tolist()
                raise DamagedError(
                    f"Tensor {self.name!r} differs at {index} between {replicas.holders[0]} and {holder}, "
                    f"which should hold the same values. {replicas.advice}"
                )

    def _reduce(self, reduced: Reduced, origin: Shape, out: Array, other: Array) -> None:
        self._fill(reduced.sources[0], origin, out)
        with np.errstate(all="ignore"):
            for source in reduced.sources[1:]:
                self._fill(source, origin, other)
                _REDUCERS[reduced.reduce_op](out, other, out=out)
            if reduced.reduce_op == "avg":
                np.divide(out, len(reduced.sources), out=out, casting="unsafe")

    def _read_strided(self, data: Strided, out: Array) -> None:
        if (view := _in_place(data, out.shape)) is not None:
            np.copyto(bits(out), bits(view))
            return
        span = data.span(out.shape)
        if span == out.nbytes and out.flags.c_contiguous and _is_row_major(data, out.shape):
            self._read_bytes(data, flat_bytes(out))
            return

        # Work on the dim that lies outermost in storage: read many of its rows at once if they lie close together.
        dim = max(range(out.ndim), key=lambda d: data.strides[d] * (out.shape[d] > 1))
        stride, length = data.strides[dim], out.shape[dim]
        row_span = span - (length - 1) * stride
        close = span - out.nbytes <= _MAX_GAP * (prod(out.shape) // _run_length(data, out.shape) - 1)
        if close and span <= self.band_bytes:
            with self.buffer() as buffer:
                self._read_bytes(data, buffer[:span])
                np.copyto(bits(out), np.ndarray(out.shape, bits(out).dtype, buffer, 0, data.strides))
            return
        rows = max(1, (self.band_bytes - row_span) // stride + 1) if close else 1
        whole = Box.whole(out.shape)
        for row in range(0, length, rows):
            part = whole.along(dim, row, min(rows, length - row))
            self._read_strided(data._replace(offset=data.offset + row * stride), out[part.slices])

    def _read_bytes(self, data: Strided, out: Bytes) -> None:
        extent = data.extent
        blob, start = extent.blob, extent.start + data.offset
        if isinstance(blob, Rearranged):
            self._read_rearranged(blob, start // data.dtype.itemsize, out.view(data.dtype.bits))
            return
        if not (blob.remote and self.prefetched.read_into(blob, start, out)):
            blob.read_into(start, out)
        self.bytes_read += len(out)
        if len(extent.crcs):
            self.ledger.record(self.name, extent, data.offset, out)

    def _read_rearranged(self, blob: Rearranged, start: int, out: Array) -> None:
        for box in flat_boxes(blob.shape, start, start + len(out)):
            self._fill(advanced(blob.source, box.offsets), box.offsets, out[: box.numel].reshape(box.lengths))
            out = out[box.numel :]


def _in_place(data: Strided, shape: Shape) -> Array | None:
    """A view of elements that are in memory and need no check."""
    extent = data.extent
    if isinstance(extent.blob, Memory) and not len(extent.crcs):
        return np.ndarray(shape, data.dtype.bits, extent.blob.buffer, extent.start + data.offset, data.strides)
    return None


def _is_row_major(data: Strided, shape: Shape) -> bool:
    expected = row_major_strides(shape, data.dtype.itemsize)
    return data.strides == expected or all(
        n == 1 or a == b for n, a, b in zip(shape, data.strides, expected, strict=True)
    )


def _run_length(data: Strided, shape: Shape) -> int:
    """How many elements lie side by side in storage before the first gap."""
    elements, span = 1, data.dtype.itemsize
    for stride, length in sorted(zip(data.strides, shape, strict=True)):
        if length > 1 and stride > span:
            break
        elements, span = elements * length, span + (length - 1) * stride
    return elements
