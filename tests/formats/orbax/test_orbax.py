"""Orbax, without Orbax installed: the corpus, damage, and tensorstore as the reader of what we write."""

import json
import shutil
import sys

import numpy as np
import pytest
import tensorstore
import torch
import torch.distributed.checkpoint
from safetensors.torch import load_file, save_file

import reshard
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors, raw

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
OBJECTS = {
    "orbax-ocdbt": {"fp8": {}, "opt_state.1": None},
    "orbax-zarr2": {"fp8": {}, "opt_state.1": None},
    "orbax-zarr3": {"opt_state.1": None},
    "orbax-manager": {"fp8": {}, "opt_state.1": None, "config": {"dim": 16}},
}


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def tree_of(folder):
    """Each leaf's keys, and whether each is a position in a list (1) or a dict's key (2)."""
    leaves = json.loads((folder / "_METADATA").read_text())["tree_metadata"]
    return {name: leaf["key_metadata"] for name, leaf in leaves.items()}


def read_with_tensorstore(folder, name):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/{name}"}}
    array = tensorstore.open({**spec, "fill_missing_data_reads": False}).result().read().result()
    return getattr(torch, array.dtype.name), array.shape, array.tobytes()


@pytest.mark.parametrize("case", OBJECTS)
def test_corpus(case, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected_tensors(case))
    opened = reshard.open(checkpoint_of(case))
    assert (opened.format, dict(opened.objects)) == ("orbax", OBJECTS[case])


def test_shards_are_those_of_the_mesh_and_not_the_chunks():
    shards = reshard.open(checkpoint_of("orbax-ocdbt"))["params.layers.0.bias"].shards
    found = [(shard.placement, shard.shard_offsets, shard.shard_lengths) for shard in shards]
    assert found == [(f"rank:{rank}/cpu", (8 * (rank % 4),), (8,)) for rank in range(8)]


def test_damaged_shardings_cost_only_the_mesh(tmp_path):
    (copy_of("orbax-zarr2", tmp_path) / "_sharding").write_text("{")
    with pytest.warns(reshard.ReshardWarning, match="_sharding is damaged"):
        opened = reshard.open(tmp_path / "orbax-zarr2")
    assert_same_tensors(opened, expected_tensors("orbax-zarr2"))


def test_ocdbt_with_a_deep_tree_and_values_outside_it(tmp_path):
    """As a save from many hosts leaves it: the root's nodes point into the store of a process."""
    source = checkpoint_of("orbax-zarr2")
    config = {"max_decoded_node_bytes": 400, "max_inline_value_bytes": 20}
    spec, context = {"driver": "ocdbt", "config": config}, tensorstore.Context()
    inner, root = (
        tensorstore.KvStore.open({**spec, "base": f"file://{tmp_path}/{path}"}, context=context).result()
        for path in ("ocdbt.process_0/", "")
    )
    with tensorstore.Transaction(atomic=True) as transaction:
        for file in source.glob("*/*"):
            inner.with_transaction(transaction)[str(file.relative_to(source))] = file.read_bytes()
    with tensorstore.Transaction(atomic=True) as transaction:
        inner.experimental_copy_range_to(root.with_transaction(transaction)).result()
    assert tensorstore.ocdbt.dump(root.base).result()["versions"][-1]["root_height"] > 0
    shutil.copy(source / "_METADATA", tmp_path)
    edit(tmp_path / "_METADATA", lambda tree: tree.update(use_ocdbt=True))
    assert_same_tensors(reshard.open(tmp_path), expected_tensors("orbax-zarr2"))

    shutil.rmtree(tmp_path / "ocdbt.process_0")
    with pytest.raises(reshard.ReshardError, match=r"ocdbt\.process_0/d/\w+ is missing"):
        reshard.open(tmp_path, missing_chunks="fill")


@pytest.mark.parametrize("pattern", ["manifest.ocdbt", "d/*"])
def test_a_flipped_bit_in_the_ocdbt_tree_is_found(pattern, tmp_path):
    [file] = copy_of("orbax-ocdbt", tmp_path).glob(pattern)
    data = bytearray(file.read_bytes())
    data[50] ^= 1
    file.write_bytes(data)
    with pytest.raises(reshard.ReshardError, match=f"{file} is not"):
        reshard.open(tmp_path / "orbax-ocdbt")


def test_without_tensorstore_only_ocdbt_is_refused(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    status, _, err = cli("inspect", checkpoint_of("orbax-ocdbt"))
    assert status == 2 and "pip install tensorstore" in err
    assert_same_tensors(reshard.open(checkpoint_of("orbax-zarr3")), expected_tensors("orbax-zarr3"))


@pytest.mark.parametrize(
    ("stores_all", "missing_chunks", "problem"),
    [
        (True, "error", "says that every chunk was stored"),
        (True, "fill", "says that every chunk was stored"),
        (None, "error", "--missing-chunks fill"),
        (None, "fill", None),
        (False, "error", None),
    ],
)
def test_a_missing_chunk(stores_all, missing_chunks, problem, tmp_path):
    folder = copy_of("orbax-zarr3", tmp_path)
    (folder / "zeros/c/3/0").unlink()
    edit(folder / "_METADATA", lambda tree: tree.update(store_array_data_equal_to_fill_value=stores_all))
    opened = reshard.open(folder, missing_chunks=missing_chunks)
    if problem:
        with pytest.raises(reshard.ReshardError, match=f"'zeros'.*zeros/c/3/0 is missing.*{problem}"):
            opened["zeros"][...]
    else:
        assert_same_tensors(opened, expected_tensors("orbax-zarr3"))


def test_a_lost_array_is_named_and_can_be_left_out(tmp_path):
    folder = copy_of("orbax-zarr2", tmp_path)
    shutil.rmtree(folder / "mask")
    with pytest.raises(reshard.ReshardError, match=r"mask/\.zarray is missing"):
        reshard.open(folder)
    assert len(reshard.open(folder, exclude="mask")) == 18


def test_a_leaf_in_the_old_aggregate_file_is_refused_by_name(tmp_path):
    folder = copy_of("orbax-zarr2", tmp_path)
    edit(
        folder / "_METADATA", lambda t: t["tree_metadata"]["('step',)"]["value_metadata"].update(skip_deserialize=True)
    )
    with pytest.raises(reshard.ReshardError, match="'step' in the 'checkpoint' file"):
        reshard.open(folder)


@pytest.mark.parametrize(
    ("lost", "problem"),
    [
        ("state/_METADATA", "has no _METADATA"),
        ("state/manifest.ocdbt", "manifest.ocdbt is missing"),
        ("state", "lacks its item state"),
        ("config", "config is an item of this step, but is missing"),
    ],
)
def test_an_incomplete_step(lost, problem, tmp_path):
    folder = copy_of("orbax-manager", tmp_path)
    (folder / "6" / lost).rename(tmp_path / "elsewhere")
    with pytest.raises(reshard.ReshardError, match=problem):
        reshard.open(folder)


def test_a_save_in_progress_is_never_read(tmp_path):
    run = copy_of("orbax-manager", tmp_path)
    unfinished = shutil.copytree(run / "6", run / "7.orbax-checkpoint-tmp")
    with pytest.warns(reshard.ReshardWarning, match="latest checkpoint, 6"):
        reshard.open(run)
    # In an object store there is no rename, and only the commit tells.
    uncommitted = shutil.copytree(run / "6", run / "8")
    (uncommitted / "commit_success.txt").unlink()
    edit(uncommitted / "_CHECKPOINT_METADATA", lambda step: step.update(commit_timestamp_nsecs=None))
    for path in (unfinished, unfinished / "state", run):
        with pytest.raises(reshard.ReshardError, match="did not finish"):
            reshard.open(path)


def test_several_trees_are_told_apart_and_other_items_are_reported(tmp_path):
    step = copy_of("orbax-manager", tmp_path) / "6"
    shutil.copytree(checkpoint_of("orbax-zarr2"), step / "ema")
    (step / "data_iterator").mkdir()
    with pytest.warns(reshard.ReshardWarning, match="only Orbax can read: data_iterator"):
        opened = reshard.open(step)
    cases = {"state": "orbax-manager", "ema": "orbax-zarr2"}
    expected = {f"{item}.{name}": t for item, case in cases.items() for name, t in expected_tensors(case).items()}
    assert_same_tensors(opened, expected)


@pytest.mark.parametrize("mesh", [None, "dp=5"])
@pytest.mark.parametrize("case", ["orbax-zarr3", "orbax-manager"])
def test_writing_keeps_the_tree(case, mesh, tmp_path):
    out = tmp_path / "out"
    reshard.convert(checkpoint_of(case), out, to="orbax", mesh=mesh)
    for name, tensor in expected_tensors(case).items():
        assert read_with_tensorstore(out, name) == raw(tensor), name
    assert tree_of(out) == tree_of(next(checkpoint_of(case).rglob("_METADATA")).parent)
    assert reshard.diff(checkpoint_of(case), out).equal
    source, written = reshard.open(checkpoint_of(case)), reshard.open(out)
    if mesh is None:
        assert {name: written[name].shards for name in source} == {name: source[name].shards for name in source}
    else:
        assert [shard.shard_lengths for shard in written["zeros"].shards] == [(4, 3)] * 4


def test_a_model_keeps_its_config_through_orbax(tmp_path):
    reshard.convert(checkpoint_of("hf-llama"), tmp_path / "stop", to="orbax", mesh="tp=2")
    reshard.convert(tmp_path / "stop", tmp_path / "back", to="hf")
    assert_same_tensors(reshard.open(tmp_path / "back"), expected_tensors("hf-llama"))
    assert (tmp_path / "back/config.json").read_bytes() == (checkpoint_of("hf-llama") / "config.json").read_bytes()
    assert not (tmp_path / "back/commit_success.txt").exists()


def test_a_list_with_a_hole_becomes_a_dict(tmp_path):
    reshard.convert(checkpoint_of("orbax-zarr2"), tmp_path / "out", to="orbax", exclude="params.layers.0.*")
    tree = tree_of(tmp_path / "out")
    assert tree["('params', 'layers', '1', 'bias')"][2] == {"key": "1", "key_type": 2}
    assert tree["('opt_state', '0', 'mu', 'layers', '1', 'bias')"][4] == {"key": "1", "key_type": 1}


@pytest.mark.parametrize("to", ["zarr", "dcp", "torch"])
def test_a_random_key_stays_one_without_an_entry_that_says_so(to, tmp_path):
    older = {"rng": torch.ones(2, dtype=torch.uint32), "random_key_impls": {"rng": "rbg"}}  # as release 0.1 kept it
    torch.save(older, source := tmp_path / "older.pt")
    for number, format in enumerate(("orbax", to, "orbax")):
        reshard.convert(source, source := tmp_path / str(number), to=format)
        assert (list(reshard.open(source)), list(reshard.open(source).objects)) == (["rng"], [])
    assert '"rbg"' in (source / "array_metadatas" / "process_0").read_text()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_object_entries(tmp_path):
    state = {"step": 3, "betas": (0.9, 0.99), "run/name": "first", "none": None, "seed": 1 << 70, "raw": b"\0"}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path / "in")
    with pytest.warns(reshard.ReshardWarning, match="2 object entries that orbax cannot hold: raw, seed"):
        reshard.convert(tmp_path / "in", tmp_path / "out", to="orbax")
    assert read_with_tensorstore(tmp_path / "out", "step") == (torch.int64, (), np.int64(3).tobytes())
    assert read_with_tensorstore(tmp_path / "out", "betas.1") == (torch.float64, (), np.float64(0.99).tobytes())
    assert json.loads((tmp_path / "out/_strings.json").read_text()) == {"run": {"name": "first"}}
    assert dict(reshard.open(tmp_path / "out").objects) == {"run/name": "first", "none": None}


@pytest.mark.parametrize("name", ["../up", "/root", "a//b", "a\\b", "W", "w/c", "_METADATA", "x" * 256, ""])
def test_a_name_that_makes_no_folder_is_refused(name, cli, tmp_path):
    save_file({"w": torch.ones(2), name: torch.ones(2)}, tmp_path / "in.safetensors")
    status, _, err = cli("convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", "orbax")
    assert status == 2 and "--rename" in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
