"""Views are lazy tensors over others. Each one only moves boxes and strides."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.pieces import Piece, Replicas, advanced, restrided, zeros
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape, replaced
from reshard.sharding.specs import ShardingSpec


class SameShape(Tensor):
    """The base of views that leave each element in its place, and so keep the tensor's shards."""

    def __init__(self, source: Tensor) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.unpadded_shape, self.storage = source.unpadded_shape, source.storage

    @property
    def spec(self) -> ShardingSpec:
        return self.source.spec

    def check_coverage(self) -> None:
        self.source.check_coverage()

    def pieces(self, box: Box) -> Iterator[Piece]:
        return self.source.pieces(box)


class Placed(SameShape):
    """A tensor with the shards that a target should give it."""

    def __init__(self, source: Tensor, spec: ShardingSpec) -> None:
        super().__init__(source)
        self._spec = spec

    @property
    def spec(self) -> ShardingSpec:
        return self._spec


class Agreed(SameShape):
    """Two tensors that must be equal, however each is cut. They are compared as they are read."""

    def __init__(self, source: Tensor, other: Tensor, holders: tuple[str, str], advice: str) -> None:
        if (source.shape, source.dtype) != (other.shape, other.dtype):
            raise InvalidError(
                f"{holders[0]} is {source.dtype} {list(source.shape)} and {holders[1]} is {other.dtype} "
                f"{list(other.shape)}, but they should hold the same values. {advice}"
            )
        super().__init__(source)
        self._other, self._holders, self._advice = other, holders, advice

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self.source.pieces(box):
            for part, other in self._other.pieces(piece.box):
                own = advanced(piece.data, part.within(piece.box).offsets)
                yield Piece(part, Replicas((own, other), self._holders, self.dtype, self._advice))


class Zeros(Tensor):
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        if box.numel:
            yield Piece(box, zeros(self.dtype, len(self.shape)))


class _Crop(Tensor):
    def __init__(self, source: Tensor, box: Box) -> None:
        self._source, self._window, self.shape, self.dtype = source, box, box.lengths, source.dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self._source.pieces(box.shifted(self._window.offsets)):
            yield Piece(piece.box.within(self._window), piece.data)


class _Concat(Tensor):
    def __init__(self, sources: Sequence[Tensor], dim: int) -> None:
        self._sources, self._dim = sources, dim
        self._starts = list(accumulate((source.shape[dim] for source in sources), initial=0))
        self.shape, self.dtype = replaced(sources[0].shape, dim, self._starts[-1]), sources[0].dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        dim, stop = self._dim, box.stops[self._dim]
        for number in range(bisect_right(self._starts, box.offsets[dim]) - 1, len(self._sources)):
            source, start = self._sources[number], self._starts[number]
            if start >= stop:
                return
            window = self.box.along(dim, start, source.shape[dim])
            if part := window.intersect(box):
                for piece in source.pieces(part.within(window)):
                    yield Piece(piece.box.shifted(window.offsets), piece.data)


class _Permute(Tensor):
    def __init__(self, source: Tensor, dims: Sequence[int]) -> None:
        self._source, self._dims = source, dims
        self._inverse = [dims.index(dim) for dim in range(len(dims))]
        self.shape, self.dtype = self._permuted(source.shape), source.dtype

    def _permuted(self, values: Shape) -> Shape:
        return tuple(values[dim] for dim in self._dims)

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self._source.pieces(box.permuted(self._inverse)):
            yield Piece(piece.box.permuted(self._dims), restrided(piece.data, self._permuted))


def crop(tensor: Tensor, box: Box) -> Tensor:
    if not box.fits(tensor.shape):
        raise InvalidError(f"{box} lies outside a tensor of shape {list(tensor.shape)}.")
    return tensor if box == tensor.box else _Crop(tensor, box)


def narrow(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    return crop(tensor, tensor.box.along(dim, start, length))


def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    first = tensors[0]
    for other in tensors:
        if other.dtype is not first.dtype or replaced(other.shape, dim, 0) != replaced(first.shape, dim, 0):
            raise InvalidError(
                f"{first.dtype} {list(first.shape)} and {other.dtype} {list(other.shape)} do not join on dim {dim}."
            )
    return first if len(tensors) == 1 else _Concat(tensors, dim)


def pad(tensor: Tensor, shape: Shape) -> Tensor:
    """The tensor in the leading corner of ``shape``, with zeros around it."""
    for dim, length in enumerate(shape):
        if extra := length - tensor.shape[dim]:
            tensor = concat([tensor, Zeros(replaced(tensor.shape, dim, extra), tensor.dtype)], dim)
    return tensor


def permute(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    if sorted(dims) != list(range(len(tensor.shape))):
        raise InvalidError(f"{list(dims)} is no order of the dims of a tensor of shape {list(tensor.shape)}.")
    return _Permute(tensor, list(dims))
