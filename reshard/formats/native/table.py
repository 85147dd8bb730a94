"""A writer's table: where in its pack each of its tiles lies, and the checksums of all its tiles."""

from __future__ import annotations

import struct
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
        self._keys, self._offsets, self._crc_stops = np.frombuffer(data, _WORD, 3 * rows, _HEADER.size).reshape(3, rows)
        self._crcs = np.frombuffer(data, _CRC, offset=_HEADER.size + 3 * rows * _WORD.itemsize)[:-1]

    def row(self, tensor: int, tile: int) -> Row:
        key = np.uint64(_key(tensor, tile))
        i = int(self._keys.searchsorted(key))
        if i == len(self._keys) or self._keys[i] != key:
            raise damaged(self._name, "does not list it")
        crcs = self._crcs[self._crc_stops[i - 1] if i else 0 : self._crc_stops[i]]
        return Row(tensor, tile, int(self._offsets[i]), crcs.tolist())
