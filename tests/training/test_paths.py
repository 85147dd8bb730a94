"""A path means what it meant at the call, wherever the process goes afterwards."""

import json
import os
import pickle
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import save_file

import reshard
from reshard import ReshardError
from tests.support.twins import make_twins, tensors_of, values_in

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore:torch.distributed is disabled")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The process is in ``a``. ``b`` has files of the same names, which say other things."""
    for value, run in enumerate((tmp_path / "a", tmp_path / "b"), 1):
        for step in (1, 2):
            reshard.save(tensors_of(value), run / f"ckpt/step_{step}")
        (run / "base").mkdir()
        (run / "base/config.json").write_text(json.dumps({"run": run.name}))
        (run / "base/params.json").write_text("{}")
        (run / "recipe.toml").write_text(f'[[step]]\nrename = {{ a = "of_{run.name}" }}\n[[step]]\nkeep = "*"\n')
        (run / "layout.toml").write_text(
            f'files = "{run.name}{{rank}}.safetensors"\n[mesh]\ndp = 2\n[[rule]]\nmatch = "*"\nplacements = {{}}\n'
        )
        (run / "parts").mkdir()
        for rank in range(2):
            save_file(tensors_of(value), run / f"parts/{run.name}{rank}.safetensors")
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path / "a", tmp_path / "b"


@contextmanager
def held_in_the_background():
    """No other thread makes a folder, as a save does first, until the block has ended."""
    go, real = threading.Event(), os.mkdir

    def mkdir(*arguments, **keywords):
        assert threading.current_thread() is threading.main_thread() or go.wait(60)
        real(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "mkdir", mkdir)
        try:
            yield
        finally:
            go.set()


def test_async_save_writes_and_prunes_where_it_was_told(runs):
    a, b = runs
    with held_in_the_background():
        saving = reshard.async_save(tensors_of(9), "ckpt/step_9", keep_last=1)
        os.chdir(b)
    saving.result()
    assert (os.listdir(a / "ckpt"), sorted(os.listdir(b / "ckpt"))) == (["step_9"], ["step_1", "step_2"])


def test_async_save_prunes_where_a_link_led(runs, tmp_path):
    a, b = runs
    (link := tmp_path / "current").symlink_to(a / "ckpt")
    with held_in_the_background():
        saving = reshard.async_save(tensors_of(9), link / "step_9", keep_last=1)
        link.unlink()
        link.symlink_to(b / "ckpt")
    saving.result()
    assert (os.listdir(a / "ckpt"), sorted(os.listdir(b / "ckpt"))) == (["step_9"], ["step_1", "step_2"])


def test_async_save_takes_assets_recipe_and_config_from_where_it_was_told(runs):
    a, b = runs
    (a / "sizes.json").write_text("{}")
    with held_in_the_background():
        options = {"assets_from": "base", "recipe": "recipe.toml", "config": "sizes.json"}
        saving = reshard.async_save(tensors_of(9), "out", to="hf", **options)
        os.chdir(b)
    saving.result()
    assert json.loads((a / "out/config.json").read_text()) == {"run": "a"}
    assert "of_a" in reshard.open(a / "out")


@pytest.mark.parametrize("kind", ["safetensors", "dcp", "ranks", "zarr", "zstd-zarr"])
def test_lazy_reads(kind, tmp_path, monkeypatch):
    old, new = make_twins(kind, tmp_path)
    monkeypatch.chdir(old.parent)
    opened, store = reshard.open("step"), reshard.zarr_store("step")
    os.chdir(new.parent)
    assert values_in(opened.values()) == {1}
    for same in (store, pickle.loads(pickle.dumps(store))):
        assert values_in([zarr.open_group(same, mode="r")["a"]]) == {1}
        assert same == store != reshard.zarr_store("step")
    assert " checkpoint step" in repr(opened)
    assert repr(store) == "reshard.zarr_store('step')"


def test_a_pickled_store_keeps_its_layout_and_recipe(runs):
    pickled = pickle.dumps(reshard.zarr_store("parts", from_layout="layout.toml", recipe="recipe.toml"))
    os.chdir(runs[1])
    assert values_in([zarr.open_group(pickle.loads(pickled), mode="r")["of_a"]]) == {1}


def test_the_plug_ins(runs):
    a, b = runs
    writer, reader = reshard.StorageWriter("out"), reshard.StorageReader("ckpt/step_1", recipe="recipe.toml")
    os.chdir(b)
    state = {"of_a": tensors_of(0)["a"]}
    dcp.load(state, storage_reader=reader)
    dcp.save(state, storage_writer=writer)
    assert values_in(reshard.open(a / "out").values()) == {1}
    assert writer.checkpoint_id == "out"
    dcp.save(state, checkpoint_id="out", storage_writer=writer)  # given anew, so it means this folder
    assert (b / "out/zarr.json").exists()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch gives the path anew on the calling thread")
def test_torchs_async_save_repeats_the_path_from_its_thread(runs):
    a, b = runs
    writer = reshard.StorageWriter("out")
    os.chdir(b)
    dcp.async_save({"w": torch.ones(2)}, checkpoint_id="out", storage_writer=writer).result()
    assert ((a / "out").exists(), (b / "out").exists()) == (True, False)


def test_messages_and_reports_keep_the_spelling(runs):
    assert reshard.load(tensors_of(0), "ckpt/step_1").source == "ckpt/step_1"
    with pytest.raises(ReshardError, match=r"^ckpt/step_1 already exists"):
        reshard.async_save(tensors_of(0), "ckpt/step_1")
    with pytest.raises(ReshardError, match=r"^lost does not exist"):
        reshard.save(tensors_of(0), "out", to="hf", assets_from="lost")
    with pytest.raises(dcp.CheckpointException, match=r": lost does not exist"):
        dcp.load(tensors_of(0), storage_reader=reshard.StorageReader("lost"))
    opened = reshard.open("ckpt/step_1")
    time.sleep(0.02)  # older kernels take file times from a coarse clock
    os.truncate("ckpt/step_1/a/c.0.0", 5)
    os.chdir(runs[1])
    with pytest.raises(ReshardError, match=r"^ckpt/step_1/a/c.0.0 changed"):
        opened["a"][...]
