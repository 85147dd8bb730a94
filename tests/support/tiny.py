"""Tiny random instances of any of transformers' models, made by shrinking the numbers in its default config."""

import re
from contextlib import suppress
from copy import deepcopy
from functools import cache

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": {**modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES, **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES},
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
LAYERS = re.compile(r"(num_|n_)\w*(layers?|blocks)|(en|de)coder_layers|depth|layers")
MOST = [  # the first pattern that fits a key gives the most that its number may be
    (r".*token_(id|index).*|.*_(idx|id)", 3),
    (r"first_k_dense_replace|n_group|topk_group|num_dense_layers|moe_layer_start_index", 1),
    (r".*(per_tok|per_token|top_?k)|moe_k|.*(key_value|kv)_?heads?", 2),
    (r".*experts?(_num)?|.*heads?", 4),
    (r".*vocab.*", 72),
    (r".*head_(dim|size)|d_head|d_kv|kv_channels|rotary_dim", 8),
    (r".*(intermediate|ffn|inner|mlp)\w*|d_ff", 48),
    (r".*(size|dim|dimension|rank|width|channels|embd|positions|embeddings)|d_\w+", 32),
]
LIMIT = 7_000_000
UNSET = {"head_dim": 8, "num_key_value_heads": 2, "vocab_size": 72, "vocabulary_map": {"<image>": 3}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_d_ssm": 64, "attn_layer_indices": [1]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
ASSISTANT = {"num_hidden_layers": 2, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
REQUIRED = {"gemma4_assistant": {"text_config": {"model_type": "gemma4_text", **ASSISTANT}}}
OWN = {  # where the defaults are incomplete, or the numbers depend on each other
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid"), MAMBA),
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"num_key_value_heads": 4, "per_layer_config": {}, "layer_types": ["indexed_attention"] * 2},
    "ernie4_5_vl_moe_text": {"rope_parameters": ROPE | {"mrope_section": [1, 1, 2]}},
    "glm5_next_text": {"num_key_value_heads": 4, "index_kpool": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "esmc": {"num_key_value_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "mlp_only_layers": [0], "head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "xlnet": {"d_head": 8},
}


def shrunk(settings, layers, gentle):
    """``gentle`` leaves alone the numbers that others often depend on."""
    depths = {value for key, value in settings.items() if LAYERS.fullmatch(key) and type(value) is int}

    def small(key, value):
        if key == "per_layer_config" and value:
            return {layer: shrunk(own, layers, gentle) for layer, own in value.items() if int(layer) < layers}
        if value is None:
            return UNSET.get(key)
        if isinstance(value, dict):
            return shrunk(value, layers, gentle) if all(isinstance(inner, str) for inner in value) else value
        if isinstance(value, list | tuple) and len(value) in depths and len(value) > layers:
            kinds = [item for number, item in enumerate(value) if item not in value[:number]]
            return [small(key, item) for item in ([*kinds, *value] if isinstance(value[0], str) else value)[:layers]]
        if isinstance(value, list | tuple) and not gentle:
            return [small(key, item) for item in value]
        if type(value) is not int or (gentle and re.search(r"image|patch|position|head", key)):
            return value
        most = layers if LAYERS.fullmatch(key) else next((n for p, n in MOST if re.fullmatch(p, key)), value)
        return min(value, most * 12 if gentle and most == 32 else most)

    return {key: small(key, value) for key, value in settings.items()} | OWN.get(settings.get("model_type"), {})


def tiny_config(kind, **changes):
    return _searched_config(kind, **changes) if changes else deepcopy(_unchanged_config(kind))


def _searched_config(kind, **changes):
    default = kind.config_class(**REQUIRED.get(kind.config_class.model_type, {})).to_dict()
    for layers, gentle in ((2, False), (6, False), (1000, False), (2, True)):
        with suppress(Exception), torch.device("meta"):
            settings = shrunk(default, layers, gentle) | changes
            if "is_decoder" in settings and kind.__name__ in TASKS["causal"].values():
                settings["is_decoder"] = kind.__name__ not in TASKS["encoder"].values()
            model = kind(kind.config_class.from_dict(settings))
            if sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) < LIMIT:
                return kind.config_class.from_dict(settings)
    return None


_unchanged_config = cache(_searched_config)


def randomised(model, seed):
    """No tensor stays constant, so that any mix-up shows. Tables that are never saved stay as they are."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in model._keys_to_ignore_on_save:
            tensor.add_(0.05 * torch.randn(tensor.shape, generator=generator).to(tensor.dtype))
    return model.eval()


def tiny(architecture, seed=0, **changes):
    """None where no tiny one can be made."""
    torch.manual_seed(seed)
    with suppress(Exception):
        kind = getattr(transformers, architecture)
        return randomised(kind(tiny_config(kind, **changes)), seed)
    return None
