"""Reading ahead over a network: a task's ranges are merged where they are neighbours, and fetched at once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from reshard.checkpoint.pieces import Piece
from reshard.engine.threads import share
from reshard.storage.blob import Blob, Bytes

REQUESTS_AT_ONCE = 16
_MAX_GAP = 4 << 10  # enough to pass over the zip headers between two DCP shards


class Prefetched:
    def __init__(self) -> None:
        self._ranges: dict[Blob, list[tuple[int, Bytes]]] = {}

    def add(self, blob: Blob, start: int, data: Bytes) -> None:
        self._ranges.setdefault(blob, []).append((start, data))

    def clear(self) -> None:
        self._ranges.clear()

    def read_into(self, blob: Blob, offset: int, out: Bytes) -> bool:
        """False if these bytes were not fetched."""
        ranges = self._ranges.get(blob, [])
        position = bisect_right(ranges, offset, key=lambda fetched: fetched[0]) - 1
        if position < 0:
            return False
        start, data = ranges[position]
        wanted = data[offset - start : offset - start + len(out)]
        if len(wanted) < len(out):
            return False
        out[:] = wanted
        return True


def _merged_ranges(pieces: Iterable[Piece], max_size: int) -> Iterator[tuple[Blob, int, int]]:
    by_blob: dict[Blob, list[tuple[int, int]]] = {}
    for piece in pieces:
        for leaf, shape in piece.stored_arrays():
            extent, (start, size) = leaf.extent, leaf.range_to_read(shape, max_size)
            if extent.blob.remote and size <= max_size:
                by_blob.setdefault(extent.blob, []).append((extent.start + start, extent.start + start + size))
    for blob, ranges in by_blob.items():
        (start, stop), *later = sorted(ranges)
        for next_start, next_stop in later:
            if next_start - stop > _MAX_GAP or next_stop - start > max_size:
                yield blob, start, stop
                start = next_start
            stop = max(stop, next_stop)
        yield blob, start, stop


def prefetch(pieces: Iterable[Piece], buffers: list[Bytes]) -> Prefetched:
    """Fetch as many of the pieces' remote bytes as fit in ``buffers``."""
    fetched, requests = Prefetched(), []
    for blob, start, stop in _merged_ranges(pieces, len(buffers[0])):
        for number, room in enumerate(buffers):
            if stop - start <= len(room):
                data, buffers[number] = room[: stop - start], room[stop - start :]
                fetched.add(blob, start, data)
                requests.append((blob, start, data))
                break
    share(requests, [lambda request: request[0].read_into(*request[1:])] * REQUESTS_AT_ONCE)
    return fetched
