"""Reshaping as a view: a chain of merges and splits of neighbouring dims."""

from collections.abc import Iterator
from functools import partial
from math import prod

from reshard.checkpoint.pieces import Piece, advanced, leaves, map_leaves, rearranged, restrided
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape, flat_boxes, replaced
from reshard.transforms.views import Zeros


def _spliced(box: Box, dim: int, ndim: int, inner: Box) -> Box:
    """``box`` with ``ndim`` dims from ``dim`` on swapped for those of ``inner``."""
    return Box(*((*outer[:dim], *new, *outer[dim + ndim :]) for outer, new in zip(box, inner, strict=True)))


class _SplitDim(Tensor):
    """One dim as two: index ``i`` becomes ``divmod(i, columns)``."""

    def __init__(self, source: Tensor, dim: int, columns: int) -> None:
        self._source, self._dim, self._plane = source, dim, (source.shape[dim] // columns, columns)
        self.shape, self.dtype = replaced(source.shape, dim, *self._plane), source.dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        if not box.numel:
            return
        dim, columns = self._dim, self._plane[1]
        first = box.offsets[dim] * columns + box.offsets[dim + 1]
        length = (box.lengths[dim] - 1) * columns + box.lengths[dim + 1]
        for piece in self._source.pieces(_spliced(box, dim, 2, Box((first,), (length,)))):
            start = piece.box.offsets[dim]
            for part in flat_boxes(self._plane, start, start + piece.box.lengths[dim]):
                skipped = replaced(
                    (0,) * len(piece.box.offsets), dim, part.offsets[0] * columns + part.offsets[1] - start
                )
                data = restrided(advanced(piece.data, skipped), lambda s: replaced(s, dim, s[dim] * columns, s[dim]))
                if wanted := Piece(_spliced(piece.box, dim, 1, part), data).cropped(box):
                    yield wanted


class _MergeDims(Tensor):
    """Two neighbouring dims as one: the reverse of ``_SplitDim``."""

    def __init__(self, source: Tensor, dim: int) -> None:
        self._source, self._dim, self._plane = source, dim, source.shape[dim : dim + 2]
        self.shape, self.dtype = (*source.shape[:dim], prod(self._plane), *source.shape[dim + 2 :]), source.dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        dim = self._dim
        for part in flat_boxes(self._plane, box.offsets[dim], box.stops[dim]):
            for piece in self._source.pieces(_spliced(box, dim, 1, part)):
                yield from self._merged(piece)

    def _merged(self, piece: Piece) -> Iterator[Piece]:
        dim, columns = self._dim, self._plane[1]
        (row, column), (rows, width) = (values[dim : dim + 2] for values in piece.box)
        if rows > 1 and width == columns and any(s[dim] < s[dim + 1] for _, _, s, _ in leaves(piece.data)):
            # The rows are interleaved in storage, so each one alone would read the bytes of all.
            piece = Piece(piece.box, map_leaves(piece.data, partial(rearranged, shape=piece.box.lengths)))
        even = width == columns and all(s[dim] == columns * s[dim + 1] for _, _, s, _ in leaves(piece.data))
        # Rows that do not follow each other in storage cannot share a stride, and become a piece each.
        for i, length in [(0, rows * width)] if even else [(i, width) for i in range(rows)]:
            data = advanced(piece.data, replaced((0,) * len(piece.box.offsets), dim, i))
            merged = _spliced(piece.box, dim, 2, Box(((row + i) * columns + column,), (length,)))
            yield Piece(merged, restrided(data, lambda strides: replaced(strides, dim)))


class _UnitDims(Tensor):
    """The same tensor with dims of length 1 added or taken away."""

    def __init__(self, source: Tensor, shape: Shape) -> None:
        self._source, self.shape, self.dtype = source, shape, source.dtype

    @staticmethod
    def _moved(values: Shape, old_shape: Shape, new_shape: Shape, filler: int) -> Shape:
        kept = (value for value, length in zip(values, old_shape, strict=True) if length != 1)
        return tuple(filler if length == 1 else next(kept) for length in new_shape)

    def _moved_box(self, box: Box, old_shape: Shape, new_shape: Shape) -> Box:
        return Box(self._moved(box.offsets, old_shape, new_shape, 0), self._moved(box.lengths, old_shape, new_shape, 1))

    def pieces(self, box: Box) -> Iterator[Piece]:
        inner, outer = self._source.shape, self.shape
        for piece in self._source.pieces(self._moved_box(box, outer, inner)) if box.numel else ():
            data = restrided(piece.data, lambda strides: self._moved(strides, inner, outer, 0))
            yield Piece(self._moved_box(piece.box, inner, outer), data)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """Merge and split only the dims that differ: a piece then stays in one part wherever its strides allow."""
    if prod(shape) != prod(tensor.shape) or min(shape, default=0) < 0:
        raise InvalidError(f"A tensor of shape {list(tensor.shape)} cannot take the shape {list(shape)}.")
    if shape == tensor.shape:
        return tensor
    if 0 in shape:
        return Zeros(shape, tensor.dtype)
    if 1 in tensor.shape:
        tensor = _UnitDims(tensor, tuple(length for length in tensor.shape if length != 1))
    for dim, length in enumerate(length for length in shape if length != 1):
        while tensor.shape[dim] % length:
            tensor = _MergeDims(tensor, dim)
        if tensor.shape[dim] != length:
            tensor = _SplitDim(tensor, dim, tensor.shape[dim] // length)
    return _UnitDims(tensor, shape) if 1 in shape else tensor
