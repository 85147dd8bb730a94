"""The items of a DCP checkpoint: whole torch.save archives, end to end in its ``.distcp`` files."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.tensor import Tensor, check_stored_as
from reshard.errors import ReshardError, damaged, parsing
from reshard.formats import safetensors
from reshard.formats.compression.decoded import Decoded
from reshard.formats.compression.decoders import Zstd, decode_all, decode_start
from reshard.formats.downloads import refuse_placeholder
from reshard.formats.pytorch.pickles.unpickle import MAX_UNBOUNDED_BYTES, load_inert_at
from reshard.formats.pytorch.saved.archive import LOCAL_HEADER, ZIP_MAGIC, Archive, Storages
from reshard.formats.pytorch.saved.tensors import SavedTensor, saved_tensor, wrapper_subclass
from reshard.formats.pytorch.saved.values import entry_value
from reshard.formats.pytorch.saved.zip_layout import DESCRIPTOR_MAGIC
from reshard.formats.unsupported import UnsupportedError
from reshard.sharding.box import Box, Shape
from reshard.storage.blob import Blob, Extent, Memory

_ZSTD = "stream.zstd/1"
_EXPECTED = "a DCP data file"
_MAX_HEAD = 16 << 10  # of a tensor's archive, before its elements


class Item(NamedTuple):
    blob: Blob
    offset: int
    length: int
    transforms: tuple[str, ...] = ()

    @property
    def is_zstd(self) -> bool:
        if self.transforms not in ((), (_ZSTD,)):
            raise ReshardError(
                f"{self.blob.name} went through the DCP extensions {list(self.transforms)}, of which only {_ZSTD} is "
                "known. Load it with torch and those extensions, and save it without them."
            )
        return bool(self.transforms)

    @property
    def extent(self) -> Extent:
        if self.offset + self.length > self.blob.size:
            refuse_placeholder(self.blob)
        return Extent(self.blob, self.offset, self.length)

    def load(self) -> Any:
        """The value that an item holds, inert."""
        extent = self.extent
        if self.is_zstd:
            return Archive(decode_all(extent, Zstd, MAX_UNBOUNDED_BYTES)).load()
        return Archive(self.blob, self.offset, self.length).load()

    def value(self) -> object:
        return entry_value(self.load(), self.blob.name)


class ArchiveTemplate:
    """What the archives of all like shards have in common."""

    def __init__(self, head: bytes, tensor: SavedTensor, storage: Extent, has_checksums: bool) -> None:
        self.head = head  # everything before the elements, the pickle included
        self.storage_size, self._tensor = storage.size, tensor
        self.has_checksum = has_checksums and storage.size > 0
        data = tensor.data(storage)
        self.is_plain = isinstance(data, StoredArray) and data.is_row_major and data.nbytes == storage.size

    def data(self, blob: Blob, start: int, *, streamed: bool = False) -> Tensor:
        """The elements of a like shard, whose storage starts at this byte."""
        end = start + self.storage_size
        crcs = () if not self.has_checksum else _FollowingCrc(blob, end) if streamed else (_crc_at(blob, end),)
        return self._tensor.data(Extent(blob, start, self.storage_size, crcs))


class _FollowingCrc(Sequence[int]):
    """The CRC that follows an entry of a compressed zip. It is read when the entry has been, in the same pass."""

    __slots__ = ("_blob", "_crcs", "_offset")

    def __init__(self, blob: Blob, offset: int) -> None:
        self._blob, self._offset = blob, offset
        self._crcs: tuple[int, ...] = ()

    def __len__(self) -> int:
        return 1

    def __getitem__(self, number: Any) -> Any:
        self._crcs = self._crcs or (_crc_at(self._blob, self._offset),)
        return self._crcs[number]


def _crc_at(blob: Blob, offset: int) -> int:
    descriptor = blob.read(offset, 8)
    if not descriptor.startswith(DESCRIPTOR_MAGIC):
        raise damaged(blob.name, "has a zip entry that does not end where its tensor does")
    return int.from_bytes(descriptor[4:], "little")


class ItemReader:
    """Locates shards. Most archives repeat an earlier one up to their elements, and need not be parsed again."""

    def __init__(self) -> None:
        self._templates: dict[tuple[Shape, DType, int | None], ArchiveTemplate] = {}
        self._bodies: dict[tuple[Blob, int], safetensors.SafetensorsFile] = {}

    def shard(self, name: str, item: Item, box: Box, dtype: DType) -> Tensor:
        blob, offset, _, transforms = item
        if transforms and item.is_zstd:
            return self._compressed(item, box.lengths, dtype)
        if template := self._known(item, box.lengths, dtype):
            return template.data(blob, offset + len(template.head))
        _ = item.extent  # which refuses a file that is too short
        if _is_in_safetensors(item, box, dtype) and blob.read(offset, min(4, blob.size - offset)) != ZIP_MAGIC:
            return self._from_safetensors(name, item, box, dtype)
        return self._parsed(item, box.lengths, dtype)[0]

    def template(self, item: Item, shape: Shape, dtype: DType) -> ArchiveTemplate | None:
        """The one that an uncompressed archive follows, if it follows any."""
        with suppress(ReshardError):  # whoever reads it will hear of that
            return self._known(item, shape, dtype) or self._parsed(item, shape, dtype)[1]
        return None

    def _known(self, item: Item, shape: Shape, dtype: DType) -> ArchiveTemplate | None:
        (blob, offset, length, _), template = item, self._templates.get((shape, dtype, item.length))
        same = template and blob.size >= offset + length and blob.read(offset, len(template.head)) == template.head
        return template if same else None

    def _parsed(self, item: Item, shape: Shape, dtype: DType) -> tuple[Tensor, ArchiveTemplate | None]:
        blob, offset, length, _ = item
        archive = Archive(blob, offset, length)
        tensor = _checked_tensor(archive.load(), item, shape, dtype)
        storage, template = tensor.storage.locate(), None
        if storage.blob is blob and archive.entry("data.pkl").start < storage.start <= offset + _MAX_HEAD:
            followed = blob.read(storage.start + storage.size, 4) == DESCRIPTOR_MAGIC
            if followed or not storage.crcs:
                head = blob.read(offset, storage.start - offset)
                template = ArchiveTemplate(head, tensor, storage, archive.has_checksums)
                self._templates[shape, dtype, length] = template
        return tensor.data(storage), template

    def _compressed(self, item: Item, shape: Shape, dtype: DType) -> Tensor:
        """The zip's directory lies at the end of the stream, so the archive is read from its local headers."""
        template = self._templates.get((shape, dtype, None))
        if not template or decode_start(item.extent, Zstd, len(template.head)) != template.head:
            start = decode_start(item.extent, Zstd, _MAX_HEAD)
            with parsing(item.blob.name, _EXPECTED):
                template = self._templates[shape, dtype, None] = _parse_head(start, item, shape, dtype)
        size = template.storage_size + 8 * template.has_checksum
        return template.data(Decoded(item.extent, Zstd, size, skip=len(template.head)), 0, streamed=True)

    def _from_safetensors(self, name: str, item: Item, box: Box, dtype: DType) -> Tensor:
        key = item.blob, item.offset
        if key not in self._bodies:
            self._bodies[key] = safetensors.read_file(*key)
        body = self._bodies[key]
        # If a rank has two shards of one tensor, torch's writer silently keeps only the last.
        if name not in body.tensors or (body.shard_offsets or {}).get(name, box.offsets) != box.offsets:
            raise damaged(item.blob.name, "lacks that shard, which torch's safetensors writer may have dropped")
        tensor = body.tensors[name]
        check_stored_as(item.blob.name, (box.lengths, dtype), (tensor.shape, tensor.dtype))
        return tensor.locate(0)


def _is_in_safetensors(item: Item, box: Box, dtype: DType) -> bool:
    """The metadata does not name that format. But it then gives each tensor of a file one offset, and its bare size."""
    return item.length == prod(box.lengths) * dtype.itemsize and not item.transforms


def _checked_tensor(node: object, item: Item, shape: Shape, dtype: DType) -> SavedTensor:
    with parsing(item.blob.name, _EXPECTED):
        tensor = saved_tensor(node)
    if tensor is None and (subclass := wrapper_subclass(node)):
        raise UnsupportedError(
            f"{item.blob.name} holds it as a {subclass[0]}, which only that class can read. Leave it out with "
            "--exclude, or save it again without compression.",
            item.blob.name,
        )
    if tensor is None:
        raise damaged(item.blob.name, f"holds no dense tensor at byte {item.offset:,}")
    check_stored_as(item.blob.name, (shape, dtype), (tensor.shape, tensor.dtype))
    return tensor


def _entry_start(head: bytes, name: str) -> int:
    """Where a zip entry's bytes start, found by its name."""
    header = head.rindex(ZIP_MAGIC, 0, head.index(f"/{name}".encode()))
    _, name_length, extra_length = LOCAL_HEADER.unpack_from(head, header)
    return int(header + LOCAL_HEADER.size + name_length + extra_length)


def _parse_head(head: bytes, item: Item, shape: Shape, dtype: DType) -> ArchiveTemplate:
    memory, start = Memory(head, item.blob.name), _entry_start(head, "data.pkl")
    node, end = load_inert_at(memory, start, Storages(lambda key: item.extent))
    crc = _crc_at(memory, end)
    if crc not in (0, crc32(head[start:end])):
        raise damaged(item.blob.name, f"fails its checksum in the item at byte {item.offset:,}")
    if b"/byteorder" in head and not head.startswith(b"little", _entry_start(head, "byteorder")):
        raise damaged(item.blob.name, f"has an item at byte {item.offset:,} that is not little-endian")
    tensor = _checked_tensor(node, item, shape, dtype)
    if tensor.storage.nbytes > prod(shape) * dtype.itemsize:  # DCP copies such a view before it saves it
        raise damaged(item.blob.name, f"has an item at byte {item.offset:,} that unpacks to more than its tensor")
    head = head[: _entry_start(head, f"data/{tensor.storage.key}")]
    storage = Extent.whole(Decoded(item.extent, Zstd, tensor.storage.nbytes, skip=len(head)))
    return ArchiveTemplate(head, tensor, storage, crc != 0)
