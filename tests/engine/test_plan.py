"""What a plan says that it will read, against what the kernel counts; and computed tensors."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import reshard
from reshard.checkpoint.computed import Elementwise
from reshard.checkpoint.dtypes import bits
from reshard.checkpoint.tensor import Computed, crop
from reshard.engine.budget import Budget
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.sharding.box import Box
from reshard.transforms.reshape import reshape
from reshard.transforms.views import narrow, permute
from tests.engine.test_resharding import budgets, storages
from tests.support.tensors import assert_same_tensors, boxes_in, lazy, numbered, part, shapes, tilings


def kernel_count():
    return int(Path("/proc/self/io").read_text().split()[1])


def steps(*listed):
    return {"recipe": reshard.Recipe(list(listed))}


def unstacked(dim):
    return lambda w: {f"w.{i}": each for i, each in enumerate(w.unbind(dim))}


UNSTACK = {"unstack": "w", "into": "w.{i}"}
CASES = {  # shape, options, what torch makes of it, and the most that may be read
    "unstack the middle": ((96, 32, 1024), steps(UNSTACK | {"dim": 1}), unstacked(1), 1.25),
    "unstack the last": ((64, 1024, 48), steps(UNSTACK | {"dim": 2}), unstacked(2), 1.25),
    "unstack and cast": (
        (64, 1024, 48),
        steps(UNSTACK | {"dim": 2}) | {"dtype": "fp64"},
        lambda w: unstacked(2)(w.double()),
        1.25,
    ),
    "transpose": ((3000, 1100), steps({"transpose": "w"}), lambda w: {"w": w.T}, 2),
    "transpose and flatten": (
        (3000, 1100),
        steps({"transpose": "w"}, {"reshape": "w", "shape": [-1]}),
        lambda w: {"w": w.T.flatten()},
        2,
    ),
    "permute with short fast dims": (
        (512, 512, 3, 3),
        steps({"transpose": "w", "dims": [2, 3, 1, 0]}),
        lambda w: {"w": w.permute(2, 3, 1, 0)},
        2,
    ),
    "unstack and transpose": (
        (3, 1024, 1024),
        steps(UNSTACK, {"transpose": "w.{i}"}),
        lambda w: unstacked(0)(w.mT),
        2,
    ),
}


def stored(weight, source, folder):
    save_file({"w": weight}, path := folder / "w.safetensors")
    options = {
        "torch": {"to": "torch"},
        "dcp": {"to": "dcp", "mesh": "dp=3"},
        "packs": {"mesh": "dp=3", "packed": True},
    }
    if source == "safetensors":
        return path
    reshard.convert(path, folder / "source.zarr", **options[source])
    return folder / "source.zarr"


def counted(source, target, **options):
    reshard.convert(source, target, dry_run=True, **options)  # imports are reads too
    before = kernel_count()
    planned = reshard.convert(source, target, **options).bytes_to_read
    return planned, kernel_count() - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the bytes that a process has read")
@pytest.mark.parametrize("source", ["safetensors", "torch", "dcp", "packs"])
class TestBytesRead:
    @pytest.fixture(autouse=True)
    def without_waiting_for_the_disk(self, monkeypatch):
        monkeypatch.setattr(os, "fsync", lambda _: None)

    @pytest.mark.parametrize("case", CASES)
    def test_of_a_recipe(self, case, source, tmp_path):
        shape, options, expected, limit = CASES[case]
        weight = torch.from_numpy(numbered(*shape, dtype=np.float32))
        planned, read = counted(stored(weight, source, tmp_path), tmp_path / "out.safetensors", **options)
        assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected(weight))
        assert read <= limit * weight.nbytes
        assert planned == pytest.approx(read, rel=0.1)

    def test_of_fused_columns(self, source, tmp_path):
        weight = torch.from_numpy(numbered(1024, 3072, dtype=np.float32))
        layout = reshard.Layout({"tp": 8}, [{"match": "*", "placements": {"tp": "Fused(1, sizes=[2048, 1024])"}}])
        planned, read = counted(stored(weight, source, tmp_path), tmp_path / "out", to="ranks", layout=layout)
        for rank, file in enumerate(sorted(tmp_path.glob("out/*.safetensors"))):
            held = torch.cat([section.chunk(8, 1)[rank] for section in weight.split([2048, 1024], 1)], 1)
            assert_same_tensors(load_file(file), {"w": held})
        assert rank == 7
        assert read <= 1.25 * weight.nbytes
        assert planned == pytest.approx(read, rel=0.1)


@pytest.mark.parametrize("turned", "ab")
def test_tied_views_that_are_read_in_different_ways(turned, tmp_path):
    view = torch.from_numpy(numbered(512, 1024))[:, :512]
    torch.save({"a": view, "b": view}, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", **steps({"transpose": turned}, {"keep": "*"}))
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), {"a": view, "b": view, turned: view.T})


def test_a_plan_shows_its_units():
    plan = Plan([Transfer(name, lazy(numbered(3, 4)), None) for name in "ab"])
    assert str(plan).splitlines()[1:] == ["0: 96 B", "    a [0:3, 0:4]", "    b [0:3, 0:4]"]


def test_each_way_to_read_the_same_bytes_has_its_own_fingerprint():
    source = lazy(numbered(4, 4))
    ways = [
        lambda: source,
        lambda: permute(source, [1, 0]),
        lambda: reshape(permute(reshape(source, (2, 2, 4)), [1, 0, 2]), (4, 4)),
        lambda: Elementwise(np.negative, "negative", source),
        lambda: Elementwise(np.absolute, "absolute", source),
        lambda: narrow(source, 0, 0, 2),
        lambda: narrow(source, 0, 2, 2),
        lambda: lazy(numbered(4, 4) + 1),
    ]
    first, again = ([Plan([Transfer("w", way(), None)]).fingerprint for way in ways] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(ways)


class BlockMaxima(Computed):
    """Each element becomes the largest of its block, plus its row's entry of a second input."""

    def __init__(self, source, rows, block):
        self.inputs, self.shape, self.dtype, self.block = (source, rows), source.shape, source.dtype, block

    def needs(self, box):
        return [box, Box(box.offsets[:1], box.lengths[:1])]

    def compute(self, box, inputs, out):
        assert not any(offset % step for offset, step in zip(box.offsets, self.block, strict=True))
        out[...] = block_maxima(*inputs, self.block)


def block_maxima(array, rows, block):
    result = np.empty_like(array)
    for position in np.ndindex(*(-(-size // step) for size, step in zip(array.shape, block, strict=True))):
        index = tuple(slice(i * step, (i + 1) * step) for i, step in zip(position, block, strict=True))
        result[index] = array[index].max()
    return (result.T + rows).T


@settings(max_examples=150)
@given(st.data(), shapes.filter(lambda shape: shape and all(shape)), budgets)
def test_any_box_of_a_tensor_that_is_computed_in_blocks(data, shape, budget):
    array, rows = numbered(*shape), 1000 * numbered(shape[0])
    source = lazy(array, data.draw(tilings(shape)), data.draw(storages(len(shape))))
    block = tuple(data.draw(st.integers(1, 4)) for _ in shape)
    tensor = Elementwise(np.subtract, "minus", BlockMaxima(source, lazy(rows), block), source)
    box = data.draw(boxes_in(shape))
    out = np.zeros(box[1], array.dtype)
    run(Plan([Transfer("w", crop(tensor, Box(*box)), bits(out))]), budget=budget)
    np.testing.assert_array_equal(out, part(block_maxima(array, rows, block) - array, *box))


@settings(max_examples=150)
@given(st.data(), shapes.filter(lambda shape: shape and all(shape)), budgets)
def test_many_boxes_of_one_tensor_at_once(data, shape, budget):
    array = numbered(*shape)
    source = lazy(array, data.draw(tilings(shape)), data.draw(storages(len(shape))))
    tensor = data.draw(st.sampled_from([source, Elementwise(np.positive, "same", source)]))
    boxes = data.draw(tilings(shape))
    outs = [np.zeros(lengths, array.dtype) for _, lengths in boxes]
    pairs = [(box, out) for box, out in zip(boxes, outs, strict=True) if out.size]
    run(Plan([Transfer("w", crop(tensor, Box(*box)), bits(out)) for box, out in pairs]), budget=budget)
    for box, out in pairs:
        np.testing.assert_array_equal(out, part(array, *box))


def test_a_view_that_loses_a_part_is_caught(monkeypatch):
    tensor = lazy(numbered(4, 4), [((0, 0), (2, 4)), ((2, 0), (2, 4))])
    parts = tensor.parts
    monkeypatch.setattr(tensor, "parts", lambda *arguments: list(parts(*arguments))[:1])
    with pytest.raises(AssertionError, match="do not cover"):
        run(Plan([Transfer("w", tensor, None)]), budget=Budget(1, 1 << 16))
