"""Reading a model on the Hugging Face Hub in place, by ranges.

The Hub limits the calls of its API and of its ``resolve`` URLs, but not those of the CDN to which the latter lead.
So a repository is listed once, and a file is resolved once.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from reshard.errors import ReshardError, damaged, warn
from reshard.storage.blob import Blob, Bytes, split_range
from reshard.storage.folder import Folder
from reshard.storage.litter import files_and_folders

T = TypeVar("T")

_RETRIES = 6  # after a failure of the network or the server
_MAX_WAIT_SECONDS = 15 * 60  # for one request: three of the periods in which the Hub counts them
_TIMEOUT_SECONDS = 60
_BLOCK_BYTES, _CACHED_BLOCKS = 256 << 10, 32  # headers and small tensors are read a block at a time
_CHECK_NAME = "Check the name; for a gated model, run 'hf auth login'."


def _response_of(error: Exception) -> tuple[int | None, Mapping[str, str]]:
    """The hub's client has changed its HTTP library, and with it its errors, but all of them carry the response."""
    response = getattr(error, "response", None)
    return (None, {}) if response is None else (response.status_code, response.headers)


def _seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    waits = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))]
    after = headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        waits.append(int(after) if after.isdecimal() else parsedate_to_datetime(after).timestamp() - time.time())
    return max(0, *waits) + 1 if waits else None  # they are rounded to seconds


def _reason(error: Exception, status: int | None, headers: Mapping[str, str]) -> str:
    """The client's own text for a refusal is long, and links to a page about HTTP."""
    if status is None:
        return " ".join(str(error).split())[:300].rstrip(".")
    said = headers.get("X-Error-Message") or headers.get("X-Error-Code")
    return f"the Hub answers {status}" + (f" ({said[:300].rstrip('.')})" if said else "")


def _ask(name: str, request: Callable[[], T], retries: int = _RETRIES, if_refused: str = _CHECK_NAME) -> T:
    waited, attempts = 0.0, count()
    while True:
        try:
            return request()
        except ReshardError:
            raise
        except Exception as error:
            (status, headers), attempt = _response_of(error), next(attempts)
            pause = min(2.0**attempt, 60)
            passing = status >= 500 if status else not isinstance(error, ValueError)  # which a malformed name gives
            if status == 429:
                pause = _seconds_to_wait(headers) or pause
                if (waited := waited + pause) > _MAX_WAIT_SECONDS:
                    raise ReshardError(
                        f"Cannot read {name}: the Hub's limit on requests is used up. Run 'hf auth login' for a higher "
                        "one, or try again later; a conversion goes on with --resume."
                    ) from None
                warn("The Hub's limit on requests is used up. Waiting for its next period.")
            elif not passing or attempt >= retries:
                reason = _reason(error, status, headers)
                step = "Check the network." if passing else if_refused
                raise ReshardError(f"Cannot read {name}: {reason}. {step}") from None
        time.sleep(pause)


class _Repository:
    """One commit of a model, so that it cannot change under us."""

    def __init__(self, client: Any, name: str, revision: str | None) -> None:
        self.client, self.name = client, name
        api, url = client.HfApi(), f"hf://{name}"
        self.commit = _ask(url, lambda: api.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS), 0).sha
        self.sizes: dict[str, int] = {}
        self.entries: dict[str, list[tuple[str, bool]]] = {"": []}  # of each folder
        listing = _ask(
            f"the list of files of {url}",
            lambda: list(api.list_repo_tree(name, recursive=True, revision=self.commit)),
            if_refused=f"Run 'hf download {name} --local-dir DIR', and give that folder.",
        )
        for entry in listing:
            folder, _, last = entry.path.rpartition("/")
            self.entries.setdefault(folder, []).append((last, not hasattr(entry, "size")))
            if hasattr(entry, "size"):
                self.sizes[entry.path] = entry.size
        self.files: dict[str, HubFile] = {}
        self.block = lru_cache(_CACHED_BLOCKS)(HubFile.fetch_block)


class HubFile(Blob):
    remote = True

    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository, self._path, self.name = repository, path, f"hf://{repository.name}/{path}"
        self._url = str(repository.client.hf_hub_url(repository.name, path, revision=repository.commit))
        self._location: str | None = None
        self._resolving = threading.Lock()

    @property
    def size(self) -> int:
        if self._path not in self._repository.sizes:
            raise damaged(self.name, "is missing")
        return self._repository.sizes[self._path]

    @property
    def identity(self) -> str:
        return f"hf://{self._repository.name}@{self._repository.commit}/{self._path}"

    def read_into(self, offset: int, out: Bytes) -> None:
        self.require(offset, len(out))
        if len(out) > _BLOCK_BYTES // 4:
            out[:] = self._fetch(offset, len(out))
            return
        for number, start, length in split_range(offset, len(out), _BLOCK_BYTES):
            out[:length] = self._repository.block(self, number)[start : start + length]
            out = out[length:]

    def fetch_block(self, number: int) -> Bytes:
        return self._fetch(number * _BLOCK_BYTES, min(_BLOCK_BYTES, self.size - number * _BLOCK_BYTES))

    def _fetch(self, offset: int, size: int) -> Bytes:
        def request() -> bytes:
            location = self._url if size == self.size else self._resolve(None)
            response = self._get(location, offset, size)
            if response.status_code in (401, 403, 410) and location != self._url:  # its signature has expired
                response = self._get(self._resolve(location), offset, size)
            response.raise_for_status()
            return bytes(response.content)

        data = _ask(self.name, request)
        if len(data) != size:
            raise ReshardError(f"The hub gave {len(data):,} bytes of {self.name} for {size:,}. Try again.")
        return np.frombuffer(data, np.uint8)

    def _resolve(self, expired: str | None) -> str:
        with self._resolving:
            if self._location is None or self._location == expired:
                # Unless told otherwise, the client asks for a description that only its Xet downloader can use.
                found = self._repository.client.get_hf_file_metadata(
                    self._url, timeout=_TIMEOUT_SECONDS, headers={"Accept": "*/*"}
                )
                self._location = str(found.location)
            return self._location

    def _get(self, location: str, offset: int, size: int) -> Any:
        utils = self._repository.client.utils
        on_hub = urlsplit(location)[:2] == urlsplit(self._url)[:2]  # no other host may see the user's token
        headers = utils.build_hf_headers(token=None if on_hub else False)
        headers |= {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        return utils.get_session().get(location, headers=headers, timeout=_TIMEOUT_SECONDS)


class HubFolder(Folder):
    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository, self._path = repository, path
        self.name = str(self).rpartition("/")[2]

    def _inner(self, key: str) -> str:
        return "/".join(part for part in f"{self._path}/{self.check_key(key)}".split("/") if part not in ("", "."))

    @cached_property
    def _listing(self) -> tuple[Collection[str], Collection[str]]:
        if self._path not in self._repository.entries:
            raise damaged(self, "is missing")
        return files_and_folders(self._repository.entries[self._path])

    def place(self, key: str = "") -> str:
        return "/".join(filter(None, (f"hf://{self._repository.name}@{self._repository.commit}", self._path, key)))

    @property
    def parent(self) -> HubFolder:
        return HubFolder(self._repository, self._path.rpartition("/")[0])

    def file(self, key: str) -> HubFile:
        files, path = self._repository.files, self._inner(key)
        return files.get(path) or files.setdefault(path, HubFile(self._repository, path))

    def folder(self, key: str) -> HubFolder:
        return HubFolder(self._repository, self._inner(key))

    def __str__(self) -> str:
        return f"hf://{self._repository.name}/{self._path}".rstrip("/")


def hub_folder(url: str) -> HubFolder:
    """The folder at ``hf://org/model[@revision][/path]``."""
    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?((?:/[^/]*)*)", url)
    if match is None:
        raise ReshardError(f"{url} names no model. Write it like hf://org/model or hf://org/model@revision.")
    try:
        import huggingface_hub.utils
    except ImportError:
        raise ReshardError(f"Reading {url} needs huggingface_hub. Run: pip install huggingface_hub") from None
    return HubFolder(_Repository(huggingface_hub, match[1], match[2]), "/".join(filter(None, match[3].split("/"))))
