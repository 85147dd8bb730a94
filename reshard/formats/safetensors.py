"""One safetensors file: the length of a JSON header, the header, then row-major tensors end to end."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import msgspec

from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.stored import WholeTensor
from reshard.checkpoint.tensor import MAX_DIMS, Tensor
from reshard.engine.sink import FilePart, Sink, SlotTable
from reshard.errors import DamagedError, InvalidError, ReshardError, damaged, parsing, warn
from reshard.formats.base import Format, Source, WriteOptions, warn_of_dropped_objects
from reshard.formats.downloads import finished_file, refuse_placeholder
from reshard.formats.unsupported import unsupported
from reshard.sharding.box import Shape
from reshard.storage.blob import Blob, Extent, Memory

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
_METADATA = "__metadata__"
METADATA_ASSET = "safetensors_metadata.json"  # how that travels through other formats: LoRA settings, for one
_SHARDING_INFO = "DCP_SHARDING_INFO"
_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


class _ShardInfo(msgspec.Struct):
    saved_offsets: Shape


@dataclass(frozen=True)
class SafetensorsFile:
    metadata: dict[str, str]
    tensors: dict[str, WholeTensor]
    shard_offsets: dict[str, Shape] | None  # where DCP wrote the file: each tensor is a shard that starts there
    unsupported: dict[str, DamagedError]

    def checkpoint(self, format: str, location: str) -> Checkpoint:
        return Checkpoint(format, location, as_entries({**self.tensors, **self.unsupported}))


def _dtype_and_shape(entry: _Entry) -> tuple[DType, Shape]:
    """The header counts the values of a packed type, and we count its elements."""
    dtype, shape = _BY_CODE.get(entry.dtype), entry.shape
    if dtype is None:
        raise InvalidError(f"The dtype {entry.dtype} is not supported.")
    if not dtype.is_packed:
        return dtype, shape
    if not shape or shape[-1] % dtype.values:
        raise InvalidError(f"The rows of its {entry.dtype} values, of shape {list(shape)}, end within a byte.")
    return dtype, (*shape[:-1], shape[-1] // dtype.values)


def read_file(blob: Blob, start: int = 0) -> SafetensorsFile:
    """The file that runs from ``start`` to the end of ``blob``. Of one cut short, the tensors before the cut open."""
    refuse_placeholder(blob)
    header_size = int.from_bytes(blob.read(start, 8), "little")
    if header_size > MAX_HEADER_BYTES:
        raise damaged(blob.name, f"is not a safetensors file: its header would have {header_size:,} bytes")
    with parsing(blob.name, "a safetensors file"):
        header = msgspec.json.decode(blob.read(start + 8, header_size), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop(_METADATA, b"null"), type=dict[str, str] | None) or {}
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
        shards = msgspec.json.decode(metadata.get(_SHARDING_INFO, "null"), type=dict[str, _ShardInfo] | None)

    body, end = start + 8 + header_size, 0
    readable: dict[str, tuple[DType, Shape]] = {}
    set_aside: dict[str, DamagedError] = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if len(entry.shape) > MAX_DIMS:
            raise damaged(blob.name, f"gives tensor {name!r} more than {MAX_DIMS} dims")
        try:
            dtype, shape = readable[name] = _dtype_and_shape(entry)
            expected = end, end + prod(shape) * dtype.itemsize
        except InvalidError as error:
            set_aside[name] = unsupported(name, error, blob.name)
            expected = end, max(end, entry.data_offsets[1])
        if entry.data_offsets != expected:
            raise damaged(blob.name, f"gives tensor {name!r} bytes that fit neither its shape nor its neighbours")
        end = expected[1]
    if blob.size > body + end:
        raise damaged(blob.name, f"has {blob.size - body - end:,} bytes that belong to no tensor")

    def locate(name: str) -> Tensor:
        first, last = entries[name].data_offsets
        return StoredArray(Extent(blob, body + first, last - first), *readable[name])

    tensors = {
        name: WholeTensor(name, readable[name][1], readable[name][0], partial(locate, name))
        for name in entries
        if name in readable
    }
    offsets = None if shards is None else {name: shard.saved_offsets for name, shard in shards.items()}
    return SafetensorsFile(metadata, tensors, offsets, set_aside)


def read_whole_tensors(blob: Blob) -> SafetensorsFile:
    """Like ``read_file``, but refuses a file that says that its tensors are shards."""
    content = read_file(blob)
    for name, offsets in (content.shard_offsets or {}).items():
        if any(offsets):
            raise DamagedError(
                f"{blob.name} holds only one rank's shard of tensor {name!r}. Give the folder with the files of all "
                "ranks, named like shard-00001-model-00001-of-00001.safetensors.",
                blob.name,
            )
    return content


def read_lone_file(blob: Blob) -> SafetensorsFile:
    """Like ``read_whole_tensors``, for a file that no index vouches for."""
    content = read_whole_tensors(blob)
    if content.shard_offsets is not None:
        warn(
            f"{blob.name} was written by DCP, which does not record whole shapes. If its job had several ranks, it "
            "holds only the first rank's shards: give the folder with the shard-* files of all ranks."
        )
    return content


@dataclass(frozen=True)
class FilePlan:
    header: bytes
    offsets: dict[str, int]  # of each tensor, from the start of the file
    size: int


def plan_file(tensors: Mapping[str, tuple[Shape, DType]], metadata: Mapping[str, str] | None = None) -> FilePlan:
    header: dict[str, object] = {_METADATA: {"format": "pt", **(metadata or {})}}
    starts, end = {}, 0
    # The widest types go first, so that each tensor is aligned for readers that map the file.
    for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].alignment):
        if dtype.safetensors is None or name == _METADATA or (dtype.is_packed and not shape):
            raise ReshardError(
                f"safetensors cannot hold the {dtype} tensor {name!r}. Leave it out, or convert to zarr."
            )
        starts[name], end = end, end + prod(shape) * dtype.itemsize
        counts = (*shape[:-1], shape[-1] * dtype.values) if dtype.is_packed else shape
        header[name] = {"dtype": dtype.safetensors, "shape": counts, "data_offsets": [starts[name], end]}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ReshardError(f"{len(tensors):,} tensors are too many for one safetensors file. Use --to hf, or zarr.")
    body = 8 + len(text)
    return FilePlan(
        len(text).to_bytes(8, "little") + text, {n: body + start for n, start in starts.items()}, body + end
    )


def write_files(files: Mapping[str, Mapping[str, Tensor]], metadata: Mapping[str, str] | None = None) -> Sink:
    """Whole tensors, in the files given for them."""
    slots, sizes, headers = SlotTable(), {}, []
    for key, tensors in files.items():
        plan = plan_file({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}, metadata)
        sizes[key] = plan.size
        headers.append(FilePart(key, 0, plan.header))
        for name, offset in plan.offsets.items():
            slots.add_whole(name, tensors[name], key, offset)
    return Sink(slots, sizes, headers)


def _detect(source: Source) -> bool:
    if source.file is None:
        return False
    blob = source.folder.file(source.file)
    return source.file.endswith(".safetensors") or (blob.size > 10 and blob.read(4, 6) == b'\0\0\0\0{"')


def _read(source: Source) -> Checkpoint:
    assert source.file is not None
    blob = finished_file(source.folder, source.file)
    content = read_lone_file(blob)
    checkpoint = content.checkpoint(FORMAT.name, blob.name)
    notes = {key: text for key, text in content.metadata.items() if key != "format" and not key.startswith("DCP_")}
    extent = Extent.whole(Memory(json.dumps(notes).encode(), METADATA_ASSET))
    return replace(checkpoint, assets={METADATA_ASSET: lambda: extent}) if notes else checkpoint


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    """A lone file has nothing to say that two names are tied, so each of them gets the values."""
    warn_of_dropped_objects(checkpoint, "safetensors")
    notes = checkpoint.assets.get(METADATA_ASSET)
    with parsing(METADATA_ASSET, "a JSON object of texts"):
        metadata = msgspec.json.decode(notes().read(), type=dict[str, str]) if notes else None
    return write_files({"": checkpoint.tensors}, metadata)


FORMAT: Format = Format("safetensors", _detect, _read, _write, suffixes=(".safetensors",), one_file=True)
