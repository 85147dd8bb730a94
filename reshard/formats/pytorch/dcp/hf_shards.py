"""What DCP's Hugging Face writer leaves with ``save_distributed=True``: safetensors files of each rank's shards.

They record each shard's offset, but neither the tensors' shapes nor the number of ranks.
"""

from __future__ import annotations

import re
from functools import partial
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Value, as_entries
from reshard.checkpoint.stored import ShardedTensor, StoredShard, WholeTensor
from reshard.errors import DamagedError, ReshardError, damaged, warn
from reshard.formats import hf, safetensors
from reshard.formats.assets import find_assets
from reshard.formats.base import Format, Source
from reshard.formats.pytorch.saved.archive import ZIP_MAGIC
from reshard.sharding.box import Box
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder
from reshard.text import natural_order

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_AFTER_VALUES = re.compile(rb'PK\x05\x06.{18}(?=.{4}\0{4}\{")', re.DOTALL)  # the end of a zip, before a header
_MAX_VALUE_BYTES = 16 << 20


class _Shard(NamedTuple):
    rank: int
    box: Box
    stored: WholeTensor


def _detect(source: Source) -> bool:
    if source.file:
        return bool(_FILE.fullmatch(source.file))
    return any(map(_FILE.fullmatch, source.folder.files)) and not hf.main_files(source.folder)


def _read(source: Source) -> Checkpoint:
    folder = source.folder
    files = [match for match in map(_FILE.fullmatch, folder.files) if match]
    if len({match[3] for match in files}) > 1:
        raise ReshardError(f"{folder} holds the shard files of several saves. Move each save into a folder of its own.")
    shards: dict[str, list[_Shard]] = {}
    damage: dict[str, DamagedError] = {}
    for match in files:
        blob = folder.file(match[0])
        content = safetensors.read_file(blob, _header_start(blob))
        damage |= content.unsupported
        for name, stored in content.tensors.items():
            offsets = (content.shard_offsets or {}).get(name)
            if offsets is None or len(offsets) != len(stored.shape) or not int(match[1]):
                raise damaged(blob.name, f"does not say where its shard of tensor {name!r} lies")
            shards.setdefault(name, []).append(_Shard(int(match[1]) - 1, Box(offsets, stored.shape), stored))
    _check_complete(folder, files, shards)

    values: dict[str, Value] = {**damage}
    for name in sorted(shards.keys() - damage.keys(), key=natural_order):
        found = shards[name]
        if len({(len(shard.box.offsets), shard.stored.dtype) for shard in found}) > 1:
            values[name] = damaged(folder, f"has shards of tensor {name!r} that differ in dtype or number of dims")
            continue
        shape = tuple(map(max, zip(*(shard.box.stops for shard in found), strict=True)))
        stored_shards = [StoredShard(s.box, f"rank:{s.rank}/cpu", partial(s.stored.locate, 0)) for s in found]
        values[name] = ShardedTensor(name, shape, found[0].stored.dtype, stored_shards)
    return Checkpoint(FORMAT.name, str(folder), as_entries(values), find_assets(folder))


def _header_start(blob: Blob) -> int:
    """The writer puts values other than tensors in front of the header, as torch.save archives."""
    if blob.size < len(ZIP_MAGIC) or blob.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return 0
    end = _AFTER_VALUES.search(blob.read(0, min(blob.size, _MAX_VALUE_BYTES)))
    if end is None:
        raise damaged(blob.name, "is not a safetensors file")
    warn(
        f"Left out the values at the start of {blob.name} that are no tensors: its writer did not record their names. "
        "To keep them, save with DCP's default writer."
    )
    return end.end()


def _check_complete(folder: Folder, files: list[re.Match[str]], shards: dict[str, list[_Shard]]) -> None:
    """The loss of an inner rank's file leaves a hole. The loss of the last rank's only makes the tensors shorter."""
    present = {(int(match[1]) - 1, int(match[2])) for match in files}
    last, total = max(rank for rank, _ in present), int(files[0][3])
    if not last:
        raise DamagedError(
            f"{folder} has only the first rank's shard files, and they do not say how many ranks there were. Add the "
            "files of the other ranks. If the job had one rank, drop 'shard-00001-' from the names and read each file."
        )
    all_ranks_write = any(len(found) > last for found in shards.values())
    for number in range(1, total + 1):
        writers = {rank for rank, other in present if other == number}
        if not writers or (all_ranks_write and writers == set(range(last))):
            name = f"shard-{last + 1:05}-model-{number:05}-of-{total:05}.safetensors"
            raise damaged(folder.file(name).name, "is missing")
    warn(
        f"{folder} has the shards of {last + 1} ranks, but does not record how many there were. If the job had more, "
        "the tensors are cut short: add the missing files."
    )


FORMAT: Format = Format("dcp-hf", _detect, _read, own_files=r"shard-.*\.safetensors")
