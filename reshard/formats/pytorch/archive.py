"""The torch.save container: a zip with one pickle, and one entry for each storage that the pickle refers to."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import Any

from reshard.errors import ReshardError, damaged, parsing
from reshard.formats.pytorch.unpickle import load_inert
from reshard.storage.blob import Blob, BlobFile, Extent

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    """An archive that fills ``blob``, or a range of it."""

    def __init__(self, blob: Blob, start: int = 0, size: int | None = None) -> None:
        self.blob, self.start = blob, start
        self.size = blob.size - start if size is None else size
        blob.require(start, self.size)
        with parsing(blob.name, "a torch.save archive"):
            try:
                listing = zipfile.ZipFile(io.BufferedReader(BlobFile(blob, start, self.size))).infolist()
            except (zipfile.BadZipFile, OSError) as error:
                raise damaged(blob.name, f"has no whole zip archive at byte {start:,} ({error})") from None
            self._entries = {entry.filename.partition("/")[2]: entry for entry in listing}
            # torch.serialization.set_crc32_options(False) leaves every checksum at 0.
            self.has_checksums = any(entry.CRC for entry in listing)
        self._extents: dict[str, Extent] = {}
        if "byteorder" in self._entries and self.entry("byteorder").read() != b"little":
            raise ReshardError(f"{blob.name} is big-endian. Load and save it with torch on a little-endian machine.")

    def entry(self, name: str) -> Extent:
        if name not in self._extents:
            self._extents[name] = self._locate(name)
        return self._extents[name]

    def _locate(self, name: str) -> Extent:
        entry = self._entries.get(name)
        if entry is None:
            raise damaged(self.blob.name, f"lacks the zip entry {name!r}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ReshardError(f"{self.blob.name} was compressed after torch wrote it. Load and save it with torch.")
        # The padding that aligns an entry is only in its local header, and its size only in the central directory.
        header_start = self.start + entry.header_offset
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(self.blob.read(header_start, _LOCAL_HEADER.size))
        start = header_start + _LOCAL_HEADER.size + name_length + extra_length
        if magic != ZIP_MAGIC or start + entry.file_size > self.start + self.size:
            raise damaged(self.blob.name, f"has a broken header for the zip entry {name!r}")
        return Extent(self.blob, start, entry.file_size, [entry.CRC] if self.has_checksums and entry.file_size else [])

    def storage(self, key: str) -> Extent:
        return self.entry(f"data/{key}")

    def load(self) -> Any:
        """The saved value, inert."""
        with parsing(self.blob.name, "a torch.save archive"):
            return load_inert(self.entry("data.pkl").read())
