"""The executor: threads that take tasks in order, each with buffers of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.tensor import Tensor
from reshard.engine.budget import Budget
from reshard.engine.checksums import Ledger, OnMismatch, OpenBlock, raise_mismatch
from reshard.engine.jobs import FillJob, Job
from reshard.engine.plan import Task, tasks
from reshard.engine.prefetch import prefetch
from reshard.engine.reader import Reader
from reshard.engine.threads import share
from reshard.sharding.box import Box

T = TypeVar("T")
Advance = Callable[[int], None]  # told of each task's bytes, from any thread

_MAX_SLICE_OVERREAD = 2 << 20
_SMALL_BAND = 256 << 10  # tasks of such bands take turns: their threads would only pass the GIL back and forth


@dataclass(eq=False)
class _Running:
    """A parcel whose tasks are under way."""

    number: int
    ledger: Ledger
    bytes_left: int
    remote: bool


class Executor:
    """Runs jobs. Keep one to reuse its buffers; it serves one run at a time."""

    def __init__(self, budget: Budget, on_mismatch: OnMismatch = raise_mismatch) -> None:
        self.budget, self._on_mismatch = budget, on_mismatch
        self._readers = [Reader(budget.band_bytes) for _ in range(budget.threads)]

    @property
    def bytes_read(self) -> int:
        return sum(reader.bytes_read for reader in self._readers)

    def run(self, jobs: Iterable[Job], advance: Advance | None = None) -> None:
        """Run the jobs, and check every checksum that guards what they read."""
        self.settle(self.run_unsettled(jobs, advance))

    def run_unsettled(self, jobs: Iterable[Job], advance: Advance | None = None) -> list[OpenBlock]:
        """Run the jobs. Returns the checksum blocks that they read only in part, which are still unchecked."""
        found: list[OpenBlock] = []
        self.run_parcels({0: list(jobs)}, lambda _, blocks: found.extend(blocks), advance)
        return found

    def run_parcels(
        self,
        parcels: Mapping[int, Sequence[Job]],
        finished: Callable[[int, list[OpenBlock]], None],
        advance: Advance | None = None,
        *,
        in_step: bool = False,
    ) -> None:
        """Run groups of jobs, with no pause between them. ``finished`` gets each one's number and unchecked blocks.

        With ``in_step`` no thread runs far ahead of another, for a target that must put their writes in order.
        """
        lock, turn = threading.Lock(), threading.Lock()

        def all_tasks() -> Iterator[tuple[_Running, Task]]:
            for number, jobs in parcels.items():
                nbytes = sum(job.nbytes for job in jobs)
                parcel = _Running(number, Ledger(self._on_mismatch), nbytes, _reads_remote(jobs))
                for task in tasks(jobs, self.budget.band_bytes) if nbytes else [Task([], 0)]:
                    yield parcel, task

        def run_task(reader: Reader, item: tuple[_Running, Task]) -> None:
            parcel, (bands, nbytes) = item
            reader.ledger = parcel.ledger
            with turn if nbytes < len(bands) * _SMALL_BAND and not parcel.remote else nullcontext():
                _run_bands(bands, reader, parcel.remote)
            with lock:
                parcel.bytes_left -= nbytes
                last = not parcel.bytes_left
            if last:
                finished(parcel.number, parcel.ledger.open_blocks())
            if advance:
                advance(nbytes)

        self.share(all_tasks(), run_task, in_step=in_step)

    def settle(self, blocks: Iterable[OpenBlock]) -> None:
        def settle_block(reader: Reader, block: OpenBlock) -> None:
            with reader.buffer() as buffer:
                reader.bytes_read += block.settle(buffer, self._on_mismatch)

        self.share(blocks, settle_block)

    def share(self, items: Iterable[T], work: Callable[[Reader, T], None], *, in_step: bool = False) -> None:
        share(items, [partial(work, reader) for reader in self._readers], in_step=in_step)


def _reads_remote(jobs: Sequence[Job]) -> bool:
    """Judged by the first piece, as a checkpoint lies in one place."""
    job = next((job for job in jobs if job.nbytes), None)
    pieces = [next(tensor.pieces(job.box)) for tensor in job.sources] if job else []
    return any(leaf.extent.blob.remote for piece in pieces for leaf, _ in piece.stored_arrays())


def _run_bands(bands: list[tuple[Job, Box]], reader: Reader, remote: bool) -> None:
    with ExitStack() as stack:
        if remote:
            pieces = (piece for job, band in bands for tensor in job.sources for piece in tensor.pieces(band))
            reader.prefetched = prefetch(pieces, [stack.enter_context(reader.buffer()) for _ in range(2)])
            stack.callback(reader.prefetched.clear)
        for job, band in bands:
            reader.name = job.name
            job.run(band, reader)


def read_array(name: str, tensor: Tensor, box: Box | None = None) -> Array:
    """A box of a tensor, in memory.

    A slice reads only what it needs, so a checksum over a much larger range (a whole zip entry) stays unchecked.
    """
    box = tensor.box if box is None else box
    out = np.empty(box.lengths, tensor.dtype.numpy)
    executor = Executor(Budget.within())
    blocks = executor.run_unsettled([FillJob(name, tensor, box, out)])
    executor.settle(b for b in blocks if box == tensor.box or sum(map(len, b.gaps)) <= _MAX_SLICE_OVERREAD)
    return out
