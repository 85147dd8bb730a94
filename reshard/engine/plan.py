"""Planning: what a run will read, and its division into tasks. Nothing here touches tensor data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from reshard.checkpoint.pieces import leaves
from reshard.checkpoint.tensor import Tensor
from reshard.engine.jobs import Job
from reshard.sharding.box import Box
from reshard.storage.blob import Blob, Memory

Task = list[tuple[Job, Box]]


def tasks(jobs: Iterable[Job], band_bytes: int) -> Iterator[Task]:
    """The bands of all jobs, in order. Small ones are grouped, so that each task is about one band of work."""
    task: Task = []
    task_bytes = 0
    for job in jobs:
        for band in job.bands(band_bytes // job.itemsize):
            task.append((job, band))
            task_bytes += band.numel * job.itemsize
            if 2 * task_bytes >= band_bytes:
                yield task
                task, task_bytes = [], 0
    if task:
        yield task


@dataclass
class Survey:
    """The stored bytes behind some tensors."""

    nbytes: int = 0
    checksummed_bytes: int = 0
    blobs: set[Blob] = field(default_factory=set)

    def add(self, tensor: Tensor, box: Box | None = None) -> None:
        """Look up every piece, which proves the box covered and its shards present and shaped as declared."""
        for piece in tensor.pieces(tensor.box if box is None else box):
            for leaf in leaves(piece.data):
                if not isinstance(leaf.extent.blob, Memory):
                    nbytes = min(piece.box.numel * leaf.dtype.itemsize, leaf.span(piece.box.lengths))
                    self.nbytes += nbytes
                    self.checksummed_bytes += nbytes if len(leaf.extent.crcs) else 0
                    self.blobs.add(leaf.extent.blob)


def survey(tensors: Iterable[Tensor]) -> Survey:
    found = Survey()
    for tensor in tensors:
        found.add(tensor)
    return found
