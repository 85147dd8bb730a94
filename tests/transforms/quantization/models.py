"""Tiny models that are just wide enough for whole blocks, and transformers' reading of their quantised forms."""

import pytest
import torch
import transformers

from tests.support.families import SETTINGS, auto_class, tiny_config

pytest.importorskip("compressed_tensors", reason="compressed-tensors needs torch 2.10")
SCHEMES = ["fp8-block", "fp8-channel", "mxfp4", "nvfp4"]
WIDTHS = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
OWN_WIDTHS = {
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 128),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 128),
    **dict.fromkeys(["v_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 64),
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 128,
    "index_head_dim": 128,
    "n_routed_experts": 12,
}


def save_wide(family, folder):
    own = SETTINGS[family]
    changes = WIDTHS | {key: width for key, width in OWN_WIDTHS.items() if own.get(key)}
    changes |= {"head_dim": None} if "head_dim" in own else {}
    changes |= {"layer_types": own["layer_types"][1:]} if "layer_types" in own else {}
    if family == "qwen2_5_vl":  # whose sections must fill half a head
        changes["rope_parameters"] = own["rope_parameters"] | {"mrope_section": [4, 6, 6]}
    torch.manual_seed(0)
    model = auto_class(family).from_config(tiny_config(family, **changes), dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.eval()


def loaded(family, folder, **options):
    model, report = auto_class(family).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def expanded(family, folder):
    """Dequantised by transformers itself."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    return loaded(family, folder, config=config)


def assert_near(found, expected, share):
    """Each tensor of two models, but for this share of its norm."""
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].float() - tensor).norm() <= share * tensor.float().norm(), name
