"""PyTorch's distributed checkpoint (DCP): a pickled ``.metadata`` that says where each shard's item lies."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from operator import index
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.paths import flat_name
from reshard.checkpoint.tensor import ShardedTensor, StoredShard, Tensor
from reshard.errors import DamagedError, damaged, parsing
from reshard.formats.assets import find_assets
from reshard.formats.base import Format, Source
from reshard.formats.placeholders import refuse_placeholder
from reshard.formats.pytorch.dcp_items import Item, ItemReader, read_value
from reshard.formats.pytorch.unpickle import global_name, load_inert
from reshard.sharding.box import Box, Shape
from reshard.storage.folder import Folder
from reshard.text import natural_order

METADATA = ".metadata"
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")


def _detect(source: Source) -> bool:
    names = [source.file] if source.file else source.folder.files
    return any(name == METADATA or name.endswith(".distcp") for name in names)


def _read(source: Source) -> Checkpoint:
    folder = source.folder
    blob = folder.file(METADATA)
    if METADATA not in folder.files:
        raise DamagedError(
            f"{folder} has no {METADATA} file. Either its save did not finish, or a copy skipped this hidden file "
            "(as 'cp folder/*' does): copy it too, or use an earlier checkpoint.",
            blob.name,
        )
    refuse_placeholder(blob)
    with parsing(blob.name, "the metadata of a DCP checkpoint"):
        return _from_metadata(folder, load_inert(blob.read()).state)


@cache
def _placement(file_name: str) -> str | None:
    """DCP records no mesh, but it names each file after the rank that wrote it."""
    match = _DATA_FILE.fullmatch(file_name)
    return f"rank:{int(match[1])}/cpu" if match else None


def _shape(values: Any) -> Shape:
    return tuple(map(index, values))


def _from_metadata(folder: Folder, metadata: dict[str, Any]) -> Checkpoint:
    items: dict[tuple[str, Shape | None], tuple[Item, str | None]] = {}
    for key, info in metadata["storage_data"].items():
        offsets, place = key.state.get("offset"), info.state
        item = Item(folder.file(place["relative_path"]), index(place["offset"]), index(place["length"]))
        items[key.state["fqn"], None if offsets is None else _shape(offsets)] = item, _placement(place["relative_path"])

    reader = ItemReader()
    tensors: dict[str, Tensor] = {}
    objects: dict[str, Callable[[], object]] = {}
    # DCP lists the entries by the rank that wrote them.
    for name, entry in sorted(metadata["state_dict_metadata"].items(), key=lambda item: natural_order(item[0])):
        if entry.name == "BytesStorageMetadata":
            objects[name] = cache(partial(read_value, items[name, None][0]))
            continue
        dtype = dtype_named(global_name(entry.state["properties"].state[0]))
        shards = []
        for chunk in entry.state["chunks"]:
            box = Box(_shape(chunk.state["offsets"]), _shape(chunk.state["sizes"]))
            item, placement = items[name, box.offsets]
            shards.append(StoredShard(box, placement, partial(reader.shard, item, box.lengths, dtype)))
        tensors[name] = ShardedTensor(name, _shape(entry.state["size"]), dtype, shards)

    # The metadata has no checksum, but it lists each name three times.
    names = tensors.keys() | objects.keys()
    nesting = metadata.get("planner_data")
    paths = {name: tuple(path) for name, path in nesting.items() if name in names} if isinstance(nesting, dict) else {}
    for name in [*({name for name, _ in items} - names), *(n for n, path in paths.items() if flat_name(path) != n)]:
        raise damaged(folder.file(METADATA).name, f"contradicts itself about the entry {name!r}")
    return Checkpoint(FORMAT.name, str(folder), tensors, objects, paths, find_assets(folder))


FORMAT: Format = Format("dcp", _detect, _read)
