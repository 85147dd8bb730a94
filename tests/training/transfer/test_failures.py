"""A mismatch is refused on both sides before data moves, and a lost rank is named by all the others."""

import os
import signal
import threading
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing._internal.two_tensor import TwoTensor

import reshard
from reshard.distributed.joint_team import Line
from tests.support.jobs import Ranks, assert_holds, cut, in_threads, run_jobs, weights
from tests.support.ranks import side_by_side
from tests.support.training import error_of

TIMEOUT = 3
NOT_MIXED, MIXED = "weights are not mixed: they are", "weights may now be mixed"


def ones(**shapes):
    return {name: torch.ones(shape) for name, shape in shapes.items()}


def mismatches(rank):
    """The sender's state, the receiver's, and words of the error. Only one rank of a job may see the cause."""
    return [
        (ones(weight=3), ones(weight=3) | ones(weihgt=3) if rank else ones(weight=3), "lacks 1 entry of the state"),
        (ones(a=3, b=3), ones(a=3), "has no place for 1 entry of the sender: b."),
        (ones(a=3) | {"step": 1}, ones(a=3), "has no place for 1 entry of the sender: step."),
        (ones(a=(2, 3)), ones(a=(3, 2) if rank else (2, 3)), "On rank 1 of the receiver: Tensor 'a' has the shape"),
        (ones(a=3), {"a": torch.ones(3, dtype=torch.int32)}, "Only floats of 16 bits or more are cast"),
        (ones(a=3 + rank), ones(a=3), "has the shape [3] on rank 0 and [4] on rank 1"),
        ({"a": torch.arange(3.0).roll(rank)}, ones(a=3), "ranks 0 and 1 hold different values under the name 'a'"),
        ({"a": Fraction(1, 3)}, {"a": 0}, "only a pickle could carry"),
    ]


def refuse_all(store, sends):
    for ours, theirs, words in mismatches(dist.get_rank()):
        state = {name: 5 * value for name, value in ours.items()} if sends else theirs
        error = error_of(reshard.Sender if sends else reshard.Receiver, state, store)
        assert words in error, error
        assert f"{NOT_MIXED} unchanged" in error
        assert all((value == 1).all() for value in theirs.values() if torch.is_tensor(value))
    options = {"dtype": "bf16"} if sends and dist.get_rank() else {}
    assert "the same options" in error_of(reshard.Sender if sends else reshard.Receiver, ones(a=3), store, **options)


def test_mismatches_are_refused_on_all_ranks_of_both_sides(tmp_path):
    run_jobs(tmp_path, Ranks(2, refuse_all, (True,)), Ranks(2, refuse_all, (False,)))


def test_a_later_mismatch_leaves_the_last_version_and_can_be_put_right():
    def send(store):
        with reshard.Sender(state := {"a": torch.full((3,), 1.0)}, store, delta=True, timeout=60) as sender:
            sender.send()
            state["a"] = torch.full((4,), 2.0)
            error = error_of(sender.send)
            state["a"] = torch.full((3,), 3.0)
            return error, sender.send().version

    def receive(store):
        with reshard.Receiver(state := {"a": torch.zeros(3)}, store, timeout=60) as receiver:
            receiver.receive()
            error = error_of(receiver.receive)
            assert state["a"].tolist() == [1] * 3
            report = receiver.receive()
        assert state["a"].tolist() == [3] * 3
        return error, report.version

    for error, version in in_threads(send, receive):
        assert f"{NOT_MIXED} still version 1" in error
        assert version == 2


def freed():
    state = {"a": torch.ones(8)[4:]}
    state["a"].untyped_storage().resize_(0)
    return state


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (freed, lambda: ones(a=4), "On rank 0 of the sender: The storage of 'a' has been freed"),
        (lambda: ones(a=4), freed, "On rank 0 of the receiver: The storage of 'a' has been freed"),
        (lambda: ones(a=4), lambda: {"a": TwoTensor(torch.ones(4), torch.ones(4))}, "is not one dense tensor"),
        (lambda: nn.BatchNorm1d(3), lambda: nn.BatchNorm1d(4), "has the shape [3]"),  # which loads by a hook
        (lambda: nn.BatchNorm1d(3, affine=False), lambda: nn.BatchNorm1d(3), "lacks 2 entries of the state"),
    ],
)
def test_what_would_fail_halfway_is_refused_before(ours, theirs, words):
    for error in in_threads(
        lambda store: error_of(lambda: reshard.Sender(ours(), store, timeout=60).send()),
        lambda store: error_of(lambda: reshard.Receiver(theirs(), store, timeout=60).receive()),
    ):
        assert words in error
        assert f"{NOT_MIXED} unchanged" in error


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def fail():
    raise MemoryError("no room")


def meet_fault(store, sends, fault, midway, culprit):
    """The first version arrives. Messages of the second are under way when the fault comes ``midway``."""
    mesh, wholes = init_device_mesh("cpu", (2,)), {"w": weights("w", (128, 4096), dtype=torch.uint8).repeat(128, 1)}
    state = {"w": cut(wholes["w"] if sends else torch.zeros_like(wholes["w"]), mesh, [Shard(int(sends))])}
    end = (reshard.Sender if sends else reshard.Receiver)(state, store, timeout=60)
    move = end.send if sends else end.receive
    move()
    end._team._timeout = TIMEOUT  # which a busy machine could miss while the jobs start
    if dist.get_rank() == culprit:
        if not midway:
            fault()
        wait, count = Line._wait, iter(range(99))
        Line._wait = lambda *arguments: fault() if next(count) == 2 else wait(*arguments)
    errors = [error_of(move), error_of(move)]
    if not midway:
        assert_holds(state, wholes)
    return errors


FAULTS = [
    ("sender", 0, die, True, "lost contact with rank 0 of the sender"),
    ("receiver", 1, die, True, "lost contact with rank 1 of the receiver"),
    ("sender", 1, die, False, "lost contact with rank 1 of the sender"),
    ("sender", 1, freeze, True, "no sign of life from rank 1 of the sender for 3 seconds"),
    ("receiver", 0, freeze, True, "no sign of life from rank 0 of the receiver for 3 seconds"),
    ("receiver", 1, freeze, False, "no sign of life from rank 1 of the receiver for 3 seconds"),
    ("sender", 0, hang, True, "the work of rank 0 of the sender has made no progress"),
    ("receiver", 0, fail, True, "lost contact with rank 0 of the receiver"),
]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    def launch(folder, side, culprit, fault, midway, _):
        lost = {name: culprit if name == side else None for name in ("sender", "receiver")}
        jobs = [Ranks(2, meet_fault, (name == "sender", fault, midway, rank), rank) for name, rank in lost.items()]
        return run_jobs(folder, *jobs)

    return side_by_side(tmp_path_factory, launch, FAULTS)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[0]}-{case[1]}-{case[2].__name__}-{case[3]}")
def test_the_others_name_a_lost_rank_and_say_whether_the_weights_are_mixed(faults, case):
    (_, launched), (*_, midway, words) = faults[case], case
    errors = [error for job in launched.result() for rank in job for error in rank]
    assert len(errors) == 6
    for error in errors:
        assert words in error, errors
        assert (MIXED if midway else f"{NOT_MIXED} still version 1") in error


def test_a_side_that_closes_is_missed_and_a_new_pair_meets_on_the_same_store():
    def send(store):
        for value in (1.0, 2.0):
            with reshard.Sender({"a": torch.full((3,), value)}, store, timeout=60) as sender:
                sender.send()
        assert "This Sender is closed" in error_of(sender.send)

    def receive(store):
        for value in (1.0, 2.0):
            with reshard.Receiver(state := {"a": torch.zeros(3)}, store, timeout=60) as receiver:
                receiver.receive()
                assert "lost contact with rank 0 of the sender" in error_of(receiver.receive)
            assert state["a"].tolist() == [value] * 3

    in_threads(send, receive)


def test_those_that_wait_in_vain_say_for_whom():
    store, state = dist.HashStore(), ones(a=1)
    assert "no Sender has come" in error_of(reshard.Receiver, state, store, timeout=0.5)
    assert "all ranks of 0 of 2 receiving jobs" in error_of(reshard.Sender, state, store, receivers=2, timeout=0.5)
    assert "the Sender has gone" in error_of(reshard.Receiver, state, store, timeout=0.5)

    def receive_twice(store):
        reshard.Receiver(state, store, timeout=60).close()
        return error_of(reshard.Receiver, state, store, timeout=0.5)

    errors = in_threads(lambda _: reshard.Sender(state, store, timeout=60).close(), lambda _: receive_twice(store))
    assert "went ahead without this job" in errors[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"store": "localhost:29500"}, "must be a torch.distributed.Store"),
        ({"receivers": 0}, "no number of receiving jobs"),
        ({"timeout": 0}, "no time to wait"),
        ({"renam": "a=b"}, "Did you mean 'rename'"),
        ({"to": "vllm"}, "Pass to='hf'"),
        ({"also": "folder"}, "does not apply to live state"),
    ],
)
def test_bad_arguments_are_refused_without_waiting(options, words):
    assert words in error_of(reshard.Sender, ones(a=1), **{"store": dist.HashStore(), **options})
