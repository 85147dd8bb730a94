"""Planning: what a run will read, and its division into tasks. Nothing here touches tensor data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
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

    def add(self, tensor: Tensor, box: Box) -> None:
        """Look up every piece, which proves the box covered and its shards present and shaped as declared."""
        for piece in tensor.pieces(box):
            for leaf, shape in piece.stored_arrays():
                extent = leaf.extent
                if extent.crcs or not isinstance(extent.blob, Memory):
                    nbytes = min(piece.box.numel * leaf.dtype.itemsize, leaf.span(shape))
                    self.nbytes += nbytes
                    self.checksummed_bytes += nbytes if extent.crcs else 0
                    self.extents.setdefault(extent, len(self.extents))


def survey(tensors: Iterable[Tensor]) -> Survey:
    found, wanted = Survey(), [(tensor, tensor.box) for tensor in tensors]
    if is_remote(wanted):
        look_up(wanted)
    for tensor, box in wanted:
        found.add(tensor, box)
    return found


def look_up(wanted: Sequence[tuple[Tensor, Box]]) -> None:
    """Prove the pieces of these boxes present and shaped as declared. Tensors remember what they have looked up."""
    share(wanted, [lambda item: list(item[0].pieces(item[1]))] * (REQUESTS_AT_ONCE if is_remote(wanted) else 1))


def is_remote(wanted: Iterable[tuple[Tensor, Box]]) -> bool:
    """Whether reading these boxes waits for a network. A few tell, as a checkpoint lies in one place."""
    pieces = (piece for tensor, box in wanted for piece in islice(tensor.pieces(box), 1))
    return any(leaf.extent.blob.remote for piece in islice(pieces, 8) for leaf, _ in piece.stored_arrays())
