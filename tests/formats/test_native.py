"""The native format, as zarr-python and tensorstore see it."""

import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import tensorstore
import torch
import zarr
from safetensors.torch import save_file

import reshard
from reshard.checkpoint.dtypes import DTYPES
from reshard.formats.native import format as native
from reshard.formats.native import write
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.tensors import assert_same_tensors, raw


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    path = tmp_path_factory.mktemp("zoo") / "zoo.zarr"
    reshard.convert(checkpoint_of("dcp-zoo"), path, mesh="dp=2")
    return path


def arrays_by_tensor(path):
    documents = {file.parent: json.loads(file.read_text()) for file in path.glob("*/zarr.json")}
    return {d["attributes"]["name"]: folder for folder, d in documents.items() if d["node_type"] == "array"}


def test_zarr_python_opens_every_tensor_whole_after_one_call(zoo):
    reshard.register_zarr_dtypes()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        group = zarr.open_group(zoo, mode="r")
        members = dict(group.members(max_depth=None))
    found = {array.attrs["name"]: array for array in members.values() if "name" in array.attrs}
    assert found.keys() == expected_tensors("dcp-zoo").keys()
    for name, tensor in expected_tensors("dcp-zoo").items():
        values = np.asarray(found[name][...])
        assert (f"torch.{values.dtype}", values.shape, values.tobytes()) == (str(tensor.dtype), *raw(tensor)[1:]), name


def test_plain_zarr_opens_float32_without_reshard(zoo):
    script = "import sys, zarr; print(zarr.open_group(sys.argv[1], mode='r')['layout.transposed'][...].tobytes().hex())"
    printed = subprocess.run([sys.executable, "-c", script, zoo], check=True, capture_output=True, text=True).stdout
    assert bytes.fromhex(printed) == raw(expected_tensors("dcp-zoo")["layout.transposed"])[2]


def test_the_entry_points_give_zarr_the_same_types():
    from importlib.metadata import entry_points

    types = {entry.name: entry.load()() for entry in entry_points(group="zarr.data_type") if "reshard" in entry.value}
    small_floats = {name for name in DTYPES if name.startswith(("bfloat", "float8"))}
    assert {name: dtype.to_json(zarr_format=3) for name, dtype in types.items()} == {n: n for n in small_floats}


def test_tensorstore_opens_every_tensor_as_it_is(zoo):
    folders = arrays_by_tensor(zoo)
    for name, tensor in expected_tensors("dcp-zoo").items():
        store = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folders[name])}})
        values = store.result().read().result()
        assert (f"torch.{values.dtype}", values.shape, values.tobytes()) == (str(tensor.dtype), *raw(tensor)[1:]), name


def test_chunks_follow_the_shards_and_attributes_record_them(tmp_path):
    save_file({"a.o_proj.weight": torch.arange(70.0).reshape(7, 10)}, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh={"dp": 2, "tp": 4})
    array = zarr.open_group(tmp_path / "out.zarr", mode="r")["a.o_proj.weight"]
    assert array.chunks == (4, 3)
    assert array.attrs["shards"][7] == {"shard_offsets": [4, 9], "shard_lengths": [3, 1], "placement": "rank:7/cpu"}
    assert {file.stat().st_size for file in (tmp_path / "out.zarr").glob("a.*/c.*.*")} == {4 * 3 * 4}


def test_many_shards_are_recorded_as_their_spec(tmp_path):
    save_file({"w": torch.arange(6.0)}, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh="dp=1024")
    assert sum(file.stat().st_size for file in (tmp_path / "out.zarr").rglob("zarr.json")) < 3000
    assert len(reshard.open(tmp_path / "out.zarr")["w"].shards) == 1024


def test_odd_names_become_distinct_safe_folders(tmp_path):
    names = ["", ".", "..", "../up", "/abs", "a\\b", "__x", "zarr.json", "ZARR.json", "_reshard", ".zarray", "x" * 300]
    names += ["é", "e\u0301", "Case", "case", "new\nline", "nul\0", "a.__lock", "plain.weight"]
    tensors = {name: torch.full((2,), float(number)) for number, name in enumerate(names)}
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr")
    assert_same_tensors(reshard.open(tmp_path / "out.zarr"), tensors)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.safetensors", "out.zarr"]
    folders = arrays_by_tensor(tmp_path / "out.zarr")
    assert len({folder.name.casefold() for folder in folders.values()}) == len(names)
    assert [name for name, folder in folders.items() if folder.name == name] == ["plain.weight"]


def test_packs_have_bounded_chunks_that_zarr_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MAX_PACK_CHUNK", 100)
    monkeypatch.setattr(native, "_BYTES_PER_WRITER", 500)
    tensors = {f"t{i}": torch.arange(77.0 * i, 77.0 * (i + 1)).reshape(7, 11) for i in range(4)}
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh="dp=3", packed=True)
    assert_same_tensors(reshard.open(tmp_path / "out.zarr"), tensors)
    reserved = zarr.open_group(tmp_path / "out.zarr" / "_reshard", mode="r")
    packs = [reserved["pack-0"], reserved["pack-1"]]
    assert all(pack.chunks[0] <= 100 for pack in packs)
    assert b"".join(pack[...].tobytes() for pack in packs) == np.arange(77 * 4, dtype="f4").tobytes()


def test_packs_switch_on_where_there_would_be_too_many_files(tmp_path, cli):
    save_file({f"t{i}": torch.zeros(1024, dtype=torch.uint8) for i in range(100)}, tmp_path / "in.safetensors")
    plan = reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh="dp=1024", dry_run=True)
    assert plan.files < 10


def test_tied_names_are_stored_once_and_stay_tied(tmp_path):
    weight = torch.randn(5, 3)
    torch.save({"embed": weight, "head": weight}, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.zarr", mesh="dp=2", dtype="bf16")
    opened = reshard.open(tmp_path / "out.zarr")
    assert opened.aliases == {"head": "embed"}
    assert list(arrays_by_tensor(tmp_path / "out.zarr")) == ["embed"]
    assert_same_tensors(opened, {"embed": weight.bfloat16(), "head": weight.bfloat16()})


def test_a_lost_chunk_is_an_error_and_a_tensor_of_zeros_is_not(tmp_path):
    save_file({"zeros": torch.zeros(4, 2), "lost": torch.zeros(4, 2)}, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh="dp=2")
    (tmp_path / "out.zarr/lost/c.1.0").unlink()
    opened = reshard.open(tmp_path / "out.zarr")
    assert opened["zeros"][...].tolist() == [[0, 0]] * 4
    with pytest.raises(reshard.ReshardError, match=r"\[2:4, 0:2\] of tensor 'lost'.*lost/c.1.0 is missing"):
        opened["lost"][...]


def test_a_user_may_add_attributes_with_zarr(zoo, tmp_path):
    path = shutil.copytree(zoo, tmp_path / "copy.zarr")
    zarr.open_group(path, mode="r+").attrs["note"] = "mine"
    assert_same_tensors(reshard.open(path), expected_tensors("dcp-zoo"))


def test_a_newer_version_is_refused_by_name(zoo, tmp_path):
    path = shutil.copytree(zoo, tmp_path / "copy.zarr")
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["reshard"] = {"version": 2}
    (path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(reshard.ReshardError, match=r"format version 2.*Upgrade"):
        reshard.open(path)


def test_files_of_two_checkpoints_do_not_mix(tmp_path):
    for step in (1, 2):
        save_file({"w": torch.full((4,), float(step))}, tmp_path / "in.safetensors")
        reshard.convert(tmp_path / "in.safetensors", tmp_path / f"{step}.zarr")
    shutil.copy(tmp_path / "2.zarr/zarr.json", tmp_path / "1.zarr/zarr.json")
    with pytest.raises(reshard.ReshardError, match="belongs to another checkpoint"):
        reshard.open(tmp_path / "1.zarr")["w"][...]


@pytest.mark.parametrize("packed", [False, True])
def test_every_bit_pattern_survives(tmp_path, packed):
    halves, octets = torch.arange(-32768, 32768, dtype=torch.int16), torch.arange(256, dtype=torch.uint8)
    tensors = {str(t): halves.clone().view(t).reshape(256, 256) for t in (torch.bfloat16, torch.float16)}
    tensors |= {str(t): octets.clone().view(t).reshape(16, 16) for t in (torch.float8_e4m3fn, torch.float8_e5m2)}
    tensors = {f"{name}.o_proj.weight": tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr", mesh="dp=3,tp=5", packed=packed)
    assert_same_tensors(reshard.open(tmp_path / "out.zarr"), tensors)
