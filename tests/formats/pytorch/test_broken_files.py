"""Missing, cut and damaged files give an error that says so, or else the exact tensors."""

import json
import random

import pytest
import torch

import reshard
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors, raw

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
FILES = [
    ("torch-save", "checkpoint.pt"),
    ("torch-save-legacy", "checkpoint.pt"),
    ("dcp-async", ".metadata"),
    ("dcp-async", "__1_0.distcp"),
    ("dcp-zstd", "__1_0.distcp"),
    ("dcp-safetensors", "__1_0.distcp"),
    ("dcp-rank-metadata", "__1.metadata"),
    ("hf-bin", "pytorch_model-00002-of-00003.bin"),
    ("hf-llama", "model-00002-of-00003.safetensors"),
    ("dcp-hf-sharded", "shard-00002-model-00001-of-00001.safetensors"),
    ("ranks-fsdp2", "model_world_size_3_rank_1.pt"),
]


def read_all(path, **reading):
    opened = reshard.open(path, **reading)
    return {name: tensor[...] for name, tensor in opened.items()}, dict(opened.objects)


@pytest.mark.parametrize(("case", "name"), FILES)
def test_a_git_lfs_pointer(case, name, tmp_path):
    folder = copy_of(case, tmp_path)
    (folder / name).write_bytes(LFS_POINTER)
    with pytest.raises(reshard.ReshardError, match=f"{name} is a Git LFS pointer"):
        read_all(folder)


@pytest.mark.parametrize(("case", "name"), FILES)
def test_half_a_file(case, name, tmp_path):
    folder = copy_of(case, tmp_path)
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(reshard.ReshardError, match=f"{name} .*cut short"):
        read_all(folder)


@pytest.mark.parametrize(
    ("case", "name", "message"),
    [
        ("dcp-async", ".metadata", r"has no \.metadata file. Either its save did not finish"),
        ("dcp-rank-metadata", "__1.metadata", r"has no __1\.metadata file"),
        ("hf-bin", "pytorch_model.bin.index.json", r"pytorch_model\.bin\.index\.json is missing"),
        ("ranks-fsdp2", "model_world_size_3_rank_1.pt", r"rank_1\.pt is missing.*no shard holds \[5:10, 0:4\]"),
        ("ranks-fsdp2", "extra_state_world_size_3_rank_2.pt", r"rank_2\.pt is missing"),
        ("dcp-hf-sharded", "shard-00002-model-00001-of-00001.safetensors", "has a hole"),
    ],
)
def test_a_missing_file(case, name, message, tmp_path):
    folder = copy_of(case, tmp_path)
    (folder / name).unlink()
    with pytest.raises(reshard.ReshardError, match=message):
        read_all(folder)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("torch-save", "checkpoint.pt"),
        ("dcp-async", ".metadata"),
        ("dcp-async", "__1_0.distcp"),
        ("dcp-zstd", "__1_0.distcp"),
    ],
)
def test_a_flipped_bit_never_changes_a_tensor(case, name, tmp_path):
    folder, rng = copy_of(case, tmp_path), random.Random(0)
    original, refused = (folder / name).read_bytes(), 0
    for _ in range(40):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (folder / name).write_bytes(data)
        try:
            tensors, _ = read_all(folder)
        except reshard.ReshardError:
            refused += 1
        else:  # a top-level name is stored once, with no checksum
            assert sorted(map(raw, tensors.values()), key=repr) == sorted(
                map(raw, expected_tensors(case).values()), key=repr
            )
    assert refused


@pytest.mark.parametrize(
    ("case", "name", "alone", "message"),
    [
        ("ranks-fsdp2", "model_world_size_3_rank_0.pt", "model.pt", "only one rank's shard of tensor 'embed.weight'"),
        ("ranks-sharded-tensor", "model_world_size_3_rank_0.pt", "model.pt", "only one rank's shard"),
        ("ranks-partial", "model_world_size_4_rank_0.pt", "pytorch_model.bin", "part is missing|only one rank's"),
        ("ranks-fsdp2", "model_world_size_3_rank_0.pt", None, r"rank_1\.pt is missing"),
        ("dcp-async", "__0_0.distcp", None, r"has no \.metadata"),
        ("dcp-async", "__0_0.distcp", "model.pt", "one rank's part of a DCP checkpoint"),
        ("dcp-hf-sharded", "shard-00001-model-00001-of-00001.safetensors", None, "only the first rank's"),
        ("dcp-hf-sharded", "shard-00002-model-00001-of-00001.safetensors", "model.safetensors", "only one rank's"),
        ("dcp-hf-sharded", "shard-00002-model-00001-of-00001.safetensors", "a.safetensors", "only one rank's"),
    ],
)
def test_one_ranks_file_is_no_checkpoint(case, name, alone, message, tmp_path):
    file = tmp_path / (alone or name)
    file.write_bytes((checkpoint_of(case) / name).read_bytes())
    for source in (file, tmp_path):
        with pytest.raises(reshard.ReshardError, match=message):
            reshard.open(source)


@pytest.mark.parametrize("pattern", ["consolidated.0{}.pth", "model_rank_{}.pt", "model_world_size_2_rank_{}.pt"])
def test_rank_files_without_placements_need_a_layout(pattern, tmp_path):
    for rank in range(2):
        torch.save({"w": torch.full((2, 2), rank)}, tmp_path / pattern.format(rank))
    for source in (tmp_path, tmp_path / pattern.format(0)):
        with pytest.raises(reshard.ReshardError, match="--from-layout"):
            reshard.open(source)


def test_the_last_ranks_file_of_one_number_is_missed(tmp_path):
    folder = copy_of("dcp-hf-consolidated", tmp_path) / "sharded"
    assert_same_tensors(reshard.open(folder), expected_tensors("dcp-hf-consolidated"))
    (folder / "shard-00002-model-00002-of-00002.safetensors").unlink()
    with pytest.raises(reshard.ReshardError, match=r"shard-00002-model-00002-of-00002\.safetensors is missing"):
        reshard.open(folder)


def test_ranks_that_overwrote_each_others_hugging_face_file(tmp_path):
    """As DCP's writer leaves it without save_distributed, if rank 0 was the last to write."""
    name, expected = "model-00001-of-00001.safetensors", expected_tensors("dcp-hf-sharded")
    (tmp_path / name).write_bytes((checkpoint_of("dcp-hf-sharded") / f"shard-00001-{name}").read_bytes())
    total = sum(tensor.nbytes for tensor in expected.values())
    index = {"metadata": {"total_size": total}, "weight_map": dict.fromkeys(expected, name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(reshard.ReshardError, match="only one rank's shards"):
        reshard.open(tmp_path)
