"""The threads of one run. They take windows in order, each with buffers of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Advance
from reshard.engine.budget import Budget
from reshard.engine.checksums import ChecksumVerifier, OnMismatch, OpenBlock, raise_mismatch
from reshard.engine.cuts import Cuts
from reshard.engine.plan import Plan
from reshard.engine.reader import Reader
from reshard.engine.sink import Slots
from reshard.engine.summaries import Summaries
from reshard.engine.units import Band, Window
from reshard.engine.writer import SinkWriter, Tally, Write
from reshard.errors import DamagedError
from reshard.storage.blob import stored_blobs
from reshard.storage.threads import REQUESTS_AT_ONCE, share

T = TypeVar("T")
OnDamage = Callable[[DamagedError, Band | None], None]  # told of the band, unless it is a checksum that failed

_SMALL_BAND = 256 << 10  # off a network, windows of such bands take turns: threads would only pass the GIL around


@dataclass(eq=False)
class Underway:
    """A work unit whose windows are being moved."""

    number: int
    bytes_left: int
    verifier: ChecksumVerifier
    tally: Tally = field(default_factory=Tally)


class Workers:
    def __init__(self, budget: Budget, on_damage: OnDamage | None = None) -> None:
        """With ``on_damage``, the run goes on past damage."""
        self._budget, self._on_damage = budget, on_damage
        self._on_mismatch: OnMismatch = (lambda error: on_damage(error, None)) if on_damage else raise_mismatch
        self._cuts, self._summaries = Cuts(), Summaries()
        self._readers: list[Reader] = []
        self._idle: list[Reader] = []

    @contextmanager
    def _reader(self) -> Iterator[Reader]:
        """The one that was used last, so that threads which take turns also share their buffers."""
        try:
            reader = self._idle.pop()
        except IndexError:
            self._readers.append(reader := Reader(self._budget.band_bytes, self._cuts, self._summaries))
        try:
            yield reader
        finally:
            self._idle.append(reader)

    @property
    def bytes_read(self) -> int:
        return sum(reader.bytes_read.total for reader in self._readers)

    def move(
        self,
        plan: Plan,
        units: Sequence[int],
        finished: Callable[[Underway], object],
        advance: Advance | None = None,
        writer: SinkWriter | None = None,
    ) -> None:
        """Do these units, with no pause between them."""
        lock, turn = threading.Lock(), threading.Lock()
        waits = plan.fetches or bool(plan.target and plan.target.remote)

        def all_windows() -> Iterator[tuple[Underway, Window]]:
            for number in units:
                unit = Underway(number, plan.sizes[number], ChecksumVerifier(self._on_mismatch))
                yield from ((unit, window) for window in plan.windows(number, self._budget.band_bytes))

        def move(item: tuple[Underway, Window]) -> None:
            unit, (bands, nbytes) = item
            is_light = nbytes < len(bands) * _SMALL_BAND and not any(band.portion.sweep.condenses for band in bands)
            with ExitStack() as stack:
                with turn if is_light and not waits else nullcontext():
                    writes = self._read(stack.enter_context(self._reader()), unit, bands, writer)
                if writer:
                    writer.write(writes)
            with lock:
                unit.bytes_left -= nbytes
                last = not unit.bytes_left
            if last:
                finished(unit)
            if advance:
                advance(nbytes)

        # A sequential target must put the threads' writes in order, so none may run far ahead of another.
        self.share(all_windows(), move, waits=waits, in_step=plan.in_order)

    def _read(self, reader: Reader, unit: Underway, bands: list[Band], writer: SinkWriter | None) -> list[Write]:
        reader.begin(unit.verifier)
        lent: list[tuple[Band, Array]] = []
        try:
            for band in bands:
                (reader.name, tensor, into), box, portion = band
                reader.max_gap = portion.sweep.max_gap
                if isinstance(into, np.ndarray):
                    reader.fill(tensor, box, into if box.lengths == into.shape else into[box.slices])
                else:
                    lent.append((band, reader.lend(tensor, box)))
            reader.flush()
        except DamagedError as error:
            if not self._on_damage:
                raise
            for smaller in (apart := _apart(bands)):
                self._read(reader, unit, [smaller], writer)
            if not apart:
                self._on_damage(error, bands[0])
            return []
        for ((_, _, into), box, _), elements in lent:
            if not isinstance(into, Slots | np.ndarray | None):
                into(box, elements)
        return writer.prepare(lent, reader, unit.tally) if writer else []

    def fill(self, name: str, tensor: Tensor, out: Array) -> list[OpenBlock]:
        """Read a small tensor on this thread. Returns the checksum blocks that are still to be settled."""
        with self._one_version(), self._reader() as reader:
            reader.begin(ChecksumVerifier(self._on_mismatch))
            reader.name = name
            reader.fill(tensor, tensor.box, out)
            reader.flush()
        return reader.verifier.open_blocks()

    def settle(self, blocks: Iterable[OpenBlock]) -> None:
        self.share(blocks, self.settle_one)

    def settle_one(self, block: OpenBlock) -> None:
        with self._reader() as reader:
            reader.bytes_read.blobs[block.extent.blob] = 0
            reader.bytes_read.total += block.unread
            block.settle(reader.scratch.memory[: self._budget.band_bytes], self._on_mismatch)

    def share(
        self, items: Iterable[T], work: Callable[[T], object], *, waits: bool = False, in_step: bool = False
    ) -> None:
        with self._one_version():
            share(items, [work] * (self._budget.max_threads if waits else self._budget.threads), in_step=in_step)

    @contextmanager
    def _one_version(self) -> Iterator[None]:
        """Refuses what was read in here if its files have changed. Such a change may also look like damage."""
        try:
            yield
        except DamagedError:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        files = stored_blobs(blob for reader in self._readers for blob in reader.bytes_read.blobs)
        for reader in self._readers:
            reader.bytes_read.blobs.clear()
        threads = REQUESTS_AT_ONCE if any(file.remote for file in files) else 1
        share(files, [lambda file: file.check_unchanged()] * threads)


def _apart(bands: list[Band]) -> list[Band]:
    """Smaller reads that show where the damage lies: each band, or each shard of one. Empty if there are none."""
    if len(bands) > 1:
        return bands
    [band] = bands
    tensor = band.transfer.tensor
    parts = [
        band._replace(box=part)
        for _, box in tensor.spec.tiling(tensor.shape).under(band.box)
        if (part := box.intersect(band.box))
    ]
    return parts if len(parts) > 1 else []
