"""The steps that senders and receivers take together.

::

    open      all open their states. If each is as it was, and nothing is computed, they go on with "prepare"
    take      the senders get hold of their state, and note whether its tensors are still the planned ones
    offer     they tell the receivers their values and, for a new plan, their tensors and who holds which part
    match     the receivers find each entry of their state in that; a mismatch ends here
    plan      only for a new plan: each receiving rank orders its boxes from ranks that hold them
    prepare   the last step after which no weight has changed
    move      the messages go from rank to rank
    finish    the receivers compute what their reading options call for, and hand their objects the values
"""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from hashlib import sha256
from typing import Self

import torch
import torch.distributed as dist

from reshard.distributed.joint_team import JointTeam, Line
from reshard.distributed.meeting import Member, meet
from reshard.distributed.nccl_link import gpu_identity
from reshard.distributed.team import Team, explain
from reshard.errors import InvalidError, ReshardError
from reshard.pause import without_gc
from reshard.text import count, natural_order, some
from reshard.training.live.state import State
from reshard.training.ranks.teams import own_rank, ranks_of, seconds_of
from reshard.training.transfer import encoding
from reshard.training.transfer.lending import Lender, Loan
from reshard.training.transfer.messages import Parts, pair_order
from reshard.training.transfer.routine import Routine
from reshard.training.transfer.side import Findings, Offering, Side, Unused


@dataclass(frozen=True)
class TransferReport:
    version: int  # counted from 1
    nbytes: int  # of tensor data, that this rank has sent or received


def _job_name(ranks: tuple[int, ...]) -> str:
    if len(ranks) == 1:
        return uuid.uuid4().hex
    world = dist.distributed_c10d._get_default_store().compare_set("reshard/job", "", uuid.uuid4().hex)
    return sha256(world + repr(ranks).encode()).hexdigest()[:32]


class Session:
    """One rank's end of the transfers. A sender has a ``loan``, and a number of ``receivers`` to wait for."""

    def __init__(
        self,
        state: object,
        make_side: Callable[[JointTeam, Team, Lender], Side],
        store: dist.Store,
        group: dist.ProcessGroup | None,
        timeout: float | timedelta | None,
        loan: Loan | None = None,
        receivers: int = 0,
    ) -> None:
        if not isinstance(store, dist.Store):
            raise InvalidError(f"The store must be a torch.distributed.Store, not a {type(store).__name__}.")
        job, seconds = Team(ranks_of(group), own_rank()), seconds_of(timeout, group)
        self._sends, store = loan is not None, dist.PrefixStore("reshard/transfer", store)
        own = Member(self._sends, _job_name(job.ranks), job.size, job.position, job.rank, uuid.uuid4().hex)
        self._team = team = JointTeam(meet(store, own, receivers, seconds), own, store, seconds)
        self._lender = Lender(team, team.senders, loan or Loan({}))
        self._side: Side | None = make_side(team, job, self._lender)
        self._state, self._lines = state, list[Line]()
        self._routine: Routine | None = None
        self._gpu: torch.device | None = None
        self._planned = self._computing = self._mixed = False
        self._version = 0
        try:
            with self._at_work() as side:
                self._get_ready(side)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Hang up, and free all buffers. A later call of the other side raises."""
        self._side = self._state = None
        self._team.close()

    @contextmanager
    def _at_work(self) -> Iterator[Side]:
        if (side := self._side) is None:
            raise ReshardError(f"This {type(self).__name__} is closed. Make a new one, and so must the other side.")
        try:
            with self._team.working():
                self._team.agree("arrive", tuple)  # which may take long, and so with the collector on
                with without_gc():
                    yield side
        except Exception as error:
            raise ReshardError(f"{explain(error)} {self._condition()}") from error
        finally:
            self._lender.release()
            side.release()

    def _condition(self) -> str:
        weights = "The receivers' weights" if self._sends else "This job's weights"
        if self._mixed:
            return f"{weights} may now be mixed, part old and part new: do not use them until a transfer succeeds."
        held = f"still version {self._version}" if self._version else "unchanged"
        return f"{weights} are not mixed: they are {held}."

    def _transfer(self) -> TransferReport:
        team = self._team
        with self._at_work() as side:
            self._get_ready(side)
            if self._computing:
                team.agree("lend the tiles", self._lender.lend)
            with self._lender.serving() if self._computing else nullcontext():
                team.agree("prepare", side.prepare)
                # Whoever fails before this line knows that no other rank gets past the next.
                self._mixed = True
                team.agree("begin", tuple)
                with team.leaving_on_error(), torch.inference_mode():
                    nbytes = side.move(self._lines)
                team.agree("finish", side.finish)
        self._mixed, self._version = False, self._version + 1
        return TransferReport(self._version, nbytes)

    def _get_ready(self, side: Side) -> None:
        opened: list[tuple[State | None, Parts | None]] = []
        routine, given = self._routine, self._state

        def open_state() -> bool:
            state, parts = None, routine.parts_of(given) if routine and isinstance(given, dict) else None
            if parts is None:
                state = State(given)
                parts = routine.parts_of(state) if routine else None
            opened.append((state, parts))
            return parts is not None

        is_routine = self._team.agree("open the state", open_state, min)
        [(state, parts)] = opened
        if is_routine:
            side.resume(state or State({}), parts or {})
        else:
            self._routine, state = None, state or State(given)
            self._agree_on_plan(side, state)
            self._routine = None if self._computing or side.computes else Routine(state, side.parts)
        self._lender.compare_copies()

    def _agree_on_plan(self, side: Side, state: State) -> None:
        team, planned, self._planned = self._team, self._planned, False
        anew = self._lender.take(state if self._sends else State({})) or not planned
        _, offer, values = team.agree("offer", lambda: side.offer(anew), _same_offer)
        found = team.agree("match", lambda: side.match(state, offer, values), _merged_findings)
        if team.agree("settle", lambda: self._settle(side, found), _merged_changes, self._refuse_unused) or anew:
            routes = team.agree("plan", lambda: [(self._gpu and gpu_identity(self._gpu), side.plan())], operator.add)
            with team.leaving_on_error():
                self._connect(side, routes)
            self._computing = team.agree("take the orders", lambda: side.take_orders(self._lines), max)
        self._planned = True

    def _settle(self, side: Side, found: Findings) -> tuple[Unused, bool]:
        unused, changed = side.settle(found)
        parts = side.parts.values() if side.may_use_gpu and dist.is_nccl_available() else ()
        gpu, before = next((part.device for part in parts if part.is_cuda), None), self._gpu
        self._gpu = gpu
        return unused, changed or gpu != before

    def _refuse_unused(self, found: tuple[Unused, bool]) -> bool:
        for job, names in found[0].items():
            if names:
                raise ReshardError(
                    f"The state of {self._team.job_names[job]} has no place for {count(len(names), 'entry', 'entries')}"
                    f" of the sender: {some(sorted(names, key=natural_order))}. Leave them out with exclude=, or change"
                    " their names with rename= or recipe=."
                )
        return found[1]

    def _connect(self, side: Side, routes: Sequence[tuple[str | None, list[int]]]) -> None:
        """``routes`` has each member's GPU, and the senders that it orders from."""
        team, own = self._team, self._team.position
        pairs = [(sender, receiver) for receiver, (_, senders) in enumerate(routes) for sender in senders]
        width = max(team.senders, team.size - team.senders)
        team.disconnect()
        self._lines = []
        for sender, receiver in sorted((pair for pair in pairs if own in pair), key=lambda p: pair_order(p, width)):
            gpus = {routes[sender][0], routes[receiver][0]} - {None}
            self._lines.append(team.connect(receiver if self._sends else sender, self._gpu if len(gpus) == 2 else None))
            side.pass_orders(self._lines[-1])


def _same_offer(a: Offering, b: Offering) -> Offering:
    if b[0] not in (None, a[0]):
        raise ReshardError("The sender's ranks would send different tensors. Give all of them the same options.")
    return a


def _merged_unused(a: Unused, b: Unused) -> Unused:
    return a | {job: list(set(names).intersection(a.get(job, names))) for job, names in b.items()}


def _merged_findings(a: Findings, b: Findings) -> Findings:
    candidates = a[1] | {job: encoding.common_candidates(a[1].get(job, {}), theirs) for job, theirs in b[1].items()}
    return _merged_unused(a[0], b[0]), candidates


def _merged_changes(a: tuple[Unused, bool], b: tuple[Unused, bool]) -> tuple[Unused, bool]:
    return _merged_unused(a[0], b[0]), a[1] or b[1]
