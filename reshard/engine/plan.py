"""Planning: what a run will read, and its division into tasks. Nothing here touches tensor data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from reshard.checkpoint.tensor import Tensor
from reshard.engine.jobs import Job
from reshard.engine.prefetch import REQUESTS_AT_ONCE
from reshard.engine.threads import share
from reshard.sharding.box import Box
from reshard.storage.blob import Blob, Extent, Memory


class Task(NamedTuple):
    bands: list[tuple[Job, Box]]
    nbytes: int


def tasks(jobs: Iterable[Job], band_bytes: int) -> Iterator[Task]:
    """The bands of all jobs, in order. Small ones are grouped, so that each task is about one band of work."""
    bands, nbytes = [], 0
    for job in jobs:
        for band in job.bands(band_bytes // job.itemsize):
            bands.append((job, band))
            nbytes += band.numel * job.itemsize
            if 2 * nbytes >= band_bytes:
                yield Task(bands, nbytes)
                bands, nbytes = [], 0
    if bands:
        yield Task(bands, nbytes)


@dataclass
class Survey:
    """The stored bytes behind some tensors."""

    nbytes: int = 0
    checksummed_bytes: int = 0
    extents: dict[Extent, int] = field(default_factory=dict)  # numbered alike in every process that makes this survey

    @property
    def blobs(self) -> set[Blob]:
        return {extent.blob for extent in self.extents}

    def add(self, tensor: Tensor, box: Box | None = None) -> None:
        """Look up every piece, which proves the box covered and its shards present and shaped as declared."""
        for piece in tensor.pieces(tensor.box if box is None else box):
            for leaf, shape in piece.stored_arrays():
                extent = leaf.extent
                if extent.crcs or not isinstance(extent.blob, Memory):
                    nbytes = min(piece.box.numel * leaf.dtype.itemsize, leaf.span(shape))
                    self.nbytes += nbytes
                    self.checksummed_bytes += nbytes if extent.crcs else 0
                    self.extents.setdefault(extent, len(self.extents))


def survey(tensors: Iterable[Tensor]) -> Survey:
    found, pending = Survey(), iter(tensors)
    for tensor in pending:
        found.add(tensor)
        if found.extents:
            break
    rest = list(pending)
    if any(blob.remote for blob in found.blobs):
        # Each lookup waits for a network. Tensors remember what they have looked up.
        share(rest, [lambda tensor: Survey().add(tensor)] * REQUESTS_AT_ONCE)
    for tensor in rest:
        found.add(tensor)
    return found
