"""Two checkpoints that differ only in their values, as tar leaves them: with equal names, sizes and times."""

import os
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import save_file

import reshard
from reshard.formats.native import write

NAMES = ["a", "b", "c", "e"]
SHAPE = (64, 256)


def tensors_of(value):
    return {name: torch.full(SHAPE, float(value)) for name in NAMES}


def values_in(tensors):
    return {float(value) for tensor in tensors for value in torch.as_tensor(tensor[...]).unique()}


def _converted(**options):
    def make(state, path):
        save_file(state, path.parent / "plain.safetensors")
        reshard.convert(path.parent / "plain.safetensors", path, **options)
        os.remove(path.parent / "plain.safetensors")

    return make


def _chunked_packs(state, path):
    usual, write.MAX_PACK_CHUNK = write.MAX_PACK_CHUNK, 50_000
    try:
        _converted(to="zarr", packed=True)(state, path)
    finally:
        write.MAX_PACK_CHUNK = usual


def _foreign_zarr(**options):
    def make(state, path):
        group = zarr.create_group(path)
        for name, tensor in state.items():
            group.create_array(name, data=tensor.numpy(), chunks=(32, 256), **options)

    return make


def _ocdbt(state, path):
    """Orbax's own metadata, over arrays that tensorstore writes."""
    import tensorstore

    _converted(to="orbax")(state, path)
    for name, tensor in state.items():
        shutil.rmtree(path / name)
        store = {"driver": "ocdbt", "base": f"file://{path}", "path": name}
        spec = {"driver": "zarr3", "kvstore": store, "metadata": {"shape": SHAPE, "data_type": "float32"}}
        tensorstore.open(spec, create=True).result().write(tensor.numpy()).result()
    metadata = path / "_METADATA"
    metadata.write_text(metadata.read_text().replace('"use_ocdbt": false', '"use_ocdbt": true'))


def _one_file(save, name):
    def make(state, path):
        path.mkdir()
        save(state, path / name)

    return make


def _dcp(**options):
    return lambda state, path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **options))


def _zstd_dcp(state, path):
    extensions = pytest.importorskip("torch.distributed.checkpoint._extension", reason="this torch's DCP has no zstd")
    _dcp(_extensions=[extensions.ZStandard()])(state, path)


MAKERS = {
    "safetensors": _one_file(save_file, "weights.safetensors"),
    "torch": _one_file(torch.save, "weights.pt"),
    "hf": _converted(to="hf", max_shard_size=70_000),
    "dcp": _dcp(single_file_per_rank=False),
    "zstd-dcp": _zstd_dcp,
    "ranks": _converted(to="ranks", mesh="dp=2"),
    "zarr": _converted(to="zarr", mesh="dp=2"),
    "chunked-packs": _chunked_packs,
    "raw-zarr": _foreign_zarr(compressors=None),
    "zstd-zarr": _foreign_zarr(),
    "ocdbt": _ocdbt,
}


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def make_twins(kind, folder):
    """``folder/old/step`` holds ones, and ``folder/new/step`` twos."""
    paths = folder / "old/step", folder / "new/step"
    for value, path in enumerate(paths, 1):
        path.parent.mkdir(parents=True)
        with warnings.catch_warnings(action="ignore"):
            MAKERS[kind](tensors_of(value), path)
        for file in files_in(path):
            os.utime(file, (0, 0))
    return paths


def copy_over(new, old):
    """As ``cp -rp`` does: into the same inodes, and with the old times."""
    shutil.copytree(new, old, dirs_exist_ok=True)


def swap(new, old):
    """As ``--overwrite`` does."""
    old.rename(old.with_name("aside"))
    new.rename(old)
