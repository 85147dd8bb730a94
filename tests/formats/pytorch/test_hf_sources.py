"""Hugging Face folders as they are really found."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors


def save_indexed(folder, index, pattern, value, save=save_file):
    files = {name: pattern.format(f"{i:05}-of-00002") for i, name in enumerate("ab", 1)}
    for name, file in files.items():
        save({name: torch.tensor([value])}, folder / file)
    (folder / index).write_text(json.dumps({"weight_map": files}))


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
def test_variants_and_bin_files_beside_each_other(tmp_path):
    save_indexed(tmp_path, "pytorch_model.bin.index.fp16.json", "pytorch_model.fp16-{}.bin", 1, torch.save)
    assert reshard.open(tmp_path)["b"][...].item() == 1
    save_indexed(tmp_path, "model.safetensors.index.fp16.json", "model.fp16-{}.safetensors", 2)
    assert reshard.open(tmp_path)["b"][...].item() == 2
    save_file({"b": torch.tensor([3])}, tmp_path / "model.ema.safetensors")
    with pytest.raises(reshard.ReshardError, match="several sets of weights"):
        reshard.open(tmp_path)
    torch.save({"b": torch.tensor([4])}, tmp_path / "pytorch_model.bin")
    with pytest.warns(reshard.ReshardWarning, match="Reading pytorch_model.bin; to read model.ema.safetensors"):
        assert reshard.open(tmp_path)["b"][...].item() == 4
    assert reshard.open(tmp_path / "model.ema.safetensors")["b"][...].item() == 3
    assert reshard.open(tmp_path / "pytorch_model.fp16-00001-of-00002.bin")["b"][...].item() == 1


def test_tied_names_in_a_bin_file_stay_tied():
    assert set(*reshard.open(checkpoint_of("hf-bin")).aliases.items()) == {
        "lm_head.weight",
        "model.embed_tokens.weight",
    }


def test_the_cache_of_symbolic_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(checkpoint_of("hf-bin").iterdir()):
        (blobs / str(number)).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    for source in (snapshot, snapshot / "pytorch_model.bin.index.json"):
        assert_same_tensors(reshard.open(source), expected_tensors("hf-bin"))


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "..\\outside.safetensors"])
def test_an_index_cannot_lead_outside(name, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "outside.safetensors")
    (tmp_path / "in").mkdir()
    index = {"weight_map": {"w": name.format(tmp_path)}}
    (tmp_path / "in" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(reshard.ReshardError, match="which is not inside it"):
        reshard.open(tmp_path / "in")


def test_downloads_that_are_under_way(tmp_path):
    folder, name = copy_of("hf-llama", tmp_path), "model-00002-of-00003.safetensors"
    (folder / f"{name}.aria2").touch()
    with pytest.raises(reshard.ReshardError, match=f"{name} is only half downloaded"):
        reshard.open(folder)
    (tmp_path / "model.safetensors.crdownload").touch()
    with pytest.raises(reshard.ReshardError, match=r"model\.safetensors is only half downloaded"):
        reshard.open(tmp_path)


def save_shards_with_a_value(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    weight = distribute_tensor(torch.arange(15.0).reshape(3, 5), init_device_mesh("cpu", (2,)), [Shard(1)])
    dcp.save({"w": weight, "step": 3}, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch's DCP writes no shards for Hugging Face")
def test_shard_files_with_a_value_before_their_header(tmp_path):
    run_ranks(2, save_shards_with_a_value, tmp_path)
    with pytest.warns(reshard.ReshardWarning) as warned:
        assert_same_tensors(reshard.open(tmp_path), {"w": torch.arange(15.0).reshape(3, 5)})
    assert "that are no tensors" in str(warned[0].message)
    assert "shards of 2 ranks" in str(warned[1].message)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b'{"w":{"dtype":"U8","shape":[%b1],"data_offsets":[0,1]}}' % (b"1," * 40), "more than 32 dims"),
        (b'{"w":{"dtype":"U8","shape":[-1,-1],"data_offsets":[0,1]}}', "negative"),
        (b'{"w":' + b"[" * 100_000, "not a safetensors file"),
    ],
    ids=["dims", "negative", "deep"],
)
def test_hostile_safetensors_headers(header, message, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(tmp_path / "a.safetensors")
