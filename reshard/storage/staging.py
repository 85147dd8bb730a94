"""Writing to a disk: beside the target, then sync, then rename.

::

    .step_1000.partial/
        lock     held by the one process that may commit
        token    shows the processes that help it that they see the same disk
        plan     the fingerprint that a resumed run must have
        notes/   a journal of finished work for each process; on a mounted bucket, a file for each line
        new      the file or folder that becomes step_1000
        old      the checkpoint that it replaces, for a moment, where two paths cannot be swapped in one step
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from reshard.errors import ReshardError, warn
from reshard.storage import posix
from reshard.storage.blob import Bytes
from reshard.storage.litter import is_litter
from reshard.storage.local_files import LocalFiles
from reshard.storage.mounted import NO_RENAME, MountedFiles, cannot_rename, check_renames
from reshard.storage.removal import discard, empty_trash, new_trash, remove
from reshard.storage.target import Staging, Target, already_exists, being_written, offer_resume, resumes, worth_resuming
from reshard.text import format_size

PARTIAL_SUFFIX = ".partial"
_MAKE_ROOM = "Free some space, or write to another disk."
_NEXT_STEPS: dict[int | None, str] = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.ENOTDIR: "A part of its path is a file: choose another target.",
}


def work_folder(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL_SUFFIX}")


def is_taken(target: Path) -> bool:
    """Whether something would be lost by writing ``target``. People often make an empty folder for it first."""
    if not target.is_dir():
        return os.path.lexists(target)
    return any(not is_litter(path.name, path.is_dir()) for path in target.iterdir())


def _make_way(target: Path) -> None:
    """Remove a folder that is not taken."""
    if target.is_dir():
        for path in target.iterdir():
            if is_litter(path.name, path.is_dir()):
                remove(path)
        with contextlib.suppress(FileNotFoundError):  # a bucket's folder goes with its last file
            target.rmdir()


class _Writing:
    """Turns what the system refuses into an error about the target."""

    def __init__(self, target: Path) -> None:
        self._target = target

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            step = _NEXT_STEPS.get(error.errno, "Check the folder's permissions and its disk.")
            raise ReshardError(f"Cannot write {self._target}: {error.strerror or error}. {step}") from None


class LocalWriter(Staging):
    """Writes into a target that another process has begun and will commit. Here ``commit`` only makes it durable."""

    def __init__(self, target: Path, token: str, *, shared: bool = True, mounted: bool = False) -> None:
        self.target, self.token, self._mounted = target, token, mounted
        self.work = work_folder(target)
        self.root = self.work / "new"
        self._writing, self._resumed = _Writing(target), False
        self._journal = self.work / "notes" / uuid.uuid4().hex
        self._journal_lock = threading.Lock()
        self._files = MountedFiles(self.root) if mounted else LocalFiles(self.root, shared=shared)

    def reserve(self, sizes: Mapping[str, int]) -> None:
        self._files.sizes |= sizes
        if self._mounted:  # a bucket has no size, so what its mount reports means nothing
            return
        with self._writing:
            needed, free = sum(sizes.values()), shutil.disk_usage(self.work).free
            if needed > free:  # an interrupted run may have written a part
                free += sum(path.stat().st_blocks * 512 for key in sizes if (path := self.root / key).exists())
        if needed > free:
            raise ReshardError(
                f"{self.target} needs {format_size(needed)}, but its disk has {format_size(free)} free. {_MAKE_ROOM}"
            )

    def write(self, key: str, offset: int, data: Bytes | bytes) -> None:
        with self._writing:
            self._files.write(key, offset, data)

    def put(self, key: str, data: bytes) -> None:
        with self._writing:
            self._files.put(key, data, replaces=self._resumed)

    def note(self, line: bytes) -> None:
        # Not synced, nor is the data before it: ``holds`` finds out what a crash has lost.
        path = self._journal.with_name(uuid.uuid4().hex) if self._mounted else self._journal
        with self._writing, self._journal_lock, path.open("ab") as journal:
            journal.write(line + b"\n")

    def holds(self, places: Sequence[tuple[str, int, int]], crc: int) -> bool:
        found = 0
        try:
            for key, offset, length in places:
                handle = posix.Descriptor(os.open(self.root / key, os.O_RDONLY))
                data = os.pread(handle.fd, length, offset)
                if len(data) < length:
                    return False
                found = crc32(data, found)
        except OSError:
            return False
        self._files.keys.update(key for key, _, _ in places)
        return found == crc

    def drop_unfinished(self) -> None:
        if self._mounted:
            self._files.close()

    def commit(self) -> None:
        with self._writing:
            self._files.sync()

    def close(self, error: BaseException | None) -> None:
        self._files.close()


class LocalStaging(LocalWriter):
    """Begins a target, holds its lock, and commits it."""

    def __init__(
        self,
        target: Path,
        *,
        overwrite: bool = False,
        plan: str | None = None,
        resume: bool = False,
        shared: bool = False,
        mounted: bool = False,
    ) -> None:
        super().__init__(target, uuid.uuid4().hex, shared=shared, mounted=mounted)
        self._overwrite = overwrite
        self._old, self._notes, self._plan = self.work / "old", self.work / "notes", self.work / "plan"
        self._made_parents = [parent for parent in target.parents if not parent.exists()]
        self._committed = False
        with self._writing:
            self._lock: posix.Descriptor | None = self._take_lock()
            try:
                self._prepare(plan, resume)
            except BaseException as error:
                self.close(error)
                raise

    def _prepare(self, plan: str | None, resume: bool) -> None:
        self._restore_old()
        if is_taken(self.target) and not self._overwrite:  # what a stopped replacement had moved aside
            raise already_exists(self.target)
        earlier_plan = (self._plan.read_text() or None) if self._plan.exists() else None
        if os.path.lexists(self.root) and resumes(self.target, self.work, earlier_plan, plan, resume):
            self._resumed = True
            journals = self._notes.iterdir() if self._notes.is_dir() else ()
            self.earlier_notes = [line for path in journals for line in path.read_bytes().splitlines()]
        else:
            self._clear()
            if plan is not None:
                self._plan.write_text(plan)
        self._notes.mkdir(exist_ok=True)
        (self.work / "token").write_text(self.token)

    def _clear(self) -> None:
        for path in (self._plan, self._notes, self.root):
            discard(path, self.target.parent)

    def _take_lock(self) -> posix.Descriptor:
        path = self.work / "lock"
        while True:
            self.work.mkdir(parents=True, exist_ok=True)
            lock = posix.Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
            try:
                fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise being_written(self.target) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    raise
                warn(f"The file system of {self.target} has no locks. Make sure that nothing else writes there.")
            # Its last holder may have removed the file between our open and our lock.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock.fd), path.stat()):
                    return lock

    def _restore_old(self) -> None:
        """Undo a replacement that stopped between its two renames."""
        if os.path.lexists(self._old) and not is_taken(self.target):
            _make_way(self.target)  # an empty folder that a job's script has made
            self._old.rename(self.target)
        discard(self._old, self.target.parent)

    def commit(self) -> None:
        super().commit()
        with self._writing:
            if not is_taken(self.target):
                _make_way(self.target)
                self._rename(self.root, self.target)
            elif not self._overwrite:
                raise ReshardError(f"{self.target} appeared while it was being written. Choose another target.")
            else:
                self._replace()
            self._committed = True
            for path in (self.target, *self._made_parents):
                posix.sync(path.parent)

    def _replace(self) -> None:
        # The old checkpoint is about to take the place of ``new``, where no resumed run must build on it.
        self._plan.unlink(missing_ok=True)
        posix.sync(self.work)
        if not posix.exchange(self.root, self.target):
            self._rename(self.target, self._old)
            self._rename(self.root, self.target)

    def _rename(self, source: Path, destination: Path) -> None:
        try:
            source.rename(destination)
        except OSError as error:
            if error.errno in NO_RENAME:
                raise cannot_rename(self.target, error) from None
            raise

    def close(self, error: BaseException | None) -> None:
        super().close(error)
        with contextlib.suppress(OSError):  # the next run clears what is left
            self._restore_old()
            unfinished = not self._committed and self._plan.exists() and any(self._notes.glob("*"))
            if error and unfinished and worth_resuming(error):
                offer_resume(error, self.work)
            else:
                self._remove_work()
        self._lock = None

    def _remove_work(self) -> None:
        self._clear()
        if any(self.work.glob(".nfs*")):  # a replaced file that is still being read, and cannot be moved by itself
            self.work.rename(new_trash(self.target.parent))
            return
        for name in ("token", "lock"):  # the lock must lose its name while it is held
            remove(self.work / name)
        self._lock = None
        # What is left is the next writer's, or a file that NFS or FUSE keeps under another name until it is closed.
        for path in self.work.glob("*"):
            if path.name.startswith(".") or is_litter(path.name, path.is_dir()):
                remove(path)
        with contextlib.suppress(FileNotFoundError):
            self.work.rmdir()
        if posix.network_file_system(self.target):
            empty_trash(self.target.parent)
        for parent in self._made_parents:
            parent.rmdir()


@dataclass(frozen=True)
class LocalTarget(Target):
    path: Path
    overwrite: bool = False

    @property
    def remote(self) -> bool:
        return posix.network_file_system(self.path) is not None

    def begin(self, plan: str | None = None, *, resume: bool = False, shared: bool = True) -> LocalStaging:
        return LocalStaging(
            self.path, overwrite=self.overwrite, plan=plan, resume=resume, shared=shared, mounted=self.sequential
        )

    def join(self, token: str) -> LocalWriter:
        with contextlib.suppress(OSError):
            if (work_folder(self.path) / "token").read_text() == token:
                return LocalWriter(self.path, token, mounted=self.sequential)
        raise ReshardError(
            f"The ranks do not share the disk of {self.path}: {os.uname().nodename} does not see what the first rank "
            "began there. Write to a file system that all of them mount."
        )

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class MountedTarget(LocalTarget):
    """In a bucket that is mounted with FUSE."""

    one_file: bool = False
    sequential = True

    def begin(self, plan: str | None = None, *, resume: bool = False, shared: bool = True) -> LocalStaging:
        with _Writing(self.path):
            check_renames(self.path, one_file=self.one_file)
        return super().begin(plan, resume=resume, shared=shared)

    def max_open_files(self, sizes: Mapping[str, int]) -> int:
        return 64  # each is an upload, for which the mount holds buffers


class _Clearing(LocalStaging):
    def _prepare(self, plan: str | None, resume: bool) -> None:
        """Nothing is begun, so there is no fresh start to warn of."""


def clear_leftovers(target: Path) -> None:
    """Remove what an interrupted run has left. Refuses while another process writes ``target``."""
    _Clearing(target).close(None)
