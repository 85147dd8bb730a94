"""Decoding one chunk. zarr-python does it, but for zstd: Orbax's chunks can have gigabytes, so that is streamed."""

from __future__ import annotations

import warnings
from functools import cache

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.errors import damaged
from reshard.formats.compression.decoded import BLOCK_BYTES
from reshard.formats.compression.decoders import Zstd, take, undecodable
from reshard.formats.foreign_zarr.metadata import ArrayMetadata
from reshard.sharding.box import Shape
from reshard.storage.blob import Bytes, Extent

_MAX_WINDOW = 128 << 20  # that of zstd's highest level


class ZstdChunk:
    """A decoder that also refuses a stream of another size than the chunk's."""

    def __init__(self, metadata: ArrayMetadata, encoded: Extent) -> None:
        self._encoded, self._size = encoded, metadata.chunk_size
        self._start()
        self.memory = self._stream.memory
        # A checksum comes last. A reader that stops before it must not get unchecked bytes, so look there first.
        if self._stream.has_checksum and self._size > BLOCK_BYTES:
            while len(take(self, BLOCK_BYTES)):
                pass
            self._start()

    def _start(self) -> None:
        self._stream, self._left = Zstd(self._encoded, _MAX_WINDOW), self._size

    def read_into(self, out: Bytes) -> int:
        if not self._left:
            return 0
        count = self._stream.read_into(out[: self._left])
        self._left -= count
        if not count or (not self._left and len(take(self._stream, 1))):
            raise undecodable(self._encoded, f"they do not hold the {self._size:,} bytes of a chunk")
        return count


class WholeChunk:
    """A decoder for codecs that give all of a chunk at once."""

    def __init__(self, metadata: ArrayMetadata, encoded: Extent) -> None:
        data = encoded.read()
        # Blosc trusts the size in its header, and would read on past the end of a chunk that is cut short.
        if metadata.codecs[-1] == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
            raise undecodable(encoded, "their size is not the one in their blosc header")
        try:
            values = _read_with_zarr(metadata, tuple(metadata.chunk_shape[dim] for dim in metadata.order), data)
        except Exception as error:  # each codec has errors of its own
            raise undecodable(encoded, f"{type(error).__name__}: {str(error)[:100]}") from error
        self._rest, self.memory = values.reshape(-1).view(np.uint8), values.nbytes

    def read_into(self, out: Bytes) -> int:
        part, self._rest = self._rest[: len(out)], self._rest[len(out) :]
        out[: len(part)] = part
        return len(part)


def fill_value(metadata: ArrayMetadata, file: str) -> Array:
    """The fill value as a 0-d array. Where zarr v2 gives none, that is zero."""
    try:
        return _read_with_zarr(metadata, (1,) * len(metadata.shape), None).reshape(())
    except (TypeError, ValueError, OverflowError) as error:
        raise damaged(file, f"has no valid fill value ({error})") from error


def _read_with_zarr(metadata: ArrayMetadata, shape: Shape, data: bytes | None) -> Array:
    """Show zarr an array whose only chunk is ``data``. So it never looks for a chunk, and never fills one in."""
    import zarr
    from zarr.buffer import cpu
    from zarr.storage import MemoryStore, StorePath

    _prepare_zarr()
    document = {**metadata.encoding, "shape": shape}
    if document["zarr_format"] == 2:
        document["chunks"] = shape
    else:
        document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": shape}}
        document["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
    chunks = {} if data is None else {".".join("0" * len(shape)) or "0": cpu.Buffer.from_bytes(data)}
    array = zarr.Array.from_dict(StorePath(MemoryStore(dict(chunks), read_only=True)), document)
    return np.asarray(array[...], metadata.dtype.numpy, order="C")


@cache
def _prepare_zarr() -> None:
    from reshard.formats.native.zarr_dtypes import register_zarr_dtypes

    register_zarr_dtypes()
    # This is advice for the array's writer, and zarr would repeat it for each chunk.
    warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")
