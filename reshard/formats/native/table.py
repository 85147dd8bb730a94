"""A writer's table: where in its pack each of its tiles lies, and the checksums of all its tiles."""

from __future__ import annotations

import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from reshard.errors import damaged
from reshard.storage.blob import Blob

_HEADER = struct.Struct("<16sQQQQ")  # checkpoint id, writer, rows, pack size, pack chunk size
_CRC = np.dtype("<u4")
_WORD = np.dtype("<u8")


class Row(NamedTuple):
    tensor: int
    tile: int
    offset: int  # in the pack; 0 for a chunk of an array
    crcs: Sequence[int]


def _key(tensor: int, tile: int) -> int:
    return tensor << 32 | tile


def encode_table(checkpoint_id: str, writer: int, rows: Sequence[Row], pack_size: int, pack_chunk_size: int) -> bytes:
    rows = sorted(rows)
    body = b"".join(
        (
            _HEADER.pack(bytes.fromhex(checkpoint_id), writer, len(rows), pack_size, pack_chunk_size),
            np.array([_key(row.tensor, row.tile) for row in rows], _WORD).tobytes(),
            np.array([row.offset for row in rows], _WORD).tobytes(),
            np.cumsum([len(row.crcs) for row in rows], dtype=_WORD).tobytes(),
            np.array([crc for row in rows for crc in row.crcs], _CRC).tobytes(),
        )
    )
    return body + crc32(body).to_bytes(4, "little")


class Table:
    def __init__(self, blob: Blob, checkpoint_id: str, writer: int) -> None:
        self._name = blob.name
        data = blob.read()
        if len(data) < _HEADER.size + 4 or crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise damaged(blob.name, "fails its checksum")
        found_id, found_writer, rows, self.pack_size, self.pack_chunk_size = _HEADER.unpack_from(data)
        if (found_id.hex(), found_writer) != (checkpoint_id, writer):
            raise damaged(blob.name, "belongs to another checkpoint or writer")
        # Plain arrays, as NumPy takes several times as long to give out one number.
        words, crcs = array("Q"), array("I")
        words.frombytes(data[_HEADER.size : _HEADER.size + 3 * rows * words.itemsize])
        crcs.frombytes(data[_HEADER.size + 3 * rows * words.itemsize : -4])
        self._keys, self._offsets, self._crcs = words[:rows], words[rows : 2 * rows], crcs
        self._crc_starts = array("Q", [0]) + words[2 * rows :]

    def row(self, tensor: int, tile: int) -> Row:
        key = _key(tensor, tile)
        i = bisect_left(self._keys, key)
        if i == len(self._keys) or self._keys[i] != key:
            raise damaged(self._name, "does not list it")
        return Row(tensor, tile, self._offsets[i], self._crcs[self._crc_starts[i] : self._crc_starts[i + 1]])
