"""PyTorch's distributed checkpoint (DCP): a pickled ``.metadata`` that says where each shard's item lies."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.notes import Notes
from reshard.checkpoint.paths import EntryPath
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, ReshardError, damaged
from reshard.formats.assets import find_assets
from reshard.formats.base import Format, Source
from reshard.formats.last_files import LastFile
from reshard.formats.megatron.files import BACKEND_FILE, COMMON_OBJECT
from reshard.formats.pytorch.dcp import write as dcp_write
from reshard.formats.pytorch.dcp.exact import ATTRIBUTE, made_exact
from reshard.formats.pytorch.dcp.index import DATA_FILE, DcpTensor, ItemIndex
from reshard.formats.pytorch.dcp.metadata import METADATA, Metadata, TensorEntry, read_metadata
from reshard.formats.pytorch.dcp.subclasses import as_pieces, subclass_names
from reshard.formats.pytorch.meta_file import META_FILE, with_meta
from reshard.formats.pytorch.per_rank import united_value
from reshard.pause import without_gc
from reshard.storage.folder import Folder
from reshard.text import natural_order

_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")


@without_gc()
def from_metadata(folder: Folder, parts: Sequence[Metadata], format: str = "dcp") -> Checkpoint:
    """The checkpoint of one metadata file, or of one for each rank."""
    entries: dict[str, list[tuple[TensorEntry, ItemIndex]]] = {}
    readers: dict[str, list[Callable[[], object]]] = {}
    paths: dict[str, EntryPath] = {}
    damage: dict[str, DamagedError] = {}
    subclasses: set[str] = set()
    for part in parts:
        index = ItemIndex(folder, part.items)
        subclasses.update(subclass_names(part, index))
        for name, entry in part.tensors.items():
            entries.setdefault(name, []).append((entry, index))
            if entries[name][0][0][:2] != entry[:2]:
                damage[name] = damaged(part.file, f"gives tensor {name!r} another shape or dtype than other ranks do")
        for name, row in part.objects.items():
            readers.setdefault(name, []).append(index.item(row).value)
        paths |= part.paths
        damage |= part.damage
    for name in entries.keys() & readers.keys():
        damage[name] = damaged(folder, f"has the entry {name!r} as a tensor on some ranks only")

    # DCP lists the entries by the rank that wrote them.
    dense = sorted(entries.keys() - damage.keys() - subclasses, key=_order)
    tensors: dict[str, Tensor] = {name: _united(name, entries[name]) for name in dense}
    exact = parts[0].fields.get(ATTRIBUTE)
    names = [name for name in (readers if exact else sorted(readers, key=_order)) if name not in damage]
    objects = {name: cache(partial(united_value, readers[name])) for name in names}
    found, notes = as_entries({**tensors, **objects, **damage}, paths), Notes()
    for name in sorted(subclasses - damage.keys(), key=_order):
        pieces, composite = as_pieces(paths.get(name, (name,)), entries[name])
        found |= pieces
        if composite:
            notes.composites[name] = composite
    checkpoint = Checkpoint(format, str(folder), found, find_assets(folder), stored_notes=notes)
    return made_exact(checkpoint, exact, parts[0].file) if exact else checkpoint


def _united(name: str, parts: Sequence[tuple[TensorEntry, ItemIndex]]) -> Tensor:
    """Ranks that each wrote their own metadata may each have a copy."""
    if len(parts) == 1:
        return DcpTensor(name, *parts[0])
    shards = [
        StoredShard(box, index.placement(row), partial(index.shard, name, row, box, entry.dtype))
        for entry, index in parts
        for row, box in enumerate(entry.boxes, entry.first)
    ]
    return ShardedTensor(name, *parts[0][0][:2], shards)


def _order(name: str) -> tuple[list[str | int], str]:
    return natural_order(name), name


def _detect(source: Source) -> bool:
    return any(name == METADATA or name.endswith(".distcp") or _RANK_METADATA.fullmatch(name) for name in source.files)


def _metadata_keys(source: Source) -> list[str]:
    files = source.folder.files
    ranks = [int(match[1]) for match in map(_RANK_METADATA.fullmatch, files) if match]
    if not ranks or source.file == METADATA:
        return [METADATA]
    if METADATA in files and not _RANK_METADATA.fullmatch(source.file or ""):
        raise ReshardError(
            f"{source.folder} has both a {METADATA} and one for each rank, so two saves went into it. Name the "
            f"metadata file of the later one: {METADATA} or __0{METADATA}."
        )
    ranks += [int(match[1]) for match in map(DATA_FILE.fullmatch, files) if match]
    return [f"__{rank}{METADATA}" for rank in range(min(max(ranks), len(files)) + 1)]


def _read(source: Source) -> Checkpoint:
    checkpoint = from_metadata(source.folder, [read_metadata(source.folder, key) for key in _metadata_keys(source)])
    if COMMON_OBJECT in checkpoint.objects:
        return replace(checkpoint, audit=partial(_MEGATRON_BACKEND.damage, source.folder, checkpoint.objects))
    return with_meta(checkpoint, source.folder)


def _is_by_lightning(folder: Folder, entries: Collection[str]) -> bool:
    return {name.partition(".")[0] for name in entries} == {"state_dict", "optimizer_0"}


# Until their last file is there, what these two save is plain DCP.
_MEGATRON_BACKEND = LastFile(
    (BACKEND_FILE,), lambda _, entries: COMMON_OBJECT in entries, binds_later_steps=lambda _: False
)
_LIGHTNING_META = LastFile((META_FILE,), _is_by_lightning)


FORMAT: Format = Format(
    "dcp",
    _detect,
    _read,
    dcp_write.write,
    sharded=True,
    own_files=r".*\.(distcp|metadata)",
    reads=r".*\.(distcp|metadata)|meta\.pt",
    last_files=(_MEGATRON_BACKEND, _LIGHTNING_META),
)
