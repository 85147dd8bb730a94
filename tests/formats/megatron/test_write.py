"""What ``--to megatron`` writes, as torch's own loaders see it."""

import argparse
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard
from tests.support.corpus import checkpoint_of, expected_objects, expected_tensors, tagged
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*run folder")
FC2 = "decoder.layers.{}mlp.linear_fc2.weight"


def entries_of(folder):
    return pickle.loads((folder / ".metadata").read_bytes()).state_dict_metadata


def load_tensors(folder):
    stored = {name: e for name, e in entries_of(folder).items() if hasattr(e, "size")}
    state = {name: torch.empty(e.size, dtype=e.properties.dtype) for name, e in stored.items()}
    dcp.load(state, checkpoint_id=folder)
    return state


class _AnyEnum(pickle.Unpickler):
    def find_class(self, module, name):
        return int if module.startswith("megatron.") else super().find_class(module, name)


def load_common(folder):
    module = argparse.Namespace(Unpickler=_AnyEnum, __name__="pickle")
    return torch.load(folder / "common.pt", weights_only=False, pickle_module=module)


@pytest.mark.parametrize("case", ["megatron-torch-dist-moe", "megatron-torch-dist-optim", "megatron-zarr-v0.12"])
def test_a_checkpoint_comes_back_the_same_after_a_stop_in_zarr(case, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "stop.zarr", mesh="dp=3")
    reshard.convert(tmp_path / "stop.zarr", tmp_path / "out", to="megatron")
    assert_same_tensors(load_tensors(tmp_path / "out"), expected_tensors(case))
    assert load_common(tmp_path / "out") == load_common(checkpoint_of(case))
    assert json.loads((tmp_path / "out/metadata.json").read_text())["sharded_backend"] == "torch_dist"
    assert reshard.diff(checkpoint_of(case), tmp_path / "out").equal


@pytest.mark.parametrize("case", ["megatron-torch-dist", "megatron-torch-dist-moe"])
def test_bare_tensors_get_the_objects_and_chunks_that_the_loader_needs(case, tmp_path):
    reshard.convert(checkpoint_of(case).parent / "expected.safetensors", tmp_path / "out", to="megatron")
    written, real = entries_of(tmp_path / "out"), entries_of(checkpoint_of(case))
    assert {name for name in real if not name.startswith("rng_state")} <= written.keys()
    assert load_common(tmp_path / "out") == {"iteration": 0, "checkpoint_version": 3.0}
    for name, entry in written.items():
        if "layers" in name and name.endswith("weight"):
            stacked = 2 if "experts" in name else 1
            assert {tuple(chunk.sizes[:stacked]) for chunk in entry.chunks} == {(1,) * stacked}


def test_legacy_files_get_the_keys_of_a_distributed_checkpoint(tmp_path):
    reshard.convert(checkpoint_of("megatron-legacy"), tmp_path / "out", to="megatron")
    written, layers = load_tensors(tmp_path / "out"), expected_tensors("megatron-legacy")
    assert written.keys() == expected_tensors("megatron-torch-dist").keys() - {"output_layer.weight"}
    for key, name in {
        "mlp.linear_fc1.weight": "mlp.linear_fc1.weight",
        "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
        "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    }.items():
        expected = torch.stack([layers[f"decoder.layers.{i}.{name}"] for i in range(4)])
        assert torch.equal(written[f"decoder.layers.{key}"], expected)


def test_layers_that_differ_are_not_stacked(tmp_path):
    tensors = {FC2.format("0."): torch.randn(2, 3), "decoder.layers.1.mlp.router.weight": torch.randn(4, 2)}
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out", to="megatron")
    assert_same_tensors(load_tensors(tmp_path / "out"), tensors)
    assert "decoder.layers.0.mlp.linear_fc2._extra_state/shard_0_1" in entries_of(tmp_path / "out")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"0.": (2, 3), "2.": (2, 3)}, r"the one at \[1\] is missing"),
        ({"0.": (2, 3), "1.": (2, 4)}, "but they differ"),
        ({"0.": (2, 3), "": (1, 2, 3)}, "both stacked and layer by layer"),
    ],
)
def test_layers_that_cannot_be_stacked_are_refused(shapes, message, tmp_path):
    save_file({FC2.format(layer): torch.zeros(shape) for layer, shape in shapes.items()}, tmp_path / "in.safetensors")
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.convert(tmp_path / "in.safetensors", tmp_path / "out", to="megatron")


@pytest.mark.parametrize("case", ["megatron-torch-dist-optim-buckets", "megatron-torch-dist-optim-flattened-v0.12"])
def test_other_optimizer_layouts_become_fully_reshardable(case, tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="layout changes from .* to fully_reshardable"):
        reshard.convert(checkpoint_of(case), tmp_path / "out", to="megatron")
    expected = {name.replace(".fp32_param.", ".param."): t for name, t in expected_tensors(case).items()}
    assert_same_tensors(load_tensors(tmp_path / "out"), expected)
    common = load_common(tmp_path / "out")
    assert common["content_metadata"] == {"distrib_optim_sharding_type": "fully_reshardable"}
    assert common["optimizer"].keys() == {"optimizer", "param_state_sharding_type"}
    assert common["optimizer"]["param_state_sharding_type"] == "fully_reshardable"
    assert [group["step"] for group in common["optimizer"]["optimizer"]["param_groups"]] == [2, 2]


def test_state_without_its_settings_is_reported(tmp_path):
    source = checkpoint_of("megatron-torch-dist-optim").parent / "expected.safetensors"
    with pytest.warns(reshard.ReshardWarning, match="step and param_groups are missing"):
        reshard.convert(source, tmp_path / "out", to="megatron")


def torch_run(names, optimizer_class=torch.optim.AdamW, **settings):
    weights = {name: torch.nn.Parameter(torch.randn(4, 3)) for name in names}
    optimizer = optimizer_class(weights.values(), lr=0.5, **settings)
    for _ in range(2):
        sum((weight**2).sum() for weight in weights.values()).backward()
        optimizer.step()
    state = {name: optimizer.state[weight] for name, weight in weights.items()}
    groups = [optimizer.param_groups[0] | {"params": list(names)}]
    return weights | {"optimizer": {"state": state, "param_groups": groups}, "args": {"hidden_size": 3}}


@pytest.mark.parametrize("ep", [1, 2])
def test_a_torch_optimizer_gets_megatrons_names_and_groups(ep, tmp_path):
    experts = [f"decoder.layers.0.mlp.experts.local_experts.{e}.linear_fc2.weight" for e in (0, 1)]
    run = torch_run(["embedding.word_embeddings.weight", *experts], weight_decay=0.25)
    torch.save(run, tmp_path / "in.pt")
    with pytest.warns(reshard.ReshardWarning, match="Resume with --lr 0.5 --min-lr 0.0"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out", to="megatron", mesh={"ep": ep})

    written, state = load_tensors(tmp_path / "out"), run["optimizer"]["state"]
    dense, sparse = ("chained_0.", "chained_1.") if ep > 1 else ("", "")
    master = written[f"{dense}optimizer.state.param.embedding.word_embeddings.weight"]
    assert torch.equal(master, run["embedding.word_embeddings.weight"])
    moments = written[f"{sparse}optimizer.state.exp_avg_sq.decoder.layers.mlp.experts.experts.linear_fc2.weight"]
    assert torch.equal(moments[0], torch.stack([state[name]["exp_avg_sq"] for name in experts]))
    assert len(written) == 8

    common = load_common(tmp_path / "out")
    assert common["args"] == argparse.Namespace(hidden_size=3, no_save_rng=True, no_save_optim=False)
    groups = (common["optimizer"][1] if ep > 1 else common["optimizer"])["optimizer"]["param_groups"]
    assert [(g["step"], g["weight_decay"], g["is_expert_parallel"]) for g in groups] == [
        (2, 0.25, ep > 1),
        (2, 0.0, ep > 1),
    ]
    unchained = {name.removeprefix(dense).removeprefix(sparse) for name in written}
    assert set(reshard.open(tmp_path / "out")) == unchained


def test_an_optimizer_that_megatron_cannot_continue_is_refused(tmp_path):
    names = [FC2.format("0."), FC2.format("1.")]
    uneven, without_groups = torch_run(names), torch_run(names)
    uneven["optimizer"]["state"][names[1]]["step"] += 1
    del without_groups["optimizer"]["param_groups"]
    for message, run in {
        "Only Adam's state": torch_run(names, torch.optim.SGD, momentum=0.9),
        "the steps 2, 3": uneven,
        "param_groups lack lr": without_groups,
    }.items():
        torch.save(run, tmp_path / "in.pt")
        with pytest.raises(reshard.ReshardError, match=message):
            reshard.convert(tmp_path / "in.pt", tmp_path / "out", to="megatron")


@pytest.mark.parametrize("case", ["dcp-fsdp2", "dcp-zoo"])
def test_other_names_are_kept_with_a_warning(case, tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="--recipe hf-to-megatron"):
        reshard.convert(checkpoint_of(case), tmp_path / "out", to="megatron")
    opened = reshard.open(tmp_path / "out")
    assert_same_tensors(opened, expected_tensors(case))
    assert {name: tagged(value) for name, value in opened.objects.items()} == expected_objects(case)


@pytest.mark.parametrize("stop", ["dcp", "torch"])
def test_random_states_survive_a_format_that_opens_them(stop, tmp_path):
    source = checkpoint_of("megatron-torch-dist-optim")
    reshard.convert(source, tmp_path / "stop", to=stop)
    reshard.convert(tmp_path / "stop", tmp_path / "back", to="megatron")
    before, after = reshard.open(source), reshard.open(tmp_path / "back")
    names = [name for name in before.objects if name.startswith("rng_state/")]
    assert names and set(after) == set(before)
    assert [tagged(after.objects[name]) for name in names] == [tagged(before.objects[name]) for name in names]
