"""Megatron's settings, under the names of ``TransformerConfig``, from Megatron-LM's args or from a run_config.yaml."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.errors import ReshardError
from reshard.models.families.config import Config
from reshard.models.families.features import Settings
from reshard.models.frameworks.megatron.harmless import is_harmless
from reshard.text import brief

IGNORE = "ignore_settings"  # the option that lists the settings which a checkpoint is read without
# Each has the module whose gate and up rows the job keeps in alternating blocks.
GLU_INTERLEAVING = {
    "moe_mlp_glu_interleave_size": ".mlp.experts.",
    "moe_shared_expert_glu_interleave_size": ".mlp.shared_experts.",
}

_ATTENTION: Settings = {
    "num_query_groups": None,
    "kv_channels": None,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "qk_l2_norm": False,
    "attention_output_gate": False,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
}
_LATENT: Settings = {
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "attention_latent_norm_epsilon": None,
}
_YARN: Settings = {
    "rotary_scaling_factor": 1.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": True,
}
_LINEAR: Settings = {
    "linear_attention_freq": None,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SPARSE: Settings = {
    "dsa_indexer_n_heads": None,
    "dsa_indexer_head_dim": None,
    "dsa_indexer_topk": None,
    "dsa_indexer_mode": "standard",
    "dsa_indexer_topk_freq": 1,
    "dsa_indexer_skip_topk_offset": 0,
    "dsa_indexer_rope_interleaved": False,
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_kpool": 1,
    "dsa_indexer_k_norm_epsilon": 1e-6,
    "dsa_fwd_use_dense_attn": False,
}
_EXPERTS: Settings = {
    "moe_layer_freq": 1,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_topk_limited_devices": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_load_balancing_type": None,
    "moe_router_force_load_balancing": False,
    "moe_router_force_biased": None,
    "moe_apply_probs_on_input": False,
    "moe_latent_size": None,
    "moe_num_hash_layers": 0,
    "moe_shortcut_connection": False,
}
# Each setting that is known to change what the model computes, with its value where nothing says otherwise.
PLAIN: Settings = {
    **_ATTENTION,
    **_LATENT,
    **_YARN,
    **_LINEAR,
    **_SPARSE,
    **_EXPERTS,
    **dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "num_moe_experts")),
    **dict.fromkeys(("softmax_scale", "attn_logit_softcapping", "final_logit_softcapping", "mrope_section")),
    **dict.fromkeys(("window_size", "window_attn_skip_freq", "no_rope_freq", "seq_len_interpolation_factor")),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "local_rotary_base")),
    **dict.fromkeys(("activation_func_tanh_clamp_scale_linear", "experimental_attention_variant", "wide_residual")),
    **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "mtp_hybrid_override_pattern")),
    **dict.fromkeys(("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json")),
    "wide_residual_num_streams": None,
    **dict.fromkeys(("add_bias_linear", "multi_latent_attention", "layernorm_zero_centered_gamma"), False),
    **dict.fromkeys(("use_rope_scaling", "embedding_scaling", "use_mup", "enable_mhc_connections"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "is_hybrid_model", "mtp_hsm"), False),
    **dict.fromkeys(("share_embeddings_and_output_weights", "heterogeneous_block_specs"), False),
    "activation_func": "silu",
    "gated_linear_unit": True,
    "glu_linear_offset": 0.0,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "softmax_type": "vanilla",
    "position_embedding_type": "rope",
    "rope_type": None,
    "rotary_base": 10000,
    "rope_scaling_factor": 8.0,
    "mup_embedding_mult": 1.0,
    "mup_output_mult": 1.0,
}
# What the recipe itself goes by. A whole Hugging Face config may have some of these added.
OPTIONS = {"padded_vocab_size", "make_vocab_size_divisible_by", "tensor_model_parallel_size"}
OPTIONS |= {"transformer_impl", "stack_layers", "rotary_interleaved", "is_hybrid_model", IGNORE}
_READ_ELSEWHERE = {*OPTIONS, "vocab_size", "vocab_extra_ids", "max_position_embeddings", "seq_length", "mtp_num_layers"}
_READ_ELSEWHERE |= GLU_INTERLEAVING.keys()

_ARGS_NAMES = {
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_YARN_NAMES = {f"yarn_{key}": key for key in _YARN if not key.startswith("yarn_")}
_OWN_NAMES = {other: own for own, other in _ARGS_NAMES.items()} | _YARN_NAMES
_ACTIVATION_FLAGS = {"swiglu": ("silu", True), "squared_relu": ("squared_relu", False)}
_ACTIVATION_FLAGS |= {"quick_geglu": ("quick_gelu", True), "openai_gelu": ("fast_gelu", False)}
_TRANSLATED = {*_OWN_NAMES, *_ACTIVATION_FLAGS, "untie_embeddings_and_output_weights", "group_query_attention"}
_TRANSLATED |= {"query_pre_attn_scalar", "interleaved_attn_pattern", "rope_scaling", "_target_"}


class Statement(NamedTuple):
    """A setting as it was written."""

    label: str
    key: str
    value: object

    def __str__(self) -> str:
        return f"{self.key} = {brief(self.value)}"


@dataclass
class Stated:
    """What a checkpoint, or the user, says of the settings."""

    values: Settings = field(default_factory=dict)
    statements: dict[str, Statement] = field(default_factory=dict)
    unknown: list[Statement] = field(default_factory=list)

    def set(self, own: str, value: object, statement: Statement) -> None:
        self.values[own], self.statements[own] = value, statement

    def update(self, label: str, given: Mapping[str, Any]) -> None:
        """Later settings win over earlier ones."""
        fresh: set[str] = set()
        for key, value in given.items():
            own, statement = _OWN_NAMES.get(key, key), Statement(label, key, value)
            if own not in PLAIN:
                if value and not is_setting(key) and not is_harmless(str(key), value):
                    self.unknown.append(statement)
            elif (value is not None or PLAIN[own] is None) and (own not in fresh or value not in (None, PLAIN[own])):
                fresh.add(own)  # of two names for one setting, the one that was changed counts
                self.set(own, _checked(own, statement), statement)
        self._translate_args(label, given)
        self._translate_provider(label, given)

    def _translate_args(self, label: str, given: Mapping[str, Any]) -> None:
        config = Config(given)
        flags = [flag for flag in _ACTIVATION_FLAGS if config.on(flag)]
        if flags or ("swiglu" in given and not given.get("activation_func")):
            function, gated = _ACTIVATION_FLAGS[flags[0]] if flags else ("gelu", False)
            statement = Statement(label, flags[0] if flags else "swiglu", bool(flags))
            self.set("activation_func", function, statement)
            self.set("gated_linear_unit", gated, statement)
        if given.get(key := "untie_embeddings_and_output_weights") is not None:
            self.set("share_embeddings_and_output_weights", not config.on(key), Statement(label, key, given[key]))
        if given.get(key := "group_query_attention") is not None and not config.on(key):
            self.set("num_query_groups", None, Statement(label, key, False))

    def _translate_provider(self, label: str, given: Mapping[str, Any]) -> None:
        """Megatron-Bridge's providers have some settings of their own, and Gemma's some behaviour."""
        provider = Statement(label, "_target_", given.get("_target_"))
        name, config = str(provider.value).rpartition(".")[2], Config(given)
        if name.startswith("Gemma"):
            self.set("embedding_scaling", True, provider)
        if name.startswith("Gemma2"):
            self.set("window_attn_skip_freq", 2, provider)
        if scalar := config.number(key := "query_pre_attn_scalar", default=0):
            self.set("softmax_scale", scalar**-0.5, Statement(label, key, scalar))
        if isinstance(scaled := given.get("rope_scaling"), bool):
            self.set("use_rope_scaling", scaled, Statement(label, "rope_scaling", scaled))
        match given.get(key := "interleaved_attn_pattern"):
            case [int(local), 1] as pattern:
                self.set("window_attn_skip_freq", local + 1, Statement(label, key, pattern))
        match given.get(key := "rotary_base"):
            case [local, whole] as bases:
                self.set("local_rotary_base", local, Statement(label, key, bases))
                self.set("rotary_base", whole, Statement(label, key, bases))
                factor = Statement(label, "rope_scaling_factor", config.number("rope_scaling_factor", default=1))
                self.set("seq_len_interpolation_factor", factor.value, factor)


def is_setting(key: str) -> bool:
    return key in PLAIN or key in _TRANSLATED or key in _READ_ELSEWHERE


def _checked(own: str, statement: Statement) -> Any:
    """Tuples are lists, as in YAML, and a function is its name."""
    value, plain = statement.value, PLAIN[own]
    if own == "activation_func":
        name = str(value.get("_target_") if isinstance(value, Mapping) else value).rpartition(".")[2]
        return "fast_gelu" if name in ("openai_gelu", "gelu_pytorch_tanh") else name
    if own == "moe_router_load_balancing_type":  # the others only add a loss
        kinds = value if isinstance(value, list | tuple) else [value]
        return next((kind for kind in kinds if kind and kind != "none" and "aux_loss" not in str(kind)), None)
    if own == "experimental_attention_variant" and value == "gdn":
        return "gated_delta_net"
    if own == "window_size" and type(value) is int:
        return [value - 1, 0]
    if isinstance(plain, bool):
        return Config({statement.key: value}).on(statement.key)
    return list(value) if isinstance(value, tuple) else value


def in_effect(given: Settings) -> Settings:
    """Every setting, in one spelling for each meaning. One that has no effect beside the others is plain."""
    settings = PLAIN | given
    config = Config(settings)
    layers, heads = config.count("num_layers"), config.size("num_attention_heads")

    def reset(*groups: Iterable[str]) -> None:
        settings.update((key, PLAIN[key]) for group in groups for key in group)

    if config.on("multi_latent_attention"):
        reset(_ATTENTION.keys() - {"rotary_percent"})
        settings["rope_type"] = settings["rope_type"] or "yarn"
        yarn = settings["rope_type"] == "yarn" or config.number("mscale_all_dim", default=0) > 0
        settings["position_embedding_type"] = "rope"
        settings["attention_latent_norm_epsilon"] = config.get("attention_latent_norm_epsilon", "layernorm_epsilon")
    else:
        reset(_LATENT)
        yarn, settings["rope_type"] = settings["position_embedding_type"] == "yarn", None
        settings["num_query_groups"] = config.size("num_query_groups", default=heads)
        settings["kv_channels"] = config.size("kv_channels", default=config.size("hidden_size") // heads or None)
        settings["softmax_scale"] = config.number("softmax_scale", default=settings["kv_channels"] ** -0.5)
        settings["add_qkv_bias"] |= settings["add_bias_linear"]
    if not yarn or config.number("rotary_scaling_factor", default=1) <= 1:
        reset(_YARN, ["rope_type"], ["position_embedding_type"] if yarn else [])
    if not settings["use_rope_scaling"]:
        reset(["rope_scaling_factor"])
    if settings["position_embedding_type"] != "mrope":
        reset(["mrope_section"])
    variant = settings["experimental_attention_variant"]
    reset({} if variant == "gated_delta_net" else _LINEAR, {} if variant == "dsa" else _SPARSE)
    if variant == "gated_delta_net":
        settings["linear_attention_freq"] = _by_layer(config, "linear_attention_freq", layers, every=False)
    settings["ffn_hidden_size"] = config.size("ffn_hidden_size", default=4 * config.size("hidden_size"))
    if settings["num_moe_experts"]:
        _settle_experts(settings, layers)
    else:
        reset(_EXPERTS, ["num_moe_experts"])

    windowed = _by_layer(config, "window_attn_skip_freq", layers, every=False) or [1] * layers
    if not any(windowed) or settings["window_size"] in (None, [-1, 0], [-1, -1]):
        reset(["window_size", "window_attn_skip_freq"])
    else:
        settings["window_attn_skip_freq"] = windowed
    without_rope = _by_layer(config, "no_rope_freq", layers, every=True)
    settings["no_rope_freq"] = without_rope if without_rope and any(without_rope) else None
    for key in ("seq_len_interpolation_factor", "moe_router_topk_scaling_factor"):
        settings[key] = None if settings[key] == 1 else settings[key]
    return settings


def _settle_experts(settings: Settings, layers: int) -> None:
    config = Config(settings)
    settings["moe_ffn_hidden_size"] = config.size("moe_ffn_hidden_size", "ffn_hidden_size")
    if not isinstance(settings["moe_layer_freq"], list):
        settings["moe_layer_freq"] = [int(i % config.size("moe_layer_freq") == 0) for i in range(layers)]
    settings["moe_layer_freq"] = _by_layer(config, "moe_layer_freq", layers, every=True)
    if all(settings["moe_layer_freq"]):
        settings["ffn_hidden_size"] = settings["moe_ffn_hidden_size"]
    if settings["moe_router_score_function"] != "softmax":
        settings["moe_router_pre_softmax"] = False
    if settings["moe_router_group_topk"] in (None, 0, settings["moe_router_num_groups"]):
        settings["moe_router_group_topk"] = settings["moe_router_num_groups"] = None
    if not settings["moe_shared_expert_intermediate_size"]:
        settings["moe_shared_expert_intermediate_size"], settings["moe_shared_expert_gate"] = None, False


def _by_layer(config: Config, key: str, layers: int, *, every: bool) -> list[int] | None:
    """A flag for each layer. A number N stands for every Nth layer, or else for all the others."""
    if (value := config.get(key)) is None:
        return None
    if not isinstance(value, list):
        return [int(((layer + 1) % config.size(key) == 0) == every) for layer in range(layers)]
    if len(value) < layers:
        raise ReshardError(f"{key} lists {len(value)} layers of {layers}. Use the settings of this very model.")
    return [int(bool(flag)) for flag in value[:layers]]


def has_flag_for_activation(settings: Settings) -> bool:
    return (settings["activation_func"], settings["gated_linear_unit"]) in _ACTIVATION_FLAGS.values()


def as_args(settings: Settings) -> dict[str, Any]:
    """Under the names of Megatron-LM's command line too, which differ among its releases."""
    args = settings | {other: settings[own] for own, other in _ARGS_NAMES.items() if own in settings}
    if settings["position_embedding_type"] == "yarn":
        args |= {other: settings[own] for other, own in _YARN_NAMES.items()}
    activation = settings["activation_func"], settings["gated_linear_unit"]
    args |= {flag: activation == meaning for flag, meaning in _ACTIVATION_FLAGS.items()}
    if has_flag_for_activation(settings):
        del args["activation_func"], args["gated_linear_unit"]
    args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights")
    return args | {"group_query_attention": not settings.get("multi_latent_attention")}
