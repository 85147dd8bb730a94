import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import reshard
from reshard.storage.local import LocalFile
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors

bounds = st.none() | st.integers(-9, 9)
indices = st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -3])) | st.integers(-6, 5)


@given(st.lists(indices, max_size=2), st.integers(0, 3))
def test_indexing_is_numpys(parts, ellipsis_at):
    index = (*parts[:ellipsis_at], ..., *parts[ellipsis_at:]) if ellipsis_at < 3 else tuple(parts)
    found = reshard.open(checkpoint_of("dcp-fsdp2"))["model.embed.weight"][index]
    np.testing.assert_array_equal(found.numpy(), expected_tensors("dcp-fsdp2")["model.embed.weight"].numpy()[index])


def test_bad_indices_and_names_are_explained():
    opened = reshard.open(checkpoint_of("dcp-fsdp2"))
    weight = opened["model.embed.weight"]
    assert (weight.shape, weight.dtype) == ((13, 6), torch.float32)
    for index, error in (((0, 0, 0), IndexError), (13, IndexError), ([1, 2], TypeError), (True, TypeError)):
        with pytest.raises(error):
            weight[index]
    with pytest.raises(KeyError, match=r"Did you mean 'model\.embed\.weight'"):
        opened["model.embed"]
    assert opened.get("model.embed") is None
    with pytest.raises(reshard.ReshardError, match="no option 'includes'"):
        reshard.open(checkpoint_of("dcp-fsdp2"), includes="*")


def test_a_slice_reads_only_its_checksum_blocks(tmp_path, monkeypatch):
    weight = torch.arange(1 << 22, dtype=torch.int32).reshape(4096, 1024)
    save_file({"w": weight}, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr")
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *call: sizes.append(len(call[2])) or read_into(*call))
    assert torch.equal(reshard.open(tmp_path / "out.zarr")["w"][300:310], weight[300:310])
    assert sum(sizes) < 1.01 * 2**20


@pytest.mark.parametrize("inside", [".metadata", "__2_0.distcp"])
def test_a_file_inside_stands_for_its_checkpoint(inside):
    assert_same_tensors(reshard.open(checkpoint_of("dcp-fsdp2") / inside), expected_tensors("dcp-fsdp2"))


def test_a_run_folder_stands_for_its_latest_checkpoint(tmp_path):
    shutil.copytree(checkpoint_of("dcp-hsdp"), tmp_path / "step_900")
    shutil.copytree(checkpoint_of("dcp-fsdp2"), tmp_path / "step_1000" / "actor")
    with pytest.warns(reshard.ReshardWarning, match="step_1000"):
        assert_same_tensors(reshard.open(tmp_path), expected_tensors("dcp-fsdp2"))
    (tmp_path / "latest").write_text("step_900\r\n")
    with pytest.warns(reshard.ReshardWarning, match="step_900"):
        assert_same_tensors(reshard.open(tmp_path), expected_tensors("dcp-hsdp"))


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
def test_a_broken_latest_checkpoint_is_not_passed_over(tmp_path):
    shutil.copytree(checkpoint_of("dcp-hsdp"), tmp_path / "step_1")
    shutil.copytree(checkpoint_of("dcp-hsdp"), tmp_path / "step_2", ignore=lambda *_: [".metadata"])
    with pytest.raises(reshard.ReshardError, match=r"step_2 has no \.metadata"):
        reshard.open(tmp_path)


def test_a_folder_of_several_checkpoints_is_not_guessed_at(tmp_path):
    copy_of("dcp-hsdp", tmp_path)
    copy_of("hf-llama", tmp_path)
    with pytest.raises(reshard.ReshardError, match=r"several checkpoints.*dcp-hsdp.*hf-llama"):
        reshard.open(tmp_path)


@pytest.mark.parametrize("stored_as", ["dcp", "zarr"])
def test_a_checkpoint_on_the_disks_of_several_nodes(stored_as, tmp_path, cli):
    whole = tmp_path / "whole"
    reshard.convert(checkpoint_of("dcp-fsdp2"), whole, to=stored_as)
    nodes = [tmp_path / f"node{number}" for number in range(3)]
    for number, file in enumerate(sorted(path for path in whole.rglob("*") if path.is_file())):
        copy = nodes[number % 3] / file.relative_to(whole)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    assert cli("convert", nodes[0], tmp_path / "part.zarr", "--also", nodes[1]).status == 2
    assert cli("convert", nodes[0], tmp_path / "out.zarr", "--also", nodes[1], "--also", nodes[2]).status == 0
    assert_same_tensors(reshard.open(tmp_path / "out.zarr"), expected_tensors("dcp-fsdp2"))


def test_folders_of_different_checkpoints_are_not_joined():
    with pytest.raises(reshard.ReshardError, match="not parts of one checkpoint"):
        reshard.open(checkpoint_of("dcp-fsdp2"), also=checkpoint_of("dcp-hsdp"))


def test_two_checkpoints_of_the_latest_step_are_not_guessed_at(tmp_path):
    shutil.copytree(checkpoint_of("dcp-hsdp"), tmp_path / "step_1")
    reshard.convert(tmp_path / "step_1", tmp_path / "step_1.zarr", include="model.*")
    with pytest.raises(reshard.ReshardError, match="several checkpoints of step 1"):
        reshard.open(tmp_path)


@pytest.mark.parametrize(
    "name", ["step_200_final", "checkpoint-200-best/actor", "step_200.pt", "final", "final_v2", "last"]
)
def test_a_checkpoint_that_may_be_later_than_the_highest_step_is_not_passed_over(tmp_path, name):
    for other in ("step_100", "step_100_hf", "step_50_final", "best", "export_fp128", "tmp-checkpoint-300"):
        reshard.save({"w": torch.zeros(1)}, tmp_path / other)
    (tmp_path / "logs_2024").mkdir()
    with pytest.warns(reshard.ReshardWarning, match="latest checkpoint, step_100"):
        reshard.open(tmp_path)
    reshard.save({"w": torch.ones(1)}, tmp_path / name)
    stray = name.partition("/")[0]
    with pytest.raises(reshard.ReshardError, match=f"is step_100, but {stray} may be later"):
        reshard.open(tmp_path)
    with pytest.warns(reshard.ReshardWarning, match=f"Passed over {stray} in"):
        assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_100")


@pytest.mark.parametrize("inner", ["", "model"])
def test_the_nodes_folders_of_different_steps_are_not_joined(inner, tmp_path):
    first = shutil.copytree(checkpoint_of("dcp-fsdp2"), tmp_path / "node0" / "step_100" / inner)
    (second := tmp_path / "node1" / "step_200" / inner).mkdir(parents=True)
    (first / "__3_0.distcp").rename(second / "__3_0.distcp")
    with pytest.raises(reshard.ReshardError, match="named after different steps"):
        reshard.open(first, also=second)


def test_a_tensor_that_two_files_have_and_the_index_does_not_list_is_not_guessed_at(tmp_path):
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    for number, (name, file) in enumerate(files.items()):
        save_file({name: torch.ones(1), "extra": torch.tensor([number])}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(reshard.ReshardError, match="both have the entry 'extra'"):
        reshard.open(tmp_path)
    assert list(reshard.open(tmp_path, exclude="extra")) == ["a", "b"]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {}}))
    with pytest.raises(reshard.ReshardError, match="lists no tensors"):
        reshard.open(tmp_path)


def test_a_prefix_without_its_dot_does_not_cut_into_other_names(tmp_path):
    save_file({"model.w": torch.ones(1), "model_ema.w": torch.ones(1)}, tmp_path / "in.safetensors")
    with pytest.warns(reshard.ReshardWarning, match="model_ema"):
        assert sorted(reshard.open(tmp_path / "in.safetensors", strip_prefix="model")) == ["model_ema.w", "w"]


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(reshard.ReshardWarning, match="without the prefix") as caught:
        reshard.open(checkpoint_of("dcp-fsdp2"), strip_prefix="model.")
    assert {each.filename for each in caught} == {__file__}
