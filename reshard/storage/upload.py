"""Writing to an object store, where nothing can be renamed or written twice.

An object appears whole or not at all, and the one that makes a folder a checkpoint goes last. Until the commit,
a lease in the folder tells readers that it is unfinished, and other writers that it is taken.

::

    step_1000/_reshard_unfinished/
        lease    the writer's token and plan, rewritten every few seconds
        notes/   one object for each finished work unit
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import obstore

from reshard.errors import ConnectionLostError, ReshardError
from reshard.sharding.box import ceil_div
from reshard.storage.blob import Bytes
from reshard.storage.bucket import UNFINISHED, Bucket, bucket_folder
from reshard.storage.in_order import InOrder
from reshard.storage.lease import Lease
from reshard.storage.litter import is_litter
from reshard.storage.target import Staging, Target, already_exists, offer_resume, resumes, worth_resuming
from reshard.text import format_size

MIN_PART_BYTES = 5 << 20  # S3's limits
_MAX_PARTS = 10_000
_MAX_PARTS_IN_FLIGHT = 8
_NOTES = f"{UNFINISHED}/notes"


def _part_size(size: int) -> int:
    return max(MIN_PART_BYTES, ceil_div(size, _MAX_PARTS))


class _Upload:
    """One object. If it breaks off, ``ConnectionLostError`` comes when the store is back, and it can be begun again."""

    def __init__(self, bucket: Bucket, path: str, size: int, parts_in_flight: int, replaces: bool) -> None:
        self._bucket, self._path, self._size, self._replaces = bucket, path, size, replaces
        self._writer = obstore.open_writer(
            bucket.upload_store, path, buffer_size=_part_size(size), max_concurrency=parts_in_flight
        )
        self.order = InOrder(bucket.name(path), size, partial(_send, bucket, path, self._writer))

    def finish(self) -> None:
        self.order.check_complete()
        earlier = self._bucket.head(self._path) if self._replaces else None
        began = time.monotonic()
        try:
            self._bucket.ask_once("write", self._path, self._writer.close)
        except ConnectionLostError:  # perhaps only the reply was lost
            now = self._bucket.head(self._path, failing_since=began)
            if now is None or now == earlier or now.size != self._size:
                raise


def _send(bucket: Bucket, path: str, writer: obstore.WritableFile, data: Bytes | bytes) -> None:
    began = time.monotonic()
    try:
        bucket.ask_once("write", path, partial(writer.write, bytes(data)))
    except ConnectionLostError:
        bucket.head(path, failing_since=began)
        raise


class BucketWriter(Staging):
    """Uploads into a folder that another process has begun and will commit."""

    def __init__(self, target: BucketTarget, token: str) -> None:
        self.token, self._target = token, target
        self._folder = bucket_folder(target.url)
        self._bucket = self._folder.bucket
        self._sizes: dict[str, int] = {}
        self._uploads: dict[str, _Upload] = {}
        self._lock = threading.Lock()

    def reserve(self, sizes: Mapping[str, int]) -> None:
        self._sizes |= sizes

    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        size = self._sizes[key]
        if size and not len(data):
            return
        with self._lock:
            if key not in self._uploads:
                in_flight = self._target.parts_in_flight(size)
                self._uploads[key] = _Upload(self._bucket, self._folder.path(key), size, in_flight, replaces=not key)
            upload = self._uploads[key]
        if upload.order.write(offset, data) and key:  # a target that is one file appears at the commit
            upload.finish()
            with self._lock:
                del self._uploads[key]

    def put(self, key: str, data: bytes) -> None:
        self._bucket.put(self._folder.path(key), data)

    def note(self, line: bytes) -> None:
        if "" not in self._sizes:
            self._bucket.put(self._folder.path(f"{_NOTES}/{uuid.uuid4().hex}"), line)

    @cached_property
    def _present(self) -> set[str]:
        return set(self._bucket.paths_under(self._folder.prefix))

    def holds(self, places: Sequence[tuple[str, int, int]], crc: int) -> bool:
        return all(self._folder.path(key) in self._present for key, _, _ in places)

    def commit(self) -> None:
        while self._uploads:
            self._uploads.popitem()[1].finish()

    def drop_unfinished(self) -> None:
        self._uploads.clear()

    def close(self, error: BaseException | None) -> None:
        self.drop_unfinished()


class BucketStaging(BucketWriter):
    """Begins a folder, holds its lease, and commits it."""

    def __init__(self, target: BucketTarget, plan: str | None, resume: bool) -> None:
        super().__init__(target, uuid.uuid4().hex)
        self._lease, self._resumable, self._committed = Lease(self._folder, self.token, plan), plan is not None, False
        self._last_document: tuple[str, bytes] | None = None
        earlier = self._lease.await_lapse()
        if earlier is None and not all(is_litter(path.rpartition("/")[2], False) for path in self._paths()):
            raise already_exists(target)
        resumed = earlier is not None and resumes(target, f"{target} unfinished", earlier.plan, plan, resume)
        if earlier is not None and not resumed:
            self._bucket.delete(self._paths())
        self._lease.take(first=earlier is None)
        if resumed:
            self.earlier_notes = [self._bucket.get(path) for path in self._paths(_NOTES)]

    def _paths(self, key: str = "") -> list[str]:
        """All but the lease, which must be the last to go."""
        return [path for path in self._bucket.paths_under(self._folder.path(key)) if path != self._lease.path]

    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        self._lease.check_if_stale()
        super().write(key, offset, data)

    def put(self, key: str, data: bytes) -> None:
        """Each file waits for the next, so that the last one waits for the commit."""
        self._lease.check_if_stale()
        with self._lock:
            held, self._last_document = self._last_document, (key, data)
        if held:
            super().put(*held)

    def commit(self) -> None:
        super().commit()
        self._lease.check()
        if self._last_document:
            super().put(*self._last_document)
        self._lease.stop()
        self._bucket.delete(self._paths(_NOTES))
        self._lease.delete()
        self._committed = True

    def close(self, error: BaseException | None) -> None:
        super().close(error)
        self._lease.stop()
        if self._committed:
            return
        with contextlib.suppress(ReshardError):  # the next run clears what is left
            self._lease.check()
            if error and self._resumable and worth_resuming(error) and self._paths(_NOTES):
                offer_resume(error, self._target)
                self._lease.release()
            else:
                self._bucket.delete(self._paths())
                self._lease.delete()


@dataclass
class BucketTarget(Target):
    url: str
    one_file: bool
    memory: int  # for parts that are being filled or sent
    sequential = True
    _open_files: int = 1

    def begin(self, plan: str | None = None, *, resume: bool = False, shared: bool = True) -> Staging:
        return BucketWriter(self, "") if self.one_file else BucketStaging(self, plan, resume)

    def join(self, token: str) -> Staging:
        return BucketWriter(self, token)

    def max_open_files(self, sizes: Mapping[str, int]) -> int:
        largest = max(sizes.values(), default=0)
        needed = max(min(largest, 2 * _part_size(largest)), 1)  # one part being filled, one being sent
        if needed > self.memory:
            raise ReshardError(
                f"Uploading a file of {format_size(largest)} needs {format_size(2 * needed)} of memory. "
                "Raise --max-memory to at least that."
            )
        self._open_files = max(min(self.memory // needed, len(sizes)), 1)
        return self._open_files

    def parts_in_flight(self, size: int) -> int:
        return min(max(self.memory // (self._open_files * _part_size(size)) - 1, 1), _MAX_PARTS_IN_FLIGHT)

    def __str__(self) -> str:
        return self.url
