"""Decoding one chunk. zarr-python does it, but for zstd: Orbax's chunks can have gigabytes, so that is streamed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.errors import DamagedError, damaged
from reshard.formats.foreign_zarr.metadata import ArrayLayout
from reshard.sharding.box import Shape
from reshard.storage.blob import BlobFile, Bytes, Extent

_MAX_ZSTD_HEADER = 18
_BLOCKS_PER_REQUEST = 8


def _undecodable(encoded: Extent, reason: object) -> DamagedError:
    return damaged(encoded.blob.name, f"has a chunk at byte {encoded.start:,} that cannot be decoded ({reason})")


class ZstdDecoder:
    """Yields the ``size`` bytes of a chunk in blocks."""

    def __init__(self, encoded: Extent, size: int, block_size: int) -> None:
        self._encoded, self._size, self._block_size = encoded, size, block_size
        self._checked = size <= block_size

    def __call__(self) -> Iterator[Bytes]:
        import zstandard

        encoded = self._encoded
        try:
            # A checksum comes last. A reader that stops before it must not get unchecked bytes, so look there first.
            if not self._checked:
                header = encoded.blob.read(encoded.start, min(encoded.size, _MAX_ZSTD_HEADER))
                if zstandard.get_frame_parameters(header).has_checksum:
                    for _ in self._blocks():
                        pass
                self._checked = True
            yield from self._blocks()
        except zstandard.ZstdError as error:
            raise _undecodable(encoded, error) from None

    def _blocks(self) -> Iterator[Bytes]:
        import zstandard

        encoded = self._encoded
        source: Any = BlobFile(encoded.blob, encoded.start, encoded.size)
        step = self._block_size * (_BLOCKS_PER_REQUEST if encoded.blob.remote else 1)
        read_size = max(min(encoded.size, step), 1)
        stream = zstandard.ZstdDecompressor().stream_reader(source, read_size, read_across_frames=True)
        for start in range(0, self._size, self._block_size):
            length = min(self._block_size, self._size - start)
            block = stream.read(length)
            if len(block) < length or (start + length == self._size and stream.read(1)):
                raise _undecodable(encoded, f"it does not hold the {self._size:,} bytes of its shape")
            yield np.frombuffer(block, np.uint8)


def decode_whole(layout: ArrayLayout, encoded: Extent) -> Iterator[Bytes]:
    """Yields a chunk as one block."""
    data = encoded.read()
    # Blosc trusts the size in its header, and would read on past the end of a chunk that is cut short.
    if layout.codecs[-1] == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
        raise _undecodable(encoded, "its size is not the one in its blosc header")
    try:
        values = _read_with_zarr(layout, tuple(layout.chunk_shape[dim] for dim in layout.order), data)
    except Exception as error:  # each codec has errors of its own
        raise _undecodable(encoded, f"{type(error).__name__}: {str(error)[:100]}") from error
    del data
    yield values.reshape(-1).view(np.uint8)


def fill_value(layout: ArrayLayout, file: str) -> Array:
    """The fill value as a 0-d array. Where zarr v2 gives none, that is zero."""
    try:
        return _read_with_zarr(layout, (1,) * len(layout.shape), None).reshape(())
    except (TypeError, ValueError, OverflowError) as error:
        raise damaged(file, f"has no valid fill value ({error})") from error


def _read_with_zarr(layout: ArrayLayout, shape: Shape, data: bytes | None) -> Array:
    """Show zarr an array whose only chunk is ``data``. So it never looks for a chunk, and never fills one in."""
    import zarr
    from zarr.buffer import cpu
    from zarr.storage import MemoryStore, StorePath

    _prepare_zarr()
    document = {**layout.encoding, "shape": shape}
    if document["zarr_format"] == 2:
        document["chunks"] = shape
    else:
        document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": shape}}
        document["chunk_key_encoding"] = {"name": "v2", "configuration": {"separator": "."}}
    chunks = {} if data is None else {".".join("0" * len(shape)) or "0": cpu.Buffer.from_bytes(data)}
    array = zarr.Array.from_dict(StorePath(MemoryStore(dict(chunks), read_only=True)), document)
    return np.asarray(array[...], layout.dtype.numpy, order="C")


@cache
def _prepare_zarr() -> None:
    from reshard.formats.native.zarr_dtypes import register_zarr_dtypes

    register_zarr_dtypes()
    # This is advice for the array's writer, and zarr would repeat it for each chunk.
    warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")
