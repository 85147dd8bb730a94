"""The ``storage_data`` of DCP's metadata, which says where each item lies, as columns."""

from __future__ import annotations

from array import array
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reshard.checkpoint.tensor import MAX_DIMS
from reshard.formats.pytorch.pickles.inert import Global, Size
from reshard.formats.pytorch.saved.tensors import as_shape

MODULE = "torch.distributed.checkpoint.metadata"
INDEX, TENSOR = Global(MODULE, "MetadataIndex"), Global(MODULE, "TensorStorageMetadata")
STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


def hashable(node: Any) -> Any:
    """``node``, fit to be a key: hashing a nested tuple can take any time."""
    if type(node) is Size and len(node) <= MAX_DIMS:
        return node
    return as_shape(node) if isinstance(node, (tuple, list)) else node


class Numbering(dict[Any, int]):
    """Numbers each key when it is first asked for."""

    def __missing__(self, key: object) -> int:
        return self.setdefault(key, len(self))


class Places:
    """A row for each item: its entry's name, its chunk's corner, its file, offset and length, and its transforms."""

    def __init__(self) -> None:
        self.names, self.corners, self.files = Numbering(), Numbering(), Numbering()
        self.transforms = Numbering({(): 0})
        self.rows = array("q")

    def __len__(self) -> int:
        return len(self.rows) // 6

    def add_nodes(self, storage_data: dict[Any, Any]) -> None:
        for key, info in storage_data.items():
            name, place = key.state["fqn"], info.state
            path, transforms = hashable(place["relative_path"]), place.get("transform_descriptors") or ()
            if len(transforms) > 8 or {*map(type, (name, *transforms))} != {str}:
                raise ValueError("a name is no text")
            offset, length = index(place["offset"]), index(place["length"])
            if (offset | length) >> 63:
                raise ValueError("an offset or length is negative, or past 64 bits")
            corner, transform = self.corners[hashable(key.state.get("offset"))], self.transforms[tuple(transforms)]
            self.rows.extend((self.names[name], corner, self.files[path], offset, length, transform))

    def columns(self) -> NDArray[np.int64]:
        return np.frombuffer(self.rows, np.int64).reshape(-1, 6).T
