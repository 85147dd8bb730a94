"""A real job resumes through torch's own loaders from each format that is written for them, on another mesh."""

import pytest
import torch

import reshard
from tests.support import fsdp_job
from tests.support.ranks import needs_fsdp2_on_the_cpu, run_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = [pytest.mark.filterwarnings("ignore::reshard.ReshardWarning"), needs_fsdp2_on_the_cpu]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run_ranks(3, fsdp_job.train_and_save, {"fsdp": 3}, folder)[0]


def assert_resumed(found, expected):
    assert_same_tensors(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1])  # sums over other ranks round in another way


@pytest.mark.parametrize(("written", "mesh"), [("dp=2,tp=2", {"dp": 2, "tp": 2}), ("dp=5", {"fsdp": 2})], ids=str)
def test_from_dcp(run, written, mesh, tmp_path):
    folder, expected = run
    reshard.convert(folder / "dcp", tmp_path / "out", to="dcp", mesh=written)
    for found in run_ranks(reshard.Mesh(mesh).size, fsdp_job.resume_from_dcp, mesh, tmp_path / "out"):
        assert_resumed(found, expected)


def test_from_one_file(run, tmp_path):
    folder, expected = run
    reshard.convert(folder / "dcp", tmp_path / "out.pt")
    job = fsdp_job.Job(None, seed=1)
    job.take_named_state(torch.load(tmp_path / "out.pt", weights_only=True, mmap=True))
    assert_resumed(job.now_and_after_a_step(), expected)


def test_from_one_file_whose_optimizer_has_numbers_for_names(run, tmp_path):
    folder, expected = run
    reshard.convert(folder / "verl", tmp_path / "out.pt")
    job, state = fsdp_job.Job(None, seed=1), torch.load(tmp_path / "out.pt", weights_only=True)
    job.model.load_state_dict(state["model"])
    job.optimizer.load_state_dict(state["optim"])
    job.scheduler.load_state_dict(state["extra_state"]["lr_scheduler"])
    assert_resumed(job.now_and_after_a_step(), expected)


@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"ddp": 2, "fsdp": 2}, {"dp": 2, "tp": 2}], ids=str)
def test_from_rank_files_of_another_world_size(run, mesh, tmp_path):
    folder, expected = run
    with pytest.warns(reshard.ReshardWarning, match="3 ranks each saved their own extra_state.rng.cpu"):
        reshard.convert(folder / "verl", tmp_path / "out", to="verl", mesh=mesh)
    results = run_ranks(reshard.Mesh(mesh).size, fsdp_job.resume_from_rank_files, mesh, tmp_path / "out")
    for rank, (found, seed) in enumerate(results):
        assert_resumed(found, expected)
        assert seed == 100 + rank % 3
    assert reshard.diff(folder / "verl", tmp_path / "out", exclude="extra_state.rng.*").equal


def test_from_rank_files_made_of_dcp(run, tmp_path):
    folder, expected = run
    reshard.convert(folder / "dcp", tmp_path / "out", to="verl", mesh="fsdp=2", rename=["scheduler.*=lr_scheduler.*"])
    for found, _ in run_ranks(2, fsdp_job.resume_from_rank_files, {"fsdp": 2}, tmp_path / "out"):
        assert_resumed(found, expected)
