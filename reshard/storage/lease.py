"""The lock on a folder in an object store. It lapses when its holder dies.

Machines' clocks differ, so a lease bears no time. Its holder keeps rewriting it, and a rival waits to see it change.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress

import msgspec
import obstore

from reshard.errors import ReshardError
from reshard.storage.bucket import LEASE, Bucket, BucketFolder
from reshard.storage.target import being_written

LEASE_SECONDS = 12.0
_LOOKS = 12  # that a rival takes in that time


class Holder(msgspec.Struct):
    """What a lease says."""

    token: str
    plan: str | None
    beat: int = 0
    released: bool = False


class Lease:
    def __init__(self, folder: BucketFolder, token: str, plan: str | None) -> None:
        self.path = folder.path(LEASE)
        self._folder, self._bucket, self._holder = folder, folder.bucket, Holder(token, plan)
        self._renewed = 0.0
        self._stop = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def _read(self, bucket: Bucket) -> Holder | None:
        try:
            return msgspec.json.decode(bucket.get(self.path), type=Holder) if bucket.head(self.path) else None
        except msgspec.DecodeError:
            raise ReshardError(
                f"{self._bucket.name(self.path)} is no lease that reshard knows. Delete {self._folder} if nothing "
                "writes to it, or choose another target."
            ) from None

    def await_lapse(self) -> Holder | None:
        """The last holder, once it is surely gone. It counts looks, not seconds, as nobody can renew in an outage."""
        earlier = self._read(self._bucket)
        for _ in range(_LOOKS if earlier and not earlier.released else 0):
            time.sleep(LEASE_SECONDS / _LOOKS)
            if self._read(self._bucket) != earlier:
                raise being_written(self._folder)
        return earlier

    def take(self, *, first: bool) -> None:
        data = msgspec.json.encode(self._holder)

        def create() -> None:
            try:
                obstore.put(self._bucket.store, self.path, data, mode="create" if first else "overwrite")
            except obstore.exceptions.AlreadyExistsError:
                self.check()  # a retried request meets its own first attempt

        self._bucket.ask("write", self.path, create)
        self._renewed = time.time()
        self._beating.start()

    def check(self, bucket: Bucket | None = None) -> None:
        if (holder := self._read(bucket or self._bucket)) is None or holder.token != self._holder.token:
            raise being_written(self._folder)

    def check_if_stale(self) -> None:
        """After a stall or a suspend, another writer may have taken over, whose objects we must not replace."""
        if time.time() - self._renewed > LEASE_SECONDS / 2:
            self.check()

    def _beat(self) -> None:
        while not self._stop.wait(LEASE_SECONDS / 4):
            self._holder.beat += 1
            self._renew()

    def _renew(self) -> None:
        bucket = self._bucket.impatient()  # a renewal that outlasts an outage could replace the next holder's lease
        with suppress(ReshardError):  # a lost lease is noticed before the commit
            self.check(bucket)
            bucket.put(self.path, msgspec.json.encode(self._holder))
            self._renewed = time.time()

    def stop(self) -> None:
        """Stop renewing it."""
        self._stop.set()
        self._beating.join()

    def release(self) -> None:
        """Leave it in place, as the folder is unfinished, but spare the next writer the wait."""
        self._holder.released = True
        self._renew()

    def delete(self) -> None:
        self._bucket.delete([self.path])
