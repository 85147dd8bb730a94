"""Encoded chunks are decoded once, in bounded memory."""

import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import zarr
from safetensors.numpy import load_file
from zarr.codecs import BloscCodec, ZstdCodec

import reshard
from reshard.storage.blob import Blob
from reshard.storage.local import LocalFile
from tests.support.compression import limit_decoding
from tests.support.tensors import numbered

MAX_MEMORY = 4 << 20  # too little for a second thread, so each run takes the same course


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = Counter(), LocalFile.read_into

    def counting(blob, offset, out):
        counts[blob.name] += len(out)
        read_into(blob, offset, out)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    monkeypatch.setattr(LocalFile, "read", Blob.read)  # which goes through read_into
    return counts


def convert_and_measure(values, folder, **options):
    """The peak that Python and NumPy allocate beyond MAX_MEMORY, once the modules that load on demand are there."""
    zarr.create_array(folder / "first", data=values[:1, :1], compressors=options["compressors"])
    reshard.convert(folder / "first", folder / "first.safetensors")
    zarr.create_array(folder / "w", data=values, **options)
    tracemalloc.start()
    try:
        reshard.convert(folder / "w", folder / "out.safetensors", max_memory=MAX_MEMORY)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(load_file(folder / "out.safetensors")["w"], values)
    return peak - MAX_MEMORY


@pytest.mark.parametrize(
    ("codec", "chunks", "limit"),
    [
        (ZstdCodec(level=1), (3072, 4096), 15 << 20),  # one chunk of 48 MiB
        (ZstdCodec(level=1), (3072, 1024), 15 << 20),  # each band crosses all chunks
        (BloscCodec(cname="lz4"), (256, 1024), 15 << 20),
        (BloscCodec(cname="lz4"), (3072, 1024), 79 << 20),  # the whole row
    ],
)
def test_each_chunk_is_decoded_once(codec, chunks, limit, bytes_read, tmp_path):
    assert convert_and_measure(numbered(3072, 4096) % 1021, tmp_path, chunks=chunks, compressors=codec) < limit
    for file in (tmp_path / "w").glob("c/*/*"):
        assert bytes_read[str(file)] == file.stat().st_size


@pytest.mark.parametrize("codec", [ZstdCodec(level=1), BloscCodec(cname="lz4")])
def test_a_row_past_the_limits_takes_no_more_memory(codec, bytes_read, monkeypatch, tmp_path):
    limit_decoding(monkeypatch, DECODER_BYTES=2 << 20, UNREAD_BYTES=1 << 20, SPENT_BYTES=1 << 20)
    assert convert_and_measure(numbered(2048, 4096) % 1021, tmp_path, chunks=(2048, 128), compressors=codec) < 11 << 20
    for file in (tmp_path / "w").glob("c/*/*"):
        assert bytes_read[str(file)] <= 3 * file.stat().st_size


def test_threads_share_the_decoders(bytes_read, tmp_path):
    values = numbered(2048, 4096) % 1021
    zarr.create_array(tmp_path / "w", data=values, chunks=(2048, 2048), compressors=ZstdCodec(level=1))
    assert np.array_equal(reshard.open(tmp_path / "w")["w"].numpy(), values)
    for file in (tmp_path / "w").glob("c/*/*"):
        assert bytes_read[str(file)] == file.stat().st_size


@pytest.mark.parametrize("shards", [None, (512, 256)])
def test_of_a_plain_chunk_only_the_slice_is_read(shards, bytes_read, tmp_path):
    values = numbered(512, 256)
    options = {"chunks": (256, 256), "shards": shards, "compressors": None}
    # Not with data=, by which zarr 3.1.0 loses some chunks of a shard.
    zarr.create_array(tmp_path / "w", shape=values.shape, dtype=values.dtype, **options)[...] = values
    assert np.array_equal(reshard.open(tmp_path / "w")["w"].numpy(5), values[5])
    assert bytes_read[str(tmp_path / "w/c/0/0")] == 256 * 4 + (2 * 16 + 4 if shards else 0)


def test_plain_and_zstd_chunks_need_neither_zarr_nor_torch(tmp_path):
    root = zarr.open_group(tmp_path / "g", mode="w")
    root.create_array("plain", data=numbered(4, 4), compressors=None)
    root.create_array("zstd", shape=(4, 4), dtype="int32", chunks=(2, 2), shards=(4, 4))[...] = numbered(4, 4)
    script = "import reshard, sys; reshard.convert(*sys.argv[1:]); assert not {'zarr', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "g", tmp_path / "out.safetensors"], check=True)


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("codec", [ZstdCodec(level=1), BloscCodec()])
def test_a_reader_that_keeps_going_back_gets_a_temporary_file(codec, room, bytes_read, monkeypatch, tmp_path):
    limit_decoding(monkeypatch, DECODER_BYTES=0, UNREAD_BYTES=0, SPENT_BYTES=0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if room else tmp_path / "absent"))
    values = numbered(2048, 1024)
    zarr.create_array(tmp_path / "w", data=values, chunks=(512, 1024), compressors=codec)
    tensor = reshard.open(tmp_path / "w")["w"]
    with nullcontext() if room else pytest.warns(reshard.ReshardWarning, match="Set TMPDIR"):
        for column in range(0, 1024, 128):
            assert np.array_equal(tensor.numpy(np.s_[:, column : column + 128]), values[:, column : column + 128])
    passes = [bytes_read[str(file)] // file.stat().st_size for file in (tmp_path / "w").glob("c/*/*")]
    assert max(passes) <= 3 if room else max(passes) > 3
    assert [path.name for path in tmp_path.iterdir()] == ["w"]
