"""A compressed stream reads right in any order, in bounded memory and in time that is linear in its size."""

import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard
from reshard.formats.compression import spill
from reshard.formats.compression.decoded import Decoded
from reshard.formats.compression.decoders import Zstd
from reshard.storage.blob import Extent, Memory
from reshard.storage.local import LocalFolder
from tests.support.compression import limit_decoding

NO_ROOM = {"DECODER_BYTES": 0, "UNREAD_BYTES": 0, "SPENT_BYTES": 0}


def stream(size, first=0, skip=0):
    """Some bytes, a blob that decodes them, and a list that grows each time it starts to."""
    data, starts = np.arange(first, first + size // 4, dtype=np.uint32).tobytes(), []
    packed = Extent.whole(Memory(zstandard.compress(bytes(skip) + data, -5)))
    return data, Decoded(packed, lambda source: starts.append(source) or Zstd(source), len(data), skip), starts


def test_bands_out_of_order_are_decoded_once_in_little_memory():
    data, blob, starts = stream(24 << 20)
    size = 300_000
    bands = range(0, len(data), size)
    swapped = [start for first in range(0, len(bands), 4) for start in reversed(bands[first : first + 4])]
    out = np.zeros(len(data), np.uint8)

    tracemalloc.start()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda start: blob.read_into(start, out[start : start + size]), swapped))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out.tobytes() == data
    assert len(starts) == 1
    assert peak < len(data) // 2


def test_a_read_behind_what_is_held_starts_again(monkeypatch):
    limit_decoding(monkeypatch, UNREAD_BYTES=2 << 20)
    data, blob, starts = stream(24 << 20)
    for start in (len(data) - 100, len(data) - (1 << 20), 5):
        assert blob.read(start, 90) == data[start : start + 90]
    assert len(starts) == 2


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 299_999), st.integers(1, 70_000)), max_size=20))
@settings(max_examples=40)
def test_reads_in_any_order(reads):
    with pytest.MonkeyPatch.context() as monkeypatch:
        limit_decoding(monkeypatch, BLOCK_BYTES=30_000, **NO_ROOM)
        streams = [stream(300_000, first=number << 20, skip=number * 7) for number in range(3)]
        for number, offset, length in reads:
            data, blob, _ = streams[number]
            assert blob.read(offset, len(data[offset : offset + length])) == data[offset : offset + length]


def go_round(streams, times):
    for _ in range(times):
        for data, blob, _ in streams:
            assert blob.read(5, 90) == data[5:95]


def test_the_temporary_files_grow_to_what_the_reader_goes_round(monkeypatch):
    limit_decoding(monkeypatch, **NO_ROOM)
    monkeypatch.setattr(spill, "FILE_BYTES", 2000)
    streams = [stream(1000, first=number << 20) for number in range(20)]
    go_round(streams, 30)
    assert max(len(starts) for _, _, starts in streams) == 4


def test_the_temporary_files_do_not_fill_the_disk(monkeypatch):
    limit_decoding(monkeypatch, **NO_ROOM)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    streams = [stream(1000, first=number << 20) for number in range(20)]
    with pytest.warns(reshard.ReshardWarning, match="No space left.*Set TMPDIR"):
        go_round(streams, 3)


def test_the_memory_goes_with_the_last_stream(monkeypatch):
    limit_decoding(monkeypatch)
    data, blob, _ = stream(8 << 20)
    tracemalloc.start()
    blob.read(len(data) - 1, 1)
    held = tracemalloc.get_traced_memory()[0]
    del blob
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held >= len(data)
    assert left < 1 << 20


def test_a_compressed_file_that_was_rewritten_is_noticed(tmp_path):
    (tmp_path / "a").write_bytes(zstandard.compress(b"old"))
    blob = Decoded(Extent.whole(LocalFolder(tmp_path).file("a")), Zstd, 3)
    assert blob.read() == b"old"
    (tmp_path / "a").write_bytes(zstandard.compress(b"newer"))
    with pytest.raises(reshard.ReshardError, match="changed while it was being read"):
        blob.check_unchanged()
