"""DCP's less usual forms, and what its loader needs of the checkpoints that we write."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from reshard.checkpoint.objects import RankValues
from reshard.endpoints.reading import open_source
from reshard.engine.arrays import read_array
from reshard.engine.plan import Plan
from reshard.engine.sink import Transfer
from reshard.formats.pytorch.dcp import items as dcp_items
from tests.support.corpus import copy_of, expected_tensors
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_zstd(state, folder):
    extensions = pytest.importorskip("torch.distributed.checkpoint._extension", reason="this torch's DCP has no zstd")
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=[extensions.ZStandard()]))
    return folder


def change_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_zstd_items_larger_than_a_band(tmp_path):
    base = torch.arange(600_000.0).reshape(1000, 600)
    state = {"a": base, "b": base + 1, "transposed": (base + 2).T, "empty": torch.ones(0, 3)}
    reshard.convert(save_zstd(state | {"step": 3}, tmp_path / "in"), tmp_path / "out.pt", max_memory="2MiB")
    found = torch.load(tmp_path / "out.pt")
    assert found.pop("step") == 3
    assert_same_tensors(found, state)


def test_a_value_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_items, "MAX_UNBOUNDED_BYTES", 1 << 20)
    opened = reshard.open(save_zstd({"text": "a" * (2 << 20)}, tmp_path / "in"))
    with pytest.raises(reshard.ReshardError, match=r"unpacks to more than the limit of 1\.0 MiB"):
        opened.objects["text"]


def test_an_unknown_extension(tmp_path):
    folder = save_zstd({"w": torch.ones(2)}, tmp_path / "in")
    change_metadata(folder, lambda m: setattr(*m.storage_data.values(), "transform_descriptors", ["stream.rot13/1"]))
    with pytest.raises(reshard.ReshardError, match=r"extensions \['stream.rot13/1'\]"):
        reshard.open(folder)["w"][...]


def test_two_shards_cannot_share_an_item(tmp_path):
    dcp.save({"a": torch.ones(2), "b": torch.zeros(2)}, checkpoint_id=tmp_path)
    change_metadata(tmp_path, lambda m: [setattr(info, "offset", 0) for info in m.storage_data.values()])
    with pytest.raises(reshard.ReshardError, match="contradicts itself"):
        reshard.open(tmp_path)


@pytest.mark.parametrize("name", ["../secret.distcp", "/etc/hostname", "a/../../secret.distcp"])
def test_a_file_name_cannot_lead_outside(name, tmp_path):
    dcp.save({"a": torch.ones(2)}, checkpoint_id=tmp_path / "in")
    (tmp_path / "in" / "__0_0.distcp").rename(tmp_path / "secret.distcp")
    change_metadata(tmp_path / "in", lambda m: setattr(*m.storage_data.values(), "relative_path", name))
    with pytest.raises(reshard.ReshardError, match="which is not inside it"):
        reshard.open(tmp_path / "in")


def test_a_dtype_that_is_not_supported_costs_only_its_tensor(tmp_path):
    state = {"packed": torch.zeros(4, dtype=torch.uint8).view(torch.complex32), "w": torch.ones(2)}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    torch.save(state, tmp_path / "a.pt")
    for source in ("dcp", "a.pt"):
        with pytest.raises(reshard.ReshardError, match=r"'packed'.*complex32 is not supported"):
            reshard.open(tmp_path / source)
        assert list(reshard.open(tmp_path / source, exclude="packed")) == ["w"]


def test_without_checksums(tmp_path):
    state = {"a": torch.ones(2), "b": torch.zeros(2)}
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save(state, checkpoint_id=tmp_path / "plain")
        save_zstd(state, tmp_path / "zstd")
    finally:
        torch.serialization.set_crc32_options(True)
    for source in ("plain", "zstd"):
        assert_same_tensors(reshard.open(tmp_path / source), state)


def save_without_collectives(folder):
    rank = torch.distributed.get_rank()
    dcp.save({"own": rank, "same": 7, "w": torch.full((2,), rank)}, checkpoint_id=folder, use_collectives=False)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch's DCP has no use_collectives")
def test_metadata_for_each_rank_keeps_what_differs(tmp_path):
    run_ranks(2, save_without_collectives, tmp_path)
    opened = reshard.open(tmp_path)
    assert dict(opened.objects) == {"own": RankValues((0, 1)), "same": 7}
    with pytest.raises(reshard.ReshardError, match="'w' differs"):
        opened["w"][...]


def test_the_loader_finds_every_entry_beside_an_empty_dict(tmp_path):
    """One dict that is stored whole would make it look for all entries as torch 2.3 names them."""
    torch.save({"w": torch.ones(2), "optimizer": {"state": {}, "param_groups": [{"lr": 0.5}]}}, tmp_path / "a.pt")
    with pytest.warns(reshard.ReshardWarning, match="empty dicts.*optimizer.state"):
        reshard.convert(tmp_path / "a.pt", tmp_path / "out", to="dcp")
    state = {"w": torch.zeros(2), "optimizer": {"state": {}, "param_groups": [{"lr": 0.0}]}}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert (state["w"].tolist(), state["optimizer"]["param_groups"]) == ([1, 1], [{"lr": 0.5}])


def test_accelerate_with_all_that_save_state_writes(tmp_path):
    folder = copy_of("accelerate-fsdp2", tmp_path)
    dcp.save({"model": {"w": torch.ones(2)}}, checkpoint_id=folder / "pytorch_model_fsdp_1")
    torch.save({"last_epoch": 4}, folder / "scheduler.bin")
    torch.save({}, folder / "training_args.bin")
    for rank in range(2):
        torch.save({"step": rank}, folder / f"random_states_{rank}.pkl")
    with pytest.warns(reshard.ReshardWarning, match="Did not read training_args.bin"):
        opened = reshard.open(folder)
    assert_same_tensors(opened, expected_tensors("accelerate-fsdp2") | {"model_1.w": torch.ones(2)})
    assert opened.objects["scheduler.last_epoch"] == 4
    assert opened.objects["random_states"] == RankValues(({"step": 0}, {"step": 1}))


def test_accelerate_with_a_broken_optimizer(tmp_path):
    folder = copy_of("accelerate-fsdp2", tmp_path)
    (folder / "optimizer_0" / ".metadata").unlink()
    with pytest.raises(reshard.ReshardError, match=r"optimizer_0 has no \.metadata"):
        reshard.open(folder)
    expected = {name: t for name, t in expected_tensors("accelerate-fsdp2").items() if name.startswith("model.")}
    assert_same_tensors(reshard.open(folder, include="model.*"), expected)


@pytest.mark.parametrize("first", ["plain", "turned"])
def test_like_shards_with_other_strides_give_one_fingerprint_in_any_order_of_reading(first, tmp_path):
    square = torch.arange(64.0).reshape(8, 8)
    state = {"plain": square, "turned": (square + 1).T, "plain too": square + 2, "turned too": (square + 3).T}
    dcp.save(state, checkpoint_id=tmp_path)
    fresh, used = open_source(tmp_path).tensors, open_source(tmp_path).tensors
    assert not used["turned"].tile(0).is_row_major
    assert read_array(first, used[first]).tolist() == state[first].tolist()
    plans = [Plan([Transfer(name, tensor, None) for name, tensor in tensors.items()]) for tensors in (fresh, used)]
    assert plans[0].fingerprint == plans[1].fingerprint
    assert_same_tensors(reshard.open(tmp_path), state)
