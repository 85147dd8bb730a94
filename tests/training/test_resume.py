"""Stopping on one mesh and going on with another gives what an uninterrupted run gives."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reshard
from reshard.storage.staging import LocalWriter
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors
from tests.support.training import Job, assert_close


def dcp_state(job):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": job.scheduler, "step": job.state["step"]}


def first_half(folder):
    job = Job({"dp": 2}).train(3)
    reshard.save(job.state, folder / "ours")
    dcp.save(dcp_state(job), storage_writer=reshard.StorageWriter(folder / "plug-in"))
    dcp.save(dcp_state(job), checkpoint_id=folder / "dcp")
    for to in ("dcp", "torch"):
        reshard.save(job.state, folder / f"to-{to}", to=to)
    stopped = job.tensors()
    side_group = dist.new_group()
    writer = reshard.StorageWriter(folder / "plug-in-async")
    future = dcp.async_save(dcp_state(job), storage_writer=writer, process_group=side_group)
    job.train(3)
    future.result()
    return stopped, job.tensors()


SAVED = ["ours", "plug-in", "plug-in-async", "dcp", "to-dcp", "to-torch"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    stopped, uninterrupted = run_ranks(2, first_half, folder)[0]
    assert_close(uninterrupted, Job().train(6).tensors())
    return folder, stopped, uninterrupted


@pytest.mark.parametrize("name", SAVED)
def test_each_way_to_save_stores_the_same_tensors(run, name):
    folder, stopped, _ = run
    checkpoint = reshard.open(folder / name)
    assert_same_tensors(checkpoint, stopped)
    assert checkpoint.objects["step"] == 3
    assert checkpoint.objects["optimizer.param_groups.0.params"][:2] == ["embed.weight", "blocks.0.up.weight"]


def test_a_tied_weight_is_stored_once_in_the_shards_of_its_ranks(run):
    checkpoint = reshard.open(run[0] / "ours")
    assert checkpoint.aliases == {"model.head.weight": "model.embed.weight"}
    shards = [(s.shard_offsets, s.shard_lengths, s.placement) for s in checkpoint["model.embed.weight"].shards]
    assert shards == [((0, 0), (7, 6), "rank:0/cpu"), ((7, 0), (6, 6), "rank:1/cpu")]


def test_plain_zarr_opens_what_the_ranks_wrote(run):
    import zarr

    array = zarr.open_group(run[0] / "ours", mode="r")["model.embed.weight"][...]
    assert torch.equal(torch.from_numpy(array), run[1]["model.embed.weight"])


def second_half(folder, mesh):
    results = {}
    for name, options in (("ours", {}), ("dcp", {"share_reads": True})):
        job = Job(mesh, seed=1, lr=1.0)
        report = reshard.load(job.state, folder / name, **options)
        assert (report.missing, report.unused) == ([], [])
        results[name] = job.train(3).tensors()

    job = Job(mesh, seed=1, lr=1.0)
    state = dcp_state(job)
    dcp.load(state, storage_reader=reshard.StorageReader(folder / "plug-in"))
    set_state_dict(job.model, job.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    job.state["step"] = state["step"]
    results["plug-in"] = job.train(3).tensors()
    reshard.save(job.state, folder / "-".join(mesh))
    return results


@pytest.mark.parametrize(
    ("ranks", "mesh"), [(3, {"dp": 3}), (4, {"dp": 2, "tp": 2}), (4, {"replicate": 2, "dp": 2})], ids=str
)
def test_training_goes_on_with_another_mesh(run, ranks, mesh):
    folder, _, uninterrupted = run
    results = run_ranks(ranks, second_half, folder, mesh)[-1]
    for tensors in results.values():
        assert_close(tensors, uninterrupted)
    assert_same_tensors(reshard.open(folder / "-".join(mesh)), results["plug-in"])


@pytest.mark.parametrize("name", SAVED)
def test_training_goes_on_without_a_process_group(run, name):
    folder, _, uninterrupted = run
    job = Job(seed=1, lr=1.0)
    reshard.load(job.state, folder / name)
    assert_close(job.train(3).tensors(), uninterrupted)


def test_a_job_that_has_trained_on_goes_back(run):
    folder, stopped, _ = run
    job = Job(seed=1).train(5)
    reshard.load(job.state, folder / "ours")
    assert_same_tensors(job.tensors(), stopped)


def train_during_saves(folder):
    write, go_on = LocalWriter.write, threading.Event()

    def held_back(*arguments):
        assert go_on.wait(200)
        write(*arguments)

    LocalWriter.write = held_back
    job, moments = Job({"dp": 2}).train(1), []
    moments.append(job.tensors())
    future = reshard.async_save(job.state, folder / "step_1")
    job.train(2)
    assert not future.done()
    go_on.set()
    for step in (3, 4, 5):  # now the writing runs beside the collectives of the training
        moments.append(job.tensors())
        last = reshard.async_save(job.state, folder / f"step_{step}")
        assert future.done()
        job.train(1)
    last.result()
    return moments, job.tensors()


def test_async_save_keeps_the_moment_of_its_call_while_training_goes_on(run, tmp_path):
    moments, final = run_ranks(2, train_during_saves, tmp_path)[0]
    assert_same_tensors(final, run[2])
    for step, tensors in zip((1, 3, 4, 5), moments, strict=True):
        checkpoint = reshard.open(tmp_path / f"step_{step}")
        assert_same_tensors(checkpoint, tensors)
        assert checkpoint.objects["step"] == checkpoint.objects["scheduler.last_epoch"] == step


def overlap_plug_in_saves(folder):
    """The second save begins while the first is held in the middle of its writing."""
    begun, release, write = threading.Event(), threading.Event(), LocalWriter.write

    def held(writer, *arguments):
        if writer.target.name == "first":
            begun.set()
            release.wait()
        write(writer, *arguments)

    def state(value):
        return {f"w{i}": torch.full((3,), value + i) for i in range(4)}

    LocalWriter.write = held
    first = dcp.async_save(
        state(10), storage_writer=reshard.StorageWriter(folder / "first"), process_group=dist.new_group()
    )
    begun.wait()
    threading.Timer(0.5 * dist.get_rank(), release.set).start()  # the ranks need not finish in one order
    dcp.save(state(20), storage_writer=reshard.StorageWriter(folder / "second"))
    first.result()
    return state(10), state(20)


def test_saves_through_the_plug_in_may_overlap(tmp_path):
    first, second = run_ranks(2, overlap_plug_in_saves, tmp_path, timeout=60)[0]
    assert_same_tensors(reshard.open(tmp_path / "first"), first)
    assert_same_tensors(reshard.open(tmp_path / "second"), second)
