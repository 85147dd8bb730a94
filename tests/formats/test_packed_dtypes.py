"""Floats of 4 and 6 bits, and dtypes that reshard does not know. The safetensors library and torch are the oracles."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors import deserialize
from safetensors.torch import load_file, save_file

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::UserWarning:zarr")
needs_float4 = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4_e2m1fn_x2")
BITS = {"F32": 32, "BF16": 16, "F6_E3M2": 6, "F6_E2M3": 6, "F4": 4, "F3": 3}
ENTRIES = {
    "wide": ("F32", [3]),
    "half": ("BF16", [5]),
    "e3m2": ("F6_E3M2", [5, 12]),
    "e2m3": ("F6_E2M3", [4]),
    "four": ("F4", [3, 5, 6]),
    "empty": ("F4", [0, 2]),
}


def write(path, entries, seed=0):
    """By hand, as the library's Python side writes no F6."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in entries.items():
        start, end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.random.default_rng(seed).bytes(end))
    return path


def stored(path):
    return dict(deserialize(path.read_bytes()))


def float4(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


def same(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def test_a_copy_is_the_same_file(tmp_path):
    source = write(tmp_path / "a.safetensors", ENTRIES)
    assert stored(source).keys() == ENTRIES.keys()
    reshard.convert(source, tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    "options", [{"to": "zarr"}, {"to": "zarr", "packed": True}, {"to": "ranks"}], ids=["chunks", "packs", "ranks"]
)
@pytest.mark.parametrize("dim", [0, -1])
def test_there_and_back_through_shards(tmp_path, options, dim):
    source = write(tmp_path / "a.safetensors", ENTRIES | {"large": ("F6_E2M3", [1501, 8004])})  # of several bands
    layout = reshard.Layout("tp=2", [{"match": "*", "placements": {"tp": f"Shard({dim})"}}])
    reshard.convert(source, tmp_path / "cut", layout=layout, **options)
    assert len(reshard.open(tmp_path / "cut")["large"].shards) == 2
    assert reshard.verify(tmp_path / "cut", include=["e*", "four", "large"], finite=True).ok
    reshard.convert(tmp_path / "cut", tmp_path / "b.safetensors")
    assert stored(tmp_path / "b.safetensors") == stored(source)


def test_zarr_reads_the_bytes(tmp_path):
    source = write(tmp_path / "a.safetensors", ENTRIES)
    reshard.convert(source, tmp_path / "a.zarr")
    reshard.register_zarr_dtypes()
    arrays = dict(zarr.open_group(tmp_path / "a.zarr", mode="r").arrays())
    for name, entry in stored(source).items():
        assert arrays[name][...].tobytes() == entry["data"], name


@needs_float4
def test_open_counts_elements_as_torch_does(tmp_path):
    source = write(tmp_path / "a.safetensors", ENTRIES)
    opened = reshard.open(source)
    assert (opened["four"].shape, opened["e3m2"].shape) == ((3, 5, 3), (5, 3))
    assert opened["e3m2"].numpy(slice(1, 3)).tobytes() == stored(source)["e3m2"]["data"][9:27]
    with pytest.raises(reshard.ReshardError, match="torch has no dtype float6_e3m2fn_x4"):
        opened["e3m2"][...]
    state = {"four": float4(3, 5, 3)}
    dcp.load(state, storage_reader=reshard.StorageReader(source))
    assert state["four"].view(torch.uint8).numpy().tobytes() == stored(source)["four"]["data"]


@pytest.mark.parametrize(("to", "name"), [("torch", "e3m2"), ("dcp", "e2m3"), ("verl", "e2m3"), ("orbax", "four")])
def test_a_format_without_the_type_refuses(tmp_path, to, name):
    source = write(tmp_path / "a.safetensors", {name: ENTRIES[name]})
    with pytest.raises(reshard.ReshardError, match=r"(has no dtype|cannot hold the) float[46]"):
        reshard.convert(source, tmp_path / "out", to=to, **({"mesh": {"fsdp": 2}} if to == "verl" else {}))
    assert list(tmp_path.iterdir()) == [source]


def test_diff_finds_the_element(tmp_path):
    a, b = write(tmp_path / "a.safetensors", ENTRIES), tmp_path / "b.safetensors"
    changed = bytearray(a.read_bytes())
    for position in (-1, -46):  # the last bytes of "four" and "e2m3"
        changed[position] ^= 1
    b.write_bytes(changed)
    found = {item.name: item.first_index for item in reshard.diff(a, b, atol=1.0).differences}
    assert found == {"four": (2, 4, 2), "e2m3": (0,)}


@needs_float4
def test_float4_between_torch_and_safetensors(tmp_path):
    state = {"q": float4(4, 6), "w": torch.ones(2)}
    save_file(state, tmp_path / "a.safetensors")
    torch.save(state, tmp_path / "a.pt")
    dcp.save(state, checkpoint_id=tmp_path / "a.dcp")
    for source in ("a.safetensors", "a.pt", "a.dcp"):
        assert same(
            reshard.open(tmp_path / source)["q"][1:3, ::2],
            state["q"].view(torch.uint8)[1:3, ::2].contiguous().view(state["q"].dtype),
        )
        reshard.convert(tmp_path / source, tmp_path / "b.safetensors", dtype="fp32", overwrite=True)
        assert stored(tmp_path / "b.safetensors") == stored(tmp_path / "a.safetensors")

    reshard.convert(tmp_path / "a.safetensors", tmp_path / "b.pt")
    assert same(torch.load(tmp_path / "b.pt")["q"], state["q"])
    reshard.convert(tmp_path / "a.safetensors", tmp_path / "b.dcp", to="dcp", mesh={"dp": 2})
    loaded = {"q": float4(4, 6)}
    dcp.load(loaded, checkpoint_id=tmp_path / "b.dcp")
    assert same(loaded["q"], state["q"])


@needs_float4
def test_float4_in_a_live_state(tmp_path):
    state = {"q": float4(4, 6), "turned": float4(6, 4).t(), "pair": (float4(2), 1)}
    reshard.save(state, tmp_path / "a")
    reshard.async_save(state, tmp_path / "b").result()
    reshard.save(state, tmp_path / "c.pt")
    for source in ("a", "b", "c.pt"):
        loaded = {"q": float4(6, 4).t(), "turned": float4(4, 6), "pair": None}
        reshard.load(loaded, tmp_path / source)
        assert same(loaded["q"], state["q"]) and same(loaded["turned"], state["turned"])
        assert same(loaded["pair"][0], state["pair"][0])
    reshard.save({"q": state["q"]}, tmp_path / "d.safetensors")
    assert same(load_file(tmp_path / "d.safetensors")["q"], state["q"])


@pytest.mark.parametrize("odd", [("F3", [8]), ("F4", [2, 3]), ("F6_E2M3", [2, 2])])
@pytest.mark.parametrize("source", ["lone", "hf", "hf with index"])
def test_an_entry_that_cannot_be_held_costs_only_itself(tmp_path, odd, source):
    key = {"lone": "a.safetensors", "hf": "model.safetensors"}.get(source, "model-00001-of-00001.safetensors")
    file = write(tmp_path / key, {"odd": odd, "w": ("F4", [8])})
    if source == "hf with index":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"odd": key, "w": key}}))
    path = file if source == "lone" else tmp_path
    with pytest.raises(reshard.ReshardError, match=rf"'odd'.*{odd[0]}.*--exclude"):
        reshard.open(path)
    assert reshard.open(path, exclude="odd")["w"].numpy().tobytes() == file.read_bytes()[-4:]
