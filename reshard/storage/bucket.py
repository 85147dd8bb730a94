"""Reading from S3, Google Cloud Storage and Azure, through obstore."""

from __future__ import annotations

import copy
import os
import re
import time
from collections.abc import Callable, Collection
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import obstore
from obstore import exceptions
from obstore.store import from_url

from reshard.errors import ConnectionLostError, ReshardError, changed, damaged, warn
from reshard.storage.blob import Blob, Bytes
from reshard.storage.folder import Folder
from reshard.storage.litter import files_and_folders

T = TypeVar("T")

UNFINISHED = "_reshard_unfinished"  # a folder that is in a checkpoint only until its upload is complete
LEASE = f"{UNFINISHED}/lease"
PATIENCE_SECONDS = 180.0  # with an outage; obstore does not sign a request anew, so it wants this below five minutes
_ROUND_SECONDS = 5.0  # for which obstore retries by itself, deaf to Ctrl-C
_MAX_PAUSE_SECONDS = 2.0
_PASSING = re.compile(r"HTTP error|status code: (5\d\d|408|429)|SlowDown|InternalError")
_ROLE_SERVICE = re.compile(r"169\.254\.169\.254|metadata\.google\.internal")  # asked when there are no credentials


class Status(NamedTuple):
    size: int
    etag: str | None


class Bucket:
    """A connection, set up from the usual environment variables."""

    def __init__(self, url: str) -> None:
        self.url, self._patience = url, PATIENCE_SECONDS
        self._answered = self._warned = self._given_up = False
        self.store = self._connect(min(_ROUND_SECONDS, self._patience / 4))

    @cached_property
    def upload_store(self) -> Any:
        """Only obstore can repeat one part of an upload, so here it has all the patience."""
        return self._connect(self._patience)

    def _connect(self, retry_seconds: float) -> Any:
        # obstore refuses plain HTTP even where the user has named such an endpoint.
        endpoints = [value for name, value in os.environ.items() if re.match("(AWS|AZURE)_.*ENDPOINT", name)]
        client: Any = {"timeout": "10m", "read_timeout": "60s", "connect_timeout": "10s"}
        if any(endpoint.startswith("http://") for endpoint in endpoints):
            client["allow_http"] = True
        retries: Any = {
            "max_retries": 1 << 20,  # the time is the limit
            "retry_timeout": timedelta(seconds=retry_seconds),
            "backoff": {
                "init_backoff": timedelta(seconds=0.1),
                "max_backoff": timedelta(seconds=_MAX_PAUSE_SECONDS),
                "base": 2,
            },
        }
        return self.ask_once("open", "", lambda: from_url(self.url, client_options=client, retry_config=retries))

    def impatient(self) -> Bucket:
        """The same connection, for requests that must not wait out an outage."""
        bucket = copy.copy(self)
        bucket._patience = 0
        return bucket

    def name(self, path: str) -> str:
        return f"{self.url}/{path}"

    def ask(self, verb: str, path: str, request: Callable[[], T], failing_since: float | None = None) -> T:
        """Make a request that can be repeated, until the store answers or the patience is spent.

        It is spent once for each outage, so that clearing up after a failure does not take as long again.
        """
        began, pause = failing_since or time.monotonic(), 0.1
        while True:
            try:
                answer = self.ask_once(verb, path, request)
            except ConnectionLostError as error:
                waited = time.monotonic() - began
                if self._given_up or waited >= self._patience:
                    self._given_up = True
                    raise ReshardError(
                        f"{self.url} has not answered for {self._patience:.0f} seconds. {error} "
                        "A conversion can then go on with --resume."
                    ) from None
                if waited >= _ROUND_SECONDS and not self._warned:
                    self._warned = True
                    warn(f"{self.url} does not answer. Trying for up to {self._patience:.0f} seconds.")
                time.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            else:
                self._answered, self._warned, self._given_up = True, False, False
                return answer

    def ask_once(self, verb: str, path: str, request: Callable[[], T]) -> T:
        name = self.name(path)
        try:
            return request()
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            if "NoSuchBucket" in str(error) or verb != "read":
                raise ReshardError(f"Cannot {verb} {name}: {_reason(error)}. Check the bucket's name.") from None
            raise damaged(name, "is missing") from None
        except exceptions.PreconditionError:
            raise changed(name) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            if _PASSING.search(str(error)) and (self._answered or not _ROLE_SERVICE.search(str(error))):
                raise ConnectionLostError(
                    f"Cannot {verb} {name}: {_reason(error)}. Check the network and the endpoint."
                ) from None
            step = "Check the bucket's name, and the credentials, region and endpoint in the environment."
            raise ReshardError(f"Cannot {verb} {name}: {_reason(error)}. {step}") from None

    def head(self, path: str, failing_since: float | None = None) -> Status | None:
        """None if there is no such object."""

        def request() -> Status | None:
            try:
                found = obstore.head(self.store, path)
            except FileNotFoundError:
                return None
            return Status(found["size"], found["e_tag"])

        return self.ask("read", path, request, failing_since)

    def paths_under(self, prefix: str) -> list[str]:
        listing = self.ask("list", prefix, lambda: obstore.list(self.store, prefix or None).collect())
        return [found["path"] for found in listing]

    def get(self, path: str) -> bytes:
        return self.ask("read", path, lambda: bytes(obstore.get(self.store, path).bytes()))

    def put(self, path: str, data: bytes) -> None:
        self.ask("write", path, lambda: obstore.put(self.store, path, data, use_multipart=False))

    def delete(self, paths: list[str]) -> None:
        if paths:
            self.ask("delete", paths[0], lambda: obstore.delete(self.store, paths))


def _reason(error: Exception) -> str:
    """obstore's message without its debugging part."""
    return " ".join(str(error).partition("Debug source")[0].split()).rstrip(".")[:400]


class BucketFile(Blob):
    remote = True

    def __init__(self, bucket: Bucket, path: str, status: Status | None = None) -> None:
        self.name = bucket.name(path)
        self._bucket, self._path, self._status = bucket, path, status

    def _stat(self) -> Status:
        self._status = self._status or self._bucket.head(self._path)
        if self._status is None:
            raise damaged(self.name, "is missing")
        return self._status

    @property
    def size(self) -> int:
        return self._stat().size

    @property
    def identity(self) -> str:
        return f"{self.name}:{self.size}:{self._stat().etag}"

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        if len(out):
            data = self._bucket.ask("read", self._path, lambda: self._fetch(offset, len(out)))
            if len(data) != len(out):
                raise damaged(self.name, f"gave {len(data):,} bytes where {len(out):,} were asked for")
            out[:] = data

    def _fetch(self, offset: int, size: int) -> Bytes:
        options: Any = {"range": (offset, offset + size)}
        if tag := self._stat().etag:
            options["if_match"] = tag
        return np.frombuffer(memoryview(obstore.get(self._bucket.store, self._path, options=options).bytes()), np.uint8)


class BucketFolder(Folder):
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self.bucket, self.prefix = bucket, prefix
        self.name = prefix.rpartition("/")[2]
        self._blobs: dict[str, BucketFile] = {}

    def path(self, key: str) -> str:
        return "/".join(part for part in (*self.prefix.split("/"), *key.split("/")) if part not in ("", "."))

    @cached_property
    def _listing(self) -> tuple[dict[str, Status], Collection[str]]:
        store, prefix = self.bucket.store, self.prefix
        found = self.bucket.ask("list", prefix, lambda: obstore.list_with_delimiter(store, prefix or None))
        # Some tools mark a folder with an empty object of the folder's own name.
        objects = {o["path"].rpartition("/")[2]: o for o in found["objects"] if o["path"] != prefix}
        inner = [(path.rstrip("/").rpartition("/")[2], True) for path in found["common_prefixes"]]
        files, folders = files_and_folders([*inner, *((name, False) for name in objects)])
        return {name: Status(objects[name]["size"], objects[name]["e_tag"]) for name in files}, folders

    @property
    def unfinished(self) -> bool:
        return UNFINISHED in self.folders and self.bucket.head(self.path(LEASE)) is not None

    @property
    def parent(self) -> BucketFolder:
        return BucketFolder(self.bucket, self.prefix.rpartition("/")[0])

    def file(self, key: str) -> BucketFile:
        if self.check_key(key) not in self._blobs:
            listed = self._listing[0].get(key) if "_listing" in vars(self) else None
            self._blobs.setdefault(key, BucketFile(self.bucket, self.path(key), listed))
        return self._blobs[key]

    def folder(self, key: str) -> BucketFolder:
        return BucketFolder(self.bucket, self.path(self.check_key(key)))

    def __str__(self) -> str:
        return self.bucket.name(self.prefix)


def bucket_folder(url: str) -> BucketFolder:
    scheme, _, rest = url.partition("://")
    name, _, prefix = rest.partition("/")
    if not name:
        raise ReshardError(f"{url} names no bucket. Write it like {scheme}://bucket/folder.")
    return BucketFolder(Bucket(f"{scheme}://{name}"), "/".join(filter(None, prefix.split("/"))))
