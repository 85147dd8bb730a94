"""Codes and their scales through casts, filters, recipes, cuts and ``load``."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import reshard
from reshard import Layout, Recipe, ReshardError, ReshardWarning
from tests.support.quantized import FP8, FP8_SETTINGS, LAYERS, assert_within_a_step, fp8_block, save_layers, weights
from tests.support.sharding import load_ranks, save_model
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning")
KINDS = ["fp8-block", "ct-fp8-channel", "ct-mxfp4", "ct-nvfp4", "ct-w3", "ct-w4-asymmetric", "awq", "gptq-reordered"]
SIZES = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 256}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored(folder):
    return load_file(folder / "model.safetensors")


def plain(source):
    opened = reshard.open(source, dequantize=True, dtype="fp32")
    return {name: opened[name][...] for name in opened}


@pytest.mark.parametrize("config", [None, False])
@pytest.mark.parametrize("kind", ["fp8-block", "fp8-tensor", "ct-nvfp4", "ct-w4-asymmetric", "awq", "gptq-4"])
def test_a_cast_leaves_scales_alone(kind, config, tmp_path):
    others = {"up_proj.bias": torch.rand(128), "norm.weight": torch.rand(8), "norm.scale": torch.rand(8)}
    source = save_layers(tmp_path / "in", {"up_proj": LAYERS[kind](128, 128)}, config, others)
    with pytest.warns(ReshardWarning, match="leaves quantised weights and their scales as they are.*--dequantize"):
        opened = reshard.open(source, dtype="bf16")
    assert_same_tensors(opened, stored(source) | {name: tensor.bfloat16() for name, tensor in others.items()})


@pytest.mark.parametrize(
    ("method", "encoded"),
    [
        (
            "bitsandbytes",
            {"weight": torch.rand(64, 1), "weight.absmax": torch.rand(2), "weight.quant_map": torch.rand(16)},
        ),
        (None, {"weight": torch.rand(64, 1), "weight.absmax": torch.rand(2)}),
        (None, {"weight": torch.ones(8, 8, dtype=torch.int8), "SCB": torch.rand(8)}),
        ("novel", {"lattice": torch.rand(4, 4), "weight": torch.rand(4, 4), "norms": torch.rand(4)}),
    ],
)
def test_an_unknown_scheme_is_copied_and_named(method, encoded, tmp_path, cli):
    tensors = {f"up_proj.{name}": tensor for name, tensor in encoded.items()} | {"norm.weight": torch.rand(8)}
    config = {"quantization_config": {"quant_method": method}} if method else {}
    source = save_model(tmp_path / "in", tensors, config)
    outcome = cli("convert", source, tmp_path / "out", "--to", "hf", "--dtype", "fp16")
    assert (outcome.status, repr(method) if method else "quantised") in [
        (0, w.rstrip(".")) for w in outcome.err.split()
    ]
    assert_same_tensors(stored(tmp_path / "out"), tensors | {"norm.weight": tensors["norm.weight"].half()})
    assert config.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()


def test_a_claim_that_the_tensors_do_not_bear_out_is_dropped(tmp_path):
    source = save_model(tmp_path / "in", {"up_proj.weight": weights(8, 8)}, {"quantization_config": FP8_SETTINGS})
    with pytest.warns(ReshardWarning, match=r"plain floats, but config.json says .* \(fp8\)"):
        reshard.convert(source, tmp_path / "out", to="hf")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {}


@pytest.mark.parametrize("options", [{"include": "*.qweight"}, {"exclude": "*.g_idx"}, {"rename": {"a.*t": "b.*t"}}])
def test_options_that_part_codes_from_their_sides(options, tmp_path):
    source = save_layers(tmp_path / "in", {"a": LAYERS["gptq-4"](32, 64)})
    with pytest.warns(ReshardWarning, match="'a.qweight' is quantised, and means nothing without"):
        reshard.open(source, **options)
    with pytest.raises(ReshardError, match="means nothing without"):
        reshard.open(source, dequantize=True, **options)
    assert list(reshard.open(source, dequantize=True, include="a.*", rename={"a.*": "b.*"})) == ["b.weight"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_splits_and_joins_codes_and_scales(kind, tmp_path):
    layers = {"a.qkv_proj": LAYERS[kind](512, 256), "a.gate_up_proj": LAYERS[kind](512, 256)}
    source = save_layers(tmp_path / "in", layers, SIZES)
    reshard.convert(source, tmp_path / "split", to="hf", recipe="fused-to-hf")
    parts = *layers["a.qkv_proj"].plain.split([256, 128, 128]), *layers["a.gate_up_proj"].plain.chunk(2)
    found = plain(tmp_path / "split")
    for name, part in zip(["q", "k", "v", "gate", "up"], parts, strict=True):
        assert_within_a_step(found.pop(f"a.{name}_proj.weight"), part)
    assert not found
    if "a.k_proj.weight_shape" in (tensors := stored(tmp_path / "split")):
        assert tensors["a.k_proj.weight_shape"].tolist() == [128, 256]
    reshard.convert(tmp_path / "split", tmp_path / "joined", to="hf", recipe="hf-to-fused")
    assert_same_tensors(stored(tmp_path / "joined"), stored(source))


def test_a_new_record_of_the_shape_has_room_for_it(tmp_path):
    (layer := LAYERS["ct-w4"](256, 256)).tensors["weight_shape"] = torch.zeros(2, dtype=torch.int8)
    opened = reshard.open(save_layers(tmp_path / "in", {"a.gate_up_proj": layer}, SIZES), recipe="fused-to-hf")
    assert opened["a.up_proj.weight_shape"][...].tolist() == [128, 256]


def test_a_recipe_stacks_and_unstacks_experts(tmp_path):
    shapes = {"gate_proj": (256, 200), "up_proj": (256, 200), "down_proj": (200, 256)}
    layers = {f"a.experts.{n}.{name}": fp8_block(*shape) for n in range(3) for name, shape in shapes.items()}
    source = save_layers(
        tmp_path / "in", layers, SIZES | {"hidden_size": 200, "model_type": "qwen3_moe", "num_experts": 3}
    )
    reshard.convert(source, tmp_path / "stacked", to="hf", recipe="hf-to-fused")
    expected = [torch.cat([layers[f"a.experts.{n}.{name}_proj"].plain for name in ("gate", "up")]) for n in range(3)]
    assert torch.equal(plain(tmp_path / "stacked")["a.experts.gate_up_proj"], torch.stack(expected))
    assert_same_tensors(reshard.open(tmp_path / "stacked", recipe="fused-to-hf"), stored(source))


@pytest.mark.parametrize(
    ("kind", "step", "message"),
    [
        ("fp8-block", {"split": "a.up_proj.*", "into": ["b.up_proj.*", "c.up_proj.*"]}, "would split a block"),
        ("fp8-block", {"transpose": "a.up_proj.weight"}, "change their order"),
        ("fp8-block", {"rename": {"a.up_proj.weight": "a.linear_fc1.weight"}}, "no loader is known to look for scales"),
        ("ct-nvfp4", {"fuse": ["a.up_proj.weight", "a.o_proj.weight"], "into": "a.fc1.weight"}, "should hold the same"),
        ("fp8-block", {"fuse": ["a.up_proj.weight", "a.o_proj.weight"], "into": "a.fc1.weight"}, "would split a block"),
    ],
)
def test_a_recipe_that_scales_cannot_follow_is_refused(kind, step, message, tmp_path):
    source = save_layers(tmp_path / "in", {"a.up_proj": LAYERS[kind](192, 192), "a.o_proj": LAYERS[kind](192, 192)})
    with pytest.raises(ReshardError, match=f"{message}.*--dequantize"):
        reshard.convert(source, tmp_path / "out", to="hf", recipe=Recipe([step, {"keep": "*"}]))


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"rename": {"*.weight_scale_inv": "*.scale"}}, lambda codes, scales: {"a.weight": codes, "a.scale": scales}),
        ({"transpose": "a.*"}, lambda codes, scales: {"a.weight": codes.T, "a.weight_scale_inv": scales.T}),
        ({"cast": "*", "dtype": "bf16"}, lambda codes, scales: {"a.weight": codes, "a.weight_scale_inv": scales}),
    ],
)
def test_a_recipe_with_steps_for_the_scales(step, expected, tmp_path):
    source = save_layers(tmp_path / "in", {"a": (layer := fp8_block(256, 384))})
    opened = reshard.open(source, recipe=Recipe([step, {"keep": "*"}], optional=True))
    assert_same_tensors(opened, expected(*layer.tensors.values()))


def ranks_under(rules, tmp_path, mesh):
    source = save_layers(tmp_path / "in", {"a": (layer := fp8_block(384, 256))})
    layout = Layout(
        mesh, [{"match": f"a.{name}", "placements": {next(iter(mesh)): cut}} for name, cut in rules.items()]
    )
    reshard.convert(source, tmp_path / "out", to="ranks", layout=layout)
    assert torch.equal(plain(tmp_path / "out")["a.weight"], layer.plain)
    return load_ranks(tmp_path / "out")


def test_a_layout_that_cuts_between_blocks(tmp_path):
    ranks = ranks_under({"weight*": "Shard(0)"}, tmp_path, {"tp": 3})
    assert [rank["a.weight_scale_inv"].shape for rank in ranks] == [(1, 2)] * 3


def test_a_record_of_the_shape_that_no_cut_needs_may_have_any_form(tmp_path):
    (layer := LAYERS["ct-w4"](8, 256)).tensors["weight_shape"] = torch.tensor(256)
    by_rows = Layout(
        {"tp": 2}, [{"match": f"*_{end}", "placements": {"tp": "Shard(0)"}} for end in ("packed", "scale")]
    )
    reshard.convert(save_layers(tmp_path / "in", {"a": layer}), tmp_path / "out", to="ranks", layout=by_rows)
    assert_within_a_step(plain(tmp_path / "out")["a.weight"], layer.plain)


def test_data_parallel_ranks_may_cut_through_blocks(tmp_path):
    assert ranks_under({"weight*": "Shard(0)"}, tmp_path, {"fsdp": 2})[0]["a.weight"].shape == (192, 256)


def test_a_layout_that_forgets_the_scales_is_named(tmp_path):
    with pytest.warns(ReshardWarning, match="gives each rank all their scales: a.weight_scale_inv"):
        ranks_under({"weight": "Shard(1)"}, tmp_path, {"tp": 2})


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"weight*": "Shard(0)"}, "split a block"),
        ({"weight": "Shard(0)"}, "split a block"),
        ({"weight": "Shard(1)", "weight_scale_inv": "Shard(0)"}, "part the codes and the scales"),
        ({"weight_scale_inv": "Shard(1)"}, "part the codes and the scales"),
    ],
)
def test_a_layout_that_leaves_a_rank_without_its_scales_is_refused(rules, message, tmp_path):
    with pytest.raises(ReshardError, match=message):
        ranks_under(rules, tmp_path, {"tp": 2})


@pytest.mark.parametrize("kind", ["fp8-block", "ct-nvfp4", "gptq-4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_load_into_a_plain_model(kind, dtype, tmp_path):
    source = save_layers(tmp_path / "in", {"0": (layer := LAYERS[kind](128, 256))}, others={"0.bias": torch.rand(128)})
    model = torch.nn.Sequential(torch.nn.Linear(256, 128, dtype=dtype))
    before = model[0].weight.clone()
    with pytest.raises(ReshardError, match=r"'0.weight' is quantised in the checkpoint.*dequantize=True"):
        reshard.load({"model": model}, source, strict=False)
    assert torch.equal(model[0].weight, before)
    assert not reshard.load({"model": model}, source, dequantize=True).unused
    assert_within_a_step(model[0].weight, layer.plain)


def test_load_into_a_quantised_model(tmp_path):
    source = save_layers(tmp_path / "in", {"a": fp8_block(128, 256)})
    state = {"a.weight": torch.zeros(128, 256, dtype=FP8), "a.weight_scale_inv": torch.zeros(1, 2)}
    reshard.load(state, source)
    assert_same_tensors(state, stored(source))
    with pytest.raises(ReshardError, match="the state's bfloat16 would round them"):
        reshard.load(state | {"a.weight_scale_inv": torch.zeros(1, 2).bfloat16()}, source)


def test_plain_weights_are_quantised_on_their_way_into_a_quantised_model(tmp_path):
    source = save_model(tmp_path / "in", {"o_proj.weight": (plain := weights(128, 128))}, {})
    state = {"o_proj.weight": torch.zeros(128, 128, dtype=FP8), "o_proj.weight_scale_inv": torch.zeros(1, 1)}
    reshard.load(state, source, quantize="fp8-block")
    scale = plain.abs().amax().reshape(1, 1) / torch.tensor([448.0])
    assert_same_tensors(state, {"o_proj.weight": (plain / scale).to(FP8), "o_proj.weight_scale_inv": scale})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_own_load_does_not_take_codes_for_numbers(tmp_path):
    source = save_layers(tmp_path / "in", {"a": (layer := fp8_block(128, 256))})
    state = {"a.weight": torch.zeros(128, 256)}
    with pytest.raises(BaseException, match="dequantize=True"):  # as DCP wraps it
        dcp.load(state, storage_reader=reshard.StorageReader(source))
    dcp.load(state, storage_reader=reshard.StorageReader(source, dequantize=True))
    assert_within_a_step(state["a.weight"], layer.plain)
