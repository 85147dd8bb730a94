"""What torchtitan's recipes refuse, warn of and leave out. ``test_real_torchtitan.py`` proves their names."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support.families import save_tiny
from tests.support.models import meta_weights, pretrained
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")

SIZES = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 23, "rope_theta": 5e5}


def in_torchtitan(base, **options):
    opened = reshard.open(base, recipe="hf-to-torchtitan", config=options)
    return {name: opened[name][...] for name in opened}


def test_a_whole_run_needs_no_filters_and_a_trained_balance_is_refused(tmp_path):
    save_tiny("qwen3_moe", base := tmp_path / "base")
    weights = in_torchtitan(base)
    assert torch.equal(weights.pop("layers.2.moe.expert_bias"), torch.zeros(6))
    run = weights | {
        "optimizer": {f"state.{name}.exp_avg": -t for name, t in weights.items() if "bias" not in name},
        "ema": {f"state.{name}.ema_params.decay_0p9": 2 * t for name, t in weights.items()},
        "layers.2.moe.expert_bias": torch.arange(6.0),
        "train_state": {"step": torch.tensor(5)},
    }
    reshard.convert(run, tmp_path / "step-5", to="dcp")
    with pytest.raises(reshard.ReshardError, match=r"layers\.2\.moe\.expert_bias.*other experts"):
        reshard.export(tmp_path / "step-5", tmp_path / "exported", base=base)
    reshard.export(tmp_path / "step-5", tmp_path / "exported", base=base, exclude="*.expert_bias*")

    reshard.convert(run | {"layers.2.moe.expert_bias": torch.full((6,), 0.25)}, tmp_path / "even", to="dcp")
    extending = reshard.Recipe([], extends="torchtitan-to-hf")
    for folder, recipe in {"converted": "torchtitan-to-hf", "extended": extending}.items():
        with pytest.warns(reshard.ReshardWarning, match=r"Left out \d+ tensors of the run"):
            reshard.convert(tmp_path / "even", tmp_path / folder, to="hf", recipe=recipe, config=base)
    for folder in ("exported", "converted", "extended"):
        assert_same_tensors(reshard.open(tmp_path / folder), load_file(base / "model.safetensors"))


def test_an_fp8_release_is_dequantised_on_its_way(tmp_path):
    pytest.importorskip("compressed_tensors", reason="compressed-tensors needs torch 2.10")
    from tests.support.quantized import assert_within_a_step, fp8_block

    save_tiny("deepseek_v3", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    layers = {n.removesuffix("weight"): fp8_block(*t.shape, block=(8, 16)) for n, t in stored.items() if "proj" in n}
    stored |= {module + part: t for module, layer in layers.items() for part, t in layer.tensors.items()}
    save_file(stored, tmp_path / "model.safetensors")
    experts = [layers[f"model.layers.1.mlp.experts.{expert}.up_proj."] for expert in range(18)]
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": experts[0].settings}))

    with pytest.raises(reshard.ReshardError, match=r"dequantize|weight_scale_inv"):
        in_torchtitan(tmp_path)
    found = reshard.open(tmp_path, recipe="hf-to-torchtitan", dequantize=True)["layers.1.moe.experts.w3"][...]
    assert found.dtype == torch.bfloat16
    assert_within_a_step(found, torch.stack([expert.plain for expert in experts]))


def test_llama_4_loses_its_tower_and_gets_it_back(tmp_path):
    model = save_tiny("llama4", base := tmp_path / "base")
    with pytest.warns(reshard.ReshardWarning, match="vision tower"):
        reshard.convert(in_torchtitan(base), tmp_path / "step-0", to="dcp")
    reshard.export(tmp_path / "step-0", tmp_path / "out", base=base, fill_from_base=True)
    assert_same_tensors(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    with pytest.raises(reshard.ReshardError, match=r"torchtitan 0\.4 has no Llama 4"):
        in_torchtitan(base, torchtitan_version="0.4.0")


@pytest.mark.parametrize(
    ("given", "factor"),
    [
        ({}, 8.0),
        ({"rope_scaling_factor": 32}, 32.0),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4.0}}, 4.0),
        ({"use_scaled_rope": False}, None),
    ],
)
def test_llama_3_keeps_its_rope_scaling(given, factor, tmp_path):
    reshard.convert(meta_weights(SIZES), tmp_path / "step-0", to="dcp")
    reshard.export(tmp_path / "step-0", tmp_path / "out", config=SIZES | given)
    assert pretrained(tmp_path / "out").config.rope_parameters.get("factor") == factor


def test_export_tells_metas_files_from_torchtitans(tmp_path):
    (tmp_path / "meta").mkdir()
    torch.save(meta_weights(SIZES) | {"rope.freqs": torch.ones(4)}, tmp_path / "meta/consolidated.00.pth")
    (tmp_path / "meta/params.json").write_text(json.dumps(SIZES))
    assert reshard.export(tmp_path / "meta/consolidated.00.pth", tmp_path / "out").recipe == "meta-to-hf"
    assert pretrained(tmp_path / "out").config.rope_parameters["rope_type"] == "default"


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("qwen3", {}, {"torchtitan_version": "0.21"}, "one of 0.2, 0.3, 0.4"),
        ("qwen3", {"attention_bias": True}, {}, "a bias, and torchtitan's qwen3 has none"),
        ("qwen3", {"hidden_act": "gelu"}, {}, "hidden_act"),
        ("olmoe", {}, {}, "model_type is olmoe"),
    ],
)
def test_what_torchtitan_cannot_hold_is_refused(family, changes, options, message, tmp_path):
    save_tiny(family, tmp_path, **changes)
    with pytest.raises(reshard.ReshardError, match=message):
        in_torchtitan(tmp_path, **options)


def test_another_model_than_llama_needs_its_config(tmp_path):
    save_tiny("qwen3", tmp_path / "base")
    torch.save(in_torchtitan(tmp_path / "base"), tmp_path / "titan.pt")
    with pytest.raises(reshard.ReshardError, match=r"no Llama 3, so it needs its whole config\.json"):
        reshard.open(tmp_path / "titan.pt", recipe="torchtitan-to-hf", config=SIZES)
