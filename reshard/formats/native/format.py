"""The native format as a source and as the target of a conversion."""

from __future__ import annotations

from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.engine.jobs import Transfer
from reshard.formats.base import Format, Sink, Source, WriteOptions
from reshard.formats.native import arrays
from reshard.formats.native.index import RESERVED, ROOT
from reshard.formats.native.read import read
from reshard.formats.native.write import Catalogue, TileWriter, new_checkpoint_id
from reshard.sharding.tiling import Grid
from reshard.transforms.views import pad

MAX_FILES = 100_000  # past this, tensors are packed unless the user says otherwise
_BYTES_PER_WRITER = 16 << 30  # keeps each table small, as a reader takes it whole


def _detect(source: Source) -> bool:
    folder = source.folder
    if source.file not in (None, ROOT):
        return False
    return RESERVED in folder.folders or (ROOT in folder.files and b'"reshard":' in folder.file(ROOT).read())


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    tensors = checkpoint.distinct_tensors
    tilings = {name: tensor.spec.tiling(tensor.shape) for name, tensor in tensors.items()}
    packed = options.packed
    if packed is None:
        packed = sum(len(tiling) + 1 for tiling in tilings.values()) > MAX_FILES

    catalogue, writers, transfers = Catalogue(tensors), [TileWriter(0)], []
    written = 0
    for name, tensor in tensors.items():
        if written >= len(writers) * _BYTES_PER_WRITER:
            writers.append(TileWriter(len(writers)))
        written += tensor.nbytes
        writer, shape, itemsize, tiling = writers[-1], tensor.shape, tensor.dtype.itemsize, tilings[name]
        chunk_shape = arrays.nearest_chunk_shape(shape, tiling)
        grid = Grid.regular(arrays.padded_shape(shape, chunk_shape), chunk_shape)
        number = catalogue.add(
            name,
            shape,
            tensor.dtype.name,
            tensor.spec,
            tiles=tiling if packed else chunk_shape,
            writers=[writer.number] * len(tiling if packed else grid),
            unpadded_shape=tensor.unpadded_shape,
        )
        if packed:
            slots = [writer.packed(number, tile, box, itemsize) for tile, box in enumerate(tiling)]
        else:
            keys = (arrays.chunk_key(catalogue.array_names[name], grid.position(tile)) for tile in range(len(grid)))
            slots = [writer.chunk(number, tile, box, itemsize, next(keys)) for tile, box in enumerate(grid)]
            tensor = pad(tensor, arrays.padded_shape(shape, chunk_shape))
        transfers.append(Transfer(name, tensor, slots))

    checkpoint_id = new_checkpoint_id()

    def documents() -> Iterator[tuple[str, bytes]]:
        for writer in writers:
            yield from writer.documents(checkpoint_id)
        yield from catalogue.documents(checkpoint_id, checkpoint)

    padding = [part for writer in writers for part in writer.seal()]
    sizes = {key: size for writer in writers for key, size in writer.sizes.items()}
    return Sink(transfers, sizes, padding, documents=documents)


FORMAT = Format("zarr", _detect, lambda source: read(source.folder), _write, suffixes=(".zarr",), sharded=True)
