"""A lazy tensor is stored, or a view of others, or computed from others. The engine reads any box of any of them."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from math import prod

from reshard.checkpoint.dtypes import Array, DType
from reshard.errors import DamagedError, InvalidError
from reshard.sharding.box import Box, Shape, ceil_div
from reshard.sharding.specs import ShardingSpec, unsharded

MAX_DIMS = 32
MAX_BYTES = 1 << 50


class Tensor:
    """Not an ABC, whose ``isinstance`` takes too long for each of many shards."""

    shape: Shape
    dtype: DType
    inputs: Sequence[Tensor] = ()
    key: object = None  # plain values that tell it from others of its class with the same inputs
    unpadded_shape: Shape | None = None  # where a layout has padded the tensor, the part that means something
    storage: str | None = None  # how it is stored, where its format has a choice

    @property
    def spec(self) -> ShardingSpec:
        """How the tensor is cut among ranks."""
        return unsharded(self.shape)

    @property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def check_coverage(self) -> None:
        """Refuse a tensor whose shards have holes or overlaps, without opening any of them."""

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """The same tensor, made of ``change(input)`` for each of the tensors that it is made of."""
        changed = copy(self)
        changed.inputs = tuple(map(change, self.inputs))
        return changed


Part = tuple[Tensor, Box, Array]  # a box of a tensor, and the memory that it fills


class View(Tensor):
    """Its elements are those of other tensors, so they are read straight into their places."""

    @abstractmethod
    def parts(self, box: Box, out: Array, max_gap: int) -> Iterable[Part]:
        """What fills ``out`` with a box that has elements: each part gets a view of it. Touches no element.

        Up to ``max_gap`` unwanted bytes may be read between two wanted ones, if that makes for fewer parts.
        """


class Computed(Tensor):
    """Its elements are a function of its inputs' elements. The engine asks for boxes that fit its buffers."""

    block: Shape | None = None  # boxes start and end on multiples of this, or at the tensor's end
    fan_in = 1  # the elements of its first input that go into each of its own

    def whole_blocks(self, box: Box) -> Box:
        """The smallest box around this one that can be computed."""
        for dim, step in enumerate(self.block or ()):
            start = box.offsets[dim] // step * step
            box = box.along(dim, start, min(ceil_div(box.stops[dim], step) * step, self.shape[dim]) - start)
        return box

    def needs(self, box: Box) -> Sequence[Box]:
        """The box of each input from which ``box`` is computed."""
        return [box] * len(self.inputs)

    @abstractmethod
    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        """Fill ``out``, and leave the inputs as they are. All hold plain bits: view them as ``dtype.numpy``."""


class Summary(Tensor):
    """A few elements that depend on all those of its inputs, as a maximum does. A run works them out once."""

    @abstractmethod
    def of_part(self, source: Tensor, elements: Array) -> float:
        """Of any box of an input, given as plain bits."""

    @abstractmethod
    def of_all(self, parts: Sequence[float]) -> Array:
        """Its elements, which must not depend on how the inputs were divided."""


class Alike(Tensor):
    """A mix-in for tensors that leave each element of ``source`` in its place, and so keep its shards."""

    def __init__(self, source: Tensor) -> None:
        self.inputs, self.shape, self.dtype = (source,), source.shape, source.dtype
        self.unpadded_shape, self.storage = source.unpadded_shape, source.storage

    @property
    def source(self) -> Tensor:
        return self.inputs[0]

    @property
    def spec(self) -> ShardingSpec:
        return self.source.spec

    def check_coverage(self) -> None:
        self.source.check_coverage()


class _Crop(View):
    def __init__(self, source: Tensor, box: Box) -> None:
        self.inputs, self._corner, self.shape, self.dtype = (source,), box.offsets, box.lengths, source.dtype

    def parts(self, box: Box, out: Array, max_gap: int) -> Iterable[Part]:
        return [(self.inputs[0], box.shifted(self._corner), out)]


def crop(tensor: Tensor, box: Box) -> Tensor:
    if not box.fits(tensor.shape):
        raise InvalidError(f"{box} lies outside a tensor of shape {list(tensor.shape)}.")
    return tensor if box.lengths == tensor.shape else _Crop(tensor, box)


def main_dtype(tensors: Iterable[Tensor]) -> DType | None:
    """The dtype that holds the most bytes; of two with as many, the first."""
    nbytes: Counter[DType] = Counter()
    for tensor in tensors:
        nbytes[tensor.dtype] += tensor.nbytes
    return max(nbytes, key=nbytes.__getitem__, default=None)


def check_shape(name: str, shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise DamagedError(
            f"Tensor {name!r} claims the shape {list(shape[: MAX_DIMS + 1])}, which is negative or past the limits of "
            f"{MAX_DIMS} dims and 1 PiB. The checkpoint's metadata is damaged: use another copy."
        )


def check_stored_as(file: str, declared: tuple[Shape, DType], found: tuple[Shape, DType]) -> None:
    """Refuse a shard that is not what the metadata says, even if its element count is."""
    if declared != found:
        raise DamagedError(
            f"{file} holds it as {found[1]} of shape {list(found[0])}, but the metadata says {declared[1]} of shape "
            f"{list(declared[0])}. Its place in the tensor cannot be trusted: save the checkpoint again, or leave the "
            "tensor out with --exclude.",
            file,
        )
