"""Jobs whose ranks hold different things: their own random state, DDP's buffers, pipeline stages."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import reshard
from reshard import PerRank
from tests.support.ranks import needs_fsdp2_on_the_cpu, run_pythons, run_ranks
from tests.support.tensors import assert_same_tensors
from tests.support.training import error_of, whole


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def per_rank(first, **policy):
    rank = dist.get_rank()
    rng = torch.Generator().manual_seed(first + rank).get_state()
    return {"rng": PerRank(rng, **policy), "loader": PerRank(Loader(first + rank), **policy)}


def loaded(path, **policy):
    state = per_rank(100, **policy)
    report = reshard.load(state, path)
    seed = torch.Generator().set_state(state["rng"].value).initial_seed()
    return seed, state["loader"].value.position, sorted(report.resized)


def layers(numbers, seed):
    stage = nn.Sequential()
    for number in numbers:
        torch.manual_seed(seed + number)
        stage.add_module(f"layer{number}", nn.Linear(3, 3))
    return stage


def stage_state(numbers, seed, mesh=None):
    stage = layers(numbers, seed)
    if mesh:
        fully_shard(stage, mesh=mesh)
    return {"model": stage, "optimizer": torch.optim.Adam(stage.parameters(), lr=0.1 + seed)}


def step(state):
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach() * 2
    state["optimizer"].step()
    return {name: whole(tensor) for name, tensor in state["model"].state_dict().items()}


def on_two_ranks(folder):
    reshard.async_save(per_rank(0), folder / "two").result()

    def job(seed):
        torch.manual_seed(seed)
        model = torch.compile(DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state, fresh = job(0), job(1)
    ddp = state["model"]._orig_mod
    ddp(torch.arange(12.0).reshape(4, 3) * (dist.get_rank() + 1)).pow(3).sum().backward()
    state["optimizer"].step()
    reshard.save(state, folder / "ddp")
    reshard.load(fresh, folder / "ddp")
    return ddp.module.state_dict(), fresh["model"]._orig_mod.module.state_dict()


def on_four_ranks(folder):
    found, rank = {}, dist.get_rank()
    reshard.save(per_rank(0), folder / "four")
    found["same size"] = loaded(folder / "four")
    found["error"] = error_of(loaded, folder / "two")
    found["not PerRank"] = error_of(reshard.load, {"loader": Loader(0)}, folder / "four")
    for policy in ("keep", "cycle"):
        found[policy] = loaded(folder / "two", on_resize=policy)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    state = stage_state([(0, 1, 2), (3, 4)][rank // 2], 0, mesh["dp"])
    step(state)
    reshard.save(state, folder / "stages")
    other = stage_state([(0, 1), (2,), (3,), (4,)][rank], 50)
    report = reshard.load(other, folder / "stages")
    found["stages"] = step(other), report.unused
    both_from_zero = {"model": stage_state([0], rank // 2, mesh["dp"])["model"]}
    found["same names"] = error_of(reshard.save, both_from_zero, folder / "no")
    return found


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    return folder, run_ranks(2, on_two_ranks, folder), run_ranks(4, on_four_ranks, folder)


def test_each_rank_gets_its_own_state_back(jobs):
    assert [found["same size"] for found in jobs[2]] == [(rank, rank, []) for rank in range(4)]
    assert all("PerRank" in found["not PerRank"] for found in jobs[2])


def test_more_ranks_need_a_policy_and_its_outcome_is_reported(jobs):
    for rank, found in enumerate(jobs[2]):
        assert "was saved by 2 ranks, and this job has 4" in found["error"]
        assert found["keep"] == (100 + rank, 100 + rank, ["loader", "rng"])
        assert found["cycle"] == (rank % 2, rank % 2, ["loader", "rng"])


def test_fewer_ranks_may_combine_the_saved_values(jobs):
    def total(values, rank, world_size):
        return {"position": sum(value["position"] for value in values[rank::world_size])}

    loader = Loader(0)
    with pytest.warns(reshard.ReshardWarning, match="saved by 4 ranks, loaded by 1"):
        reshard.load({"loader": PerRank(loader, on_resize=total)}, jobs[0] / "four")
    assert loader.position == 0 + 1 + 2 + 3


def test_ddp_saves_the_buffers_that_it_would_broadcast(jobs):
    (first, first_loaded), (second, second_loaded) = jobs[1]
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    assert_same_tensors(reshard.open(jobs[0] / "ddp", include="model.*", strip_prefix="model."), first)
    assert "optimizer.state.0.weight.exp_avg" in reshard.open(jobs[0] / "ddp")
    assert_same_tensors(first_loaded, first)
    assert_same_tensors(second_loaded, first)


def test_pipeline_stages_are_cut_anew_with_their_optimizers(jobs):
    reference = stage_state(range(5), 0)
    step(reference)
    tensors = {name: tensor for found in jobs[2] for name, tensor in found["stages"][0].items()}
    torch.testing.assert_close(tensors, step(reference))
    assert [found["stages"][1] for found in jobs[2]] == [[]] * 4


def test_stages_that_use_the_same_names_are_refused(jobs):
    assert all("Pipeline stages and experts need names of their own" in found["same names"] for found in jobs[2])


@needs_fsdp2_on_the_cpu
def test_the_example_resumes_on_another_world_size(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "resume_example.py"
    [(out, errors, status)] = run_pythons(tmp_path, [([script], {})])
    assert status == 0, errors
    assert "3 ranks resume from step 3" in out
    assert "The weights equal those of an uninterrupted run" in out
