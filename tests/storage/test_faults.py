"""Whatever stops a writer, the target is the old checkpoint, the new one, or clearly absent."""

import errno
import itertools
import os
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard.engine import units
from reshard.storage import flusher, posix
from tests.support.faults import killed_at, killed_when, storage_operations
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore:.*fork")
OLD = {"a": torch.zeros(4, 6), "gone": torch.zeros(2)}
NEW = {"a": torch.arange(24.0).reshape(4, 6), "b": torch.tensor(5.0)}


def failed_at(code):
    def run(operation, action):
        struck = []

        def fail(number, name, arguments):
            if number == operation:
                struck.append(name)
                raise OSError(code, os.strerror(code))

        try:
            with storage_operations(fail):
                action()
        except reshard.ReshardError as error:
            assert os.strerror(code) in str(error)
        return bool(struck)

    return run


FAULTS = {"kill": killed_at, "ENOSPC": failed_at(errno.ENOSPC), "EIO": failed_at(errno.EIO)}


def state_of(target):
    if not target.exists():
        with pytest.raises(reshard.ReshardError, match="does not exist"):
            reshard.open(target)
        return "absent"
    assert reshard.verify(target).ok
    opened = reshard.open(target)
    assert_same_tensors(opened, OLD if "gone" in opened else NEW)
    return "old" if "gone" in opened else "new"


WRITES = [
    ("zarr", "fresh"),
    ("dcp", "overwrite"),
    ("safetensors", "overwrite"),
    ("safetensors", "overwrite without exchange"),
    ("save", "overwrite"),
]


# A full disk differs from EIO only in its message, so the quick tests have it for one writer.
@pytest.mark.parametrize(
    ("writer", "mode", "fault"),
    [
        pytest.param(writer, mode, fault, marks=[pytest.mark.frameworks] * (fault == "ENOSPC" and writer != "zarr"))
        for writer, mode in WRITES
        for fault in FAULTS
    ],
)
def test_at_every_storage_operation(writer, mode, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", 48)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # still an operation that can fail, but a quick one
    if mode == "overwrite without exchange":
        monkeypatch.setattr(posix, "exchange", lambda *_: False)
    save_file(OLD, tmp_path / "old.safetensors")
    save_file(NEW, tmp_path / "new.safetensors")
    to, overwrite, target = writer.replace("save", "zarr"), mode != "fresh", tmp_path / "run" / "target"

    def write(**options):
        if writer == "save":
            reshard.save(NEW, target, overwrite=overwrite)
        else:
            mesh = None if to == "safetensors" else "dp=2"
            reshard.convert(tmp_path / "new.safetensors", target, to=to, mesh=mesh, overwrite=overwrite, **options)

    def start_over():
        shutil.rmtree(target.parent)
        if overwrite:
            shutil.copytree(tmp_path / "before", target.parent)

    reshard.convert(tmp_path / "old.safetensors", tmp_path / "before" / target.name, to=to)
    write()  # so that no module is imported while operations are counted
    seen = set()
    for operation in itertools.count(1):
        start_over()
        if not FAULTS[fault](operation, write):
            break
        seen.add(state := state_of(target))
        if state != "new":
            write(resume=True)
            assert state_of(target) == "new"
            assert os.listdir(target.parent) == ["target"]
    if (mode, fault) == ("overwrite without exchange", "kill"):
        seen.discard("absent")  # threads vary the count, so the one operation between the renames may be passed over
        start_over()
        assert killed_when(lambda _: not target.exists(), write)
        assert state_of(target) == "absent"
        write(resume=True)
        assert (state_of(target), os.listdir(target.parent)) == ("new", ["target"])
    assert seen == {"old" if overwrite else "absent", "new"}


def test_a_replacement_that_stopped_between_its_renames_is_undone(tmp_path):
    save_file(OLD, tmp_path / "old.safetensors")
    (tmp_path / ".out.zarr.partial").mkdir()
    reshard.convert(tmp_path / "old.safetensors", tmp_path / ".out.zarr.partial/old", to="zarr")
    (tmp_path / "out.zarr").mkdir()  # as a job's script would
    with pytest.raises(reshard.ReshardError, match="already exists"):
        reshard.convert(tmp_path / "old.safetensors", tmp_path / "out.zarr")
    assert state_of(tmp_path / "out.zarr") == "old"


@pytest.mark.parametrize(("many_files", "network"), [(False, None), (True, None), (True, "lustre")])
def test_all_is_synced_before_the_rename_and_the_rename_after(many_files, network, tmp_path, monkeypatch):
    monkeypatch.setattr(posix, "network_file_system", lambda _: network)
    monkeypatch.setattr(flusher, "_MANY_FILES", 1 if many_files else 1000)
    save_file(NEW, tmp_path / "new.safetensors")
    log = []

    def note(number, name, arguments):
        log.append((name, os.fstat(arguments[0]).st_ino if name in ("fsync", "pwrite") else None))

    with storage_operations(note):
        reshard.convert(tmp_path / "new.safetensors", tmp_path / "out.zarr", mesh="dp=2")
    rename = log.index(("rename", None))
    last_write = max(position for position, (name, _) in enumerate(log) if name == "pwrite")
    inodes = [path.stat().st_ino for path in (tmp_path / "out.zarr", *(tmp_path / "out.zarr").rglob("*"))]
    at_once = many_files and not network and posix.can_sync_file_system(tmp_path)
    expected = {("sync_file_system", None)} if at_once else {("fsync", inode) for inode in inodes}
    assert expected <= set(log[last_write:rename])
    assert ("fsync", tmp_path.stat().st_ino) in log[rename:]


@pytest.mark.parametrize("many_files", [False, True])
def test_a_sync_that_fails_in_the_background_fails_the_run(many_files, tmp_path, monkeypatch):
    """The system reports a failed write to one sync only, so the final one would succeed."""
    monkeypatch.setattr(flusher, "_MIN_ROUND_BYTES", 1)
    monkeypatch.setattr(flusher, "_MANY_IN_A_ROUND", 1 if many_files else 1000)
    save_file(NEW, tmp_path / "new.safetensors")
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fail_once(number, name, arguments):
        if (
            name in ("sync_file_system", "fsync")
            and threading.current_thread() is not threading.main_thread()
            and errors
        ):
            raise errors.pop()

    with storage_operations(fail_once), pytest.raises(reshard.ReshardError, match=os.strerror(errno.EIO)):
        reshard.convert(tmp_path / "new.safetensors", tmp_path / "out.zarr", mesh="dp=2")
    assert not (tmp_path / "out.zarr").exists()
