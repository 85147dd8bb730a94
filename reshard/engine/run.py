"""``run(plan, team)``: the one owner of buffers, checksums, journal and commit.

Each line is a step of the team, at which all learn of a failure anywhere::

    plan     members that share the units make sure that they have the same plan
    begin    the leader begins the target, and the others join in
    resume   the units of an interrupted run count as done if their bytes are there
    move     each member does its units, and makes what it wrote durable
    check    checksum blocks that no unit read whole are put together, and checked
    commit   the leader writes what depends on all units, and gives the target its name
"""

from __future__ import annotations

import operator
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import NamedTuple

from reshard.distributed.team import Advance, Progress, Team
from reshard.engine.budget import Budget
from reshard.engine.checksums import BlockKey, Fragments, OpenBlock, joined
from reshard.engine.journal import Receipt, Unchecked
from reshard.engine.plan import Plan, Sharing
from reshard.engine.units import deal
from reshard.engine.workers import OnDamage, Underway, Workers
from reshard.engine.writer import SinkWriter
from reshard.errors import ConnectionLostError, InvalidError, ReshardError
from reshard.text import brief

_MAX_RESTARTS = 6  # in a row, with no unit finished
_CHEAP_BLOCK = 1 << 20  # the rest of a block of this size is read sooner than the neighbours are asked


class Outcome(NamedTuple):
    bytes_read: int  # by this member
    bytes_resumed: int  # that an interrupted run had done


def run(
    plan: Plan,
    team: Team | None = None,
    budget: Budget | None = None,
    *,
    resume: bool = False,
    progress: Progress | None = None,
    on_damage: OnDamage | None = None,
) -> Outcome:
    """All members of the team must call this. With ``on_damage``, a damaged source does not stop the run."""
    if progress and not callable(progress):
        raise InvalidError(f"progress must be a function of the bytes done and in all, not {brief(progress)}.")
    team = team or Team()
    workers = Workers(budget or Budget.within(cores=team.cores), on_damage)
    with ExitStack() as stack:
        resumed = _Run(plan, team, workers, stack).all_steps(resume, progress)
    return Outcome(workers.bytes_read, resumed)


class _Run:
    def __init__(self, plan: Plan, team: Team, workers: Workers, stack: ExitStack) -> None:
        self._plan, self._team, self._workers, self._stack = plan, team, workers, stack
        self._shared, self._journalled = plan.sharing is not Sharing.OWN, plan.sharing is Sharing.UNITS
        self._writer: SinkWriter | None = None
        self._earlier: dict[int, Receipt] = {}
        self._receipts: list[Receipt] = []  # that the leader has yet to take in
        self._open: list[OpenBlock] = []  # that this member must check

    def all_steps(self, resume: bool, progress: Progress | None) -> int:
        plan, team = self._plan, self._team
        if self._shared:
            team.agree("plan", self._outline, operator.add, _check_same)
        if plan.target:
            self._begin(resume)
        resumed = sum(plan.sizes[unit] for unit in self._earlier)
        with plan.serving(), team.tracking(progress, resumed, sum(plan.sizes.values()) if progress else 0) as advance:
            verb = "write" if plan.target else "read"
            unchecked, largest = team.agree(verb, partial(self._move, advance), _merged, self._take_receipts)
        if largest > _CHEAP_BLOCK and not self._shared:
            self._borrow()
        if unchecked or largest:
            team.agree("check what was read", partial(self._settle, unchecked))
        if plan.target:
            team.agree("commit", self._commit)
        return resumed

    def _outline(self) -> list[object]:
        """What must be equal on all members that share the units."""
        plan, sizes = self._plan, self._plan.sizes
        if not self._journalled or self._team.size == 1:
            return []
        # Members that only read may each have their own copy of the source, whose fingerprint is another.
        return [plan.fingerprint if plan.target else hash((*sizes.values(), len(plan.source.divided_blocks)))]

    def _begin(self, resume: bool) -> None:
        plan, team, sink, target = self._plan, self._team, self._plan.sink, self._plan.target
        assert sink is not None
        assert target is not None

        def begin(_: None) -> tuple[str, Sequence[bytes]]:
            fingerprint = plan.fingerprint if self._journalled else None
            staging = target.begin(fingerprint, resume=resume, shared=self._journalled and team.size > 1)
            self._writer = SinkWriter(sink, target, self._stack.enter_context(staging))
            return staging.token, staging.earlier_notes

        token, notes = team.agree("begin", lambda: None, conclude=begin)
        receipts, valid = list(Receipt.parse(notes)), list[int]()

        def join() -> list[int]:
            """Returns the receipts of its share whose bytes are really there."""
            self._writer = writer = self._writer or SinkWriter(
                sink, target, self._stack.enter_context(target.join(token))
            )
            writer.staging.reserve(sink.sizes)
            own = range(team.position, len(receipts), team.size)
            self._workers.share(own, lambda n: valid.append(n) if writer.holds(receipts[n].written) else None)
            return valid

        self._earlier = {receipts[n].unit: receipts[n] for n in sorted(team.agree("join in", join, operator.add))}

    @cached_property
    def _left(self) -> dict[int, int]:
        return {unit: size for unit, size in self._plan.sizes.items() if unit not in self._earlier}

    def _move(self, advance: Advance) -> tuple[list[Receipt], int]:
        """Also returns the size of the largest block that this member has yet to check."""
        team, writer, plan = self._team, self._writer, self._plan
        self._units = dict.fromkeys(deal(self._left, team.size)[team.position] if self._shared else self._left)
        failures = 0
        while left := list(self._units):
            try:
                if writer:
                    writer.write_headers(writer.files_of(plan.units[unit] for unit in left))
                self._workers.move(plan, left, self._finish, advance, writer)
            except ConnectionLostError:  # an upload that breaks off cannot go on, but its unit can begin again
                failures = 1 if len(self._units) < len(left) else failures + 1
                if failures > _MAX_RESTARTS or not (writer and plan.in_order):
                    raise
                time.sleep(0.1 * 2**failures)
                writer.staging.drop_unfinished()
        if writer and not self._shared:
            writer.write_rest(plan.units)
        if writer and not team.leads:
            writer.staging.commit()
        self._open = joined(self._open)
        return self._receipts, max((block.extent.block_size for block in self._open), default=0)

    def _finish(self, unit: Underway) -> None:
        plan, writer, unchecked = self._plan, self._writer, []
        # Alone and with no journal, it need not know which blocks other units read parts of.
        divided = self._divided if self._journalled and (writer or self._team.size > 1) else {}
        for block in unit.verifier.open_blocks():
            if block.key in divided:
                unchecked.append(Unchecked(divided[block.key], block.tensor, list(block.fragments)))
            elif writer and self._journalled:  # a resumed run would not know of it
                self._workers.settle_one(block)
            else:
                self._open.append(block)
        receipt = Receipt(unit.number, [], unchecked)
        if writer:
            writer.write_footers(writer.files_of([plan.units[unit.number]]))
            receipt.written = unit.tally.written() if self._shared else []
            if self._journalled:
                writer.staging.note(receipt.line())
            if self._team.leads or not self._shared:
                if unit.tally.open:
                    writer.adopt(unit.tally.written(only_open=True))
                receipt.written = []
        if self._shared:
            self._receipts.append(receipt)
        del self._units[unit.number]

    @cached_property
    def _divided(self) -> dict[BlockKey, int]:
        return {key: number for number, key in enumerate(self._plan.source.divided_blocks)}

    def _take_receipts(self, moved: tuple[list[Receipt], int]) -> tuple[list[Unchecked], int]:
        """On the leader."""
        self._receipts, largest = moved
        return [block for receipt in (*self._earlier.values(), *self._receipts) for block in receipt.unchecked], largest

    def _borrow(self) -> None:
        """Takes the CRCs of the parts that other ranks have read of a large block, to be spared reading them."""
        large = {
            (block.extent.blob.name, *block.key[1:], block.extent.crcs[block.number]): block
            for block in self._open
            if block.extent.block_size > _CHEAP_BLOCK
        }
        neighbours = self._team.from_neighbours({key: list(block.fragments) for key, block in large.items()})
        for key, block in large.items():
            block.borrow(fragment for other in neighbours for fragment in other.get(key, ()))

    def _settle(self, unchecked: list[Unchecked]) -> None:
        team, divided = self._team, list(self._plan.source.divided_blocks.items()) if unchecked else []
        blocks: dict[int, OpenBlock] = {}
        for number, tensor, fragments in unchecked:
            (_, _, block), extent = divided[number]
            for fragment in fragments:
                blocks.setdefault(number, OpenBlock(extent, block, tensor, Fragments())).fragments.add(*fragment)
        self._workers.settle([*self._open, *map(blocks.__getitem__, sorted(blocks)[team.position :: team.size])])

    def _commit(self) -> None:
        if self._team.leads and (writer := self._writer):
            if self._shared:
                for receipt in (*self._earlier.values(), *self._receipts):
                    writer.adopt(receipt.written, resumed=receipt.unit in self._earlier)
                writer.write_rest(self._plan.units)
            writer.staging.commit()
        self._stack.close()


def _check_same(outlines: list[object]) -> None:
    if others := [worker for worker, outline in enumerate(outlines) if outline != outlines[0]]:
        raise ReshardError(
            f"Worker {others[0]} sees another source or other options than worker 0. "
            "Run the same command on all of them, on storage that they share."
        )


def _merged(a: tuple[list[Receipt], int], b: tuple[list[Receipt], int]) -> tuple[list[Receipt], int]:
    return a[0] + b[0], max(a[1], b[1])
