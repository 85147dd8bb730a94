"""The executor: threads that take tasks in order, each with buffers of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.tensor import Tensor
from reshard.engine.budget import Budget
from reshard.engine.checksums import Ledger, OpenBlock
from reshard.engine.jobs import FillJob, Job
from reshard.engine.plan import Task, tasks
from reshard.engine.reader import Reader
from reshard.sharding.box import Box

T = TypeVar("T")
Advance = Callable[[int], None]  # told of each task's bytes, from any thread

_MAX_SLICE_OVERREAD = 2 << 20


class Executor:
    """Runs jobs. Keep one to reuse its buffers; it serves one run at a time."""

    def __init__(self, budget: Budget, ledger: Ledger | None = None) -> None:
        self.budget = budget
        self.ledger = ledger or Ledger()
        self._readers = [Reader(budget.band_bytes, self.ledger) for _ in range(budget.threads)]

    @property
    def bytes_read(self) -> int:
        return sum(reader.bytes_read for reader in self._readers)

    def run(self, jobs: Iterable[Job], advance: Advance | None = None) -> None:
        """Run the jobs, and check every checksum that guards what they read."""
        self.settle(self.run_unsettled(jobs, advance))

    def run_unsettled(self, jobs: Iterable[Job], advance: Advance | None = None) -> list[OpenBlock]:
        """Run the jobs. Returns the checksum blocks that they read only in part, which are still unchecked."""

        def run_task(task: Task, reader: Reader) -> None:
            for job, band in task:
                reader.name = job.name
                job.run(band, reader)
            if advance:
                advance(sum(band.numel * job.itemsize for job, band in task))

        self.ledger.open_blocks()  # of a run that failed
        self._share(tasks(jobs, self.budget.band_bytes), run_task)
        return self.ledger.open_blocks()

    def settle(self, blocks: Iterable[OpenBlock]) -> None:
        def settle_block(block: OpenBlock, reader: Reader) -> None:
            with reader.buffer() as buffer:
                reader.bytes_read += block.settle(buffer)

        self._share(iter(blocks), settle_block)

    def _share(self, items: Iterator[T], work: Callable[[T, Reader], None]) -> None:
        """Work through ``items`` on all threads. The first error, or Ctrl-C, stops them all before it is raised."""
        first = list(islice(items, len(self._readers)))
        items = chain(first, items)
        lock = threading.Lock()
        errors: list[BaseException] = []

        def work_through(reader: Reader) -> None:
            try:
                while not errors:
                    with lock:
                        item = next(items, None)
                    if item is None:
                        return
                    work(item, reader)
            except BaseException as error:
                errors.append(error)

        helpers = [threading.Thread(target=work_through, args=(reader,)) for reader in self._readers[1 : len(first)]]
        for helper in helpers:
            helper.start()
        work_through(self._readers[0])
        for helper in helpers:
            while helper.is_alive():
                try:
                    helper.join()
                except BaseException as interrupt:
                    errors.append(interrupt)
        if errors:
            raise errors[0]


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
