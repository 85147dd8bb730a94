"""One torch.save file."""

from __future__ import annotations

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.formats.base import Format, Sink, Source, WriteOptions
from reshard.formats.pytorch.archive import is_saved_file, load_saved
from reshard.formats.pytorch.archive_writer import ArchiveWriter
from reshard.formats.pytorch.entries import as_checkpoint, nested
from reshard.formats.pytorch.for_torch import values_for_all_ranks, with_implied_head
from reshard.storage.blob import Blob


def read_file(blob: Blob) -> Checkpoint:
    return as_checkpoint(load_saved(blob), FORMAT.name, blob.name)


def _detect(source: Source) -> bool:
    return source.file is not None and is_saved_file(source.folder.file(source.file))


def _read(source: Source) -> Checkpoint:
    assert source.file is not None
    return read_file(source.folder.file(source.file))


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    checkpoint = with_implied_head(checkpoint)
    values = {**checkpoint.tensors, **values_for_all_ranks(checkpoint, "A torch.save file")}
    writer = ArchiveWriter(checkpoint.tensors)
    writer.add("", nested({checkpoint.path(name): value for name, value in values.items()}))
    return writer.sink()


FORMAT: Format = Format("torch", _detect, _read, _write, suffixes=(".pt", ".pth", ".bin"), one_file=True)
