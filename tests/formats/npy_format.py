"""An example of a whole format: a folder of NumPy's ``.npy`` files, one for each tensor.

Each is a header, and then the elements. test_new_format.py registers it, as another package would.
"""

import io
from dataclasses import replace
from functools import partial

from numpy.lib import format as npy

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.stored import WholeTensor
from reshard.checkpoint.tensor import Tensor
from reshard.engine.sink import FilePart, Sink, SlotTable
from reshard.errors import ReshardError, parsing
from reshard.formats.assets import asset_documents, find_assets
from reshard.formats.base import Format, Source, WriteOptions, warn_of_dropped_objects
from reshard.formats.entries import Entries
from reshard.formats.unsupported import UnsupportedError
from reshard.storage.blob import Blob, BlobFile, Extent


def _detect(source: Source) -> bool:
    return source.file is None and any(key.endswith(".npy") for key in source.folder.files)


def _read(source: Source) -> Checkpoint:
    folder, entries = source.folder, Entries(FORMAT.name, str(source))
    for key in folder.files:
        if key.endswith(".npy"):
            entries.add_tensor((key.removesuffix(".npy"),), partial(_open, folder.file(key)))
    return replace(entries.checkpoint(), assets=find_assets(folder))


def _open(blob: Blob, name: str) -> Tensor:
    """Says where the elements lie, and reads none of them."""
    with parsing(blob.name, "a .npy file"):
        file = BlobFile(blob, 0, blob.size)
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, found = read_header(file)
    if is_column_major or not found.isnative or found.name not in DTYPES:
        problem = "is column-major" if is_column_major else f"has the dtype {found.str}"
        raise UnsupportedError(f"{blob.name} {problem}. Leave it out with --exclude.", blob.name)
    dtype, elements = DTYPES[found.name], Extent(blob, file.tell(), blob.size - file.tell())
    return WholeTensor(name, shape, dtype, partial(StoredArray, elements, dtype, shape))


def _write(checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    """Says where the elements go, and writes nothing."""
    warn_of_dropped_objects(checkpoint, FORMAT.name)
    slots, sizes, headers = SlotTable(), {}, []
    for name, tensor in checkpoint.tensors.items():
        if "/" in name:
            raise ReshardError(f"{name!r} is no file name. Change it with --rename.")
        if tensor.dtype.numpy.isbuiltin != 1:
            raise ReshardError(f"npy cannot hold the {tensor.dtype} tensor {name!r}. Use --dtype fp32, or --exclude.")
        key, header = f"{name}.npy", io.BytesIO()
        fields = {"descr": tensor.dtype.numpy.str, "fortran_order": False, "shape": tensor.shape}
        npy.write_array_header_1_0(header, fields)
        headers.append(FilePart(key, 0, header.getvalue()))
        slots.add_whole(name, tensor, key, header.tell())
        sizes[key] = header.tell() + tensor.nbytes
    return Sink(slots, sizes, headers, documents=partial(asset_documents, checkpoint))


FORMAT: Format = Format("npy", _detect, _read, _write, suffixes=(".npys",), own_files=r".*\.npy")
