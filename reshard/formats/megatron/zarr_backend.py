"""The ``zarr`` backend: a folder for each key, with raw zarr v2 chunks or pickled objects in it, and no group."""

from collections.abc import Callable
from functools import cache, partial
from math import prod

import msgspec
import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.checkpoint.pieces import Data, stored
from reshard.checkpoint.tensor import Tensor, TiledTensor
from reshard.errors import DamagedError, ReshardError, damaged, parsing
from reshard.formats.megatron.names import SHARDED_OBJECT
from reshard.formats.pytorch.archive import load_saved
from reshard.formats.pytorch.values import entry_value
from reshard.sharding.box import Shape
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.specs import ListedShards, ShardingSpec
from reshard.sharding.tiling import Grid
from reshard.storage.blob import Blob, Extent
from reshard.storage.folder import Folder
from reshard.text import natural_order

_ARRAY = ".zarray"
_DTYPES = {dtype.numpy.str: dtype for dtype in DTYPES.values() if hasattr(np, dtype.name)} | {
    "bfloat16": DTYPES["bfloat16"]
}
_MAX_CHUNKS_PER_DIM = 1 << 20


class _Document(msgspec.Struct):
    shape: Shape
    chunks: Shape
    dtype: str
    order: str
    compressor: object
    filters: object
    dimension_separator: str = "."


class _Array(TiledTensor):
    """Each chunk is a rank's shard. Megatron writes all of them, so a missing one is never a fill value."""

    def __init__(self, name: str, folder: Folder, document: _Document, dtype: DType) -> None:
        super().__init__(name, document.shape, dtype)
        self._folder, self._document = folder, document
        if any(
            chunk < 1 or size > chunk * _MAX_CHUNKS_PER_DIM
            for size, chunk in zip(self.shape, document.chunks, strict=True)
        ):
            raise ValueError(f"chunks of {list(document.chunks)}")
        self._grid = Grid.regular(document.shape, document.chunks)

    @property
    def tiling(self) -> Grid:
        return self._grid

    @property
    def spec(self) -> ShardingSpec:
        return ListedShards(ShardMetadata(*box) for box in self._grid) if prod(self.shape) else super().spec

    def locate(self, number: int) -> Data:
        blob = self._folder.file(self._document.dimension_separator.join(map(str, self._grid.position(number) or [0])))
        if blob.size != (size := prod(self._document.chunks) * self.dtype.itemsize):
            raise damaged(blob.name, f"has {blob.size:,} bytes, but a chunk of its array has {size:,}")
        return stored(Extent.whole(blob), self.dtype, self._document.chunks)


def _open_array(name: str, folder: Folder) -> Tensor:
    blob = folder.file(_ARRAY)
    with parsing(blob.name, "the description of a zarr v2 array"):
        document = msgspec.json.decode(blob.read(), type=_Document)
        if document.compressor or document.filters or document.order != "C" or document.dtype not in _DTYPES:
            raise ReshardError(
                f"{blob.name} describes an array that is compressed, filtered, column-major or of an unknown dtype. "
                "Megatron writes none of these: use the checkpoint as Megatron saved it."
            )
        return _Array(name, folder, document, _DTYPES[document.dtype])


def _read_object(blob: Blob) -> object:
    return entry_value([load_saved(blob)], blob.name)  # in a list, as torch_dist has it


def read_zarr_backend(folder: Folder, format_name: str) -> Checkpoint:
    tensors: dict[str, Tensor] = {}
    objects: dict[str, Callable[[], object]] = {}
    damage: dict[str, DamagedError] = {}
    for key in sorted(folder.folders, key=natural_order):
        if key.endswith(".sync"):  # locks that the ranks took to write parts of one chunk
            continue
        inner = folder.folder(key)
        if pickles := [file for file in inner.files if SHARDED_OBJECT.fullmatch(f"{key}/{file.removesuffix('.pt')}")]:
            for file in pickles:
                objects[f"{key}/{file.removesuffix('.pt')}"] = cache(partial(_read_object, inner.file(file)))
        elif _ARRAY in inner.files or any(file[0].isdecimal() for file in inner.files):
            try:
                tensors[key] = _open_array(key, inner)
            except DamagedError as error:
                damage[key] = error
    return Checkpoint(format_name, str(folder), tensors, objects, damage=damage)
