"""The ranks of one save or load, and how they agree.

They talk over gloo connections of their own. So a job needs no CPU backend, and nothing that a background save sends
can pair up with a collective of the training. Messages climb a tree and are merged on the way: what all ranks have in
common travels once along each edge, and no rank ever holds one message for each of the others.
"""

from __future__ import annotations

import os
import pickle
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from reshard.engine.budget import Budget, available_cores
from reshard.engine.execute import Advance, Executor
from reshard.errors import DamagedError, InvalidError, ReshardError

T = TypeVar("T")

_CONTROL, _NEVER_SENT = 0, 3  # tags; 1 and 2 are for the tiles that peers exchange
_PATIENCE = timedelta(days=1)  # for ranks that are at work; one that dies closes its connections, which shows at once
_NEIGHBOURS = 32
_POLL_SECONDS = 2.0


class _StoppedError(Exception):
    """This rank gave up its work because another one has failed."""


class _Failure(NamedTuple):
    rank: int | None  # None if it is no one rank's doing
    message: str
    damaged: bool


class _Report(NamedTuple):
    """What some ranks have to say about a step."""

    step: str
    value: Any = None
    failure: _Failure | None = None
    stopped: bool = False


def _failure(rank: int | None, error: Exception) -> _Failure:
    message = str(error) if isinstance(error, ReshardError) else f"{type(error).__name__}: {error}"
    return _Failure(rank, message, isinstance(error, DamagedError))


def check_same(ours: Mapping[str, object], theirs: Mapping[str, object], advice: str) -> None:
    """Refuse arguments of a collective call that differ between ranks."""
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            raise ReshardError(f"Some ranks have {key}={ours.get(key)}, and others {key}={theirs.get(key)}. {advice}")


def _first(value: T, _: T) -> T:
    return value


def _same(value: Any) -> Any:
    return value


class RankTeam:
    """All ranks must make the same calls in the same order, from one thread at a time."""

    def __init__(self, ranks: tuple[int, ...], rank: int, store: Any = None, timeout: timedelta = _PATIENCE) -> None:
        self.ranks, self.rank = ranks, rank  # as the default process group numbers them
        self.size, self.position = len(ranks), ranks.index(rank)
        self.broken = False
        self._store, self._timeout, self._steps = store, timeout, 0
        if self.size > 1:
            with self._contact():
                self._gloo: Any = dist.ProcessGroupGloo(store, self.position, self.size, timeout)
        host = socket.gethostname(), frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
        sharers = self.agree("meet", lambda: Counter([host]), lambda a, b: a + b)[host]
        self.executor = Executor(Budget.within(cores=max(1, available_cores() // sharers)))

    @property
    def leads(self) -> bool:
        return self.position == 0

    def agree(
        self,
        step: str,
        work: Callable[[], T],
        merge: Callable[[T, T], T] = _first,
        conclude: Callable[[T], object] = _same,
        *,
        arriving: bool = False,
    ) -> Any:
        """Run ``work`` on each rank, merge the results in rank order, and give all what the first concludes from them.

        If any of this fails anywhere, every rank raises, and the team can go on. ``arriving`` marks the first step
        of a call, for which a rank is waited for only as long as the process group would.
        """
        self._steps += 1
        own_error: Exception | None = None
        with self._breaking():
            try:
                report = _Report(step, work())
            except _StoppedError:
                report = _Report(step, stopped=True)
            except Exception as error:
                own_error, report = error, _Report(step, failure=_failure(self.rank, error))
                self._stop_the_others()
            report = self._merged(report, merge, self._timeout if arriving else _PATIENCE)
            if self.leads and report.failure is None:
                try:
                    report = _Report(step, conclude(report.value))
                except Exception as error:
                    own_error, report = error, _Report(step, failure=_failure(None, error))
            report = self._spread(report, self._timeout if arriving else _PATIENCE)
        if report.failure is None:
            return report.value
        rank, message, damaged = report.failure
        if self.size == 1 and isinstance(own_error, ReshardError):
            raise own_error
        where = "" if rank is None or self.size == 1 else f"On rank {rank}: "
        raise (DamagedError if damaged else ReshardError)(where + message) from own_error

    def _children(self) -> list[int]:
        """In a binomial tree, each child leads the ranks that follow those before it."""
        reach = self.position & -self.position or self.size
        offsets = (1 << bit for bit in range(reach.bit_length()) if 1 << bit < reach)
        return [self.position + offset for offset in offsets if self.position + offset < self.size]

    @property
    def _parent(self) -> int:
        return self.position & (self.position - 1)

    def _merged(self, report: _Report, merge: Callable[[Any, Any], Any], timeout: timedelta) -> _Report:
        for child in self._children():
            other: _Report = pickle.loads(self._receive_bytes(child, timeout))
            try:
                if other.step != report.step:
                    raise ReshardError(
                        f"Rank {self.rank} is about to {report.step}, and rank {self.ranks[child]} to {other.step}. "
                        "All ranks must make the same calls in the same order."
                    )
                if report.failure or other.failure:
                    report = report if report.failure else other
                elif report.stopped or other.stopped:
                    report = _Report(report.step, stopped=True)
                else:
                    report = _Report(report.step, merge(report.value, other.value))
            except Exception as error:
                report = _Report(report.step, failure=_failure(None, error))
        if not self.leads:
            self._send_bytes(self._parent, pickle.dumps(report), timeout)
        return report

    def _spread(self, report: _Report, timeout: timedelta) -> _Report:
        if self.size == 1:
            return report
        data = pickle.dumps(report) if self.leads else self._receive_bytes(self._parent, timeout)
        for child in reversed(self._children()):
            self._send_bytes(child, data, timeout)
        return report if self.leads else pickle.loads(data)

    def from_neighbours(self, value: T) -> list[T]:
        """The values of the few ranks next to this one. Nothing in between may fail, so ``agree`` just before."""
        data, found = pickle.dumps(value), []
        with self._breaking():
            for other in (self.position ^ mask for mask in range(1, _NEIGHBOURS)):
                if self.position < other < self.size:
                    self._send_bytes(other, data, _PATIENCE)
                if other < self.size:
                    found.append(pickle.loads(self._receive_bytes(other, _PATIENCE)))
                if other < self.position:
                    self._send_bytes(other, data, _PATIENCE)
        return found

    def _stop_the_others(self) -> None:
        if self.size > 1:
            with suppress(RuntimeError):  # they then learn of it when their work is done
                self._store.set(f"failed/{self._steps}", b"1")

    def watch(self) -> Advance | None:
        """For a long run within a step: ends it early if another rank has failed in that step."""
        key, due = f"failed/{self._steps}", time.monotonic() + _POLL_SECONDS

        def advance(_: int) -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + _POLL_SECONDS
                if self._store.check([key]):
                    raise _StoppedError

        return advance if self.size > 1 else None

    def send(self, position: int, data: torch.Tensor, tag: int, timeout: timedelta = _PATIENCE) -> None:
        with self._contact():
            self._gloo.send([data], position, tag).wait(timeout)

    def receive(self, position: int | None, out: torch.Tensor, tag: int, timeout: timedelta = _PATIENCE) -> None:
        """Fill ``out`` with what one rank sends, or any rank."""
        with self._contact():
            work = self._gloo.recv_anysource([out], tag) if position is None else self._gloo.recv([out], position, tag)
            work.wait(timeout)

    def _send_bytes(self, position: int, data: bytes, timeout: timedelta) -> None:
        self.send(position, torch.tensor([len(data)], device="cpu"), _CONTROL, timeout)
        self.send(position, torch.frombuffer(bytearray(data), dtype=torch.uint8), _CONTROL, timeout)

    def _receive_bytes(self, position: int, timeout: timedelta) -> bytes:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive(position, size, _CONTROL, timeout)
        data = bytearray(int(size))
        self.receive(position, torch.frombuffer(data, dtype=torch.uint8), _CONTROL, timeout)
        return bytes(data)

    @contextmanager
    def _contact(self) -> Iterator[None]:
        lost = "A rank has died, or has not made the same call. Restart the job from its last checkpoint."
        if self.broken:
            raise ReshardError(f"Rank {self.rank} has lost contact with the others. {lost}")
        try:
            yield
        except RuntimeError as error:
            raise ReshardError(f"Rank {self.rank} lost contact with the others ({error}). {lost}") from None

    @contextmanager
    def _breaking(self) -> Iterator[None]:
        """A rank that leaves a step halfway hangs up, so that those who wait for it fail too."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                # gloo has no call to close its connections, but closes them all when a wait times out.
                with suppress(ReshardError):
                    self.receive(None, torch.zeros(1, device="cpu"), _NEVER_SENT, timedelta(milliseconds=1))
                self.broken = True
            raise


_teams: dict[tuple[str, tuple[int, ...]], RankTeam] = {}
_world: list[object] = [None]  # the default process group that the teams belong to


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def team_of(group: dist.ProcessGroup | None) -> RankTeam:
    """The team of a process group, by default of all ranks; or of this process alone, if there is no group."""
    if not is_distributed():
        return team_of_ranks((0,), "main", str)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InvalidError(f"Rank {own_rank()} is not in the given process_group. Only its members may make this call.")
    ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

    def fresh_name() -> str:
        names = [uuid.uuid4().hex]
        dist.broadcast_object_list(names, ranks[0], group)
        return names[0]

    return team_of_ranks(ranks, "main", fresh_name)


def team_of_ranks(ranks: tuple[int, ...], lane: str, fresh_name: Callable[[], str]) -> RankTeam:
    """Teams in different lanes may be at work at the same time.

    A new team meets in the job's store under ``fresh_name()``, as a restarted job may find its old addresses there.
    """
    world = dist.distributed_c10d._get_default_store() if is_distributed() else None
    if world is not _world[0]:
        _teams.clear()
        _world[0] = world
    if (lane, ranks) not in _teams:
        store = dist.PrefixStore(f"reshard/{fresh_name()}", world) if world is not None and len(ranks) > 1 else None
        _teams[lane, ranks] = RankTeam(ranks, own_rank(), store, _group_timeout())
    return _teams[lane, ranks]


def _group_timeout() -> timedelta:
    with suppress(AttributeError, RuntimeError, ValueError, IndexError):  # torch has no public way to ask
        group = dist.distributed_c10d._get_default_group()
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
        return timeout
    return timedelta(minutes=30)
