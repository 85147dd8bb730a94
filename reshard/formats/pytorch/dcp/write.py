"""Writes a DCP checkpoint that plain ``dcp.load`` takes: a file for each rank, and the ``.metadata`` last."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath, IntKey, flat_name
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import FilePart, Sink, SlotBoxes, SlotTable, slot_boxes
from reshard.errors import ReshardError, warn
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions
from reshard.formats.pytorch.dcp.exact import exact_fields
from reshard.formats.pytorch.dcp.metadata import METADATA, Items, TensorEntry
from reshard.formats.pytorch.dcp.metadata_write import dump_metadata
from reshard.formats.pytorch.for_torch import values_for_all_ranks
from reshard.formats.pytorch.saved.archive_writer import ArchiveWriter, shard_layout, whole_frame
from reshard.formats.pytorch.tied_names import with_tied_names
from reshard.sharding.box import Box, Shape
from reshard.sharding.specs import ShardingSpec
from reshard.storage.ranges import Column
from reshard.text import some


def write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    checkpoint = with_tied_names(checkpoint)
    entries, paths, blurred = _as_dcp_flattens(checkpoint, values_for_all_ranks(checkpoint, "DCP"))
    sink = write_entries(entries, {"planner_data": paths, **exact_fields(checkpoint, blurred)})
    return replace(sink, documents=lambda: (*asset_documents(checkpoint), *sink.documents()))


def write_entries(entries: Mapping[str, object], fields: Mapping[str, object] | None = None) -> Sink:
    """Lazy tensors, each cut by its spec, and other values, under exactly these names.

    ``fields`` adds to the attributes of the ``Metadata`` object, which is the sink's only document.
    """
    writer = ArchiveWriter({name: entry for name, entry in entries.items() if isinstance(entry, Tensor)})
    tensors: dict[str, TensorEntry] = {}
    objects: dict[str, int] = {}
    layouts, rows, count = cache(partial(_shards, writer.slots)), [np.zeros((3, 0), np.int64)], 0
    ends = np.zeros(1, np.int64)  # of the files
    for name, entry in entries.items():
        if isinstance(entry, Tensor):
            shards = layouts(entry.spec, entry.shape, entry.dtype)
            ends = np.append(ends, np.zeros(max(len(writer.slots.files) - len(ends), 0), np.int64))
            offsets = ends[shards.files] + shards.before
            np.add.at(ends, shards.files, shards.lengths)
            writer.slots.add(name, entry, shards.over, shards.files, offsets + shards.heads, shards.frames)
            for position, key, archive in shards.empty:
                writer.headers.append(FilePart(key, int(offsets[position]), archive))
            tensors[name] = TensorEntry(entry.shape, entry.dtype, shards.boxes, count)
            rows.append(np.array([shards.files, offsets, shards.lengths]))
            count += len(offsets)
    writer.sizes |= zip(writer.slots.files, ends.tolist(), strict=False)
    for name, entry in entries.items():
        if not isinstance(entry, Tensor):
            objects[name] = count + len(objects)
            rows.append(np.array([[writer.slots.file(_file(0)), *writer.add(_file(0), entry)]]).T)

    file, offset, length = np.concatenate(rows, axis=1)
    items = Items(list(writer.slots.files), file, offset, length, np.zeros_like(file))
    pickled = dump_metadata(tensors, objects, items, fields or {})
    return writer.sink(lambda: [(METADATA, pickled)])


def _file(rank: int) -> str:
    return f"__{rank}_0.distcp"


class _Shards(NamedTuple):
    """The archives of all tensors that are shaped and cut alike."""

    boxes: tuple[Box, ...]
    over: SlotBoxes
    files: Column
    before: Column  # the bytes of the same tensor's earlier archives in the same file
    lengths: Column
    heads: Column
    frames: Column
    empty: list[tuple[int, str, bytes]]  # the position, file and whole archive of each box with no elements


def _shards(slots: SlotTable, spec: ShardingSpec, shape: Shape, dtype: DType) -> _Shards:
    """Each box once, with the first rank that holds it. DCP finds a shard by its offset, so no two may share one."""
    by_offset: dict[Shape, tuple[Box, int]] = {}
    for shard in spec.split(shape):
        box, taken = shard.box, by_offset.get(shard.shard_offsets)
        if box.fits(shape) and (taken is None or (box.numel and not taken[0].numel)):
            by_offset[box.offsets] = box, shard.rank or 0
    writers = list(by_offset.values()) or [(Box.whole(shape), 0)]
    rows, empty, filled = [], [], Counter[int]()
    for position, (box, rank) in enumerate(writers):
        layout = shard_layout(box.lengths, dtype)
        frame = whole_frame(layout)
        rows.append((slots.file(_file(rank)), filled[rank], layout.size, len(frame.head), slots.frame(frame)))
        filled[rank] += layout.size
        if not box.numel:
            empty.append((position, _file(rank), layout.filled([b""])))
    boxes = tuple(box for box, _ in writers)
    files, before, lengths, heads, frames = np.array(rows, np.int64).T
    return _Shards(boxes, slot_boxes(shape, boxes), files, before, lengths, heads, frames, empty)


def _as_dcp_flattens(
    checkpoint: Checkpoint, values: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, EntryPath], dict[str, object]]:
    """The entries and their paths, as a job's ``dcp.load`` will look for them, and the values that this blurs.

    It opens every dict of the job's state. But if it finds just one stored whole, it takes the checkpoint for one of
    torch 2.3, which stores whole each dict without tensors. So the entries must follow one rule or the other.
    """
    found: list[tuple[EntryPath, object]] = [(checkpoint.path(name), t) for name, t in checkpoint.tensors.items()]
    with_tensors = {path[:length] for path, _ in found for length in range(len(path))}
    objects = [(checkpoint.path(name), value) for name, value in values.items()]
    blurred = {}
    if all(len(path) == 1 or path[:-1] in with_tensors for path, _ in objects):
        found += objects
    else:
        opened = [inner for path, value in objects for inner in _opened(path, value)]
        found += [(path, value) for path, value in opened if not isinstance(value, Mapping)]
        blurred = {name: value for name, value in values.items() if _is_blurred(value)}
        if empty := [flat_name(path) for path, value in opened if isinstance(value, Mapping)]:
            warn(f"Left out empty dicts, as DCP itself does: {some(empty, 40)}. To keep them, convert to zarr.")

    entries: dict[str, object] = {}
    paths: dict[str, EntryPath] = {}
    for path, value in found:
        name = flat_name(path)
        if name in entries:
            raise ReshardError(f"DCP would call two entries {name!r}. Rename or exclude one of them.")
        entries[name] = value
        paths[name] = (str(path[0]), *(str(key) if isinstance(key, IntKey) else key for key in path[1:]))
    return entries, paths, blurred


def _is_blurred(value: object) -> bool:
    """Whether opening it loses an empty dict, or a key that is no text."""
    if isinstance(value, Mapping):
        return not value or any(type(key) is not str or _is_blurred(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_is_blurred, value))


def _opens(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Mapping | TensorValue) or _opens(item) for item in value)
    return isinstance(value, Mapping) and bool(value)


def _opened(path: EntryPath, value: Any) -> Iterator[tuple[EntryPath, object]]:
    if not _opens(value):
        yield path, in_memory(value.array) if isinstance(value, TensorValue) else value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _opened((*path, position), item)
    else:
        for key, item in value.items():
            yield from _opened((*path, str(key)), item)
