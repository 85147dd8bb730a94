"""Lays out an uncompressed zip as torch does, before the bytes of its large entries are known.

::

    header | elements | descriptor | header | elements | descriptor | ... | central directory

Only the descriptors and the directory hold checksums, so the file can be written from front to back.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

ALIGNMENT = 64  # of each entry's bytes, so that torch can map them
DESCRIPTOR_MAGIC = b"PK\x07\x08"
ZIP64_FROM = 0xFFFFFFFF
_IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field: look in the zip64 record
_VERSION, _FLAGS, _DATE = 45, 0x0808, 0x21  # zip64; a descriptor follows and names are UTF-8; 1 January 1980
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")


class ZipEntry(NamedTuple):
    name: bytes
    size: int
    offset: int  # of its header
    header: bytes

    @staticmethod
    def at(offset: int, name: str, size: int) -> ZipEntry:
        path = f"archive/{name}".encode()
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if size >= ZIP64_FROM else b""
        unknown = _IN_ZIP64 if extra else 0
        padding = -(offset + _LOCAL.size + len(path) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        fixed = _LOCAL.pack(b"PK\x03\x04", _VERSION, _FLAGS, 0, 0, _DATE, 0, unknown, unknown, len(path), len(extra))
        return ZipEntry(path, size, offset, fixed + path + extra)

    @property
    def start(self) -> int:
        return self.offset + len(self.header)

    @property
    def end(self) -> int:
        return self.start + self.size + len(self.descriptor(0))

    def descriptor(self, crc: int) -> bytes:
        return DESCRIPTOR_MAGIC + struct.pack("<I2Q" if self.size >= ZIP64_FROM else "<3I", crc, self.size, self.size)

    def record(self, crc: int) -> bytes:
        """Its part of the central directory."""
        numbers = self.size, self.size, self.offset
        wide = [number for number in numbers if number >= ZIP64_FROM]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        size, _, offset = (_IN_ZIP64 if number >= ZIP64_FROM else number for number in numbers)
        fields = _VERSION, _VERSION, _FLAGS, 0, 0, _DATE, crc, size, size, len(self.name), len(extra), 0, 0, 0, 0
        return _CENTRAL.pack(b"PK\x01\x02", *fields, offset) + self.name + extra


class ZipLayout:
    """An archive of a pickle and storages of the given sizes. Offsets count from its own start."""

    def __init__(self, pickled: bytes, storage_sizes: Sequence[int]) -> None:
        self.head, self._head_records = b"", b""  # the entries that are known already
        known = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
        for name, data in known.items():
            entry, crc = ZipEntry.at(len(self.head), name, len(data)), crc32(data)
            self.head += entry.header + data + entry.descriptor(crc)
            self._head_records += entry.record(crc)

        self.storages: list[ZipEntry] = []
        self.directory_offset = len(self.head)
        for number, size in enumerate(storage_sizes):
            self.storages.append(ZipEntry.at(self.directory_offset, f"data/{number}", size))
            self.directory_offset = self.storages[-1].end
        directory_size = len(self._head_records) + sum(len(entry.record(0)) for entry in self.storages)
        self._end = _end_records(len(known) + len(self.storages), self.directory_offset, directory_size)
        self.size = self.directory_offset + directory_size + len(self._end)

    def directory(self, crcs: Iterable[int]) -> bytes:
        records = (entry.record(crc) for entry, crc in zip(self.storages, crcs, strict=True))
        return b"".join((self._head_records, *records, self._end))

    def tail(self) -> tuple[bytes, ...]:
        """All that follows the elements of an archive with one storage, cut where their CRC goes."""
        [entry] = self.storages
        descriptor, record = entry.descriptor(0), entry.record(0)
        return descriptor[:4], descriptor[8:] + self._head_records + record[:16], record[20:] + self._end

    def filled(self, storages: Sequence[bytes]) -> bytes:
        """The whole archive, for storages that are in memory."""
        crcs = [crc32(data) for data in storages]
        entries = zip(self.storages, storages, crcs, strict=True)
        parts = (part for entry, data, crc in entries for part in (entry.header, data, entry.descriptor(crc)))
        return b"".join((self.head, *parts, self.directory(crcs)))


def _end_records(count: int, offset: int, size: int) -> bytes:
    wide = b""
    if count >= 0xFFFF or offset + size >= ZIP64_FROM:
        wide = struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, offset)
        wide += struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
        count, offset, size = 0xFFFF, _IN_ZIP64, _IN_ZIP64
    return wide + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, size, offset, 0)
