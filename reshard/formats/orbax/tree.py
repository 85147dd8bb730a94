"""``_METADATA``: the tree of an Orbax item. Keys may hold dots, so the names of its arrays cannot give it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from reshard.checkpoint.paths import EntryPath

METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
STRINGS = "_strings.json"
JSON_ITEM = "metadata"  # the one file of an item that JsonSave wrote
CUSTOM_METADATA = "custom_metadata"

# Leaves that the metadata alone holds, by their value type.
EMPTY_VALUES: dict[str, Callable[[], object]] = {"None": lambda: None, "Dict": dict, "List": list, "Tuple": tuple}


class Key(msgspec.Struct):
    key: str
    key_type: Literal[1, 2]  # a position in a sequence, or a dict's key


class LeafValue(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class Leaf(msgspec.Struct):
    key_metadata: list[Key]
    value_metadata: LeafValue

    @staticmethod
    def at(path: EntryPath, value_type: str) -> Leaf:
        keys = [Key(str(key), 1 if isinstance(key, int) else 2) for key in path]
        return Leaf(keys, LeafValue(value_type, value_type in EMPTY_VALUES))

    @property
    def path(self) -> EntryPath:
        return tuple(int(key.key) if key.key_type == 1 else key.key for key in self.key_metadata)


class TreeMetadata(msgspec.Struct):
    tree_metadata: dict[str, Leaf]
    use_ocdbt: bool | None = None
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool | None = None
    custom_metadata: Any = None


def string_keys(name: str) -> list[str]:
    """Where a string lies in ``_strings.json``. Orbax takes its name for a JSON pointer."""
    return [key.replace("~1", "/").replace("~0", "~") for key in name.split("/")]
