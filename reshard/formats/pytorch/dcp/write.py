"""Writes a DCP checkpoint that plain ``dcp.load`` takes: a file for each rank, and the ``.metadata`` last."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.paths import EntryPath, IntKey, flat_name
from reshard.checkpoint.pieces import in_memory
from reshard.checkpoint.tensor import Tensor, WholeTensor
from reshard.errors import ReshardError, warn
from reshard.formats.assets import asset_documents
from reshard.formats.base import Sink, WriteOptions
from reshard.formats.pytorch.for_torch import values_for_all_ranks, with_implied_head
from reshard.formats.pytorch.pickles.inert import Global, Inert, Size
from reshard.formats.pytorch.pickles.repickle import dump_inert
from reshard.formats.pytorch.saved.archive_writer import ArchiveWriter, TensorPart
from reshard.sharding.box import Box, Shape
from reshard.text import some

METADATA = ".metadata"
_MODULE = "torch.distributed.checkpoint.metadata"
_INDEX, _CHUNK = Global(_MODULE, "MetadataIndex"), Global(_MODULE, "ChunkStorageMetadata")
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


def write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    checkpoint = with_implied_head(checkpoint)
    entries, paths = _as_dcp_flattens(checkpoint, values_for_all_ranks(checkpoint, "DCP"))
    sink = write_entries(entries, {"planner_data": paths})
    return replace(sink, documents=lambda: (*asset_documents(checkpoint), *sink.documents()))


def write_entries(entries: Mapping[str, object], fields: Mapping[str, object] | None = None) -> Sink:
    """Lazy tensors, each cut by its spec, and other values, under exactly these names.

    ``fields`` adds to the attributes of the ``Metadata`` object, which is the sink's only document.
    """
    writer = ArchiveWriter({name: entry for name, entry in entries.items() if isinstance(entry, Tensor)})
    described: dict[str, Inert] = {}
    places: dict[Inert, Inert] = {}
    size, properties = cache(Size), cache(_properties)  # the pickle repeats a shared node in a few bytes

    def add(rank: int, value: object, **index: object) -> None:
        key = f"__{rank}_0.distcp"
        offset, length = writer.add(key, value)
        place = {"relative_path": key, "offset": offset, "length": length}
        places[_INDEX.instance(index)] = _STORAGE_INFO.instance(place)

    @cache
    def chunk(box: Box) -> Inert:
        return _CHUNK.instance({"offsets": size(box.offsets), "sizes": size(box.lengths)})

    for name, entry in entries.items():
        if not isinstance(entry, Tensor):
            add(0, entry, fqn=name, index=None)
            described[name] = Global(_MODULE, "BytesStorageMetadata").instance(None)
            continue
        writers = _writers(entry)
        for position, (box, rank) in enumerate(writers):
            add(rank, TensorPart(entry, box), fqn=name, index=position, offset=size(box.offsets))
        chunks = [chunk(box) for box, _ in writers]
        state = {"properties": properties(entry.dtype), "size": size(entry.shape), "chunks": chunks}
        described[name] = Global(_MODULE, "TensorStorageMetadata").instance(state)

    # torch 2.3 has no StorageMeta, and later releases do without one.
    metadata = {"state_dict_metadata": described, "planner_data": None, "storage_data": places, "storage_meta": None}
    pickled = dump_inert(Global(_MODULE, "Metadata").instance({**metadata, "version": "1.0.0", **(fields or {})}))
    return writer.sink(lambda: [(METADATA, pickled)])


def _properties(dtype: DType) -> Inert:
    layout = Global("torch.serialization", "_get_layout")("torch.strided")
    contiguous = Global(_MODULE, "_MEM_FORMAT_ENCODING")(0)
    return Global(_MODULE, "TensorProperties").instance((Global("torch", dtype.name), layout, False, contiguous, False))


def _writers(tensor: Tensor) -> list[tuple[Box, int]]:
    """Each box once, with the first rank that holds it. DCP finds a shard by its offset, so no two may share one."""
    by_offset: dict[Shape, tuple[Box, int]] = {}
    for shard in tensor.spec.split(tensor.shape):
        box, taken = shard.box, by_offset.get(shard.shard_offsets)
        if box.fits(tensor.shape) and (taken is None or (box.numel and not taken[0].numel)):
            by_offset[box.offsets] = box, shard.rank or 0
    return list(by_offset.values()) or [(tensor.box, 0)]


def _as_dcp_flattens(
    checkpoint: Checkpoint, values: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, EntryPath]]:
    """The entries and their paths, as a job's ``dcp.load`` will look for them.

    It opens every dict of the job's state. But if it finds just one stored whole, it takes the checkpoint for one of
    torch 2.3, which stores whole each dict without tensors. So the entries must follow one rule or the other.
    """
    found: list[tuple[EntryPath, object]] = [(checkpoint.path(name), t) for name, t in checkpoint.tensors.items()]
    with_tensors = {path[:length] for path, _ in found for length in range(len(path))}
    objects = [(checkpoint.path(name), value) for name, value in values.items()]
    if all(len(path) == 1 or path[:-1] in with_tensors for path, _ in objects):
        found += objects
    else:
        opened = [inner for path, value in objects for inner in _opened(path, value)]
        found += [(path, value) for path, value in opened if not isinstance(value, Mapping)]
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
    return entries, paths


def _as_lazy(value: TensorValue) -> Tensor:
    return WholeTensor(
        "in an object entry", value.array.shape, dtype_named(value.array.dtype), lambda: in_memory(value.array)
    )


def _opens(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Mapping | TensorValue) or _opens(item) for item in value)
    return isinstance(value, Mapping) and bool(value)


def _opened(path: EntryPath, value: Any) -> Iterator[tuple[EntryPath, object]]:
    if not _opens(value):
        yield path, _as_lazy(value) if isinstance(value, TensorValue) else value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _opened((*path, position), item)
    else:
        for key, item in value.items():
            yield from _opened((*path, str(key)), item)
