"""Random source and target tilings, against NumPy slicing."""

import tempfile
import zlib
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard
from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.dtypes import bits, dtype_named
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.tensor import crop
from reshard.engine.budget import Budget
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.engine.sink import FilePart, Sink, SlotTable, Transfer, slot_boxes
from reshard.formats.base import WriteOptions
from reshard.formats.registry import TARGETS
from reshard.sharding.box import Box
from reshard.storage.blob import Blob, Extent
from reshard.storage.staging import LocalTarget
from reshard.transforms.views import Placed
from tests.support.tensors import boxes_in, lazy, numbered, part, shapes, tilings

budgets = st.builds(Budget, st.integers(1, 3), st.sampled_from([16, 40, 256, 1 << 16]))


class CountingBlob(Blob):
    name = identity = "counted"

    def __init__(self, data):
        self.data, self.reads = bytearray(data), []

    @property
    def size(self):
        return len(self.data)

    def read_into(self, offset, out):
        self.reads.append(len(out))
        out[:] = np.frombuffer(self.data, np.uint8, len(out), offset)


class Storage:
    """Stores arrays with their dims in any order, with gaps, and with checksums from the standard library."""

    def __init__(self, order=None, step=1, block_size=0):
        self.order, self.step, self.block_size, self.blobs = order, step, block_size, []

    def __call__(self, array):
        order = list(range(array.ndim)) if self.order is None else self.order
        spaced = np.zeros((*(array.shape[dim] for dim in order), self.step), array.dtype)
        view = spaced[..., 0].transpose(np.argsort(order).tolist())
        view[...] = array
        data = spaced.tobytes()
        block = self.block_size or len(data)
        crcs = [zlib.crc32(data[start : start + block]) for start in range(0, len(data), block)]
        self.blobs.append(CountingBlob(b"pad" + data))
        extent = Extent(self.blobs[-1], 3, len(data), crcs, self.block_size)
        return StoredArray(extent, dtype_named(array.dtype), array.shape, 0, view.strides)

    @property
    def bytes_read(self):
        return sum(sum(blob.reads) for blob in self.blobs)


def storages(ndim):
    return st.builds(Storage, st.none() | st.permutations(range(ndim)), st.integers(1, 2), st.sampled_from([0, 7, 64]))


def write_boxes(tensor, boxes, budget, block_size=1 << 30):
    """Each box's file, and its CRCs."""
    slots, over = SlotTable(block_size), slot_boxes(tensor.shape, tuple(Box(*box) for box in boxes))
    slots.add("w", tensor, over, [slots.file(str(i)) for i in range(len(boxes))], [0] * len(boxes))
    sizes = {str(i): int(size) for i, size in enumerate(slots.columns.size)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out")
        run_plan(Sink(slots, sizes, [FilePart(key, 0, b"") for key in sizes]), path, budget)
        files = [(path / key).read_bytes() for key in sizes]
    return files, [slots.crcs[start:stop].tolist() for start, stop in pairwise(slots.first_crc)]


def run_plan(sink, path, budget):
    with mock.patch("reshard.storage.flusher.Flusher.finish"), mock.patch("reshard.storage.posix.sync"):
        run(Plan(sink.slots.transfers, sink=sink, target=LocalTarget(path)), budget=budget)


def fill(source, box, out, budget):
    run(Plan([Transfer("w", crop(source, Box(*box)), bits(out))]), budget=budget)


@settings(max_examples=300)
@given(st.data(), shapes, budgets, st.sampled_from([np.uint8, np.int16, np.float32, np.complex128]))
def test_any_tiling_to_any_tiling(data, shape, budget, dtype):
    array = numbered(*shape, dtype=dtype)
    source = lazy(array, data.draw(tilings(shape)), data.draw(storages(len(shape))))
    targets = data.draw(tilings(shape))
    files, crcs = write_boxes(source, targets, budget, block_size=10)
    for box, file, found in zip(targets, files, crcs, strict=True):
        assert file == part(array, *box).tobytes()
        assert found == [zlib.crc32(file[start : start + 10]) for start in range(0, len(file), 10)]


@settings(max_examples=200)
@given(st.data(), shapes, budgets)
def test_any_box_into_a_strided_array(data, shape, budget):
    array = numbered(*shape)
    source = lazy(array, data.draw(tilings(shape)), data.draw(storages(len(shape))))
    box = data.draw(boxes_in(shape))
    out = np.zeros(box[1], array.dtype, order=data.draw(st.sampled_from("CF")))
    fill(source, box, out, budget)
    np.testing.assert_array_equal(out, part(array, *box))


@settings(max_examples=200)
@given(st.data(), shapes.filter(all), budgets)
def test_a_flipped_bit_never_reaches_the_result(data, shape, budget):
    array, storage = numbered(*shape), data.draw(storages(len(shape)))
    source = lazy(array, data.draw(tilings(shape)), storage)
    look_up([source])
    blob = data.draw(st.sampled_from(storage.blobs))
    blob.data[data.draw(st.integers(3, blob.size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    box = data.draw(boxes_in(shape))
    out = np.zeros(box[1], array.dtype)
    try:
        fill(source, box, out, budget)
    except reshard.ReshardError as error:
        assert "checksum" in str(error)
    else:
        np.testing.assert_array_equal(out, part(array, *box))


@settings(max_examples=80)
@given(st.data(), shapes, budgets, st.booleans())
def test_any_tiling_through_zarr(data, shape, budget, packed):
    array, targets = numbered(*shape), data.draw(tilings(shape))
    spec = reshard.EnumerableShardingSpec(reshard.ShardMetadata(*box, f"rank:{i}/cpu") for i, box in enumerate(targets))
    checkpoint = Checkpoint("test", "memory", as_entries({"w": Placed(lazy(array, data.draw(tilings(shape))), spec)}))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "w.zarr"
        sink = TARGETS["zarr"].write(checkpoint, WriteOptions(packed))
        run_plan(sink, path, budget)
        tensor = reshard.open(path)["w"]
        assert [(shard.shard_offsets, shard.shard_lengths) for shard in tensor.shards] == list(targets)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        if not packed:
            np.testing.assert_array_equal(zarr.open_group(path, mode="r")["w"][...], array)


@pytest.mark.parametrize("block_size", [0, 1000])
def test_rows_to_columns_reads_each_byte_once(block_size):
    array, storage = numbered(16, 64, 64), Storage(block_size=block_size)
    source = lazy(array, [((row, 0, 0), (4, 64, 64)) for row in range(0, 16, 4)], storage)
    write_boxes(source, [((0, 0, column), (16, 64, 8)) for column in range(0, 64, 8)], Budget(3, 5000))
    assert storage.bytes_read == array.nbytes


def test_a_transposed_source_is_not_read_once_for_each_band():
    array, storage = numbered(64, 4096), Storage(order=[1, 0])
    [file], _ = write_boxes(lazy(array, None, storage), [((0, 0), array.shape)], Budget(2, 1 << 15))
    assert file == array.tobytes()
    assert storage.bytes_read <= 2 * array.nbytes
