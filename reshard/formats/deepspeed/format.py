"""DeepSpeed: ZeRO stages 1 to 3, with any parallelism, and universal checkpoints are read, and universal ones written.

The readers and the writer load on demand, as every command asks ``detect``.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.engine.sink import Sink
from reshard.errors import ReshardError
from reshard.formats.assets import find_assets
from reshard.formats.base import Format, Source, WriteOptions
from reshard.formats.deepspeed.files import (
    FORMAT_NAME,
    RANK_FILE,
    READ,
    UNIVERSAL_POINTER,
    is_tag_folder,
    is_universal,
    refusal,
)
from reshard.formats.run_folders import pointer_text
from reshard.storage.folder import Folder

if TYPE_CHECKING:
    from reshard.sharding.rulebook import Rulebook


def _only_tag(folder: Folder) -> Folder | None:
    """A folder with one universal checkpoint, as we write it, is that checkpoint. One with several is a run."""
    if UNIVERSAL_POINTER not in folder.files or "latest" in folder.files:
        return None
    tags = [tag for tag in map(folder.folder, folder.folders) if is_tag_folder(tag)]
    return tags[0] if [tag.name for tag in tags] == [pointer_text(folder.file(UNIVERSAL_POINTER))] else None


def _detect(source: Source) -> bool:
    if source.file:
        return RANK_FILE.fullmatch(source.file) is not None
    return is_tag_folder(source.folder) or _only_tag(source.folder) is not None


def read(source: Source, book: Rulebook | None = None) -> Checkpoint:
    """``book`` says how tensor parallelism has cut the parameters."""
    from reshard.formats.deepspeed.universal import read_universal
    from reshard.formats.deepspeed.zero import ZeroRanks

    if source.file:
        raise ReshardError(
            f"{source} holds only one rank's part of a ZeRO checkpoint. Give its folder, {source.folder}."
        )
    folder = _only_tag(source.folder) or source.folder
    if "offloaded_tensors" in folder.folders:
        raise refusal(folder, "with NVMe offload")
    # Trainers keep the config and tokenizer beside the pointer, one folder further out.
    run = folder.parent
    in_run = any(pointer in run.files for pointer in ("latest", UNIVERSAL_POINTER))
    assets = (find_assets(run) if in_run else {}) | find_assets(folder)
    if is_universal(folder):
        checkpoint = read_universal(folder)
    elif (first := ZeroRanks.first(folder)).model.is_parallel or book:
        from reshard.formats.deepspeed.parallel import read_parallel

        checkpoint = read_parallel(folder, first, book, Checkpoint(FORMAT_NAME, str(folder), {}, assets).config)
    else:
        checkpoint = first.checkpoint()
    return replace(checkpoint, location=str(source), assets=assets)


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    from reshard.formats.deepspeed.write import write_universal

    return write_universal(checkpoint, options)


FORMAT = Format(FORMAT_NAME, _detect, read, _write, reads=READ)
