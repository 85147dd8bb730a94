"""Buckets are named only where that is certain, and state that does not follow its parameter is refused."""

import argparse
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.support.corpus import copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
BUCKETS = "megatron-torch-dist-optim-buckets"
MODEL = {name: tensor for name, tensor in expected_tensors(BUCKETS).items() if not name.startswith("optimizer.")}


def edit_metadata(source, *, rename=None, move=None):
    """``rename`` maps names to others; ``move`` gives a chunk's new offsets for its name and old ones."""
    metadata = pickle.loads((source / ".metadata").read_bytes())
    rename, move = rename or {}, move or (lambda name, offsets: offsets)
    for name, entry in metadata.state_dict_metadata.items():
        for chunk in getattr(entry, "chunks", ()):
            chunk.offsets = torch.Size(move(name, tuple(chunk.offsets)))
    metadata.state_dict_metadata = {rename.get(name, name): e for name, e in metadata.state_dict_metadata.items()}
    metadata.storage_data = {
        replace(key, fqn=rename.get(key.fqn, key.fqn), offset=key.offset and move(key.fqn, tuple(key.offset))): place
        for key, place in metadata.storage_data.items()
    }
    (source / ".metadata").write_bytes(pickle.dumps(metadata))


def moved_in_buckets(starts):
    return lambda name, offsets: (starts.get(offsets[0], offsets[0]),) if "bucket_idx" in name else offsets


def test_buckets_in_the_order_of_transformer_engine(tmp_path):
    """Its input norm lies inside linear_qkv, and so follows linear_proj."""
    source = copy_of(BUCKETS, tmp_path)
    edit_metadata(source, move=moved_in_buckets({1024: 896, 1036: 908, 896: 960, 992: 1056}))
    assert_same_tensors(reshard.open(source), expected_tensors(BUCKETS))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"rename": {"decoder.final_layernorm.weight": "adapter.weight"}}, "place of 'adapter.weight'"),
        ({"move": moved_in_buckets({256: 504, 376: 496, 384: 256})}, "chunks do not lie where"),
        ({"move": moved_in_buckets({192: 640, 640: 192})}, "do not round"),
        ({"move": moved_in_buckets({0: 1088, 1088: 0})}, "do not round to the model's weights"),
    ],
    ids=["an unknown parameter", "another order", "norms swapped on two DP ranks", "embeddings swapped"],
)
def test_uncertain_buckets_stay_flat(edit, reason, tmp_path):
    source = copy_of(BUCKETS, tmp_path)
    edit_metadata(source, **edit)
    with pytest.warns(reshard.ReshardWarning, match=f"lack parameter names, as .*{reason}"):
        opened = reshard.open(source)
    model = {edit.get("rename", {}).get(name, name): tensor for name, tensor in MODEL.items()}
    assert_same_tensors({name: opened[name] for name in model}, model)
    assert [name for name in opened if name not in model] == [name for name in opened if "bucket_idx" in name]
    assert len(opened) == len(model) + 6


def test_every_shard_of_a_bucket_is_checked_against_its_weights(tmp_path):
    source = copy_of(BUCKETS, tmp_path)
    swap = moved_in_buckets({0: 1088, 1088: 0})
    edit_metadata(source, move=lambda name, offsets: swap(name, offsets) if "dp_group_idx_0" in name else offsets)
    with pytest.raises(reshard.ReshardError, match=r"dp_group_idx_0.* are not those of .*--exclude 'optimizer\.\*'"):
        reshard.convert(source, tmp_path / "out.zarr")
    assert_same_tensors(reshard.open(source, exclude="optimizer.*"), MODEL)


def save_torch_dist(folder, entries, **args):
    dcp.save(entries, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    torch.save({"args": argparse.Namespace(**args)}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def test_gathered_state_is_left_out_by_name(tmp_path):
    state = {"optimizer.distributed.dp_group_idx_0.param_state/shard_0_1": [{"buckets_coalesced": True}]}
    save_torch_dist(tmp_path, MODEL | state)
    with pytest.warns(reshard.ReshardWarning, match="Left out the optimizer.*dp_zero_gather_scatter"):
        opened = reshard.open(tmp_path)
    assert_same_tensors(opened, MODEL)
    assert list(opened.objects) == ["args"]


def test_state_with_interleaved_gate_rows_is_refused(tmp_path):
    key = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    model = {key: torch.randn(1, 2, 8, 4)}
    save_torch_dist(tmp_path, model | {f"optimizer.state.exp_avg.{key}": model[key]}, moe_mlp_glu_interleave_size=2)
    with pytest.raises(reshard.ReshardError, match="interleaved by --moe-mlp-glu-interleave-size"):
        reshard.open(tmp_path)
    assert_same_tensors(reshard.open(tmp_path, exclude="optimizer.*"), model)


def test_a_tied_embedding_with_shifted_state_is_reported(tmp_path):
    key, master = "embedding.word_embeddings.weight", torch.randn(8, 16)
    save_torch_dist(tmp_path, {key: master.bfloat16(), f"optimizer.state.param.{key}": master.roll(4, 0)})
    with pytest.warns(reshard.ReshardWarning, match="do not round to the model's"):
        reshard.open(tmp_path)


def test_an_impossible_true_shape_is_refused(tmp_path):
    save_torch_dist(tmp_path, {"optimizer.state.exp_avg.w": torch.zeros(2, 1, 6)})
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.mcore_data = {"optimizer.state.exp_avg.w": {"nd_reformulated_orig_global_shape": (3, 4)}}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(reshard.ReshardError, match=r"impossible true shape \[3, 4\]"):
        reshard.open(tmp_path)
