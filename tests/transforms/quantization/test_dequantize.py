"""``--dequantize`` against each scheme's own library."""

import json

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file

import reshard
from reshard import ReshardError, ReshardWarning
from tests.support.quantized import (
    FP8_SETTINGS,
    LAYERS,
    Layer,
    assert_within_a_step,
    compressed,
    fp8_block,
    gptq,
    save_layers,
    weights,
)
from tests.support.sharding import save_model
from tests.support.tensors import assert_same_tensors, boxes_in

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning")
MODULE = "layers.0.up_proj"
WEIGHT = f"{MODULE}.weight"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_of(source, **options):
    return reshard.open(source, dequantize=True, **options)[WEIGHT][...]


@pytest.mark.parametrize("scheme", LAYERS)
def test_each_scheme_gives_what_its_library_gives(scheme, tmp_path):
    layer, norm = LAYERS[scheme](384, 640), {"norm.weight": torch.rand(8).bfloat16()}
    source = save_layers(tmp_path / "in", {MODULE: layer}, others=norm)
    reshard.convert(source, tmp_path / "out", to="hf", dequantize=True, max_memory="1MiB")
    found = load_file(tmp_path / "out/model.safetensors")
    assert found[WEIGHT].dtype == torch.bfloat16
    assert_within_a_step(found.pop(WEIGHT), layer.plain)
    assert_same_tensors(found, norm)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "bfloat16"}
    for dtype in (torch.float16, torch.float32):  # not by way of the model's bfloat16
        found = plain_of(source, dtype=dtype)
        assert found.dtype == dtype
        assert_within_a_step(found, layer.plain)


@pytest.mark.parametrize("scheme", LAYERS)
def test_any_slice_is_that_of_the_whole(scheme, tmp_path):
    lazy = reshard.open(save_layers(tmp_path / "in", {MODULE: LAYERS[scheme](256, 384)}), dequantize=True)[WEIGHT]
    whole = lazy[...]

    @settings(max_examples=8)
    @given(boxes_in((256, 384)))
    def check(box):
        index = tuple(slice(start, start + length) for start, length in zip(*box, strict=True))
        assert torch.equal(lazy[index], whole[index])

    check()


@pytest.mark.parametrize("scheme", ["fp8-block", "ct-nvfp4", "ct-w4-asymmetric", "gptq-reordered", "awq"])
def test_after_a_stop_in_zarr_on_a_mesh_that_cuts_the_blocks(scheme, tmp_path):
    layer = LAYERS[scheme](256, 384)
    rules = [
        {"match": f"*.{name}", "placements": {"a": "Shard(0)", "tp": "Shard(1)"}}
        for name, t in layer.tensors.items()
        if t.ndim == 2
    ]
    layout = reshard.Layout({"a": 3, "tp": 5}, rules)
    reshard.convert(save_layers(tmp_path / "in", {MODULE: layer}), tmp_path / "stop.zarr", layout=layout)
    assert_within_a_step(plain_of(tmp_path / "stop.zarr"), layer.plain)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fp8_block(576, 300),
        lambda: fp8_block(192, 100),  # two scales for 192 rows are not for 96 each
        lambda: fp8_block(1, 129),
        lambda: compressed(21, 100, {"num_bits": 3, "strategy": "channel", "symmetric": False}, "pack-quantized"),
        lambda: compressed(21, 13, {"num_bits": 4, "strategy": "channel"}, "pack-quantized"),
        lambda: gptq(32, 160, group=128),
    ],
)
def test_ragged_edges(make, tmp_path):
    assert_within_a_step(plain_of(save_layers(tmp_path / "in", {MODULE: (layer := make())})), layer.plain)


@pytest.mark.parametrize(
    "scheme", ["fp8-block", "ct-fp8-channel", "ct-mxfp4", "ct-nvfp4", "ct-w3", "awq", "modelopt-nvfp4"]
)
def test_side_tensors_tell_the_scheme_where_there_is_no_config(scheme, tmp_path):
    layer = LAYERS[scheme](192, 384)
    assert_within_a_step(plain_of(save_layers(tmp_path / "in", {MODULE: layer}, config=False)), layer.plain)


def test_every_fp8_code(tmp_path):
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz):
        codes = torch.arange(256, dtype=torch.uint8).view(dtype).reshape(2, 128)
        layer = Layer({"weight": codes, "weight_scale_inv": torch.full((1, 1), 0.3)}, FP8_SETTINGS, None)
        found = plain_of(save_layers(tmp_path / str(dtype), {MODULE: layer}))
        torch.testing.assert_close(found, (codes.float() * 0.3).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 640, 20, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 640, 20), dtype=torch.uint8)
    name, bias = "mlp.experts.down_proj", torch.rand(3, 640).bfloat16()
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
    source = save_model(tmp_path / "in", tensors, {"quantization_config": {"quant_method": "mxfp4"}})
    with pytest.warns(reshard.ReshardWarning, match="Left out config.json"):
        reshard.convert(source, tmp_path / "out.safetensors", dequantize=True, max_memory="1MiB")
    expected = {name: convert_moe_packed_tensors(blocks, scales), f"{name}_bias": bias}
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected)


def test_stacked_experts(tmp_path):
    layers = [fp8_block(200, 256) for _ in range(3)]
    stack = {key: torch.stack([layer.tensors[f"weight{key}"] for layer in layers]) for key in ("", "_scale_inv")}
    tensors = {f"experts.gate_up_proj{key}": tensor for key, tensor in stack.items()}
    source = save_model(tmp_path / "in", tensors, {"text_config": {"quantization_config": FP8_SETTINGS}})
    reshard.convert(source, tmp_path / "out", to="hf", dequantize=True)
    expected = {"experts.gate_up_proj": torch.stack([layer.plain for layer in layers]).bfloat16()}
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), expected)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"text_config": {}}


def test_groups_of_one_config_that_shapes_cannot_tell_apart(tmp_path):
    four = compressed(8, 256, {"num_bits": 4, "group_size": 128}, "pack-quantized")
    eight = compressed(8, 128, {"num_bits": 8, "group_size": 64}, "pack-quantized")
    four.settings["config_groups"]["group_1"] = eight.settings["config_groups"]["group_0"]
    opened = reshard.open(save_layers(tmp_path / "in", {"a": four, "b": eight}), dequantize=True)
    assert_within_a_step(opened["a.weight"][...], four.plain)
    assert_within_a_step(opened["b.weight"][...], eight.plain)


def test_compressed_tensors_with_reordered_columns(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    layer, order = LAYERS["ct-w4-asymmetric"](16, 256), torch.randperm(256)
    codes = unpack_from_int32(layer.tensors["weight_packed"], 4, (16, 256))
    layer.tensors.update(weight_packed=pack_to_int32(codes[:, order], 4), weight_g_idx=(order // 128).int())
    assert_within_a_step(plain_of(save_layers(tmp_path / "in", {MODULE: layer})), layer.plain[:, order])


def test_an_old_gptq_model_has_its_settings_in_a_file_of_their_own(tmp_path):
    source = save_layers(tmp_path / "in", {MODULE: (layer := gptq(32, 64))}, {"quantization_config": None})
    (source / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    reshard.convert(source, tmp_path / "out", to="hf", dequantize=True)
    assert_within_a_step(load_file(tmp_path / "out/model.safetensors")[WEIGHT], layer.plain)
    assert not (tmp_path / "out/quantize_config.json").exists()


def test_scales_of_activations_are_left_out_and_named(tmp_path):
    others = {f"{MODULE}.input_scale": torch.ones(()), "layers.0.self_attn.k_scale": torch.ones(())}
    with pytest.warns(ReshardWarning, match="2 scales of activations.*input_scale.*k_scale"):
        opened = reshard.open(save_layers(tmp_path / "in", {MODULE: fp8_block(8, 8)}, others=others), dequantize=True)
    assert list(opened) == [WEIGHT]


def test_values_too_large_for_the_dtype_are_named(tmp_path):
    (layer := fp8_block(8, 8)).tensors["weight_scale_inv"].fill_(1e6)
    with pytest.warns(ReshardWarning, match="up_proj.weight' are too large for float16"):
        plain_of(save_layers(tmp_path / "in", {MODULE: layer}), dtype="fp16")


def test_a_plain_model_passes_with_a_warning(tmp_path):
    tensors = {WEIGHT: weights(4, 4)}
    with pytest.warns(ReshardWarning, match="has no quantised weights"):
        assert_same_tensors(reshard.open(save_model(tmp_path / "in", tensors), dequantize=True), tensors)


@pytest.mark.parametrize(
    ("scheme", "tensors", "settings", "message"),
    [
        ("fp8-block", {"weight_scale_inv": None}, {}, "has no scale tensor"),
        ("fp8-block", {"weight": None}, {}, "holds scales, but no codes"),
        ("fp8-block", {"weight_scale_inv": torch.ones(4, 4)}, {}, r"does not fit \[256, 256\] in blocks of \[128, 128"),
        ("fp8-block", {"weight_scale_inv": torch.ones(0, 2)}, {}, "does not fit"),
        ("fp8-block", {"weight": torch.ones(256, 256)}, {}, r"no layout of 'fp8' .* float32 \[256, 256\]"),
        ("fp8-block", {"pre_quant_scale": torch.ones(256)}, {}, "does not know what .*pre_quant_scale"),
        ("fp8-block", {}, {"quant_method": "quark"}, "the scheme 'quark'"),
        ("ct-nvfp4", {"weight_global_scale": None}, {}, "has no global_scale"),
        ("ct-nvfp4", {"weight_global_scale": torch.ones(3)}, {}, "not one value for each matrix"),
        ("ct-w4-asymmetric", {"weight_zero_point": None}, {}, "not symmetric"),
        ("ct-w8-channel", {"weight_shape": torch.tensor([256, 9])}, {}, "do not tell how many codes"),
        ("ct-w8-channel", {"weight_shape": torch.full([2], torch.nan)}, {}, "do not tell how many codes"),
        ("ct-w4", {}, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("ct-w4", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("gptq-4", {}, {"checkpoint_format": "marlin"}, r"packed for a kernel \(marlin\)"),
        ("gptq-4", {"qzeros": torch.zeros(8, 5, dtype=torch.int32)}, {}, "qzeros.*do not fit"),
        ("gptq-4", {"g_idx": torch.full((256,), 8, dtype=torch.int32)}, {}, "names groups from 8 to 8"),
        ("gptq-reordered", {"g_idx": None}, {}, "has no g_idx"),
        ("awq", {}, {"version": "gemv"}, r"packed for a kernel \(gemv\)"),
        ("awq", {"scales": torch.ones(8, 128).half()}, {}, "do not fit"),
    ],
)
def test_what_is_not_understood_is_refused(scheme, tensors, settings, message, tmp_path, cli):
    layer = LAYERS[scheme](256, 256)
    changed = {name: tensor for name, tensor in (layer.tensors | tensors).items() if tensor is not None}
    source = save_layers(tmp_path / "in", {MODULE: Layer(changed, layer.settings | settings, None), "other": layer})
    with pytest.raises(ReshardError, match=message):
        reshard.convert(source, tmp_path / "out", to="hf", dequantize=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("make", "absurd"),
    [
        (lambda: gptq(32, 64, group=-1), {"group_size": 10**30}),
        (lambda: fp8_block(128, 256), {"weight_block_size": [10**30, 128]}),
    ],
)
def test_an_absurd_block_size_leaves_it_to_the_shapes(make, absurd, tmp_path):
    (layer := make()).settings.update(absurd)
    assert_within_a_step(plain_of(save_layers(tmp_path / "in", {MODULE: layer})), layer.plain)


def test_gptq_without_a_config_is_refused(tmp_path):
    with pytest.raises(ReshardError, match=r"how its zero points are stored.*--assets-from"):
        plain_of(save_layers(tmp_path / "in", {MODULE: gptq(32, 64)}, config=False))
