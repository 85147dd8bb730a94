"""What may be written where, and what may be replaced."""

import errno
import fcntl
import os
import shutil
import stat

import pytest

import reshard
from reshard.engine.sink import Sink, SlotTable
from reshard.formats.base import Format
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
LLAMA = checkpoint_of("hf-llama")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("as_document", [False, True])
def test_a_format_that_names_files_after_entries_cannot_be_led_out_of_the_target(as_document, tmp_path):
    def write(checkpoint, options):
        [(name, tensor)], slots = checkpoint.tensors.items(), SlotTable()
        if as_document:
            return Sink(slots, {}, documents=lambda: [(name, b"?")])
        slots.add_whole(name, tensor, name, 0)
        return Sink(slots, {name: tensor.nbytes})

    options = {"include": "model.norm.weight", "rename": {"model.norm.weight": "../../escaped"}}
    with pytest.raises(reshard.ReshardError, match="outside the target"):
        reshard.convert(LLAMA, tmp_path / "out", to=Format("named", None, None, write), **options)
    assert not list(tmp_path.iterdir())


def test_one_file_over_an_earlier_three(tmp_path, cli):
    target = copy_of("hf-llama", tmp_path)
    before = contents(tmp_path)
    outcome = cli("convert", LLAMA, target, "--to", "hf")
    assert (outcome.status, "already exists" in outcome.err, contents(tmp_path)) == (2, True, before)
    assert cli("convert", LLAMA, target, "--to", "hf", "--overwrite").status == 0
    assert sorted(os.listdir(target)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert os.listdir(tmp_path) == [target.name]


@pytest.mark.parametrize("target", ["run/hf-llama", "run/hf-llama/out", "run", "link", "link/out", "run/x/../hf-llama"])
def test_the_target_is_not_the_source_inside_it_around_it_or_a_link_to_it(target, tmp_path):
    source = copy_of("hf-llama", tmp_path / "run")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(reshard.ReshardError, match="the source"):
        reshard.convert(source, tmp_path / target, to="hf", overwrite=True)
    assert contents(tmp_path) == before


def test_a_source_of_links_into_the_target_is_not_destroyed(tmp_path):
    real = copy_of("hf-llama", tmp_path)
    shutil.copytree(real, tmp_path / "links", copy_function=os.symlink)
    with pytest.raises(reshard.ReshardError, match="holds the source"):
        reshard.convert(tmp_path / "links", real, to="zarr", overwrite=True)


@pytest.mark.parametrize("precious", ["notes", "data", "run", "repository"])
def test_overwrite_deletes_nothing_but_a_checkpoint(precious, tmp_path):
    target = tmp_path / "target"
    if precious == "notes":
        target.mkdir()
        (target / "thesis.tex").write_text("years of work")
    elif precious == "data":
        (shutil.copytree(LLAMA, target) / "train.parquet").write_text("rows")
    else:
        shutil.copytree(LLAMA, target)
        shutil.copytree(LLAMA, target / ("checkpoint-500" if precious == "run" else ".git"))
    before = contents(tmp_path)
    with pytest.raises(reshard.ReshardError, match="will not delete"):
        reshard.convert(LLAMA, target, to="zarr", overwrite=True)
    assert contents(tmp_path) == before


def test_two_conversions_to_one_target_cannot_mix(tmp_path):
    refusals = []

    def second_conversion(done, total):
        with pytest.raises(reshard.ReshardError, match="Another process is writing") as refusal:
            reshard.convert(checkpoint_of("hf-moe"), tmp_path / "out.zarr")
        refusals.append(refusal)

    reshard.convert(LLAMA, tmp_path / "out.zarr", progress=second_conversion)
    assert refusals
    assert_same_tensors(reshard.open(tmp_path / "out.zarr"), expected_tensors("hf-llama"))


def test_a_target_that_appears_meanwhile_is_kept(tmp_path):
    target = tmp_path / "out.safetensors"
    with pytest.raises(reshard.ReshardError, match="appeared"):
        reshard.convert(LLAMA, target, progress=lambda *_: target.write_text("someone else's"))
    assert target.read_text() == "someone else's"


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(reshard.ReshardError, match=r"needs 18\.\d KiB, but its disk has 1\.0 KiB free"):
        reshard.convert(LLAMA, tmp_path / "out.safetensors")
    assert os.listdir(tmp_path) == []


def test_results_have_the_usual_permissions(tmp_path):
    umask = os.umask(0o027)
    try:
        reshard.convert(LLAMA, tmp_path / "out.zarr")
        reshard.convert(LLAMA, tmp_path / "out.safetensors")
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


def test_a_source_that_changes_while_it_is_read_is_refused(tmp_path):
    reshard.convert(LLAMA, tmp_path / "in.zarr", mesh="dp=8")  # more files than stay open

    def touch(done, total):
        for chunk in (tmp_path / "in.zarr").glob("model.*/c.0.0"):
            os.utime(chunk, (1, 1))

    with pytest.raises(reshard.ReshardError, match="changed while it was being read"):
        reshard.convert(tmp_path / "in.zarr", tmp_path / "out.safetensors", progress=touch)


def test_a_source_that_is_rewritten_in_place_is_refused(tmp_path):
    source = tmp_path / "in.safetensors"
    reshard.convert(LLAMA, source)

    def rewrite(done, total):
        with source.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"anew")

    with pytest.raises(reshard.ReshardError, match="changed while it was being read"):
        reshard.convert(source, tmp_path / "out.zarr", progress=lambda done, total: done and rewrite(done, total))


@pytest.mark.parametrize("to", ["zarr", "dcp", "hf", "ranks", "orbax", "megatron", "deepspeed"])
def test_overwrite_replaces_each_format_that_is_written(to, tmp_path):
    reshard.convert(checkpoint_of("megatron-torch-dist"), tmp_path / "out", to=to, include="decoder.final*")
    reshard.convert(LLAMA, tmp_path / "out", to="zarr", overwrite=True)
    assert_same_tensors(reshard.open(tmp_path / "out"), expected_tensors("hf-llama"))


def test_a_file_may_be_written_beside_a_source_file_but_not_into_another_nodes_folder(tmp_path):
    reshard.convert(LLAMA, tmp_path / "one/model.safetensors")
    reshard.convert(tmp_path / "one/model.safetensors", tmp_path / "one/small.safetensors", dtype="bf16")
    with pytest.raises(reshard.ReshardError, match="lies inside the source"):
        reshard.convert(LLAMA, tmp_path / "out.zarr", also=tmp_path)


def test_a_folder_may_be_written_beside_a_weight_file_that_was_named(tmp_path):
    file = tmp_path / "model.safetensors"
    reshard.convert(LLAMA, file)
    reshard.convert(file, tmp_path / "out.zarr")
    assert not reshard.diff(file, tmp_path / "out.zarr").differences
    with pytest.raises(reshard.ReshardError, match="lies inside the source"):
        reshard.convert(tmp_path, tmp_path / "other.zarr")
    with pytest.raises(reshard.ReshardError, match="holds the source"):
        reshard.convert(file, tmp_path, to="hf", overwrite=True)


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(reshard.ReshardWarning, match="has no locks"):
        reshard.convert(LLAMA, tmp_path / "out.zarr")
    assert os.listdir(tmp_path) == ["out.zarr"]


def test_a_source_file_that_cannot_be_looked_at_is_a_refusal(tmp_path, monkeypatch):
    target, real = copy_of("hf-moe", tmp_path), os.path.realpath

    def realpath(path, **keywords):
        if str(path).endswith(".safetensors"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path, **keywords)

    monkeypatch.setattr(os.path, "realpath", realpath)
    with pytest.raises(reshard.ReshardError, match=os.strerror(errno.ESTALE)):
        reshard.convert(LLAMA, target, to="hf", overwrite=True)
