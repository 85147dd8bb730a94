"""A rank's share of a zarr checkpoint: tiles that it holds, as chunks of a regular grid, or else in its pack."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import crop
from reshard.distributed.team import Team
from reshard.engine.sink import Sink, SlotTable
from reshard.formats.native import arrays
from reshard.formats.native.format import MAX_FILES
from reshard.formats.native.index import BLOCK_SIZE
from reshard.formats.native.write import Catalogue, TileWriter
from reshard.sharding.tiling import Grid
from reshard.training.ranks.distribution import Distribution
from reshard.transforms.views import pad

# Past this many files, of less than this size on average, making them would take longer than filling them.
_MANY_FILES, _SMALL_FILE = 4096, 1 << 20


def own_files(team: Team, held: Distribution, checkpoint: Checkpoint, checkpoint_id: str, packed: bool | None) -> Sink:
    """The first rank's also has the index of all, so its ``checkpoint`` must have all ranks' objects."""
    tensors = checkpoint.tensors
    if packed is None:
        files = sum(len(planned.spread.tiling) + 1 for planned in held.tensors)
        nbytes = sum(tensors[planned.name].nbytes for planned in held.tensors)
        packed = files > MAX_FILES or (files > _MANY_FILES and nbytes < files * _SMALL_FILE)
    chunk_shape_of = cache(lambda spread: None if packed else arrays.regular_chunk_shape(spread.tiling))
    catalogue, slots = Catalogue(planned.name for planned in held.tensors), SlotTable(BLOCK_SIZE)
    writer = TileWriter(team.rank, slots)
    for number, planned in enumerate(held.tensors):
        name, spread = planned.name, planned.spread
        tensor, chunk_shape = tensors[name], chunk_shape_of(spread)
        if team.leads:
            tiles, movers = spread.tiling if chunk_shape is None else chunk_shape, spread.movers(planned.turn)
            catalogue.add(name, spread.shape, tensor.dtype.name, spread.spec, tiles=tiles, writers=movers)
        for tile, box in spread.own:
            if planned.mover(tile) != team.rank:
                continue
            if chunk_shape is not None and isinstance(spread.tiling, Grid):
                key = arrays.chunk_key(catalogue.array_names[name], spread.tiling.position(tile))
                chunk = pad(crop(tensor, box), chunk_shape)
                writer.add_chunks(name, chunk, (number, tile), Grid.whole(chunk_shape), [key])
            else:
                writer.add_packed(name, crop(tensor, box), (number, tile), Grid.whole(box.lengths))

    def documents() -> Iterator[tuple[str, bytes]]:
        yield from writer.documents(checkpoint_id)
        if team.leads:
            yield from catalogue.documents(checkpoint_id, checkpoint)

    padding = writer.seal()
    return Sink(slots, writer.sizes, padding, documents=documents)
