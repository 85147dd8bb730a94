"""The ``zarr`` backend: a folder for each key, with raw zarr v2 chunks or pickled objects in it, and no group."""

from functools import cache, partial

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError
from reshard.formats.entries import Entries
from reshard.formats.foreign_zarr.array import Store, ZarrTensor, file_in
from reshard.formats.foreign_zarr.metadata import V2_ARRAY, array_metadata, load_json
from reshard.formats.megatron.names import SHARDED_OBJECT
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.values import entry_value
from reshard.storage.blob import Blob
from reshard.storage.folder import Folder
from reshard.text import natural_order


def _open_array(folder: Folder, name: str) -> Tensor:
    """Each chunk is a rank's shard. Megatron writes all of them, so a missing one is never a fill value."""
    file = folder.file(V2_ARRAY).name
    metadata = array_metadata(load_json(folder, V2_ARRAY), file)
    if metadata.codecs or list(metadata.order) != sorted(metadata.order):
        raise ReshardError(
            f"{file} describes an array that is compressed, filtered, big-endian or column-major. "
            "Megatron writes none of these: use the checkpoint as Megatron saved it."
        )
    return ZarrTensor(name, metadata, Store(str(folder), partial(file_in, folder), missing_chunks="lost"), "")


def _read_object(blob: Blob) -> object:
    return entry_value([load_saved(blob)], blob.name)  # in a list, as torch_dist has it


def read_zarr_backend(folder: Folder, format_name: str) -> Checkpoint:
    entries = Entries(format_name, str(folder))
    for key in sorted(folder.folders, key=natural_order):
        if key.endswith(".sync"):  # locks that the ranks took to write parts of one chunk
            continue
        inner = folder.folder(key)
        files = {f"{key}/{file.removesuffix('.pt')}": file for file in inner.files}
        if objects := list(filter(SHARDED_OBJECT.fullmatch, files)):
            for name in objects:
                entries.add((name,), cache(partial(_read_object, inner.file(files[name]))))
        elif V2_ARRAY in inner.files or any(file[0].isdecimal() for file in inner.files):
            entries.add_tensor((key,), partial(_open_array, inner))
    return entries.checkpoint()
