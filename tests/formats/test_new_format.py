"""The example in npy_format.py, found by Python's own search for entry points. NumPy is the oracle."""

import json
import os
import tomllib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import reshard
from reshard.engine import units
from reshard.formats import registry
from tests.support.manual import blocks

EXAMPLE = "tests.formats.npy_format"
ARRAYS = {
    "layer.weight": np.arange(120_000, dtype=np.float32).reshape(300, 400),
    "mask": np.array([True, False]),
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float16),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a distribution with one entry point, in the group that the manual names."""
    [(_, declared)] = blocks("docs/contributing.md", "toml")
    [group] = tomllib.loads(declared)["project"]["entry-points"]

    def make(entry_point):
        (info := tmp_path / "site/reshard_npy-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: reshard-npy\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry_point}\n")
        monkeypatch.syspath_prepend(info.parent)
        registry._installed.cache_clear()

    monkeypatch.chdir(tmp_path)
    save_file(ARRAYS, "in.safetensors")
    yield make
    registry._installed.cache_clear()


@pytest.fixture
def saved(install, tmp_path):
    install(f"npy = {EXAMPLE}:FORMAT")
    (folder := tmp_path / "saved").mkdir()
    for name, array in ARRAYS.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def assert_are_the_arrays(found):
    assert found.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def loaded(folder):
    return {file.stem: np.load(file) for file in folder.glob("*.npy")}


def test_every_command_reads_it(saved, cli):
    assert json.loads(cli("inspect", saved, "--json").out)["format"] == "npy"
    assert cli("verify", saved).status == cli("diff", saved, "in.safetensors").status == 0
    assert cli("convert", saved, "out.safetensors", "--from", "npy").status == 0
    assert_are_the_arrays(load_file("out.safetensors"))
    state = {name: torch.zeros_like(torch.tensor(array)) for name, array in ARRAYS.items()}
    reshard.load(state, saved)
    assert_are_the_arrays({name: tensor.numpy() for name, tensor in state.items()})


@pytest.mark.parametrize("target", ["out --to npy", "out.npys"])
def test_it_is_written_from_any_layout_with_the_assets(target, saved, cli, tmp_path):
    (saved / "config.json").write_text("{}")
    assert cli("convert", saved, "cut.zarr", "--mesh", "dp=3").status == 0
    assert cli("convert", "cut.zarr", *target.split()).status == 0
    assert_are_the_arrays(loaded(out := tmp_path / target.split()[0]))
    assert (out / "config.json").read_text() == "{}"


def test_an_interrupted_run_resumes(saved, tmp_path, monkeypatch):
    def stop(done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    monkeypatch.setattr(units, "MIN_UNIT_BYTES", 50_000)
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(saved, "out.npys", progress=stop, max_memory="1MiB")
    assert reshard.convert(saved, "out.npys", resume=True).bytes_resumed
    assert_are_the_arrays(loaded(tmp_path / "out.npys"))


def test_the_options_know_it(saved, cli):
    assert "npy" in cli("convert", saved, "out", "--to", "crate").err
    assert "--mesh or --layout does not apply to npy" in cli("convert", saved, "out.npys", "--mesh", "dp=2").err
    assert cli("convert", "in.safetensors", saved, "--to", "npy", "--overwrite").status == 0
    (saved / "train.log").touch()
    assert "also holds train.log" in cli("convert", "in.safetensors", saved, "--to", "npy", "--overwrite").err


def test_a_bad_file_costs_only_its_own_tensor(saved, cli):
    np.save(saved / "columns.npy", np.asfortranarray(ARRAYS["layer.weight"]))
    np.save(saved / "big.npy", np.arange(3, dtype=">i4"))
    np.save(saved / "short.npy", np.arange(9))
    os.truncate(saved / "short.npy", (saved / "short.npy").stat().st_size - 1)
    (saved / "text.npy").write_text("no array")
    bad = ["big", "columns", "short", "text"]
    for name in bad:
        assert f"{name}.npy" in cli("convert", saved, "out.safetensors", "--include", name).err
    reshard.convert(saved, "out.safetensors", exclude=bad)
    assert_are_the_arrays(load_file("out.safetensors"))


@pytest.mark.parametrize(
    ("state", "status", "said"),
    [
        ({"w": torch.ones(2), "step": 3}, 0, "npy cannot hold: step"),
        ({"w": torch.ones(2, dtype=torch.bfloat16)}, 2, "--dtype fp32"),
        ({"../w": torch.ones(2)}, 2, "no file name"),
    ],
)
def test_what_it_cannot_hold_is_named(state, status, said, saved, cli):
    torch.save(state, "in.pt")
    outcome = cli("convert", "in.pt", "out.npys")
    assert outcome.status == status and said in outcome.err


@pytest.mark.parametrize(
    ("entry_point", "cause"),
    [
        ("npy = absent:FORMAT", "No module named 'absent'"),
        (f"npy = {EXAMPLE}:Source", "no Format of that name"),
        (f"crate = {EXAMPLE}:FORMAT", "no Format of that name"),
        ("zarr = reshard.formats.native.format:FORMAT", "the name of another format"),
    ],
)
def test_a_broken_entry_point_is_named_and_spares_the_built_in_formats(entry_point, cause, install, cli):
    install(entry_point)
    refused = cli("convert", "in.safetensors", "out", "--to", "npy")
    assert refused.status == 2 and cause in refused.err and "reshard-npy" in refused.err
    assert not os.path.exists("out")
    assert cli("convert", "in.safetensors", "out.zarr").status == 0
