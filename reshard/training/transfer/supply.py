"""A sending rank's plan: how it fills the messages that are ordered from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import itemgetter, methodcaller
from typing import Any

import torch

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import Transfer
from reshard.interop.torch_values import torch_dtype
from reshard.sharding.box import Box
from reshard.training.live.memory import transfer_into
from reshard.training.ranks.distribution import Planned
from reshard.training.transfer.messages import Copy, Message, Order
from reshard.training.transfer.regions import Region, runs_of
from reshard.transforms.cast import cast


class Outgoing(Message):
    """``computed`` are the pieces that take more than a copy of this rank's memory."""

    def __init__(self, order: Order, copies: list[Copy], computed: list[tuple[int, Box, Region]]) -> None:
        super().__init__(order, copies)
        self.computed = computed


class Supply:
    """``held`` has the live tensors that the checkpoint is made of."""

    def __init__(self, checkpoint: Checkpoint, held: Mapping[Tensor, Planned], rank: int) -> None:
        self._offered, self._held, self._rank = list(checkpoint.distinct_tensors.items()), held, rank
        self._under: dict[object, list[tuple[Box, Box, Any]] | None] = {}

    def message_for(self, order: Order) -> Outgoing:
        dtype, copies, computed = dtype_named(order.dtype), list[Copy](), list[tuple[int, Box, Region]]()
        for (number, box), place in zip(order.pieces, order.places(), strict=True):
            name, tensor = self._offered[number]
            if (own := self._copies(cast(tensor, dtype, name), box, place)) is None:
                computed.append((number, box, place))
            copies += own or ()
        return Outgoing(order, copies, computed)

    def _copies(self, tensor: Tensor, box: Box, place: Region) -> list[Copy] | None:
        if (runs := runs_of(tensor, box, place, self._held)) is None:
            return None
        copies = []
        for source, box, into in runs:
            planned = self._held[source]
            if (key := (planned.spread, planned.first_copy, box)) not in self._under:
                self._under[key] = self._own_tiles(planned, box)
            if (tiles := self._under[key]) is None:
                return None
            copies += [Copy((planned.name, tile), select, into.part(part, box)) for tile, part, select in tiles]
        return copies

    def _own_tiles(self, planned: Planned, box: Box) -> list[tuple[Box, Box, Any]] | None:
        """Each tile under a box, what they share, and how to select that. None if one of them lies elsewhere."""
        tiles = []
        for number, tile in planned.spread.tiling.under(box):
            if self._rank not in planned.holders(number):
                return None
            if part := tile.intersect(box):
                tiles.append((tile, part, None if part == tile else _selection(part, tile)))
        return tiles

    def transfers(self, message: Outgoing, buffer: torch.Tensor) -> list[Transfer]:
        """Those that put a message's computed pieces into a buffer."""
        dtype = dtype_named(message.order.dtype)
        elements, transfers = buffer[: message.nbytes].view(torch_dtype(dtype)), []
        for number, box, place in message.computed:
            name, tensor = self._offered[number]
            transfers.append(transfer_into(name, cast(tensor, dtype, name), box, place.of(elements)))
        return transfers


def _selection(part: Box, tile: Box) -> Callable[[torch.Tensor], torch.Tensor]:
    inner = part.within(tile)
    dim, *others = (dim for dim, length in enumerate(tile.lengths) if inner.lengths[dim] != length)
    # A slice of each dim takes twice as long.
    return itemgetter(inner.slices) if others else methodcaller("narrow", dim, inner.offsets[dim], inner.lengths[dim])
