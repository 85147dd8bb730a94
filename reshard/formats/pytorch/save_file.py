"""One torch.save file."""

from __future__ import annotations

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.engine.sink import Sink
from reshard.errors import warn
from reshard.formats.base import Format, Source, WriteOptions
from reshard.formats.downloads import finished_file
from reshard.formats.parts import or_lost, under
from reshard.formats.pytorch.for_torch import is_weights_only, values_for_all_ranks, with_numbered_state
from reshard.formats.pytorch.rank_files.rank_set import read_only_rank
from reshard.formats.pytorch.saved.archive import is_saved_file, load_saved
from reshard.formats.pytorch.saved.archive_writer import ArchiveWriter
from reshard.formats.pytorch.saved.entries import OneRankError, as_checkpoint, nested, with_notes
from reshard.formats.pytorch.tied_names import with_tied_names
from reshard.storage.blob import Blob
from reshard.text import some


def read_file(blob: Blob) -> Checkpoint:
    """Refuses a file that holds only one rank's shards."""
    root = load_saved(blob)
    try:
        return as_checkpoint(root, FORMAT.name, blob.name)
    except OneRankError:
        return read_only_rank(blob, FORMAT.name)


def read_part(blob: Blob, key: str) -> Checkpoint:
    """One file of a larger checkpoint, with its entries under ``key``."""
    return or_lost(key, lambda: under(key, read_file(blob)))


def _detect(source: Source) -> bool:
    if source.file is None:
        return False
    return source.file.endswith((".pt", ".pth", ".ckpt")) or is_saved_file(source.folder.file(source.file))


def _read(source: Source) -> Checkpoint:
    assert source.file is not None
    return read_file(finished_file(source.folder, source.file))


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    checkpoint = with_numbered_state(with_tied_names(checkpoint))
    values = {**checkpoint.tensors, **values_for_all_ranks(checkpoint, "A torch.save file")}
    writer = ArchiveWriter(checkpoint.tensors)
    root = nested({checkpoint.path(name): values[name] for name in checkpoint.entries})
    writer.add("", with_notes(root, checkpoint.notes))
    if unsafe := [name for name in checkpoint.objects if not is_weights_only(values[name])]:
        warn(
            f"torch.load will need weights_only=False for this file, because of {some(unsafe)}. "
            "For a file that needs no trust, leave those entries out with --exclude."
        )
    return writer.sink()


FORMAT: Format = Format("torch", _detect, _read, _write, suffixes=(".pt", ".pth", ".bin"), one_file=True)
