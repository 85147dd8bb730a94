"""Writing a sink: shared among a team, journalled for a later resume, and committed once."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import msgspec
from zlib_ng.zlib_ng import crc32

from reshard.engine.checksums import OpenBlock
from reshard.engine.execute import Advance, Executor
from reshard.engine.jobs import Slot, WriteJob
from reshard.engine.parcels import Parcel, deal, even_parcels, file_parcels, parcel_size
from reshard.engine.plan import Survey
from reshard.errors import ConnectionLostError
from reshard.formats.base import Part, Sink
from reshard.ops.sharing import Unchecked, check_same_plan, portable, settle_together
from reshard.ops.team import Progress, Team
from reshard.storage.folder import Staging, Target

_MAX_RESTARTS = 6  # in a row, with no parcel finished


class Receipt(msgspec.Struct, array_like=True):
    """All that the rest of a run needs to know of a finished parcel."""

    parcel: int
    written: list[list[tuple[int, int, int, int]]]  # for each portion: slot, start, length, CRC
    unchecked: list[Unchecked]

    def line(self) -> bytes:
        text = msgspec.json.encode(self)
        return b"%08x%s" % (crc32(text), text)

    @staticmethod
    def parse(lines: Iterable[bytes]) -> Iterator[Receipt]:
        """Passes over the line that a crash has cut short."""
        whole = (line[8:] for line in lines if line[:8] == b"%08x" % crc32(line[8:]))
        return (msgspec.json.decode(text, type=Receipt) for text in whole if text)


def plan_parcels(sink: Sink, target: Target) -> list[Parcel]:
    if target.sequential:
        return file_parcels(sink.transfers, target.max_open_files(sink.sizes))
    return even_parcels([transfer.tensor for transfer in sink.transfers])


class Writing:
    """One worker's part in writing a sink."""

    def __init__(self, sink: Sink, target: Target, found: Survey, executor: Executor, team: Team) -> None:
        self._sink, self._target, self._found, self._executor, self._team = sink, target, found, executor, team
        self.parcels = plan_parcels(sink, target)
        tensors = [transfer.tensor for transfer in sink.transfers]
        self._sizes = {number: parcel_size(parcel, tensors) for number, parcel in enumerate(self.parcels)}

    def run(self, plan: str, *, resume: bool = False, progress: Progress | None = None) -> int:
        """Write and commit. Returns the bytes of tensor data that an interrupted run had done already."""
        team = self._team
        check_same_plan(team, plan)
        with ExitStack() as stack, team.failing_together():
            staging = (
                stack.enter_context(self._target.begin(plan, resume=resume, shared=team.size > 1))
                if team.leads
                else None
            )
            token, notes = team.gather(staging and (staging.token, staging.earlier_notes))[0] or ("", ())
            staging = staging or stack.enter_context(self._target.join(token))
            if team.leads or self._target.sequential:
                staging.reserve(self._sink.sizes)

            earlier = self._still_valid(staging, notes)
            resumed = sum(self._sizes[number] for number in earlier)
            left = {number: size for number, size in self._sizes.items() if number not in earlier}
            mine = deal(left, team.size)[team.rank]
            with team.tracking(progress, resumed, sum(self._sizes.values())) as advance:
                own = self._write_with_retries(staging, mine, advance)
                if not team.leads:
                    staging.commit()
                receipts = [*earlier.values(), *chain.from_iterable(team.gather(own))]
            settle_together(team, self._executor, self._found, (block for r in receipts for block in r.unchecked))
            if team.leads:
                for blob in self._found.blobs:
                    blob.check_unchanged()
            team.gather(None)

            if team.leads:
                written_here = set(mine)
                self._finish(staging, [receipt for receipt in receipts if receipt.parcel not in written_here])
                staging.commit()
            team.gather(None)
        return resumed

    def _written(self, receipt: Receipt) -> Iterator[tuple[Slot, int, int, int]]:
        for portion, written in zip(self.parcels[receipt.parcel], receipt.written, strict=True):
            slots = self._sink.transfers[portion.tensor].slots
            yield from ((slots[position], start, length, crc) for position, start, length, crc in written)

    def _still_valid(self, staging: Staging, notes: Sequence[bytes]) -> dict[int, Receipt]:
        """The receipts of earlier runs whose bytes are really there."""
        receipts = list(Receipt.parse(notes))
        valid: list[int] = []

        def check(position: int, reader: object) -> None:
            written = self._written(receipts[position])
            if all(staging.holds(slot.places(start, length), crc) for slot, start, length, crc in written):
                valid.append(position)

        self._executor.share(range(self._team.rank, len(receipts), self._team.size), check)
        return {receipts[i].parcel: receipts[i] for i in sorted(chain.from_iterable(self._team.gather(valid)))}

    def _own_slots(self, parcels: Iterable[int]) -> Iterator[tuple[Slot, int]]:
        """For a sequential target: the slots that only these parcels write, and their sizes."""
        for number in parcels:
            for position, _, only in self.parcels[number]:
                transfer = self._sink.transfers[position]
                for slot in (transfer.slots[i] for i in only or ()):
                    yield slot, slot.box.numel * transfer.tensor.dtype.itemsize

    def _files(self, parcels: Iterable[int]) -> set[str]:
        return {key for slot, size in self._own_slots(parcels) for key, _, _ in slot.places(0, size)}

    def _write_with_retries(self, staging: Staging, numbers: list[int], advance: Advance) -> list[Receipt]:
        """An upload that breaks off cannot go on, but its parcel can begin again."""
        receipts: dict[int, Receipt] = {}
        failures = 0
        while left := [number for number in numbers if number not in receipts]:
            finished_before = len(receipts)
            try:
                self._write_parcels(staging, left, advance, receipts)
            except ConnectionLostError:
                failures = 1 if len(receipts) > finished_before else failures + 1
                if failures > _MAX_RESTARTS or not self._target.sequential:
                    raise
                time.sleep(0.1 * 2**failures)
                staging.drop_unfinished()
                for slot, _ in self._own_slots(number for number in left if number not in receipts):
                    if slot.digest:
                        slot.digest.reset()
        return list(receipts.values())

    def _write_parcels(
        self, staging: Staging, numbers: list[int], advance: Advance, receipts: dict[int, Receipt]
    ) -> None:
        transfers = self._sink.transfers
        jobs = {
            n: [WriteJob(transfers[i], staging.write, box, only) for i, box, only in self.parcels[n]] for n in numbers
        }
        _write_parts(staging, self._sink.headers, self._files(numbers))

        def finished(number: int, blocks: list[OpenBlock]) -> None:
            if files := self._files([number]):
                _write_parts(staging, self._sink.footers(), files)
            receipt = Receipt(number, [job.written for job in jobs[number]], portable(blocks, self._found))
            staging.note(receipt.line())
            receipts[number] = receipt

        self._executor.run_parcels(jobs, finished, advance)

    def _finish(self, staging: Staging, of_others: list[Receipt]) -> None:
        """Write all that is not elements, and that no parcel's worker had to write itself."""
        write = (lambda *_: None) if self._target.sequential else staging.write
        for receipt in of_others:
            for slot, start, length, crc in self._written(receipt):
                slot.note_written(write, start, length, crc)
        files = self._sink.sizes.keys() - self._files(range(len(self.parcels)))
        _write_parts(staging, chain(self._sink.headers, self._sink.footers()), files)
        for key, data in self._sink.documents():
            staging.put(key, data)


def _write_parts(staging: Staging, parts: Iterable[Part], files: set[str]) -> None:
    for part in parts:
        if part.key in files:
            staging.write(*part)
