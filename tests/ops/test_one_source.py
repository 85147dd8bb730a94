"""A result comes from one source, in one version."""

import json
import os
import pickle
import shutil
import threading
import time
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import load_file, save_file

import reshard
from reshard import ReshardError
from reshard.engine import units
from reshard.storage import posix
from tests.support.ranks import run_ranks
from tests.support.twins import MAKERS, NAMES, copy_over, files_in, make_twins, swap, tensors_of, values_in

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore:torch.distributed is disabled")
ANOTHER_JOB = "the source or the options have changed"
CHANGED = "(changed|was removed) while it was being read"


def next_tick():
    """Older kernels take a file's times from a clock that moves every few milliseconds."""
    time.sleep(0.02)


def interrupt(source, target, **options):
    def stop(done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reshard.convert(source, target, progress=stop, max_memory="1MiB", **options)


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", 20_000)


@pytest.mark.parametrize("kind", MAKERS)
def test_resume_takes_the_same_job_and_no_other(kind, tmp_path):
    (old, new), out = make_twins(kind, tmp_path), tmp_path / "out.safetensors"
    first = {"include": ["a", "b"]}
    interrupt(old, out, **first)
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(new, out, resume=True, **first)
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(old, out, resume=True, include=["c", "e"], rename={"c": "a", "e": "b"})
    (tmp_path / "link").symlink_to(old)
    assert reshard.convert(tmp_path / "link", out, resume=True, **first).bytes_resumed
    assert values_in(load_file(out).values()) == {1}


@pytest.mark.parametrize("replace", [copy_over, swap])
@pytest.mark.parametrize("kind", MAKERS)
def test_resume_refuses_a_twin_at_the_same_path(kind, replace, tmp_path):
    old, new = make_twins(kind, tmp_path)
    interrupt(old, tmp_path / "out.zarr")
    next_tick()
    replace(new, old)
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(old, tmp_path / "out.zarr", resume=True)


def test_resume_refuses_another_second_folder(tmp_path):
    old, new = make_twins("dcp", tmp_path)
    for step in (old, new):
        (step.parent / "node").mkdir()
        for file in sorted(step.glob("*.distcp"))[:2]:
            file.rename(step.parent / "node" / file.name)
    interrupt(old, tmp_path / "out.zarr", also=old.parent / "node")
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(old, tmp_path / "out.zarr", also=new.parent / "node", resume=True)
    assert reshard.convert(old, tmp_path / "out.zarr", also=old.parent / "node", resume=True).bytes_resumed


def test_resume_refuses_the_same_chunks_decoded_in_another_way(tmp_path):
    old, _ = make_twins("zstd-zarr", tmp_path)
    interrupt(old, tmp_path / "out.zarr")
    metadata = old / "a/zarr.json"
    metadata.write_text(metadata.read_text().replace("little", "big"))
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(old, tmp_path / "out.zarr", resume=True)


def test_resume_knows_assets_by_their_content(tmp_path):
    old, _ = make_twins("safetensors", tmp_path)
    for name, layers in (("first", 1), ("other", 2), ("copy", 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"layers": layers}))
    interrupt(old, tmp_path / "out", to="hf", assets_from=tmp_path / "first")
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(old, tmp_path / "out", to="hf", assets_from=tmp_path / "other", resume=True)
    assert reshard.convert(old, tmp_path / "out", to="hf", assets_from=tmp_path / "copy", resume=True).bytes_resumed


@pytest.mark.parametrize("to", ["zarr", "dcp", "torch", "ranks"])
def test_resume_refuses_another_object_under_the_same_name(to, tmp_path):
    source = tmp_path / "in.pt"
    torch.save({**tensors_of(1), "first": 1, "other": 2}, source)
    interrupt(source, tmp_path / "out", to=to, exclude="other", rename={"first": "step"})
    with pytest.raises(ReshardError, match=ANOTHER_JOB):
        reshard.convert(source, tmp_path / "out", to=to, exclude="first", rename={"other": "step"}, resume=True)


def test_resume_on_a_mount_that_makes_up_inodes(tmp_path, monkeypatch):
    """Another node's gcsfuse gives the same object another inode and ctime."""
    monkeypatch.setattr(posix, "has_lasting_inodes", lambda path: False)
    old, _ = make_twins("hf", tmp_path)
    interrupt(old, tmp_path / "out.zarr")
    swap(shutil.copytree(old, tmp_path / "remounted"), old)
    assert reshard.convert(old, tmp_path / "out.zarr", resume=True).bytes_resumed


def _load(path):
    reshard.load(tensors_of(0), path)


def _dcp_load(path):
    try:
        dcp.load(tensors_of(0), storage_reader=reshard.StorageReader(path))
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


def _through_zarr(path):
    return values_in(array for _, array in zarr.open_group(reshard.zarr_store(path), mode="r").arrays())


READERS = {
    "load": _load,
    "dcp.load": _dcp_load,
    "open": lambda path: values_in(reshard.open(path).values()),
    "zarr_store": _through_zarr,
    "verify": reshard.verify,
    "diff": lambda path: reshard.diff(path, path),
    "convert": lambda path: reshard.convert(path, path.with_name("out.safetensors"), overwrite=True),
}


def at_read(patch, number, action):
    """Runs ``action`` just before that read. Returns the counter of reads."""
    real, calls, lock = os.preadv, count(1), threading.Lock()

    def preadv(*arguments):
        with lock:
            if next(calls) == number:
                action()
            return real(*arguments)

    patch.setattr(os, "preadv", preadv)
    return calls


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["safetensors", "torch", "zstd-dcp", "chunked-packs", "zstd-zarr"])
def test_a_copy_just_before_the_last_read_is_noticed(kind, reader, tmp_path, monkeypatch):
    old, new = make_twins(kind, tmp_path)
    with monkeypatch.context() as patch:
        calls = at_read(patch, 0, None)
        READERS[reader](old)
    next_tick()
    at_read(monkeypatch, next(calls) - 1, lambda: copy_over(new, old))
    with pytest.raises(ReshardError, match=CHANGED):
        READERS[reader](old)


@pytest.mark.parametrize("replace", [copy_over, swap, lambda new, old: shutil.rmtree(old)])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_later_lazy_read_gives_nothing_of_another_version(kind, replace, tmp_path):
    old, new = make_twins(kind, tmp_path)
    opened = reshard.open(old, missing_chunks="fill")
    assert values_in([opened["a"]]) == {1}
    next_tick()
    replace(new, old)
    for name in NAMES:
        try:
            assert values_in([opened[name]]) == {1}
        except ReshardError as error:
            assert "while it was being read" in str(error)


@pytest.mark.parametrize("has_inodes", [True, False])
def test_data_files_that_are_newer_than_the_opening(has_inodes, tmp_path, monkeypatch):
    """Too many to look at when opening. torch's writer rewrites them first, and the metadata last."""
    monkeypatch.setattr(posix, "has_lasting_inodes", lambda path: has_inodes)
    for name, value in (("old", 1.0), ("new", 2.0)):
        state = {f"w{i}": torch.full((2,), value) for i in range(150)}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / name, False, False))
    opened = reshard.open(tmp_path / "old")
    next_tick()
    for file in (tmp_path / "new").glob("*.distcp"):
        shutil.copyfile(file, tmp_path / "old" / file.name)
    for tensor in opened.values():
        with pytest.raises(ReshardError, match=CHANGED):
            tensor[...]


def zstd():
    extensions = pytest.importorskip("torch.distributed.checkpoint._extension", reason="this torch's DCP has no zstd")
    return {"_extensions": [extensions.ZStandard()]}


@pytest.mark.parametrize("options", [dict, zstd], ids=["plain", "zstd"])
def test_an_object_that_is_read_late(options, tmp_path):
    for step in (1, 2):
        writer = dcp.FileSystemWriter(tmp_path / str(step), **options())
        dcp.save({"w": torch.ones(2), "step": step}, storage_writer=writer)
    opened = reshard.open(tmp_path / "1")
    opened["w"][...]  # which leaves the file open
    next_tick()
    copy_over(tmp_path / "2", tmp_path / "1")
    with pytest.raises(ReshardError, match=CHANGED):
        opened.objects["step"]


@pytest.mark.parametrize("kind", ["safetensors", "dcp", "raw-zarr"])
def test_what_leaves_the_content_alone_is_no_change(kind, tmp_path):
    old, new = make_twins(kind, tmp_path)
    (tmp_path / "latest").symlink_to(old)
    (old / "log.txt").write_text("step 1")
    os.utime(files_in(old)[-1], (2**32, 2**32))
    opened = reshard.open(tmp_path / "latest")
    next_tick()
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to(new)
    (old / "log.txt").write_text("step 2")
    (old / "later.txt").touch()
    assert values_in(opened.values()) == {1}
    for number, file in enumerate(files_in(old)):
        os.link(file, tmp_path / f"backup-{number}") if number % 2 else file.chmod(0o400)
    assert values_in(opened.values()) == {1}


@pytest.mark.parametrize("kind", ["safetensors", "zarr", "zstd-zarr"])
def test_a_worker_process_must_find_the_store_that_was_pickled(kind, tmp_path):
    old, new = make_twins(kind, tmp_path)
    pickled = pickle.dumps(reshard.zarr_store(old))
    assert values_in([zarr.open_group(pickle.loads(pickled), mode="r")["a"]]) == {1}
    swap(new, old)
    with pytest.raises(ReshardError, match=CHANGED):
        pickle.loads(pickled)


def _load_while_one_rank_sees_a_copy(old, new):
    with pytest.MonkeyPatch.context() as patch:
        calls = at_read(patch, 0, None)
        _load(old)
    with pytest.MonkeyPatch.context() as patch:
        if torch.distributed.get_rank() == 1:
            at_read(patch, next(calls) - 1, lambda: copy_over(new, old))
        with pytest.raises(ReshardError, match=CHANGED):
            _load(old)


def test_all_ranks_hear_of_a_change(tmp_path):
    run_ranks(2, _load_while_one_rank_sees_a_copy, *make_twins("safetensors", tmp_path))


def _load_while_a_link_moves(twins):
    """Rank 0 has begun to read through the link when it moves, and rank 1 comes after that."""
    for old, new in twins:
        link = old.parent / f"latest{old.suffix}"
        with pytest.MonkeyPatch.context() as patch:
            if torch.distributed.get_rank() == 0:
                link.symlink_to(old)
                for name in ("pread", "preadv"):
                    patch.setattr(os, name, partial(_after_moving, link, new, getattr(os, name)))
            else:
                patch.setattr(os.path, "isdir", partial(_once_moved, link, new, os.path.isdir))
            with pytest.raises(ReshardError, match="another checkpoint under that path"):
                reshard.load(tensors_of(0), link, dtype="fp32")


def _once_moved(link, target, look, path):
    while link.resolve() != target:
        time.sleep(0.01)
    return look(path)


def _after_moving(link, target, read, *arguments):
    if link.resolve() != target:
        link.with_name("next").symlink_to(target)
        link.with_name("next").replace(link)
    return read(*arguments)


def test_ranks_that_follow_a_link_to_different_steps_are_refused(tmp_path):
    twins = [make_twins(kind, tmp_path / kind) for kind in ("hf", "dcp", "safetensors")]
    twins[-1] = [files_in(step)[0] for step in twins[-1]]
    run_ranks(2, _load_while_a_link_moves, twins, timeout=30)


def test_each_file_is_checked_once_however_many_streams_it_holds(tmp_path, monkeypatch):
    writer = dcp.FileSystemWriter(tmp_path / "in", **zstd())
    state = {f"w{i}": torch.ones(8) for i in range(100)}
    dcp.save(state, storage_writer=writer)
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest, **more: opened.append(str(path)) or real(path, *rest, **more))
    reshard.load(state, tmp_path / "in")
    assert 2 <= sum(path.endswith(".distcp") for path in opened) <= 4


OTHER_EXPORTS = {
    "another selection": lambda source: {"src": source, "include": "ema.*", "strip_prefix": "ema."},
    "a twin": lambda source: {
        "src": source.with_name("twin.safetensors"),
        "include": "model.*",
        "strip_prefix": "model.",
    },
}


def assert_no_file_can_be_exchanged(own, other):
    assert reshard.verify(own).ok
    files = list(own.glob("*.safetensors"))
    assert len(files) > 1
    for file in files:
        content = file.read_bytes()
        shutil.copyfile(other / file.name, file)
        with pytest.raises(ReshardError, match="belongs to another checkpoint"):
            reshard.open(own)
        assert "belongs to another checkpoint" in reshard.verify(own).damage[0].message
        file.write_bytes(content)


@pytest.mark.parametrize("other", OTHER_EXPORTS)
def test_files_of_two_exports_do_not_mix(other, tmp_path):
    for file, first in (("both", 1), ("twin", 3)):
        parts = enumerate(("model", "ema"), first)
        state = {f"{part}.{name}": t for value, part in parts for name, t in tensors_of(value).items()}
        save_file(state, tmp_path / f"{file}.safetensors")
        os.utime(tmp_path / f"{file}.safetensors", (0, 0))
    source = tmp_path / "both.safetensors"
    reshard.convert(source, tmp_path / "own", include="model.*", strip_prefix="model.", to="ranks", mesh="dp=4")
    reshard.convert(dst=tmp_path / "other", **OTHER_EXPORTS[other](source), to="ranks", mesh="dp=4")
    assert_no_file_can_be_exchanged(tmp_path / "own", tmp_path / "other")


def _save_twice(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in tensors_of(1).items()}
    for step in (1, 2):
        reshard.save(state, folder / f"ranks-{step}", to="ranks")
        for tensor in state.values():
            tensor.add_(1)


def test_files_of_two_saves_do_not_mix(tmp_path):
    run_ranks(2, _save_twice, tmp_path)
    assert_no_file_can_be_exchanged(tmp_path / "ranks-1", tmp_path / "ranks-2")


def test_a_stranger_among_many_ranks_is_found_when_it_is_needed(tmp_path):
    for step in make_twins("safetensors", tmp_path):
        reshard.convert(step, step.with_name("ranks"), to="ranks", mesh="dp=64")
    shutil.copy(tmp_path / "new/ranks/rank-00033-of-00064.safetensors", tmp_path / "old/ranks")
    with pytest.raises(ReshardError, match=r"rank-00033.* belongs to another checkpoint"):
        reshard.open(tmp_path / "old/ranks")["a"][...]
    assert not reshard.verify(tmp_path / "old/ranks").ok
