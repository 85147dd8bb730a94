"""Reads the containers of torch.save: a pickle, and the bytes of each storage that it refers to.

Since torch 1.6 that is a zip. Before, it was five pickles and then the storages, end to end.
"""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Callable
from functools import cache, partial
from operator import index
from typing import Any

from reshard.errors import DamagedError, ReshardError, damaged, parsing
from reshard.formats.compression.decoded import Decoded
from reshard.formats.compression.decoders import Deflate
from reshard.formats.downloads import refuse_placeholder
from reshard.formats.pytorch.pickles.inert import Global
from reshard.formats.pytorch.pickles.unpickle import MAX_UNBOUNDED_BYTES, load_inert, load_inert_at
from reshard.formats.pytorch.saved.tensors import Storage
from reshard.storage.blob import Blob, BlobFile, Extent
from reshard.text import format_size

ZIP_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extra field
_END_MAGIC, _END_BYTES = b"PK\x05\x06", 22
_PRE_ZIP_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_EXPECTED = "a torch.save file"


def is_saved_file(blob: Blob) -> bool:
    """Whether a file starts as one of torch.save does, even if the rest is missing."""
    start = blob.read(0, min(blob.size, 512))
    return (start.startswith(ZIP_MAGIC) and b"/data.pkl" in start) or _PRE_ZIP_MAGIC in start[:32]


def load_saved(blob: Blob) -> Any:
    """What a torch.save file holds, inert. Its storages are ``Storage`` nodes, of which nothing is read yet."""
    refuse_placeholder(blob)
    start = blob.read(0, min(blob.size, 32))
    if start.startswith(ZIP_MAGIC[: len(start)]):
        return Archive(blob).load()
    if _PRE_ZIP_MAGIC in start:
        return _load_pre_zip(blob)
    raise damaged(blob.name, f"is not {_EXPECTED}")


class Storages:
    """Turns a pickle's persistent ids into one ``Storage`` for each key."""

    def __init__(self, locate: Callable[[str], Extent]) -> None:
        self._locate = locate
        self.found: dict[tuple[str, Global], Storage] = {}  # an empty storage may be viewed as several types

    def __call__(self, content: Any) -> object:
        match content:
            case ("storage", Global() as kind, str() | int() as key, _, int(count), *view) if count >= 0:
                if view not in ([], [None]):
                    raise ValueError("it has views of storages, which torch dropped in 0.4")
                storage = Storage(kind, str(key), count, partial(self._locate, str(key)))
                return self.found.setdefault((storage.key, kind), storage)
            case ("module", Global() as kind, *_):  # the class of a whole pickled module, with its source code
                return kind
        raise ValueError("it refers to something other than a storage")


def _refuse_big_endian(blob: Blob) -> None:
    raise ReshardError(f"{blob.name} is big-endian. Load and save it with torch on a little-endian machine.")


def _not_one_archive(blob: Blob) -> DamagedError:
    return DamagedError(
        f"{blob.name} has other bytes before its last zip archive. It is damaged, or is one rank's part of a "
        "DCP checkpoint: give the folder with its .metadata, or use another copy.",
        blob.name,
    )


class Archive:
    """A zip that fills ``blob``, or a range of it."""

    def __init__(self, blob: Blob, start: int = 0, size: int | None = None) -> None:
        self.blob, self.start = blob, start
        self.size = blob.size - start if size is None else size
        blob.require(start, self.size)
        with parsing(blob.name, _EXPECTED):
            try:
                listing = zipfile.ZipFile(io.BufferedReader(BlobFile(blob, start, self.size))).infolist()
            except (zipfile.BadZipFile, OSError) as error:
                if size is not None:
                    raise damaged(blob.name, f"has no whole zip archive at byte {start:,} ({error})") from None
                if blob.read(max(blob.size - _END_BYTES, 0)).startswith(_END_MAGIC) and "zip64" in str(error):
                    raise _not_one_archive(blob) from None
                problem = "lacks the end of its zip archive, as if its download or save had been cut short"
                raise damaged(blob.name, f"{problem} ({error})") from None
        # Older releases of zipfile pass over whatever lies before the last archive.
        if min((entry.header_offset for entry in listing), default=0):
            raise _not_one_archive(blob)
        self._entries = {entry.filename.partition("/")[2]: entry for entry in listing}
        if len(self._entries) < len(listing):
            raise damaged(blob.name, "has two zip entries of the same name")
        # torch.serialization.set_crc32_options(False) leaves every checksum at 0.
        self.has_checksums = any(entry.CRC for entry in listing)
        self._extents: dict[str, Extent] = {}
        if "byteorder" in self._entries and self._read("byteorder") != b"little":
            _refuse_big_endian(blob)

    def entry(self, name: str) -> Extent:
        if name not in self._extents:
            with parsing(self.blob.name, _EXPECTED):
                self._extents.setdefault(name, self._locate(name))
        return self._extents[name]

    def _locate(self, name: str) -> Extent:
        entry = self._entries.get(name)
        if entry is None:
            raise damaged(self.blob.name, f"lacks the zip entry {name!r}")
        # The padding that aligns an entry is only in its local header, and its size only in the central directory.
        header_start = self.start + entry.header_offset
        magic, name_length, extra_length = LOCAL_HEADER.unpack(self.blob.read(header_start, LOCAL_HEADER.size))
        local_name = self.blob.read(header_start + LOCAL_HEADER.size, name_length)
        start = header_start + LOCAL_HEADER.size + name_length + extra_length
        inside = start + entry.compress_size <= self.start + self.size
        if magic != ZIP_MAGIC or local_name.partition(b"/")[2] != name.encode() or not inside:
            raise damaged(self.blob.name, f"has a broken header for the zip entry {name!r}")

        crcs = [entry.CRC] if self.has_checksums and entry.file_size else []
        if entry.compress_type == zipfile.ZIP_DEFLATED:  # by a tool that repacked the file; torch reads that too
            decoded = Decoded(Extent(self.blob, start, entry.compress_size), Deflate, entry.file_size)
            return Extent(decoded, 0, entry.file_size, crcs)
        if entry.compress_type != zipfile.ZIP_STORED or entry.compress_size != entry.file_size:
            raise damaged(self.blob.name, f"has the zip entry {name!r} in a form that torch cannot read either")
        return Extent(self.blob, start, entry.file_size, crcs)

    def _read(self, name: str) -> bytes:
        extent = self.entry(name)
        if extent.size > max(self.size, MAX_UNBOUNDED_BYTES):
            limit = format_size(MAX_UNBOUNDED_BYTES)
            raise damaged(self.blob.name, f"has a zip entry {name!r} that unpacks to more than the limit of {limit}")
        with parsing(self.blob.name, _EXPECTED):
            return extent.read()

    def load(self) -> Any:
        if "constants.pkl" in self._entries:
            raise ReshardError(
                f"{self.blob.name} is a TorchScript program. Save torch.jit.load(path).state_dict(), and read that."
            )
        return load_inert(self._read("data.pkl"), self.blob.name, Storages(lambda key: self.entry(f"data/{key}")))


def _load_pre_zip(blob: Blob) -> Any:
    places: dict[str, tuple[int, Storage]] = {}

    @cache
    def locate(key: str) -> Extent:
        start, storage = places[key]
        if int.from_bytes(blob.read(start, 8), "little") != storage.count:
            raise damaged(blob.name, f"has another storage at byte {start:,} than its pickle says")
        return Extent(blob, start + 8, storage.nbytes)

    storages = Storages(locate)
    position = load_inert_at(blob, load_inert_at(blob, 0)[1])[1]  # past the magic number and the version
    system, position = load_inert_at(blob, position)
    root, position = load_inert_at(blob, position, storages)
    keys, position = load_inert_at(blob, position)
    with parsing(blob.name, _EXPECTED):
        if not system["little_endian"]:
            _refuse_big_endian(blob)
        by_key = {storage.key: storage for storage in storages.found.values()}
        for key in keys:
            storage = by_key.pop(key if isinstance(key, str) else str(index(key)))
            places[storage.key] = position, storage
            position += 8 + storage.nbytes
    if by_key:
        raise damaged(blob.name, "lacks a storage that its pickle refers to")
    return root
