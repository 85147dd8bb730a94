import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

import reshard
from reshard import ReshardError, ReshardWarning, Shard, StridedShard
from reshard.interop.torch_specs import to_torch
from tests.support.corpus import checkpoint_of, expected_objects, expected_tensors, skip_unless_torch_holds, tagged
from tests.support.sharding import as_rank, load_ranks, numbered_model, numbers, save_model
from tests.support.tensors import assert_same_tensors


@pytest.fixture
def saved(tmp_path):
    model = numbered_model({"layers.0.w": (5, 2), "layers.1.w": (5, 2)})
    reshard.convert(save_model(tmp_path / "in", model), tmp_path / "out", to="ranks", mesh="pp=2,dp=2")
    return tmp_path / "out", sorted((tmp_path / "out").iterdir()), model


@pytest.mark.parametrize("mesh", [None, "dp=3,replicate=2"])
@pytest.mark.parametrize("case", ["dcp-fsdp2-tp", "dcp-sharded-tensor", "dcp-zoo", "hf-llama"])
def test_a_checkpoint_reads_back_with_no_layout(tmp_path, case, mesh):
    skip_unless_torch_holds(case)
    reshard.convert(checkpoint_of(case), tmp_path / "out", to="ranks", mesh=mesh)
    found = reshard.open(tmp_path / "out")
    assert found.format == "ranks" and load_ranks(tmp_path / "out")
    assert_same_tensors(found, expected_tensors(case))
    assert {name: tagged(value) for name, value in found.objects.items()} == expected_objects(case)
    assert (tmp_path / "out" / "config.json").exists() == (case == "hf-llama")


def test_five_rows_on_four_ranks(tmp_path):
    reshard.convert(save_model(tmp_path / "in", {"w": numbers(5)}), tmp_path / "out", to="ranks", mesh="dp=4")
    assert [rank["w"].tolist() for rank in load_ranks(tmp_path / "out")] == [[1, 2], [3, 4], [5], []]
    (tmp_path / "out" / "rank-00003-of-00004.safetensors").unlink()
    with pytest.warns(ReshardWarning, match="rank-00003-of-00004.safetensors is missing"):
        assert reshard.open(tmp_path / "out")["w"][...].tolist() == [1, 2, 3, 4, 5]


cuts = st.builds(Shard, st.integers(0, 1)) | st.builds(StridedShard, st.integers(0, 1), st.integers(2, 3))


@settings(max_examples=15)
@given(st.tuples(st.integers(1, 13), st.integers(1, 13)), cuts, cuts)
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch's distribute_tensor has no src_data_rank")
def test_each_file_holds_what_distribute_tensor_gives_its_rank(tmp_path_factory, shape, outer, inner):
    work, whole = tmp_path_factory.mktemp("work"), numbers(*shape)
    layout = reshard.Layout("a=2,b=3", [{"match": "w", "placements": {"a": outer, "b": inner}, "order": ["a", "b"]}])
    reshard.convert(save_model(work / "in", {"w": whole}), work / "out", to="ranks", layout=layout)
    for r, rank in enumerate(load_ranks(work / "out")):
        with as_rank(r, 6):
            mesh, placements = init_device_mesh("cpu", (2, 3)), [to_torch(outer), to_torch(inner)]
            assert torch.equal(rank["w"], distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local())
    assert_same_tensors(reshard.open(work / "out"), {"w": whole})


def test_boxes_that_form_no_tensor_are_stored_one_by_one(tmp_path):
    boxes = [([0, 0], [1, 3], 0), ([1, 0], [2, 1], 1), ([1, 1], [2, 2], 0)]
    shards = [reshard.ShardMetadata(offsets, lengths, f"rank:{rank}/cpu") for offsets, lengths, rank in boxes]
    layout, model = reshard.Layout(rules=[{"match": "w", "shards": shards}]), {"w": numbers(3, 3)}
    reshard.convert(save_model(tmp_path / "in", model), tmp_path / "out", to="ranks", layout=layout)
    assert [{name: t.tolist() for name, t in rank.items()} for rank in load_ranks(tmp_path / "out")] == [
        {"w[0:1, 0:3]": [[1, 2, 3]], "w[1:3, 1:3]": [[5, 6], [8, 9]]},
        {"w": [[4], [7]]},
    ]
    assert_same_tensors(reshard.open(tmp_path / "out"), model)


@pytest.mark.parametrize("rank", range(4))
def test_a_lost_file_is_noticed_and_the_rest_can_be_rescued(cli, saved, rank):
    folder, files, model = saved
    files[rank].unlink()
    outcome = cli("convert", folder, folder.parent / "whole.safetensors")
    message = " ".join(outcome.err.split())
    assert outcome.status == 2 and files[rank].name in message and ["[0:3, 0:2]", "[3:5, 0:2]"][rank % 2] in message
    assert cli("verify", folder).status == 1
    model.pop(lost := f"layers.{rank // 2}.w")
    assert_same_tensors(reshard.open(folder, exclude=lost), model)


def test_a_large_description_is_not_copied_into_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.formats.ranks.index._MAX_COPIED_BYTES", 1)
    model, folder = numbered_model({f"layers.{i}.w": (2,) for i in range(4)}), tmp_path / "out"
    reshard.convert(save_model(tmp_path / "in", model), folder, to="ranks", mesh="pp=4")
    files = sorted(folder.iterdir())
    assert [b"reshard.index" in file.read_bytes() for file in files] == [True, False, False, True]
    assert_same_tensors(reshard.open(files[1]), model)
    with pytest.raises(ReshardError, match="holds one rank's shards"):
        reshard.open(shutil.copy(files[1], tmp_path / "weights.safetensors"))
    files[0].unlink()
    model.pop("layers.0.w")
    assert_same_tensors(reshard.open(folder, exclude="layers.0.w"), model)
    files[-1].unlink()
    with pytest.raises(ReshardError, match="has lost the files of its first and last rank"):
        reshard.open(folder)


def test_files_that_do_not_belong_are_noticed(saved, tmp_path):
    folder, files, model = saved
    later = save_model(tmp_path / "later", {name: tensor + 1 for name, tensor in model.items()})
    reshard.convert(later, tmp_path / "other", to="ranks", mesh="pp=2,dp=2")
    own = files[1].read_bytes()
    for content, message in [
        ((tmp_path / "other" / files[1].name).read_bytes(), "belongs to another checkpoint"),
        (files[0].read_bytes(), "shards of rank 0, not of rank 1"),
        (own[:-1], "cut short"),
        (own.replace(b'"shape":[2,2]', b'"shape":[4,1]'), r"shape \[4, 1\], but the metadata says"),
    ]:
        files[1].write_bytes(content)
        with pytest.raises(ReshardError, match=message):
            reshard.open(folder)["layers.0.w"][...]
    shutil.copy(files[0], folder / "rank-00000-of-00002.safetensors")
    with pytest.raises(ReshardError, match="mixes the files of 2 and of 4 ranks"):
        reshard.open(folder)


def test_a_damaged_description_is_not_believed(saved):
    folder, files, _ = saved
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"Shard(0)", b"Shard(1)"))
    with pytest.raises(ReshardError, match="checksum of its metadata"):
        reshard.open(folder)


def test_one_file_never_passes_for_whole_tensors(saved, tmp_path):
    _, files, model = saved
    assert_same_tensors(reshard.open(files[2]), model)
    with pytest.raises(ReshardError, match="holds one rank's shards"):
        reshard.open(shutil.copy(files[0], tmp_path / "weights.safetensors"))


def test_replicas_that_differ_in_one_bit(tmp_path):
    model = {"w": numbers(4)}
    reshard.convert(save_model(tmp_path / "in", model), tmp_path / "out", to="ranks", mesh="replicate=3")
    file = tmp_path / "out" / "rank-00002-of-00003.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\1" + file.read_bytes()[-3:])
    with pytest.raises(ReshardError, match=r"'w' differs at \[3\] between rank 0 and rank 2.*--replicas first"):
        reshard.open(tmp_path / "out")["w"][...]
    assert_same_tensors(reshard.open(tmp_path / "out", replicas="first"), model)
