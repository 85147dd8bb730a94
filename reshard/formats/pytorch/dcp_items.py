"""The items of a DCP checkpoint: whole torch.save archives, end to end in its ``.distcp`` files."""

from __future__ import annotations

from typing import NamedTuple

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.objects import Opaque
from reshard.checkpoint.pieces import Data
from reshard.checkpoint.tensor import check_stored_as
from reshard.errors import damaged, parsing
from reshard.formats.pytorch.archive import Archive
from reshard.formats.pytorch.tensors import SavedTensor, saved_tensor
from reshard.formats.pytorch.values import UnknownClassError, plain_value
from reshard.sharding.box import Shape
from reshard.storage.blob import Blob, Extent

_DESCRIPTOR_MAGIC = b"PK\x07\x08"  # follows a zip entry, and is followed by its CRC


class Item(NamedTuple):
    blob: Blob
    offset: int
    length: int


class _Template(NamedTuple):
    """What the archives of all like shards have in common."""

    head: bytes  # everything before the elements, the pickle included
    tensor: SavedTensor
    storage_size: int


class ItemReader:
    """Locates shards. Most archives repeat an earlier one up to their elements, and need not be parsed again."""

    def __init__(self) -> None:
        self._templates: dict[tuple[Shape, DType, int], _Template] = {}

    def shard(self, item: Item, shape: Shape, dtype: DType) -> Data:
        blob, offset, length = item
        template = self._templates.get((shape, dtype, length))
        if template and blob.read(offset, len(template.head)) == template.head:
            start = offset + len(template.head)
            descriptor = blob.read(start + template.storage_size, 8)
            if descriptor.startswith(_DESCRIPTOR_MAGIC):
                crc = int.from_bytes(descriptor[4:], "little")
                return template.tensor.data(Extent(blob, start, template.storage_size, (crc,)))

        archive = Archive(*item)
        with parsing(blob.name, "a DCP data file"):
            tensor = saved_tensor(archive.load())
        if tensor is None:
            raise damaged(blob.name, f"holds no dense tensor at byte {offset:,}")
        check_stored_as(blob.name, (shape, dtype), (tensor.shape, tensor.dtype))
        storage = archive.storage(tensor.key)
        if archive.has_checksums and archive.entry("data.pkl").start < storage.start:
            self._templates[shape, dtype, length] = _Template(
                blob.read(offset, storage.start - offset), tensor, storage.size
            )
        return tensor.data(storage)


def read_value(item: Item) -> object:
    archive = Archive(*item)
    with parsing(item.blob.name, "a DCP data file"):
        try:
            return plain_value(archive.load(), archive.storage)
        except UnknownClassError as unknown:
            return Opaque(str(unknown), item.blob.read(item.offset, item.length))
