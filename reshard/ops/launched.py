"""The team of a process that torchrun or Slurm's srun started, on gloo."""

from __future__ import annotations

import os
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from reshard.engine.budget import available_cores
from reshard.engine.execute import Advance
from reshard.errors import DamagedError, ReshardError
from reshard.ops.team import Progress, Team

T = TypeVar("T")
_JOIN_TIMEOUT = timedelta(minutes=10)
_WORK_TIMEOUT = timedelta(days=7)  # a dead worker shows at once by its closed connection; a slow one is waited for
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    host: str
    port: int
    hosts_store: bool
    restarts: int = 0


def first_host(node_list: str) -> str:
    """
    >>> first_host("rack[2-3]-gpu[07,09-12],login1")
    'rack2-gpu07'
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def launch_of(environment: Mapping[str, str]) -> Launch | None:
    """How this process was launched; None if it is on its own."""
    if environment.get("RESHARD_ALONE", "0") not in ("", "0"):
        return None
    try:
        if "TORCHELASTIC_RUN_ID" in environment:
            rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
            hosts_store = rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            restarts = int(environment.get("TORCHELASTIC_RESTART_COUNT", 0))
            return Launch(
                rank, size, environment["MASTER_ADDR"], int(environment["MASTER_PORT"]), hosts_store, restarts
            )
        # A batch script has SLURM_NTASKS too, but only the tasks of an srun have a step.
        if (size := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            rank = int(environment["SLURM_PROCID"])
            host = environment.get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"])
            step = int(environment.get("SLURM_JOB_ID", 0)) * 31 + int(environment.get("SLURM_STEP_ID", 0))
            return Launch(rank, size, host, int(environment.get("MASTER_PORT", 20_000 + step % 10_000)), rank == 0)
    except (KeyError, ValueError) as error:
        raise ReshardError(
            f"The launcher's environment is incomplete ({error}). To run as one process, set RESHARD_ALONE=1."
        ) from None
    return None


def team_of(launch: Launch | None) -> Team:
    if launch and launch.size > 1:
        return GlooTeam(launch)
    team = Team()
    team.restarted = bool(launch and launch.restarts)
    return team


@dataclass(frozen=True)
class _Failure:
    message: str | None  # None from a worker that stopped because another had failed
    damage: bool = False


class _StoppedError(Exception):
    """Another worker has failed."""


class GlooTeam(Team):
    def __init__(self, launch: Launch) -> None:
        import torch.distributed as dist

        self.rank, self.size = launch.rank, launch.size
        self._broken = False
        try:
            server = dist.TCPStore(launch.host, launch.port, None, launch.hosts_store, _JOIN_TIMEOUT)
            self._store = dist.PrefixStore(f"reshard/{self._attempt(server)}", server)
            dist.init_process_group(
                "gloo", store=self._store, rank=self.rank, world_size=self.size, timeout=_WORK_TIMEOUT
            )
        except RuntimeError as error:
            raise ReshardError(
                f"The {self.size} workers did not meet at {launch.host}:{launch.port} ({_first_line(error)}). "
                "Run the same command on all of them; to run as one process, set RESHARD_ALONE=1."
            ) from None
        hosts, restarts = zip(*self.gather((socket.gethostname(), launch.restarts)), strict=True)
        self.restarted = any(restarts)
        self.cores = max(1, min(available_cores(), (os.cpu_count() or 1) // hosts.count(hosts[self.rank])))

    def _attempt(self, server: Any) -> str:
        """torchrun's store outlives a restart, and its nodes do not count restarts alike: so count arrivals."""
        attempt, place = divmod(server.add(f"reshard/arrivals/{self.size}", 1) - 1, self.size)
        complete = f"reshard/complete/{self.size}/{attempt}"
        if place == self.size - 1:
            server.set(complete, "1")
        server.wait([complete])
        return f"{self.size}/{attempt}"

    def _exchange(self, value: object) -> list[Any]:
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            self._broken = True
            raise ReshardError(f"A worker was lost ({_first_line(error)}). Run the command again.") from None
        return values

    def gather(self, value: T) -> list[T]:
        return self._unless_failed(self._exchange(value))

    def _unless_failed(self, values: list[T]) -> list[T]:
        for value in values:
            if isinstance(value, _Failure) and value.message is not None:
                self._broken = True
                raise (DamagedError if value.damage else ReshardError)(value.message)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._broken:
                raise
            # All exchanges are alike, so this one meets whichever the others come to next.
            with suppress(RuntimeError):
                self._store.add("failed", 1)
            message = str(error) if isinstance(error, ReshardError) else f"Worker {self.rank} failed: {error!r}"
            values = self._exchange(
                _Failure(None if isinstance(error, _StoppedError) else message, isinstance(error, DamagedError))
            )
            self._broken = True
            if isinstance(error, _StoppedError):
                self._unless_failed(values)
            raise

    @contextmanager
    def tracking(self, progress: Progress | None, done: int, total: int) -> Iterator[Advance]:
        finished, failed = threading.Event(), threading.Event()
        unreported: list[int] = []

        def report() -> None:
            try:
                while not finished.wait(_POLL_SECONDS):
                    reported = self._store.add("done", sum(unreported.pop() for _ in range(len(unreported))))
                    if progress and self.leads:
                        progress(done + reported, total)
                    if self._store.add("failed", 0):
                        failed.set()
            except RuntimeError:  # the store has gone with its host
                failed.set()

        def advance(nbytes: int) -> None:
            unreported.append(nbytes)
            if failed.is_set():
                raise _StoppedError

        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            yield advance
        finally:
            finished.set()
            reporter.join()

    def leave(self) -> None:
        """Wait for the leader to print: a launcher ends all workers as soon as one exits with an error."""
        import torch.distributed as dist

        with suppress(ReshardError):
            self._exchange(None)
        dist.destroy_process_group()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
