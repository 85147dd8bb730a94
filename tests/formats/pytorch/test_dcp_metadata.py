"""DCP's metadata as columns. The oracle is torch's own classes, loaded by Python's own unpickler."""

import pickle
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

import reshard
from reshard.formats.pytorch.dcp import metadata_pickle
from reshard.formats.pytorch.dcp.metadata import read_metadata
from reshard.formats.pytorch.dcp.metadata_write import dump_metadata
from reshard.formats.pytorch.pickles.repickle import dump_inert
from reshard.formats.pytorch.pickles.unpickle import load_inert
from reshard.storage.local import LocalFolder
from tests.support.corpus import checkpoint_of, skip_unless_torch_holds

NAMES = ["offset", "größe.—", "n" * 300, "ends.in.r", "subeub", *(f"layers.{i}.weight" for i in range(30))]
OFFSETS = [0, 200, 60_000, 1 << 24, 1 << 31, 1 << 40, 1 << 50, 1 << 62]


def saved_by(ranks, names=NAMES, chunks_of_rank=2):
    """As torch gathers it: each rank's results come through a pickle, and so have strings of their own."""
    described, places = {"step": md.BytesStorageMetadata()}, {}
    for number, name in enumerate(names):
        rest = (3,) * (number % 5)
        corners = [(row << 4 * (number % 10), *(0 for _ in rest)) for row in range(ranks * chunks_of_rank)]
        chunks = [md.ChunkStorageMetadata(torch.Size(corner), torch.Size((1, *rest))) for corner in corners]
        properties = md.TensorProperties(torch.int8 if number % 20 == 3 else torch.bfloat16)
        described[name] = md.TensorStorageMetadata(properties, torch.Size((corners[-1][0] + 1, *rest)), chunks)
    scalar = md.ChunkStorageMetadata(torch.Size(), torch.Size())
    described["scalar"] = md.TensorStorageMetadata(md.TensorProperties(), torch.Size(), [scalar])
    for rank in range(ranks):
        keys = [] if rank != 1 else [md.MetadataIndex("scalar", (), 0), md.MetadataIndex("step")]
        for name in names:
            for row in range(rank * chunks_of_rank, (rank + 1) * chunks_of_rank):
                keys.insert(len(keys) // 4 * 4, md.MetadataIndex(name, described[name].chunks[row].offsets, row))
        path, start = f"__{rank}_0.distcp", OFFSETS[rank % len(OFFSETS)]
        results = {key: _StorageInfo(path, start + 900 * i, 801 + i % 7 * 2) for i, key in enumerate(keys)}
        places |= pickle.loads(pickle.dumps(results))
    return md.Metadata(described, {name: tuple(name.split(".")) for name in described}, places)


def told_by_torch(metadata):
    def place(name, corner=None):
        info = metadata.storage_data[md.MetadataIndex(name, corner)]
        return info.relative_path, info.offset, info.length, tuple(vars(info).get("transform_descriptors") or ())

    def tensor(name, entry):
        chunks = [(tuple(c.offsets), tuple(c.sizes), place(name, c.offsets)) for c in entry.chunks]
        return tuple(entry.size), str(entry.properties.dtype).removeprefix("torch."), chunks

    entries = metadata.state_dict_metadata
    return {name: tensor(name, entry) if hasattr(entry, "chunks") else place(name) for name, entry in entries.items()}


def told_by_us(metadata):
    def place(row, items=metadata.items):
        return (
            items.files[items.file[row]],
            items.offset[row],
            items.length[row],
            items.transforms[items.transform[row]],
        )

    return {name: place(row) for name, row in metadata.objects.items()} | {
        name: (shape, dtype.name, [(*box, place(row)) for row, box in enumerate(boxes, first)])
        for name, (shape, dtype, boxes, first) in metadata.tensors.items()
    }


def read(data, folder):
    (folder / ".metadata").write_bytes(data)
    return read_metadata(LocalFolder(folder))


def dumped(metadata):
    return dump_metadata(metadata.tensors, metadata.objects, metadata.items, {"planner_data": metadata.paths})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_many_ranks_are_read_and_written_as_torch_has_them(protocol, tmp_path):
    saved = saved_by(64)
    found = read(data := pickle.dumps(saved, protocol), tmp_path)
    assert told_by_us(found) == told_by_torch(saved)
    assert found.paths == saved.planner_data
    assert found.tensors["layers.1.weight"].boxes is found.tensors["layers.11.weight"].boxes

    loaded = pickle.loads(ours := dumped(found))
    assert told_by_torch(loaded) == told_by_us(read(ours, tmp_path)) == told_by_torch(saved)
    assert {key: key.index for key in loaded.storage_data} == {key: key.index for key in saved.storage_data}
    assert loaded.planner_data == saved.planner_data
    for skimmed in [ours] if protocol == 2 else [ours, data]:
        assert len(metadata_pickle.skim(skimmed)[1]) > 0.75 * len(saved.storage_data)


@pytest.mark.parametrize(
    "case", ["dcp-zoo", "dcp-zstd", "dcp-file-per-item", "dcp-safetensors", "torch2.3-dcp", "torch2.6-dcp", "dcp-fsdp2"]
)
def test_real_metadata(case):
    skip_unless_torch_holds(case)
    data = (checkpoint_of(case) / ".metadata").read_bytes()
    metadata_pickle.skim(data)  # it needs no second, slow reading
    found = read_metadata(LocalFolder(checkpoint_of(case)))
    assert told_by_us(found) == told_by_torch(pickle.loads(dumped(found))) == told_by_torch(pickle.loads(data))


def test_later_fields_may_recall_what_was_skipped(tmp_path):
    """Megatron keeps the plans of its ranks, which hold the same chunks as the entries do."""
    saved = saved_by(3)
    saved.plans = [saved.state_dict_metadata[name].chunks[-1] for name in NAMES]
    expected = [vars(chunk) for chunk in saved.plans]
    assert [chunk.state for chunk in metadata_pickle.skim(pickle.dumps(saved))[0].state["plans"]] == expected
    saved.last_place = list(saved.storage_data.values())[-1]
    assert read(pickle.dumps(saved), tmp_path).fields["last_place"].state == saved.last_place.__getstate__()


def test_places_in_another_field_are_not_the_checkpoints(tmp_path):
    saved = saved_by(3)
    saved.earlier = pickle.loads(pickle.dumps(saved.storage_data))
    assert told_by_us(read(pickle.dumps(saved), tmp_path)) == told_by_torch(saved)


@pytest.mark.parametrize("fault", ["no place", "no chunk", "no entry", "chunk twice", "runs on"])
def test_a_contradiction_names_its_entry(fault, tmp_path):
    saved, name = saved_by(3), "layers.7.weight"
    chunks = saved.state_dict_metadata[name].chunks
    key = md.MetadataIndex(name, chunks[2].offsets)
    {
        "no place": lambda: saved.storage_data.pop(key),
        "no chunk": chunks.pop,
        "no entry": lambda: saved.state_dict_metadata.pop(name),
        "chunk twice": lambda: chunks.append(chunks[0]),
        "runs on": lambda: setattr(saved.storage_data[key], "length", 901),
    }[fault]()
    with pytest.raises(reshard.ReshardError, match=f"contradicts itself about the entry '{name}'"):
        read(pickle.dumps(saved), tmp_path)


@pytest.mark.parametrize("writer", ["torch", "reshard"])
def test_skimming_changes_no_outcome_of_damage(writer, tmp_path):
    def outcome(data):
        try:
            return told_by_us(read(data, tmp_path))
        except reshard.ReshardError as error:
            return str(error)

    original = pickle.dumps(saved_by(2, NAMES[5:9]))
    original = original if writer == "torch" else dumped(read(original, tmp_path))
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        with mock.patch.object(metadata_pickle, "skim", side_effect=ValueError):
            expected = outcome(data)
        assert outcome(data) == expected
        refused += isinstance(expected, str)
    assert 0 < refused < 200


def test_a_chunk_takes_no_objects_of_its_own(tmp_path):
    saved = saved_by(32, [f"w{i}" for i in range(300)], chunks_of_rank=1)
    data = pickle.dumps(saved)
    tracemalloc.start()
    found = read(data, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.sum(found.items.length) == sum(info.length for info in saved.storage_data.values())
    assert peak < len(data) + 600 * len(saved.storage_data)  # as objects, each takes over 2,000 bytes


def test_metadata_that_was_pickled_node_by_node_is_skimmed_too(tmp_path):
    """Earlier releases wrote it so, with equal sizes shared."""
    saved, sizes = saved_by(4), {}
    nodes = load_inert(pickle.dumps(saved))
    for entry in nodes.state["state_dict_metadata"].values():
        for chunk in (entry.state or {}).get("chunks", ()):
            chunk.state["offsets"] = sizes.setdefault(chunk.state["offsets"], chunk.state["offsets"])
    for key in nodes.state["storage_data"]:
        key.state |= {"offset": sizes[key.state["offset"]]} if "offset" in key.state else {}
    assert told_by_us(read(data := dump_inert(nodes), tmp_path)) == told_by_torch(saved)
    assert len(metadata_pickle.skim(data)[1]) > 0.9 * len(saved.storage_data)
