"""An offer as a receiver's checkpoint, to which reading options apply as to any other."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from msgspec.msgpack import decode

from reshard.checkpoint import objects
from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.paths import EntryPath
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.stored import StoredTensor
from reshard.checkpoint.tensor import Tensor
from reshard.engine.lookup import stored_parts
from reshard.errors import ReshardError
from reshard.interop.torch_values import torch_dtype
from reshard.sharding.box import Box
from reshard.sharding.tiling import Grid, Tiling
from reshard.storage.blob import Blob, Bytes, Extent
from reshard.training.live.memory import TileKey, lend
from reshard.training.transfer.offer import Offer, Offered


class Staging:
    """Host memory for the boxes of offered tensors from which a rank computes its own."""

    def __init__(self) -> None:
        self.grids: dict[int, Grid] = {}  # whose tiles are staged or not, as a whole
        self.memory: dict[TileKey, torch.Tensor] = {}
        self._tiles: dict[TileKey, tuple[Box, torch.dtype]] = {}

    def plan(self, wanted: Iterable[tuple[Tensor, Box]]) -> list[tuple[TileKey, OfferedTensor, Box]]:
        """Returns the boxes that it takes to compute these, each element once."""
        self.grids, self.memory, needs, staged = {}, {}, defaultdict(list), []
        for want in wanted:
            for array, box in stored_parts(*want):
                if isinstance(array, StoredArray) and isinstance(blob := array.extent.blob, _Elsewhere) and box.numel:
                    needs[blob.tensor].append(box)
        for tensor, boxes in needs.items():
            corners = [tensor.box.offsets, tensor.shape, *(end for box in boxes for end in (box.offsets, box.stops))]
            grid = self.grids[tensor.number] = Grid(
                tuple(tuple(sorted({*cuts})) for cuts in zip(*corners, strict=True))
            )
            tiles = dict(tile for box in boxes for tile in grid.under(box))
            staged += [((tensor.number, number), tensor, box) for number, box in tiles.items()]
        self._tiles = {key: (box, torch_dtype(tensor.dtype)) for key, tensor, box in staged}
        return staged

    def allocate(self) -> None:
        self.memory = self.memory or {
            key: torch.zeros(box.lengths, dtype=dtype, device="cpu") for key, (box, dtype) in self._tiles.items()
        }


class OfferedTensor(StoredTensor):
    def __init__(self, name: str, number: int, offered: Offered, staging: Staging) -> None:
        super().__init__(name, offered.shape, dtype_named(offered.dtype))
        self.number, self._staging = number, staging

    @property
    def tiling(self) -> Tiling:
        return self._staging.grids.get(self.number) or Grid.whole(self.shape)

    def locate(self, number: int) -> Tensor:
        key = self.number, number
        staged = self._staging.memory.get(key)
        blob = _Elsewhere(self) if staged is None else lend({key: (staged, self.dtype)})[key]
        return StoredArray(Extent.whole(blob), self.dtype, self.tiling[number].lengths)

    def tile(self, number: int) -> Tensor:
        return self.locate(number)  # and remembers nothing, as what is staged changes


class _Elsewhere(Blob):
    def __init__(self, tensor: OfferedTensor) -> None:
        self.tensor, self.name = tensor, "the sender's memory"

    @property
    def size(self) -> int:
        return self.tensor.nbytes

    def read_into(self, offset: int, out: Bytes) -> None:
        raise ReshardError(
            f"The sender's {self.tensor.name!r} is a tensor, and this state has no tensor for it to go into. Give it "
            "one of that shape, or leave the entry out of both states."
        )


def offered_checkpoint(offer: Offer, values: bytes, staging: Staging) -> tuple[Checkpoint, list[OfferedTensor]]:
    tensors: dict[int, OfferedTensor] = {}
    entries = {}
    for name, path, number in offer.names:
        if number not in tensors:
            tensors[number] = OfferedTensor(name, number, offer.tensors[number], staging)
        entries[name] = Entry(path, tensors[number])
    for name, path, form in decode(values, type=list[tuple[str, EntryPath, Any]]):
        entries[name] = Entry(path, partial(objects.decode, form))
    checkpoint = Checkpoint("live", "the sender", entries)
    return checkpoint.with_config(json.loads(offer.config)) if offer.config else checkpoint, list(tensors.values())
