"""A rank that stops is named by all the others, and one that is only slow is waited for."""

import os
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import reshard
from tests.support.ranks import run_ranks, side_by_side
from tests.support.training import all_rows, error_of, own_rows

TIMEOUT = 2
SILENT, STUCK, GONE = "no sign of life from rank {} for 2 seconds", "work of rank {} has made no", "with rank {},"


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(*_):
    threading.Event().wait()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save(state, folder, **options):
    reshard.save(state, folder / "next", **options)


def export(state, folder, **options):
    reshard.save(state, folder / "next.safetensors", **options)


def save_while_training(state, folder, **options):
    future = reshard.async_save(state, folder / "next", **options)
    while not future.done():
        torch.ones(100).sum()
        time.sleep(0.001)
    future.result()


def load(state, folder, **options):
    reshard.load(state, folder / "good", **options)


def load_shared(state, folder, **options):
    reshard.load({"w": torch.zeros(32, 1024)}, folder / "good", share_reads=True, **options)


def begin(folder, **options):
    """Does the imports too, which take longer on some ranks than on others."""
    state = {"w": own_rows(dist.get_rank())}
    reshard.save(state, folder / "good", **options)
    reshard.load(state, folder / "good", **options)
    dist.barrier()
    return state


def meet_fault(folder, call, operation, fault, culprit):
    state = begin(folder)
    if dist.get_rank() == culprit:
        setattr(os, operation, fault)
    return [error_of(call, state, folder, timeout=TIMEOUT), error_of(save, state, folder)]


FAULTS = [
    (save, "pwrite", freeze, 0, SILENT),
    (save, "pwrite", freeze, 3, SILENT),
    (save, "pwrite", hang, 2, STUCK),
    (save, "rename", hang, 0, STUCK),
    (save, "pwrite", die, 3, GONE),
    (export, "pwrite", freeze, 0, SILENT),
    (export, "pwrite", hang, 0, STUCK),
    (save_while_training, "pwrite", freeze, 2, SILENT),
    (save_while_training, "pwrite", hang, 1, STUCK),
    (load, "preadv", freeze, 1, SILENT),
    (load_shared, "preadv", hang, 3, STUCK),
]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    def launch(folder, call, operation, fault, culprit, _):
        return run_ranks(4, meet_fault, folder, call, operation, fault, culprit, lost=culprit)

    return side_by_side(tmp_path_factory, launch, FAULTS)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[0].__name__}-{case[1]}-{case[2].__name__}-{case[3]}")
def test_the_others_name_a_rank_that_stops(faults, case):
    (folder, launched), (*_, culprit, words) = faults[case], case
    for errors in launched.result():
        assert all(words.format(culprit) in error for error in errors), errors
    assert not list(folder.glob("next*"))
    assert torch.equal(reshard.open(folder / "good")["w"][...], all_rows(range(4)))


def stay_away(folder, met):
    """The call has no timeout of its own."""
    state = begin(folder)
    group = dist.new_group([0, 1, 2], timedelta(seconds=TIMEOUT))
    if met and dist.get_rank() < 3:
        reshard.load(state, folder / "good", process_group=group, timeout=240)
    dist.barrier()
    if dist.get_rank() == 1:
        hang()
    return dist.get_rank() < 3 and error_of(load, state, folder, process_group=group)


def test_a_rank_that_never_calls_is_given_up_after_the_groups_timeout(tmp_path_factory):
    def launch(folder, met):
        return run_ranks(4, stay_away, folder, met, lost=1)

    for _, launched in side_by_side(tmp_path_factory, launch, [(False,), (True,)]).values():
        for error in launched.result()[:2]:
            assert SILENT.format(1) in error


def hang_everywhere(folder):
    state = begin(folder)
    release, pwrite = threading.Event(), os.pwrite

    def hang_in_turn(*arguments):
        """So the second rank hears that the first is stuck before it knows that of itself."""
        time.sleep(dist.get_rank() * TIMEOUT / 2)
        release.wait()
        return pwrite(*arguments)

    os.pwrite = hang_in_turn
    error = error_of(reshard.async_save(state, folder / "next", timeout=TIMEOUT).result)
    release.set()
    for thread in threading.enumerate():
        if thread.name == "reshard.async_save":
            thread.join()
    return error


def test_a_background_save_fails_if_the_storage_hangs_for_all(tmp_path):
    assert all("has made no progress" in error for error in run_ranks(2, hang_everywhere, tmp_path))
    assert not (tmp_path / "next").exists()


class Laborious:
    def state_dict(self):
        end = time.monotonic() + 1.5 * TIMEOUT * (dist.get_rank() == 2)
        while time.monotonic() < end:
            sum(range(1000))
        return {"n": 1}

    def load_state_dict(self, state):
        pass


def be_slow(folder):
    state, pwrite, fsync, delays = begin(folder), os.pwrite, os.fsync, [1.5 * TIMEOUT]

    def trickle(fd, data, offset):
        time.sleep(TIMEOUT / 4)
        return pwrite(fd, memoryview(data).cast("B")[:8000], offset)

    def sync_at_length(fd):
        with suppress(IndexError):
            time.sleep(delays.pop())
        fsync(fd)

    if dist.get_rank() == 1:
        os.pwrite = trickle
    if dist.get_rank() == 0:
        os.fsync = sync_at_length
    save(state | {"object": Laborious()}, folder, timeout=timedelta(seconds=TIMEOUT))
    return delays


def test_ranks_that_compute_write_or_sync_for_longer_than_the_timeout_are_waited_for(tmp_path):
    assert run_ranks(3, be_slow, tmp_path)[0] == []
    assert torch.equal(reshard.open(tmp_path / "next")["w"][...], all_rows(range(3)))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", True, timedelta(0)])
@pytest.mark.parametrize("call", [reshard.save, reshard.async_save, reshard.load])
def test_a_timeout_must_be_a_time(tmp_path, call, timeout):
    assert "is no time to wait" in error_of(call, {"w": torch.ones(1)}, tmp_path / "a", timeout=timeout)
    assert not list(tmp_path.iterdir())
