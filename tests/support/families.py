"""A tiny model of each declared family, built by transformers. No two of its sizes are equal."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from reshard.models.families.registry import families

TEXT = {
    "vocab_size": 59,
    "hidden_size": 40,
    "intermediate_size": 28,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 12}
_MIXTRAL = {"num_local_experts": 6, "num_experts_per_tok": 3}
_QWEN_MOE = _ROUTED | {"num_experts": 6}
_QWEN_SHARED = _QWEN_MOE | {"shared_expert_intermediate_size": 22}
_DEEPSEEK_MOE = _ROUTED | {"n_routed_experts": 18, "n_shared_experts": 3, "first_k_dense_replace": 1}
_DEEPSEEK_MOE |= {"num_experts_per_tok": 4, "n_group": 6, "topk_group": 2, "routed_scaling_factor": 1.5}
_DEEPSEEK = _DEEPSEEK_MOE | {"q_lora_rank": 26, "kv_lora_rank": 30, "num_key_value_heads": 4, "head_dim": None}
_DEEPSEEK |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 14, "v_head_dim": 22}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10}
_LINEAR |= {"linear_value_head_dim": 14, "linear_conv_kernel_dim": 5}
_LINEAR |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 9}
_GEMMA3 = _GEMMA | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_LLAMA4 = {"num_local_experts": 6, "intermediate_size_mlp": 22, "moe_layers": [1], "no_rope_layer_interval": 2}
_TOWER = {"depth": 2, "hidden_size": 24, "intermediate_size": 34, "num_heads": 2, "out_hidden_size": 40}
_TOWER |= {"patch_size": 5, "temporal_patch_size": 2, "spatial_merge_size": 2}
_TOWER_3 = _TOWER | {"num_position_embeddings": 49}
_DEEPSTACK = _TOWER_3 | {"deepstack_visual_indexes": [0]}
_SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_TOWER |= {"image_size": 28, "patch_size": 14}


def _mrope(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "mrope_section": list(section)}}


# What each family needs beside TEXT. One that needs nothing more is tested without a line here.
SETTINGS = {family: {} for family in families()} | {
    "smollm3": {"no_rope_layer_interval": 2},
    "mistral": {"sliding_window": 5},
    "mixtral": _MIXTRAL,
    "phimoe": _MIXTRAL | {"num_experts_per_tok": 2, "attention_bias": True, "lm_head_bias": True},
    "minimax_m2": _MIXTRAL | {"rotary_dim": 8},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "head_dim": None},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3 | {"vision_config": _SMALL_TOWER},
    "gpt_oss": _MIXTRAL | {"sliding_window": 5},
    "llama4_text": _LLAMA4,
    "llama4": _LLAMA4 | {"vision_config": _SMALL_TOWER | {"projector_input_dim": 6, "projector_output_dim": 6}},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 64},
    "kimi_k2": _DEEPSEEK | {"n_group": 1, "topk_group": 1},
    "glm4_moe_lite": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK_MOE | {"attention_bias": True, "use_qk_norm": True},
    "solar_open": _DEEPSEEK_MOE | {"attention_bias": True, "first_k_dense_replace": 0},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": _QWEN_SHARED,
    "qwen3_moe": _QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": _QWEN_SHARED | _LINEAR,
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _QWEN_SHARED | _LINEAR,
    "qwen2_5_vl": _mrope(1, 2, 2) | {"head_dim": None, "vision_config": _TOWER | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": _mrope(4, 2, 2) | {"vision_config": _DEEPSTACK},
    "qwen3_vl_moe": _mrope(4, 2, 2) | _QWEN_MOE | {"vision_config": _DEEPSTACK},
    "qwen3_5": _mrope(1, 1, 0) | _LINEAR | {"vision_config": _TOWER_3},
    "qwen3_5_moe": _mrope(1, 1, 0) | _QWEN_SHARED | _LINEAR | {"vision_config": _TOWER_3},
}
CLASS_OF = {"kimi_k2": "deepseek_v3"}  # Kimi-K2 ships DeepSeek-V3's code, under a model_type of its own


def tiny_config(family, **changes):
    from transformers import AutoConfig

    text = TEXT | SETTINGS[family] | changes
    if text["head_dim"] is None:
        del text["head_dim"]
    vision = text.pop("vision_config", None)
    settings = {"text_config": text, "vision_config": dict(vision)} if vision else text
    return AutoConfig.for_model(CLASS_OF.get(family, family), **json.loads(json.dumps(settings)))


def auto_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if "vision_config" in SETTINGS[family] else AutoModelForCausalLM


def save_tiny(family, folder, **changes):
    """Save a float32 model with no constant tensor, so that a mix-up shows, and return it."""
    torch.manual_seed(0)
    model = auto_class(family).from_config(tiny_config(family, **changes)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.15)
    model.save_pretrained(folder)
    if family in CLASS_OF:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    return model


def add_prediction_layer(folder):
    """Give a saved model the layer of multi-token prediction that the family's releases have."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    text = config.get("text_config", config)
    hidden, layers = text["hidden_size"], text["num_hidden_layers"]
    last = re.compile(rf"model\.(?:language_model\.)?layers\.{layers - 1}\.(.+)")
    layer = {match[1]: 0.2 * torch.randn_like(w) for name, w in weights.items() if (match := last.fullmatch(name))}
    projection, norms = 0.2 * torch.randn(hidden, 2 * hidden), torch.randn(3, hidden)
    if config["model_type"].startswith("qwen"):
        text["mtp_num_hidden_layers"] = 1
        own = dict(zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), norms, strict=True)) | {
            "fc": projection
        }
        added = {f"mtp.layers.0.{n}": w for n, w in layer.items()} | {f"mtp.{n}.weight": w for n, w in own.items()}
    else:
        text["num_nextn_predict_layers"] = 1
        own = dict(zip(("enorm", "hnorm", "shared_head.norm"), norms, strict=True)) | {"eh_proj": projection}
        own |= {"embed_tokens": weights["model.embed_tokens.weight"], "shared_head.head": weights["lm_head.weight"]}
        layer |= {f"{name}.weight": weight for name, weight in own.items()}
        added = {f"model.layers.{layers}.{name}": weight for name, weight in layer.items()}
    save_file(weights | {n: w.clone() for n, w in added.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
