"""``--quantize`` against the quantisers of transformers and compressed-tensors, on single weights."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard import ReshardError, ReshardWarning
from tests.support.quantized import FP8, compress, decompress, fp8_block, save_layers, weights
from tests.support.sharding import save_model
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning")
MODULE = "layers.0.down_proj"
WEIGHT = f"{MODULE}.weight"
PRESETS = {
    "fp8-channel": ("FP8_DYNAMIC", "float-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
}
SCHEMES = ["fp8-block", *PRESETS]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def quantized(tmp_path):
    def convert(tensors, scheme, config=None, **options):
        number = len(list(tmp_path.iterdir()))
        source = save_model(tmp_path / f"{number}-in", tensors, config or {})
        reshard.convert(source, convert.folder, to="hf", quantize=scheme, overwrite=True, **options)
        return load_file(convert.folder / "model.safetensors")

    torch.manual_seed(0)
    convert.folder = tmp_path / "out"
    return convert


def of_module(tensors):
    return {name.removeprefix(f"{MODULE}."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_blocks_are_those_of_transformers(quantized, dtype):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    weight = weights(384, 1280, dtype=dtype)
    weight[128:256, :128] = 0
    found = quantized({WEIGHT: weight}, "fp8-block", max_memory="1MiB")
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))._quantize_one(WEIGHT, weight)
    assert {n: (t.dtype, t.shape) for n, t in found.items()} == {n: (t.dtype, t.shape) for n, t in theirs.items()}
    torch.testing.assert_close(found[f"{WEIGHT}_scale_inv"], theirs[f"{WEIGHT}_scale_inv"], rtol=4e-7, atol=0)
    # It multiplies by a reciprocal, and so breaks some ties the other way.
    apart = found[WEIGHT].view(torch.uint8).int() - theirs[WEIGHT].view(torch.uint8).int()
    assert apart.abs().max() <= 1
    assert apart.count_nonzero() < 0.01 * apart.numel()


@pytest.mark.parametrize("shape", [(576, 300), (1, 129), (100, 3), (130, 5000)])
@pytest.mark.parametrize("memory", ["1MiB", "64MiB"])
def test_ragged_fp8_blocks(quantized, shape, memory):
    weight = weights(*shape, dtype=torch.bfloat16)
    padded = torch.nn.functional.pad(weight.float(), (0, -shape[1] % 128, 0, -shape[0] % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / torch.tensor([448.0])
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    expected = {WEIGHT: (weight / each).to(FP8), f"{WEIGHT}_scale_inv": scales}
    assert_same_tensors(quantized({WEIGHT: weight}, "fp8-block", max_memory=memory), expected)


def test_what_transformers_makes_of_ragged_blocks_is_named(quantized):
    """Once it fails because transformers is right, the warnings can go."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def as_transformers_reads(weight, message):
        with pytest.warns(ReshardWarning, match=f"{message}.*{len(weight)} is not a multiple of 128.*fp8-channel"):
            found = quantized({WEIGHT: weight}, "fp8-block", {"model_type": "llama"})
        return Fp8Dequantize(None)._dequantize_one(found[WEIGHT], found[f"{WEIGHT}_scale_inv"], torch.float32)

    with pytest.raises(ValueError, match="not divisible by scale grid"):
        as_transformers_reads(weights(576, 128), "cannot load this model")
    weight = torch.cat([torch.ones(128, 128), torch.full((64, 128), 2.0)])
    assert not torch.allclose(as_transformers_reads(weight, "gives wrong results"), weight, rtol=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", PRESETS)
def test_codes_and_scales_are_those_of_compressed_tensors(quantized, scheme, dtype):
    """Which is given float32, as it would round each quotient to a narrower dtype before it picks the code."""
    weight = weights(300, 1024, dtype=dtype)
    found = of_module(quantized({WEIGHT: weight}, scheme, max_memory="1MiB"))
    theirs = compress(weight.float(), *PRESETS[scheme], found.get("weight_global_scale"))
    if scheme == "fp8-channel":
        scales = theirs["weight_scale"].to(dtype)
        theirs = {"weight": (weight.float() / scales).clamp(-448, 448).to(FP8), "weight_scale": scales}
    elif scheme == "nvfp4":
        torch.testing.assert_close(
            found["weight_global_scale"], compress(weight.float(), *PRESETS[scheme])["weight_global_scale"]
        )
    assert_same_tensors(found, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_and_extremes_stay_finite(quantized, scheme, dtype):
    info, mixed = torch.finfo(dtype), weights(256, 256, dtype=dtype)
    mixed[:128] = 0
    sizes = {
        "mixed": mixed,
        "zero": 0 * mixed,
        "tiny": mixed.sign() * info.tiny * info.eps,
        "huge": mixed.sign() * info.max / 2,
    }
    quantized({f"{name}.down_proj.weight": weight for name, weight in sizes.items()}, scheme)
    opened = reshard.open(quantized.folder, dequantize=True, dtype="fp32")
    for name, weight in sizes.items():
        found = opened[f"{name}.down_proj.weight"][...]
        assert not found[:128].any()
        torch.testing.assert_close(found, weight.float(), rtol=0, atol=max(0.3 * weight.abs().max().item(), info.tiny))


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_that_is_not_finite_is_refused(quantized, scheme, value):
    weight = weights(8, 64)
    weight[3, 40] = value
    with pytest.raises(ReshardError, match=r"down_proj.weight': it holds values that are NaN or infinite"):
        quantized({WEIGHT: weight}, scheme)
    assert not quantized.folder.exists()


def test_layers_that_vllm_fuses_share_their_global_scale(quantized):
    peaks = {"q_proj": 1, "k_proj": 4, "v_proj": 2, "o_proj": 8, "gate_proj": 0.5, "up_proj": 0.25}
    found = quantized({f"a.{name}.weight": torch.full((4, 16), -float(peak)) for name, peak in peaks.items()}, "nvfp4")
    assert [448 * 6 / found[f"a.{name}.weight_global_scale"].item() for name in peaks] == [4, 4, 4, 8, 0.5, 0.5]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_stays_is_listed_for_the_loader(quantized, scheme):
    modules = ["embed_tokens", "lm_head", "layers.0.mlp.gate", "layers.0.mlp.router", "layers.0.o_proj", "visual.0.fc1"]
    staying = {f"{module}.weight": weights(64, 64) for module in modules}
    staying |= {"norm.weight": torch.rand(64), f"{MODULE}.bias": torch.rand(64)}
    found = quantized({**staying, WEIGHT: weights(64, 64)}, scheme, keep_dtype="*.o_proj.*")
    assert_same_tensors({name: tensor for name, tensor in found.items() if not name.startswith(WEIGHT)}, staying)
    settings = json.loads((quantized.folder / "config.json").read_text())["quantization_config"]
    listed = settings.get("ignore") or settings["modules_to_not_convert"]
    assert set(modules) <= set(listed)
    assert MODULE not in listed


@pytest.mark.parametrize(
    ("name", "columns", "options", "message"),
    [
        ("layers.0.mixer.weight", 64, {}, "does not know them for linear projections: layers.0.mixer.weight"),
        ("layers.0.o_proj.weight", 48, {}, "groups of 32, so these stay as they are: layers.0.o_proj.weight"),
        (
            "layers.0.gate_proj.weight",
            64,
            {"keep_dtype": "*gate*"},
            "vLLM cannot load this: it fuses layers.0.gate_proj",
        ),
    ],
)
def test_a_weight_that_stays_unasked_or_alone_is_named(quantized, name, columns, options, message):
    tensors = {name: weights(8, columns), "layers.0.up_proj.weight": weights(8, 64)}
    with pytest.warns(ReshardWarning, match=message):
        assert torch.equal(quantized(tensors, "mxfp4", **options)[name], tensors[name])


def test_one_scheme_becomes_another(tmp_path):
    source = save_layers(tmp_path / "in", {MODULE: (layer := fp8_block(128, 256))})
    with pytest.raises(ReshardError, match=r"quantised already.*--dequantize"):
        reshard.open(source, quantize="mxfp4")
    reshard.convert(source, tmp_path / "out", to="hf", dequantize=True, quantize="MXFP4")
    found = decompress(of_module(load_file(tmp_path / "out/model.safetensors")), *PRESETS["mxfp4"])
    assert torch.equal(found, decompress(compress(layer.plain.bfloat16(), *PRESETS["mxfp4"]), *PRESETS["mxfp4"]))


@pytest.mark.parametrize(
    ("name", "scheme", "config", "message"),
    [
        (WEIGHT, "int4", {}, "Cannot quantise to 'int4'. Use one of fp8-block, fp8-channel, mxfp4, nvfp4"),
        ("decoder.linear_fc1.weight", "nvfp4", {}, "finds no weight to quantise.*--recipe"),
        ("h.0.mlp.c_fc.weight", "nvfp4", {"model_type": "gpt2"}, "finds no weight to quantise.*Conv1D.*--dtype bf16"),
        (WEIGHT, "fp8-block", {"model_type": "gpt_oss"}, "in mxfp4 only"),
    ],
)
def test_refusals(quantized, name, scheme, config, message):
    with pytest.raises(ReshardError, match=message):
        quantized({name: weights(32, 32)}, scheme, config)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [(48, {}, "no projection has a multiple of 32 inputs"), (32, {"keep_dtype": "*"}, "matches every projection")],
)
def test_the_names_are_not_blamed_where_they_are_known(quantized, columns, options, message):
    with pytest.raises(ReshardError, match=message):
        quantized({WEIGHT: weights(32, columns)}, "mxfp4", **options)
