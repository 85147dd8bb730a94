"""Rank files on meshes that the corpus lacks. torch cuts the tensors, one rank after the other."""

import json

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import reshard
from reshard.checkpoint.objects import RankValues
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.ranks import run_ranks
from tests.support.sharding import as_rank
from tests.support.tensors import assert_same_tensors, raw

WEIGHT = torch.arange(70.0).reshape(14, 5)


def save_ranks(folder, sizes, state, name="model_world_size_{world}_rank_{rank}.pt"):
    world = reshard.Mesh(sizes).size
    for rank in range(world):
        with as_rank(rank, world):
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            torch.save(state(mesh, rank), folder / name.format(world=world, rank=rank))
    return folder


def cut(mesh, *placements):
    if torch.__version__ < "2.7":
        pytest.skip("this torch's distribute_tensor has no src_data_rank")
    return distribute_tensor(WEIGHT, mesh, placements, src_data_rank=None)


def test_ranks_are_sorted_as_numbers_and_buffers_keep_their_shapes(tmp_path):
    plain = {"one": torch.ones(1), "scalar": torch.tensor(2)}
    save_ranks(tmp_path, {"fsdp": 12}, lambda mesh, _: {"w": cut(mesh, Shard(0)), **plain}, "ckpt-rank{rank}.pt")
    assert_same_tensors(reshard.open(tmp_path), {"w": WEIGHT, **plain})


def test_a_job_of_one_rank_in_a_file_of_any_name(tmp_path):
    save_ranks(tmp_path, {"fsdp": 1}, lambda mesh, _: {"w": cut(mesh, Shard(0))}, "last.pt")
    assert_same_tensors(reshard.open(tmp_path), {"w": WEIGHT})


def test_partials_are_reduced_along_each_dimension_in_turn(tmp_path):
    values = torch.tensor([[1.0, 8.0, 3.0], [5.0, 2.0, 4.0]])

    def state(mesh, rank):
        local = values.flatten()[rank : rank + 1].clone()
        return {op: DTensor.from_local(local, mesh, [Partial(op), Partial(op)]) for op in ("sum", "max", "min")} | {
            "on_b": DTensor.from_local(values[0, rank % 3].reshape(1).clone(), mesh["b"], [Partial("avg")])
        }

    opened = reshard.open(save_ranks(tmp_path, {"a": 2, "b": 3}, state))
    found = {name: tensor[...].item() for name, tensor in opened.items()}
    assert found == {"model.sum": 23, "model.max": 8, "model.min": 1, "model.on_b": 4}


def test_replicas_that_differ_in_one_bit(tmp_path):
    def state(mesh, rank):
        local = WEIGHT.chunk(2)[rank % 2].clone()
        local.view(torch.int32)[0, 0] ^= rank == 3
        return {"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])}

    save_ranks(tmp_path, {"replicate": 2, "fsdp": 2}, state)
    with pytest.raises(reshard.ReshardError, match=r"'model.w' differs at \[7, 0\] between rank:1/cpu and rank:3/cpu"):
        reshard.open(tmp_path)["model.w"][...]
    assert_same_tensors(reshard.open(tmp_path, replicas="first"), {"model.w": WEIGHT})


def test_a_shard_with_the_right_count_and_the_wrong_shape(tmp_path):
    def state(mesh, rank):
        local = torch.ones((5, 7) if rank else (7, 5))
        return {"w": DTensor.from_local(local, mesh, [Shard(0)], shape=WEIGHT.shape, stride=WEIGHT.stride())}

    with pytest.raises(
        reshard.ReshardError, match=r"'model.w'.*rank_1.pt holds its shard as float32 of shape \[5, 7\]"
    ):
        reshard.open(save_ranks(tmp_path, {"fsdp": 2}, state))


def test_tied_weights_stay_tied(tmp_path):
    def state(mesh, _):
        weight = torch.nn.Parameter(cut(mesh, Shard(0)))
        return {"embed": weight.detach(), "head": weight.detach(), "other": weight.detach().clone()}

    assert reshard.open(save_ranks(tmp_path, {"fsdp": 2}, state)).aliases == {"model.head": "model.embed"}


def test_values_that_differ_are_kept_per_rank(tmp_path):
    folder = copy_of("ranks-fsdp2", tmp_path)
    for rank in range(3):
        state = {"step": 5, "position": rank, "rng": torch.full((2,), rank), "same": torch.ones(2)}
        torch.save(state, folder / f"extra_state_world_size_3_rank_{rank}.pt")
    opened = reshard.open(folder)
    assert (opened.objects["extra_state.step"], opened["extra_state.same"].shape) == (5, (2,))
    assert opened.objects["extra_state.position"] == RankValues((0, 1, 2))

    reshard.convert(folder, tmp_path / "same", to="verl")
    found = torch.load(tmp_path / "same" / "extra_state_world_size_3_rank_2.pt")
    torch.testing.assert_close(found, state)
    with pytest.warns(reshard.ReshardWarning, match="now a list of the ranks' values: extra_state.position"):
        reshard.convert(folder, tmp_path / "one.pt")
    assert torch.load(tmp_path / "one.pt")["extra_state"]["position"] == [0, 1, 2]


def test_the_flat_optimizer_of_fsdp1_is_not_taken_for_copies(tmp_path):
    folder = copy_of("ranks-fsdp2", tmp_path)
    for rank in range(3):
        state = {"state": {0: {"exp_avg": torch.full((9,), rank)}}}
        torch.save(state, folder / f"optim_world_size_3_rank_{rank}.pt")
    with pytest.raises(reshard.ReshardError, match="FSDP1 saves its optimizer so"):
        reshard.open(folder, replicas="first")
    assert "model.embed.weight" in reshard.open(folder, exclude="optim.*")


def test_several_world_sizes_in_one_folder(tmp_path):
    for world in (2, 3):
        save_ranks(tmp_path, {"fsdp": world}, lambda mesh, _: {"w": cut(mesh, Shard(0))})
    with pytest.raises(reshard.ReshardError, match="world sizes 2, 3"):
        reshard.open(tmp_path)
    assert len(reshard.open(tmp_path / "model_world_size_3_rank_1.pt")["model.w"].shards) == 3


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("sizes", [{"fsdp": 5}, {"replicate": 1, "fsdp": 3}, {"replicate": 3, "fsdp": 2}], ids=str)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch's meshes have other fields than those written")
def test_written_dtensors_are_what_torch_would_make(sizes, tmp_path):
    reshard.convert(checkpoint_of("hf-llama"), tmp_path / "out", to="verl", mesh=sizes)
    world, expected = reshard.Mesh(sizes).size, expected_tensors("hf-llama")
    expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    for rank in range(world):
        with as_rank(rank, world):
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            found = torch.load(tmp_path / "out" / f"model_world_size_{world}_rank_{rank}.pt", weights_only=True)
            assert found.keys() == expected.keys()
            for name, tensor in found.items():
                placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
                own = distribute_tensor(expected[name], mesh, placements, src_data_rank=None)
                assert (tensor._spec, raw(tensor.to_local())) == (own._spec, raw(own.to_local()))
                assert tensor.device_mesh.get_coordinate() == mesh.get_coordinate()
    assert json.loads((tmp_path / "out" / "fsdp_config.json").read_text())["world_size"] == world
    assert (tmp_path / "out" / "huggingface" / "config.json").exists()


@pytest.mark.parametrize(
    ("case", "mesh"), [("ranks-interleaved", None), ("ranks-fsdp2-tp", "dp=3,tp=2"), ("torch2.6-ranks", "fsdp=3")]
)
def test_written_files_read_back(case, mesh, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "out", to="verl", mesh=mesh)
    assert_same_tensors(reshard.open(tmp_path / "out"), expected_tensors(case))


def test_a_target_needs_a_mesh(tmp_path):
    with pytest.raises(reshard.ReshardError, match="--mesh fsdp=8"):
        reshard.convert(checkpoint_of("dcp-fsdp2"), tmp_path / "out", to="verl")


def save_sharded_tensors(folder):
    for kind, start in (("model", 0), ("optim", 1000)):
        spec = ChunkShardingSpec(0, ["rank:0/cpu"])
        torch.save(
            {f"w{i}": sharded_tensor.full(spec, (2,), start + i) for i in range(200)},
            folder / f"{kind}_world_size_1_rank_0.pt",
        )


@pytest.mark.filterwarnings("ignore:.*ShardedTensor.*")
def test_tensors_of_different_files_are_never_taken_for_tied(tmp_path):
    run_ranks(1, save_sharded_tensors, tmp_path)
    opened = reshard.open(tmp_path)
    assert opened.aliases == {}
    assert [opened[f"optim.w{i}"][0].item() for i in range(200)] == list(range(1000, 1200))
