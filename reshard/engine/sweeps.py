"""The order in which to go through tensors so that each byte of the source is read once.

Most go in bands of whole rows. But those would each read all of a source that lies transposed, which goes in squarish
tiles. And tensors whose elements lie between each other's, such as the column cuts of one weight, go side by side.
So do the codes and scales made of one weight. Where their rows differ they follow each other, while it is cached.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from math import isqrt, prod
from operator import mul
from typing import NamedTuple

from reshard.checkpoint.stored import StoredTensor
from reshard.checkpoint.tensor import Computed, Summary, Tensor, View
from reshard.engine.lookup import stored_at, trail
from reshard.engine.sink import Slots, Transfer
from reshard.sharding.box import Box, Shape, replaced, row_major_strides
from reshard.sharding.tiling import Grid
from reshard.storage.ranges import CHEAP_GAP

_MIN_PROBED_BYTES = 512 << 10  # a smaller tensor is one band
_SHORT_GAP = 256  # too short to be worth a call, even where a later band reads its bytes again
_SHARD_BYTES = 512  # of memory, to keep track of one shard or slot
_MAX_TILE_BYTES = 4 << 20
_PAST_A_BLOCK = 256  # neighbours that are computed together start from the same stored element


class Sweep(NamedTuple):
    """One or more transfers, and the leading dims that they have in common."""

    members: tuple[Transfer, ...]
    shape: Shape
    element_bytes: int  # that all members have for each element of that shape
    buffer_bytes: int  # of buffer that reading one such element takes
    bookkeeping: float  # the bytes for each element that it takes to keep track of shards and slots
    max_gap: int = CHEAP_GAP
    grain: Shape = ()  # the dims that run faster in the source than the last one does, the fastest first
    block: Shape = ()  # a band that cuts through one has it computed twice
    condenses: bool = False  # whether it reads and computes far more than it gives

    @property
    def is_scattered(self) -> bool:
        return self.max_gap < CHEAP_GAP

    def only(self, positions: Sequence[int]) -> Sweep:
        """With some of its members."""
        if len(positions) == len(self.members):
            return self
        members = tuple(self.members[position] for position in positions)
        if len(members) == 1:
            return _alone(members[0])
        return self._replace(members=members, element_bytes=sum(m.tensor.nbytes for m in members) // prod(self.shape))

    def aligned(self, numel: int) -> int:
        """Down to whole rows of blocks, if there is room for one."""
        row = prod(self.block[:-1]) * self.shape[-1] if self.block else 1
        return numel // row * row or numel

    def bands(self, box: Box, band_bytes: int, *, in_order: bool) -> Iterable[Box]:
        max_numel = (min(band_bytes, _MAX_TILE_BYTES) if self.max_gap < CHEAP_GAP else band_bytes) // self.buffer_bytes
        if prod(box.lengths) <= (max_numel := max_numel or 1):
            return (box,)
        grain = self.grain
        if not grain and self.block and prod(self.block[:-1]) * box.lengths[-1] > max_numel:
            grain = tuple(dim for dim, length in enumerate(self.block[:-1]) if length > 1)
        if not grain or in_order:
            return box.bands(self.aligned(max_numel))
        # A tile has long runs in the source, and then runs as long as can be in the target, where each costs more.
        lengths, ndim = [1] * len(self.shape), len(self.shape)
        for limit, dims in ((isqrt(max_numel // 4), grain), (max_numel, range(ndim - 1, -1, -1))):
            for dim in dims:
                lengths[dim] = min(box.lengths[dim], max(limit * lengths[dim] // prod(lengths), 1))
                if lengths[dim] < box.lengths[dim]:
                    if self.block:
                        lengths[dim] -= lengths[dim] % min(self.block[dim], lengths[dim])
                    break
        # In the target's order: a page that is written in two rounds may have to be read back in between.
        return (tile.shifted(box.offsets) for tile in Grid.regular(box.lengths, tuple(lengths)))


def _alone(transfer: Transfer) -> Sweep:
    _, tensor, into = transfer
    numel, itemsize = prod(tensor.shape), tensor.dtype.itemsize
    shards = len(into.over.numels) if isinstance(into, Slots) else 1
    shards = max(shards, len(tensor.tiling)) if isinstance(tensor, StoredTensor) else shards
    plain = Sweep((transfer,), tensor.shape, itemsize, itemsize, _SHARD_BYTES * shards / numel)
    if computed := _computed(tensor):
        plain = plain._replace(block=computed.block or ()) if computed.shape == tensor.shape else plain
        if computed.fan_in > 1:
            plain = plain._replace(buffer_bytes=computed.fan_in * computed.inputs[0].dtype.itemsize, condenses=True)
    if numel * itemsize < _MIN_PROBED_BYTES:
        return plain
    corner, dims = tensor.box.offsets, [dim for dim, length in enumerate(tensor.shape) if length > 1]
    array, start = stored_at(tensor, corner)

    def step(dim: int, by: int = 1) -> float:
        """In stored bytes. 0 if it leads to another array."""
        other, place = stored_at(tensor, replaced(corner, dim, by))
        same = array and other and (other.extent.blob, other.extent.start) == (array.extent.blob, array.extent.start)
        if same and place == start and by < _PAST_A_BLOCK < tensor.shape[dim]:
            return step(dim, _PAST_A_BLOCK)
        return abs(place - start) / by if same else 0

    if array is None or (last := step(dims.pop())) <= array.dtype.itemsize * (computed.fan_in if computed else 1):
        return plain
    grain = sorted((length, dim) for dim in dims if 0 < (length := step(dim)) < last)
    return plain._replace(max_gap=_SHORT_GAP, grain=tuple(dim for _, dim in grain))


def _computed(tensor: Tensor) -> Computed | None:
    """The computed tensor that it is, or is a view of."""
    while isinstance(tensor, View) and len(tensor.inputs) == 1:
        tensor = tensor.inputs[0]
    return tensor if isinstance(tensor, Computed) else None


def _root(tensor: Tensor) -> Tensor:
    while tensor.inputs and not isinstance(tensor, Summary):
        tensor = tensor.inputs[0]
    return tensor


def _span(tensor: Tensor, root: Tensor) -> list[int]:
    """Where its first and last elements lie in the bytes of ``root``, if that were row-major."""
    places, strides = [], row_major_strides(root.shape, root.dtype.itemsize)
    for corner in (tensor.box.offsets, tuple(length - 1 for length in tensor.shape)):
        found, index = next(step for step in trail(tensor, corner) if not step[0].inputs)
        places += [sum(map(mul, index, strides))] * (found is root)
    return [min(places, default=0), max(places, default=0)]


def _side_by_side(sweeps: list[Sweep], span: int) -> Sweep | None:
    members = [sweep.members[0] for sweep in sweeps]
    shapes = zip(*(member.tensor.shape for member in members), strict=False)
    shape = tuple(lengths[0] for lengths in takewhile(lambda lengths: len(set(lengths)) == 1, shapes))
    if len(members) == 1 or not shape:
        return None
    element_bytes = sum(member.tensor.nbytes for member in members) // prod(shape)
    # There must be room for the stored bytes, and for what is computed on the way.
    buffer_bytes = 4 * max(element_bytes, span // prod(shape))
    bookkeeping = sum(sweep.bookkeeping * prod(sweep.shape) for sweep in sweeps) / prod(shape)
    condenses = any(sweep.condenses for sweep in sweeps)
    return Sweep(tuple(members), shape, element_bytes, buffer_bytes, bookkeeping, condenses=condenses)


def _interleaved(root: Tensor, sweeps: list[Sweep], positions: list[int]) -> Iterator[tuple[list[int], int]]:
    """The groups of these whose spans overlap, and the length of each group's."""
    spans = sorted((_span(sweeps[position].members[0].tensor, root), position) for position in positions)
    (start, stop), group = spans[0][0], list[int]()
    for (first, last), position in spans:
        if first >= stop and group:
            yield sorted(group), stop - start
            start, group = first, []
        stop = max(stop, last)
        group.append(position)
    yield sorted(group), stop - start


def sweeps_of(transfers: Sequence[Transfer]) -> list[Sweep]:
    """For the transfers that have elements, in their order."""
    sweeps = [_alone(transfer) for transfer in transfers if 0 not in transfer.tensor.shape]
    condensed = {_root(sweep.members[0].tensor) for sweep in sweeps if sweep.condenses}
    by_root: dict[Tensor, list[int]] = {}
    for position, sweep in enumerate(sweeps):
        tensor = sweep.members[0].tensor
        if tensor.inputs and not sweep.grain:
            root = _root(tensor)
            if root in condensed or prod(tensor.shape) < prod(root.shape):
                by_root.setdefault(root, []).append(position)
    instead: dict[int, list[Sweep]] = {}
    for root, positions in by_root.items():
        for group, span in _interleaved(root, sweeps, positions) if len(positions) > 1 else ():
            alone = [sweeps[position] for position in group]
            if (together := _side_by_side(alone, span)) or root in condensed:
                instead |= {position: [] for position in group} | {group[0]: [together] if together else alone}
    return [moved for position, sweep in enumerate(sweeps) for moved in instead.get(position, (sweep,))]
