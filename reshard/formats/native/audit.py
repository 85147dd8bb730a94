"""Checks the ``zarr.json`` of each tensor's array. reshard never reads it, but other zarr readers trust it."""

from collections.abc import Iterator

import msgspec

from reshard.checkpoint.dtypes import dtype_named
from reshard.errors import DamagedError, damaged, parsing
from reshard.formats.native.arrays import array_document
from reshard.formats.native.index import ROOT, Index
from reshard.storage.folder import Folder

_DECISIVE = ("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding")


def audit(folder: Folder, index: Index) -> Iterator[DamagedError]:
    for record in index.tensors:
        if record.chunk_shape is None:
            continue
        blob = folder.file(f"{record.array}/{ROOT}")
        expected = msgspec.json.decode(array_document(record.shape, record.chunk_shape, dtype_named(record.dtype), {}))
        try:
            with parsing(blob.name, "the description of a zarr array"):
                found = msgspec.json.decode(blob.read())
                [codec] = found["codecs"]
                # zarr-python drops the byte order of one-byte types when it rewrites the file.
                raw = codec in (*expected["codecs"], {"name": "bytes"})
                if not raw or any(found[key] != expected[key] for key in _DECISIVE):
                    yield damaged(blob.name, f"does not describe tensor {record.name!r} as the index does")
        except DamagedError as error:
            yield error
