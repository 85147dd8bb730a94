"""Tells Megatron's three formats apart. A distributed checkpoint names its backend in ``metadata.json``."""

from dataclasses import replace
from functools import partial

import msgspec

from reshard.checkpoint.checkpoint import RUN_CONFIG, Checkpoint
from reshard.errors import ReshardError, parsing
from reshard.formats.assets import find_assets
from reshard.formats.base import Source
from reshard.formats.last_files import unfinished
from reshard.formats.megatron.common import with_common_state
from reshard.formats.megatron.files import BACKEND_FILE, COMMON_OBJECT, legacy_folder
from reshard.formats.megatron.legacy import read_legacy
from reshard.formats.megatron.read_optimizer import with_named_optimizer
from reshard.formats.megatron.zarr_backend import read_zarr_backend
from reshard.formats.pytorch.dcp import format as dcp
from reshard.formats.pytorch.dcp.index import ItemIndex
from reshard.formats.pytorch.dcp.metadata import read_metadata
from reshard.formats.pytorch.saved.tensors import as_shape
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder

_FORMAT = "megatron"
_TRUE_SHAPE = "nd_reformulated_orig_global_shape"
_RUN_FILES = (RUN_CONFIG, "train_state.pt")  # that newer training scripts keep beside the state
_MANIFEST = "integrity.json"  # hashes of these very files, and so false in any other checkpoint


class _Backend(msgspec.Struct):
    sharded_backend: str
    sharded_backend_version: int = 1


def read(source: Source) -> Checkpoint:
    legacy = legacy_folder(source)
    folder = legacy or source.folder
    checkpoint = read_legacy(folder, _FORMAT) if legacy else _read_distributed(folder)
    assets = {key: asset for key, asset in find_assets(folder).items() if key != _MANIFEST}
    assets |= {key: partial(Extent.whole, folder.file(key)) for key in _RUN_FILES if key in folder.files}
    return replace(checkpoint, assets=assets)


def _read_distributed(folder: Folder) -> Checkpoint:
    if BACKEND_FILE not in folder.files:
        raise unfinished(folder, BACKEND_FILE)
    blob = folder.file(BACKEND_FILE)
    with parsing(blob.name, "the description of a Megatron checkpoint"):
        backend = msgspec.json.decode(blob.read(), type=_Backend)
    match backend:
        case _Backend("torch_dist", 1):
            return _read_torch_dist(folder)
        case _Backend("zarr", 1):
            return with_named_optimizer(with_common_state(read_zarr_backend(folder, _FORMAT), folder, None), {})
    raise ReshardError(
        f"{folder} was saved by Megatron's backend {backend.sharded_backend!r}, version "
        f"{backend.sharded_backend_version}. Only version 1 of torch_dist and of zarr is supported. "
        "Have Megatron-LM save it again with --ckpt-format torch_dist."
    )


def _read_torch_dist(folder: Folder) -> Checkpoint:
    metadata = read_metadata(folder)
    row = metadata.objects.pop(COMMON_OBJECT, None)
    common = None if row is None else ItemIndex(folder, metadata.items).item(row)
    metadata.paths.clear()  # the keys are flat
    with parsing(metadata.file, "the metadata of a Megatron checkpoint"):
        notes = metadata.fields.get("mcore_data") or {}
        true_shapes = {key: as_shape(note[_TRUE_SHAPE]) for key, note in notes.items() if note.get(_TRUE_SHAPE)}
    checkpoint = with_common_state(dcp.from_metadata(folder, [metadata], _FORMAT), folder, common)
    return with_named_optimizer(checkpoint, true_shapes)
