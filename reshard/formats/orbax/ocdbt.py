"""OCDBT, tensorstore's B+tree of keys over a few large files.

tensorstore only decodes the tree's nodes. They say where each value lies, so values are read like any other bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import unquote

from reshard.errors import ReshardError, parsing
from reshard.formats.downloads import refuse_placeholder
from reshard.storage.blob import Extent, Memory
from reshard.storage.folder import Folder

MANIFEST = "manifest.ocdbt"


class _Location(NamedTuple):
    base: str  # where the locations in a node that lies here start from
    path: str
    offset: int
    size: int

    @staticmethod
    def parse(text: str, base: str) -> _Location:
        _, own_base, path, offset, size = text.split(":")
        return _Location(base + unquote(own_base), unquote(path), int(offset), int(size))


class Ocdbt:
    """The newest version of a store."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._values: dict[str, _Location | bytes] = {}
        blob = folder.file(MANIFEST)
        refuse_placeholder(blob)
        with parsing(blob.name, "the manifest of an OCDBT store"):
            manifest = self._decode(blob.read(), None)
            if "versions" not in manifest:
                raise ReshardError(f"{blob.name} is a numbered manifest, which Orbax does not write. Save it again.")
            root = manifest["versions"][-1]["root"]
        if "location" in root:
            self._add(_Location.parse(root["location"], ""), b"")

    def get(self, key: str) -> Extent | None:
        value = self._values.get(key)
        if isinstance(value, bytes):
            return Extent.whole(Memory(value, f"{self._folder}/{key}"))
        return None if value is None else self._extent(value)

    def _extent(self, location: _Location) -> Extent:
        return Extent(self._folder.file(location.base + location.path), location.offset, location.size)

    def _add(self, location: _Location, prefix: bytes) -> None:
        extent = self._extent(location)
        with parsing(extent.blob.name, "a node of an OCDBT store"):
            for entry in self._decode(extent.read(), f"btreenode::{MANIFEST}:0:{extent.size}")["entries"]:
                if "location" in entry:
                    child = _Location.parse(entry["location"], location.base)
                    self._add(child, prefix + entry["subtree_common_prefix"])
                elif "inline_value" in entry:
                    self._values[(prefix + entry["key"]).decode()] = entry["inline_value"]
                else:
                    value = _Location.parse(entry["indirect_value"], location.base)
                    self._values[(prefix + entry["key"]).decode()] = value

    def _decode(self, data: bytes, node: str | None) -> Any:
        """A node, or else a manifest. tensorstore checks its checksum."""
        try:
            import tensorstore
        except ImportError:
            raise ReshardError(
                f"{self._folder} is an Orbax checkpoint in OCDBT form, and reading that needs tensorstore. "
                "Install it with: pip install tensorstore"
            ) from None
        memory = tensorstore.KvStore.open("memory://").result()
        memory[MANIFEST] = data
        return tensorstore.ocdbt.dump(memory, node).result()
