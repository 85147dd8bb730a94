"""One torch.save file, read and written, with torch as the oracle."""

import argparse
import collections
import io
import zipfile

import numpy as np
import pytest
import torch

import reshard
from reshard.checkpoint.objects import Opaque
from reshard.formats.pytorch.pickles.inert import fields
from reshard.formats.pytorch.saved import zip_layout
from reshard.formats.pytorch.saved.values import opaque_node
from tests.support.tensors import assert_same_tensors, raw

containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "pre-zip"])


class Trainer:
    class Schedule:
        __slots__ = ("steps",)


def save(value, path, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def views():
    base = torch.arange(24.0).reshape(4, 6)
    complex_ = torch.complex(base, base + 1)
    return {
        "base": base,
        "tied": base.detach(),
        "transposed": base.T,
        "stepped": base[1:, ::2],
        "expanded": base[2].expand(3, 6),
        "conj": complex_.conj(),
        "neg": complex_.clone().conj().imag,
        "empty": base[:0],
        "scalar": base[3, 4],
        "parameter": torch.nn.Parameter(base * 2),
    }


@containers
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_of_shared_storage(zipped, protocol, tmp_path):
    opened = reshard.open(save(views(), tmp_path / "a.pt", zipped, pickle_protocol=protocol))
    assert_same_tensors(opened, views())
    assert opened.aliases == {"tied": "base"}


def plain_values():
    return {
        "numbers": [0, 255, 256, -1, 2**31, -(2**31) - 1, 2**2000, -0.0, 1j, True, None],
        "texts": ("", "é\ud800", b"", b"\0\xff", bytearray(b"ab")),
        "sets": ({1, (2, "x")}, collections.Counter("aab"), collections.OrderedDict(b=1, a=2)),
        "torch": (torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])),
        "empty": {},
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_values_keep_their_types(protocol, tmp_path):
    source = save(plain_values(), tmp_path / "a.pt", pickle_protocol=protocol)
    assert dict(reshard.open(source).objects) == plain_values()
    reshard.convert(source, tmp_path / "b.pt")
    found = torch.load(tmp_path / "b.pt", weights_only=True)
    assert found == plain_values()
    assert repr(found["numbers"]) == repr(plain_values()["numbers"])


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values(protocol, tmp_path):
    state = {"rng": np.random.RandomState(3).get_state(), "x": np.float32(1.5), "f": np.arange(6).reshape(2, 3).T}
    reshard.convert(save(state, tmp_path / "a.pt", pickle_protocol=protocol), tmp_path / "b.pt")
    for found in (reshard.open(tmp_path / "a.pt").objects, torch.load(tmp_path / "b.pt", weights_only=False)):
        np.testing.assert_equal(dict(found), state)
        assert (found["rng"][1].dtype, type(found["x"])) == (np.uint32, np.float32)


@containers
@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_of_unknown_class_travel_whole(zipped, protocol, tmp_path):
    trainer, weight = Trainer(), torch.arange(6.0)
    trainer.schedule = Trainer.Schedule()
    trainer.schedule.steps = range(3, 9)
    trainer.cycle = ([trainer], weight[2:], weight)
    trainer.cycle[0].append(trainer.cycle)
    trainer.counts = collections.defaultdict(set, a={1})
    trainer.queue = collections.deque([1, 2], 5)
    state = {"trainer": trainer, "args": argparse.Namespace(lr=0.1), "w": torch.ones(2)}
    source = save(state, tmp_path / "a.pt", zipped, pickle_protocol=protocol)

    objects = reshard.open(source).objects
    assert isinstance(objects["trainer"], Opaque)
    assert fields(opaque_node(objects["args"])) == {"lr": 0.1}
    reshard.convert(source, tmp_path / "stop.zarr")
    reshard.convert(tmp_path / "stop.zarr", tmp_path / "b.pt")
    for found in (
        torch.load(io.BytesIO(objects["trainer"].archive), weights_only=False),
        torch.load(tmp_path / "b.pt", weights_only=False)["trainer"],
    ):
        holder, part, whole = found.cycle
        assert holder[0] is found
        assert holder[1] is found.cycle
        assert raw(whole) == raw(weight)
        assert part.data_ptr() == whole[2:].data_ptr()
        assert (found.schedule.steps, found.counts["b"], found.counts["a"]) == (range(3, 9), set(), {1})
        assert (found.queue, found.queue.maxlen) == (trainer.queue, 5)


def test_the_written_file_has_the_nesting_and_ties_of_its_source(tmp_path):
    weight = torch.arange(4.0)
    state = {"a.b": {"w": weight, 3: [weight, {"c": 1}]}, "t": (torch.ones(2, dtype=torch.uint16), 1)}
    reshard.convert(save(state, tmp_path / "a.pt"), tmp_path / "b.pt")
    found = torch.load(tmp_path / "b.pt", weights_only=True, mmap=True)
    torch.testing.assert_close(found, state, rtol=0, atol=0)
    assert found["a.b"]["w"] is found["a.b"][3][0]
    assert zipfile.ZipFile(tmp_path / "b.pt").testzip() is None


def test_zip64_records(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_layout, "ZIP64_FROM", 600)
    state = {"small": torch.ones(2), "large": torch.arange(900.0), "after": torch.ones(3), "none": torch.ones(0)}
    reshard.convert(save(state, tmp_path / "a.pt"), tmp_path / "b.pt")
    assert b"PK\x06\x06" in (tmp_path / "b.pt").read_bytes()
    assert zipfile.ZipFile(tmp_path / "b.pt").testzip() is None
    assert_same_tensors(torch.load(tmp_path / "b.pt", weights_only=True, mmap=True), state)
    assert_same_tensors(reshard.open(tmp_path / "b.pt"), state)


def test_a_file_that_a_zip_tool_compressed(tmp_path):
    source = save(views(), tmp_path / "a.pt")
    with zipfile.ZipFile(source) as plain, zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_same_tensors(reshard.open(tmp_path / "b.pt"), views())


@containers
def test_a_whole_module(zipped, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    with pytest.warns(reshard.ReshardWarning, match="holds a whole Sequential"):
        assert_same_tensors(reshard.open(save(model, tmp_path / "a.pt", zipped)), model.state_dict())


@pytest.mark.parametrize(
    ("root", "names"),
    [
        (torch.ones(2), ["tensor"]),
        (({"w": torch.ones(2)}, torch.ones(1)), ["0.w", "1"]),
        (collections.defaultdict(list, w=torch.ones(2)), ["w"]),
    ],
)
def test_a_root_that_is_no_plain_dict(root, names, tmp_path):
    assert list(reshard.open(save(root, tmp_path / "a.pt"))) == names


def test_a_sparse_tensor_travels_as_an_opaque_value(tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="weights_only=False for this file, because of s"):
        reshard.convert(save({"s": torch.eye(3).to_sparse()}, tmp_path / "a.pt"), tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt", weights_only=False)["s"].to_dense().equal(torch.eye(3))
