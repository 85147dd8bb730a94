"""v1.zarr was saved by four ranks in format version 1. Every release must open it: never regenerate it."""

import json
import math
import struct
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import reshard
from tests.support.tensors import assert_same_tensors, raw

V1 = Path(__file__).parent / "v1.zarr"


def counted(*shape, dtype=torch.float32):
    return torch.arange(1, 1 + math.prod(shape)).reshape(shape).to(dtype)


TENSORS = {
    "model.embed": counted(7, 3, dtype=torch.bfloat16),
    "model.head": counted(7, 3, dtype=torch.bfloat16),
    "model.grid": counted(5, 7),
    "model.nested": counted(5, 2, dtype=torch.int64),
    "model.mosaic": counted(4, 4, dtype=torch.int16),
    "model.a/b": counted(3, dtype=torch.float8_e4m3fn),
    "model.empty": torch.zeros(0, 3),
    "model.scalar": torch.tensor(2.5, dtype=torch.float64),
    "by_number.3": counted(2),
}
VALUES = (None, True, "héllo", b"\0\xff", 2**100, float("-inf"), 1j, [0.5], {1}, {2: "x"}, np.arange(2, dtype="u4"))
VALUES += (np.float32(1.5), torch.bfloat16, torch.Size([2]), torch.device("cpu"), counted(2))


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
def test_it_opens_whole(tmp_path):
    opened = reshard.open(V1)
    assert reshard.verify(V1).ok
    assert_same_tensors(opened, TENSORS)
    assert opened.aliases == {"model.head": "model.embed"}
    assert [shard.shard_lengths[0] for shard in opened["model.nested"].shards] == [2, 1, 1, 1]

    state = {"step": 0, "values": None, "args": None, "rng": reshard.PerRank(None, on_resize=lambda saved, *_: saved)}
    reshard.load(state, V1, allow_pickle=True)
    assert (state["step"], state["args"].lr, state["rng"].value) == (1000, 0.1, [0, 10, 20, 30])
    assert repr(state["values"]) == repr(VALUES)

    reshard.convert(V1, tmp_path / "nested.pt", include="by_number.*")
    assert list(torch.load(tmp_path / "nested.pt")["by_number"]) == [3]
    reshard.convert(V1, tmp_path / "hf", to="hf")
    assert json.loads((tmp_path / "hf/config.json").read_text()) == {"model_type": "frozen"}


def tiles_of(record, index):
    """Each tile's offsets and stored lengths, and its position in a grid."""
    if "array" in record:
        runs = [
            [(length, -(-size // length))] for size, length in zip(record["shape"], record["chunk_shape"], strict=True)
        ]
    elif "boxes" in (tiling := index["tilings"][record["tiling"]]):
        return [(*box, None) for box in tiling["boxes"]]
    else:
        runs = tiling["grid"]
    cuts = [[length for length, count in dim for _ in range(count)] for dim in runs]
    positions = product(*(range(len(dim)) for dim in cuts))
    pairs = [(position, list(zip(cuts, position, strict=True))) for position in positions]
    return [([sum(dim[:i]) for dim, i in at], [dim[i] for dim, i in at], position) for position, at in pairs]


def test_a_reader_written_from_the_manual_alone():
    root = json.loads((V1 / "zarr.json").read_text())["attributes"]["reshard"]
    index = root["index"]
    assert root["crc32"] == zlib.crc32(
        json.dumps(index, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    )
    assert len(index["tensors"]) + len(index["aliases"]) == len(TENSORS)
    for number, record in enumerate(index["tensors"]):
        itemsize = getattr(torch, record["dtype"]).itemsize
        whole = np.zeros(record["shape"], f"V{itemsize}")
        writers = [first + i * step for first, step, count in index["writers"][record["writers"]] for i in range(count)]
        for tile, (offsets, lengths, position) in enumerate(tiles_of(record, index)):
            table = (V1 / f"_reshard/table-{writers[tile]}/c.0").read_bytes()
            identity, _, rows, _, _ = struct.unpack_from("<16s4Q", table)
            assert (identity.hex(), table[-4:]) == (index["id"], struct.pack("<I", zlib.crc32(table[:-4])))
            keys, starts, crc_stops = np.frombuffer(table, "<u8", 3 * rows, 48).reshape(3, rows).tolist()
            row = keys.index(number * 2**32 + tile)
            if "array" in record:
                data = V1.joinpath(record["array"], ".".join(["c", *map(str, position)])).read_bytes()
            else:
                pack = (V1 / f"_reshard/pack-{writers[tile]}/c.0").read_bytes()
                data = pack[starts[row] :][: math.prod(lengths) * itemsize]
            assert zlib.crc32(data) == np.frombuffer(table, "<u4", offset=48 + 24 * rows)[crc_stops[row] - 1]
            place = whole[(*(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True)), ...)]
            place[...] = np.frombuffer(data, whole.dtype).reshape(lengths)[tuple(map(slice, place.shape))]
        assert whole.tobytes() == raw(TENSORS[record["name"]])[2]
