"""PyTorch's distributed checkpoint (DCP): a pickled ``.metadata`` that says where each shard's item lies."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from operator import index
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import MAX_DIMS, ShardedTensor, StoredShard, Tensor
from reshard.errors import DamagedError, InvalidError, ReshardError, damaged, parsing
from reshard.formats.assets import find_assets
from reshard.formats.base import Format, Source
from reshard.formats.placeholders import refuse_placeholder
from reshard.formats.pytorch.dcp import write as dcp_write
from reshard.formats.pytorch.dcp.items import Item, ItemReader, is_in_safetensors
from reshard.formats.pytorch.dcp.metadata_pickle import load_metadata
from reshard.formats.pytorch.dcp.write import METADATA
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.pytorch.pickles.inert import Size, global_name
from reshard.formats.pytorch.saved.tensors import as_shape
from reshard.formats.unsupported import unsupported
from reshard.pause import without_gc
from reshard.sharding.box import Box, Shape
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder
from reshard.text import natural_order

_DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
_EXPECTED = "the metadata of a DCP checkpoint"


@dataclass
class TensorEntry:
    shape: Shape
    dtype: DType
    shards: list[StoredShard]


@dataclass
class Metadata:
    """One metadata file."""

    file: str
    fields: dict[str, Any]  # the other attributes of torch's Metadata object, inert: frameworks add their own
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    objects: dict[str, Item] = field(default_factory=dict)
    paths: dict[str, EntryPath] = field(default_factory=dict)
    damage: dict[str, DamagedError] = field(default_factory=dict)


def read_metadata(folder: Folder, key: str = METADATA) -> Metadata:
    blob = folder.file(key)
    if key not in folder.files:
        raise DamagedError(
            f"{folder} has no {key} file. Either its save did not finish, or a copy skipped this file "
            "(as 'cp folder/*' skips hidden ones): copy it too, or use an earlier checkpoint.",
            blob.name,
        )
    refuse_placeholder(blob)
    with parsing(blob.name, _EXPECTED), without_gc():
        metadata = Metadata(blob.name, dict(load_metadata(blob.read(), blob.name).state))
        described = metadata.fields.pop("state_dict_metadata")
        _read_entries(metadata, described, _items(metadata, folder))
        _read_paths(metadata, described.keys())
        described.clear()
    return metadata


def _placement(file_name: str) -> str | None:
    """DCP records no mesh, but it names each file after the rank that wrote it."""
    match = _DATA_FILE.fullmatch(file_name)
    return f"rank:{int(match[1])}/cpu" if match else None


def _contradiction(metadata: Metadata, name: object) -> DamagedError:
    """The metadata has no checksum, but it says most things twice, and damage seldom leaves both alike."""
    return damaged(metadata.file, f"contradicts itself about the entry {name!r}")


_Items = dict[tuple[str, Shape | None], tuple[Item, str | None]]


def _flat(node: Any) -> Any:
    """``node``, fit to be a key: hashing a nested tuple can take any time."""
    if type(node) is Size and len(node) <= MAX_DIMS:
        return node
    return as_shape(node) if isinstance(node, (tuple, list)) else node


def _items(metadata: Metadata, folder: Folder) -> _Items:
    """The item and the placement for each name and offset."""
    file_named = cache(lambda path: (folder.file(path), _placement(path)))
    items: _Items = {}
    for key, info in metadata.fields.pop("storage_data").items():
        name, place = key.state["fqn"], info.state
        blob, placement = file_named(_flat(place["relative_path"]))
        transforms = place.get("transform_descriptors") or ()
        if type(name) is not str or (transforms and (len(transforms) > 8 or {*map(type, transforms)} != {str})):
            raise ValueError("a name is no text")
        offset, length = index(place["offset"]), index(place["length"])
        if (offset | length) >> 63:
            raise ValueError("an offset or length is negative, or past 64 bits")
        found = Item(blob, offset, length, tuple(transforms)), placement
        if items.setdefault((name, _flat(key.state.get("offset"))), found) is not found:
            raise _contradiction(metadata, name)
    return items


def _read_entries(metadata: Metadata, described: dict[str, Any], items: _Items) -> None:
    locate = ItemReader().shard
    ranges: defaultdict[Blob, list[tuple[int, int, str]]] = defaultdict(list)
    dtype_of = cache(lambda node: dtype_named(global_name(node)))
    box_of = cache(lambda offsets, sizes: Box(as_shape(offsets), as_shape(sizes)))

    for name, entry in described.items():
        str.encode(name)  # refuses what is no text, or could not be written again
        if entry.name == "BytesStorageMetadata":
            if (found := items.pop((name, None), None)) is None:
                raise _contradiction(metadata, name)
            item = metadata.objects[name] = found[0]
            ranges[item.blob].append((item.offset, item.length, name))
            continue
        properties = entry.state["properties"].state
        try:
            dtype = dtype_of(_flat(properties[0] if isinstance(properties, tuple) else properties["dtype"]))
        except InvalidError as error:
            metadata.damage[name] = unsupported(name, error, metadata.file)
            continue
        shards = []
        for chunk in entry.state["chunks"]:
            box = box_of(_flat(chunk.state["offsets"]), _flat(chunk.state["sizes"]))
            if (found := items.pop((name, box.offsets), None)) is None:
                raise _contradiction(metadata, name)
            item, placement = found
            shards.append(StoredShard(box, placement, partial(locate, name, item, box, dtype)))
            if not is_in_safetensors(item, box, dtype):
                ranges[item.blob].append((item.offset, item.length, name))
        metadata.tensors[name] = TensorEntry(as_shape(entry.state["size"]), dtype, shards)

    for name, _ in items:
        if name not in metadata.damage:
            raise _contradiction(metadata, name)
    # A damaged offset or file name may lead to another shard of the same shape, whose checksum is in order.
    for in_file in ranges.values():
        for (offset, length, name), (later, *_) in pairwise(sorted(in_file)):
            if offset + length > later:
                raise _contradiction(metadata, name)


def _read_paths(metadata: Metadata, names: Iterable[str]) -> None:
    nesting = metadata.fields.get("planner_data")
    if not isinstance(nesting, dict):
        return
    for name in names:
        if isinstance(path := nesting.get(name), tuple | list):  # a planner may keep anything else there
            sane = {str, int}.issuperset(map(type, path)) and sum(len(str(key)) for key in path) <= len(name)
            if not sane or flat_name(tuple(path)) != name:
                raise _contradiction(metadata, name)
            metadata.paths[name] = tuple(path)


def as_checkpoint(folder: Folder, parts: Sequence[Metadata], format: str = "dcp") -> Checkpoint:
    """The checkpoint of one metadata file, or of one for each rank."""
    entries: dict[str, TensorEntry] = {}
    readers: dict[str, list[Callable[[], object]]] = {}
    paths: dict[str, EntryPath] = {}
    damage: dict[str, DamagedError] = {}
    for part in parts:
        for name, entry in part.tensors.items():
            united = entries.setdefault(name, TensorEntry(entry.shape, entry.dtype, []))
            united.shards += entry.shards
            if (united.shape, united.dtype) != (entry.shape, entry.dtype):
                damage[name] = damaged(part.file, f"gives tensor {name!r} another shape or dtype than other ranks do")
        for name, item in part.objects.items():
            readers.setdefault(name, []).append(item.value)
        paths |= part.paths
        damage |= part.damage
    for name in entries.keys() & readers.keys():
        damage[name] = damaged(folder, f"has the entry {name!r} as a tensor on some ranks only")

    # DCP lists the entries by the rank that wrote them.
    tensors: dict[str, Tensor] = {
        name: ShardedTensor(name, entries[name].shape, entries[name].dtype, entries[name].shards)
        for name in sorted(entries.keys() - damage.keys(), key=_order)
    }
    objects = {
        name: cache(partial(united_value, readers[name])) for name in sorted(readers.keys() - damage.keys(), key=_order)
    }
    return Checkpoint(format, str(folder), tensors, objects, paths, find_assets(folder), damage)


def _order(name: str) -> tuple[list[str | int], str]:
    return natural_order(name), name


def _detect(source: Source) -> bool:
    names = [source.file] if source.file else source.folder.files
    return any(name == METADATA or name.endswith(".distcp") or _RANK_METADATA.fullmatch(name) for name in names)


def _metadata_keys(source: Source) -> list[str]:
    files = source.folder.files
    ranks = [int(match[1]) for match in map(_RANK_METADATA.fullmatch, files) if match]
    if not ranks or source.file == METADATA:
        return [METADATA]
    if METADATA in files and not _RANK_METADATA.fullmatch(source.file or ""):
        raise ReshardError(
            f"{source.folder} has both a {METADATA} and one for each rank, so two saves went into it. Name the "
            f"metadata file of the later one: {METADATA} or __0{METADATA}."
        )
    ranks += [int(match[1]) for match in map(_DATA_FILE.fullmatch, files) if match]
    return [f"__{rank}{METADATA}" for rank in range(min(max(ranks), len(files)) + 1)]


def _read(source: Source) -> Checkpoint:
    return as_checkpoint(source.folder, [read_metadata(source.folder, key) for key in _metadata_keys(source)])


FORMAT: Format = Format("dcp", _detect, _read, dcp_write.write, sharded=True, own_files=r".*\.(distcp|metadata)")
