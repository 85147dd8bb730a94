"""Any checkpoint as a zarr group, read by zarr-python."""

import asyncio
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
import zarr
from safetensors.numpy import save_file
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest

import reshard
from reshard.storage.local import LocalFile
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.tensors import numbered, raw

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


def open_group(path, **reading):
    return zarr.open_group(reshard.zarr_store(path, **reading), mode="r")


def assert_holds(group, expected):
    arrays = {array.attrs["name"]: np.asarray(array[...]) for _, array in group.arrays()}
    found = {name: (getattr(torch, a.dtype.name), a.shape, a.tobytes()) for name, a in arrays.items()}
    assert found == {name: raw(tensor) for name, tensor in expected.items()}


@pytest.mark.parametrize("case", ["dcp-fsdp2-tp", "dcp-zoo", "hf-llama", "orbax-ocdbt"])
def test_foreign_formats(case):
    assert_holds(open_group(checkpoint_of(case)), expected_tensors(case))


def test_packed_tensors_are_whole_arrays(tmp_path):
    reshard.convert(checkpoint_of("hf-llama"), tmp_path / "packed.zarr", mesh="dp=3,tp=2", packed=True)
    assert_holds(open_group(tmp_path / "packed.zarr"), expected_tensors("hf-llama"))


def test_arrays_that_zarr_itself_has_to_decode(tmp_path):
    """The store then calls zarr from within a call by zarr, with more chunks in flight than it has threads."""
    root = zarr.open_group(tmp_path, mode="w")
    for number in range(40):
        root.create_array(f"w{number}", data=numbered(3) + number, compressors=zarr.codecs.GzipCodec())
    store = reshard.zarr_store(tmp_path)

    async def read_all():
        return await asyncio.wait_for(asyncio.gather(*(store.get(f"w{number}/c/0") for number in range(40))), 120)

    chunks = zarr.core.sync.sync(read_all())
    assert [chunk.to_bytes() for chunk in chunks] == [(numbered(3) + number).tobytes() for number in range(40)]


def test_reading_options_apply_also_in_another_process():
    store = reshard.zarr_store(checkpoint_of("hf-llama"), include="model.norm.*", strip_prefix="model.", dtype="fp64")
    copy = pickle.loads(pickle.dumps(store))
    assert copy == store
    expected = {"norm.weight": expected_tensors("hf-llama")["model.norm.weight"].double()}
    assert_holds(zarr.open_group(copy, mode="r"), expected)


@pytest.mark.parametrize("shape", [(1031, 1031), (2, (1 << 20) + 1)])
def test_chunks_are_bounded(shape, tmp_path):
    values = numbered(*shape)
    save_file({"w": values}, tmp_path / "w.safetensors")
    array = open_group(tmp_path / "w.safetensors")["w"]
    assert array.nchunks > 1 and np.prod(array.chunks) * 4 <= 4 << 20
    assert np.array_equal(array[...], values)
    assert np.array_equal(array[-1, -5:], values[-1, -5:])


def test_a_checksum_over_many_chunks_is_checked_once(monkeypatch, tmp_path):
    values = numbered(4096, 1024)
    torch.distributed.checkpoint.save({"w": torch.from_numpy(values)}, checkpoint_id=tmp_path)
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(
        LocalFile, "read_into", lambda blob, at, out: sizes.append(len(out)) or read_into(blob, at, out)
    )
    assert np.array_equal(open_group(tmp_path)["w"][...], values)
    assert sum(sizes) < 2 * values.nbytes

    with open(tmp_path / "__0_0.distcp", "r+b") as file:
        file.seek(15 << 20)
        file.write(b"damage")
    array = open_group(tmp_path)["w"]
    for row in (0, 0, 4095):
        with pytest.raises(reshard.ReshardError, match=r"'w' is damaged.*checksum"):
            array[row]


def test_the_store_interface(tmp_path):
    save_file({"w": numbered(4, dtype=np.uint8), "empty": np.zeros((0, 2))}, tmp_path / "w.safetensors")
    store = reshard.zarr_store(tmp_path / "w.safetensors")

    async def check():
        assert {key async for key in store.list()} == {"zarr.json", "w/zarr.json", "w/c/0", "empty/zarr.json"}
        assert [key async for key in store.list_prefix("w/c")] == ["w/c/0"]
        assert [key async for key in store.list_dir("w/")] == ["zarr.json", "c"]
        assert await store.getsize("w/c/0") == 4
        for key in ("w/c/1", "w/c/0/0", "w/c/-1", "w", "x/zarr.json", "empty/c/0/0", ".zgroup"):
            assert not await store.exists(key) and await store.get(key) is None
        requests = [RangeByteRequest(1, 3), OffsetByteRequest(3), SuffixByteRequest(9), SuffixByteRequest(0)]
        parts = await store.get_partial_values(None, [("w/c/0", request) for request in requests])
        assert [list(part.to_bytes()) for part in parts] == [[2, 3], [4], [1, 2, 3, 4], []]

    asyncio.run(check())
    with pytest.raises(ValueError, match="read-only"):
        zarr.open_group(store, mode="r")["w"][0] = 9
