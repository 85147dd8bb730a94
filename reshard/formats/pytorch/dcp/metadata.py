"""DCP's ``.metadata`` as columns: which chunks each tensor has, and where each chunk's item lies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.errors import DamagedError, InvalidError, damaged, parsing
from reshard.formats.downloads import refuse_placeholder
from reshard.formats.pytorch.dcp.metadata_pickle import load_metadata
from reshard.formats.pytorch.dcp.metadata_places import Numbering, Places, hashable
from reshard.formats.pytorch.pickles.inert import Inert, global_name
from reshard.formats.pytorch.saved.tensors import as_shape
from reshard.formats.unsupported import unsupported
from reshard.pause import without_gc
from reshard.sharding.box import Box, Shape
from reshard.storage.folder import Folder
from reshard.storage.ranges import Column

METADATA = ".metadata"
_MAX_FRAME, _FRAME_SPREAD = 2048, 192  # of the bytes around a dense tensor in its item


@dataclass
class Items:
    """Where the items lie: a row for each chunk of a tensor, and for each other entry."""

    files: list[str]  # relative to the checkpoint
    file: Column  # a position in ``files``
    offset: Column
    length: Column
    transform: Column  # a position in ``transforms``
    transforms: list[tuple[str, ...]] = field(default_factory=lambda: [()])  # the first is the empty one


class TensorEntry(NamedTuple):
    shape: Shape
    dtype: DType
    boxes: tuple[Box, ...]  # tensors with equal boxes share one tuple
    first: int  # box i is stored in row ``first + i`` of the items


@dataclass
class Metadata:
    """One metadata file."""

    file: str
    fields: dict[str, Any]  # the other attributes of torch's Metadata object, inert: frameworks add their own
    items: Items = field(init=False)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    objects: dict[str, int] = field(default_factory=dict)  # a row of the items
    paths: dict[str, EntryPath] = field(default_factory=dict)
    damage: dict[str, DamagedError] = field(default_factory=dict)
    odd_items: list[tuple[str, int, int]] = field(default_factory=list)  # too long or short: name, row, dense size


def read_metadata(folder: Folder, key: str = METADATA) -> Metadata:
    blob = folder.file(key)
    if key not in folder.files:
        raise DamagedError(
            f"{folder} has no {key} file. Either its save did not finish, or a copy skipped this file "
            "(as 'cp folder/*' skips hidden ones): copy it too, or use an earlier checkpoint.",
            blob.name,
        )
    refuse_placeholder(blob)
    with parsing(blob.name, "the metadata of a DCP checkpoint"), without_gc():
        pickled, places = load_metadata(blob.read(), blob.name)
        metadata = Metadata(blob.name, dict(pickled.state))
        places.add_nodes(metadata.fields.pop("storage_data"))
        for path in places.files:
            folder.file(path)  # refuses one that leads out of the checkpoint
        described = metadata.fields.pop("state_dict_metadata")
        _read_entries(metadata, described, places)
        _read_paths(metadata, described.keys())
    return metadata


def _contradiction(metadata: Metadata, name: object) -> DamagedError:
    """The metadata has no checksum, but it says most things twice, and damage seldom leaves both alike."""
    return damaged(metadata.file, f"contradicts itself about the entry {name!r}")


class _Chunks(NamedTuple):
    """The chunks of like entries."""

    boxes: tuple[Box, ...]
    columns: Column  # a row for each chunk: the number of its corner, and how many elements it has


def _chunk_reader(corners: Numbering) -> Callable[[Any], _Chunks]:
    box_of = cache(lambda offsets, sizes: Box(as_shape(offsets), as_shape(sizes)))

    @cache
    def of_boxes(boxes: tuple[Box, ...]) -> _Chunks:
        rows = [(corners[box.offsets], box.numel if box.numel >> 63 == 0 else -1) for box in boxes]
        return _Chunks(boxes, np.array(rows, np.int64).reshape(-1, 2))

    @cache
    def of_nodes(nodes: tuple[Any, ...]) -> _Chunks:
        return of_boxes(tuple(box_of(hashable(node.state["offsets"]), hashable(node.state["sizes"])) for node in nodes))

    def read(nodes: Any) -> _Chunks:
        if not {Inert}.issuperset(map(type, nodes)):
            raise TypeError("a chunk is no object")
        return of_nodes(tuple(nodes))

    return read


def _read_entries(metadata: Metadata, described: dict[str, Any], places: Places) -> None:
    dtype_of = cache(lambda node: dtype_named(global_name(node)))
    chunks_of = _chunk_reader(places.corners)
    no_chunk = np.array([[places.corners[None], -1]])

    @cache
    def tensor_of(entry: Inert) -> tuple[Shape, DType, _Chunks]:
        properties = entry.state["properties"].state
        dtype = dtype_of(hashable(properties[0] if isinstance(properties, tuple) else properties["dtype"]))
        return as_shape(entry.state["size"]), dtype, chunks_of(entry.state["chunks"])

    names, itemsizes, columns, rows = [], [], [], 0
    for name, entry in described.items():
        str.encode(name)  # refuses what is no text, or could not be written again
        if entry.name == "BytesStorageMetadata":
            metadata.objects[name] = rows
            itemsizes.append(1)
            columns.append(no_chunk)
        else:
            try:
                shape, dtype, chunks = tensor_of(entry)
            except InvalidError as error:
                metadata.damage[name] = unsupported(name, error, metadata.file)
                continue
            metadata.tensors[name] = TensorEntry(shape, dtype, chunks.boxes, rows)
            itemsizes.append(dtype.itemsize)
            columns.append(chunks.columns)
        names.append(places.names[name])
        rows += len(columns[-1])
        if rows > len(places):  # an item is missing already, and many more entries may share one long list
            break

    counts = list(map(len, columns))
    name_of_row = np.repeat(np.array(names, np.int64), counts)
    corners, numels = np.concatenate([no_chunk[:0], *columns]).T
    metadata.items = _items(metadata, places, name_of_row << 32 | corners)
    bare_sizes = numels * np.repeat(np.array(itemsizes, np.int64), counts)
    if (row := _overlapping(metadata.items, bare_sizes)) is not None:
        raise _contradiction(metadata, list(places.names)[name_of_row[row]])
    if len(odd := _odd_rows(metadata.items, bare_sizes)):
        known = list(places.names)
        metadata.odd_items = [(known[name_of_row[row]], row, int(bare_sizes[row])) for row in odd.tolist()]


def _odd_rows(items: Items, bare_sizes: Column) -> Column:
    """The chunks whose items are not of about the size that a dense tensor's would be."""
    frames = items.length - bare_sizes
    archives = (bare_sizes > 0) & (frames != 0) & (items.transform == 0)
    likely = np.sort(frames[archives & (frames > 0) & (frames <= _MAX_FRAME)][:999])
    usual = likely[len(likely) // 2] if len(likely) else _MAX_FRAME
    return np.flatnonzero(archives & (abs(frames - usual) > _FRAME_SPREAD))


def _items(metadata: Metadata, places: Places, wanted: Column) -> Items:
    """The place of each wanted name and corner. Each must be wanted once, and be there once."""
    name, corner, *columns = places.columns()
    found = name << 32 | corner
    by_wanted, by_found = np.argsort(wanted), np.argsort(found)
    if metadata.damage:
        by_found = by_found[~np.isin(name[by_found], [places.names[name] for name in metadata.damage])]
    ordered, found = wanted[by_wanted], found[by_found]
    if len(_repeated(found)) or not np.array_equal(ordered, found):
        odd = _repeated(found), wanted[~np.isin(wanted, found)], _repeated(ordered), found[~np.isin(found, wanted)]
        raise _contradiction(metadata, list(places.names)[np.concatenate(odd)[0] >> 32])
    rows = np.empty_like(by_found)
    rows[by_wanted] = by_found
    file, offset, length, transform = (column[rows] for column in columns)
    return Items(list(places.files), file, offset, length, transform, list(places.transforms))


def _repeated(ordered: Column) -> Column:
    return ordered[np.flatnonzero(np.diff(ordered) == 0)]


def _overlapping(items: Items, bare_sizes: Column) -> int | None:
    """A row whose item runs into another.

    A damaged offset or file name may lead to another shard of the same shape, whose checksum is in order. But the
    items of a safetensors file all have one offset, and are known by their bare size.
    """
    rows = np.flatnonzero((items.length != bare_sizes) | (items.transform != 0))
    rows = rows[np.lexsort((items.length[rows], items.offset[rows], items.file[rows]))]
    runs_on = (np.diff(items.file[rows]) == 0) & (items.length[rows[:-1]] > np.diff(items.offset[rows]))
    return int(rows[runs_on.argmax()]) if runs_on.any() else None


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
